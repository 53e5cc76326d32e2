"""Racks, pools and partitions that have a limit of their own."""

from collections.abc import Iterable, Iterator, Sequence

from healthguard.core.options import GroupLimit, Quota
from healthguard.core.planner.slots import Group, Headroom
from healthguard.core.undo import UndoDict, UndoLog, UndoSet
from healthguard.model.selector import Facts


def title_of(group: Group) -> str:
    return f"{group[0]} ({group[1]})" if group[1] else group[0]


class _GroupState:
    def __init__(self, undo: UndoLog) -> None:
        self.members = UndoSet[str](undo)
        self.out = UndoSet[str](undo)
        self.returning = UndoSet[str](undo)
        self.parked = UndoSet[str](undo)
        """The nodes that a full group has refused. They leave the queue until one of their groups changes."""


class Groups:
    """Knows which nodes are in each group, and how many of them are out. The planner and its budget keep it up to date.

    A node's groups are also stored in its record, so the limits hold before its schedulers have been read.
    """

    def __init__(self, limits: Sequence[GroupLimit], undo: UndoLog) -> None:
        self._limits, self._undo = limits, undo
        self._quotas: dict[str, list[Quota]] = {}
        for limit in limits:
            self._quotas.setdefault(limit.title, []).append(limit.max_out)
        self._of_node = UndoDict[str, tuple[Group, ...]](undo)
        self._states = UndoDict[Group, _GroupState](undo)
        self._changed = UndoSet[Group](undo)

    def of(self, key: str) -> tuple[Group, ...]:
        return self._of_node.get(key, ())

    def matching(self, facts: Facts) -> set[Group]:
        return {(limit.title, value) for limit in self._limits for value in limit.values(facts)}

    def assign(self, key: str, groups: Iterable[Group]) -> bool:
        """Returns whether the node's groups changed. If they did, the caller must `count` it again."""
        new = tuple(sorted({group for group in groups if group[0] in self._quotas}))
        if new == self.of(key):
            return False
        self.mark_changed(key)
        self.count(key, out=False, returning=False)
        self.unpark(key)
        for group in self._of_node.pop(key, ()):
            self._states[group].members.discard(key)
        for group in new:
            self._states.setdefault(group, _GroupState(self._undo)).members.add(key)
        if new:
            self._of_node[key] = new
            self.mark_changed(key)
        return True

    def count(self, key: str, out: bool, returning: bool) -> None:
        for group in self.of(key):
            state = self._states[group]
            if (out, returning) != (key in state.out, key in state.returning):
                state.out.put(key, out)
                state.returning.put(key, returning)
                self._changed.add(group)

    def out(self, group: Group) -> set[str]:
        return self._states[group].out

    def headroom(self, group: Group) -> Headroom:
        state = self._states[group]
        limit = min(quota.of_group(len(state.members)) for quota in self._quotas[group[0]])
        return Headroom(limit, len(state.out), len(state.out) + len(state.returning))

    def spare(self, key: str) -> int | None:
        """The fewest free slots among a node's groups. None if it is in no group."""
        return min((max(0, one.limit - one.occupied) for one in map(self.headroom, self.of(key))), default=None)

    def full_groups(self, key: str) -> list[Group]:
        """The node's groups that have no free slot."""
        return [group for group in self.of(key) if (headroom := self.headroom(group)).occupied >= headroom.limit]

    def full(self, key: str) -> str | None:
        """The name of one of those."""
        return next(map(title_of, self.full_groups(key)), None)

    def park(self, key: str) -> None:
        for group in self.of(key):
            self._states[group].parked.add(key)

    def unpark(self, key: str) -> None:
        for group in self.of(key):
            self._states[group].parked.discard(key)

    def mark_changed(self, key: str) -> None:
        """Something about this node may give the parked nodes of its groups a slot."""
        self._changed.update(self.of(key))

    def take_unparked(self) -> Iterator[str]:
        """Unparks and gives the nodes of the groups that have changed."""
        for group in self._changed.take():
            for key in self._states[group].parked.take():
                self.unpark(key)
                yield key
