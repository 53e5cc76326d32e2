"""The window functions, such as `avg(util[10m])`, for all rows of a table. Each window is a ring of buckets.

The current value is sampled once an interval. `min`, `max` and the counters also see each report in between. A window
has at most `BUCKETS` + 1 buckets and drops a whole bucket at a time. So it can be a little shorter than its stated
length, but never longer.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from healthguard.core.fleet.table import Bools, Column, Floats, Indexes, Rows, SignalTable, all_of, any_of, as_run
from healthguard.core.rules.rings import Buckets, Earliest, Ring
from healthguard.model.signals import Unit
from healthguard.model.timing import EPSILON, TimingOptions
from healthguard.policy.expressions import Window

BUCKETS = 30
_DIGITS = 9
_BATCH = 8192
"""How many rows have their buckets unpacked at a time."""

B = TypeVar("B", bound=Buckets)


class ValueRange(NamedTuple):
    """For each row, the least and the most that a value can be. NaN where nothing is known."""

    low: Floats
    high: Floats
    seen: Floats
    """The value of the data that there is, even if the window is mostly empty."""

    @classmethod
    def exactly(cls, values: Floats) -> "ValueRange":
        """All three parts are the same array, so that later steps compute only one of them."""
        return cls(values, values, values)

    def map(self, change: Callable[[Floats], Floats]) -> "ValueRange":
        low = change(self.low)
        high = low if self.high is self.low else change(self.high)
        return ValueRange(low, high, low if self.seen is self.low else change(self.seen))

    def only(self, known: Bools) -> "ValueRange":
        """A copy that is unknown in all other rows."""
        return self if all_of(known) else self.map(lambda part: np.where(known, part, np.nan))


class WindowHistory(ABC):
    """The past values that one window function needs, for all rows."""

    def __init__(self, table: SignalTable, window: Window, timing: TimingOptions) -> None:
        self._table, self._window = table, window
        self._interval = timing.interval
        self._series = table.track(window.signal)
        steps = max(1, round(window.seconds / timing.interval))
        self._width = math.ceil(steps / BUCKETS)
        # Growth over n steps needs the value from before the first of them.
        self._depth = (steps + bool(self._series.total)) // self._width
        self._steps = steps
        self._bucket: int | None = None
        self._sampled: int | None = None
        self._rings: list[Buckets] = []
        self._full_at = table.column(-np.inf)
        """After a restart: when each row's window will be full again. It is infinite until the row's first value."""
        self._columns: list[Column] = [self._full_at]

    def _add_ring(self, ring: B) -> B:
        self._rings.append(ring)
        self._columns += ring.columns
        return ring

    def close(self) -> None:
        self._table.drop(*self._columns)
        self._table.undo.save(self._series.listeners)
        self._series.listeners.pop(self, None)

    def turn(self, step: int) -> None:
        """Opens the bucket for this interval. Like `sample`, this does nothing until the signal has had a value."""
        bucket = step // self._width
        if self._bucket is None or bucket > self._bucket:
            if self._bucket is not None and self._series.stamp.used:
                self._all_rings(self._turn, bucket - self._bucket)
            self._bucket = bucket

    def _all_rings(self, change: Callable[..., None], *arguments: object) -> None:
        """If only some rings were changed, a sum would not fit its count. So an exception empties the window."""
        try:
            change(*arguments)
        except BaseException:
            self._turn(self._depth + 1)
            raise

    def _turn(self, count: int) -> None:
        for ring in self._rings:
            ring.turn(count)

    def sample(self, step: int, now: float) -> None:
        # A sample is not undone after an exception, so a step that is tried again must not add it twice.
        if self._series.stamp.used and step != self._sampled:
            self._all_rings(self._sample, self._table.everything, step, now)
            self._sampled = step
            if self._full_at.used and any_of(empty := self._full_at.data[self._table.everything] == np.inf):
                begun = np.flatnonzero(empty & self._series.fresh(self._table.everything, now))
                self._full_at.data[begun] = now + self._window.seconds

    def mark_lost(self) -> None:
        """The controller has restarted, so the windows of the present rows are not complete."""
        if self._table.size:  # At a first start there are no rows, and the column needs no memory.
            self._full_at.data[self._table.everything] = np.inf

    def refilling(self, rows: Rows, now: float) -> Bools:
        refilling: Bools = (self._full_at.data[rows] > now + EPSILON) & self._series.fresh(rows, now)
        return refilling

    def read_if_full(self, rows: Rows, now: float) -> ValueRange:
        """As `read`, but it says nothing that the values lost in a restart could make untrue."""
        return self.read(rows, now).only(~self.refilling(rows, now))

    @abstractmethod
    def _sample(self, rows: slice, step: int, now: float) -> None: ...

    def read(self, rows: Rows, now: float) -> ValueRange:
        """The result is unknown where the signal is stale, because old data must neither open nor clear a finding."""
        fresh = self._series.fresh(rows, now)
        if not (count := np.count_nonzero(fresh)):
            return ValueRange.exactly(np.full(len(fresh), np.nan))
        with np.errstate(all="ignore"):
            reading = self._read(rows, now)
        return reading if count == len(fresh) else reading.map(lambda part: np.where(fresh, part, np.nan))

    @abstractmethod
    def _read(self, rows: Rows, now: float) -> ValueRange: ...


class _Growth(WindowHistory):
    """`increase` and `rate`: the counter now, minus its oldest value in the window."""

    def __init__(self, table: SignalTable, window: Window, timing: TimingOptions) -> None:
        super().__init__(table, window, timing)
        assert self._series.total
        self._total = self._series.total
        self._first, self._first_stamp = (self._add_ring(Earliest(table, self._depth)) for _ in range(2))
        self._series.listeners[self] = self._observe
        self._tick = min(1.0, 2.0 ** math.floor(math.log2(window.seconds / 2048)))

    def _stamps(self, rows: Rows) -> Floats:
        """`increase` needs them only to 1 in 2,000 of its window. Rounded, they pack into a quarter of the memory."""
        stamps: Floats = self._series.stamp.data[rows]
        return stamps if self._window.function == "rate" else np.ceil(stamps / self._tick) * self._tick

    def _observe(self, rows: Rows) -> None:
        self._first.add(rows, self._total.data[rows])
        self._first_stamp.add(rows, self._stamps(rows))

    def _sample(self, rows: slice, step: int, now: float) -> None:
        fresh = self._series.fresh(rows, now)
        if all_of(fresh):
            self._observe(rows)
            return
        self._first.add(rows, np.where(fresh, self._total.data[rows], np.nan))
        self._first_stamp.add(rows, np.where(fresh, self._stamps(rows), np.nan))

    def _read(self, rows: Rows, now: float) -> ValueRange:
        length = self._window.seconds
        growth = self._total.data[rows] - self._first.read(rows)
        first = self._first_stamp.read(rows)
        covered = np.minimum(now - first, length)
        # Two reports can be further apart than the window is long. The window then gets its share of their difference.
        elapsed = np.maximum(self._series.stamp.data[rows] - first, covered)
        enough = 2 * covered >= length - EPSILON
        if self._window.function == "rate":
            low = np.round(growth / np.where(enough, elapsed, length), _DIGITS)
        elif any_of(longer := elapsed > length):
            low = np.where(longer, np.minimum(growth, np.ceil(growth * length / elapsed)), growth)
        else:
            low = growth
        return ValueRange(low, low if all_of(enough) else np.where(enough, low, np.inf), low)


class _Sampled(WindowHistory):
    """The functions of a gauge. They also count the intervals in which it was known."""

    def __init__(self, table: SignalTable, window: Window, timing: TimingOptions) -> None:
        super().__init__(table, window, timing)
        self._count = self._add_ring(Ring(table, self._depth, np.add, _type_for(2 * self._steps)))
        bounded = window.signal.unit in (Unit.RATIO, Unit.FLAG)
        self._least, self._most = window.signal.bounds if bounded else (-np.inf, np.inf)

    def _sample(self, rows: slice, step: int, now: float) -> None:
        values = self._series.current(rows, now)
        known = values == values
        self._count.add(rows, known)
        self._add(rows, values, known, step)

    @abstractmethod
    def _add(self, rows: Rows, values: Floats, known: Bools, step: int) -> None: ...

    def _enough(self, count: Floats) -> Bools:
        return count >= (self._steps + 1) // 2

    def _or_bounds(self, count: Floats, value: Floats, low: Floats | float, high: Floats | float) -> ValueRange:
        if all_of(enough := self._enough(count)):
            return ValueRange.exactly(value)
        return ValueRange(np.where(enough, value, low), np.where(enough, value, high), value)


class _Average(_Sampled):
    def __init__(self, table: SignalTable, window: Window, timing: TimingOptions) -> None:
        super().__init__(table, window, timing)
        self._sum = self._add_ring(Ring(table, self._depth, np.add))

    def _add(self, rows: Rows, values: Floats, known: Bools, step: int) -> None:
        if self._window.signal.unit is Unit.RATIO:
            # The mean is rounded to these digits anyway, and rounded values can be packed into half the memory.
            values = values.round(_DIGITS)
        self._sum.add(rows, _or_zero(values, known))

    def _read(self, rows: Rows, now: float) -> ValueRange:
        total, count = self._sum.read(rows), self._count.read(rows)
        # Rounded, so that the mean of many 0.8s is not above 0.8.
        mean = (total / count).round(_DIGITS)
        if all_of(self._enough(count)):
            return ValueRange.exactly(mean)
        missing = float(self._steps) - count
        low, high = (((total + missing * bound) / self._steps).round(_DIGITS) for bound in (self._least, self._most))
        return self._or_bounds(count, mean, low, high)


class _Extreme(_Sampled):
    def __init__(self, table: SignalTable, window: Window, timing: TimingOptions) -> None:
        super().__init__(table, window, timing)
        self._extreme = self._add_ring(Ring(table, self._depth, np.fmax if window.function == "max" else np.fmin))
        self._series.listeners[self] = self._observe

    def _observe(self, rows: Rows) -> None:
        self._extreme.add(rows, self._series.value.data[rows])

    def _add(self, rows: Rows, values: Floats, known: Bools, step: int) -> None:
        self._extreme.add(rows, values)

    def read_if_full(self, rows: Rows, now: float) -> ValueRange:
        return self.read(rows, now)

    def _read(self, rows: Rows, now: float) -> ValueRange:
        count, value = self._count.read(rows), self._extreme.read(rows)
        if self._full_at.used:
            # One lost value may have been the extreme, so after a restart half a window is not enough.
            count = np.where(self.refilling(rows, now), 0, count)
        if self._window.function == "max":
            return self._or_bounds(count, value, value, self._most)
        return self._or_bounds(count, value, self._least, value)


class _Slope(_Sampled):
    """A least-squares line through the buckets' means. Closed buckets are summed once a turn, and only if read."""

    def __init__(self, table: SignalTable, window: Window, timing: TimingOptions) -> None:
        super().__init__(table, window, timing)
        self._sum = self._add_ring(Buckets(table, self._depth, np.add))
        self._offsets = Buckets(table, self._depth, np.add, _type_for(self._width**2))
        """The sum of the samples' places within their bucket."""
        if self._width > 1:
            self._rings.append(self._offsets)
        self._summed = table.column(False, np.bool_)
        self._moments = [table.column() for _ in range(4)]
        self._columns += [*self._offsets.columns, self._summed, *self._moments]

    def _turn(self, count: int) -> None:
        super()._turn(count)
        self._summed.reset(self._table.everything)

    def _add(self, rows: Rows, values: Floats, known: Bools, step: int) -> None:
        self._sum.add(rows, _or_zero(values, known))
        if offset := step % self._width:
            self._offsets.add(rows, known * self._offsets.current.data.dtype.type(offset))

    def _sum_up(self, rows: Indexes) -> None:
        """Times are in steps from the start of the current bucket."""
        run = as_run(rows)
        counts = _collapsed(self._count.past(run))
        offsets = _collapsed(self._offsets.past(run)) if self._width > 1 else 0
        starts = self._width * np.arange(-len(counts), 0.0)[:, None]
        times, sums = starts + offsets / np.maximum(counts, 1), self._sum.past(run)
        total = np.maximum(counts.sum(axis=0), 1)
        time, value = (counts * times).sum(axis=0) / total, sums.sum(axis=0) / total
        times = times - time
        # The mean is subtracted first, so that a large constant value gives a slope of exactly 0.
        covariance = np.einsum("ij,ij->j", times, sums - counts * value)
        spread = (counts * times * times).sum(axis=0)
        for column, moment in zip(self._moments, (time, value, covariance, spread), strict=True):
            column.data[run] = moment
        self._summed.data[run] = True

    def _read(self, rows: Rows, now: float) -> ValueRange:
        if not all_of(summed := self._summed.data[rows]):
            wanted = (~summed).nonzero()[0] + rows.start if isinstance(rows, slice) else np.unique(rows[~summed])
            for start in range(0, len(wanted), _BATCH):
                self._sum_up(wanted[start : start + _BATCH])
        time, value, covariance, spread = (column.data[rows] for column in self._moments)
        total, count = self._count.read(rows), self._count.current.data[rows].astype(np.float64)
        weight, some = count * (total - count) / total, np.maximum(count, 1)
        later, higher = self._offsets.current.data[rows] / some - time, self._sum.current.data[rows] / some - value
        weight *= later
        slope = (covariance + weight * higher) / (spread + weight * later) / self._interval
        return self._or_bounds(total, slope.round(_DIGITS), np.nan, np.nan)


def _or_zero(values: Floats, known: Bools) -> Floats:
    return values if all_of(known) else np.where(known, values, 0.0)


def _collapsed(lines: Floats) -> Floats:
    """Gives a single column if every row was sampled in the same intervals."""
    return lines[:, :1] if all_of(lines == lines[:, :1]) else lines


def _type_for(most: int) -> type:
    """The smallest integer type that can hold this number."""
    return np.min_scalar_type(most).type


_KINDS: dict[str, type[WindowHistory]] = {
    "increase": _Growth,
    "rate": _Growth,
    "avg": _Average,
    "min": _Extreme,
    "max": _Extreme,
    "slope": _Slope,
}


def history_for(table: SignalTable, window: Window, timing: TimingOptions) -> WindowHistory:
    return _KINDS[window.function](table, window, timing)
