"""The derived signals: what a GPU or port has now, against the best that it has had and what its siblings have.

They are worked out for the rows that reports wrote, go stale with the readings behind them, and are no telemetry.
Siblings are looked for among those rows, since one report lists a node's parts together.
"""

import numpy as np

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import Baseline, GpuSubject, PortSubject
from healthguard.core.fleet.table import Bools, Floats, Indexes, any_of
from healthguard.model.signals import DERIVED, Scope

IDLE_BELOW = 0.01
_READINGS = {
    Scope.GPU: ("pcie_width", "pcie_width_max", "nvlinks_up", "util", "processes", "lost"),
    Scope.PORT: ("up", "speed"),
}


class DerivedSignals:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        for scope, names in _READINGS.items():
            for name in (*names, *DERIVED[scope]):
                fleet.tables[scope].track_name(name)

    def derive(self, scope: Scope, rows: Indexes, now: float) -> None:
        if not len(rows):
            return
        # A row may have been freed since it was written.
        rows = rows[self._fleet.parts[scope].family.data[rows] >= 0]
        table, absent = self._fleet.tables[scope], self._fleet.parts[scope].absent.data[rows]
        table.series["missing"].set(rows, absent.astype(np.float64), table.told.data[rows])
        batch = _Batch(self._fleet, scope, rows[~absent], now)
        for derive in (_pcie_narrow, _nvlinks_down) if scope is Scope.GPU else (_down, _slow):
            derive(batch)


class _Batch:
    """Some rows of one table."""

    def __init__(self, fleet: Fleet, scope: Scope, rows: Indexes, now: float) -> None:
        self._fleet, self._table, self._now = fleet, fleet.tables[scope], now
        self._parts, self._rows = fleet.parts[scope], rows
        self.family: Indexes = self._parts.family.data[rows]

    @property
    def partitioned(self) -> Bools:
        return self._parts.partitioned.data[self._rows]

    def read(self, name: str) -> Floats:
        return self._table.series[name].standing(self._rows, self._now)

    def past(self, name: str, reading: str, values: Floats) -> Floats:
        """The best that each row has had. What is seen during a grace does not count."""
        rows, best = self._rows, self._parts.best[name].data
        risen = np.flatnonzero((values == values) & ~(values <= best[rows]))
        if len(risen):
            stamps = self._table.series[reading].stamp.data[rows[risen]]
            for place in risen[stamps >= self._table.grace.data[rows[risen]]]:
                part = self._fleet.subjects[self._table.scope][rows[place]]
                assert isinstance(part, GpuSubject | PortSubject)
                before = part.record.baselines.get(name)
                accepted = bool(before and before.accepted and before.best is None)
                part.record.baselines = {**part.record.baselines, name: Baseline(float(values[place]), accepted)}
                self._fleet.changed(part)
        return best[rows]

    def usual(self, name: str, values: Floats) -> Floats:
        """What more than half of each row's family reach. NaN without a value, or where a person accepted less."""
        result = np.full(len(values), np.nan)
        known = np.flatnonzero(values == values)
        if len(known) and values[known].min() < values[known].max():
            order = known[np.lexsort((values[known], self.family[known]))]
            _, starts, sizes = np.unique(self.family[order], return_index=True, return_counts=True)
            result[order] = np.repeat(values[order[starts + (sizes - 1) // 2]], sizes)
            result[self._parts.accepted[name].data[self._rows]] = np.nan
        return result

    def count(self, which: Bools) -> Floats:
        """For each row, how many of its family are among `which`."""
        if not any_of(which):
            return np.zeros(len(which))
        families = np.unique(self.family, return_inverse=True)[1]
        return np.bincount(families, which)[families].astype(np.float64)

    def put(self, name: str, reading: str, values: Floats | Bools, known: Bools) -> None:
        rows = self._rows[known]
        stamps = self._table.series[reading].stamp.data[rows]
        self._table.series[name].set(rows, values[known].astype(np.float64), stamps)


def _pcie_narrow(batch: _Batch) -> None:
    width = batch.read("pcie_width")
    if not any_of(width > 0):
        return
    width[(width <= 0) | (batch.read("lost") == 1)] = np.nan
    best, util = batch.past("pcie_narrow", "pcie_width", width), batch.read("util")
    # Under MIG, GPUs before Hopper give no utilisation.
    idle = np.where(util == util, util < IDLE_BELOW, batch.read("processes") == 0)
    room = ~(width >= batch.read("pcie_width_max"))
    short = (width < best) | (room & (width < batch.usual("pcie_narrow", width)))
    narrow = short & ~idle
    if any_of(short & idle):
        # An idle GPU may drop lanes to save power, so only siblings that are as idle can speak against it.
        resting = np.where(idle & ~(batch.read("processes") > 0), width, np.nan)
        narrow |= short & (width < batch.usual("pcie_narrow", resting))
    batch.put("pcie_narrow", "pcie_width", narrow, (width == width) & (narrow | ~short))


def _nvlinks_down(batch: _Batch) -> None:
    links = batch.read("nvlinks_up")
    if not any_of(links >= 0):
        return
    known, partitioned = (links >= 0) & (batch.read("lost") != 1), batch.partitioned
    links[~known | partitioned] = np.nan
    # MIG turns a GPU's links off, and with them the far ends on GPUs that are wired straight to it.
    best = np.where(batch.count(partitioned) > 0, np.nan, batch.past("nvlinks_down", "nvlinks_up", links))
    usual = batch.usual("nvlinks_down", links)
    if any_of(unlinked := (links == 0) & (usual > 0)):
        # Bridges join even numbers of GPUs, and any that are left over have no links by design.
        usual[unlinked & (batch.count(links > 0) % 2 == 0)] = np.nan
    batch.put("nvlinks_down", "nvlinks_up", np.fmax(np.fmax(best, usual) - links, 0), known)


def _down(batch: _Batch) -> None:
    up = batch.read("up")
    batch.put("down", "up", up < batch.past("down", "up", up), up == up)


def _slow(batch: _Batch) -> None:
    speed = batch.read("speed")
    # A port without a link shows a rate that means nothing.
    speed[(speed <= 0) | (batch.read("up") == 0)] = np.nan
    behind = speed < batch.usual("slow", speed)
    # Several slower ports are a second network, such as the one for storage.
    slow = (speed < batch.past("slow", "speed", speed)) | (behind & (batch.count(behind) == 1))
    batch.put("slow", "speed", slow, speed == speed)
