"""Takes a frame as a repeat of each node's last report, without building those reports.

For a node that has changed, the report really is built and taken again. When another repeat could bring only new values
and later times, the node is called steady. Its values then go straight into the table, and the times in its objects are
brought up to date only when they are next needed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
from msgspec.structs import replace

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.staleness import SIGNAL
from healthguard.core.fleet.subjects import DeviceList, GpuSubject, Node, ReportedJobs, XidSource
from healthguard.core.fleet.table import Bools, Column, Floats, Indexes, any_of, as_run
from healthguard.core.rules.ingest.attribution import flags_of
from healthguard.core.rules.ingest.identity import GpuResolver
from healthguard.model.frames import Frame, FrameIndex
from healthguard.model.identifiers import same_boot
from healthguard.model.report import Gpu, Report, Signals
from healthguard.model.signals import Scope

_FLAGS = ("allocated", "standby")
_Target = tuple[int, int, float, float, bool]
"""A subject's row, its column in the frame (or -1), its two flags (or NaN), and whether it was never measured."""


@dataclass(slots=True)
class _LastReport:
    """A node's last report from one source for one scope, and the objects whose times a repeat of it would update."""

    report: Report
    dated: list[DeviceList | ReportedJobs] = field(default_factory=list)
    feeds: list[XidSource] = field(default_factory=list)


class _FramePlan:
    """Where the values of one `FrameIndex` go. The arrays that `lay_out` sets are by subject. The rest are by node."""

    def __init__(self, index: FrameIndex) -> None:
        places: dict[str, dict[int, int]] = {}
        for column, (name, position) in enumerate(index.subjects):
            places.setdefault(name, {})[position] = column
        self.names, self.places = list(places), list(places.values())
        numbers = {name: number for number, name in enumerate(places)}
        self.node_of_column = np.array([numbers[name] for name, _ in index.subjects], np.intp)
        self.node_row = np.zeros(len(places), np.intp)
        self.revision = np.zeros(len(places), np.int64)
        self.steady_until = np.full(len(places), -np.inf)
        self.measured = np.zeros(len(places), np.bool_)
        self._targets = [np.empty((0, 6))] * len(places)
        self.lay_out()

    def set_targets(self, number: int, targets: list[_Target]) -> None:
        self._targets[number] = np.array([(number, *target) for target in targets], np.float64).reshape(-1, 6)

    def lay_out(self) -> None:
        targets = np.concatenate([np.empty((0, 6)), *self._targets]).T.copy()
        self.owner, self.rows, self.columns = targets[:3].astype(np.intp)
        self.flags, self.unmeasured = targets[3:5], targets[5] == 1


