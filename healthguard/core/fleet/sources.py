"""Joins the values of a subject that several sources report, so that no source can hide another's fault.

Each source's latest value is kept. The table gets the worst of those that are fresh, and a rule that reads a signal
directly is also judged on each source's own value. A subject with one source has no part in any of this.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from healthguard.model.signals import Unit, is_measured

if TYPE_CHECKING:
    from healthguard.core.fleet.table import Bools, Floats, Indexes, SignalSeries, SignalTable

MAX_SOURCES = 4
"""For one subject. A further source takes the place of the one that has been silent for longest."""

_NONE, _SEVERAL, _JOINED = -1, 2**15 - 1, -1
_ALARMS = {Unit.FLAG, Unit.STATUS, Unit.CELSIUS, Unit.COUNTER}
"""The worst value of these always counts. A signal of any other unit is a level, which follows the work."""
_LINKS = {"nvlinks_up", "pcie_width", "speed"}
_LOW_IS_BAD = {Unit.RATIO, Unit.MEGAHERTZ, "up", "power_limit", *_LINKS}
_FILLS = {"value": np.nan, "stamp": -np.inf, "moved": -np.inf, "total": np.nan, "peak": np.nan}


def _grown(array: NDArray[Any], shape: tuple[int, ...], fill: float) -> NDArray[Any]:
    if array.shape == shape:
        return array
    grown = np.full(shape, fill, array.dtype)
    grown[tuple(map(slice, array.shape))] = array
    return grown


class _Readings:
    """One signal's values. Each array has a line for each source of a subject, and a column for each subject."""

    def __init__(self, series: SignalSeries, subjects: int) -> None:
        self.series, signal = series, series.signal
        self.is_level = signal.unit not in _ALARMS and signal.name not in _LINKS
        self.sign = -1.0 if _LOW_IS_BAD & {signal.unit, signal.name} else 1.0
        self.only = np.zeros(subjects, np.int8)
        """The one line that has given the signal so far, whose value is in the table. `_JOINED` if there are more."""
        self.arrays: dict[str, Floats] = {}
        """Empty until two sources give the signal for one subject."""

    def fit(self, shape: tuple[int, int], make: bool = False) -> None:
        if make and not self.arrays:
            names = ["value", "stamp", *["moved"] * self.is_level, *["peak"] * (self.series.signal.name in _LINKS)]
            names += ["moved", "total"] if self.series.total else []
            self.arrays = {name: np.empty((0, 0)) for name in names}
        self.only = _grown(self.only, shape[1:], 0)
        self.arrays = {name: _grown(array, shape, _FILLS[name]) for name, array in self.arrays.items()}

    def clear(self, lines: Indexes | slice, places: Indexes) -> None:
        for name, array in self.arrays.items():
            array[lines, places] = _FILLS[name]


