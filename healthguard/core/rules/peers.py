"""Values that are computed over several rows: a GPU's peers, a GPU's job, and a job's GPUs.

Each GPU's group is a number in a column. Only the groups of the rows that are asked for are read. A GPU that several
jobs share is in no job's group, because its readings do not describe any one of them.
"""

import zlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.table import Floats, Rows, all_of, any_of, numbers_of
from healthguard.core.rules.layout import GroupLayout
from healthguard.core.rules.logic import Reader, estimate, judge, span
from healthguard.core.rules.windows import ValueRange
from healthguard.model.signals import Scope
from healthguard.policy.expressions import Aggregate, OfJob, Peers, Quantifier

MIN_PEERS = 3
_MODEL = 2**32 - 1
_NO_MODEL = zlib.crc32(ascii(None).encode())
_DIGITS = 9

_OpenReader = Callable[[Scope, Rows], Reader]
"""Gives a reader of some rows of any scope."""


class PeerGroups:
    """Computes the terms `peers`, `job.NAME`, and the functions over a job's GPUs. `Conditions` calls it."""

    def __init__(self, fleet: Fleet) -> None:
        self._gpus, self._family = fleet.tables[Scope.GPU], fleet.device_columns[Scope.GPU].family
        self._job_row, self._job_size = fleet.job_row, fleet.job_size
        self._node_row, self._by_token = fleet.node_row, fleet.report_times.by_token
        self._layouts: dict[str, GroupLayout] = {}

    def read(
        self, term: Peers | OfJob | Aggregate | Quantifier, rows: Rows, opener: _OpenReader, now: float
    ) -> ValueRange:
        """The values of a GPU whose grace period ends after `now` count as unknown."""
        with np.errstate(all="ignore"):
            if isinstance(term, OfJob):
                return self._of_job(term, rows, opener)
            if isinstance(term, Peers):
                return self._peers(term, rows, opener, now)
            return self._over_gpus(term, rows, opener, now)

    def _of_job(self, term: OfJob, rows: Rows, opener: _OpenReader) -> ValueRange:
        jobs = self._job_row.data[rows]
        reading = opener(Scope.JOB, np.maximum(jobs, 0))(term.value)
        return reading.only(jobs >= 0)

    def _keys(self, by: str) -> NDArray[np.int64]:
        """Each GPU's group. It is negative for a GPU that is in none."""
        family: NDArray[np.int64] = self._family.data[self._gpus.everything]
        if by == "node":
            return family >> 32
        if by == "job":
            jobs: NDArray[np.int64] = self._job_row.data[self._gpus.everything]
            return jobs << 32 | family & _MODEL
        return np.where((family < 0) | (family & _MODEL == _NO_MODEL), -1, family & _MODEL)

    def _layout(self, name: str, keys: NDArray[np.int64], asked: NDArray[np.int64], whole: bool) -> GroupLayout:
        """The layout of the whole table is reused until a GPU changes its group."""
        if not whole:
            return GroupLayout(keys, asked, whole)
        layout = self._layouts.get(name)
        if not layout or len(layout.places) != len(asked) or not _equal(layout.keys, keys):
            layout = self._layouts[name] = GroupLayout(keys.copy(), asked, whole)
        return layout

    def _peers(self, term: Peers, rows: Rows, opener: _OpenReader, now: float) -> ValueRange:
        keys = self._keys(term.by)
        layout = self._layout(term.by, keys, keys[rows], isinstance(rows, slice))
        read = opener(Scope.GPU, layout.members)
        (low, high), seen = span(term.value, read), estimate(term.value, read)
        settled = self._gpus.grace.data[layout.members] <= now
        if term.by != "node" and self._by_token.used:
            # One node that lists many GPUs must not decide what is usual for the others.
            settled &= layout.within_share(self._node_row.data[layout.members], self._by_token.data)
        known = (low <= high) & (np.isfinite(low) | np.isfinite(high)) & settled
        low, high, _ = ValueRange(low, high, low).only(known)
        parts = low, high, seen if all_of(settled) else np.where(settled, seen, np.nan)
        return ValueRange(*layout.medians(parts, MIN_PEERS)).map(lambda part: part[layout.places])

    def _over_gpus(self, term: Aggregate | Quantifier, rows: Rows, opener: _OpenReader, now: float) -> ValueRange:
        keys = self._job_row.data[self._gpus.everything]
        layout = self._layout("holder", keys, numbers_of(rows), isinstance(rows, slice))
        read, size = opener(Scope.GPU, layout.members), self._job_size.data[layout.wanted]
        if isinstance(term, Quantifier):
            true, false = (layout.total(where) for where in judge(term.condition, read))
            low, high = (true == size, false == 0) if term.function == "all" else (true > 0, false < size)
            reading = ValueRange(low.astype(np.float64), high.astype(np.float64), true)
        else:
            reading = _aggregate(term, read, layout, size)
        usable = size > 0
        if any_of(in_grace := self._gpus.grace.data[layout.members] > now):
            usable &= layout.total(in_grace) == 0
        return reading.only(usable).map(lambda part: part[layout.places])


def _equal(one: NDArray[np.int64], other: NDArray[np.int64]) -> bool:
    return len(one) == len(other) and all_of(one == other)


def _aggregate(term: Aggregate, read: Reader, layout: GroupLayout, size: NDArray[np.int64]) -> ValueRange:
    """An unknown value could be anything. That makes a sum unknown, and leaves a median within a range."""
    (low, high), seen = span(term.value, read), estimate(term.value, read)
    whole = layout.sizes == size
    if term.function == "median":
        known = low <= high
        low, high, seen = layout.medians((np.where(known, low, -np.inf), np.where(known, high, np.inf), seen), 1)
        whole &= np.isfinite(low) | np.isfinite(high)
    else:
        unknown, share = np.isnan(seen), size if term.function == "mean" else 1
        count: Floats = layout.sizes.astype(np.float64)
        if any_of(unknown):
            seen, count = np.where(unknown, 0.0, seen), count - layout.total(unknown)
        totals = ValueRange(low, high, seen).map(layout.total)
        seen = totals.seen / count if term.function == "mean" else np.where(count == size, totals.seen, np.nan)
        # Rounded, so that the mean of many 0.8s is not above 0.8.
        low, high, _ = ValueRange(totals.low, totals.high, totals.low).map(lambda part: (part / share).round(_DIGITS))
    low, high, _ = ValueRange(low, high, low).only(whole)
    return ValueRange(low, high, seen)
