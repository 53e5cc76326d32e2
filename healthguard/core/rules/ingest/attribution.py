"""Which jobs hold each GPU, from what the schedulers and the telemetry say together.

If any of them names a job on a GPU, the job holds it. A GPU is free only if one of them knows that it is, and every
allocation on the node has been matched to its GPUs. A node is matched again only when its allocations, its GPUs or the
jobs that a source reports on them have changed.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.interning import shared
from healthguard.core.fleet.subjects import SCHEDULER, TELEMETRY, GpuSubject, Node, ReportedJobs
from healthguard.core.rules.findings import FindingSet
from healthguard.core.rules.ingest.gpu_matching import GpuRef, gpus_of_allocation
from healthguard.core.rules.ingest.identity import GpuResolver
from healthguard.core.rules.ingest.job_claims import JobClaims, outranks
from healthguard.core.rules.ingest.presence import MAX_SOURCES
from healthguard.core.undo import UndoDict
from healthguard.model.allocations import Allocation
from healthguard.model.report import Job, Signals, storable, storable_text
from healthguard.model.signals import Scope

MAX_JOBS_PER_GPU = 64
MAX_MATCHED_AT_ONCE = 8192
"""Each event of a report can change a GPU. Once this many GPUs and jobs were matched for them, the rest must wait."""
_FREE: Signals = {"allocated": False, "standby": False}
_HELD: Signals = {"allocated": True, "standby": False}
_STANDBY: Signals = {"allocated": True, "standby": True}


class GpuOwner(NamedTuple):
    scheduler: str
    job: Job
    """As the scheduler gave it."""
    whole: bool
    """Whether every GPU that it holds is known."""


@dataclass(slots=True)
class _LastMatch:
    """What is kept from the last time that a node's jobs were matched to its GPUs."""

    schedulers: dict[str, str] = field(default_factory=dict)
    names: dict[str, Job] = field(default_factory=dict)
    """The scheduler's jobs, by the names that telemetry uses for them.

    An entry stays for as long as telemetry shows the job, even after its allocation ends, so its id never changes.
    """


def qualified(scheduler: str, job_id: str) -> str:
    """A job's id in the core. A second scheduler of one type, such as `slurm-2`, gives the same ids as the first."""
    return storable_text(f"{scheduler}:{job_id}" if scheduler.rpartition("-")[2].isdigit() else job_id)


def _in_core(scheduler: str, job: Job) -> Job:
    job_id = qualified(scheduler, job.id)
    return storable(job if job_id == job.id else replace(job, id=job_id))


def flags_of(jobs: Sequence[Job]) -> Signals:
    """The signals `allocated` and `standby` of a GPU that has these jobs."""
    if not jobs:
        return _FREE
    return _STANDBY if jobs[0].standby and all(job.standby for job in jobs) else _HELD


