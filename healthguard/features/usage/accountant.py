"""Samples the fleet once a minute, and counts each sample for the time since the one before."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import msgspec
import numpy as np

from healthguard.core.queries import Queries
from healthguard.core.queries.columns import Bools, Floats, Indexes
from healthguard.features.usage.buckets import HOUR, NO_TEAM, OTHER, Bucket, Measure, UsageBuckets, zeros
from healthguard.features.usage.capacity import CapacityAlerts, Shortage, UsageOptions
from healthguard.features.usage.mfu import mfu
from healthguard.features.usage.schema import JobUsage
from healthguard.model.allocations import PendingJob
from healthguard.model.findings import HOLD, SCHEDULED_CHECK, UNREADABLE_MARK
from healthguard.model.records import Changes, RecordKind
from healthguard.model.signals import Scope

SAMPLE_EVERY = 60.0
LONGEST_GAP = 300.0
"""A longer time between two samples is downtime."""
SAVE_EVERY = 300.0
WORKING = 0.01
"""A GPU with less utilisation than this is idle."""
RESUMED = 0.1
"""A finding takes minutes to clear. Its GPU stops counting as wasted as soon as it has this much activity."""
MAX_LABELS = 50
STRANDED, HUNG = "stranded-", "hung-"
"""The findings of rules whose names begin like this count as wasted time."""
_NO_FAULT = frozenset({HOLD, SCHEDULED_CHECK, UNREADABLE_MARK})
_SAMPLED = "sampled"


class _Shares:
    """Which team holds how much of each GPU, at one moment."""

    def __init__(self, queries: Queries) -> None:
        self._splits, self._split_of = queries.columns.gpu_splits()
        self.held: Floats = np.array([sum(share for _, share in one) for one in self._splits], float)[self._split_of]
        """How much of each GPU is held by any team."""

    def by_team(self, rows: Indexes, weights: Floats | None = None) -> dict[str, float]:
        sums = np.bincount(self._split_of[rows], weights)
        teams: dict[str, float] = defaultdict(float)
        for number in np.flatnonzero(sums).tolist():
            for team, share in self._splits[number]:
                teams[team] += share * float(sums[number])
        return teams


class Accountant:
    """Owns the GPU-seconds of each team, and the records of the kind `usage`.

    `UsageFeature` calls `sample` and stores what it returns. The core is only read, through its queries.
    """

    def __init__(
        self,
        queries: Queries,
        options: UsageOptions,
        capacity: CapacityAlerts,
        records: Mapping[str, bytes],
        now: float,
    ) -> None:
        self.options, self.capacity, self.buckets = options, capacity, UsageBuckets()
        self.gpus: dict[Measure, Mapping[str, float]] = {measure: {} for measure in Measure}
        """The latest sample, by team."""
        self.pending: Counter[str] = Counter()
        self.jobs: list[JobUsage] = []
        self.labelled = {
            team: zeros() for team in [OTHER, *sorted(options.owned, key=options.owned.__getitem__)[-MAX_LABELS:]]
        }
        """GPU-seconds since the start, for the teams that metrics name."""
        self._queries, self._columns = queries, queries.columns
        self._wasted_until = np.empty(0)
        """For each GPU row, the time up to which its waste has been counted."""
        self._newest_serial = 0
        self._last = self._saved = self._folded = now
        self._sampled = -math.inf
        """When a sample was last counted. Unlike `_last`, it is stored."""
        for key, record in records.items():
            if key == _SAMPLED:
                self._sampled = msgspec.json.decode(record, type=float)
            elif key.startswith("bucket-"):
                self.buckets.kept[key] = msgspec.json.decode(record, type=Bucket)
            elif key.startswith("quota-"):
                capacity.open[key] = msgspec.json.decode(record, type=Shortage)

    def sample(self, pending: Iterable[PendingJob], now: float) -> Changes | None:
        """Returns the records and messages to store, or None if no sample is due."""
        if now - self._last < SAMPLE_EVERY:
            return None
        last, self._last = self._last, now
        self.pending = Counter()
        for job in pending:
            self.pending[job.team or NO_TEAM] += job.gpus
        shares = _Shares(self._queries)
        self._sample_gpus(shares, now)
        self._sample_jobs(now)
        if now - last <= LONGEST_GAP and len(shares.held):
            self.buckets.cover(last, now)
            for measure, gpus in self.gpus.items():
                self._count(measure, gpus, last, now)
            self._count_waste(shares, last, now)
            self._sampled = now
        if now - self._folded >= HOUR:
            self._folded = now
            self.buckets.fold(now)
        shortages, deliveries = self.capacity.review(self.gpus[Measure.ALLOCATED], self.pending, now)
        values: dict[str, object] = {key: self.capacity.open.get(key) for key in shortages}
        if now - self._saved >= SAVE_EVERY and self.buckets.touched:
            values |= {_SAMPLED: self._sampled} | {key: self.buckets.kept.get(key) for key in self.buckets.touched}
            self._saved, self.buckets.touched = now, set()
        records = {
            (RecordKind.USAGE, key): None if value is None else msgspec.json.encode(value)
            for key, value in values.items()
        }
        return Changes(records, deliveries=deliveries)

    def label(self, team: str) -> str:
        """A team keeps its label in the metrics until the next start, so that no counter falls."""
        if team not in self.labelled and len(self.labelled) <= MAX_LABELS:
            self.labelled[team] = zeros()
        return team if team in self.labelled else OTHER

    def _count(self, measure: Measure, gpus: Mapping[str, float], start: float, end: float) -> None:
        seconds = self.buckets.add(measure, gpus, start, end)
        for team, count in gpus.items():
            self.labelled[self.label(team)][measure] += count * seconds

    def _sample_gpus(self, shares: _Shares, now: float) -> None:
        active, allocated = (self._columns.values(Scope.GPU, name, now) for name in ("sm_active", "allocated"))
        # If neither a report nor a scheduler has mentioned a GPU lately, its jobs may have ended long ago.
        rows = np.flatnonzero((shares.held > 0) & (self._columns.reported(Scope.GPU, now) | (allocated > 0)))
        measured = rows[~np.isnan(active[rows])]
        self.gpus[Measure.ALLOCATED], self.gpus[Measure.MEASURED] = shares.by_team(rows), shares.by_team(measured)
        self.gpus[Measure.EFFECTIVE] = shares.by_team(measured, np.minimum(active[measured] / shares.held[measured], 1))

    def _sample_jobs(self, now: float) -> None:
        size, speed = (self._columns.values(Scope.JOB, name, now) for name in ("parameters", "tokens_per_second"))
        sized: dict[str, float] = defaultdict(float)
        useful: dict[str, float] = defaultdict(float)
        self.jobs = []
        for row in np.flatnonzero((size > 0) & (speed >= 0)).tolist():
            job, models = self._columns.job_at(row) or (None, [])
            if job is None or job.instance is not None:
                continue
            if (ratio := mfu(float(size[row]), float(speed[row]), models, self.options.peak_tflops)) is not None:
                self.jobs.append(JobUsage(job.id, job.team or None, len(models), round(ratio, 4)))
                # A ratio above 1 means that the job states a wrong size. That must not distort the team's history.
                if ratio <= 1:
                    sized[job.team or NO_TEAM] += len(models)
                    useful[job.team or NO_TEAM] += len(models) * ratio
        self.gpus[Measure.SIZED], self.gpus[Measure.USEFUL] = sized, useful

    def _count_waste(self, shares: _Shares, last: float, now: float) -> None:
        """A GPU's time counts once: for a hung job, or else for a node that is out, or else as stranded."""
        serials = self._columns.serials(Scope.GPU)
        until = self._wasted_until = np.resize(self._wasted_until, len(serials))
        until[serials > self._newest_serial], self._newest_serial = -np.inf, int(serials.max())
        util, active = (self._columns.values(Scope.GPU, name, now) for name in ("util", "sm_active"))
        stale = ~self._columns.fresh(Scope.GPU, now)
        self._count_idle(Measure.LOST, shares, self._idle_since(HUNG, last), stale | (active >= RESUMED), now)
        if out := self._out_for_faults():
            idle = (util < WORKING) | (np.isnan(util) & ((shares.held == 0) | stale))
            for teams, listed in out.items():
                rows = np.array(listed, np.intp)
                rows = rows[idle[rows] & (until[rows] < now)]
                until[rows] = now
                self._count(Measure.LOST, dict.fromkeys(teams, len(rows) / len(teams)) if len(rows) else {}, last, now)
        self._count_idle(Measure.STRANDED, shares, self._idle_since(STRANDED, last), stale | (util >= RESUMED), now)

    def _idle_since(self, prefix: str, last: float) -> dict[int, float]:
        """From when to count each GPU row. A new finding counts from when its condition became true."""
        since: dict[int, float] = {}
        rules = {rule.name for rule in self._queries.policy.rules if rule.name.startswith(prefix)}
        for finding in self._columns.finding_rows(rules=rules):
            start = finding.opened - finding.rule.for_duration if finding.opened > self._sampled else last
            for row in finding.gpu_rows:
                since[row] = min(start, since.get(row, start))
        return since

    def _out_for_faults(self) -> dict[tuple[str, ...], list[int]]:
        """The rows of the GPUs that a fault keeps out, by the teams whose jobs the fault hit."""
        rows: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for key, gpus in self._columns.gpus_of_nodes_out().items():
            faults = [
                one for one in self._columns.finding_rows(key) if one.action.out and one.rule.name not in _NO_FAULT
            ]
            if not faults:
                continue
            only_gpus = all(one.rule.gpu_only and one.scope is Scope.GPU for one in faults)
            teams = sorted({team or NO_TEAM for one in faults for team in one.teams})
            rows[tuple(teams or [NO_TEAM])] += {row for one in faults for row in one.gpu_rows} if only_gpus else gpus
        return rows

    def _count_idle(
        self, measure: Measure, shares: _Shares, since: Mapping[int, float], skipped: Bools, now: float
    ) -> None:
        if not since:
            return
        rows, until = np.fromiter(since, np.intp, len(since)), self._wasted_until
        starts = np.maximum(np.fromiter(since.values(), np.float64, len(since)), until[rows])
        rows, starts = rows[~skipped[rows]], starts[~skipped[rows]]
        for start in np.unique(starts).tolist():
            self._count(measure, shares.by_team(rows[starts == start]), start, now)
        until[rows] = now