class SourceValues:
    """Belongs to one `SignalTable`. Like all measured values, these are not undone after an exception."""

    def __init__(self, table: SignalTable) -> None:
        self._table = table
        self._first = table.column(_NONE, np.int16)
        """The number of each row's only source, or `_SEVERAL`."""
        self._places = np.empty(0, np.intp)
        """By row: its column in the arrays, which only the rows that have had several sources need."""
        self._used = 0
        self._source = np.empty((2, 0), np.int16)
        self._heard, self._moved = np.empty((2, 0)), np.empty((2, 0))
        """When each source last reported the subject, and when any of its values last changed."""
        self._readings: dict[str, _Readings] = {}

    # Writing.

    def lines_of(self, rows: Indexes, sources: NDArray[np.int16], stamps: Floats) -> Indexes | None:
        """Notes the source of each row, and gives its line: -1 for a row with one source. None if all are such."""
        first = self._first.data[rows]
        if not np.count_nonzero(other := first != sources):
            return None
        self._first.data[rows] = np.where(first == _NONE, sources, np.where(other, _SEVERAL, first))
        if not (several := other & (first != _NONE)).any():
            return None
        if (joining := several & (first != _SEVERAL)).any():
            self._join(rows[joining], first[joining])
        lines = np.full(len(rows), -1, np.intp)
        lines[several] = self._find_lines(self._places[rows[several]], sources[several], stamps[several])
        return lines

    def _join(self, rows: Indexes, first: NDArray[np.int16]) -> None:
        """These rows have got a second source. What the table has of them is from the first."""
        self._places = _grown(self._places, (max(len(self._places), len(self._first.data)),), -1)
        new = rows[self._places[rows] < 0]
        self._places[new] = np.arange(self._used, self._used + len(new))
        self._used += len(new)
        if self._used > self._source.shape[1]:
            self._fit(len(self._source), self._used + self._used // 4 + 16)
        places = self._places[rows]
        self._source[:, places], self._heard[:, places], self._moved[:, places] = _NONE, -np.inf, -np.inf
        self._source[0, places], self._heard[0, places] = first, np.maximum(self._table.measured_at.data[rows], 0)
        for readings in self._readings.values():
            readings.only[places] = 0
            readings.clear(slice(None), places)

    def _fit(self, lines: int, subjects: int) -> None:
        shape = lines, subjects
        self._source = _grown(self._source, shape, _NONE)
        self._heard, self._moved = _grown(self._heard, shape, -np.inf), _grown(self._moved, shape, -np.inf)
        for readings in self._readings.values():
            readings.fit(shape)

    def _find_lines(self, places: Indexes, sources: NDArray[np.int16], stamps: Floats) -> Indexes:
        known = self._source[:, places] == sources
        lines: Indexes = known.argmax(axis=0)
        if (new := ~known.any(axis=0)).any():
            taken = places[new]
            is_full = self._heard[:, taken].min(axis=0) > stamps[new] - self._table.stale_after
            if is_full.any() and len(self._source) < MAX_SOURCES:
                self._fit(len(self._source) + 1, self._source.shape[1])
            free = lines[new] = self._heard[:, taken].argmin(axis=0)
            self._source[free, taken], self._moved[free, taken] = sources[new], -np.inf
            for readings in self._readings.values():
                readings.only[taken[readings.only[taken] == free]] = _JOINED
                readings.clear(free, taken)
        self._heard[lines, places] = stamps
        return lines

    def write(self, series: SignalSeries, rows: Indexes, values: Floats, stamps: Floats, lines: Indexes) -> None:
        """`lines` are from `lines_of`. What the core works out itself, such as `allocated`, is not joined."""
        several = (lines >= 0) & is_measured(series.signal)
        if several.any():
            name, places = series.signal.name, self._places[rows[several]]
            if name not in self._readings:
                self._readings[name] = _Readings(series, self._source.shape[1])
            only = self._readings[name].only
            is_first = (only[places] != _JOINED) & (series.stamp.data[rows[several]] == -np.inf)
            only[places[is_first]] = lines[several][is_first]
            several[several] = only[places] != lines[several]
        if not several.all():
            series.write(rows[~several], values[~several], stamps[~several])
        if several.any():
            readings = self._readings[series.signal.name]
            self._write_joined(readings, rows[several], values[several], stamps[several], lines[several])

    def _write_joined(self, readings: _Readings, rows: Indexes, values: Floats, stamps: Floats, lines: Indexes) -> None:
        series, places = readings.series, self._places[rows]
        readings.fit((len(self._source), self._source.shape[1]), make=True)
        arrays = readings.arrays
        if (joining := readings.only[places] != _JOINED).any():
            at, first = (readings.only[places[joining]], places[joining]), rows[joining]
            columns = {"value": series.value, "stamp": series.stamp, "total": series.total, "peak": series.value}
            for name, column in columns.items():
                if column and name in arrays:
                    arrays[name][at] = column.data[first]
            readings.only[places] = _JOINED
        before = arrays["value"][lines, places]
        moved = (values != before) & (before == before)
        if series.total:
            self._count(readings, rows, np.where(values > before, values - before, 0.0), stamps, lines)
        self._moved[lines[moved], places[moved]] = stamps[moved]
        if "moved" in arrays:
            arrays["moved"][lines[moved], places[moved]] = stamps[moved]
        if "peak" in arrays:
            arrays["peak"][lines, places] = np.fmax(arrays["peak"][lines, places], values)
        arrays["value"][lines, places], arrays["stamp"][lines, places] = values, stamps
        best = self._choose(readings, places, stamps), places
        # The value goes stale with its own source, so that a source's last reading does not outlast a `for`.
        series.set(rows, arrays["value"][best], stamps if series.total else arrays["stamp"][best])

    def _count(self, readings: _Readings, rows: Indexes, rise: Floats, stamps: Floats, lines: Indexes) -> None:
        """Sources count the same errors, at different moments. So the growth is that of the one that has seen most."""
        assert readings.series.total
        arrays, total, places = readings.arrays, readings.series.total.data, self._places[rows]
        rise = np.where(arrays["stamp"][lines, places] >= self._table.grace.data[rows], rise, 0.0)
        own = arrays["total"][lines, places]
        own = np.where(own == own, own, total[rows]) + rise
        total[rows] = np.maximum(total[rows], own)
        # A source that has missed some growth must not have to make up for it, once it is the only one that counts.
        others = arrays["moved"][:, places]
        others[lines, np.arange(len(lines))] = -np.inf
        is_alone = (rise > 0) & (others.max(axis=0) <= stamps - self._table.stale_after)
        arrays["total"][lines, places] = np.where(is_alone, total[rows], own)

    def _choose(self, readings: _Readings, places: Indexes, now: Floats) -> Indexes:
        """The line of the value that counts, for each subject. Of equal values, that is the latest."""
        arrays, believed = readings.arrays, self._believed(readings, places, now)
        badness = readings.sign * arrays["value"][:, places]
        if readings.is_level:
            # Levels that move are samples of one curve. Always to take the worse would bend their mean.
            moving = believed & (arrays["moved"][:, places] > now - self._table.stale_after)
            believed = _if_any(moving, believed)
            badness = np.where(moving.any(axis=0), 0.0, badness)
        badness = np.where(believed, badness, -np.inf)
        worst = believed & (badness == badness.max(axis=0))
        lines: Indexes = np.where(worst, arrays["stamp"][:, places], -np.inf).argmax(axis=0)
        return lines

    def _believed(self, readings: _Readings, places: Indexes, now: Floats | float) -> Bools:
        since, arrays = now - self._table.stale_after, readings.arrays
        fresh: Bools = arrays["stamp"][:, places] > since
        if readings.is_level:
            # A source whose values all stand still, while another's move, is stuck. It must not make a GPU look idle.
            return _if_any(fresh & (self._moved[:, places] > since), fresh)
        if "peak" in arrays:
            # Sources may count links in different ways. Fewer is a fault if that source has had more, or is the agent.
            values = np.where(fresh, arrays["value"][:, places], -np.inf)
            is_agent = self._source[:, places] == self._table.number_of("agent")
            fresh &= (values < arrays["peak"][:, places]) | is_agent | (values == values.max(axis=0))
        return fresh

    # Reading.

    @property
    def lines(self) -> range:
        return range(len(self._source) if self._readings else 0)

    def differ(self, names: Iterable[str], rows: Indexes, now: float) -> Indexes:
        """The places in `rows` at which two sources have different values of one of these signals."""
        joined = [one for name in names if (one := self._readings.get(name)) and one.arrays]
        among = np.flatnonzero(self._first.data[rows] == _SEVERAL) if joined else rows[:0]
        places, differ = self._places[rows[among]], np.zeros(len(among), np.bool_)
        for readings in joined:
            values = np.where(self._believed(readings, places, now), readings.arrays["value"][:, places], np.nan)
            differ |= np.fmax.reduce(values) > np.fmin.reduce(values)
        return among[differ]

    def current(self, series: SignalSeries, rows: Indexes, line: int, now: float) -> Floats:
        """One source's values, for rows that `differ` has given. Where it has none, the table's value is used."""
        joined, readings = series.current(rows, now), self._readings.get(series.signal.name)
        if not readings or not readings.arrays:
            return joined
        places = self._places[rows]
        return np.where(self._believed(readings, places, now)[line], readings.arrays["value"][line, places], joined)


def _if_any(preferred: Bools, otherwise: Bools) -> Bools:
    return np.where(preferred.any(axis=0), preferred, otherwise)
