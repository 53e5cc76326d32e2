"""A job's signals: `gpus`, `nodes`, `age`, `server`, and its own metrics, combined over all that send them.

A job is known only through the GPUs that it holds. Metrics alone do not make one known. Each interval visits every
job once, and visits a job's GPUs only if they have changed.
"""

import heapq
import math
from dataclasses import dataclass, field

import numpy as np

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import SCHEDULER, JobSubject, Node
from healthguard.core.fleet.table import Floats, Indexes
from healthguard.model.report import Report
from healthguard.model.samples import Combine, JobReport, least_is_slowest, usual_combine
from healthguard.model.signals import Registry, Scope, Signal, is_measured
from healthguard.model.workloads import is_server

MAX_SENDERS = 16_384
MAX_RANKS = 4096
"""For each signal of a job. The slowest are kept."""


@dataclass(slots=True)
class _Sender:
    """The last value of one signal from one pod, node or series."""

    value: float
    time: float
    ranks: dict[str, float]
    progress: float
    """A counter's growth, on a scale that all senders share."""
    counted: float
    """Its progress when the job's counter was last worked out."""


@dataclass(eq=False, slots=True)
class _Feed:
    """One signal of one job."""

    signal: Signal
    combine: Combine
    senders: dict[tuple[str, str], _Sender] = field(default_factory=dict)
    """By the id that the report had, and its source."""
    level: float = 0.0
    """The progress at which a new sender joins."""
    oldest: float = math.inf


@dataclass(slots=True)
class _State:
    gpu_rows: Indexes
    pods: set[str] = field(default_factory=set)
    feeds: dict[str, _Feed] = field(default_factory=dict)


