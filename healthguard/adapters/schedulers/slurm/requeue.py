"""Lists the jobs on nodes, and evicts them step by step: a checkpoint signal, a grace time, and then a requeue.

The jobs are listed again just before each step. Which jobs were signalled is kept only in memory. After a restart
they are signalled again, and get their whole grace time again.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import structlog
from msgspec.structs import replace

from healthguard.adapters.schedulers.slurm.gres import candidates
from healthguard.adapters.schedulers.slurm.nodes import NoAnswerError, SlurmError, SlurmJob, SlurmNode, Transport
from healthguard.adapters.schedulers.slurm.views import count_gpus
from healthguard.model.drains import DrainRequest, DrainStatus, SickGpu

MAX_LISTING_AGE = 3.0
"""Seconds. A job that was listed longer ago might have restarted elsewhere, so its order waits for the next call."""
FORGET_AFTER = 300.0
"""An eviction with no step for this many seconds starts again, because the job's checkpoint is old by then."""
PARALLEL_ORDERS = 4
_BUSY = frozenset({"ALLOCATED", "MIXED", "COMPLETING", "DRAINING", "UNKNOWN", "ERROR"})
_ENDING = frozenset({"COMPLETING", "STAGE_OUT"})

log = structlog.get_logger(scheduler="slurm")


@dataclass(frozen=True)
class EvictionOptions:
    checkpoint_signal: str | None = None
    grace: float = 0.0
    cancel: bool = False
    """Whether a job that cannot be requeued is cancelled."""
    gres_conf: Path | None = None


@dataclass
class _Eviction:
    since: float
    last_step: float
    signalled: bool = False


