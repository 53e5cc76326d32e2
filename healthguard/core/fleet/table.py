"""The current value of every signal of one scope. There is a column for each signal, and a row for each subject.

Reports are queued and written in batches, so that they share the cost of each numpy call.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from healthguard.core.fleet.pending import PendingValues
from healthguard.core.fleet.sources import SourceValues
from healthguard.core.undo import UndoLog
from healthguard.model.report import Signals
from healthguard.model.signals import BLANKS, DERIVED, Registry, Scope, Signal, Unit

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Indexes = NDArray[np.intp]
Rows = Indexes | slice

MAX_SIGNALS = 512
_BLANKS = np.array(sorted(BLANKS))


class Column:
    """An array with one element for each of the table's rows. It takes no memory until `data` is first used.

    A direct write to `data` is not undone after an exception, which suits measured values. For other state, use `set`.
    """

    def __init__(self, fill: float | None, dtype: DTypeLike, capacity: int, undo: UndoLog) -> None:
        self.fill, self._dtype, self._capacity, self._undo = fill, dtype, capacity, undo
        self.used = False

    @cached_property
    def data(self) -> NDArray[Any]:
        self.used = True
        return np.full(self._capacity, self.fill, self._dtype)

    def grow(self, capacity: int) -> None:
        self._capacity = capacity
        if self.used:
            old, self.data = self.data, np.full(capacity, self.fill, self._dtype)
            self.data[: len(old)] = old

    def at(self, row: int) -> Any:
        return self.data[row] if self.used else self.fill

    def set(self, rows: Rows | int, value: object) -> None:
        data = self.data
        if self._undo.is_open:
            before = data[rows]
            self._undo.entries.append((self._put_back, rows, before.copy() if isinstance(rows, slice) else before))
        data[rows] = value

    def _put_back(self, rows: Rows | int, value: object) -> None:
        self.data[rows] = value

    def reset(self, rows: Rows | int) -> None:
        if self.used:
            self.data[rows] = self.fill


def any_of(flags: Bools) -> bool:
    """Several times faster to call than `flags.any()`. That matters, because each step calls it hundreds of times."""
    return bool(np.count_nonzero(flags))


def all_of(flags: Bools) -> bool:
    return bool(np.count_nonzero(flags) == flags.size)


def count_of(rows: Rows) -> int:
    return int(rows.stop - rows.start) if isinstance(rows, slice) else len(rows)


def numbers_of(rows: Rows) -> Indexes:
    return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows


def as_run(rows: Indexes) -> Rows:
    """Gives a slice if the rows are consecutive, because numpy reads a slice faster."""
    return slice(rows.item(0), rows.item(-1) + 1) if len(rows) > 64 and all_of(rows[1:] - rows[:-1] == 1) else rows


def _usable(values: Floats, least: float, most: float) -> Bools:
    usable = (values >= least) & (values <= most)
    if any_of(values >= _BLANKS[0]):
        usable &= _BLANKS.take(_BLANKS.searchsorted(values), mode="clip") != values
    return usable


class SignalSeries:
    """One signal's columns: each row's value, and in `stamp` the time at which it came."""

    def __init__(self, table: "SignalTable", signal: Signal) -> None:
        self.signal = signal
        self._stale_after = table.stale_after
        self._grace = table.grace
        self.value = table.column()
        self.stamp = table.column(-np.inf)
        self.total = table.column(0.0) if signal.unit is Unit.COUNTER else None
        """For a counter: its growth so far. This does not fall when the counter is reset."""
        self.listeners: dict[object, Callable[[Rows], None]] = {}

    def fresh(self, rows: Rows, now: float) -> Bools:
        if not self.stamp.used:
            return np.zeros(count_of(rows), np.bool_)
        fresh: Bools = self.stamp.data[rows] > now - self._stale_after
        return fresh

    def any_fresh(self, rows: Rows, now: float) -> bool:
        if not self.stamp.used:
            return False
        stamps, stale = self.stamp.data[rows], now - self._stale_after
        return len(stamps) > 0 and (stamps.item(0) > stale or any_of(stamps > stale))

    def current(self, rows: Rows, now: float) -> Floats:
        """NaN where the value is unknown. For a slice the result may be a view, valid until the next write."""
        if not self.stamp.used:
            return np.full(count_of(rows), np.nan)
        values: Floats = self.value.data[rows]
        if any_of(stale := self.stamp.data[rows] <= now - self._stale_after):
            return np.where(stale, np.nan, values)
        if isinstance(rows, slice):
            values.flags.writeable = False
        return values

    def write(self, rows: Rows, values: Floats, stamps: Floats) -> None:
        """For values from the same source as the rows' last ones. `SourceValues` writes all others."""
        if self.total and any_of(risen := values > self.value.data[rows]):
            # Links count errors while they train, so growth that may be from a grace period is ignored.
            settled = self.stamp.data[rows] >= self._grace.data[rows]
            self.total.data[rows] += np.where(settled & risen, values - self.value.data[rows], 0.0)
        self.set(rows, values, stamps)

    def set(self, rows: Rows, values: Floats, stamps: Floats) -> None:
        self.value.data[rows] = values
        self.stamp.data[rows] = stamps
        for listener in self.listeners.values():
            listener(rows)


