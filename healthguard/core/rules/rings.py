"""A window's buckets for every row of a table, and their sum, minimum or maximum.

Only the newest bucket is written to. In a large table the others are packed without loss, because most buckets are the
same for nearly all rows, and most of the rest need few bits. To turn a ring is to close its newest bucket and drop its
oldest. A row's result is computed again only if the dropped bucket affected it.
"""

import math
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from healthguard.core.fleet.table import Floats, Indexes, Rows, SignalTable, any_of

PACK_FROM = 4096
"""In a table with fewer rows, packing costs more time than the memory is worth."""
_NEVER = 2**31 - 1
_DECIMALS: list[tuple[float, type[np.integer[Any]]]] = [(1e2, np.uint8), (1e4, np.uint16), (1e9, np.uint32)]


class _Plain:
    def __init__(self, values: NDArray[Any]) -> None:
        self._values = values

    def at(self, rows: Rows) -> NDArray[Any]:
        """The rows must be sorted. A row that was added after this bucket gets an arbitrary value.

        A result with one element is the value of all rows.
        """
        if not isinstance(rows, slice):
            return self._values.take(rows, mode="clip")
        if rows.stop <= len(self._values):
            return self._values[rows]
        return self._values.take(np.arange(rows.start, rows.stop), mode="clip")


class _Scaled(_Plain):
    """Each value is `base + code * step`. The highest code means NaN."""

    def __init__(self, codes: NDArray[Any], base: float, step: float) -> None:
        super().__init__(codes)
        self._base, self._step, self._blank = base, step, np.iinfo(codes.dtype).max
        self._has_blanks = codes.max() == self._blank

    def at(self, rows: Rows) -> NDArray[Any]:
        codes = super().at(rows)
        values: Floats = codes * self._step
        values += self._base
        if self._has_blanks:
            values[codes == self._blank] = np.nan
        return values


class _Decimal(_Plain):
    """For numbers with few decimal places, such as ratios. The highest code means NaN."""

    def __init__(self, codes: NDArray[Any], scale: float) -> None:
        super().__init__(codes)
        self._scale, self._blank = scale, np.iinfo(codes.dtype).max
        self._has_blanks = codes.max() == self._blank

    def at(self, rows: Rows) -> NDArray[Any]:
        codes = super().at(rows)
        values: Floats = codes / self._scale
        if self._has_blanks:
            values[codes == self._blank] = np.nan
        return values


class _Sparse:
    """The usual value, and the few rows that have another."""

    def __init__(self, usual: NDArray[Any], rows: Indexes, values: NDArray[Any]) -> None:
        self._usual, self._rows, self._values = usual, rows, values

    def at(self, rows: Rows) -> NDArray[Any]:
        if not len(self._rows):
            return self._usual
        if isinstance(rows, slice):
            count, places = rows.stop - rows.start, self._rows - rows.start
            asked = (places >= 0) & (places < count)
        else:
            count, places = len(rows), rows.searchsorted(self._rows)
            asked = rows.take(places, mode="clip") == self._rows
        if not any_of(asked):
            return self._usual
        values = self._usual.repeat(count)
        values[places[asked]] = self._values[asked]
        return values


