"""Racks, pools and partitions: which nodes are in each, and how many of them may be out.

A node's groups are stored with it, so the limits hold before its schedulers have been read.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from healthguard.core.planner.limits import Group, Headroom, Quota
from healthguard.model.selector import Facts, Selector


@dataclass(frozen=True)
class GroupLimit:
    """One group for each value of a label, each partition or feature that fits a pattern, or one for a selector."""

    title: str
    max_out: Quota
    label: str | None = None
    partition: str | None = None
    feature: str | None = None
    match: Selector | None = None

    def values(self, facts: Facts) -> list[str]:
        if self.match:
            return [""] if self.match.covers(facts) else []
        if self.partition:
            fits = Selector(partition=(self.partition,)).covers
            return [name for name in facts.partitions if fits(Facts("", partitions=(name,)))]
        if self.feature:
            fits = Selector(feature=(self.feature,)).covers
            return [name for name in facts.features if fits(Facts("", features=(name,)))]
        return [facts.labels[self.label]] if self.label and self.label in facts.labels else []


def title_of(group: Group) -> str:
    return f"{group[0]} ({group[1]})" if group[1] else group[0]


class Groups:
    def __init__(self, limits: Sequence[GroupLimit]) -> None:
        self._limits = limits
        self._quotas: dict[str, list[Quota]] = {}
        for limit in limits:
            self._quotas.setdefault(limit.title, []).append(limit.max_out)
        self._of: dict[str, tuple[Group, ...]] = {}
        self._sizes: Counter[Group] = Counter()
        self._out: dict[Group, set[str]] = {}
        self._leaving: dict[Group, set[str]] = {}
        self._parked: dict[Group, set[str]] = {}
        self._changed: set[Group] = set()

    def of(self, key: str) -> tuple[Group, ...]:
        return self._of.get(key, ())

    def matching(self, facts: Facts) -> set[Group]:
        return {(limit.title, value) for limit in self._limits for value in limit.values(facts)}

    def assign(self, key: str, groups: Iterable[Group]) -> bool:
        """Returns whether the node's groups changed, in which case it must be counted again."""
        new = tuple(sorted({group for group in groups if group[0] in self._quotas}))
        if new == self.of(key):
            return False
        self.mark_changed(key)
        self.count(key, False, False)
        self.unpark(key)
        self._sizes.subtract(self._of.pop(key, ()))
        if new:
            self._of[key] = new
            self._sizes.update(new)
            self.mark_changed(key)
        return True

    def count(self, key: str, out: bool, leaving: bool) -> None:
        for group in self.of(key):
            for members, belongs in ((self._out, out), (self._leaving, leaving)):
                if belongs != (key in members.get(group, ())):
                    members.setdefault(group, set()).symmetric_difference_update({key})
                    self._changed.add(group)

    def out(self, group: Group) -> set[str]:
        return self._out.get(group, set())

    def room(self, group: Group) -> Headroom:
        limit = min(quota.of_group(self._sizes[group]) for quota in self._quotas[group[0]])
        return Headroom(limit, len(self.out(group)), len(self.out(group)) + len(self._leaving.get(group, ())))

    def spare(self, key: str) -> int | None:
        """How many more nodes the tightest of a node's groups can spare. None if it is in none."""
        return min((max(0, room.limit - room.occupied) for room in map(self.room, self.of(key))), default=None)

    def full(self, key: str) -> str | None:
        """The name of one of the node's groups that has no place left."""
        for group in self.of(key):
            if (room := self.room(group)).occupied >= room.limit:
                return title_of(group)
        return None

    def park(self, key: str) -> None:
        """A node that a group refuses leaves the queue until something changes in one of its groups."""
        for group in self.of(key):
            self._parked.setdefault(group, set()).add(key)

    def unpark(self, key: str) -> None:
        for group in self.of(key):
            self._parked.get(group, set()).discard(key)

    def mark_changed(self, key: str) -> None:
        self._changed.update(self.of(key))

    def take_unparked(self) -> Iterator[str]:
        """The parked nodes that may have a chance now."""
        while self._changed:
            for key in self._parked.pop(self._changed.pop(), ()):
                self.unpark(key)
                yield key
