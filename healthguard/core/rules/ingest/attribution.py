"""Who holds each GPU: what schedulers and telemetry say, merged.

A job that anyone names on a GPU holds it. A GPU is free only if someone knows that, and no holding that might be on it
is unplaced. A node is worked out afresh only when its holdings, its GPUs or a source's word on them has changed.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.interning import shared
from healthguard.core.fleet.subjects import GpuSubject, Node, ReportedJobs
from healthguard.core.rules.ingest.gpu_matching import GpuRef, gpus_of_allocation
from healthguard.core.rules.ingest.identity import GpuResolver
from healthguard.core.rules.ingest.presence import MAX_SOURCES
from healthguard.model.allocations import Allocation
from healthguard.model.report import Job, Signals
from healthguard.model.signals import Scope

MAX_JOBS_PER_GPU = 64
_FREE: Signals = {"allocated": False, "standby": False}
_HELD: Signals = {"allocated": True, "standby": False}
_STANDBY: Signals = {"allocated": True, "standby": True}


class GpuOwner(NamedTuple):
    scheduler: str
    job: Job
    """As the scheduler gave it."""
    whole: bool
    """Every GPU that it holds is known."""


@dataclass(slots=True)
class _Worked:
    """What is kept from working a node out."""

    schedulers: dict[str, str] = field(default_factory=dict)
    names: dict[str, Job] = field(default_factory=dict)
    """By telemetry's name for it. It outlasts the holding while telemetry lags, so that no job changes its id."""


def qualified(scheduler: str, job_id: str) -> str:
    """The second scheduler of a type, `slurm-2`, counts its jobs from 1 as the first does."""
    return f"{scheduler}:{job_id}" if scheduler.rpartition("-")[2].isdigit() else job_id


def flags_of(jobs: Sequence[Job]) -> Signals:
    if not jobs:
        return _FREE
    return _STANDBY if jobs[0].standby and all(job.standby for job in jobs) else _HELD


