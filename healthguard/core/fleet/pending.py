"""Reported values that wait to be written to a table. Each row is packed as it comes, to free the report's memory."""

import struct
from collections.abc import Callable, Sequence
from itertools import count, repeat

import numpy as np
from numpy.typing import NDArray

from healthguard.model.report import Signals

_NONE: Signals = {}


class _Block:
    """The rows that have the same signal names in the same order. Nearly all rows from one kind of source do."""

    def __init__(self, width: int) -> None:
        self.pack = struct.Struct(f"{width}d").pack
        self.places: list[int] = []
        self.lines: list[bytes] = []


class PendingValues:
    def __init__(self) -> None:
        self.rows: list[int] = []
        self.stamps: list[float] = []
        self.sources: list[int] = []
        self._blocks: dict[tuple[str, ...], _Block] = {}

    def add(
        self, rows: Sequence[int], signals: Sequence[Signals], now: float, source: int, more: Sequence[Signals] = ()
    ) -> None:
        """`more` has further values for each row. They replace any in `signals` that have the same name."""
        names, block = None, None
        for place, values, others in zip(count(len(self.rows)), signals, more or repeat(_NONE), strict=False):
            if (row_names := (*values, *others)) != names or block is None:
                names = row_names
                block = self._blocks.get(row_names) or self._blocks.setdefault(row_names, _Block(len(row_names)))
            try:
                line = block.pack(*values.values(), *others.values())
            except struct.error:
                line = np.array([*values.values(), *others.values()], np.float64).tobytes()
            block.lines.append(line)
            block.places.append(place)
        self.rows += rows
        self.stamps += [now] * len(rows)
        self.sources += [source] * len(rows)

    def columns(self, wanted: Callable[[str], bool]) -> tuple[list[str], NDArray[np.float64]]:
        """The names that are wanted, and a line of values for each. NaN where a row has no value."""
        names = list(filter(wanted, dict.fromkeys(name for row_names in self._blocks for name in row_names)))
        lines = {name: line for line, name in enumerate(names)}
        values = np.full((len(names), len(self.rows)), np.nan)
        for row_names, block in self._blocks.items():
            if kept := {lines[name]: at for at, name in enumerate(row_names) if name in lines}:
                packed = np.frombuffer(b"".join(block.lines)).reshape(-1, len(row_names)).T[list(kept.values())]
                if len(self._blocks) == 1:
                    return names, packed
                values[np.ix_(list(kept), block.places)] = packed
        return names, values
