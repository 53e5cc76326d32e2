"""The standing value of every signal of one scope: a column for each signal, a row for each subject.

Reports are queued and written in batches, so that the cost of numpy's calls is shared among them.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from healthguard.core.fleet.pending import PendingValues
from healthguard.model.report import Signals
from healthguard.model.signals import BLANKS, DERIVED, Registry, Scope, Signal, Unit

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Indexes = NDArray[np.intp]
Rows = Indexes | slice

MAX_SIGNALS = 512
_BLANKS = np.array(sorted(BLANKS))


class Column:
    """An array with a place for each of the table's rows. It takes no memory until `data` is first asked for."""

    def __init__(self, fill: float | None, dtype: DTypeLike, capacity: int) -> None:
        self.fill, self._dtype, self._capacity = fill, dtype, capacity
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

    def reset(self, rows: Rows | int) -> None:
        if self.used:
            self.data[rows] = self.fill


def any_of(flags: Bools) -> bool:
    """`flags.any()` takes several times as long to call, and a step asks hundreds of times."""
    return bool(np.count_nonzero(flags))


def all_of(flags: Bools) -> bool:
    return bool(np.count_nonzero(flags) == flags.size)


def count_of(rows: Rows) -> int:
    return int(rows.stop - rows.start) if isinstance(rows, slice) else len(rows)


def numbers_of(rows: Rows) -> Indexes:
    return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows


def as_run(rows: Indexes) -> Rows:
    """Consecutive rows are quicker to reach by a slice."""
    return slice(rows.item(0), rows.item(-1) + 1) if len(rows) > 64 and all_of(rows[1:] - rows[:-1] == 1) else rows


def _usable(values: Floats, least: float, most: float) -> Bools:
    usable = (values >= least) & (values <= most)
    if any_of(values >= _BLANKS[0]):
        usable &= _BLANKS.take(_BLANKS.searchsorted(values), mode="clip") != values
    return usable


class SignalSeries:
    """One signal's columns."""

    def __init__(self, table: "SignalTable", signal: Signal) -> None:
        self.signal = signal
        self._stale_after = table.stale_after
        self._grace = table.grace
        self.value = table.column()
        self.stamp = table.column(-np.inf)
        self.total = table.column(0.0) if signal.unit is Unit.COUNTER else None
        """A counter's growth so far, which never falls."""
        self._source = table.column(-1, np.int16) if self.total else None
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

    def standing(self, rows: Rows, now: float) -> Floats:
        """NaN where the value is unknown. For a slice it may be the column itself, good until the next write."""
        if not self.stamp.used:
            return np.full(count_of(rows), np.nan)
        values: Floats = self.value.data[rows]
        if any_of(stale := self.stamp.data[rows] <= now - self._stale_after):
            return np.where(stale, np.nan, values)
        if isinstance(rows, slice):
            values.flags.writeable = False
        return values

    def write(self, rows: Rows, values: Floats, stamps: Floats, sources: NDArray[np.int16]) -> None:
        if self.total and self._source:
            # Two sources read one counter at different moments, and taking turns would look like resets and growth.
            # So a counter follows one source until that goes stale.
            same = self._source.data[rows] == sources
            if not all_of(same):
                taken = same | (self.stamp.data[rows] <= stamps - self._stale_after)
                rows, values, stamps, same = numbers_of(rows)[taken], values[taken], stamps[taken], same[taken]
                self._source.data[rows] = sources[taken]
            if any_of(risen := values > self.value.data[rows]):
                # Links count errors while they train, so growth that may date from a grace is none.
                settled = self.stamp.data[rows] >= self._grace.data[rows]
                self.total.data[rows] += np.where(same & settled & risen, values - self.value.data[rows], 0.0)
        self.set(rows, values, stamps)

    def set(self, rows: Rows, values: Floats, stamps: Floats) -> None:
        self.value.data[rows] = values
        self.stamp.data[rows] = stamps
        for listener in self.listeners.values():
            listener(rows)


