"""Which signals a policy needs, and which of them a history ever had."""

import math

from healthguard.core.queries import Queries
from healthguard.model.signals import Scope
from healthguard.policy.expressions import Comparison, Condition, Not, Quantifier, inputs
from healthguard.policy.rules import Policy, Rule
from healthguard.tools.replay.result import ReplayResult, RuleScore

LOOK_EVERY = 300.0
"""A value's time stamp stays until a reboot or the end of its job, so it is enough to look this often."""


def wanted_signals(*policies: Policy) -> dict[Scope, set[str]]:
    wanted: dict[Scope, set[str]] = {scope: set() for scope in Scope}
    for part in (part for policy in policies for rule in policy.rules for part in rule.reads):
        wanted[part.signal.scope].add(part.signal.name)
    return wanted


def grade_without_xids(policy: Policy, result: ReplayResult) -> None:
    """Marks the rules on events as not tested. Call it if the history's source could not have shown an Xid."""
    on_events = {rule.name for rule in policy.rules if rule.events}
    for score in result.rules:
        if score.rule in on_events:
            score.data, score.missing_signals = "none", [*score.missing_signals, "xid"]


class SignalCoverage:
    """Owns the set of signals that the history has not shown so far. `Replay` calls `look` now and then."""

    def __init__(self, policy: Policy) -> None:
        self.unseen = {part.signal for rule in policy.rules if rule.when for part in inputs(rule.when)}
        self.due = -math.inf

    def look(self, queries: Queries, now: float) -> None:
        self.due = now + LOOK_EVERY
        self.unseen = {signal for signal in self.unseen if not queries.offline.has_values(signal)}

    def grade(self, rule: Rule, score: RuleScore) -> None:
        if rule.when and (missing := self.unseen.intersection(part.signal for part in inputs(rule.when))):
            score.missing_signals = sorted({signal.name for signal in missing})
            score.data = "partial" if score.findings or self._can_be(rule.when, True) else "none"

    def _can_be(self, condition: Condition, verdict: bool) -> bool:
        if isinstance(condition, Comparison):
            return self.unseen.isdisjoint(part.signal for part in inputs(condition))
        if isinstance(condition, Quantifier):
            return self._can_be(condition.condition, verdict)
        if isinstance(condition, Not):
            return self._can_be(condition.operand, not verdict)
        sides = self._can_be(condition.left, verdict), self._can_be(condition.right, verdict)
        return all(sides) if (condition.operator == "and") == verdict else any(sides)
