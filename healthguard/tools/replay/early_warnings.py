"""Finds out, for each fatal Xid, whether another rule had warned of it.

A warning is a finding that notified or acted, on the same GPU or its whole node, or any finding that had the node out.
It is still open, or it cleared by itself within the last day. Two kinds of finding do not count. One is a finding that
the same fault caused. The other is one about stale telemetry, unless it had the node out: otherwise one monitoring
outage would count as a warning of all of the next day's faults.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from healthguard.catalogue import code_of, describe, kind_of
from healthguard.core.decision import Decision, JudgedEvent
from healthguard.core.queries import Queries
from healthguard.features.review.query import silence_rules
from healthguard.model.events import EventClass
from healthguard.model.findings import Action, Finding, Severity
from healthguard.model.report import Event
from healthguard.model.signals import Scope
from healthguard.policy.rules import Policy
from healthguard.tools.replay.result import FatalXid, Forewarning
from healthguard.tools.replay.scores import MAX_LISTED, Scores

REMEMBER = 86400.0
SAME_FAULT_WITHIN = 3600.0
MAX_REMEMBERED = 64


@dataclass
class _Fault:
    """A node's fatal Xids that came close together, with no repair between."""

    start: float
    last: float
    xids: dict[tuple[int | None, object], FatalXid] = field(default_factory=dict)
    """By the GPU's row and the event's code."""


class EarlyWarnings:
    """Owns the list of fatal Xids. `Replay` gives it each decision before `Scores` gets it. Nodes go by their keys."""

    def __init__(self, policy: Policy, scores: Scores) -> None:
        self._policy, self._scores = policy, scores
        self.xids: list[FatalXid] = []
        self.saw_events = False
        self._faults: dict[str, _Fault] = {}
        self._repaired: dict[str, float] = {}
        self._past: defaultdict[str, deque[Finding]] = defaultdict(lambda: deque(maxlen=MAX_REMEMBERED))
        self._stale_rules = silence_rules(policy)

    def take(self, queries: Queries, decision: Decision) -> None:
        cleared: dict[str | None, list[Finding]] = {}
        for finding in decision.findings:
            if finding.cleared is not None:
                cleared.setdefault(queries.node_key(finding.node or ""), []).append(finding)
        for judged in decision.events:
            if kind_of(judged.event.kind).is_fault:
                self.saw_events = True
                if judged.new > 0 and self._policy.classify(judged.event) is EventClass.FATAL:
                    self._take_xid(queries, judged, cleared.get(judged.key, []))
        for key, findings in cleared.items():
            for finding in findings:
                if key and finding.repaired is not None:
                    self._repaired[key] = finding.repaired
                elif key and _warns(finding):
                    self._past[key].append(finding)

    def _take_xid(self, queries: Queries, judged: JudgedEvent, cleared: list[Finding]) -> None:
        """`cleared` are the node's findings that cleared in the same decision, before or after the Xid."""
        now, key, gpu, event = judged.time, judged.key, judged.gpu, judged.event
        repaired = max(judged.rebooted or 0.0, self._repaired.get(key, 0.0))
        fault = self._faults.get(key)
        if fault is None or now - fault.last > SAME_FAULT_WITHIN or fault.start < repaired:
            fault = self._faults[key] = _Fault(now, now)
        fault.last, code = now, code_of(event) or (event.kind, event.code)
        # A line without an address usually follows one that had it.
        alike = (xid for (row, known), xid in fault.xids.items() if known == code and judged.gpu_row in (row, None))
        if earlier := next(alike, None):
            earlier.count += judged.new
            return
        name = queries.node(key, now).name
        candidates = [one.finding for one in queries.findings(key)]
        candidates += [replace(one, cleared=None) for one in cleared if (one.cleared or 0) > now]
        candidates += [one for one in self._past.get(key, ()) if (one.cleared or 0) > max(repaired, now - REMEMBER)]
        found = [one for one in candidates if one.opened < fault.start and self._is_warning(one, name, judged)]
        found.sort(key=lambda finding: finding.opened)
        real = [finding for finding in found if not finding.dry_run]
        holding = [finding.opened for finding in real if finding.action.out and finding.cleared is None]
        period = self._scores.out.get(key)
        xid = fault.xids[judged.gpu_row, code] = FatalXid(
            now,
            name,
            gpu.subject if gpu else None,
            *code,
            summary=f"{gpu.label}: {describe(event)}" if gpu else describe(event),
            count=judged.new,
            warned_before=now - real[0].opened if real else None,
            out_before=now - max(period.start, holding[0]) if period and holding else None,
            warnings=[Forewarning(f.rule, f.id, now - f.opened, f.cleared is None, f.dry_run) for f in found],
        )
        for rule in {finding.rule for finding in found} & self._scores.rules.keys():
            self._scores.rules[rule].fatal_xids_warned += 1
        if len(self.xids) < MAX_LISTED:
            self.xids.append(xid)
        else:
            self._scores.omitted["fatal_xids"] += 1

    def _is_warning(self, finding: Finding, node: str, xid: JudgedEvent) -> bool:
        about_it = (finding.scope is Scope.NODE and finding.rule not in self._stale_rules) or (
            finding.scope is Scope.GPU and (xid.gpu is None or finding.subject in (xid.gpu.subject, node))
        )
        has_node_out = finding.action.out and finding.cleared is None
        return (about_it or has_node_out) and _warns(finding) and not self._is_fatal(finding)

    def _is_fatal(self, finding: Finding) -> bool:
        """Whether a fatal Xid opened the finding."""
        events = (Event(tally.kind, code=tally.code, text=tally.text) for tally in finding.evidence.events[:1])
        return any(self._policy.classify(event) is EventClass.FATAL for event in events)


def _warns(finding: Finding) -> bool:
    return finding.severity is not Severity.INFO or finding.action is not Action.NONE
