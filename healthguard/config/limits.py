"""The limits on racks, pools and partitions, as the configuration writes them."""

from typing import Annotated, Self

from pydantic import PlainValidator, model_validator

from healthguard.core.options import GroupLimit, Quota
from healthguard.model.hosts import HostSet
from healthguard.model.selector import Selector
from healthguard.yamlconf.fields import OneOrMany, Section
from healthguard.yamlconf.selectors import Hostlist, Pattern, SelectorSection

MaxOut = Annotated[Quota, PlainValidator(lambda value: Quota.parse(str(value)))]


class GroupSection(Section):
    max_out: MaxOut
    label: Pattern | None = None
    """A group for each value of this Kubernetes label."""
    partition: Pattern | None = None
    """A group for each Slurm partition that fits."""
    feature: Pattern | None = None
    """A group for each Slurm feature that fits."""
    nodes: OneOrMany[Hostlist] | None = None
    """A group for each hostlist."""
    match: SelectorSection | None = None
    """One group."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if sum(bool(way) for way in (self.label, self.partition, self.feature, self.nodes, self.match)) != 1:
            raise ValueError("a group limit takes exactly one of label, partition, feature, nodes and match")
        if self.match and (self.match.model or self.match.team):
            raise ValueError("a group's 'match' takes nodes, labels, partition and feature")
        return self

    def compile(self) -> list[GroupLimit]:
        if self.nodes:
            return [GroupLimit(hosts, self.max_out, match=Selector(nodes=HostSet(hosts))) for hosts in self.nodes]
        if self.match:
            title = f"match {self.match.model_dump_json(exclude_none=True)}"
            return [GroupLimit(title, self.max_out, match=self.match.compile())]
        kind = "label" if self.label else "partition" if self.partition else "feature"
        return [GroupLimit(f"{kind} {getattr(self, kind)}", self.max_out, self.label, self.partition, self.feature)]