class JobAttribution:
    """Owns the schedulers' allocations. `Core` gives it those, and `ReportIngest` the jobs that reports name."""

    def __init__(self, fleet: Fleet, findings: FindingSet, gpu_resolver: GpuResolver, stale_after: float) -> None:
        self._fleet, self._gpu_resolver, self._stale_after = fleet, gpu_resolver, stale_after
        self._claims = JobClaims(fleet, findings, gpu_resolver, self.has_job_on)
        self._has_schedulers = False
        self._allocations = UndoDict[str, dict[str, tuple[Allocation, ...]]](fleet.undo)
        """By scheduler, then by its name for the node. A scheduler is dropped when its list of jobs goes stale."""
        self._failed_since = UndoDict[str, float](fleet.undo)
        """By scheduler: since when its jobs could not be read."""
        self._last_match = UndoDict[str, _LastMatch](fleet.undo)
        self._matched: tuple[str, float, int] = "", 0.0, 0
        """The key of the node that `match_jobs` last matched, the time, and how much it has matched at that time."""

    def set_has_schedulers(self, has_schedulers: bool) -> None:
        """Without a scheduler nothing can confirm a job, and no node can be taken out. So all reports are believed."""
        self._fleet.undo.set_attributes(self, {"_has_schedulers": has_schedulers})

    def take_allocations(
        self, scheduler: str, by_node: Mapping[str, Sequence[Allocation]], complete: bool, now: float
    ) -> None:
        if not complete and scheduler not in self._allocations:
            return
        recovered = complete and self._failed_since.pop(scheduler, None) is not None
        first = scheduler not in self._allocations
        held = self._allocations.setdefault(scheduler, UndoDict(self._fleet.undo))
        changed = list(held.keys() - by_node.keys()) if complete else []
        for name in changed:
            del held[name]
        for name, allocations in by_node.items():
            if tuple(allocations) != held.get(name, ()):
                changed.append(name)
                held[name] = tuple(allocations)
                if not allocations:
                    del held[name]
        if first or recovered:
            self._match_now(self._nodes_of(scheduler), now)
        else:
            self._match_now((node for name in changed if (node := self._node(scheduler, name))), now)

    def failed(self, scheduler: str, now: float) -> None:
        """The scheduler's jobs cannot be read, or have not been read yet. Its last list is used until it is stale."""
        self._failed_since.setdefault(scheduler, now)

    def has_expired(self, now: float) -> bool:
        """Whether `advance` would now drop the jobs of a scheduler that cannot be read."""
        return any(now - since >= self._stale_after for since in self._failed_since.values())

    def advance(self, now: float) -> None:
        for scheduler, since in list(self._failed_since.items()):
            if now - since >= self._stale_after:
                del self._failed_since[scheduler]
                self._allocations.pop(scheduler, None)
                self._match_now(self._nodes_of(scheduler), now)

    def take_reported(
        self, gpu: GpuSubject, jobs: list[Job] | None, source: str, now: float, token: str | None = None
    ) -> None:
        """Takes the jobs that a report names on one GPU. Call `match_jobs` after the report's last GPU."""
        by_source = gpu.jobs_by_source
        if jobs is not None:
            last, jobs = by_source.get(source), jobs and jobs[:MAX_JOBS_PER_GPU]
            if last and last.jobs == jobs and now - last.time < self._stale_after:
                last.time = now
            elif last or len(by_source) < MAX_SOURCES:
                by_source[shared(source)] = ReportedJobs(_shared(*jobs), now, token if self._has_schedulers else None)
                gpu.node.jobs_outdated = True
                self._fleet.undo.set_attributes(self, {"_matched": ("", 0.0, 0)})
        if len(by_source) > (jobs is not None) and (jobs is not None or gpu.known_to_scheduler):
            for stale in [name for name, last in by_source.items() if now - last.time >= self._stale_after]:
                del by_source[stale]
                gpu.node.jobs_outdated = True

    def match_jobs(self, node: Node, now: float) -> None:
        last = self._last_match.get(node.key)
        if node.jobs_outdated or not last or last.schedulers != node.record.schedulers:
            done = self._matched[2] if self._matched[:2] == (node.key, now) else 0
            if done < MAX_MATCHED_AT_ONCE:
                self._unset_flags(self._match(node, now))
                done += sum(1 + len(gpu.jobs or ()) for gpu in node.gpus)
                self._fleet.undo.set_attributes(self, {"_matched": (node.key, now, done)})

    def forget(self, node: Node) -> None:
        self._last_match.pop(node.key, None)

    def owners(self) -> dict[str, GpuOwner]:
        """By job id, from the schedulers that can be read now. It visits every allocation."""
        found: dict[str, GpuOwner] = {}
        for scheduler, held in self._allocations.items():
            for name, allocations in () if scheduler in self._failed_since else held.items():
                node = self._node(scheduler, name)
                matched = {job.id for gpu in node.gpus for job in gpu.jobs or ()} if node else set()
                matched -= {job.id for job in node.unmatched_jobs} if node else set()
                for allocation in allocations:
                    job_id = qualified(scheduler, allocation.job.id)
                    whole = job_id in matched and (job_id not in found or found[job_id].whole)
                    found[job_id] = GpuOwner(scheduler, storable(allocation.job), whole)
        return found

    @property
    def knows_jobs(self) -> bool:
        return any(self._allocations.values())

    def has_job_on(self, node: Node, name: str) -> bool:
        """Whether a scheduler has this job or pod on the node, which need not be one that we manage."""
        return any(
            name in _aliases(allocation) or name in (allocation.job.id, qualified(scheduler, allocation.job.id))
            for scheduler, held in self._allocations.items()
            for allocation in held.get(node.record.schedulers.get(scheduler, node.name), ())
        )

    def _node(self, scheduler: str, name: str) -> Node | None:
        return next((node for node in self._fleet.alike(name) if node.record.schedulers.get(scheduler) == name), None)

    def _nodes_of(self, scheduler: str) -> list[Node]:
        return [node for node in self._fleet.nodes.values() if scheduler in node.record.schedulers]

    def _match_now(self, nodes: Iterable[Node], now: float) -> None:
        """Sets the flags at once, without waiting for a report. Else a new job's processes would look left behind."""
        changed = [gpu for node in nodes for gpu in self._match(node, now)]
        self._unset_flags(changed)
        table = self._fleet.tables[Scope.GPU]
        if known := [gpu for gpu in changed if gpu.known_to_scheduler]:
            table.flush()
            rows = np.array([gpu.row for gpu in known], np.intp)
            for name in _FREE:
                table.track_name(name)
                values = np.array([flags_of(gpu.jobs or ())[name] for gpu in known], np.float64)
                table.series[name].set(rows, values, np.full(len(rows), now))

    def _unset_flags(self, changed: list[GpuSubject]) -> None:
        table = self._fleet.tables[Scope.GPU]
        if rows := [gpu.row for gpu in changed if gpu.jobs is None]:
            table.flush()
            for name in _FREE.keys() & table.series.keys():
                table.series[name].stamp.set(np.array(rows), -np.inf)

    def _match(self, node: Node, now: float) -> list[GpuSubject]:
        """Returns the GPUs whose jobs changed."""
        self._fleet.touch(node)
        self._fleet.undo.add(setattr, node, "jobs_outdated", True)
        self._fleet.undo.save_attributes(node, "unmatched_jobs")
        schedulers = node.record.schedulers
        before = self._last_match.get(node.key) or _LastMatch()
        allocations = [
            replace(allocation, job=_in_core(one, allocation.job), aliases=_aliases(allocation))
            for one, name in schedulers.items()
            for allocation in self._allocations.get(one, {}).get(name, ())
        ]
        by_telemetry = {gpu: gpu.reported_jobs for gpu in node.gpus}
        reported_names = {job.pod or job.id for jobs in by_telemetry.values() for job in jobs or ()}
        names = {name: job for name, job in before.names.items() if name in reported_names}
        names |= {alias: allocation.job for allocation in allocations for alias in allocation.aliases}
        self._last_match[node.key] = _LastMatch(dict(schedulers), names)
        held, node.unmatched_jobs = _find_gpus(node, allocations, by_telemetry)
        # The next report may list the MIG slices that an allocation names.
        node.jobs_outdated = bool(node.unmatched_jobs) and any(gpu.mig for gpu in node.gpus)
        all_read = bool(schedulers) and all(one in self._allocations for one in schedulers)
        only = next(iter(schedulers)) if len(schedulers) == 1 else ""
        witnesses = self._witnesses(node, allocations, names, only)
        own_ids, displaced = self._claims.admit(node, witnesses, now)
        changed = []
        for gpu, reported in by_telemetry.items():
            found = held.get(gpu, [])
            is_known = bool(found) or (all_read and not node.unmatched_jobs)
            for job in reported or ():
                job = _renamed(job, names.get(job.pod or job.id), only)
                if job.id in own_ids:
                    job = replace(job, id=own_ids[job.id])
                if not any(one.id == job.id and job.pod in (None, one.pod) for one in found):
                    found.append(job)
            free = is_known or (reported is not None and not node.unmatched_jobs)
            jobs = _shared(*found[:MAX_JOBS_PER_GPU]) if found or free else None
            if gpu.record.missing is not None and now - gpu.record.missing >= self._stale_after:
                jobs, is_known = None, False
                gpu.jobs_by_source.clear()
            if is_known != gpu.known_to_scheduler:
                self._fleet.undo.set_attributes(gpu, {"known_to_scheduler": is_known})
            if jobs != gpu.jobs:
                self._gpu_resolver.assign(gpu, jobs, now)
                changed.append(gpu)
        self._claims.note(node, {own_ids.get(job_id, job_id): witness for job_id, witness in witnesses.items()})
        if node.findings and self._failed_since.keys().isdisjoint(schedulers):
            self._gpu_resolver.end_missing_jobs(node, now)
        if changed:
            self._fleet.facts_changed(node)
        if displaced:
            self._match_now(displaced, now)
        return changed

    def _witnesses(
        self, node: Node, allocations: list[Allocation], names: Mapping[str, Job], scheduler: str
    ) -> dict[str, str]:
        """By id: the best witness of each job on the node."""
        witnesses = dict.fromkeys((allocation.job.id for allocation in allocations), SCHEDULER)
        for gpu in node.gpus:
            for reported in gpu.jobs_by_source.values():
                for job in reported.jobs:
                    known, witness = names.get(job.pod or job.id), reported.token or TELEMETRY
                    job_id = known.id if known else qualified(scheduler, job.id)
                    if job_id not in witnesses:
                        witnesses[job_id] = SCHEDULER if self.has_job_on(node, job_id) else witness
                    elif outranks(witness, witnesses[job_id]):
                        witnesses[job_id] = witness
        return witnesses


