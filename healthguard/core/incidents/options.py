"""What a site chooses about its incidents."""

from dataclasses import dataclass, field
from urllib.parse import quote

from healthguard.model.hosts import HostSet
from healthguard.model.selector import Facts, Selector

RACK_LABEL = "topology.kubernetes.io/rack"
SWITCH_LABELS = ("network.topology.nvidia.com/leaf", "fabric.topograph.run/tier-0")
"""What NVIDIA's Topograph writes, before and since its version 1."""


@dataclass(frozen=True)
class Racks:
    """A rack for each value of a label, each Slurm feature that fits a pattern, and each hostlist."""

    label: str | None = RACK_LABEL
    feature: str | None = None
    hostlists: tuple[HostSet, ...] = ()

    def of(self, facts: Facts) -> list[str]:
        racks = [f"list {number}" for number, hosts in enumerate(self.hostlists) if facts.node in hosts]
        if self.label and facts.labels.get(self.label):
            racks.append(facts.labels[self.label])
        if self.feature:
            fits = Selector(feature=(self.feature,)).covers
            racks += [name for name in facts.features if fits(Facts("", features=(name,)))]
        return racks


@dataclass(frozen=True)
class Switches:
    """A node's leaf switches. What the configuration says goes before what a scheduler or Topograph does."""

    marked: Racks = field(default_factory=lambda: Racks(None))
    """By a label or a feature, as racks are."""
    hostlists: tuple[tuple[str, HostSet], ...] = ()
    """Each with its switch's name."""

    def of(self, facts: Facts) -> list[str]:
        configured = [name for name, hosts in self.hostlists if facts.node in hosts] + self.marked.of(facts)
        labelled = [facts.labels[label] for label in SWITCH_LABELS if facts.labels.get(label)]
        return list(dict.fromkeys(configured or facts.switches or labelled[:1]))


@dataclass(frozen=True)
class IncidentOptions:
    racks: Racks = field(default_factory=Racks)
    hand_over: bool = False
    """A page becomes a ticket once its nodes are out and hold no work."""
    external_url: str | None = None
    switches: Switches = field(default_factory=Switches)

    def link(self, nodes: list[str]) -> str | None:
        """The web page of a single node, or else the fleet's."""
        if not self.external_url:
            return None
        return self.external_url.rstrip("/") + (f"/#/node/{quote(nodes[0], safe='')}" if len(nodes) == 1 else "/")
