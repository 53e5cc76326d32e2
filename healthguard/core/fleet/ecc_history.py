"""Keeps the changes in each GPU's ECC, remapped-row and retired-page counts, as evidence for a vendor.

It is no time series: a GPU whose counts are all 0 has no points, and one in an ECC storm gets one every few minutes.
"""

import numpy as np

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import GpuSubject
from healthguard.model.hardware import MEMORY_SIGNALS, GpuPast, MemoryPoint
from healthguard.model.signals import Scope

MAX_POINTS = 48
MAX_GONE = 32
CREEPING = "ecc_correctable"
CREEPING_GAP, GRAVE_GAP = 600.0, 60.0
"""The least time between a GPU's points for corrected errors, and between those for anything else."""


class EccHistory:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._table = fleet, fleet.tables[Scope.GPU]
        self._kept = {name: self._table.column(0.0, lasting=True) for name in MEMORY_SIGNALS}
        self._creeping_at = self._table.column(-np.inf, lasting=True)
        self._grave_at = self._table.column(-np.inf, lasting=True)
        self._loaded = False

    def sample(self, now: float) -> None:
        if not self._loaded:
            self._load()
        rows, series = self._table.everything, self._table.series
        values = {name: series[name].value.data[rows] for name in MEMORY_SIGNALS if name in series}
        creeping, grave = np.zeros((2, self._table.size), np.bool_)
        for name, column in values.items():
            changed = creeping if name == CREEPING else grave
            changed |= np.abs(column - self._kept[name].data[rows]) >= 1
        grave &= self._grave_at.data[rows] <= now
        self._grave_at.data[rows][grave] = now + GRAVE_GAP
        for row in np.flatnonzero(grave | (creeping & (self._creeping_at.data[rows] <= now))).tolist():
            gpu = self._fleet.subjects[Scope.GPU][row]
            assert isinstance(gpu, GpuSubject)
            point = MemoryPoint(now, {name: int(one[row]) for name, one in values.items() if np.isfinite(one[row])})
            past = past_of(gpu)
            past.points = _thinned([*past.points, point])
            self._follow(gpu, point)
            self._fleet.unsaved.add(gpu.node.key)

    def _load(self) -> None:
        self._loaded = True
        for node in self._fleet.nodes.values():
            for gpu in node.gpus if node.record.pasts else ():
                for point in node.record.pasts.get(gpu.name, GpuPast()).points:
                    self._follow(gpu, point)

    def _follow(self, gpu: GpuSubject, point: MemoryPoint) -> None:
        self._creeping_at.data[gpu.row] = point.time + CREEPING_GAP
        for name in point.values.keys() & self._kept.keys():
            self._kept[name].data[gpu.row] = point.values[name]


def past_of(gpu: GpuSubject) -> GpuPast:
    """The GPU's entry in its node's record, made if need be."""
    pasts = gpu.node.record.pasts
    past = pasts.pop(gpu.name, GpuPast())
    pasts[gpu.name] = past
    past.vbios = gpu.record.vbios or past.vbios
    here = {one.name for one in gpu.node.gpus}
    for name in [name for name in pasts if name not in here][:-MAX_GONE]:
        del pasts[name]
    return past


def _thinned(points: list[MemoryPoint]) -> list[MemoryPoint]:
    """The first and the last stay. Of the others, one that shows only corrected errors goes first."""
    if len(points) > MAX_POINTS:
        grave = [point.values | {CREEPING: 0} for point in points]
        dull = [place for place in range(1, len(points) - 1) if grave[place] == grave[place - 1]]
        del points[min(dull, key=lambda place: points[place + 1].time - points[place - 1].time, default=1)]
    return points
