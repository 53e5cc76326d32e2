"""Driver and firmware versions: those of a subject, and how many nodes have each."""

from collections import Counter
from collections.abc import Iterable

from healthguard.core.fleet.subjects import GpuSubject, Node, PortSubject, Subject, nodes_of
from healthguard.model.text import one_line

Version = tuple[str, str]
"""What it is the version of, and its value."""

_NO_CAUSE = ("agent", "cuda")
"""The agent only watches, and the CUDA version follows from the driver's."""


def _of_node(node: Node, gpus: Iterable[GpuSubject], ports: Iterable[PortSubject]) -> frozenset[Version]:
    found = {
        *(pair for pair in node.record.versions.items() if pair[0] not in _NO_CAUSE),
        *(("vbios", gpu.record.vbios) for gpu in gpus),
        *(("nic_firmware", port.record.firmware) for port in ports),
    }
    return frozenset((one_line(name, 40), one_line(value, 80)) for name, value in found if value)


def versions_of(subject: Subject) -> dict[str, str]:
    """A part has its node's and its own firmware's. A job has those that all of its nodes share."""
    if isinstance(subject, GpuSubject):
        found = _of_node(subject.node, [subject], ())
    elif isinstance(subject, PortSubject):
        found = _of_node(subject.node, (), [subject])
    else:
        each = {_of_node(node, node.gpus, node.ports.values()) for node in nodes_of(subject)}
        found = frozenset.intersection(*each) if each else frozenset()
    versions: dict[str, str] = {}
    for name, value in sorted(found):
        versions[name] = f"{versions[name]} and {value}" if name in versions else value
    return versions


class VersionCounts:
    """Counts again only the nodes that have changed, and only when asked."""

    def __init__(self) -> None:
        self.changed: set[Node] = set()
        self._counted: dict[Node, frozenset[Version]] = {}
        self._having: Counter[Version] = Counter()
        self._telling: Counter[str] = Counter()

    def forget(self, node: Node) -> None:
        self.changed.discard(node)
        self._count(self._counted.pop(node, frozenset()), -1)

    def others(self, version: Version, nodes: set[Node]) -> tuple[int, int] | None:
        """How many other nodes have this version, and how many tell of any. None unless all of `nodes` have it."""
        while self.changed:
            node = self.changed.pop()
            self.forget(node)
            self._counted[node] = _of_node(node, node.gpus, node.ports.values())
            self._count(self._counted[node], 1)
        if not all(version in self._counted.get(node, ()) for node in nodes):
            return None
        return self._having[version] - len(nodes), self._telling[version[0]] - len(nodes)

    def _count(self, versions: frozenset[Version], step: int) -> None:
        for version in versions:
            self._having[version] += step
            if not self._having[version]:
                del self._having[version]
        for name in {name for name, _ in versions}:
            self._telling[name] += step
            if not self._telling[name]:
                del self._telling[name]
