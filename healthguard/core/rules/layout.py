"""GPUs sorted into groups, for a sum or a median of each group."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from healthguard.core.fleet.table import Bools, Floats, Indexes, Rows, all_of

_BLANK = np.array([np.nan])


class GroupLayout:
    def __init__(self, keys: NDArray[np.int64], asked: NDArray[np.int64], whole: bool) -> None:
        """`keys` has each GPU's group, which is negative for a GPU in no group.

        With `whole`, the caller will give values for all GPUs of the table.
        """
        self.keys = keys
        ordered = np.sort(asked)
        self.wanted = np.concatenate((ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]))
        self.places = self.wanted.searchsorted(asked)
        """The groups that were asked about, and where each entry of `asked` is among them."""
        count = len(self.wanted)
        groups = self.wanted.searchsorted(keys)
        groups[(keys < 0) | (np.append(self.wanted, -1)[groups] != keys)] = count
        self.members: Rows = slice(0, len(keys)) if whole else np.flatnonzero(groups < count)
        """The rows for which the caller must give values."""
        self._groups = groups[self.members]
        self.sizes = np.bincount(self._groups, minlength=count)[:count]
        self._within_share: Bools | None = None

    def total(self, values: Floats | Bools) -> Floats:
        count = len(self.wanted)
        if values.dtype == np.bool_:
            return np.bincount(self._groups[values.nonzero()], minlength=count)[:count].astype(np.float64)
        return np.bincount(self._groups, values, count)[:count].astype(np.float64)

    def within_share(self, nodes: Indexes, limited: Bools) -> Bools:
        """For each member: whether it counts, if a `limited` node may not give most of the values of a group.

        `nodes` has each member's node, and `limited` is by node. A group on one node alone is left as it is.
        """
        if self._within_share is None:
            self._within_share = counts = np.ones(len(nodes), np.bool_)
            # A node has at most 256 GPUs, so it cannot outweigh a larger group.
            small = np.append(self.sizes < 512, False)[self._groups]
            places = np.flatnonzero(small & limited[nodes])
            pairs = self._groups[places] << 32 | nodes[places]
            found, held = np.unique(pairs, return_counts=True)
            others = self.sizes[found >> 32] - held
            outweighs = (others > 0) & (held > np.maximum(others, 2))
            for pair, most in zip(found[outweighs].tolist(), others[outweighs].tolist(), strict=True):
                counts[places[pairs == pair][max(most - 1, 2) :]] = False
        return self._within_share

    def medians(self, parts: tuple[Floats, ...], least: int) -> list[Floats]:
        """The median of each group's known values. It is NaN for a group that has fewer than `least` of them."""
        first, *others = parts
        median = self._median(first, least)
        # Sorting is slow, and the parts are usually equal, so an equal part is not sorted again.
        return [median, *(median if _same(part, first) else self._median(part, least) for part in others)]

    @cached_property
    def _blocks(self) -> list[tuple[Indexes, Indexes]]:
        """Blocks of groups of about the same size, because short lines sort faster. Each line is padded with -1."""
        order, starts = np.argsort(self._groups, kind="stable"), np.cumsum(self.sizes) - self.sizes
        classes, blocks = np.frexp(self.sizes)[1], []
        for one in set(classes[self.sizes > 0].tolist()):
            groups = np.flatnonzero(classes == one)
            places = np.arange(self.sizes[groups].max())
            members = order.take(starts[groups, None] + places, mode="clip")
            blocks.append((groups, np.where(places < self.sizes[groups, None], members, -1)))
        return blocks

    def _median(self, values: Floats, least: int) -> Floats:
        padded, medians = np.concatenate((values, _BLANK)), np.full(len(self.wanted), np.nan)
        for groups, members in self._blocks:
            ordered, lines = padded[members], np.arange(len(groups))
            ordered.sort(axis=1)
            known = (ordered == ordered).sum(axis=1)
            middle = (ordered[lines, (known - 1) // 2] + ordered[lines, known // 2]) / 2
            medians[groups] = np.where(known >= least, middle, np.nan)
        return medians


def _same(one: Floats, other: Floats) -> bool:
    """Compares the bits, so that NaN equals NaN."""
    return one is other or all_of(one.view(np.int64) == other.view(np.int64))
