"""Hands a page over to a ticket once its node is out and empty, because nobody needs to be woken for that node.

The schedulers are asked whether the node is empty. If they do not answer, the jobs in the node's telemetry decide. A
node whose work is unknown does not count as empty.
"""

from healthguard.core.fleet.subjects import Node
from healthguard.core.incidents.manager import IncidentManager
from healthguard.core.planner.planner import Planner
from healthguard.core.remediation.drains import DrainTracker
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.undo import UndoDict, UndoLog
from healthguard.model.signals import Scope

ANSWER_WITHIN = 60.0
"""How long to wait for the schedulers before telemetry decides."""
ALLOCATED = "allocated"


class PageHandOver:
    """`Core` makes one only if `incidents.hand_over` is set, and calls `advance` at each step."""

    def __init__(
        self, engine: RuleEngine, planner: Planner, incidents: IncidentManager, drains: DrainTracker, undo: UndoLog
    ) -> None:
        self._incidents, self._planner, self._drains, self._timing = incidents, planner, drains, engine.timing
        self._nodes, self._gpus = engine.fleet.nodes, engine.fleet.tables[Scope.GPU]
        self._gpus.track_name(ALLOCATED)
        self._offline = engine.timing.offline
        """In a replay there is no scheduler to ask, and a node is out as soon as that is decided."""
        self._no_work_since = UndoDict[str, float](undo)
        """For each watched node: since when it has been out with no known work on it."""

    def advance(self, now: float) -> None:
        out = (self._nodes[key] for key in sorted(self._planner.out) if key in self._nodes)
        watched = {
            node.key: node
            for node in out
            if self._incidents.pages_to_hand_over(node) and (self._offline or self._drains.is_closed(node))
        }
        for key in self._no_work_since.keys() - watched.keys():
            self._drains.stop_watching(key)
            del self._no_work_since[key]
        for key, node in watched.items():
            self._no_work_since.setdefault(key, now)
            if self._is_empty(node, now):
                self._incidents.hand_over(node, now)

    def _is_empty(self, node: Node, now: float) -> bool:
        if self._offline:
            return self._gpus_are_free(node, now)
        status = self._drains.watch(node, now)
        if status.work:
            self._no_work_since[node.key] = now
        waited = now - self._no_work_since[node.key] >= ANSWER_WITHIN
        return status.empty or (waited and self._gpus_are_free(node, now))

    def _gpus_are_free(self, node: Node, now: float) -> bool:
        """Whether fresh reports say of every GPU that it has no jobs. A report without `jobs` says nothing."""
        stamps = self._gpus.series[ALLOCATED].stamp.data
        reported = min((float(stamps[gpu.row]) for gpu in node.gpus), default=0.0)
        fresh = reported >= self._no_work_since[node.key] and now - reported < self._timing.stale_after
        return fresh and bool(node.gpus) and all(gpu.jobs == [] for gpu in node.gpus)
