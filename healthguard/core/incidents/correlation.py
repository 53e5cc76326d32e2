"""Finds what the nodes of an incident share that may be its cause: a leaf switch, or a rare version."""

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
    """The leaf switches that may have caused a finding. Only a finding about a port has any."""
    if active.finding.scope is not Scope.PORT:
        return []
    return [switch for node in active.nodes for switch in switches.of(node.facts or Facts(node.name))]


def common_causes(findings: Sequence[ActiveFinding], switches: Switches, version_counts: VersionCounts) -> str:
    """Sentences to append to a summary. Each begins with a space."""
    sentences = (*_shared_switches(findings, switches), *_rare_versions(findings, version_counts))
    return "".join(f" {sentence}" for sentence in sentences)


def _shared_switches(findings: Iterable[ActiveFinding], switches: Switches) -> Iterator[str]:
    by_switch: dict[str, set[str]] = {}
    for active in findings:
        for switch in switches_of(active, switches):
            by_switch.setdefault(switch, set()).update(node.name for node in active.nodes)
    shared = sorted(
        (name for name in by_switch if len(by_switch[name]) > 1), key=lambda name: (-len(by_switch[name]), name)
    )
    if len(shared) > MAX_NAMED:
        names = one_line(", ".join(shared), 80)
        yield f"Ports fail on several nodes under each of {len(shared)} leaf switches ({names})."
        return
    for name in shared:
        yield f"The failing ports of {one_line(fold(by_switch[name]), 50)} share the leaf switch {one_line(name, 63)}."


def _rare_versions(findings: Iterable[ActiveFinding], version_counts: VersionCounts) -> list[str]:
    """A version is rare if all of these nodes have it, and fewer than half of the other nodes do."""
    by_node: dict[Node, set[Version]] = {}
    for active in findings:
        if active.finding.node and active.finding.rule not in SYSTEM_RULES:
            by_node.setdefault(active.nodes[0], set()).update(active.finding.evidence.versions.items())
    if len(by_node) < 2:
        return []
    rare = []
    for version in set.intersection(*by_node.values()):
        having, reporting = version_counts.others(version, set(by_node)) or (0, 0)
        if 2 * having < reporting:
            rare.append((having / reporting, version, f"{having} of {plural(reporting, 'other node')}"))
    return [f"All have {name} {value}, against {rest}." for _, (name, value), rest in sorted(rare)[:MAX_NAMED]]
