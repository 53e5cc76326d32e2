"""Polls Slurm for its jobs, with one call for all of them, and cancels one when told to."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from healthguard.adapters.schedulers.base import JobObserver
from healthguard.adapters.schedulers.slurm.gres import listed_minors
from healthguard.adapters.schedulers.slurm.job_listing import UNNAMED
from healthguard.adapters.schedulers.slurm.nodes import GpuJob, SlurmError, SlurmJob, SlurmNode, Transport
from healthguard.model.allocations import Allocation, PendingJob
from healthguard.model.report import Job
from healthguard.model.text import one_line

MAX_BACK_OFF = 30.0
_BUSY = ("ALLOCATED", "MIXED")


@dataclass(frozen=True)
class JobOptions:
    team: str = "account"
    """The field of `GpuJob` that names the team."""
    standby_qos: frozenset[str] = frozenset()
    gres_conf: Path | None = None


class JobPoller:
    """Implements `watch_jobs` and `end_job` for SlurmScheduler."""

    def __init__(self, transport: Transport, interval: float, options: JobOptions) -> None:
        self._transport, self._interval, self._options = transport, interval, options
        self._gres_conf = ""
        self._minors: dict[str, list[int]] = {}
        self._busy: set[str] = set()

    def note_nodes(self, polled: Iterable[SlurmNode]) -> None:
        """Takes each poll of the nodes, against which the list of jobs is checked."""
        self._busy = _busy_nodes(polled)

    async def watch(self, observer: JobObserver) -> None:
        before: dict[str, list[Allocation]] | None = None
        pause = self._interval
        while True:
            try:
                listed = await self._transport.gpu_jobs()
                await self._check_none_hidden(listed)
            except SlurmError as error:
                observer.jobs_failed(str(error))
                before, pause = None, max(self._interval, min(2 * pause, MAX_BACK_OFF))
            else:
                by_node, changed, pending = await asyncio.to_thread(self._summarize, listed, before or {})
                if changed or before is None:
                    observer.allocations(changed, complete=before is None)
                observer.pending_jobs(pending)
                before, pause = by_node, self._interval
            await asyncio.sleep(pause)

    async def end(self, job: Job) -> str | None:
        if job.id.startswith(UNNAMED):
            return "scontrol does not show the job's number plainly"
        try:
            # A job that was requeued keeps its id, and its new run must not be ended for what the old run did.
            parts = [one for one in await self._transport.gpu_jobs() if one.gres and one.id == job.id]
            if any(one.started == job.started for one in parts):
                if any(self._job(one).standby for one in parts):
                    return "it is a standby, or suspended"
                await self._transport.cancel(SlurmJob(id=job.id, state="RUNNING", nodes=frozenset()))
        except SlurmError as error:
            return str(error)
        return None

    async def _check_none_hidden(self, listed: Sequence[GpuJob]) -> None:
        """Raises if PrivateData seems to hide other users' jobs. Otherwise their GPUs would look free."""
        if len({one.user for one in listed}) > 1:
            return
        unexplained = sorted(self._busy.difference(*(one.gres for one in listed)))
        if not unexplained or await self._transport.jobs(unexplained):
            return
        # Their jobs may have ended since the nodes were polled.
        if still := _busy_nodes((await self._transport.read(unexplained)).values()):
            raise SlurmError(f"{min(still)} is allocated, yet no job shows on it; PrivateData can hide them")

    def _summarize(
        self, listed: Sequence[GpuJob], before: dict[str, list[Allocation]]
    ) -> tuple[dict[str, list[Allocation]], dict[str, list[Allocation]], list[PendingJob]]:
        """Returns all allocations, the allocations of the nodes that changed, and the pending jobs."""
        self._read_gres_conf()
        by_node: dict[str, list[Allocation]] = {}
        jobs: dict[str, Job] = {}
        waiting: dict[str | None, tuple[int, int]] = {}
        for one in sorted(listed, key=lambda one: (len(one.number), one.number)):
            job = jobs.setdefault(one.id, self._job(one))
            if one.wants:
                gpus, count = waiting.get(job.team, (0, 0))
                waiting[job.team] = gpus + one.wants * one.waiting, count + one.waiting
            for node, indexes in one.gres.items():
                positions = self._gpu_positions(node, sorted(indexes or ()))
                # If the indexes are unknown, the count is 0, so that the job is not taken to have all the node's GPUs.
                count = len(indexes or ())
                allocation = Allocation(node=node, job=job, count=count, indexes=positions, aliases=(one.number,))
                by_node.setdefault(node, []).append(allocation)
        changed = {
            node: by_node.get(node, [])
            for node in by_node.keys() | before.keys()
            if by_node.get(node) != before.get(node)
        }
        pending = [PendingJob(team, *waiting[team]) for team in sorted(waiting, key=lambda team: team or "")]
        return by_node, changed, pending

    def _job(self, one: GpuJob) -> Job:
        # Slurm puts a star before a default wckey.
        team = getattr(one, self._options.team).removeprefix("*")
        return Job(
            one.id,
            team=one_line(team, 128) or None,
            user=one_line(one.user, 128) or None,
            name=one_line(one.name, 128) or None,
            standby=one.suspended or one.qos in self._options.standby_qos,
            started=one.started,
        )

    def _read_gres_conf(self) -> None:
        with suppress(OSError):
            text = self._options.gres_conf.read_text(errors="replace") if self._options.gres_conf else ""
            if text != self._gres_conf:
                self._gres_conf, self._minors = text, {}

    def _gpu_positions(self, node: str, indexes: list[int]) -> tuple[int, ...]:
        """Turns GRES indexes into positions among all the node's GPUs, as Slurm may have only some. Empty if unsure."""
        if node not in self._minors:
            self._minors[node] = listed_minors(self._gres_conf, node)
        if not (minors := self._minors[node]):
            return tuple(indexes)
        if any(index >= len(minors) for index in indexes):
            return ()
        # Some versions of Slurm count the files as they are listed, and some as they sort.
        as_listed, as_sorted = ({order[index] for index in indexes} for order in (minors, sorted(minors)))
        return tuple(sorted(as_sorted)) if as_listed == as_sorted else ()


def _busy_nodes(polled: Iterable[SlurmNode]) -> set[str]:
    return {node.name for node in polled if "gpu" in node.gres and not node.state.isdisjoint(_BUSY)}