class JobSignals:
    """Writes the table of the job scope. `RuleEngine` gives it the job reports, and calls `write` before judging."""

    def __init__(self, fleet: Fleet, registry: Registry) -> None:
        self._fleet, self._registry = fleet, registry
        self._table, self._gpus = fleet.tables[Scope.JOB], fleet.tables[Scope.GPU]
        for name in ("gpus", "nodes", "age", "server"):
            self._table.track_name(name)
        self._is_server = self._table.column(keep_on_wipe=True)
        self._counts = {name: self._table.column(keep_on_wipe=True) for name in ("gpus", "nodes")}
        self._started, self._first_seen = self._table.column(keep_on_wipe=True), self._table.column(keep_on_wipe=True)
        self._states: dict[JobSubject, _State] = {}
        self._pods: dict[str, JobSubject] = {}
        self._to_write: dict[JobSubject, set[str]] = {}
        """The jobs to write, each with the signals that have new values."""

    @property
    def has_unjudged(self) -> bool:
        return bool(self._to_write or self._fleet.grown_jobs)

    def find(self, name: str, now: float) -> JobSubject | None:
        """By its id, or by `namespace/name` of one of its pods. A scheduler's pod is preferred to a node's job."""
        if name not in self._fleet.jobs and self._fleet.grown_jobs:
            self._count_grown(now)
        job, owner = self._fleet.jobs.get(name), self._pods.get(name)
        if owner and self._exists(owner) and (job is None or owner.witness == SCHEDULER != job.witness):
            return owner
        return job

    def _exists(self, job: JobSubject) -> bool:
        return self._fleet.jobs.get(job.name) is job

    def take(self, report: JobReport, now: float) -> bool:
        """Returns whether the job is known."""
        job = self.find(report.id, now)
        if job:
            self._take(job, report, now)
        return job is not None

    def take_from_node(self, node: Node, report: Report, now: float) -> None:
        """Takes the metrics of the jobs that hold one of the node's GPUs. A job `ID@NODE` is named by its `ID`."""
        source, own = f"{report.source or ''} on {node.key}", dict[str, str]()
        for name, values in report.job_signals.items():
            job = self.find(name, now)
            if job and not any(gpu in job.gpus for gpu in node.gpus):
                own = own or _names_on(node)
                job = self._fleet.jobs[own[name]] if name in own else None
            if job:
                self._take(job, JobReport(name, values, source=source), now)

    def _take(self, job: JobSubject, report: JobReport, now: float) -> None:
        feeds = (self._states.get(job) or self._count(job, now)).feeds
        for name in report.signals.keys() | report.ranks.keys():
            signal = self._registry.find(Scope.JOB, name)
            if signal is None or not is_measured(signal):
                continue
            ranks = {rank: value for rank, value in report.ranks.get(name, {}).items() if signal.accepts(value)}
            combine = report.combine or usual_combine(signal, bool(ranks))
            value = report.signals.get(name)
            if value is None and ranks:
                value = combine.of(ranks.values())
            if value is None or not signal.accepts(value):
                continue
            feed = feeds.get(name) or feeds.setdefault(name, _Feed(signal, combine))
            feed.combine = combine
            _take_value(
                feed, (report.id, report.source), float(value), _slowest(signal, ranks), now, self._table.stale_after
            )
            self._to_write.setdefault(job, set()).add(name)

    def write(self, now: float, whole: bool) -> Indexes:
        """Brings the table up to date, for all jobs or only for those that have changed. Returns their rows."""
        if whole:
            self._sweep(now)
        self._count_grown(now)
        self._fleet.undo.save_attributes(self, "_to_write")
        changed, self._to_write = self._to_write, {}
        jobs = [job for job in changed if self._exists(job)]
        for job in jobs:
            for name in changed[job] & self._states[job].feeds.keys():
                self._combine(job, name, now)
        return self._write_counted(list(self._states) if whole else jobs, now)

    def _sweep(self, now: float) -> None:
        """Finds the jobs that have ended or shrunk, and the senders that have gone stale."""
        stale = now - self._table.stale_after
        for job in filter(self._states.__contains__, self._fleet.shrunk_jobs):
            if not self._exists(job):
                self._forget_pods(job, self._states.pop(job).pods)
            elif len(job.gpus) != len(self._states[job].gpu_rows):
                self._fleet.grown_jobs.add(job)
        self._fleet.shrunk_jobs.clear()
        for job, state in self._states.items():
            for name, feed in state.feeds.items() if state.feeds else ():
                if feed.oldest <= stale:
                    self._to_write.setdefault(job, set()).add(name)

    def _count_grown(self, now: float) -> None:
        for job in filter(self._exists, self._fleet.grown_jobs):
            self._count(job, now)
        self._fleet.grown_jobs.clear()

    def _count(self, job: JobSubject, now: float) -> _State:
        gpu_rows = np.array([gpu.row for gpu in job.gpus], np.intp)
        if job not in self._states:
            self._states[job] = _State(gpu_rows)
            self._first_seen.data[job.row] = now
        state, changed = self._states[job], self._to_write.setdefault(job, set())
        holders = [held for gpu in job.gpus for held in gpu.jobs or () if held.id == job.name]
        pods = {held.pod for held in holders if held.pod}
        if gone := state.pods - pods - {job.name}:
            self._forget_pods(job, gone)
            for name, feed in state.feeds.items():
                feed.senders = {key: sender for key, sender in feed.senders.items() if key[0] not in gone}
                changed.add(name)
        for pod in pods:
            owner = self._pods.get(pod)
            if job.witness == SCHEDULER or not (owner and owner.witness == SCHEDULER and self._exists(owner)):
                self._pods[pod] = job
        state.gpu_rows, state.pods = gpu_rows, pods
        self._counts["gpus"].data[job.row] = len(gpu_rows) or np.nan
        self._counts["nodes"].data[job.row] = len({gpu.node for gpu in job.gpus}) or np.nan
        self._started.data[job.row] = min((held.started for held in holders if held.started), default=np.nan)
        known = (verdict for held in set(holders) if (verdict := is_server(held)) is not None)
        self._is_server.data[job.row] = max(known, default=np.nan)
        return state

    def _forget_pods(self, job: JobSubject, pods: set[str]) -> None:
        for pod in pods:
            if self._pods.get(pod) is job:
                del self._pods[pod]

    def _combine(self, job: JobSubject, name: str, now: float) -> None:
        feeds, stale = self._states[job].feeds, now - self._table.stale_after
        feed = feeds[name]
        feed.senders = {key: sender for key, sender in feed.senders.items() if sender.time > stale}
        senders = list(feed.senders.values())
        job.ranks.pop(name, None)
        if not senders:
            del feeds[name]
            return
        by_time = sorted(senders, key=lambda sender: sender.time)
        if ranks := {rank: value for sender in by_time for rank, value in sender.ranks.items()}:
            job.ranks[name] = _slowest(feed.signal, ranks)
        feed.oldest, newest = by_time[0].time, by_time[-1].time
        series, of = self._table.track(feed.signal), feed.combine.of
        if series.total:
            # Growth is compared over the same senders, so a sender that joins, leaves or restarts has no effect.
            feed.level = of(sender.progress for sender in senders)
            series.total.data[job.row] += max(0.0, feed.level - of(sender.counted for sender in senders))
            feed.level /= len(senders) if feed.combine is Combine.SUM else 1
            for sender in senders:
                sender.counted = sender.progress
        series.set(np.array([job.row]), np.array([of(sender.value for sender in senders)]), np.array([newest]))
        self._table.measured_at.data[job.row] = max(self._table.measured_at.data[job.row], newest)

    def _write_counted(self, jobs: list[JobSubject], now: float) -> Indexes:
        """`gpus`, `nodes` and `age` stay fresh while a scheduler lists the job, or the job or its GPUs send values."""
        rows = np.array([job.row for job in jobs], np.intp)
        if not jobs:
            return rows
        held = [self._states[job].gpu_rows for job in jobs]
        gpu_rows, stamps = np.concatenate(held), self._table.measured_at.data[rows]
        heard: Floats = self._gpus.measured_at.data[gpu_rows]
        if allocated := self._gpus.series.get("allocated"):
            heard = np.maximum(heard, allocated.stamp.data[gpu_rows])
        np.maximum.at(stamps, np.repeat(np.arange(len(jobs)), list(map(len, held))), heard)
        for place in (stamps != now).nonzero()[0].tolist():
            if (gpus := jobs[place].gpus) and next(iter(gpus)).known_to_scheduler:
                stamps[place] = now
        started = self._started.data[rows] - self._fleet.skew
        values = {name: column.data[rows] for name, column in self._counts.items()}
        values["age"] = np.maximum(now - np.where(np.isnan(started), self._first_seen.data[rows], started), 0.0)
        fresh = (stamps > now - self._table.stale_after) & ~np.isnan(values["gpus"])
        kept, stamps = rows[fresh], stamps[fresh]
        for name, line in values.items():
            self._table.series[name].set(kept, line[fresh], stamps)
        if not (server := self._table.series["server"]).signal.from_site:
            line = self._is_server.data[kept]
            server.set(kept, line, np.where(np.isnan(line), -np.inf, stamps))
        return rows


def _names_on(node: Node) -> dict[str, str]:
    """The id of each job on the node, by the names that its reports may use."""
    jobs = [job for gpu in node.gpus for job in gpu.jobs or ()]
    return {name: job.id for job in jobs for name in (job.id.partition(f"@{node.key}")[0], job.pod) if name}


def _take_value(
    feed: _Feed, key: tuple[str, str], value: float, ranks: dict[str, float], now: float, stale_after: float
) -> None:
    if sender := feed.senders.get(key):
        if sender.time > now - stale_after:
            sender.progress += max(0.0, value - sender.value)
        sender.value, sender.time, sender.ranks = value, now, ranks
    elif len(feed.senders) < MAX_SENDERS:
        feed.senders[key] = _Sender(value, now, ranks, feed.level, feed.level)


def _slowest(signal: Signal, ranks: dict[str, float]) -> dict[str, float]:
    """Sorted, with the slowest rank first."""
    pick = heapq.nsmallest if least_is_slowest(signal) else heapq.nlargest
    return dict(pick(MAX_RANKS, ranks.items(), key=lambda item: item[1])) if ranks else ranks
