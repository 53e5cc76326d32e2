"""The `silent` signal, which is 1 for a node that should send telemetry and has sent none for `stale_after`."""

import math

import numpy as np

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import Node
from healthguard.core.fleet.table import Floats, Indexes, Rows, any_of, numbers_of
from healthguard.model.signals import Signal

SIGNAL = "silent"
DRIVER_FAILED = "driver_failed"


class StalenessTracker:
    """Owns the set of nodes from which telemetry is expected, and writes their `silent` signal.

    The signal is unknown until the controller itself has listened for `stale_after`. It is also unknown for a node that
    keeps saying that its driver has failed, if a finding tells of that.
    """

    def __init__(self, fleet: Fleet, signal: Signal) -> None:
        self._table = fleet.tables[signal.scope]
        self._measured_at, self._nodes = fleet.measured_at, fleet.subjects[signal.scope]
        self._series = self._table.track(signal)
        self._expected_since = self._table.column(keep_on_wipe=True)
        """NaN where no telemetry is expected."""
        self._changed = False

    def expect(self, node: Node, now: float) -> None:
        if math.isnan(self._expected_since.data.item(node.row)):
            self._expected_since.set(node.row, now)
            self._changed = True

    def expect_all(self, rows: Indexes, now: float) -> None:
        new = rows[np.isnan(self._expected_since.data[rows])]
        self._expected_since.data[new] = now
        self._changed |= bool(len(new))

    def stop_expecting(self, node: Node) -> None:
        self._expected_since.set(node.row, np.nan)
        self._changed = True

    def restart(self, now: float, node: Node | None = None) -> None:
        """Starts the count again for one node or for all, because the controller was not listening until now."""
        rows = slice(node.row, node.row + 1) if node else slice(None)
        self._expected_since.set(rows, np.maximum(self._expected_since.data[rows], now))
        self._changed = True

    def _due(self, rows: Rows) -> Floats:
        due: Floats = np.maximum(self._measured_at.data[rows], self._expected_since.data[rows])
        return due + self._table.stale_after

    def update(self, rows: Rows, now: float) -> None:
        # A reboot wipes `measured_at`. This keeps a copy, so that the node does not look as if it had never reported.
        self._expected_since.data[rows] = np.maximum(self._expected_since.data[rows], self._measured_at.data[rows])
        self._changed &= not isinstance(rows, slice)
        due = self._due(rows)
        heard = np.isnan(due) | (self._measured_at.data[rows] > now - self._table.stale_after)
        silent = ~heard & (now >= due)
        if any_of(silent) and (failed := self._table.series.get(DRIVER_FAILED)):
            numbers = numbers_of(rows)
            for place in np.flatnonzero(silent & (failed.current(rows, now) == 1)):
                (node,) = self._nodes[numbers[place]].related_nodes()
                silent[place] = not any(active.reads(DRIVER_FAILED) for active in node.findings.values())
        self._series.value.data[rows] = silent
        self._series.stamp.data[rows] = np.where(heard | silent, now, -np.inf)

    def next_deadline(self, after: float) -> float:
        if self._changed:
            return after
        due = self._due(self._table.everything)
        return float(due[due > after].min(initial=np.inf))

    def fresh(self, rows: Indexes, now: float) -> list[bool]:
        fresh: list[bool] = (self._measured_at.data[rows] > now - self._table.stale_after).tolist()
        return fresh