@lru_cache(1024)
def _shared(*jobs: Job) -> list[Job]:
    """All GPUs that have these jobs share one list, so never change it."""
    return list(jobs)


def _aliases(allocation: Allocation) -> tuple[str, ...]:
    return (allocation.job.pod or allocation.job.id, *allocation.aliases)


def _renamed(job: Job, known: Job | None, scheduler: str) -> Job:
    """Gives a job from telemetry the id that its scheduler has for it."""
    if known is None:
        return _in_core(scheduler, job)
    return storable(replace(known, team=known.team or job.team, user=known.user or job.user, instance=job.instance))


def _find_gpus(
    node: Node, allocations: list[Allocation], by_telemetry: Mapping[GpuSubject, list[Job] | None]
) -> tuple[dict[GpuSubject, list[Job]], list[Job]]:
    """Returns the jobs on each GPU, and the jobs whose GPUs are not all known."""
    held: dict[GpuSubject, list[Job]] = {}
    unmatched: dict[str, Job] = {}
    for allocation in allocations:
        named = [
            GpuRef(gpu, job.instance)
            for gpu, jobs in by_telemetry.items()
            for job in jobs or ()
            if (job.pod or job.id) in allocation.aliases
        ]
        refs, whole = gpus_of_allocation(node, allocation, allocations, named)
        for gpu, instance in dict.fromkeys(refs):
            job = allocation.job if instance is None else replace(allocation.job, instance=instance)
            held.setdefault(gpu, []).append(job)
        if not whole:
            unmatched[allocation.job.id] = allocation.job
    return held, list(unmatched.values())
