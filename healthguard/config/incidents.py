"""How incidents are grouped and handed over, as the configuration writes it."""

from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, model_validator

from healthguard.adapters.notifiers.base import Url
from healthguard.core.options import IncidentOptions, Racks, Switches
from healthguard.model.hosts import HostSet
from healthguard.yamlconf.fields import OneOrMany, Section
from healthguard.yamlconf.selectors import Hostlist, Pattern


def _shareable(url: str) -> str:
    if "@" in urlsplit(url).netloc or "?" in url or "#" in url:
        raise ValueError("this address goes into every message, so it takes no password, query or fragment")
    return url


ExternalUrl = Annotated[Url, AfterValidator(_shareable)]


class RackSection(Section):
    label: Pattern | None = None
    """A rack for each value of this Kubernetes label."""
    feature: Pattern | None = None
    """A rack for each Slurm feature that fits."""
    nodes: OneOrMany[Hostlist] | None = None
    """A rack for each hostlist."""

    @model_validator(mode="after")
    def _some_way(self) -> Self:
        if not (self.label or self.feature or self.nodes):
            raise ValueError("say what makes a rack: label, feature or nodes")
        return self

    def compile(self) -> Racks:
        return Racks(self.label, self.feature, tuple(map(HostSet, self.nodes or ())))


class SwitchSection(Section):
    label: Pattern | None = None
    """A leaf switch for each value of this Kubernetes label."""
    feature: Pattern | None = None
    """A leaf switch for each Slurm feature that fits."""
    nodes: dict[str, Hostlist] | None = None
    """Each leaf switch's hostlist, by its name."""

    @model_validator(mode="after")
    def _some_way(self) -> Self:
        if not (self.label or self.feature or self.nodes):
            raise ValueError("say what names a leaf switch: label, feature or nodes")
        return self

    def compile(self) -> Switches:
        hostlists = tuple((name, HostSet(hosts)) for name, hosts in (self.nodes or {}).items())
        return Switches(Racks(self.label, self.feature), hostlists)


class IncidentsSection(Section):
    rack: RackSection | None = None
    """By default, the label topology.kubernetes.io/rack."""
    switch: SwitchSection | None = None
    """By default, Slurm's topology, or the labels of NVIDIA's Topograph."""
    hand_over: bool = False
    """A page becomes a ticket once its nodes are out and hold no work."""

    def compile(self, external_url: str | None) -> IncidentOptions:
        racks = self.rack.compile() if self.rack else Racks()
        return IncidentOptions(
            racks, self.hand_over, external_url, self.switch.compile() if self.switch else Switches()
        )