class JobAttribution:
    def __init__(self, fleet: Fleet, identities: GpuResolver, stale_after: float) -> None:
        self._fleet, self._identities, self._stale_after = fleet, identities, stale_after
        self._held: dict[str, dict[str, tuple[Allocation, ...]]] = {}
        """By scheduler whose word stands, then by its name for the node."""
        self._unread: dict[str, float] = {}
        self._worked: dict[str, _Worked] = {}

    def holdings(self, scheduler: str, by_node: Mapping[str, Sequence[Allocation]], complete: bool, now: float) -> None:
        if not complete and scheduler not in self._held:
            return
        recovered = complete and self._unread.pop(scheduler, None) is not None
        first, held = scheduler not in self._held, self._held.setdefault(scheduler, {})
        changed = list(held.keys() - by_node.keys()) if complete else []
        for name in changed:
            del held[name]
        for name, holdings in by_node.items():
            if tuple(holdings) != held.get(name, ()):
                changed.append(name)
                held[name] = tuple(holdings)
                if not holdings:
                    del held[name]
        if first or recovered:
            self._rework(self._nodes_of(scheduler), now)
        else:
            self._rework((node for name in changed if (node := self._node(scheduler, name))), now)

    def failed(self, scheduler: str, now: float) -> None:
        """Its jobs cannot be read, or have yet to be. What it said stands for as long as any value does."""
        self._unread.setdefault(scheduler, now)

    def has_expired(self, now: float) -> bool:
        """Whether `advance` would now drop the jobs of a scheduler that cannot be read."""
        return any(now - since >= self._stale_after for since in self._unread.values())

    def advance(self, now: float) -> None:
        for scheduler, since in list(self._unread.items()):
            if now - since >= self._stale_after:
                del self._unread[scheduler]
                self._held.pop(scheduler, None)
                self._rework(self._nodes_of(scheduler), now)

    def hear(self, gpu: GpuSubject, jobs: list[Job] | None, source: str, now: float) -> None:
        """One report's word on a GPU. Call `settle` after the last."""
        words = gpu.words
        if jobs is not None:
            word, jobs = words.get(source), jobs and jobs[:MAX_JOBS_PER_GPU]
            if word and word.jobs == jobs and now - word.time < self._stale_after:
                word.time = now
            elif word or len(words) < MAX_SOURCES:
                words[shared(source)], gpu.node.jobs_outdated = ReportedJobs(_shared(*jobs), now), True
        if len(words) > (jobs is not None) and (jobs is not None or gpu.vouched):
            for stale in [name for name, word in words.items() if now - word.time >= self._stale_after]:
                del words[stale]
                gpu.node.jobs_outdated = True

    def settle(self, node: Node, now: float) -> None:
        worked = self._worked.get(node.key)
        if node.jobs_outdated or not worked or worked.schedulers != node.record.schedulers:
            self._withdraw(self._work_out(node, now))

    def forget(self, node: Node) -> None:
        self._worked.pop(node.key, None)

    def holders(self) -> dict[str, GpuOwner]:
        """By job id, from the schedulers that can be read now. It takes a pass over every holding."""
        found: dict[str, GpuOwner] = {}
        for scheduler, held in self._held.items():
            for name, holdings in () if scheduler in self._unread else held.items():
                node = self._node(scheduler, name)
                placed = {job.id for gpu in node.gpus for job in gpu.jobs or ()} if node else set()
                placed -= {job.id for job in node.unplaced} if node else set()
                for holding in holdings:
                    job_id = qualified(scheduler, holding.job.id)
                    whole = job_id in placed and (job_id not in found or found[job_id].whole)
                    found[job_id] = GpuOwner(scheduler, holding.job, whole)
        return found

    @property
    def knows_jobs(self) -> bool:
        return any(self._held.values())

    def places(self, node: Node, name: str) -> bool:
        """Whether a scheduler has this job or pod on the node."""
        return any(
            name in _aliases(holding) or name in (holding.job.id, qualified(scheduler, holding.job.id))
            for scheduler, listed in node.record.schedulers.items()
            for holding in self._held.get(scheduler, {}).get(listed, ())
        )

    def _node(self, scheduler: str, name: str) -> Node | None:
        return next((node for node in self._fleet.alike(name) if node.record.schedulers.get(scheduler) == name), None)

    def _nodes_of(self, scheduler: str) -> list[Node]:
        return [node for node in self._fleet.nodes.values() if scheduler in node.record.schedulers]

    def _rework(self, nodes: Iterable[Node], now: float) -> None:
        """Between reports, the flags must follow at once: a job that has just started must not look like leftovers."""
        changed = [gpu for node in nodes for gpu in self._work_out(node, now)]
        self._withdraw(changed)
        table = self._fleet.tables[Scope.GPU]
        if known := [gpu for gpu in changed if gpu.vouched]:
            table.flush()
            rows = np.array([gpu.row for gpu in known], np.intp)
            for name in _FREE:
                table.track_name(name)
                values = np.array([flags_of(gpu.jobs or ())[name] for gpu in known], np.float64)
                table.series[name].set(rows, values, np.full(len(rows), now))

    def _withdraw(self, changed: list[GpuSubject]) -> None:
        table = self._fleet.tables[Scope.GPU]
        if rows := [gpu.row for gpu in changed if gpu.jobs is None]:
            table.flush()
            for name in _FREE.keys() & table.series.keys():
                table.series[name].stamp.data[rows] = -np.inf

    def _work_out(self, node: Node, now: float) -> list[GpuSubject]:
        """Returns the GPUs whose jobs changed."""
        self._fleet.touch(node)
        bound = node.record.schedulers
        before = self._worked.get(node.key) or _Worked()
        holdings = [
            replace(holding, job=replace(holding.job, id=qualified(one, holding.job.id)), aliases=_aliases(holding))
            for one, name in bound.items()
            for holding in self._held.get(one, {}).get(name, ())
        ]
        told = {gpu: gpu.reported for gpu in node.gpus}
        said = {job.pod or job.id for jobs in told.values() for job in jobs or ()}
        names = {name: job for name, job in before.names.items() if name in said}
        names |= {alias: holding.job for holding in holdings for alias in holding.aliases}
        self._worked[node.key] = _Worked(dict(bound), names)
        held, node.unplaced = _place(node, holdings, told)
        # The slices of a holding may be in the next report.
        node.jobs_outdated = bool(node.unplaced) and any(gpu.mig for gpu in node.gpus)
        all_read = bool(bound) and all(one in self._held for one in bound)
        only = next(iter(bound)) if len(bound) == 1 else ""
        changed = []
        for gpu, reported in told.items():
            found = held.get(gpu, [])
            gpu.vouched = bool(found) or (all_read and not node.unplaced)
            for job in reported or ():
                job = _renamed(job, names.get(job.pod or job.id), only)
                if not any(one.id == job.id and job.pod in (None, one.pod) for one in found):
                    found.append(job)
            free = gpu.vouched or (reported is not None and not node.unplaced)
            jobs = _shared(*found[:MAX_JOBS_PER_GPU]) if found or free else None
            if gpu.record.missing is not None and now - gpu.record.missing >= self._stale_after:
                jobs, gpu.vouched = None, False
                gpu.words.clear()
            if jobs != gpu.jobs:
                self._identities.assign(gpu, jobs, now)
                changed.append(gpu)
        if node.findings and self._unread.keys().isdisjoint(bound):
            self._identities.end_missing_jobs(node, now)
        if changed:
            self._fleet.cover(node)
        return changed


@lru_cache(1024)
def _shared(*jobs: Job) -> list[Job]:
    """One list for all GPUs that have these jobs. It is never changed."""
    return list(jobs)


def _aliases(holding: Allocation) -> tuple[str, ...]:
    return (holding.job.pod or holding.job.id, *holding.aliases)


def _renamed(job: Job, known: Job | None, scheduler: str) -> Job:
    if known is None:
        job_id = qualified(scheduler, job.id)
        return job if job_id == job.id else replace(job, id=job_id)
    return replace(known, team=known.team or job.team, user=known.user or job.user, instance=job.instance)


def _place(
    node: Node, holdings: list[Allocation], told: Mapping[GpuSubject, list[Job] | None]
) -> tuple[dict[GpuSubject, list[Job]], list[Job]]:
    """The jobs on each GPU, and those of which a GPU cannot be told."""
    held: dict[GpuSubject, list[Job]] = {}
    unplaced: dict[str, Job] = {}
    for holding in holdings:
        named = [
            GpuRef(gpu, job.instance)
            for gpu, jobs in told.items()
            for job in jobs or ()
            if (job.pod or job.id) in holding.aliases
        ]
        seats, whole = gpus_of_allocation(node, holding, holdings, named)
        for gpu, instance in dict.fromkeys(seats):
            job = holding.job if instance is None else replace(holding.job, instance=instance)
            held.setdefault(gpu, []).append(job)
        if not whole:
            unplaced[holding.job.id] = holding.job
    return held, list(unplaced.values())
