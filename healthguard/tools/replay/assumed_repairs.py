"""Repairs that a history does not show, so that a node is not out for the rest of it.

Only the finding is closed. What the engine knows of the Xid gauge stays, so a code that still stands is no new fault.
For the same reason, a finding whose condition is still true waits until that is known to be false.
"""

import heapq
import math
from collections.abc import Iterable

from healthguard.core.fleet.interning import without
from healthguard.core.fleet.subjects import ActiveFinding, GpuSubject, Node
from healthguard.core.rules.engine import RuleEngine
from healthguard.model.durations import format_duration
from healthguard.model.findings import Finding
from healthguard.model.timing import EPSILON

LOOK_AGAIN = 300.0


class AssumedRepairs:
    def __init__(self, engine: RuleEngine, after: float | None) -> None:
        self._engine, self._after = engine, after
        self._due: list[tuple[float, str]] = []
        self._known: set[str] = set()
        self._standing: list[str] = []
        self._looked = -math.inf

    def take(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            case = self._engine.findings.by_id.get(finding.id)
            if case is None:
                self._known.discard(finding.id)
            elif self._after is not None and isinstance(case.rule.clear, str) and finding.id not in self._known:
                self._known.add(finding.id)
                heapq.heappush(self._due, (finding.last_seen + self._after, finding.id))

    def next_deadline(self) -> float:
        return self._due[0][0] if self._due else math.inf

    def advance(self, now: float) -> None:
        cases = self._engine.findings.by_id
        if self._standing and now - self._looked >= LOOK_AGAIN:
            self._looked = now
            for case in [cases[key] for key in self._standing if key in cases]:
                if self._is_false(case, now):
                    self._repair(case, now)
            self._standing = [key for key in self._standing if key in cases]
        while self._after is not None and self.next_deadline() <= now + EPSILON:
            key = heapq.heappop(self._due)[1]
            if key not in cases:
                continue
            if (due := cases[key].finding.last_seen + self._after) > now + EPSILON:
                heapq.heappush(self._due, (due, key))
            elif self._is_true(cases[key]):
                self._standing.append(key)
            else:
                self._repair(cases[key], now)

    def _is_true(self, case: ActiveFinding) -> bool:
        timers = self._engine.conditions[case.subject.scope].timers.get(case.rule.name)
        return timers is not None and not math.isnan(timers.true_since.data[case.subject.row])

    def _is_false(self, case: ActiveFinding, now: float) -> bool:
        if self._is_true(case) or not case.rule.when:
            return False
        verdict, _ = self._engine.conditions[case.subject.scope].look(case.rule.when, case.subject.row, now)
        return bool(verdict.false[0])

    def _repair(self, case: ActiveFinding, now: float) -> None:
        if case.rule.events and isinstance(case.subject, Node | GpuSubject):
            case.subject.record.counting = without(case.subject.record.counting, case.rule.name)
        case.finding.repaired = now
        self._engine.findings.close(case, now, f"a repair is assumed after {format_duration(self._after or 0)}")
