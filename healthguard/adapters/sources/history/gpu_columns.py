"""Works out which GPU each series of a chunk is about, which series count at each step, and the signals they give.

This is what `Scrapes` and `host_report` do for one scrape, done for all steps at once and from the same table.
"""

from collections import deque
from collections.abc import Container, Iterable, Set
from functools import cache
from typing import NamedTuple

import numpy as np
from msgspec.json import encode

from healthguard.adapters.formats.exporter_gpus import by_gpu
from healthguard.adapters.formats.exporter_labels import GpuLabels, gpu_labels
from healthguard.adapters.formats.exporter_metrics import MetricTable, with_inputs
from healthguard.adapters.formats.exposition import SampleGroup
from healthguard.adapters.sources.history.arrays import (
    Floats,
    Indexes,
    added,
    converted,
    first_choice,
    fold,
    numbered,
    paired,
    plausible,
    renumbered,
)
from healthguard.adapters.sources.history.chunks import Grid, SeriesBatch
from healthguard.adapters.sources.prometheus_scrapes import node_of, second_names
from healthguard.model.findings import GpuIdentity
from healthguard.model.report import Gpu
from healthguard.vendors.metrics import UNKNOWN, Split
from healthguard.vendors.nvidia.metrics import FABRIC_INPUTS, UTIL_RATIO, from_fabric_inputs
from healthguard.vendors.nvidia.models import is_superchip

CHUNKS_REMEMBERED = 4
"""Labels are kept for a few chunks, because a free GPU's labels come back after each job."""
Key = tuple[str, str | int | None]
"""A node's name, and what identifies a GPU or a port on that node."""


def key_of(node: str, gpu: Gpu | GpuIdentity) -> Key:
    return node, gpu.uuid or gpu.pci or gpu.index


class GpuView(NamedTuple):
    """One set of labels: a GPU as one target showed it, with one job."""

    node: str
    place: GpuLabels
    target: tuple[str, str]


class GpuViewCache:
    """Reads each set of labels once, and forgets those that `CHUNKS_REMEMBERED` chunks in a row lack."""

    def __init__(self, node_labels: tuple[str, ...] | None) -> None:
        self._node_labels = node_labels
        self._known: deque[dict[bytes, GpuView | None]] = deque(maxlen=CHUNKS_REMEMBERED)
        self.unnamed = False
        """Whether a series has shown a GPU but no node."""

    def read(self, labels: Iterable[dict[str, str]]) -> list[GpuView | None]:
        known: dict[bytes, GpuView | None] = {}
        found = []
        for one in labels:
            if (key := encode(one)) not in known:
                known[key] = next((before[key] for before in self._known if key in before), None) or self._view(one)
            found.append(known[key])
        self._known.appendleft(known)
        return found

    def _view(self, labels: dict[str, str]) -> GpuView | None:
        if (place := gpu_labels(labels, self._node_labels)) is None:
            return None
        node = node_of(place.host, place.target, self._node_labels)
        self.unnamed |= node is None
        return GpuView(node, place, (labels.get("job", ""), labels.get("instance", ""))) if node else None


def _placed(batch: SeriesBatch, names: list[str | None], views: GpuViewCache) -> tuple[Indexes, list[GpuView], Indexes]:
    """The batch's series that are about a node's GPU, their views, and the number of each one's view."""
    rows = np.flatnonzero(np.array([bool(name) for name in names], np.bool_)[batch.name_of])
    used, labels_of = renumbered(batch.labels_of[rows])
    found = views.read(batch.labels[number] for number in used.tolist())
    skipped = second_names((view.node, view.place) for view in found if view)
    distinct = {id(view): view for view in found if view and view.node not in skipped}
    numbers = {key: number for number, key in enumerate(distinct)}
    view_of = np.array([numbers.get(id(view), -1) for view in found], np.int64)[labels_of]
    return rows[view_of >= 0], list(distinct.values()), view_of[view_of >= 0]


