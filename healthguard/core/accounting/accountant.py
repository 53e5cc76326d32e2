"""Samples the fleet once a minute, and counts each sample for the time since the one before."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import msgspec
import numpy as np

from healthguard.core.accounting.buckets import HOUR, Bucket, Buckets, Sum, zeros
from healthguard.core.accounting.capacity import Capacity, Shortage
from healthguard.core.accounting.mfu import mfu
from healthguard.core.accounting.options import NO_TEAM, OTHER, UsageOptions
from healthguard.core.accounting.shares import Shares
from healthguard.core.accounting.waste import HUNG, STRANDED, idle_since, out_for_faults
from healthguard.core.fleet.subjects import JobSlot
from healthguard.core.planner.planner import Planner
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.rules.table import Bools, Floats
from healthguard.model.allocations import PendingJob
from healthguard.model.messages import Delivery
from healthguard.model.signals import Scope
from healthguard.model.usage import JobUsage

SAMPLE_EVERY = 60.0
LONGEST_GAP = 300.0
"""A longer time between two samples is downtime."""
SAVE_EVERY = 300.0
WORKING = 0.01
"""The least utilisation of a GPU that works."""
RESUMED = 0.1
"""A finding takes minutes to clear; from this much activity on, its GPU no longer counts."""
MAX_LABELS = 50
_SAMPLED = "sampled"


class Accountant:
    def __init__(
        self, engine: RuleEngine, planner: Planner, options: UsageOptions, capacity: Capacity, now: float
    ) -> None:
        self.options, self.capacity, self.buckets = options, capacity, Buckets()
        self.gpus: dict[Sum, Mapping[str, float]] = {what: {} for what in Sum}
        """The latest sample, by team."""
        self.pending: Counter[str] = Counter()
        self.jobs: list[JobUsage] = []
        self.labelled = {
            team: zeros() for team in [OTHER, *sorted(options.owned, key=options.owned.__getitem__)[-MAX_LABELS:]]
        }
        """GPU-seconds since the start, for the teams that metrics name."""
        self._engine, self._planner, self._shares = engine, planner, Shares(engine.fleet)
        self._table = engine.fleet.tables[Scope.GPU]
        self._wasted_until = self._table.column(-np.inf, lasting=True)
        self._last = self._saved = self._folded = now
        self._sampled = -math.inf
        """Unlike `_last`, this outlives a restart."""
        self._unsaved: set[str] = set()

    def restore(self, records: Mapping[str, bytes]) -> None:
        for key, record in records.items():
            if key == _SAMPLED:
                self._sampled = msgspec.json.decode(record, type=float)
            elif key.startswith("bucket-"):
                self.buckets.kept[key] = msgspec.json.decode(record, type=Bucket)
            elif key.startswith("quota-"):
                self.capacity.open[key] = msgspec.json.decode(record, type=Shortage)

    def take_unsaved(self) -> dict[str, bytes | None]:
        keys, self._unsaved, self.capacity.unsaved = self._unsaved | self.capacity.unsaved, set(), set()
        kept = {_SAMPLED: self._sampled, **self.buckets.kept, **self.capacity.open} if keys else {}
        return {key: msgspec.json.encode(kept[key]) if key in kept else None for key in keys}

    def advance(self, demand: Iterable[Iterable[PendingJob]], now: float) -> list[Delivery]:
        if now - self._last < SAMPLE_EVERY:
            return []
        last, self._last = self._last, now
        self.pending = Counter()
        for one in (one for listed in demand for one in listed):
            self.pending[one.team or NO_TEAM] += one.gpus
        self._sample(now)
        if now - last <= LONGEST_GAP and self._table.size:
            self.buckets.cover(last, now)
            for what, gpus in self.gpus.items():
                self._count(what, gpus, last, now)
            self._count_waste(last, now)
            self._sampled = now
        if now - self._folded >= HOUR:
            self._folded = now
            self.buckets.fold(now)
        if now - self._saved >= SAVE_EVERY and self.buckets.touched:
            self._unsaved |= {_SAMPLED, *self.buckets.touched}
            self._saved, self.buckets.touched = now, set()
        return self.capacity.review(self.gpus[Sum.ALLOCATED], self.pending, now)

    def label(self, team: str) -> str:
        """A team keeps its label until the next start, so that no counter falls."""
        if team not in self.labelled and len(self.labelled) <= MAX_LABELS:
            self.labelled[team] = zeros()
        return team if team in self.labelled else OTHER

    def _count(self, what: Sum, gpus: Mapping[str, float], start: float, end: float) -> None:
        seconds = self.buckets.add(what, gpus, start, end)
        for team, count in gpus.items():
            self.labelled[self.label(team)][what] += count * seconds

    def _signal(self, scope: Scope, name: str, now: float) -> Floats:
        table = self._engine.fleet.tables[scope]
        table.flush()
        series = table.series.get(name)
        return series.standing(table.everything, now) if series else np.full(table.size, np.nan)

    def _sample(self, now: float) -> None:
        shares, table = self._shares, self._table
        shares.refresh()
        active, held = self._signal(Scope.GPU, "sm_active", now), shares.held(table.everything)
        # The jobs of a GPU that nothing has told of lately may be long gone.
        known = table.told.data[table.everything] > now - table.stale_after
        rows = np.flatnonzero((held > 0) & (known | (self._signal(Scope.GPU, "allocated", now) > 0)))
        measured = rows[~np.isnan(active[rows])]
        self.gpus[Sum.ALLOCATED], self.gpus[Sum.MEASURED] = shares.by_team(rows), shares.by_team(measured)
        self.gpus[Sum.EFFECTIVE] = shares.by_team(measured, np.minimum(active[measured] / held[measured], 1.0))
        self._sample_jobs(now)

    def _sample_jobs(self, now: float) -> None:
        size, speed = (self._signal(Scope.JOB, name, now) for name in ("parameters", "tokens_per_second"))
        sized: dict[str, float] = defaultdict(float)
        useful: dict[str, float] = defaultdict(float)
        self.jobs = []
        for row in np.flatnonzero((size > 0) & (speed >= 0)).tolist():
            slot = self._engine.fleet.subjects[Scope.JOB].get(row)
            if not isinstance(slot, JobSlot) or slot.job.instance is not None:
                continue
            models = [gpu.record.identity.model for gpu in slot.gpus]
            if (ratio := mfu(float(size[row]), float(speed[row]), models, self.options.peak_tflops)) is not None:
                self.jobs.append(JobUsage(slot.job.id, slot.job.team or None, len(models), round(ratio, 4)))
                # A wrong size must not swamp the team's history.
                if ratio <= 1:
                    sized[slot.job.team or NO_TEAM] += len(models)
                    useful[slot.job.team or NO_TEAM] += len(models) * ratio
        self.gpus[Sum.SIZED], self.gpus[Sum.USEFUL] = sized, useful

    def _count_waste(self, last: float, now: float) -> None:
        """A GPU's time counts once: as a hung job's, else as that of a node that is out, else as stranded."""
        fleet, cases, until = self._engine.fleet, list(self._engine.findings), self._wasted_until.data
        util, active = (self._signal(Scope.GPU, name, now) for name in ("util", "sm_active"))
        silent = self._table.heard.data[self._table.everything] <= now - self._table.stale_after
        self._count_idle(Sum.LOST, idle_since(cases, HUNG, self._sampled, last), silent | (active >= RESUMED), now)
        plans = self._planner.plans
        out = [fleet.nodes[key] for key in self._planner.out if key in fleet.nodes and plans[key].out_written]
        if hit := out_for_faults(out):
            held = self._shares.held(self._table.everything)
            idle = (util < WORKING) | (np.isnan(util) & ((held == 0) | silent))
            for teams, listed in hit.items():
                rows = np.array(listed, np.intp)
                rows = rows[idle[rows] & (until[rows] < now)]
                until[rows] = now
                self._count(Sum.LOST, dict.fromkeys(teams, len(rows) / len(teams)) if len(rows) else {}, last, now)
        self._count_idle(
            Sum.STRANDED, idle_since(cases, STRANDED, self._sampled, last), silent | (util >= RESUMED), now
        )

    def _count_idle(self, what: Sum, since: Mapping[int, float], spared: Bools, now: float) -> None:
        if not since:
            return
        rows, until = np.fromiter(since, np.intp, len(since)), self._wasted_until.data
        starts = np.maximum(np.fromiter(since.values(), np.float64, len(since)), until[rows])
        rows, starts = rows[~spared[rows]], starts[~spared[rows]]
        for start in np.unique(starts).tolist():
            self._count(what, self._shares.by_team(rows[starts == start]), start, now)
        until[rows] = now