class SignalTable:
    """Owns the rows and columns of one scope. `Fleet` adds and frees the rows. Anyone may add columns."""

    def __init__(self, scope: Scope, registry: Registry, stale_after: float, undo: UndoLog | None = None) -> None:
        self.scope, self.undo = scope, undo or UndoLog()
        self.stale_after = stale_after
        self.size = 0
        self.resets = 0
        """Rises whenever a row is added, freed or wiped."""
        self._registry = registry
        self._capacity = 64
        self._free: list[int] = []
        self._columns: dict[Column, bool] = {}
        self.series: dict[str, SignalSeries] = {}
        self.measured_at = self.column(-np.inf)
        """When each row last had a usable value."""
        self.listed_at = self.column(-np.inf)
        """When a report last said whether each row is present."""
        self.grace = self.column(-np.inf, keep_on_wipe=True)
        """The end of each row's grace period. Until then, `when` rules open no finding for it."""
        self.by_source = SourceValues(self)
        self.on_reading: dict[str, Callable[[Indexes, Floats, Floats, NDArray[np.int16]], None]] = {}
        """By signal: called with the rows, values, times and sources as they came, unusable values included."""
        self._pending = PendingValues()
        self._sources: dict[str, int] = {}
        self._written: list[Indexes] = []

    def column(self, fill: float | None = np.nan, dtype: DTypeLike = np.float64, keep_on_wipe: bool = False) -> Column:
        """Adds a column. Use `keep_on_wipe` if it describes the subject itself, and not what was measured of it."""
        column = Column(fill, dtype, self._capacity, self.undo)
        self._columns[column] = keep_on_wipe
        return column

    def drop(self, *columns: Column) -> None:
        for column in columns:
            self.undo.add(self._columns.__setitem__, column, self._columns[column])
            del self._columns[column]

    def track(self, signal: Signal) -> SignalSeries:
        if signal.name not in self.series:
            self.series[signal.name] = SignalSeries(self, signal)
        return self.series[signal.name]

    def track_name(self, name: str) -> None:
        signal = self._registry.find(self.scope, name)
        if signal:
            self.track(signal)

    @property
    def everything(self) -> slice:
        return slice(0, self.size)

    def add_row(self) -> int:
        self.resets += 1
        if not self._free:
            if self.size == self._capacity:
                capacity = self._capacity + min(self._capacity, 16_384)
                for column in self._columns:
                    column.grow(capacity)
                self._capacity = capacity
            self._free.append(self.size)
            self.size += 1
        self.undo.add(self.free_row, self._free[-1])
        return self._free.pop()

    def free_row(self, row: int) -> None:
        self.flush()
        self.resets += 1
        for column, keep_on_wipe in self._columns.items():
            if keep_on_wipe and column.used:
                column.set(row, column.fill)
            else:
                column.reset(row)
        self.undo.add(self._free.remove, row)
        self._free.append(row)

    def wipe(self, rows: Sequence[int]) -> None:
        """Forgets all that was measured of these rows."""
        if not rows:
            return
        self.flush()
        self.resets += 1
        indexes = np.array(rows)
        for column, keep_on_wipe in self._columns.items():
            if not keep_on_wipe:
                column.reset(indexes)

    def queue(
        self, rows: Sequence[int], signals: Sequence[Signals], now: float, source: str, more: Sequence[Signals] = ()
    ) -> None:
        """The caller must `flush` before it queues a row for the second time."""
        self._pending.add(rows, signals, now, self.number_of(source), more)

    def number_of(self, source: str) -> int:
        if source not in self._sources and len(self._sources) < 1000:
            self._sources[source] = len(self._sources)
        return self._sources.get(source, 0)

    def take(self, rows: Indexes, names: Sequence[str], values: Floats, now: float, source: str) -> None:
        """As `queue` and `flush`, for values that are in columns already."""
        self.flush()
        self.listed_at.data[rows] = now
        lines = [line for line, name in enumerate(names) if self._accepts(name)]
        if lines:
            stamps, sources = np.full(len(rows), now), np.full(len(rows), self.number_of(source), np.int16)
            values = values if len(lines) == len(names) else values[lines]
            self.write(rows, [names[line] for line in lines], values, stamps, sources)
        else:
            self._written.append(rows)

    def flush(self) -> None:
        if not self._pending.rows:
            return
        pending = self._pending
        rows, stamps, sources = np.array(pending.rows), np.array(pending.stamps), np.array(pending.sources, np.int16)
        names, values = pending.columns(self._accepts)
        self.listed_at.data[rows] = stamps
        if names:
            self.write(rows, names, values, stamps, sources)
        else:
            self._written.append(rows)
        self._pending = PendingValues()

    def write(
        self, rows: Indexes, names: Sequence[str], values: Floats, stamps: Floats, sources: NDArray[np.int16]
    ) -> None:
        """`values` has a line for each name. A blank or impossible value leaves the current value as it is."""
        series = [self.series[name] for name in names]
        bounds = np.array([one.signal.bounds for one in series])
        least, most = values.min(axis=1, initial=np.inf), values.max(axis=1, initial=-np.inf)
        # Usually the least and the greatest value of a line show that all its values are usable.
        clean = (least >= bounds[:, 0]) & (most <= bounds[:, 1])
        clean &= _BLANKS.searchsorted(least) == _BLANKS.searchsorted(most, "right")
        run, measured, all_measured = as_run(rows), np.zeros(len(rows), np.bool_), False
        lines = self.by_source.lines_of(rows, sources, stamps)
        for one, line, whole in zip(series, values, clean.tolist(), strict=True):
            if see := self.on_reading.get(one.signal.name):
                see(rows, line, stamps, sources)
            measures = one.signal.name not in ("allocated", "standby")
            if whole or all_of(good := _usable(line, *one.signal.bounds)):
                if lines is None:
                    one.write(run, line, stamps)
                else:
                    self.by_source.write(one, rows, line, stamps, lines)
                all_measured |= measures
            elif any_of(good):
                self._write_series(one, rows[good], line[good], stamps[good], None if lines is None else lines[good])
                measured |= good & measures
        measured |= all_measured
        self.measured_at.data[rows[measured]] = stamps[measured]
        self._written.append(rows)

    def write_samples(self, signal: Signal, rows: Indexes, values: Floats, now: float, source: int) -> None:
        """Writes usable values of one signal. They do not show that their subjects are present or reporting."""
        self.flush()
        stamps, sources = np.full(len(rows), now, np.float64), np.full(len(rows), source, np.int16)
        lines = self.by_source.lines_of(rows, sources, stamps)
        if see := self.on_reading.get(signal.name):
            see(rows, values, stamps, sources)
        self._write_series(self.track(signal), rows, values, stamps, lines)

    def _write_series(
        self, series: SignalSeries, rows: Indexes, values: Floats, stamps: Floats, lines: Indexes | None
    ) -> None:
        if lines is None:
            series.write(rows, values, stamps)
        else:
            self.by_source.write(series, rows, values, stamps, lines)

    def take_written(self) -> Indexes:
        """The rows that were written since the last call."""
        self.flush()
        self.undo.save_attributes(self, "_written")
        written, self._written = self._written, []
        marked = np.zeros(self.size, np.bool_)
        for rows in written:
            marked[rows] = True
        return marked.nonzero()[0]

    def current(self, rows: Sequence[int], now: float) -> list[Signals]:
        """The known values of some rows, to show to people."""
        self.flush()
        result: list[Signals] = [{} for _ in rows]
        indexes = np.array(rows, np.intp)
        for name, series in sorted(self.series.items()):
            for signals, value in zip(result, series.current(indexes, now).tolist(), strict=True):
                if value == value:
                    signals[name] = int(value) if value.is_integer() else value
        return result

    def _accepts(self, name: str) -> bool:
        if name not in self.series and len(self.series) < MAX_SIGNALS:
            self.track_name(name)
        return name in self.series and name not in DERIVED[self.scope]
