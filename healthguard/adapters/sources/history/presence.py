"""Finds when a node needs a new report, and builds frames whose columns match the latest reports."""

from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np

from healthguard.adapters.sources.history.arrays import Bools, Floats, Indexes
from healthguard.adapters.sources.history.gpu_columns import Key
from healthguard.model.frames import Frame, FrameIndex
from healthguard.model.report import Signals
from healthguard.model.signals import Scope


def changed_steps(shown: Bools, gap: int, counts: Floats | None = None) -> Iterator[tuple[int, bool]]:
    """Gives each step at which a node's series or counts change, and whether a gap came before that step.

    A step without any series is no change: the node's data is missing, not its GPUs. The first step is always given.
    """
    steps = np.flatnonzero(shown.any(axis=0))
    if len(steps):
        yield int(steps[0]), False
        seen = shown[:, steps] if counts is None else np.vstack([shown[:, steps], np.nan_to_num(counts[:, steps])])
        after_gap = np.diff(steps) >= gap
        for at in np.flatnonzero((seen[:, 1:] != seen[:, :-1]).any(axis=0) | after_gap).tolist():
            yield int(steps[at + 1]), bool(after_gap[at])


class FrameBuilder:
    """Builds the frames of one scope, with a column for each subject that the latest reports list."""

    def __init__(self, scope: Scope, source: str) -> None:
        self._scope, self._source = scope, source
        self.listed: dict[str, Sequence[Key]] = {}
        self._index: FrameIndex | None = None
        self._places: Mapping[Key, int] = {}
        self._take: Indexes | None = None
        self._names: Sequence[str] = ()
        self._values = np.zeros((0, 0, 0))

    def enter(self, node: str, keys: Sequence[Key]) -> None:
        if keys != self.listed.get(node):
            self.listed[node] = keys
            self._index = self._take = None

    def load(self, signals: Mapping[str, Floats], places: Mapping[Key, int]) -> None:
        """Takes a chunk's values. Each signal has a line for each subject, at the index that `places` gives."""
        names = sorted(signals)
        self._names = self._names if names == self._names else names
        self._places, self._take = places, None
        lines, steps = next(iter(signals.values())).shape if signals else (0, 0)
        # The last column is for subjects that this chunk lacks.
        self._values = np.empty((steps, len(names), lines + 1))
        self._values[:, :, lines] = np.nan
        for at, name in enumerate(names):
            self._values[:, at, :lines] = signals[name].T

    def values(self, key: Key, step: int, names: Container[str]) -> Signals:
        """Those of these signals that a subject has at a step."""
        found = (
            zip(self._names, self._values[step, :, self._places.get(key, -1)].tolist(), strict=True)
            if self._names
            else ()
        )
        return {name: value for name, value in found if name in names and value == value}

    def frames(self, step: int, time: float) -> Iterator[Frame]:
        """Gives the step's frame, or nothing if the step has no values."""
        if not self._names or not self.listed:
            return
        if self._index is None:
            subjects = [(node, at) for node, keys in self.listed.items() for at in range(len(keys))]
            self._index = FrameIndex(self._scope, self._source, subjects)
        if self._take is None:
            self._take = np.array(
                [self._places.get(key, -1) for keys in self.listed.values() for key in keys], np.int64
            )
        values = self._values[step].take(self._take, axis=1)
        if not np.isnan(values).all():
            yield Frame(time, self._index, self._names, values)