class GpuColumns:
    def __init__(
        self, batch: SeriesBatch, names: list[str | None], views: GpuViewCache, grid: Grid, table: MetricTable
    ) -> None:
        """`names` has the table's name for each of the batch's metrics, or None. It modifies the batch's lines."""
        self.grid, self._table = grid, table
        self._rows, self.views, self.view_of = _placed(batch, names, views)
        self._names = list(dict.fromkeys(names))
        self._name_of = numbered(names)[0][batch.name_of[self._rows]]
        sampled = np.flatnonzero(np.isin(self._rows, list(batch.samples)))
        self.samples = {
            at: batch.samples[row] for at, row in zip(sampled.tolist(), self._rows[sampled].tolist(), strict=True)
        }
        self.nodes: dict[str, list[int]] = {}
        """The numbers of each node's views."""
        for number, view in enumerate(self.views):
            self.nodes.setdefault(view.node, []).append(number)
        self.keys: list[Key] = []
        self._models: list[str | None] = []
        self.gpus: dict[Key, int] = {}
        """A GPU's place in `keys`, by each key that a view gives it."""
        self._gpu_of_view = np.zeros(len(self.views), np.int64)
        for node, numbers in self.nodes.items():
            self._assign_gpus(node, numbers)
        self.gpu_of = self._gpu_of_view[self.view_of]
        self._is_slice = np.array([bool(view.place.part) for view in self.views], np.bool_)

        present = (batch.lines == batch.lines)[self._rows]
        self.followed = present.copy()
        """Where a series has a sample and is from the target that is followed. It has all the grid's columns."""
        self._follow_one_target()
        self._current = self.followed[:, grid.own].copy()
        self._drop_ended()
        self._lines = batch.lines[:, grid.own]
        series, steps = np.divmod(np.flatnonzero(present[:, grid.own] != self._current), grid.size)
        self._lines[self._rows[series], steps] = np.nan
        self.shown = fold(np.logical_or, self._current, self.view_of, len(self.views), False)
        """For each view and step, whether it counts."""
        self.listed = fold(np.logical_or, self.shown, self._gpu_of_view, len(self.keys), False)

    def name(self, at: int) -> str:
        """The table's name for a series' metric."""
        return self._names[self._name_of[at]] or ""

    def series_of(self, names: Container[str]) -> list[int]:
        chosen = np.array([name in names for name in self._names], np.bool_)
        return np.flatnonzero(chosen[self._name_of]).tolist()

    def lines(self, which: Indexes | list[int]) -> Floats:
        """A copy of these series' own steps, with NaN where they do not count."""
        return self._lines[self._rows[which]]

    def value(self, at: int, step: int) -> float:
        return float(self._lines[self._rows[at], step])

    def _assign_gpus(self, node: str, numbers: list[int]) -> None:
        # A group's time carries the view's number through `by_gpu`.
        for members in by_gpu([SampleGroup(self.views[number].place, number, {}) for number in numbers]):
            for place, number, _ in members:
                self._gpu_of_view[int(number)] = self.gpus[key_of(node, place.gpu)] = len(self.keys)
            self.keys.append(key_of(node, members[0].labels.gpu))
            self._models.append(next((place.gpu.model for place, _, _ in members if place.gpu.model), None))

    def _follow_one_target(self) -> None:
        """Where several targets show a GPU, keeps one, so that counters and the Xid gauge do not jump between them."""
        shared = np.zeros(len(self.views), np.bool_)
        for numbers in self.nodes.values():
            shared[numbers] = len({self.views[number].target for number in numbers}) > 1
        if len(which := np.flatnonzero(shared[self.view_of])):
            order = {target: rank for rank, target in enumerate(sorted({view.target for view in self.views}))}
            ranks = np.array([order[view.target] for view in self.views])[self.view_of[which]]
            groups, count = paired(self.gpu_of[which], self._name_of[which])
            self.followed[which] = first_choice(self.followed[which], groups, count, ranks, self.grid.lead)

    def _drop_ended(self) -> None:
        """A step in which a pod ended has its series and the next pod's. Keeps the one that is in the next step too."""
        slots, _ = numbered(
            (gpu, view.place.part, view.place.variant, view.place.xid)
            for gpu, view in zip(self._gpu_of_view.tolist(), self.views, strict=True)
        )
        groups, count = paired(slots[self.view_of], self._name_of)
        goes_on = self._current & self.followed[:, self.grid.lead + 1 :]
        self._current &= goes_on | ~fold(np.logical_or, goes_on, groups, count, False)[groups]

    def signals(self, wanted: Set[str]) -> dict[str, Floats]:
        """For each signal, a line for each of `keys`. NaN where there is no reading."""
        readings = self._readings(with_inputs(wanted))
        signals: dict[str, Floats] = {}
        sums: dict[str, list[int]] = {}

        def offer(name: str, values: Floats) -> None:
            if (unknown := values == UNKNOWN).any():
                values = np.where(unknown, np.nan, values)
            signals[name] = (
                np.where(signals[name] == signals[name], signals[name], values) if name in signals else values
            )

        for position in sorted(readings):
            row = self._table.rows[position]
            if row.term_of:
                sums.setdefault(row.term_of, []).append(position)
            else:
                offer(row.signal, readings[position])
        for name, positions in sums.items():
            total = np.full_like(readings[positions[0]], np.nan)
            for position in positions:
                total = added(total, readings[position])
            for position, row in enumerate(self._table.rows):
                if row.term_of == name and row.needed:
                    total[np.isnan(readings[position]) if position in readings else slice(None)] = np.nan
            offer(self._table.rows[positions[0]].signal, total)
        if inputs := {name: signals.pop(name) for name in FABRIC_INPUTS if name in signals}:
            for name, values in self._fabric(inputs).items():
                if name in wanted:
                    offer(name, values)
        superchips = np.array(list(map(is_superchip, self._models)), np.bool_)
        if "memory_is_numa" in wanted and "memory_used" in signals and superchips.any():
            offer("memory_is_numa", np.where(superchips[:, None] & ~np.isnan(signals["memory_used"]), 1.0, np.nan))
        return signals

    def _fabric(self, inputs: dict[str, Floats]) -> dict[str, Floats]:
        """The inputs seldom change, so they are decoded once for each run of equal values."""
        shape = len(self.keys), self.grid.size
        stacked = np.nan_to_num([inputs.get(name, np.full(shape, np.nan)) for name in FABRIC_INPUTS], nan=-1)
        starts = np.flatnonzero((np.diff(stacked, prepend=-2) != 0).any(axis=0))
        runs = zip((starts // shape[1]).tolist(), stacked.reshape(len(stacked), -1)[:, starts].T.tolist(), strict=True)
        decode = cache(from_fabric_inputs)
        found = [decode(self._models[gpu], *(None if one < 0 else one for one in values)) for gpu, values in runs]
        lengths = np.diff(starts, append=shape[0] * shape[1])
        return {
            name: np.repeat([one.get(name, np.nan) for one in found], lengths).reshape(shape)
            for name in set().union(*found)
        }

    def _readings(self, wanted: Set[str]) -> dict[int, Floats]:
        """For each of the table's rows that has series, a line for each GPU."""
        sorts, _ = numbered((view.place.vendor, view.place.variant) for view in self.views)
        kinds, kind_of = renumbered(self._name_of << 32 | sorts[self.view_of])
        found: dict[int, list[tuple[Indexes, Floats]]] = {}
        readings: dict[int, Floats] = {}

        def take(position: int, values: Floats) -> None:
            readings[position] = np.fmax(readings[position], values) if position in readings else values

        for kind in range(len(kinds)):
            which = np.flatnonzero(kind_of == kind)
            name, place = self.name(which[0]), self.views[self.view_of[which[0]]].place
            readers = self._table.readers(name, place.vendor)
            rows = [
                (position, convert, low, high)
                for position, row, low, high in readers
                if row.signal in wanted and (convert := row.convert_for(place.variant))
            ]
            if not rows:
                continue
            spliced = None if name == UTIL_RATIO else self._spliced(which)
            if (raw := spliced) is None:
                raw = self._true_util(which) if name == UTIL_RATIO else self.lines(which)
            for position, convert, low, high in rows:
                values = plausible(raw, converted(raw, convert), low, high)
                if spliced is None:
                    found.setdefault(position, []).append((which, values))
                else:
                    take(position, values)
        for position, pieces in found.items():
            which, values = map(np.concatenate, zip(*pieces, strict=True))
            take(position, self._joined(self._table.rows[position].split, which, values))
        return readings

    def _spliced(self, which: Indexes) -> Floats | None:
        """The fast path: a line for each GPU. None if a GPU is sliced, or has two series at the same step."""
        if self._is_slice.any():
            return None
        lines = fold(np.fmax, self._lines, self.gpu_of[which], len(self.keys), np.nan, self._rows[which])
        return lines if np.count_nonzero(lines == lines) == np.count_nonzero(self._current[which]) else None

    def _true_util(self, which: Indexes) -> Floats:
        """Some exporter releases give a percentage in place of the ratio. One such GPU shows it for the whole host."""
        raw = self.lines(which)
        hosts, count = numbered(self.views[number].node for number in self.view_of[which])
        return np.where(fold(np.logical_or, (raw >= 2) & (raw <= 100), hosts, count, False)[hosts], raw / 100, raw)

    def _joined(self, split: Split, which: Indexes, values: Floats) -> Floats:
        """One reading for each GPU, from those of its jobs and slices."""
        gpus, count = self.gpu_of[which], len(self.keys)
        sliced = self._is_slice[self.view_of[which]]
        if split is Split.HIGHEST or not sliced.any():
            joined = fold(np.fmax, values, gpus, count, np.nan)
        else:
            parts = [self.views[number].place.part for number in self.view_of[which].tolist()]
            whole = fold(np.fmax, values[~sliced], gpus[~sliced], count, np.nan)
            groups, size = numbered((gpu, part) for gpu, part in zip(gpus.tolist(), parts, strict=True) if part)
            owners = np.zeros(size, np.int64)
            owners[groups] = gpus[sliced]
            slices = fold(added, fold(np.fmax, values[sliced], groups, size, np.nan), owners, count, np.nan)
            if split is Split.PARTITIONS:
                joined = added(whole, slices)
            elif split is Split.INSTANCES:
                joined = np.where((slices == slices) & ~(whole > UNKNOWN), slices, whole)
            else:
                joined = np.where((slices == slices) & (whole != whole), UNKNOWN, whole)
        if split is Split.NEVER and (cut := self._is_slice).any():
            is_cut = fold(np.logical_or, self.shown[cut], self._gpu_of_view[cut], count, False)
            joined[is_cut & (joined == joined)] = UNKNOWN
        return joined
