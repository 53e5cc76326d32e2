"""The derived signals, which compare a GPU or port with the best that it has had, and with its siblings.

Siblings are the devices of one model on one node. One report lists a node's devices together, so the siblings of a row
are looked for only among the rows that were just written. A derived signal goes stale with the readings behind it, and
does not count as telemetry from the node.
"""

import numpy as np

from healthguard.core.fleet.falls import FallCounter
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.records import Baseline
from healthguard.core.fleet.subjects import GpuSubject, PortSubject
from healthguard.core.fleet.table import Bools, Floats, Indexes, any_of
from healthguard.model.signals import DERIVED, Scope

IDLE_BELOW = 0.01
_HOT_SPOT = "temperature_is_hot_spot"
_READINGS = {
    Scope.GPU: ("pcie_width", "pcie_width_max", "nvlinks_up", "util", "processes", "lost", "temperature", _HOT_SPOT),
    Scope.PORT: ("up", "speed"),
}


class DerivedSignals:
    """Writes the derived signals, and learns the baselines. `RuleEngine` calls it before it judges the rows."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        for scope, names in _READINGS.items():
            for name in (*names, *DERIVED[scope]):
                fleet.tables[scope].track_name(name)
        self._falls = FallCounter(fleet.tables[Scope.PORT])

    def derive(self, scope: Scope, rows: Indexes, now: float) -> None:
        if not len(rows):
            return
        # A row may have been freed since it was written.
        rows = rows[self._fleet.device_columns[scope].family.data[rows] >= 0]
        table, absent = self._fleet.tables[scope], self._fleet.device_columns[scope].absent.data[rows]
        table.series["missing"].set(rows, absent.astype(np.float64), table.listed_at.data[rows])
        batch = _Batch(self._fleet, scope, rows[~absent], now)
        for derive in (_pcie_narrow, _nvlinks_down, _hot_spot) if scope is Scope.GPU else (_down, _slow):
            derive(batch)

    def derive_down(self, ports: Indexes, now: float) -> None:
        """For the ports whose `expected_up` has changed since their last readings."""
        if len(ports):
            _down(_Batch(self._fleet, Scope.PORT, ports, now))


class _Batch:
    """The rows of one table that were just written."""

    def __init__(self, fleet: Fleet, scope: Scope, rows: Indexes, now: float) -> None:
        self._fleet, self._table, self._now = fleet, fleet.tables[scope], now
        self._columns, self._rows = fleet.device_columns[scope], rows
        self.family: Indexes = self._columns.family.data[rows]

    @property
    def partitioned(self) -> Bools:
        return self._columns.partitioned.data[self._rows]

    @property
    def is_amd(self) -> Bools:
        return self._columns.is_amd.data[self._rows]

    @property
    def expected_up(self) -> Bools:
        expected: Bools = self._columns.expected_up.data[self._rows] & ~self._columns.accepted["down"].data[self._rows]
        return expected

    def read(self, name: str) -> Floats:
        return self._table.series[name].current(self._rows, self._now)

    def best(self, name: str, reading: str, values: Floats) -> Floats:
        """The best that each row has had. A value from a grace period does not count."""
        rows, best = self._rows, self._columns.best[name].data
        risen = np.flatnonzero((values == values) & ~(values <= best[rows]))
        if len(risen):
            stamps = self._table.series[reading].stamp.data[rows[risen]]
            for place in risen[stamps >= self._table.grace.data[rows[risen]]]:
                device = self._fleet.subjects[self._table.scope][rows[place]]
                assert isinstance(device, GpuSubject | PortSubject)
                before = device.record.baselines.get(name)
                accepted = bool(before and before.accepted and before.best is None)
                baseline = Baseline(float(values[place]), accepted)
                self._fleet.update_device(device, baselines={**device.record.baselines, name: baseline})
        return best[rows]

    def usual(self, name: str, values: Floats) -> Floats:
        """The value that more than half of each row's siblings reach.

        It is NaN for a row that has no value, and where a person has accepted a lower one.
        """
        result = np.full(len(values), np.nan)
        known = np.flatnonzero(values == values)
        if len(known) and values[known].min() < values[known].max():
            order = known[np.lexsort((values[known], self.family[known]))]
            _, starts, sizes = np.unique(self.family[order], return_index=True, return_counts=True)
            result[order] = np.repeat(values[order[starts + (sizes - 1) // 2]], sizes)
            result[self._columns.accepted[name].data[self._rows]] = np.nan
        return result

    def count(self, which: Bools) -> Floats:
        """For each row, how many of its siblings, itself included, are among `which`."""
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
    best, util = batch.best("pcie_narrow", "pcie_width", width), batch.read("util")
    # Under MIG, GPUs before Hopper give no utilisation.
    idle = np.where(util == util, util < IDLE_BELOW, batch.read("processes") == 0)
    room = ~(width >= batch.read("pcie_width_max"))
    short = (width < best) | (room & (width < batch.usual("pcie_narrow", width)))
    narrow = short & ~idle
    if any_of(short & idle):
        # An idle GPU may drop lanes to save power, so it is compared only with siblings that are idle too.
        resting = np.where(idle & ~(batch.read("processes") > 0), width, np.nan)
        narrow |= short & (width < batch.usual("pcie_narrow", resting))
    batch.put("pcie_narrow", "pcie_width", narrow, (width == width) & (narrow | ~short))


def _nvlinks_down(batch: _Batch) -> None:
    links = batch.read("nvlinks_up")
    if not any_of(links >= 0):
        return
    known, partitioned = (links >= 0) & (batch.read("lost") != 1), batch.partitioned
    links[~known | partitioned] = np.nan
    # MIG turns off a GPU's links. That also turns off the other ends, on the GPUs that are wired directly to it.
    best = np.where(batch.count(partitioned) > 0, np.nan, batch.best("nvlinks_down", "nvlinks_up", links))
    usual = batch.usual("nvlinks_down", links)
    if any_of(unlinked := (links == 0) & (usual > 0)):
        # NVLink bridges join GPUs in pairs. A GPU that is left over has no links by design.
        usual[unlinked & (batch.count(links > 0) % 2 == 0)] = np.nan
    batch.put("nvlinks_down", "nvlinks_up", np.fmax(np.fmax(best, usual) - links, 0), known)


def _hot_spot(batch: _Batch) -> None:
    """Where no source says which sensor `temperature` is from, it is the hot spot on an AMD GPU."""
    if any_of(is_amd := batch.is_amd):
        batch.put(_HOT_SPOT, "temperature", is_amd, is_amd & (batch.read(_HOT_SPOT) != 0))


def _down(batch: _Batch) -> None:
    up = batch.read("up")
    batch.put("down", "up", (up < batch.best("down", "up", up)) | ((up == 0) & batch.expected_up), up == up)


def _slow(batch: _Batch) -> None:
    speed = batch.read("speed")
    # A port without a link shows a rate that means nothing.
    speed[(speed <= 0) | (batch.read("up") == 0)] = np.nan
    behind = speed < batch.usual("slow", speed)
    # If several ports are slower, they belong to a second network, such as the one for storage.
    slow = (speed < batch.best("slow", "speed", speed)) | (behind & (batch.count(behind) == 1))
    batch.put("slow", "speed", slow, speed == speed)
