"""Counts for `distinct` rules: one Xid on many nodes of a job blames the job; from many jobs on a GPU, the GPU.

A GPU's count is stored with its node. A job's count, and its blame, are stored within a second or so.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import GpuSubject, JobSubject, Node
from healthguard.core.rules.findings import FindingSet
from healthguard.model.report import Event, Job
from healthguard.model.timing import Timestamp
from healthguard.policy.rules import Rule

MOMENTS = 120.0
"""For this long after a job lets go of a GPU, the free GPU's events are still that job's."""
MAX_SPREADS = 4096
MAX_SIGHTINGS = 256
MAX_STORED_GPUS = 1024
PREFIX = "spread "


@dataclass
class _Spread:
    """Where one job has had one kind of event."""

    gpus: dict[GpuSubject, float] = field(default_factory=dict)
    latest: float = 0.0
    blamed: bool = False
    within: float = 0.0


class StoredSpread(Struct):
    key: tuple[str, str, str]
    seen: list[tuple[str, str, Timestamp]]
    """A node's key, a GPU's name and a time."""
    latest: Timestamp
    blamed: bool
    within: float


def job_behind(gpu: GpuSubject, now: float) -> Job | None:
    """None where several jobs share the GPU."""
    jobs = gpu.jobs or (gpu.former_jobs if now - gpu.freed <= MOMENTS else [])
    return jobs[0] if len({job.id for job in jobs}) == 1 else None


def _what(event: Event) -> str:
    return f"{event.kind}:{event.code}"


class DistinctCounter:
    def __init__(self, fleet: Fleet, book: FindingSet) -> None:
        self._fleet, self._findings = fleet, book
        self._spreads: dict[tuple[str, str, str], _Spread] = {}
        """By rule, job and kind of event; the one with the latest event last."""
        self._revived: list[JobSubject] = []
        self.unsaved: set[tuple[str, str, str]] = set()

    def restore(self, records: Mapping[str, bytes]) -> None:
        kept = [msgspec.json.decode(one, type=StoredSpread) for key, one in records.items() if key.startswith(PREFIX)]
        for one in sorted(kept, key=lambda one: one.latest):
            nodes = self._fleet.nodes
            seen = ((nodes[key].gpus, name, time) for key, name, time in one.seen if key in nodes)
            gpus = {gpu: time for gpus, name, time in seen for gpu in gpus if gpu.name == name}
            self._spreads[one.key] = _Spread(gpus, one.latest, one.blamed, one.within)

    def take_unsaved(self, now: float) -> dict[str, bytes | None]:
        for key in [key for key, spread in self._spreads.items() if now - spread.latest > spread.within]:
            del self._spreads[key]
            self.unsaved.add(key)
        records: dict[str, bytes | None] = {}
        while self.unsaved:
            records[PREFIX + ascii(key := self.unsaved.pop())] = None
            if spread := self._spreads.get(key):
                seen = [(gpu.node.key, gpu.name, time) for gpu, time in list(spread.gpus.items())[-MAX_STORED_GPUS:]]
                stored = StoredSpread(key, seen, spread.latest, spread.blamed, spread.within)
                records[PREFIX + ascii(key)] = msgspec.json.encode(stored)
        return records

    def nodes(self, rule: Rule, job: Job, gpu: GpuSubject, event: Event, now: float) -> list[Node]:
        """The job's nodes that have had this event within the rule's span; only this one once it has a finding."""
        assert rule.events and rule.events.within
        key = rule.name, job.id, _what(event)
        spread = self._spreads[key] = self._spreads.pop(key, _Spread())
        if len(self._spreads) > MAX_SPREADS:
            del self._spreads[oldest := next(iter(self._spreads))]
            self.unsaved.add(oldest)
        self.unsaved.add(key)
        spread.within = rule.events.within
        spread.blamed &= now - spread.latest <= rule.events.within
        spread.gpus[gpu] = spread.latest = now
        if spread.blamed and (slot := self._fleet.jobs.get(job.id)) and self._findings.get(rule.name, slot):
            # A storm over a large job must not go through all its GPUs at each event.
            return [gpu.node]
        spread.gpus = {one: time for one, time in spread.gpus.items() if now - time <= rule.events.within}
        nodes = list(dict.fromkeys(one.node for one in spread.gpus))
        if len(nodes) >= rule.events.count and not rule.dry_run:
            spread.blamed = True
            for one in spread.gpus:
                self._acquit(one, job, event, now)
        return nodes

    def _acquit(self, gpu: GpuSubject, job: Job, event: Event, now: float) -> None:
        """The job's first events came before it was known to be at fault, and were counted against their GPUs."""
        for name, sightings in gpu.record.sightings.items():
            mine = [one for one in sightings if one[1:] == (job.id, _what(event))]
            if not mine:
                continue
            sightings.remove(mine[0])
            self._fleet.unsaved.add(gpu.node.key)
            active = self._findings.get(name, gpu)
            if active and active.rule.events and active.finding.opened >= mine[0][0]:
                left = sum(what == _what(event) for _, _, what in sightings)
                if left < active.rule.events.count:
                    self._findings.close(active, now, "the job turned out to be at fault")

    def jobs(self, rule: Rule, rules: tuple[Rule, ...], job: Job, gpu: GpuSubject, event: Event, now: float) -> int:
        """How many jobs have had this event on the GPU within the rule's span. 0 if this job is itself to blame."""
        assert rule.events and rule.events.within
        what = _what(event)
        if any((spread := self._spreads.get((one.name, job.id, what))) and spread.blamed for one in rules):
            return 0
        kept = [one for one in gpu.record.sightings.get(rule.name, ()) if now - one[0] <= rule.events.within]
        if not any(one[1:] == (job.id, what) for one in kept):
            kept.append((now, job.id, what))
        gpu.record.sightings = {**gpu.record.sightings, rule.name: kept[-max(MAX_SIGHTINGS, rule.events.count) :]}
        self._fleet.unsaved.add(gpu.node.key)
        return sum(one[2] == what for one in kept)

    def slot(self, job: Job) -> JobSubject:
        """A job that has just crashed is a subject again, for as long as it has a finding."""
        jobs, revived, self._revived = self._fleet.jobs, self._revived, []
        for old in (old for old in revived if jobs.get(old.name) is old and not old.gpus):
            if self._findings.of(old):
                self._revived.append(old)
            else:
                self._fleet.leave(old)
        if job.id not in jobs:
            self._revived.append(self._fleet.job(job))
        return jobs[job.id]
