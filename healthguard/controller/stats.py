"""What the controller measures of its own work, for `status`, the metrics and the heartbeat."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from prometheus_client import Histogram

from healthguard.core.core import Core
from healthguard.core.decision import Decision
from healthguard.model.findings import Severity

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300)


@dataclass
class HeartbeatStatus:
    """The calls to the heartbeat's URL: how many worked, when the last did, and why the latest failed."""

    calls: int = 0
    last: float = 0.0
    error: str | None = None


class ControllerStats:
    """Owns the controller's histograms and counters. The controller gives it each decision."""

    def __init__(self, core: Core, clock: Callable[[], float]) -> None:
        self._core, self._clock = core, clock
        self.decided = 0.0
        """When signals were last judged and acted on without an error."""
        self.heartbeat: HeartbeatStatus | None = None
        """None while no heartbeat is meant to go out."""
        self.refresh_errors: dict[str, str | None] = {}
        """By channel: why open alerts do not reach every replica."""
        self.escalations: Counter[Severity] = Counter()
        """How often an incident has opened at each severity, or risen to it."""
        self.histograms: list[Histogram] = []
        self.decisions = self._histogram("decision_duration_seconds", "How long a decision held the event loop.")
        self._writes = self._histogram(
            "event_to_write_seconds", "From the arrival of a fault until the scheduler showed its node out."
        )
        self._noted = clock()
        self._awaited: dict[tuple[str, str], float] = {}
        """When the fault came, by scheduler and node key."""

    def _histogram(self, name: str, text: str) -> Histogram:
        histogram = Histogram(f"healthguard_{name}", text, ["cluster"], buckets=_BUCKETS, registry=None)
        self.histograms.append(histogram)
        return histogram.labels(self._core.options.planner.cluster)

    def note(self, decision: Decision) -> None:
        """Times the nodes that a new finding takes out at once. A wait for a slot, or a pause, is not counted."""
        now, queries = self._clock(), self._core.queries
        self.escalations.update(one.severity for one in decision.escalations)
        returned = {change.key for change in decision.action_changes if not change.action.out}
        for (scheduler, key), since in list(self._awaited.items()):
            if shown_out := queries.shown_out(key, scheduler):
                self._writes.observe(now - since)
            if shown_out is not False or key in returned:
                del self._awaited[scheduler, key]
        opened: dict[str | None, float] = {}
        for finding in decision.findings if decision.writes else ():
            if finding.action.out and finding.cleared is None and finding.opened >= self._noted:
                for key_or_none in map(queries.node_key, finding.nodes or [finding.node or ""]):
                    opened[key_or_none] = min(finding.opened, opened.get(key_or_none, now))
        for write in decision.writes:
            if (
                write.key in opened
                and write.intent.action.out
                and queries.shown_out(write.key, write.scheduler) is False
            ):
                self._awaited.setdefault((write.scheduler, write.key), opened[write.key])
        self._noted = now