def _pack(values: NDArray[Any]) -> _Plain | _Sparse:
    if len(values) < PACK_FROM:
        return _Plain(values.copy())
    sample = np.sort(values[:: len(values) // 64 + 1])
    usual = sample[[len(sample) // 2]]
    other = values == values if np.isnan(usual[0]) else values != usual
    if np.count_nonzero(other) * 16 <= len(values):
        return _Sparse(usual, np.flatnonzero(other), values[other])
    base = float(np.fmin.reduce(values))
    above = values - base
    for kind in (np.uint8, np.uint16, np.uint32) if values.dtype == np.float64 else ():
        blank = np.iinfo(kind).max
        step = 2.0 ** max(-60, math.frexp(float(np.fmax.reduce(above)) / (blank - 1))[1])
        if not ((sample - base) % step > 0).any():
            scaled = _Scaled(np.fmin(above / step, blank).astype(kind), base, step)
            if not (abs(scaled.at(slice(0, len(values))) - values) > 0).any():
                return scaled
    if values.dtype == np.float64 and base >= 0 and (decimal := _as_decimal(values, sample)):
        return decimal
    return _Plain(values.copy())


def _as_decimal(values: Floats, sample: Floats) -> _Decimal | None:
    most = float(np.fmax.reduce(values))
    for scale, kind in _DECIMALS:
        blank = np.iinfo(kind).max
        if most * scale < blank - 1 and not (abs(np.rint(sample * scale) / scale - sample) > 0).any():
            decimal = _Decimal(np.fmin(np.rint(values * scale), blank).astype(kind), scale)
            if not (abs(decimal.at(slice(0, len(values))) - values) > 0).any():
                return decimal
    return None


class Buckets:
    def __init__(self, table: SignalTable, depth: int, combine: np.ufunc, dtype: type = np.float64) -> None:
        self._table, self._combine = table, combine
        self._fill = 0 if combine is np.add else np.nan
        self.current = table.column(self._fill, dtype)
        self._closed: deque[_Plain | _Sparse] = deque()
        """The oldest first."""
        self._room, self._turns = depth - 1, 0
        self._joined = table.column(_NEVER, np.int32)
        """The number of each row's first bucket. Earlier buckets hold values from before the row was wiped."""
        self.columns = [self.current, self._joined]
        self._resets, self._last_joined = -1, 0
        self._stack: NDArray[Any] | None = None
        """For a small table: a cache of the closed buckets, as `past` last gave them. Each turn updates it."""

    def add(self, rows: Rows, values: NDArray[Any]) -> None:
        current = self.current.data
        if isinstance(rows, slice):
            self._combine(current[rows], values, out=current[rows])
        else:
            current[rows] = self._combine(current[rows], values)

    def turn(self, count: int) -> None:
        """Closes this many buckets."""
        rows = self._table.everything
        current, joined = self.current.data[rows], self._joined.data[rows]
        if self._resets != self._table.resets:
            np.minimum(joined, self._turns, out=joined)
            self._resets, self._last_joined = self._table.resets, int(joined.max(initial=0))
        if count > self._room:
            self._forget()
            current.fill(self._fill)
        for _ in range(count if count <= self._room and len(current) else 0):
            self._closed.append(_pack(current))
            self._turns += 1
            gone = self._closed.popleft().at(rows) if len(self._closed) > self._room else None
            if gone is not None and self._last_joined >= self._turns - self._room:
                gone = np.where(joined < self._turns - self._room, gone, self._fill)
            if self._stack is not None:
                kept = self._stack[gone is not None :]
                self._stack = np.concatenate((kept, current[None])) if kept.shape[1] == len(current) else None
            # Most counters never grow and most flags stay 0, so the new bucket often equals the dropped one.
            if gone is None or len(current) >= PACK_FROM or gone.tobytes() != current.tobytes():
                self._moved(current, gone)
            current.fill(self._fill)

    def _forget(self) -> None:
        """Empties all buckets, after a gap that was longer than the window."""
        none, self._stack = np.empty(0, np.intp), None
        self._closed = deque([_Sparse(np.full(1, self._fill, self.current.data.dtype), none, none)] * self._room)
        self._turns += self._room + 1

    def _moved(self, new: NDArray[Any], gone: NDArray[Any] | None) -> None:
        """Is called when a bucket has closed. `gone` is the bucket that was dropped, if any."""

    def past(self, rows: Rows) -> NDArray[Any]:
        """A line for each closed bucket, the oldest first. A single column means that all rows are equal."""
        if not self._closed:
            return np.empty((0, 1))
        whole = isinstance(rows, slice) and rows == self._table.everything and rows.stop < PACK_FROM
        if whole and self._stack is not None and self._stack.shape[1] == self._table.size:
            past = self._stack
        else:
            lines = [bucket.at(rows) for bucket in self._closed]
            past = np.array(lines if len(set(map(len, lines))) < 2 else np.broadcast_arrays(*lines))
            self._stack = past if whole else self._stack
        joined, first = self._joined.data[rows], self._turns - len(past)
        if (self._resets != self._table.resets or self._last_joined > first) and joined.max() > first:
            return np.where(joined <= np.arange(first, self._turns)[:, None], past, self._fill)
        return past


class Ring(Buckets):
    """Buckets that are read as their sum, minimum or maximum."""

    def __init__(self, table: SignalTable, depth: int, combine: np.ufunc, dtype: type = np.float64) -> None:
        super().__init__(table, depth, combine, dtype)
        self._together = table.column(self._fill, dtype)
        """The closed buckets, combined."""
        self.columns.append(self._together)

    def read(self, rows: Rows) -> Floats:
        combined: Floats = self._combine(self._together.data[rows], self.current.data[rows])
        return combined

    def _forget(self) -> None:
        super()._forget()
        self._together.reset(self._table.everything)

    def _moved(self, new: NDArray[Any], gone: NDArray[Any] | None) -> None:
        together = self._together.data[: len(new)]
        if gone is None:
            self._combine(together, new, out=together)
        elif any_of(differs := gone != new):
            mattered = differs & (gone != 0 if self._combine is np.add else gone == together)
            np.copyto(together, self._combine(together, new), where=differs)
            if len(rows := mattered.nonzero()[0]):
                self._redo(rows)

    def _redo(self, rows: Indexes) -> None:
        """Combines all buckets again for these rows. They had the dropped bucket, so they also have all later ones."""
        many = 4 * len(rows) > self._table.size
        asked = self._table.everything if many else rows
        together = np.full(self._table.size if many else len(rows), self._fill, self._together.data.dtype)
        for bucket in self._closed:
            self._combine(together, bucket.at(asked), out=together)
        self._together.data[rows] = together[rows] if many else together


class Earliest(Ring):
    """A faster minimum for values that never fall, where the first value is the least."""

    def __init__(self, table: SignalTable, depth: int) -> None:
        super().__init__(table, depth, np.fmin)

    def _redo(self, rows: Indexes) -> None:
        for bucket in self._closed:
            self._together.data[rows] = bucket.at(rows)
            if not len(rows := rows[np.isnan(self._together.data[rows])]):
                return
