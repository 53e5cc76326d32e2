"""Reported values that wait to be written to a table. They are packed at once, and become columns together."""

import struct
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from healthguard.model.report import Signals


class _Block:
    """The rows that came with the same names in the same order, as nearly all from one kind of source do."""

    def __init__(self, width: int) -> None:
        self.pack = struct.Struct(f"{width}d").pack
        self.places: list[int] = []
        self.lines: list[bytes] = []


class Pending:
    def __init__(self) -> None:
        self.rows: list[int] = []
        self.stamps: list[float] = []
        self.sources: list[int] = []
        self._blocks: dict[tuple[str, ...], _Block] = {}

    def add(self, rows: Sequence[int], signals: Sequence[Signals], now: float, source: int) -> None:
        names, block = None, None
        for place, values in enumerate(signals, len(self.rows)):
            if (told := tuple(values)) != names or block is None:
                names = told
                block = self._blocks.get(told) or self._blocks.setdefault(told, _Block(len(told)))
            try:
                line = block.pack(*values.values())
            except struct.error:
                line = np.array(list(values.values()), np.float64).tobytes()
            block.lines.append(line)
            block.places.append(place)
        self.rows += rows
        self.stamps += [now] * len(rows)
        self.sources += [source] * len(rows)

    def columns(self, wanted: Callable[[str], bool]) -> tuple[list[str], NDArray[np.float64]]:
        """The names that are wanted, and a line for each. NaN where a row has no value."""
        names = list(filter(wanted, dict.fromkeys(name for told in self._blocks for name in told)))
        lines = {name: line for line, name in enumerate(names)}
        values = np.full((len(names), len(self.rows)), np.nan)
        for told, block in self._blocks.items():
            if kept := [at for at, name in enumerate(told) if name in lines]:
                packed = np.frombuffer(b"".join(block.lines)).reshape(-1, len(told)).T[kept]
                if len(self._blocks) == 1:
                    return names, packed
                values[np.ix_([lines[told[at]] for at in kept], block.places)] = packed
        return names, values
