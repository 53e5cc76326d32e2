"""The counts of `distinct` rules, which tell a faulty job from a faulty GPU.

The same event on many nodes of one job shows that the job is at fault. The same event from many jobs on one GPU shows
that the GPU is. A GPU's count is in its node's record, and a job's count is a record of its own.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice

import msgspec
from msgspec import Struct

from healthguard.core.changes import ChangeSet
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import GpuSubject, JobSubject, Node
from healthguard.core.rules.findings import FindingSet
from healthguard.core.undo import UndoDict, UndoList
from healthguard.model.records import RecordKind
from healthguard.model.report import Event, Job
from healthguard.model.timing import Timestamp
from healthguard.policy.rules import Rule

AFTER_JOB = 120.0
"""For this long after a job has left a GPU, the free GPU's events still count as that job's."""
MAX_SPREADS = 4096
MAX_SIGHTINGS = 256
MAX_STORED_GPUS = 1024
STORE_EVERY = 1.0
"""Once a job has a finding, further events change little, so its count is stored at most this often."""
PREFIX = "spread "

_Key = tuple[str, str, str]
"""A rule's name, a job's id and a kind of event."""


@dataclass
class _Spread:
    """The GPUs on which one job has had one kind of event, each with the time of its last one."""

    gpus: dict[GpuSubject, float] = field(default_factory=dict)
    latest: float = 0.0
    blamed: bool = False
    """Whether the job has been found to be at fault."""
    within: float = 0.0
    stored_at: float = 0.0

    def has_expired(self, now: float) -> bool:
        return now - self.latest > self.within


class StoredSpread(Struct):
    key: _Key = msgspec.field(name="key")
    seen: list[tuple[str, str, Timestamp]] = msgspec.field(name="seen")
    """A node's key, a GPU's name and a time."""
    latest: Timestamp = msgspec.field(name="latest")
    blamed: bool = msgspec.field(name="blamed")
    within: float = msgspec.field(name="within")


def job_behind(gpu: GpuSubject, now: float) -> Job | None:
    """The job that an event on this GPU belongs to. None if there is none, or if several share the GPU."""
    jobs = gpu.jobs or (gpu.former_jobs if now - gpu.freed <= AFTER_JOB else [])
    return jobs[0] if len({job.id for job in jobs}) == 1 else None


def _token_behind(gpu: GpuSubject, job: Job) -> str | None:
    """The id of the token on whose word alone the job is on this GPU's node."""
    return (gpu.node.claims or {}).get(job.id)


def _counted_as(gpu: GpuSubject, job: Job) -> str:
    """What a token alone says of a job is counted apart, so that it cannot add to the real job's count."""
    return f"{job.id} by {token}" if (token := _token_behind(gpu, job)) else job.id


def _kind_of(event: Event) -> str:
    return f"{event.kind}:{event.code}"


