"""Takes a frame as a repeat of each node's latest report, without building those reports.

A node that has changed really repeats its report. Once another repeat could bring only new values and later times, the
node is steady: its values go straight into the table, and the times in its objects are caught up when next needed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
from msgspec.structs import replace

from healthguard.core.fleet.boots import REPORTS
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.staleness import SIGNAL
from healthguard.core.fleet.subjects import DeviceList, GpuSubject, Node, ReportedJobs, XidSource
from healthguard.core.fleet.table import Bools, Column, Floats, Indexes, any_of, as_run
from healthguard.core.rules.ingest.attribution import flags_of
from healthguard.core.rules.ingest.identity import GpuResolver
from healthguard.model.frames import Frame, FrameIndex
from healthguard.model.report import Gpu, Report, Signals
from healthguard.model.signals import Scope

_FLAGS = ("allocated", "standby")
_Seat = tuple[int, int, float, float, bool]
"""A subject's row, its column in the frame (or -1), its two flags (or NaN), and whether it has yet to be measured."""


@dataclass(slots=True)
class _Standing:
    """A node's latest report from one source on one scope, and what a repeat of it keeps fresh."""

    report: Report
    dated: list[DeviceList | ReportedJobs] = field(default_factory=list)
    feeds: list[XidSource] = field(default_factory=list)


class _Plan:
    """Where a lineup's values go. What `lay_out` sets is by seat, and the rest by node."""

    def __init__(self, lineup: FrameIndex) -> None:
        places: dict[str, dict[int, int]] = {}
        for column, (name, position) in enumerate(lineup.subjects):
            places.setdefault(name, {})[position] = column
        self.names, self.places = list(places), list(places.values())
        numbers = {name: number for number, name in enumerate(places)}
        self.node_of_column = np.array([numbers[name] for name, _ in lineup.subjects], np.intp)
        self.node_row = np.zeros(len(places), np.intp)
        self.revision = np.zeros(len(places), np.int64)
        self.steady_until = np.full(len(places), -np.inf)
        self.measured = np.zeros(len(places), np.bool_)
        self._seats = [np.empty((0, 6))] * len(places)
        self.lay_out()

    def seat(self, number: int, seats: list[_Seat]) -> None:
        self._seats[number] = np.array([(number, *seat) for seat in seats], np.float64).reshape(-1, 6)

    def lay_out(self) -> None:
        seats = np.concatenate([np.empty((0, 6)), *self._seats]).T.copy()
        self.owner, self.rows, self.columns = seats[:3].astype(np.intp)
        self.flags, self.unmeasured = seats[3:5], seats[5] == 1


