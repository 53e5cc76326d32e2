"""Driver and firmware versions: those of a subject, and how many nodes have each."""

from collections import Counter
from collections.abc import Iterable

from healthguard.core.fleet.subjects import GpuSubject, Node, PortSubject, Subject
from healthguard.model.text import one_line

Version = tuple[str, str]
"""A name such as `driver`, and its version."""

_IGNORED = ("agent", "cuda")
"""These cannot be the cause of a fault: the agent only watches, and the CUDA version follows from the driver's."""


def _of_node(node: Node, gpus: Iterable[GpuSubject], ports: Iterable[PortSubject]) -> frozenset[Version]:
    found = {
        *(pair for pair in node.record.versions.items() if pair[0] not in _IGNORED),
        *(("vbios", gpu.record.vbios) for gpu in gpus),
        *(("nic_firmware", port.record.firmware) for port in ports),
    }
    return frozenset((one_line(name, 40), one_line(value, 80)) for name, value in found if value)


def versions_of(subject: Subject) -> dict[str, str]:
    """A device has its node's versions and its own firmware's. Other subjects have those that all their nodes share."""
    if isinstance(subject, GpuSubject):
        found = _of_node(subject.node, [subject], ())
    elif isinstance(subject, PortSubject):
        found = _of_node(subject.node, (), [subject])
    else:
        each = {_of_node(node, node.gpus, node.ports.values()) for node in subject.related_nodes()}
        found = frozenset.intersection(*each) if each else frozenset()
    versions: dict[str, str] = {}
    for name, value in sorted(found):
        versions[name] = f"{versions[name]} and {value}" if name in versions else value
    return versions


class VersionCounts:
    """A cache of how many nodes have each version. When it is asked, it counts the nodes in `changed` again."""

    def __init__(self) -> None:
        self.changed: set[Node] = set()
        self._counted: dict[Node, frozenset[Version]] = {}
        self._by_version: Counter[Version] = Counter()
        self._by_name: Counter[str] = Counter()

    def forget(self, node: Node) -> None:
        self._recount(node, frozenset())
        del self._counted[node]

    def others(self, version: Version, nodes: set[Node]) -> tuple[int, int] | None:
        """How many other nodes have this version, and how many report any version under its name.

        It is None unless all of `nodes` have the version.
        """
        for node in list(self.changed):
            self._recount(node, _of_node(node, node.gpus, node.ports.values()))
        if not all(version in self._counted.get(node, ()) for node in nodes):
            return None
        return self._by_version[version] - len(nodes), self._by_name[version[0]] - len(nodes)

    def _recount(self, node: Node, versions: frozenset[Version]) -> None:
        for counted, step in ((self._counted.get(node, frozenset()), -1), (versions, 1)):
            for version in counted:
                self._by_version[version] += step
                if not self._by_version[version]:
                    del self._by_version[version]
            for name in {name for name, _ in counted}:
                self._by_name[name] += step
                if not self._by_name[name]:
                    del self._by_name[name]
        self._counted[node] = versions
        self.changed.discard(node)
