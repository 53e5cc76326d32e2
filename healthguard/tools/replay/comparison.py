"""What a change of policy adds and removes, from two replays of one history."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import fields
from typing import Literal

from msgspec import Struct

from healthguard.core.queries.offline import fault_of
from healthguard.model.findings import Finding
from healthguard.policy.rules import Policy, Rule
from healthguard.tools.replay.result import FatalXid, ReplayResult, ReplayTotals, RuleScore
from healthguard.tools.replay.tables import count_already_out, count_warned

_TEXT_FIELDS = {"summary", "template", "runbook", "rationale", "when_text"}
"""The fields of a rule that are only text. They change nothing that a replay counts."""
_KEYS = {"events": "xid", "for_duration": "for", "gpu_only": "target"}


class RuleChange(Struct):
    rule: str
    change: Literal["added", "removed", "changed", "affected"]
    """`affected` means that the rule is the same but its figures differ, as when another rule takes its slots."""
    keys: list[str]
    old: RuleScore | None
    new: RuleScore | None


class FindingPair(Struct):
    old: Finding
    new: Finding


class FatalXidChange(Struct):
    old: FatalXid | None
    new: FatalXid | None


class PolicyComparison(Struct):
    totals: ReplayTotals
    """This and the next five fields are the old policy's."""
    findings: int
    night_pages: int
    hours_at_limit: float
    fatal_xids_warned: int
    fatal_xids_out: int
    rules: list[RuleChange]
    added: list[Finding]
    removed: list[Finding]
    changed: list[FindingPair]
    """Found by both, with another severity, action, start or end."""
    nodes_added: list[str]
    """Out at some time under the new policy, and never under the old."""
    nodes_removed: list[str]
    fatal_xids: list[FatalXidChange]
    unknown: list[str]
    """The notes on what the replay could not know, for those that apply only to the old policy."""
    complete: bool
    """False if a replay had more findings than it lists. The lists then end where the shorter one does."""


def compare(old: ReplayResult, new: ReplayResult, old_policy: Policy, new_policy: Policy) -> PolicyComparison:
    until = min((one.findings[-1].opened for one in (old, new) if "findings" in one.omitted), default=math.inf)
    added, removed, changed = _match(*([f for f in one.findings if f.opened < until] for one in (old, new)))
    was_out, is_out = ({period.node for period in one.out} for one in (old, new))
    return PolicyComparison(
        totals=old.totals,
        findings=sum(score.findings for score in old.rules),
        night_pages=old.night_pages,
        hours_at_limit=old.limit.hours_at_limit,
        fatal_xids_warned=count_warned(old),
        fatal_xids_out=count_already_out(old),
        rules=list(_rules(old, new, old_policy, new_policy)),
        added=added,
        removed=removed,
        changed=changed,
        nodes_added=sorted(is_out - was_out),
        nodes_removed=sorted(was_out - is_out),
        fatal_xids=list(_xids(old, new)),
        unknown=[line for line in old.assumptions.unknown if line not in new.assumptions.unknown],
        complete=until == math.inf,
    )


def _end(finding: Finding) -> float:
    return math.inf if finding.cleared is None else finding.cleared


def _effect(finding: Finding) -> tuple[object, ...]:
    return finding.severity, finding.action, finding.dry_run, finding.opened, finding.cleared


def _match(old: list[Finding], new: list[Finding]) -> tuple[list[Finding], list[Finding], list[FindingPair]]:
    """Two findings are the same if they are of one rule and subject, and overlap in time."""
    waiting: defaultdict[str, deque[Finding]] = defaultdict(deque)
    for finding in old:
        waiting[fault_of(finding)].append(finding)
    added, removed, changed = [], [], []
    for finding in new:
        queue = waiting[fault_of(finding)]
        while queue and _end(queue[0]) < finding.opened:
            removed.append(queue.popleft())
        if not queue or queue[0].opened > _end(finding):
            added.append(finding)
        elif _effect(before := queue.popleft()) != _effect(finding):
            changed.append(FindingPair(before, finding))
    removed += (finding for queue in waiting.values() for finding in queue)
    return added, sorted(removed, key=lambda finding: finding.opened), changed


def _keys(old: Rule, new: Rule) -> list[str]:
    names = (field.name for field in fields(Rule) if field.name not in _TEXT_FIELDS)
    return [_KEYS.get(name, name) for name in names if getattr(old, name) != getattr(new, name)]


def _rules(old: ReplayResult, new: ReplayResult, old_policy: Policy, new_policy: Policy) -> Iterator[RuleChange]:
    old_rules, new_rules = ({rule.name: rule for rule in one.rules} for one in (old_policy, new_policy))
    old_scores, new_scores = ({score.rule: score for score in one.rules} for one in (old, new))
    for name in new_rules | old_rules:
        before, after = old_scores.get(name), new_scores.get(name)
        if before is None or after is None:
            yield RuleChange(name, "removed" if before else "added", [], before, after)
        elif keys := _keys(old_rules[name], new_rules[name]):
            yield RuleChange(name, "changed", keys, before, after)
        elif before != after:
            yield RuleChange(name, "affected", [], before, after)


def _xids(old: ReplayResult, new: ReplayResult) -> Iterator[FatalXidChange]:
    before, after = ({(x.time, x.node, x.gpu, x.kind, x.code): x for x in one.fatal_xids} for one in (old, new))
    for key in sorted(before | after, key=lambda key: key[:2]):
        pair = before.get(key), after.get(key)
        leads = {(xid.warned_before, xid.out_before) if xid else (None, None) for xid in pair}
        if len(leads) > 1:
            yield FatalXidChange(*pair)