class FrameIngest:
    def __init__(self, fleet: Fleet, identities: GpuResolver, ingest: Callable[[Report, float], Node]) -> None:
        self._fleet, self._identities, self._ingest = fleet, identities, ingest
        self._stale_after = fleet.tables[Scope.NODE].stale_after
        self._standing: dict[str, dict[tuple[Scope, str], _Standing]] = {}
        """By node key."""
        self._repeated: dict[tuple[Scope, str], Column] = {}
        """When a frame last stood for each node's report."""
        self._plans: WeakKeyDictionary[FrameIndex, _Plan] = WeakKeyDictionary()

    def keep(self, node: Node, report: Report) -> None:
        self._fleet.touch(node)
        standing = self._standing.setdefault(node.key, {})
        for scope, told in ((Scope.NODE, report.signals), (Scope.GPU, report.gpus), (Scope.PORT, report.ports)):
            if told is not None:
                standing[scope, report.source or ""] = _Standing(report)

    def catch_up(self, node: Node) -> None:
        """Call before a report of the node is taken."""
        for key, standing in self._standing.get(node.key, {}).items():
            time = self._repeated[key].data.item(node.row) if standing.dated else -math.inf
            for dated in standing.dated:
                dated.time = max(dated.time, time)
            for feed in standing.feeds:
                feed.shown = max(feed.shown, time)

    def take(self, frame: Frame, now: float) -> tuple[Indexes, Indexes]:
        """Returns the rows of the steady nodes that had values, and of those among them that now owe telemetry."""
        lineup, fleet = frame.lineup, self._fleet
        if lineup.scope is Scope.JOB or frame.values.shape != (len(frame.names), len(lineup.subjects)):
            raise ValueError("a frame has a line for each name and a column for each node, GPU or port")
        if lineup not in self._plans:
            self._plans[lineup] = _Plan(lineup)
        plan, key = self._plans[lineup], (lineup.scope, lineup.source)
        if key not in self._repeated:
            self._repeated[key] = fleet.tables[Scope.NODE].column(-np.inf, lasting=True)
        # The extra column is that of the seats which the lineup lacks.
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
            fleet.latest.note(rows, lineup.source or None, now)
            fleet.heard.data[plan.node_row[steady & ~plan.measured]] = now
        return rows, plan.node_row[steady & plan.measured] if lineup.scope is Scope.GPU else rows

    def _write(self, frame: Frame, plan: _Plan, seats: Bools, now: float) -> None:
        scope, given, columns = frame.lineup.scope, len(frame.names), plan.columns[seats]
        names = [*frame.names, *(name for name in _FLAGS if scope is Scope.GPU and name not in frame.names)]
        values: Floats = np.empty((len(names), len(columns)))
        gaps = any_of(columns < 0)
        values[:given], values[given:] = frame.values[:, columns if gaps else as_run(columns)], np.nan
        if gaps:
            values[:, columns < 0] = np.nan
        if scope is Scope.GPU:
            for name, line in zip(_FLAGS, plan.flags.compress(seats, axis=1), strict=True):
                np.copyto(values[names.index(name)], line, where=line == line)
        elif scope is Scope.NODE and SIGNAL in names:
            values[names.index(SIGNAL)] = np.nan
        self._fleet.tables[scope].take(plan.rows[seats], names, values, now, frame.lineup.source)

    def _repeat(self, frame: Frame, plan: _Plan, number: int, now: float) -> None:
        scope, source, places = frame.lineup.scope, frame.lineup.source, plan.places[number]
        plan.steady_until[number] = -np.inf
        node = self._fleet.find(plan.names[number])
        standing = self._standing.get(node.key, {}).get((scope, source)) if node else None
        if not standing:
            return

        def signals(position: int) -> Signals:
            values = frame.values[:, places[position]].tolist() if position in places else ()
            return {name: value for name, value in zip(frame.names, values, strict=False) if value == value}

        report = _repeat_of(standing.report, scope, signals)
        node = self._ingest(report, now)
        self._repeated[scope, source].data[node.row] = now
        standing.dated, standing.feeds = [], []
        boots, listing = node.record.boots, node.listings.get((scope, source))
        if report.boot_id and (report.boot_id in boots.past or report.boot_id != boots.shown.get(REPORTS)):
            # Which boot is the later one depends on whether the other sources go on reporting theirs.
            self._fleet.touch(node)
            return
        seats: list[_Seat] = []
        until = math.inf
        if scope is Scope.NODE:
            seats.append((node.row, places.get(0, -1), np.nan, np.nan, False))
        elif not (listing and listing.settled and listing.rows) or (report.gpus and node.jobs_outdated):
            return
        else:
            standing.dated.append(listing)
        ports = {port.name: places.get(position, -1) for position, port in enumerate(report.ports or ())}
        seats += [(node.ports[name].row, at, np.nan, np.nan, False) for name, at in ports.items() if name in node.ports]
        columns = {id(gpu): places.get(position, -1) for position, gpu in enumerate(report.gpus or ())}
        for slot, gpu in self._identities.listed(node, report.gpus or [], now):
            named = gpu.jobs is not None or (report.omits_free and node.record.names_jobs)
            flags = flags_of(slot.jobs) if slot.jobs is not None and (named or slot.vouched) else {}
            allocated, standby = (float(flags[name] or 0) if flags else np.nan for name in _FLAGS)
            seats.append((slot.row, columns[id(gpu)], allocated, standby, not slot.record.measured))
            until = min(until, self._word_lapses(standing, slot, named), self._feed_lapses(standing, slot, gpu))
        plan.seat(number, seats)
        plan.node_row[number], plan.revision[number] = node.row, self._fleet.revision.data[node.row]
        plan.steady_until[number], plan.measured[number] = until, any(gpu.record.measured for gpu in node.gpus)

    def _word_lapses(self, standing: _Standing, slot: GpuSubject, named: bool) -> float:
        """When a repeat may first find that a source's word on the GPU's jobs has gone stale."""
        own = slot.words.get(standing.report.source or "") if named else None
        if own:
            standing.dated.append(own)
        others = (word.time for word in slot.words.values() if word is not own and (named or slot.vouched))
        return min(others, default=math.inf) + self._stale_after

    def _feed_lapses(self, standing: _Standing, slot: GpuSubject, gpu: Gpu) -> float:
        """When a repeat may first take the Xid feed over, or take an absent series for gone."""
        record, feed = slot.record, slot.xid_feed
        shows = gpu.last_xid is not None or gpu.xid_counts is not None
        if not feed or not (shows or (standing.report.omits_free and (record.last_xid or record.xid_counts))):
            return math.inf
        if feed.source != (standing.report.source or ""):
            return feed.shown + self._stale_after
        if shows:
            standing.feeds.append(feed)
        absent = (feed.gauge_absent if record.last_xid else None, feed.counts_absent if record.xid_counts else None)
        return min((since for since in absent if since is not None), default=math.inf) + self._stale_after


def _repeat_of(report: Report, scope: Scope, signals: Callable[[int], Signals]) -> Report:
    """The report's part for one scope, with new values and without what happened only once."""
    repeat = Report(report.node, source=report.source, boot_id=report.boot_id, omits_free=report.omits_free)
    if scope is Scope.GPU:
        return replace(repeat, gpus=[replace(gpu, signals=signals(at)) for at, gpu in enumerate(report.gpus or ())])
    if scope is Scope.PORT:
        return replace(repeat, ports=[replace(one, signals=signals(at)) for at, one in enumerate(report.ports or ())])
    return replace(repeat, signals=signals(0), notes=report.notes)
