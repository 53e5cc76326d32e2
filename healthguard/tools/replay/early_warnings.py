"""For each fatal Xid: whether another rule had seen it coming.

A warning is a finding that told someone or acted, on that GPU or its whole node, or one that had the node out. It is
still open, or cleared by itself within the last day. What a fault leaves behind is no warning of the Xids that follow.
Nor is silence, unless it had the node out: one monitoring outage would foretell all of the next day's faults.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from healthguard.catalogue import code_of, describe
from healthguard.core.fleet.subjects import GpuSubject, Node
from healthguard.core.rules.engine import RuleEngine
from healthguard.features.review.query import silence_rules
from healthguard.model.events import EventClass
from healthguard.model.findings import Action, Finding, Severity
from healthguard.model.report import Event
from healthguard.model.signals import Scope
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
    xids: dict[tuple[GpuSubject | None, object], FatalXid] = field(default_factory=dict)


class EarlyWarnings:
    def __init__(self, engine: RuleEngine, scores: Scores) -> None:
        self._engine, self._scores = engine, scores
        self.xids: list[FatalXid] = []
        self.saw_events = False
        self._faults: dict[Node, _Fault] = {}
        self._repaired: dict[Node, float] = {}
        self._past: defaultdict[Node, deque[Finding]] = defaultdict(lambda: deque(maxlen=MAX_REMEMBERED))
        self._of_silence = silence_rules(engine.policy)
        engine.watch_faults(self._see)

    def take(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if finding.cleared is None or not (node := self._engine.fleet.find(finding.node or "")):
                continue
            if finding.repaired is not None:
                self._repaired[node] = finding.repaired
            elif _warns(finding):
                self._past[node].append(finding)

    def _see(self, node: Node, gpu: GpuSubject | None, event: Event, new: int, now: float) -> None:
        self.saw_events = True
        if new <= 0 or self._engine.policy.classify(event) is not EventClass.FATAL:
            return
        repaired = max(node.rebooted or 0.0, self._repaired.get(node, 0.0))
        fault = self._faults.get(node)
        if fault is None or now - fault.last > SAME_FAULT_WITHIN or fault.start < repaired:
            fault = self._faults[node] = _Fault(now, now)
        fault.last, code = now, code_of(event) or (event.kind, event.code)
        # A line without an address usually follows one that had it.
        alike = (xid for (slot, known), xid in fault.xids.items() if known == code and gpu in (slot, None))
        if earlier := next(alike, None):
            earlier.count += new
            return
        found = sorted(self._warnings(node, gpu, fault.start, repaired, now), key=lambda finding: finding.opened)
        real = [finding for finding in found if not finding.dry_run]
        holding = [finding.opened for finding in real if finding.action.out and finding.cleared is None]
        spell = self._scores.out.get(node)
        xid = fault.xids[gpu, code] = FatalXid(
            now,
            node.name,
            gpu.name if gpu else None,
            *code,
            summary=f"{gpu.record.identity.label}: {describe(event)}" if gpu else describe(event),
            count=new,
            warned_before=now - real[0].opened if real else None,
            out_before=now - max(spell.start, holding[0]) if spell and holding else None,
            warnings=[Forewarning(f.rule, f.id, now - f.opened, f.cleared is None, f.dry_run) for f in found],
        )
        for rule in {finding.rule for finding in found} & self._scores.rules.keys():
            self._scores.rules[rule].fatal_xids_warned += 1
        if len(self.xids) < MAX_LISTED:
            self.xids.append(xid)
        else:
            self._scores.omitted["fatal_xids"] += 1

    def _warnings(
        self, node: Node, gpu: GpuSubject | None, by: float, repaired: float, now: float
    ) -> Iterator[Finding]:
        recent = [f for f in self._past.get(node, ()) if (f.cleared or 0) > max(repaired, now - REMEMBER)]
        for finding in [case.finding for case in node.findings.values()] + recent:
            about_it = (finding.scope is Scope.NODE and finding.rule not in self._of_silence) or (
                finding.scope is Scope.GPU and (gpu is None or finding.subject in (gpu.name, node.name))
            )
            holds_node = finding.action.out and finding.cleared is None
            if finding.opened < by and (about_it or holds_node) and _warns(finding) and not self._is_fatal(finding):
                yield finding

    def _is_fatal(self, finding: Finding) -> bool:
        """Whether it is itself the news of a fatal Xid."""
        events = (Event(tally.kind, code=tally.code, text=tally.text) for tally in finding.evidence.events[:1])
        return any(self._engine.policy.classify(event) is EventClass.FATAL for event in events)


def _warns(finding: Finding) -> bool:
    return finding.severity is not Severity.INFO or finding.action is not Action.NONE
