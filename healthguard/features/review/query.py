"""Counts what followed each rule's findings. It reads nothing that changes, so it can run on any thread.

Fatal faults are known from the findings that they opened, dry runs included.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import attrgetter
from statistics import median
from typing import NamedTuple

from healthguard.catalogue import kind_of
from healthguard.features.review.schema import Review, RuleReview
from healthguard.model.commands import AuditEntry, Command
from healthguard.model.events import EventClass
from healthguard.model.findings import SYSTEM_RULES, Action, Finding, Severity
from healthguard.model.hosts import expand, normal
from healthguard.model.report import Event
from healthguard.model.signals import Scope
from healthguard.policy.rules import Policy

SAME_FAULT = 60.0
"""Fatal events on a node within this time are one fault. A finding that opens this shortly before is no warning."""
AFTERMATH = 3600.0
"""Until the node is repaired or released, fatal events within this time of each other are also one fault."""
_BY_A_PERSON = ("a person released", "the node was released")


class FatalFault(NamedTuple):
    time: float
    gpus: set[str]


class ReviewPeriod(NamedTuple):
    start: float
    end: float
    horizon: float
    keep_history: float
    oldest: float | None = None
    """The earliest time in the history before `start`."""


def silence_rules(policy: Policy) -> set[str]:
    """The rules about missing telemetry.

    Their findings count as a warning only while they keep the node out. Otherwise one monitoring outage would count as
    a warning of every fault that follows it.
    """
    return {rule.name for rule in policy.rules if {read.signal.name for read in rule.reads} == {"silent"}}


def review(findings: Sequence[Finding], log: Iterable[AuditEntry], policy: Policy, period: ReviewPeriod) -> Review:
    faults, silences, about_staleness = _faults(findings, policy), _silences(log), silence_rules(policy)
    rows = {
        rule.name: RuleReview(rule=rule.name, severity=rule.severity, action=rule.action, dry_run=rule.dry_run)
        for rule in policy.rules
    }
    nodes: dict[str, set[str]] = {}
    lead_times: dict[str, list[float]] = {}
    warned: set[tuple[str, float]] = set()
    for finding in sorted(findings, key=lambda finding: finding.opened):
        if finding.rule in SYSTEM_RULES or finding.opened < period.start:
            continue
        name, names = finding.rule, _node_names(finding)
        if name not in rows:
            rows[name] = RuleReview(rule=name, severity=finding.severity, action=finding.action, in_policy=False)
        row = rows[name]
        nodes.setdefault(name, set()).update(names)
        _count(row, finding, [span for node in names for span in silences.get(node, ())], period.end)
        if any(time - finding.opened < SAME_FAULT for time in _fatal_times(finding, policy)):
            row.fatal += 1
            continue
        first, last = finding.opened + SAME_FAULT, finding.opened + period.horizon
        if name in about_staleness:
            last = min(last, finding.cleared or last) if finding.action.out else -math.inf
        later = [(node, fault) for node in names for fault in _between(faults.get(node, []), first, last)]
        if not later:
            row.undecided += last > period.end
            continue
        own = [fault for _, fault in later if finding.scope is Scope.GPU and finding.subject in fault.gpus]
        row.followed += 1
        row.followed_on_gpu += bool(own)
        lead_times.setdefault(name, []).append(min(fault.time for _, fault in later) - finding.opened)
        # Most nodes have an `info` or a job's finding within a week, so those would seem to predict every fault.
        if finding.node and (finding.severity is not Severity.INFO or finding.action is not Action.NONE):
            warned.update((node, fault.time) for node, fault in later)
    for name, row in rows.items():
        row.nodes = len(nodes.get(name, ()))
        if name in lead_times:
            row.lead_seconds, row.shortest_lead_seconds = median(lead_times[name]), min(lead_times[name])
    earliest = [finding.opened for finding in findings] + ([] if period.oldest is None else [period.oldest])
    return Review(
        start=period.start,
        end=period.end,
        horizon_seconds=period.horizon,
        history_from=min(earliest, default=None),
        keep_history_seconds=period.keep_history,
        fatal_faults=sum(fault.time >= period.start for of_node in faults.values() for fault in of_node),
        warned_of=len(warned),
        rules=sorted(rows.values(), key=lambda row: (-row.fired, row.rule)),
    )


def _count(row: RuleReview, finding: Finding, silences: list[tuple[float, float]], now: float) -> None:
    row.fired += 1
    row.last_fired = finding.opened
    row.open += finding.cleared is None
    closed = (finding.cleared_because or "").startswith(_BY_A_PERSON)
    released = finding.cleared if closed and finding.released is None else finding.released
    # A release after a repair does not override the rule. Nor does one during a dry run, which kept no node out.
    if released is not None and not finding.dry_run and (finding.repaired is None or finding.repaired > released):
        row.overridden += 1
        row.rested += finding.cleared != released
    end = now if finding.cleared is None else finding.cleared
    row.silenced += any(since <= end and until > finding.opened for since, until in silences)


def _node_names(finding: Finding) -> list[str]:
    return [normal(name) for name in ([finding.node] if finding.node else finding.nodes)]


def _fatal_times(finding: Finding, policy: Policy) -> list[float]:
    return [
        tally.first
        for tally in finding.evidence.events
        if kind_of(tally.kind).is_fault
        and policy.classify(Event(tally.kind, code=tally.code, text=tally.text)) is EventClass.FATAL
    ]


def _faults(findings: Iterable[Finding], policy: Policy) -> dict[str, list[FatalFault]]:
    """The fatal faults of each node, in time order."""
    seen = [
        (time, normal(one.node), one.subject, one.repaired or one.cleared or math.inf)
        for one in findings
        if one.node
        for time in _fatal_times(one, policy)
    ]
    faults: dict[str, list[FatalFault]] = {}
    same_fault_until: dict[str, float] = {}
    for time, node, subject, over in sorted(seen):
        of_node = faults.setdefault(node, [])
        if not of_node or time >= same_fault_until[node]:
            of_node.append(FatalFault(time, set()))
        of_node[-1].gpus.add(subject)
        same_fault_until[node] = max(same_fault_until.get(node, 0.0), time + SAME_FAULT, min(time + AFTERMATH, over))
    return faults


def _between(faults: list[FatalFault], first: float, last: float) -> list[FatalFault]:
    time = attrgetter("time")
    return faults[bisect_left(faults, first, key=time) : bisect_right(faults, last, key=time)]


def _silences(log: Iterable[AuditEntry]) -> dict[str, list[tuple[float, float]]]:
    """The start and end of each silence, by node. A later silence ends the one before it."""
    spans: dict[str, list[tuple[float, float]]] = {}
    for entry in sorted((entry for entry in log if entry.command is Command.SILENCE), key=lambda entry: entry.id):
        # The audit log truncates a very long hostlist, which may then be invalid.
        with suppress(ValueError):
            for name in expand(entry.nodes):
                of_node = spans.setdefault(normal(name), [])
                if of_node:
                    of_node[-1] = of_node[-1][0], min(of_node[-1][1], entry.time)
                if entry.until and entry.until > entry.time:
                    of_node.append((entry.time, entry.until))
    return spans
