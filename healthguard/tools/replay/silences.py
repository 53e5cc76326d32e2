"""Sorts the times without telemetry in a Prometheus's history by how they ended.

That history does not say whether a node was drained for maintenance, or removed. The controller knows this from the
scheduler. So these findings are set apart, and count in no total.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from healthguard.core.queries import Queries
from healthguard.features.review.query import silence_rules
from healthguard.model.findings import Finding
from healthguard.model.hosts import fold
from healthguard.model.text import plural
from healthguard.policy.rules import Policy

_UPGRADED = "came back with another driver"
_REBOOTED = "came back after a reboot"
_GONE = "never came back, as after a scale-down"
_UNEXPLAINED = "came back, for no reason that the history shows"


def rules_to_set_apart(policy: Policy) -> set[str]:
    """A rule that takes nodes out stays in the totals, because it uses the limit that the other rules share."""
    return silence_rules(policy) - {rule.name for rule in policy.rules if rule.action.out}


class Silences:
    def __init__(self, rules: set[str]) -> None:
        self.rules = rules
        self._open: dict[str, str] = {}
        """The node of each open finding."""
        self._ended: defaultdict[str, set[str]] = defaultdict(set)
        """The nodes, by how their silence ended."""

    def take(self, queries: Queries, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if finding.rule not in self.rules or finding.node is None:
                continue
            if finding.cleared is None:
                self._open[finding.id] = finding.node
            else:
                self._open.pop(finding.id, None)
                self._ended[_ending(queries, finding, finding.node)].add(finding.node)

    def describe(self) -> Iterator[str]:
        nodes = self._ended | {_GONE: set(self._open.values())}
        for ending in (_UPGRADED, _REBOOTED, _GONE, _UNEXPLAINED):
            if some := nodes.get(ending):
                yield f"{plural(len(some), 'node')} sent no telemetry and {ending}: {fold(some)}."


def _ending(queries: Queries, finding: Finding, node: str) -> str:
    key = queries.node_key(node)
    rebooted, versions = queries.offline.reboot_and_versions(key) if key else (None, {})
    before, after = finding.evidence.versions.get("driver"), versions.get("driver")
    if before and after and before != after:
        return _UPGRADED
    return _REBOOTED if rebooted is not None and rebooted >= finding.opened else _UNEXPLAINED
