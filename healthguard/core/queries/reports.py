"""The queries that the API needs before it accepts a report. Most run for every report, so they are cheap."""

from collections.abc import Iterable, Set

from healthguard.core.fleet.moved_gpus import was_here
from healthguard.core.fleet.subjects import Node
from healthguard.core.fleet.table import MAX_SIGNALS
from healthguard.core.rules.engine import CONDITION_ENDED, RuleEngine
from healthguard.core.rules.ingest.attribution import qualified
from healthguard.core.rules.ingest.identity import MAX_GPUS
from healthguard.core.rules.ingest.reports import MAX_PORTS
from healthguard.model.signals import Scope

__all__ = ["CONDITION_ENDED", "MAX_GPUS", "MAX_PORTS", "ReportQueries"]


class ReportQueries:
    def __init__(self, engine: RuleEngine) -> None:
        self._engine, self._fleet = engine, engine.fleet
        self._gpus, self._ports = self._fleet.tables[Scope.GPU], self._fleet.tables[Scope.PORT]
        self._nodes = self._fleet.tables[Scope.NODE]

    def could_name_a_node(self, name: str) -> bool:
        """Whether any known node has this host name, with or without a domain."""
        return bool(self._fleet.alike(name))

    def scheduler_names(self, key: str) -> dict[str, str]:
        """The node's name in each scheduler that manages it."""
        return dict(self._fleet.nodes[key].record.schedulers)

    def job_count(self, key: str | None) -> int:
        """A job counts once for each of the node's GPUs that it holds."""
        return sum(len(gpu.jobs or ()) for gpu in self._fleet.nodes[key].gpus) if key else 0

    def had_gpu(self, key: str, uuid: str | None, time: float) -> bool:
        """Whether this GPU was in the node at that time. Then no other node's report about it was true."""
        gpu = self._fleet.nodes[key].by_uuid.get(uuid or "")
        return gpu is not None and was_here(gpu, time)

    @property
    def device_changes(self) -> int:
        """A counter that rises whenever a GPU or port is added or removed, or its values are wiped."""
        return self._gpus.resets + self._ports.resets

    def new_node_signals(self, names: Set[str]) -> Set[str]:
        """Which of these node signals have no column yet. None of them, once there is no room for more columns."""
        known = self._nodes.series
        return frozenset() if names <= known.keys() or len(known) >= MAX_SIGNALS else names - known.keys()

    @property
    def knows_jobs(self) -> bool:
        """Whether any scheduler has listed a job."""
        return self._engine.attribution.knows_jobs

    def foreign_jobs(self, names: Iterable[str], key: str | None, now: float) -> set[str]:
        """Which of these jobs or pods a scheduler has placed on other nodes, and not on this one."""
        node = None if key is None else self._fleet.nodes[key]
        return {name for name in names if self._is_foreign(name, node, now)}

    def _is_foreign(self, name: str, node: Node | None, now: float) -> bool:
        has_job_on = self._engine.attribution.has_job_on
        if node and has_job_on(node, name):
            return False
        for spelling in {name, *(qualified(one, name) for one in (node.record.schedulers if node else ()))}:
            job = self._engine.job_signals.find(spelling, now)
            if job is None or (node and has_job_on(node, job.name)):
                continue
            if any(has_job_on(gpu.node, job.name) for gpu in job.gpus if gpu.known_to_scheduler):
                return True
        return False
