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
class Pulse:
    """How the heartbeat fares."""

    calls: int = 0
    last: float = 0.0
    error: str | None = None


class ControllerStats:
    def __init__(self, core: Core, clock: Callable[[], float]) -> None:
        self._core, self._clock = core, clock
        self.decided = 0.0
        """When signals were last judged and acted on without an error."""
        self.pulse: Pulse | None = None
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
        """Times the nodes that a new finding takes out at once. A wait for the limit or a pause is no latency."""
        now, planner = self._clock(), self._core.planner
        self.escalations.update(one.severity for one in decision.escalations)
        for (scheduler, key), since in list(self._awaited.items()):
            plan, shown = planner.plans.get(key), self._shown_out(scheduler, key)
            if shown:
                self._writes.observe(now - since)
            if shown is not False or not plan or not plan.action.out:
                del self._awaited[scheduler, key]
        for order in decision.writes:
            node = self._core.engine.fleet.nodes.get(order.key)
            if node and order.intent.action.out and self._shown_out(order.scheduler, order.key) is False:
                findings = (case.finding for case in node.findings.values())
                if new := [one.opened for one in findings if one.action.out and one.opened >= self._noted]:
                    self._awaited.setdefault((order.scheduler, order.key), min(new))
        self._noted = now

    def _shown_out(self, scheduler: str, key: str) -> bool | None:
        view = self._core.planner.views.get(key, {}).get(scheduler)
        return view.action.out if view else None
