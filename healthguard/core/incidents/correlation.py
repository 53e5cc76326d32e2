"""What the nodes of an incident have in common that may be its cause: a leaf switch, or a rare version."""

from collections.abc import Iterable, Iterator, Sequence

from healthguard.core.fleet.subjects import ActiveFinding, Node
from healthguard.core.fleet.versions import Version, VersionCounts
from healthguard.core.options import Switches
from healthguard.model.findings import SYSTEM_RULES
from healthguard.model.hosts import fold
from healthguard.model.selector import Facts
from healthguard.model.signals import Scope
from healthguard.model.text import one_line, plural

MAX_NAMED = 2


def switches_of(active: ActiveFinding, switches: Switches) -> list[str]:
    """Only a port's fault can be the switch's."""
    if active.finding.scope is not Scope.PORT:
        return []
    return [switch for node in active.nodes for switch in switches.of(node.facts or Facts(node.name))]


def in_common(cases: Sequence[ActiveFinding], switches: Switches, version_counts: VersionCounts) -> str:
    """Sentences, each after a space."""
    return "".join(f" {sentence}" for sentence in (*_switches(cases, switches), *_versions(cases, version_counts)))


def _switches(cases: Iterable[ActiveFinding], switches: Switches) -> Iterator[str]:
    under: dict[str, set[str]] = {}
    for active in cases:
        for switch in switches_of(active, switches):
            under.setdefault(switch, set()).update(node.name for node in active.nodes)
    shared = sorted((name for name in under if len(under[name]) > 1), key=lambda name: (-len(under[name]), name))
    if len(shared) > MAX_NAMED:
        names = one_line(", ".join(shared), 80)
        yield f"Ports fail on several nodes under each of {len(shared)} leaf switches ({names})."
        return
    for name in shared:
        yield f"The failing ports of {one_line(fold(under[name]), 50)} share the leaf switch {one_line(name, 63)}."


def _versions(cases: Iterable[ActiveFinding], version_counts: VersionCounts) -> list[str]:
    by_node: dict[Node, set[Version]] = {}
    for active in cases:
        if active.finding.node and active.finding.rule not in SYSTEM_RULES:
            by_node.setdefault(active.nodes[0], set()).update(active.finding.evidence.versions.items())
    if len(by_node) < 2:
        return []
    rare = []
    for version in set.intersection(*by_node.values()):
        having, telling = version_counts.others(version, set(by_node)) or (0, 0)
        if 2 * having < telling:
            rare.append((having / telling, version, f"{having} of {plural(telling, 'other node')}"))
    return [f"All have {name} {value}, against {rest}." for _, (name, value), rest in sorted(rare)[:MAX_NAMED]]