class FrameIngest:
    """Keeps each node's last reports, which takes too much memory for a live fleet. Only `RuleEngine` calls it."""

    def __init__(self, fleet: Fleet, gpu_resolver: GpuResolver, ingest: Callable[[Report, float], Node]) -> None:
        self._fleet, self._gpu_resolver, self._ingest = fleet, gpu_resolver, ingest
        self._stale_after = fleet.tables[Scope.NODE].stale_after
        self._last_reports: dict[str, dict[tuple[Scope, str], _LastReport]] = {}
        """By node key."""
        self._repeated: dict[tuple[Scope, str], Column] = {}
        """By scope and source: when a frame last counted as a repeat of each node's report."""
        self._plans: WeakKeyDictionary[FrameIndex, _FramePlan] = WeakKeyDictionary()

    def keep(self, node: Node, report: Report) -> None:
        self._fleet.touch(node)
        last = self._last_reports.setdefault(node.key, {})
        for scope, part in ((Scope.NODE, report.signals), (Scope.GPU, report.gpus), (Scope.PORT, report.ports)):
            if part is not None:
                last[scope, report.source or ""] = _LastReport(report)

    def catch_up(self, node: Node) -> None:
        """Brings the times in a steady node's objects up to date. Call it before a report of the node is taken."""
        for key, last in self._last_reports.get(node.key, {}).items():
            time = self._repeated[key].data.item(node.row) if last.dated else -math.inf
            for dated in last.dated:
                dated.time = max(dated.time, time)
            for feed in last.feeds:
                feed.shown = max(feed.shown, time)

    def take(self, frame: Frame, now: float) -> tuple[Indexes, Indexes]:
        """Returns the rows of the steady nodes that had values, and of those from which telemetry is now expected."""
        index, fleet = frame.index, self._fleet
        if index.scope.spans_nodes or frame.values.shape != (len(frame.names), len(index.subjects)):
            raise ValueError("a frame has a line for each name and a column for each node, GPU or port")
        if index not in self._plans:
            self._plans[index] = _FramePlan(index)
        plan, key = self._plans[index], (index.scope, index.source)
        if key not in self._repeated:
            self._repeated[key] = fleet.tables[Scope.NODE].column(-np.inf, keep_on_wipe=True)
        # The extra element is for the subjects that have no column in the frame.
        valued = np.append(~np.isnan(frame.values).all(axis=0), False)
        heard = np.zeros(len(plan.names), np.bool_)
        heard[plan.node_of_column[valued[:-1]]] = True
        steady = heard & (now < plan.steady_until) & (fleet.revision.data[plan.node_row] == plan.revision)
        steady &= self._repeated[key].data[plan.node_row] > now - self._stale_after
        steady[plan.owner[plan.unmeasured & valued[plan.columns]]] = False
        if changed := np.flatnonzero(heard & ~steady).tolist():
            for number in changed:
                self._repeat(frame, plan, number, now)
            plan.lay_out()
        rows = plan.node_row[steady]
        if len(rows):
            self._write(frame, plan, steady[plan.owner], now)
            self._repeated[key].data[rows] = now
            fleet.report_times.note(rows, index.source or None, now)
            fleet.measured_at.data[plan.node_row[steady & ~plan.measured]] = now
        return rows, plan.node_row[steady & plan.measured] if index.scope is Scope.GPU else rows

    def _write(self, frame: Frame, plan: _FramePlan, targets: Bools, now: float) -> None:
        scope, given, columns = frame.index.scope, len(frame.names), plan.columns[targets]
        names = [*frame.names, *(name for name in _FLAGS if scope is Scope.GPU and name not in frame.names)]
        values: Floats = np.empty((len(names), len(columns)))
        gaps = any_of(columns < 0)
        values[:given], values[given:] = frame.values[:, columns if gaps else as_run(columns)], np.nan
        if gaps:
            values[:, columns < 0] = np.nan
        if scope is Scope.GPU:
            for name, line in zip(_FLAGS, plan.flags.compress(targets, axis=1), strict=True):
                np.copyto(values[names.index(name)], line, where=line == line)
        elif scope is Scope.NODE and SIGNAL in names:
            values[names.index(SIGNAL)] = np.nan
        self._fleet.tables[scope].take(plan.rows[targets], names, values, now, frame.index.source)

    def _repeat(self, frame: Frame, plan: _FramePlan, number: int, now: float) -> None:
        scope, source, places = frame.index.scope, frame.index.source, plan.places[number]
        plan.steady_until[number] = -np.inf
        node = self._fleet.find(plan.names[number])
        last = self._last_reports.get(node.key, {}).get((scope, source)) if node else None
        if not last:
            return

        def signals(position: int) -> Signals:
            values = frame.values[:, places[position]].tolist() if position in places else ()
            return {name: value for name, value in zip(frame.names, values, strict=False) if value == value}

        report = _repeat_of(last.report, scope, signals)
        node = self._ingest(report, now)
        self._repeated[scope, source].data[node.row] = now
        last.dated, last.feeds = [], []
        boots, listed = node.record.boots, node.device_lists.get((scope, source))
        if report.boot_id and not same_boot(report.boot_id, boots.reported):
            # Which boot is the later one depends on whether the other sources go on reporting theirs.
            self._fleet.touch(node)
            return
        targets: list[_Target] = []
        until = math.inf
        if scope is Scope.NODE:
            targets.append((node.row, places.get(0, -1), np.nan, np.nan, False))
        elif not (listed and listed.settled and listed.rows) or (report.gpus and node.jobs_outdated):
            return
        else:
            last.dated.append(listed)
        ports = {port.name: places.get(position, -1) for position, port in enumerate(report.ports or ())}
        targets += [
            (node.ports[name].row, at, np.nan, np.nan, False) for name, at in ports.items() if name in node.ports
        ]
        columns = {id(gpu): places.get(position, -1) for position, gpu in enumerate(report.gpus or ())}
        for subject, gpu in self._gpu_resolver.listed(node, report, now):
            if not self._gpu_resolver.is_settled(subject):
                return
            names_jobs = gpu.jobs is not None or (report.omits_free and node.record.names_jobs)
            flags = (
                flags_of(subject.jobs)
                if subject.jobs is not None and (names_jobs or subject.known_to_scheduler)
                else {}
            )
            allocated, standby = (float(flags[name] or 0) if flags else np.nan for name in _FLAGS)
            targets.append((subject.row, columns[id(gpu)], allocated, standby, not subject.record.measured))
            until = min(
                until, self._jobs_go_stale(last, subject, names_jobs), self._xid_source_changes(last, subject, gpu)
            )
        plan.set_targets(number, targets)
        plan.node_row[number], plan.revision[number] = node.row, self._fleet.revision.data[node.row]
        plan.steady_until[number], plan.measured[number] = until, any(gpu.record.measured for gpu in node.gpus)

    def _jobs_go_stale(self, last: _LastReport, subject: GpuSubject, names_jobs: bool) -> float:
        """The earliest time at which a repeat would find that another source's jobs on the GPU are stale."""
        own = subject.jobs_by_source.get(last.report.source or "") if names_jobs else None
        if own:
            last.dated.append(own)
        others = (
            reported.time
            for reported in subject.jobs_by_source.values()
            if reported is not own and (names_jobs or subject.known_to_scheduler)
        )
        return min(others, default=math.inf) + self._stale_after

    def _xid_source_changes(self, last: _LastReport, subject: GpuSubject, gpu: Gpu) -> float:
        """The earliest time at which a repeat would become the GPU's Xid source, or take a missing gauge as reset."""
        record, feed = subject.record, subject.xid_source
        shows = gpu.last_xid is not None or gpu.xid_counts is not None
        if not feed or not (shows or (last.report.omits_free and (record.last_xid or record.xid_counts))):
            return math.inf
        if feed.source != (last.report.source or ""):
            return feed.shown + self._stale_after
        if shows:
            last.feeds.append(feed)
        absent = (feed.gauge_absent if record.last_xid else None, feed.counts_absent if record.xid_counts else None)
        return min((since for since in absent if since is not None), default=math.inf) + self._stale_after


def _repeat_of(report: Report, scope: Scope, signals: Callable[[int], Signals]) -> Report:
    """The report's part for one scope, with new values and without its events."""
    repeat = Report(report.node, source=report.source, boot_id=report.boot_id, omits_free=report.omits_free)
    if scope is Scope.GPU:
        return replace(repeat, gpus=[replace(gpu, signals=signals(at)) for at, gpu in enumerate(report.gpus or ())])
    if scope is Scope.PORT:
        return replace(repeat, ports=[replace(one, signals=signals(at)) for at, one in enumerate(report.ports or ())])
    return replace(repeat, signals=signals(0), notes=report.notes)
