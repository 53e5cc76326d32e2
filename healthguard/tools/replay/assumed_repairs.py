"""Assumes the repairs that a history does not show, so that a node is not out for the rest of it."""

import heapq
import math
from collections.abc import Iterable

from healthguard.core.core import Core
from healthguard.core.inputs import RepairAssumed
from healthguard.core.queries import Queries
from healthguard.model.findings import Finding
from healthguard.model.text import format_duration
from healthguard.model.timing import EPSILON

RETRY_EVERY = 300.0


class AssumedRepairs:
    """Owns the times at which repairs are due. `Replay` calls `advance` before each step, and `take` after it.

    A finding whose condition is still true when its repair is due stays open until the condition is known to be false.
    """

    def __init__(self, after: float | None) -> None:
        self._after = after
        self._due: list[tuple[float, str]] = []
        self._known: set[str] = set()
        self._still_true: list[str] = []
        self._retried = -math.inf

    def take(self, queries: Queries, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if finding.cleared is not None:
                self._known.discard(finding.id)
            elif self._after is not None and finding.id not in self._known:
                rule = queries.rule(finding.rule)
                if rule and isinstance(rule.clear, str):
                    self._known.add(finding.id)
                    heapq.heappush(self._due, (finding.last_seen + self._after, finding.id))

    def next_deadline(self) -> float:
        return self._due[0][0] if self._due else math.inf

    def advance(self, core: Core, now: float) -> None:
        if self._still_true and now - self._retried >= RETRY_EVERY:
            self._retried = now
            self._still_true = [one for one in self._still_true if not self._clears(core, one, now, needs_false=True)]
        while self._after is not None and self.next_deadline() <= now + EPSILON:
            finding = heapq.heappop(self._due)[1]
            last_seen = core.queries.offline.last_seen(finding)
            if last_seen is not None and last_seen + self._after > now + EPSILON:
                heapq.heappush(self._due, (last_seen + self._after, finding))
            elif not self._clears(core, finding, now, needs_false=False):
                self._still_true.append(finding)

    def _clears(self, core: Core, finding: str, now: float, needs_false: bool) -> bool:
        """Assumes a repair, and returns whether the finding is closed afterwards."""
        if core.queries.offline.last_seen(finding) is not None:
            because = f"a repair is assumed after {format_duration(self._after or 0)}"
            core.apply(RepairAssumed(finding, because, needs_false), now)
        return core.queries.offline.last_seen(finding) is None
