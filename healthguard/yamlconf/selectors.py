"""`match`, `exclude` and their like, as a file writes them."""

from functools import lru_cache
from typing import Annotated, Self
from weakref import WeakValueDictionary

from pydantic import AfterValidator, ConfigDict, Field, StringConstraints, WithJsonSchema, model_validator

from healthguard.model.hosts import HostSet, expand
from healthguard.model.selector import Selector
from healthguard.yamlconf.fields import OneOrMany, Section


@lru_cache(1024)
def _hostlist(text: str) -> str:
    if not expand(text):
        raise ValueError(f"the hostlist '{text}' names no host")
    return text


_SHARED: WeakValueDictionary[tuple[str, ...], HostSet] = WeakValueDictionary()


def _host_set(hostlists: tuple[str, ...]) -> HostSet:
    """Rules that name the same nodes, as they do through a YAML anchor, share one set."""
    return _SHARED.get(hostlists) or _SHARED.setdefault(hostlists, HostSet(*hostlists))


Hostlist = Annotated[str, AfterValidator(_hostlist)]
Pattern = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=256),
    WithJsonSchema({"type": ["string", "number"], "minLength": 1}),
]
LabelValue = Annotated[str, Field(max_length=256), WithJsonSchema({"type": ["string", "number", "boolean"]})]


class SelectorSection(Section):
    """Every key that is given must hold. Within a key, any one entry will do."""

    model_config = ConfigDict(json_schema_extra={"minProperties": 1})

    nodes: OneOrMany[Hostlist] | None = None
    """Slurm hostlists, such as gpu[01-08]."""
    model: OneOrMany[Pattern] | None = None
    """GPU models; * and ? are wildcards."""
    labels: Annotated[dict[str, OneOrMany[LabelValue]], Field(min_length=1)] | None = None
    """Kubernetes node labels, all of which must match."""
    partition: OneOrMany[Pattern] | None = None
    """Slurm partitions."""
    feature: OneOrMany[Pattern] | None = None
    """Slurm node features."""
    team: OneOrMany[Pattern] | None = None
    """The teams whose jobs hold the GPU."""

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if not any(value for _, value in self):
            raise ValueError("the selector is empty; give nodes, model, labels, partition, feature or team")
        return self

    def compile(self) -> Selector:
        return Selector(
            nodes=_host_set(self.nodes) if self.nodes else None,
            model=self.model or (),
            labels=self.labels or {},
            partition=self.partition or (),
            feature=self.feature or (),
            team=self.team or (),
        )