class Requeuer:
    """Implements `empty` for SlurmScheduler."""

    def __init__(
        self, transport: Transport, options: EvictionOptions, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._transport, self._options, self._clock = transport, options, clock
        self._evictions: dict[tuple[str, int], _Eviction] = {}

    async def empty(self, requests: Sequence[DrainRequest]) -> dict[str, DrainStatus]:
        try:
            nodes = await self._transport.read([request.node for request in requests]) if requests else {}
            known = [request for request in requests if request.node in nodes]
            gres_conf = await asyncio.to_thread(self._gres_conf) if any(request.only for request in known) else ""
            jobs = await self._jobs(known)
        except SlurmError as error:
            return {request.node: _unknown(str(error)) for request in requests}
        statuses = {request.node: _unknown("it has no such node") for request in requests}
        to_evict: dict[str, list[SlurmJob]] = {}
        for request in known:
            name = request.node
            statuses[name], to_evict[name] = self._plan(request, nodes[name], jobs[name], gres_conf)
        failures = await self._evict({job.name: job for of_node in to_evict.values() for job in of_node})
        for name, of_node in to_evict.items():
            errors = [statuses[name].blocked, *(failures[job.name] for job in of_node)]
            blocked = next(filter(None, errors), None)
            ending = tuple(f"job {job.name}" for job in of_node if blocked and not failures[job.name])
            statuses[name] = replace(statuses[name], blocked=blocked, ending=ending)
        return statuses

    async def _jobs(self, requests: Sequence[DrainRequest]) -> dict[str, list[SlurmJob]]:
        """The nodes to evict are listed last, so that their listings are as new as possible."""
        groups: dict[tuple[bool, bool], set[str]] = {}
        for request in requests:
            groups.setdefault((request.evict, request.evict and bool(request.only)), set()).add(request.node)
        jobs: dict[str, list[SlurmJob]] = {request.node: [] for request in requests}
        for (_, gpus), names in sorted(groups.items()):
            for job in await self._transport.jobs(sorted(names), gpus):
                for name in job.nodes & names:
                    jobs[name].append(job)
        return jobs

    def _gres_conf(self) -> str:
        with suppress(OSError):
            return self._options.gres_conf.read_text(errors="replace") if self._options.gres_conf else ""
        return ""

    def _plan(
        self, request: DrainRequest, node: SlurmNode, jobs: list[SlurmJob], gres_conf: str
    ) -> tuple[DrainStatus, list[SlurmJob]]:
        """Returns the node's status and the jobs to evict. Each job has the id that scontrol needs for it."""
        jobs = sorted(jobs, key=lambda job: (len(job.id), job.id))
        if not node.readable:
            return _unknown("the node's state cannot be read"), []
        if not jobs and (busy := node.state & _BUSY):
            return _unknown(f"the node is {'+'.join(sorted(busy))}, yet no job shows; PrivateData can hide them"), []
        work = tuple(f"job {job.name}" for job in jobs)
        if not request.evict:
            return DrainStatus(work=work), []

        gpu_indexes = [(gpu, candidates(gres_conf, node, gpu)) for gpu in request.only]
        to_end, to_evict, obstacles = [], [], []
        for job, name in zip(jobs, work, strict=True):
            uses = {_uses(job, node, gpu, indexes) for gpu, indexes in gpu_indexes} or {True}
            if uses == {False}:
                continue
            to_end.append(name)
            if job.state in _ENDING:
                continue
            if "DRAIN" not in node.state:
                obstacles.append("the node is not drained")
            elif True not in uses:
                obstacles.append(f"neither gres.conf nor telemetry tells whether {name} uses the sick GPU")
            elif not _can_requeue(job) and not self._options.cancel:
                why = "it is marked --no-requeue" if job.batch else "it is interactive"
                obstacles.append(f"{name} cannot be requeued, as {why}")
            else:
                # Slurm requeues a heterogeneous job only as a whole, by its first component.
                to_evict.append(replace(job, id=job.leader) if job.leader else job)
        return DrainStatus(work=work, to_end=tuple(to_end), blocked=next(iter(obstacles), None)), to_evict

    async def _evict(self, jobs: dict[str, SlurmJob]) -> dict[str, str | None]:
        """Takes the next step for each job. Returns each job's error, or None."""
        listed = self._clock()
        self._evictions = {key: one for key, one in self._evictions.items() if listed - one.last_step < FORGET_AFTER}
        slots = asyncio.Semaphore(PARALLEL_ORDERS)

        async def step(job: SlurmJob) -> str | None:
            async with slots:
                try:
                    if self._clock() - listed < MAX_LISTING_AGE:
                        await self._step(job)
                except SlurmError as error:
                    return f"job {job.name}: {error}"
                return None

        return dict(zip(jobs, await asyncio.gather(*map(step, jobs.values())), strict=True))

    async def _step(self, job: SlurmJob) -> None:
        now, options = self._clock(), self._options
        key = (job.name, job.restarts)
        first = key not in self._evictions
        eviction = self._evictions.setdefault(key, _Eviction(now, now))
        eviction.last_step = now
        in_grace = now - eviction.since < options.grace
        # Only a running job can act on a signal.
        if options.checkpoint_signal and not eviction.signalled and job.state == "RUNNING" and (first or in_grace):
            with suppress(NoAnswerError):
                await self._transport.signal(job, options.checkpoint_signal)
            eviction.since, eviction.signalled = self._clock(), True
            log.info("job signalled", job=job.name, signal=options.checkpoint_signal)
        elif in_grace:
            return
        elif _can_requeue(job):
            await self._transport.requeue(job)
            log.info("job requeued", job=job.name)
        else:
            await self._transport.cancel(job)
            log.info("job cancelled", job=job.name)


def _can_requeue(job: SlurmJob) -> bool:
    return job.batch and job.requeue


def _uses(job: SlurmJob, node: SlurmNode, gpu: SickGpu, indexes: frozenset[int] | None) -> bool | None:
    """Whether a job holds a GPU, which has one of these GRES indexes. None when that cannot be told."""
    held = job.gpus.get(node.name)
    if gpu.jobs and {job.id, job.name} & set(gpu.jobs):
        return True
    if held and (len(held) == count_gpus(node.gres) or (indexes and indexes <= held)):
        return True
    if gpu.jobs is not None or held == frozenset() or (held and indexes and held.isdisjoint(indexes)):
        return False
    return None


def _unknown(error: str) -> DrainStatus:
    return DrainStatus(error=f"Slurm to say what runs there ({error})")
