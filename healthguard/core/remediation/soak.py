"""Times how long each repaired finding has looked healthy."""

import math
from collections.abc import Callable

from healthguard.core.fleet.subjects import ActiveFinding
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.undo import Undoable, UndoDict, UndoLog
from healthguard.model.timing import EPSILON

STAYED_HEALTHY = "it was repaired, and stayed healthy"


class Soak(Undoable):
    """Owns the soak timers, for `RemediationManager`. They are not stored, so a restart starts every soak again."""

    def __init__(self, engine: RuleEngine, undo: UndoLog) -> None:
        super().__init__(undo)
        self._engine = engine
        self._timers = UndoDict[str, tuple[float, float]](undo)
        """By finding id: the time of the repair, and since when the finding has looked healthy after that repair."""
        self._advanced = -math.inf

    def healthy_since(self, active: ActiveFinding) -> float | None:
        timer = self._timers.get(active.finding.id)
        return timer[1] if timer and timer[0] == active.finding.repaired else None

    def restart(self, active: ActiveFinding, now: float) -> None:
        if self.healthy_since(active) != now:
            self._timers.pop(active.finding.id, None)

    def advance(self, now: float, needs_verification: Callable[[ActiveFinding], bool]) -> None:
        """Updates the timers, each time after the rules have judged all signals.

        A finding clears here after the plain `soak`, unless it is left to `verification.verify`.
        """
        engine = self._engine
        if engine.judged_all_at <= self._advanced:
            return
        self._advanced, healthy = engine.judged_all_at, set()
        for active in list(engine.findings.timed.values()):
            repaired = active.finding.repaired
            if repaired is None or active.nodes[0].in_maintenance or not engine.clearer.looks_healthy(active, now):
                continue
            if (since := self.healthy_since(active)) is None:
                self._timers[active.finding.id] = repaired, (since := now)
            if now >= since + engine.timing.soak - EPSILON and not needs_verification(active):
                engine.findings.close(active, now, STAYED_HEALTHY)
            else:
                healthy.add(active.finding.id)
        for finding_id in self._timers.keys() - healthy:
            del self._timers[finding_id]
