"""Which team holds how much of each GPU, as a column of the GPU table.

A row holds the number of a split, such as "all of it to vision". A fleet has few distinct splits, so a sum by team is
one `bincount`. A split is worked out again only for a GPU whose jobs have changed.
"""

import re
from collections import defaultdict

import numpy as np

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import GpuSlot
from healthguard.core.queries.columns import split_of
from healthguard.core.rules.table import Floats, Indexes, Rows
from healthguard.model.signals import Scope

Split = tuple[tuple[str, float], ...]
SPARE_SPLITS = 4096
_COMPUTE = re.compile(r"([1-9])g\.")


class Shares:
    def __init__(self, fleet: Fleet) -> None:
        table = self._table = fleet.tables[Scope.GPU]
        self._gpus = fleet.subjects[Scope.GPU]
        self._column = table.column(0, np.intp, lasting=True)
        self._reassigned = fleet.reassigned
        self._numbers: dict[Split, int] = {(): 0}

    def refresh(self) -> None:
        changed = self._reassigned.data[self._table.everything]
        if len(self._numbers) > len(self._gpus) + SPARE_SPLITS:
            self._numbers, changed[:], self._column.data[:] = {(): 0}, True, 0
        for row in np.flatnonzero(changed).tolist():
            if isinstance(gpu := self._gpus.get(row), GpuSlot):
                changed[row] = False
                self._column.data[row] = self._numbers.setdefault(split_of(gpu), len(self._numbers))

    def held(self, rows: Rows) -> Floats:
        """How much of each GPU is held at all."""
        totals = np.array([sum(share for _, share in split) for split in self._numbers], np.float64)
        held: Floats = totals[self._column.data[rows]]
        return held

    def by_team(self, rows: Indexes, weights: Floats | None = None) -> dict[str, float]:
        sums, splits = np.bincount(self._column.data[rows], weights), list(self._numbers)
        teams: dict[str, float] = defaultdict(float)
        for number in np.flatnonzero(sums).tolist():
            for team, share in splits[number]:
                teams[team] += share * float(sums[number])
        return teams
