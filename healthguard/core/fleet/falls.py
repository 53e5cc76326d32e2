"""The counter `falls`, for ports whose own counter of link failures is stuck or absent.

Only one source's readings of a port are compared with each other, so two sources that disagree count nothing. That
source is the agent, or else the first that reports, for as long as its readings stay fresh.
"""

import numpy as np
from numpy.typing import NDArray

from healthguard.core.fleet.boots import AGENT
from healthguard.core.fleet.table import Floats, Indexes, SignalTable


class FallCounter:
    """Sees each reading of `up` before the sources are joined. A reboot wipes its columns, as it does all values."""

    def __init__(self, ports: SignalTable) -> None:
        ports.track_name("falls")
        self._ports, self._falls = ports, ports.series["falls"]
        self._source, self._was_up = ports.column(-1, np.int16), ports.column(False, np.bool_)
        ports.on_reading["up"] = self._see

    def _see(self, rows: Indexes, up: Floats, stamps: Floats, sources: NDArray[np.int16]) -> None:
        last = self._falls.stamp.data[rows]
        is_same, is_fresh = self._source.data[rows] == sources, last > stamps - self._ports.stale_after
        fell = is_same & is_fresh & self._was_up.data[rows] & (up == 0) & (last >= self._ports.grace.data[rows])
        taken = ((up == 0) | (up == 1)) & (is_same | ~is_fresh | (sources == self._ports.number_of(AGENT)))
        rows = rows[taken]
        self._source.data[rows], self._was_up.data[rows] = sources[taken], up[taken] == 1
        self._falls.write(rows, np.fmax(self._falls.value.data[rows], 0) + fell[taken], stamps[taken])
