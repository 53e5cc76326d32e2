"""Finds the changes of each GPU's Xid gauge, at the time of the scrape that first showed them.

What a GPU shows when the history begins happened at some unknown time before, so it is hidden until it changes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from healthguard.adapters.formats.exporter_metrics import MetricTable
from healthguard.adapters.sources.history.arrays import Floats, Indexes, converted
from healthguard.adapters.sources.history.gpu_columns import GpuColumns, Key
from healthguard.vendors.metrics import LAST_XID

_ABSENT = -1


class XidChange(NamedTuple):
    time: int
    key: Key
    code: int


@dataclass
class _Gauge:
    code: int = 0
    absent_since: int | None = None
    old_counts: dict[int, float] = field(default_factory=dict)


class XidHistory:
    def __init__(self, table: MetricTable, stale_after: float, rebooted: Callable[[str, int], bool]) -> None:
        """`rebooted` says whether a node had only just booted at a time."""
        self._convert = next(row.convert for row in table.rows if row.signal == LAST_XID)
        self._stale_after, self._rebooted = round(stale_after * 1000), rebooted
        self._gauges: dict[Key, _Gauge] = {}
        self._began: int | None = None
        self.inherited: set[Key] = set()
        """The GPUs that showed an Xid from the start."""

    def changes(self, columns: GpuColumns) -> list[XidChange]:
        grid = columns.grid
        found: list[XidChange] = []
        if self._began is None and columns.listed.any():
            self._began = grid.first + int(columns.listed.any(axis=0).argmax()) * grid.step
        gauges: dict[int, list[int]] = {}
        for at in columns.samples:
            gauges.setdefault(int(columns.gpu_of[at]), []).append(at)
        first_steps = columns.listed.argmax(axis=1).tolist()
        for gpu in np.flatnonzero(columns.listed.any(axis=1)).tolist():
            key, first_seen = columns.keys[gpu], grid.first + first_steps[gpu] * grid.step
            is_new = key not in self._gauges
            gauge = self._gauges.setdefault(key, _Gauge())
            which = gauges.get(gpu, [])
            if not gauge.code and not any(np.count_nonzero(columns.samples[at][1]) for at in which):
                continue
            times, codes = self._samples(columns, gpu, which)
            if is_new and self._is_early(first_seen) and (before := codes[(times <= first_seen) & (codes >= 0)]).size:
                gauge.code = int(before[-1])
                self.inherited |= {key} if gauge.code else set()
                times, codes = times[times > first_seen], codes[times > first_seen]
            new = times > grid.first - grid.step
            found += self._follow(key, gauge, times[new], codes[new])
        return sorted(found, key=lambda change: change.time)

    def _is_early(self, time: int) -> bool:
        return self._began is not None and time - self._began < self._stale_after

    def _samples(self, columns: GpuColumns, gpu: int, which: list[int]) -> tuple[Indexes, Floats]:
        """A GPU's times and codes in order, up to the chunk's last own step. A step without a code gives _ABSENT."""
        grid, all_times, all_codes = columns.grid, [], []
        absent = np.zeros(grid.width, np.bool_)
        absent[grid.own] = columns.listed[gpu]
        for at in which:
            samples = columns.samples[at]
            steps, codes = grid.columns(samples[0]), converted(samples[1], self._convert)
            kept = columns.followed[at, steps] & (codes >= 0) & (steps < grid.width - 1)
            absent[steps[kept]] = False
            all_times.append(samples[0][kept])
            all_codes.append(codes[kept])
        times = np.concatenate([*all_times, grid.left + np.flatnonzero(absent) * grid.step])
        codes = np.concatenate([*all_codes, np.full(absent.sum(), float(_ABSENT))])
        order = np.lexsort((codes, times))
        # If one scrape has several series, the highest code is kept.
        order = order[np.diff(times[order], append=grid.right + 1) > 0]
        return times[order], codes[order]

    def _follow(self, key: Key, gauge: _Gauge, times: Indexes, codes: Floats) -> Iterator[XidChange]:
        starts = np.flatnonzero(np.diff(codes, prepend=np.inf)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(codes)], strict=False):
            time, code = int(times[start]), int(codes[start])
            if code == _ABSENT:
                # An exporter that has seen no Xid may have no such series. A short gap may be a failed reading.
                since = gauge.absent_since = time if gauge.absent_since is None else gauge.absent_since
                wait = 0 if self._rebooted(key[0], time) else self._stale_after
                gone = times[start:stop][times[start:stop] >= since + wait]
                if not len(gone):
                    continue
                time, code = int(gone[0]), 0
            else:
                gauge.absent_since = None
            if code != gauge.code:
                gauge.code = code
                yield XidChange(time, key, code)

    def counts(self, key: Key, counts: dict[int, float], time: int, is_new: bool) -> dict[int, float]:
        """An exporter's counts for each Xid, less those from before the history."""
        gauge = self._gauges.setdefault(key, _Gauge())
        if is_new and self._is_early(time) and any(counts.values()):
            gauge.old_counts = counts
            self.inherited.add(key)
        gauge.old_counts = {code: min(old, counts.get(code, 0)) for code, old in gauge.old_counts.items()}
        return {code: count - gauge.old_counts.get(code, 0) for code, count in counts.items()}
