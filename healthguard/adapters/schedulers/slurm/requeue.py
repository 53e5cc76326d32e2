"""Tells what runs on nodes, and takes their jobs one step nearer to being requeued.

Every order rests on a listing made just before it. Which jobs were signalled is kept in memory only: after a restart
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

LISTING_LASTS = 3.0
"""Seconds. A job that was listed longer ago might have restarted elsewhere, so its order waits for the next call."""
FORGET_AFTER = 300.0
"""An eviction that was not pursued for this long starts afresh, as its checkpoint is old."""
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
class _Notice:
    since: float
    pursued: float
    signalled: bool = False


class Requeuer:
    def __init__(
        self, transport: Transport, terms: EvictionOptions, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._transport, self._terms, self._clock = transport, terms, clock
        self._notices: dict[tuple[str, int], _Notice] = {}

    async def empty(self, requests: Sequence[DrainRequest]) -> dict[str, DrainStatus]:
        try:
            nodes = await self._transport.read([request.node for request in requests]) if requests else {}
            known = [request for request in requests if request.node in nodes]
            gres_conf = await asyncio.to_thread(self._gres_conf) if any(request.only for request in known) else ""
            jobs = await self._jobs(known)
        except SlurmError as error:
            return {request.node: _unknown(str(error)) for request in requests}
        answers = {request.node: _unknown("it has no such node") for request in requests}
        doomed: dict[str, list[SlurmJob]] = {}
        for request in known:
            name = request.node
            answers[name], doomed[name] = self._judge(request, nodes[name], jobs[name], gres_conf)
        failures = await self._end({job.name: job for of_node in doomed.values() for job in of_node})
        for name, of_node in doomed.items():
            causes = [answers[name].blocked, *(failures[job.name] for job in of_node)]
            answers[name] = replace(answers[name], blocked=next(filter(None, causes), None))
        return answers

    async def _jobs(self, requests: Sequence[DrainRequest]) -> dict[str, list[SlurmJob]]:
        """Nodes where nothing is to end come first, so that the listings behind orders are the newest."""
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
            return self._terms.gres_conf.read_text(errors="replace") if self._terms.gres_conf else ""
        return ""

    def _judge(
        self, request: DrainRequest, node: SlurmNode, jobs: list[SlurmJob], gres_conf: str
    ) -> tuple[DrainStatus, list[SlurmJob]]:
        """The node's answer, and the jobs to pursue, each as an order must name it."""
        jobs = sorted(jobs, key=lambda job: (len(job.id), job.id))
        if not node.readable:
            return _unknown("the node's state cannot be read"), []
        if not jobs and (busy := node.state & _BUSY):
            return _unknown(f"the node is {'+'.join(sorted(busy))}, yet no job shows; PrivateData can hide them"), []
        work = tuple(f"job {job.name}" for job in jobs)
        if not request.evict:
            return DrainStatus(work=work), []

        places = [(gpu, candidates(gres_conf, node, gpu)) for gpu in request.only]
        to_end, doomed, obstacles = [], [], []
        for job, name in zip(jobs, work, strict=True):
            verdicts = {_uses(job, node, gpu, indexes) for gpu, indexes in places} or {True}
            if verdicts == {False}:
                continue
            to_end.append(name)
            if job.state in _ENDING:
                continue
            if "DRAIN" not in node.state:
                obstacles.append("the node is not drained")
            elif True not in verdicts:
                obstacles.append(f"neither gres.conf nor telemetry tells whether {name} uses the sick GPU")
            elif not _can_requeue(job) and not self._terms.cancel:
                why = "it is marked --no-requeue" if job.batch else "it is interactive"
                obstacles.append(f"{name} cannot be requeued, as {why}")
            else:
                # Slurm requeues a heterogeneous job only as a whole, by its first component.
                doomed.append(replace(job, id=job.leader) if job.leader else job)
        return DrainStatus(work=work, to_end=tuple(to_end), blocked=next(iter(obstacles), None)), doomed

    async def _end(self, jobs: dict[str, SlurmJob]) -> dict[str, str | None]:
        """What went wrong with each job, if anything."""
        listed = self._clock()
        self._notices = {key: one for key, one in self._notices.items() if listed - one.pursued < FORGET_AFTER}
        turns = asyncio.Semaphore(PARALLEL_ORDERS)

        async def pursue(job: SlurmJob) -> str | None:
            async with turns:
                try:
                    if self._clock() - listed < LISTING_LASTS:
                        await self._step(job)
                except SlurmError as error:
                    return f"job {job.name}: {error}"
                return None

        return dict(zip(jobs, await asyncio.gather(*map(pursue, jobs.values())), strict=True))

    async def _step(self, job: SlurmJob) -> None:
        now, terms = self._clock(), self._terms
        key = (job.name, job.restarts)
        first = key not in self._notices
        notice = self._notices.setdefault(key, _Notice(now, now))
        notice.pursued = now
        in_grace = now - notice.since < terms.grace
        # Only a running job can act on a signal.
        if terms.checkpoint_signal and not notice.signalled and job.state == "RUNNING" and (first or in_grace):
            with suppress(NoAnswerError):
                await self._transport.signal(job, terms.checkpoint_signal)
            notice.since, notice.signalled = self._clock(), True
            log.info("job signalled", job=job.name, signal=terms.checkpoint_signal)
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


def _unknown(cause: str) -> DrainStatus:
    return DrainStatus(error=f"Slurm to say what runs there ({cause})")