class SignalTable:
    def __init__(self, scope: Scope, registry: Registry, stale_after: float) -> None:
        self.scope = scope
        self.stale_after = stale_after
        self.size = 0
        self.resets = 0
        """Rises whenever a row is added, freed or wiped."""
        self._registry = registry
        self._capacity = 64
        self._free: list[int] = []
        self._columns: dict[Column, bool] = {}
        self.series: dict[str, SignalSeries] = {}
        self.heard = self.column(-np.inf)
        """When each row last had a usable value."""
        self.told = self.column(-np.inf)
        """When a report last listed each row, or left it out."""
        self.grace = self.column(-np.inf, lasting=True)
        """Until when `when` rules open nothing."""
        self._pending = PendingValues()
        self._sources: dict[str, int] = {}
        self._written: list[Indexes] = []

    def column(self, fill: float | None = np.nan, dtype: DTypeLike = np.float64, lasting: bool = False) -> Column:
        """A column that grows with the table. A lasting one is about the subject, and survives `wipe`."""
        column = Column(fill, dtype, self._capacity)
        self._columns[column] = lasting
        return column

    def drop(self, *columns: Column) -> None:
        for column in columns:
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
        if self._free:
            return self._free.pop()
        if self.size == self._capacity:
            self._capacity += min(self._capacity, 16_384)
            for column in self._columns:
                column.grow(self._capacity)
        self.size += 1
        return self.size - 1

    def free_row(self, row: int) -> None:
        self.flush()
        for column in self._columns:
            column.reset(row)
        self._free.append(row)
        self.resets += 1

    def wipe(self, rows: Sequence[int]) -> None:
        """Forgets all that was measured of these rows."""
        if not rows:
            return
        self.flush()
        self.resets += 1
        indexes = np.array(rows)
        for column, lasting in self._columns.items():
            if not lasting:
                column.reset(indexes)

    def queue(
        self, rows: Sequence[int], signals: Sequence[Signals], now: float, source: str, more: Sequence[Signals] = ()
    ) -> None:
        """The caller flushes before it queues a row for the second time."""
        self._pending.add(rows, signals, now, self.number_of(source), more)

    def number_of(self, source: str) -> int:
        if source not in self._sources and len(self._sources) < 1000:
            self._sources[source] = len(self._sources)
        return self._sources.get(source, 0)

    def take(self, rows: Indexes, names: Sequence[str], values: Floats, now: float, source: str) -> None:
        """As `queue` and `flush`, for values that are in columns already."""
        self.flush()
        self.told.data[rows] = now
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
        pending, self._pending = self._pending, PendingValues()
        rows, stamps, sources = np.array(pending.rows), np.array(pending.stamps), np.array(pending.sources, np.int16)
        names, values = pending.columns(self._accepts)
        self.told.data[rows] = stamps
        if names:
            self.write(rows, names, values, stamps, sources)
        else:
            self._written.append(rows)

    def write(
        self, rows: Indexes, names: Sequence[str], values: Floats, stamps: Floats, sources: NDArray[np.int16]
    ) -> None:
        """Whole columns at once: `values` has a line for each name. Blanks leave the standing value as it is."""
        series = [self.series[name] for name in names]
        bounds = np.array([one.signal.bounds for one in series])
        least, most = values.min(axis=1, initial=np.inf), values.max(axis=1, initial=-np.inf)
        # Mostly a line's range shows that all of it is usable.
        clean = (least >= bounds[:, 0]) & (most <= bounds[:, 1])
        clean &= _BLANKS.searchsorted(least) == _BLANKS.searchsorted(most, "right")
        run, measured, all_measured = as_run(rows), np.zeros(len(rows), np.bool_), False
        for one, line, whole in zip(series, values, clean.tolist(), strict=True):
            measures = one.signal.name not in ("allocated", "standby")
            if whole or all_of(good := _usable(line, *one.signal.bounds)):
                one.write(run, line, stamps, sources)
                all_measured |= measures
            elif any_of(good):
                one.write(rows[good], line[good], stamps[good], sources[good])
                measured |= good & measures
        measured |= all_measured
        self.heard.data[rows[measured]] = stamps[measured]
        self._written.append(rows)

    def take_written(self) -> Indexes:
        """The rows written since the last call."""
        self.flush()
        written, self._written = self._written, []
        marked = np.zeros(self.size, np.bool_)
        for rows in written:
            marked[rows] = True
        return marked.nonzero()[0]

    def standing(self, rows: Sequence[int], now: float) -> list[Signals]:
        """The known values of some rows, for showing."""
        self.flush()
        result: list[Signals] = [{} for _ in rows]
        indexes = np.array(rows, np.intp)
        for name, series in sorted(self.series.items()):
            for signals, value in zip(result, series.standing(indexes, now).tolist(), strict=True):
                if value == value:
                    signals[name] = int(value) if value.is_integer() else value
        return result

    def _accepts(self, name: str) -> bool:
        if name not in self.series and len(self.series) < MAX_SIGNALS:
            self.track_name(name)
        return name in self.series and name not in DERIVED[self.scope]
