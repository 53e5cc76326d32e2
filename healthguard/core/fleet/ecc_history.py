"""Keeps the changes in each GPU's ECC, remapped-row and retired-page counts, as evidence for a vendor.

This is not a time series. A GPU whose counts are all 0 has no points, and one with a flood of ECC errors gets a point
every few minutes.
"""

import numpy as np

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import GpuSubject
from healthguard.model.hardware import MEMORY_SIGNALS, GpuPast, MemoryPoint
from healthguard.model.signals import Scope

MAX_POINTS = 48
MAX_REMOVED_GPUS = 32
CORRECTED = "ecc_correctable"
CORRECTED_GAP, SERIOUS_GAP = 600.0, 60.0
"""The least time between two points of a GPU: if only the corrected errors have changed, and if anything else has."""


class EccHistory:
    """Adds the points to the node records. `RuleEngine` calls `sample` once an interval."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._table = fleet, fleet.tables[Scope.GPU]
        self._last_point = {name: self._table.column(0.0, keep_on_wipe=True) for name in MEMORY_SIGNALS}
        self._next_corrected = self._table.column(-np.inf, keep_on_wipe=True)
        self._next_serious = self._table.column(-np.inf, keep_on_wipe=True)
        self._loaded = False

    def sample(self, now: float) -> None:
        if not self._loaded:
            self._load()
        rows, series = self._table.everything, self._table.series
        values = {name: series[name].value.data[rows] for name in MEMORY_SIGNALS if name in series}
        corrected, serious = np.zeros((2, self._table.size), np.bool_)
        for name, column in values.items():
            changed = corrected if name == CORRECTED else serious
            changed |= np.abs(column - self._last_point[name].data[rows]) >= 1
        serious &= self._next_serious.data[rows] <= now
        for row in np.flatnonzero(serious | (corrected & (self._next_corrected.data[rows] <= now))).tolist():
            gpu = self._fleet.subjects[Scope.GPU][row]
            assert isinstance(gpu, GpuSubject)
            point = MemoryPoint(now, {name: int(one[row]) for name, one in values.items() if np.isfinite(one[row])})
            record_past(self._fleet, gpu, point)
            self._note_point(gpu, point)
            if serious[row]:
                self._next_serious.set(row, now + SERIOUS_GAP)

    def _load(self) -> None:
        self._fleet.undo.set_attributes(self, {"_loaded": True})
        for node in self._fleet.nodes.values():
            for gpu in node.gpus if node.record.pasts else ():
                for point in node.record.pasts.get(gpu.name, GpuPast()).points:
                    self._note_point(gpu, point)

    def _note_point(self, gpu: GpuSubject, point: MemoryPoint) -> None:
        self._next_corrected.set(gpu.row, point.time + CORRECTED_GAP)
        for name in point.values.keys() & self._last_point.keys():
            self._last_point[name].set(gpu.row, point.values[name])


def record_past(fleet: Fleet, gpu: GpuSubject, *new: MemoryPoint) -> None:
    """Makes or updates the GPU's entry in its node's record. The entry stays after the GPU is removed."""
    pasts = dict(gpu.node.record.pasts)
    past = pasts.pop(gpu.name, GpuPast())
    pasts[gpu.name] = GpuPast(_thinned([*past.points, *new]), gpu.record.vbios or past.vbios)
    present = {one.name for one in gpu.node.gpus}
    for name in [name for name in pasts if name not in present][:-MAX_REMOVED_GPUS]:
        del pasts[name]
    fleet.update(gpu.node, pasts=pasts)


def _thinned(points: list[MemoryPoint]) -> list[MemoryPoint]:
    """Drops a point if there are too many: if possible, one with only corrected errors. Never the first or the last."""
    if len(points) > MAX_POINTS:
        serious = [point.values | {CORRECTED: 0} for point in points]
        minor = [place for place in range(1, len(points) - 1) if serious[place] == serious[place - 1]]
        del points[min(minor, key=lambda place: points[place + 1].time - points[place - 1].time, default=1)]
    return points
