"""Which signals and events a policy needs, and which of them a history ever had."""

import math

from healthguard.core.queries import Queries
from healthguard.model.report import Report
from healthguard.model.signals import Scope
from healthguard.model.text import plural
from healthguard.policy.expressions import Comparison, Condition, Not, Quantifier, inputs
from healthguard.policy.rules import Policy, Rule
from healthguard.tools.replay.result import ReplayResult, RuleScore
from healthguard.vendors.metrics import XID_EVIDENCE

ZERO_WITHOUT_SCHEDULER = "offers_absent_gpu"
LOOK_EVERY = 300.0
"""A value's time stamp stays until a reboot or the end of its job, so it is enough to look this often."""


def wanted_signals(*policies: Policy) -> dict[Scope, set[str]]:
    wanted: dict[Scope, set[str]] = {scope: set() for scope in Scope}
    for part in (part for policy in policies for rule in policy.rules for part in rule.reads):
        wanted[part.signal.scope].add(part.signal.name)
    if any(rule.events for policy in policies for rule in policy.rules):
        wanted[Scope.GPU].update(XID_EVIDENCE)
    return wanted


def grade_without_xids(policy: Policy, result: ReplayResult) -> None:
    """Marks the rules on events as not tested. Call it if the history's source could not have shown an Xid."""
    on_events = {rule.name for rule in policy.rules if rule.events}
    for score in result.rules:
        if score.rule in on_events and score.data != "none":
            score.data, score.missing_signals = "none", [*score.missing_signals, "xid"]


class EventSources:
    """Finds out which nodes had a source of events. Without one, a rule on events is silent whatever happened."""

    def __init__(self, from_prometheus: bool) -> None:
        """A Prometheus's history leaves out a gauge that is always 0. If it has none, call `grade_without_xids`."""
        self._from_prometheus = from_prometheus
        self._with_gpus: set[str] = set()
        self._with_log: set[str] = set()
        self._with_exporter: set[str] = set()

    def see(self, report: Report) -> None:
        node = report.node
        if node in self._with_log:
            return
        if report.events or report.source == "agent":
            self._with_log.add(node)
        if report.gpus and node not in self._with_exporter:
            self._with_gpus.add(node)
            if self._from_prometheus or any(g.last_xid is not None or g.xid_counts is not None for g in report.gpus):
                self._with_exporter.add(node)

    def grade(self, rule: Rule, score: RuleScore, queries: Queries) -> None:
        """Call it after `SignalCoverage.grade`."""
        if rule.events is None:
            return
        on_xids = bool(rule.events.classes) or any(kind == "xid" for kind, _ in rule.events.codes)
        fed = set(map(queries.node_key, self._with_log | self._with_exporter if on_xids else self._with_log))
        lacks = "xid" if on_xids else "kernel log"
        if not fed:
            score.data = "none"
        elif unfed := set(map(queries.node_key, self._with_gpus)) - fed:
            lacks += f" on {plural(len(unfed), 'node')}"
            score.data = "none" if score.data == "none" else "partial"
        else:
            return
        score.missing_signals = [*score.missing_signals, lacks]


class SignalCoverage:
    """Owns the set of signals that the history has not shown so far. `Replay` calls `look` now and then."""

    def __init__(self, policy: Policy) -> None:
        self.unseen = {part.signal for rule in policy.rules if rule.when for part in inputs(rule.when)}
        self.due = -math.inf
        self._has_scheduler = False

    def look(self, queries: Queries, now: float) -> None:
        self.due = now + LOOK_EVERY
        self._has_scheduler = self._has_scheduler or queries.offline.has_scheduler_facts()
        self.unseen = {signal for signal in self.unseen if not queries.offline.has_values(signal)}

    def grade(self, rule: Rule, score: RuleScore) -> None:
        if rule.when and not score.findings and not self._can_be(rule.when, True):
            score.data, score.missing_signals = "none", ["scheduler"]
        if rule.when and (missing := self.unseen.intersection(part.signal for part in inputs(rule.when))):
            score.missing_signals = sorted({signal.name for signal in missing})
            score.data = "partial" if score.findings or self._can_be(rule.when, True) else "none"

    def _can_be(self, condition: Condition, verdict: bool) -> bool:
        if isinstance(condition, Comparison):
            signals = [part.signal for part in inputs(condition)]
            never_true = not self._has_scheduler and any(one.name == ZERO_WITHOUT_SCHEDULER for one in signals)
            return self.unseen.isdisjoint(signals) and not (verdict and never_true)
        if isinstance(condition, Quantifier):
            return self._can_be(condition.condition, verdict)
        if isinstance(condition, Not):
            return self._can_be(condition.operand, not verdict)
        sides = self._can_be(condition.left, verdict), self._can_be(condition.right, verdict)
        return all(sides) if (condition.operator == "and") == verdict else any(sides)