class DistinctCounter:
    """Owns the `StoredSpread` records. `EventJudge` gives it the events that match a `distinct` rule."""

    def __init__(self, fleet: Fleet, findings: FindingSet, changes: ChangeSet) -> None:
        self._fleet, self._findings, self._changes = fleet, findings, changes
        self._spreads = UndoDict[_Key, _Spread](changes.undo)
        """The one with the latest event is last."""
        self._ended_jobs = UndoList[JobSubject](changes.undo)
        """The subjects that `subject_for` has made."""

    def restore(self, records: Mapping[str, bytes]) -> None:
        stored = [msgspec.json.decode(one, type=StoredSpread) for key, one in records.items() if key.startswith(PREFIX)]
        for one in sorted(stored, key=lambda one: one.latest):
            nodes = self._fleet.nodes
            seen = ((GpuSubject.find(self._fleet, nodes.get(key), name), time) for key, name, time in one.seen)
            gpus = {gpu: time for gpu, time in seen if gpu}
            self._spreads[one.key] = _Spread(gpus, one.latest, one.blamed, one.within)

    def forget_expired(self, now: float) -> None:
        for key in [key for key, spread in self._spreads.items() if spread.has_expired(now)]:
            self._forget(key)

    def _forget(self, key: _Key) -> None:
        del self._spreads[key]
        self._changes.put(RecordKind.TIMER, PREFIX + ascii(key), None)

    def _make_room(self, node: Node) -> None:
        """A node that names many jobs loses its own counts. Otherwise the oldest count goes."""
        latest = islice(reversed(self._spreads.items()), 1, MAX_SIGHTINGS)
        own = [key for key, spread in latest if all(gpu.node is node for gpu in spread.gpus)]
        self._forget(own[-1] if own else next(iter(self._spreads)))

    def _store(self, key: _Key, spread: _Spread) -> None:
        spread.stored_at = spread.latest
        if self._changes.has_store:
            last = list(islice(reversed(spread.gpus.items()), MAX_STORED_GPUS))
            seen = [(gpu.node.key, gpu.name, time) for gpu, time in reversed(last)]
            stored = StoredSpread(key, seen, spread.latest, spread.blamed, spread.within)
            self._changes.put(RecordKind.TIMER, PREFIX + ascii(key), stored)

    def count_nodes(self, rule: Rule, job: Job, gpu: GpuSubject, event: Event, now: float) -> list[Node]:
        """The job's nodes that have had this event in the rule's `within`. Once it has a finding, only this node."""
        assert rule.events and rule.events.within
        if (token := _token_behind(gpu, job)) and (known := self._fleet.jobs.get(job.id)) and known.witness != token:
            return []
        key, undo = (rule.name, _counted_as(gpu, job), _kind_of(event)), self._changes.undo
        spread = self._spreads[key] = self._spreads.pop(key, _Spread())
        if len(self._spreads) > MAX_SPREADS:
            self._make_room(gpu.node)
        undo.save_attributes(spread, "gpus", "latest", "blamed", "within", "stored_at")
        spread.within = rule.events.within
        spread.blamed &= not spread.has_expired(now)
        spread.latest = now
        if spread.blamed and (subject := self._fleet.jobs.get(job.id)) and self._findings.get(rule.name, subject):
            # A flood of events from a large job must not visit all its GPUs for each event.
            if (before := spread.gpus.get(gpu)) is None:
                undo.add(spread.gpus.pop, gpu, None)
            else:
                undo.add(spread.gpus.__setitem__, gpu, before)
            spread.gpus[gpu] = now
            if now - spread.stored_at >= STORE_EVERY:
                self._store(key, spread)
            return [gpu.node]
        spread.gpus = {one: time for one, time in (spread.gpus | {gpu: now}).items() if now - time <= spread.within}
        nodes = list(dict.fromkeys(one.node for one in spread.gpus))
        if len(nodes) >= rule.events.count and not rule.dry_run:
            spread.blamed = True
            for one in spread.gpus:
                self._uncount(one, job, event, now)
        self._store(key, spread)
        return nodes

    def _uncount(self, gpu: GpuSubject, job: Job, event: Event, now: float) -> None:
        """The job's first events came before it was known to be at fault, so they were counted against their GPUs."""
        kind = _kind_of(event)
        for name, sightings in gpu.record.sightings.items():
            if not (first := next((one for one in sightings if one[1:] == (job.id, kind)), None)):
                continue
            others = [one for one in sightings if one is not first]
            self._fleet.update_counts(gpu, sightings={**gpu.record.sightings, name: others})
            active = self._findings.get(name, gpu)
            if active and active.rule.events and active.finding.opened >= first[0]:
                left = sum(one[2] == kind for one in others)
                if left < active.rule.events.count:
                    self._findings.close(active, now, "the job turned out to be at fault")

    def count_jobs(
        self, rule: Rule, rules: tuple[Rule, ...], job: Job, gpu: GpuSubject, event: Event, now: float
    ) -> int:
        """How many jobs have had this event on the GPU in the rule's `within`. It is 0 if this job is at fault."""
        assert rule.events and rule.events.within
        kind = _kind_of(event)
        spreads = (self._spreads.get((one.name, _counted_as(gpu, job), kind)) for one in rules if one.events)
        if any(spread and spread.blamed and not spread.has_expired(now) for spread in spreads):
            return 0
        kept = [one for one in gpu.record.sightings.get(rule.name, ()) if now - one[0] <= rule.events.within]
        if not any(one[1:] == (job.id, kind) for one in kept):
            kept.append((now, job.id, kind))
        most = max(MAX_SIGHTINGS, rule.events.count)
        self._fleet.update_counts(gpu, sightings={**gpu.record.sightings, rule.name: kept[-most:]})
        return sum(one[2] == kind for one in kept)

    def subject_for(self, job: Job) -> JobSubject:
        """Makes a job that has just crashed a subject again. Earlier ones are removed once they have no finding."""
        jobs = self._fleet.jobs
        for old in [old for old in self._ended_jobs.take() if jobs.get(old.name) is old and not old.gpus]:
            if self._findings.of(old):
                self._ended_jobs.append(old)
            else:
                self._fleet.remove(old)
        if job.id not in jobs:
            self._ended_jobs.append(self._fleet.job(job))
        return jobs[job.id]
