"""Finds the nodes that have paged, are out and hold no work, so that their pages can be handed over to tickets.

The schedulers are asked. Telemetry's jobs stand in only where no answer comes. Unknown is never empty.
"""

from healthguard.core.fleet.subjects import Node
from healthguard.core.fleet.table import SignalTable
from healthguard.core.incidents.manager import IncidentManager
from healthguard.core.planner.planner import Planner
from healthguard.core.remediation.drains import DrainTracker
from healthguard.model.timing import TimingOptions

ANSWER_WITHIN = 60.0
ALLOCATED = "allocated"


class PageDowngrader:
    def __init__(
        self,
        incidents: IncidentManager,
        planner: Planner,
        drains: DrainTracker,
        gpus: SignalTable,
        timing: TimingOptions,
    ) -> None:
        self._incidents, self._planner, self._drains, self._timing = incidents, planner, drains, timing
        self._gpus = gpus
        self._simulated = timing.offline
        """In a replay, a node is out as soon as that is decided, and there is no scheduler to ask."""
        self._doubt: dict[str, float] = {}
        """Since when each node has been out with no work known on it."""

    def look(self, nodes: dict[str, Node], now: float) -> None:
        self._gpus.track_name(ALLOCATED)
        out = (nodes[key] for key in sorted(self._planner.out) if key in nodes)
        watched = {
            node.key: node
            for node in out
            if self._incidents.to_hand_over(node) and (self._simulated or self._drains.closed(node))
        }
        for key in self._doubt.keys() - watched.keys():
            self._drains.unwatch(key)
        self._doubt = {key: self._doubt.get(key, now) for key in watched}
        for node in watched.values():
            if self._is_empty(node, now):
                self._incidents.hand_over(node, now)

    def _is_empty(self, node: Node, now: float) -> bool:
        if self._simulated:
            return self._gpus_are_free(node, now)
        occupancy = self._drains.watch(node, now)
        if occupancy.work:
            self._doubt[node.key] = now
        return occupancy.empty or (now - self._doubt[node.key] >= ANSWER_WITHIN and self._gpus_are_free(node, now))

    def _gpus_are_free(self, node: Node, now: float) -> bool:
        """Only a report that names a GPU's jobs, or says that it has none, is news of them."""
        stamps = self._gpus.series[ALLOCATED].stamp.data
        reported = min((float(stamps[gpu.row]) for gpu in node.gpus), default=0.0)
        fresh = reported >= self._doubt[node.key] and now - reported < self._timing.stale_after
        return fresh and bool(node.gpus) and all(gpu.jobs == [] for gpu in node.gpus)
