"""Who gets the free slots of the disruption budget: the queue of waiting nodes, and the rule that serves it."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache

from healthguard.core.undo import UndoDict, UndoList, UndoLog

Group = tuple[str, str]
"""The title of a limit, and the label value, partition or feature that the group's nodes share."""


class SlotQueue:
    """The nodes that should go out and have no slot. Those that page come first, then the longest waiting."""

    def __init__(self, undo: UndoLog) -> None:
        self._entries = UndoDict[str, tuple[bool, float, str]](undo)
        self._ordered = UndoList[tuple[bool, float, str]](undo)

    def add(self, node: str, pages: bool, since: float) -> None:
        self.discard(node)
        self._entries[node] = (not pages, since, node)
        insort(self._ordered, self._entries[node])

    def discard(self, node: str) -> None:
        if entry := self._entries.pop(node, None):
            del self._ordered[bisect_left(self._ordered, entry)]

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        """Each node's key, and whether it pages."""
        return ((node, not only_tickets) for only_tickets, _, node in self._ordered)


@dataclass
class Headroom:
    """The slots under one limit: the fleet's, or a group's."""

    limit: int
    assigned: int
    """The nodes whose plan is to be out."""
    occupied: int
    """Those, and the nodes that are returning. These keep their slot until the scheduler shows them in service."""
    promised: bool = False
    """Whether a waiting node will get a slot here that a returning node still occupies."""


@dataclass
class SlotGrants:
    granted: list[str] = field(default_factory=list)
    promised: list[str] = field(default_factory=list)
    """These get a slot as soon as a returning node has left it."""
    preempted: list[str] = field(default_factory=list)
    """These lose their slot to a node that pages."""
    parked: list[str] = field(default_factory=list)
    """These get no slot until something changes in one of their groups."""


def grant_slots(
    waiting: Iterable[tuple[str, bool]],
    preemptible: Callable[[list[Group]], Iterator[str]],
    returning: set[str],
    fleet: Headroom,
    groups_of: Callable[[str], tuple[Group, ...]],
    headroom_of: Callable[[Group], Headroom],
) -> SlotGrants:
    """Gives out the free slots. It stops at the first node that the fleet's limit refuses, as no later one can pass.

    `waiting` has each node and whether it pages, the most urgent first. `preemptible` gives the nodes that may lose
    their slot to a paging node, among those that are in all of the given groups.
    """
    result, headroom, in_any_group = SlotGrants(), cache(headroom_of), preemptible([])
    preempted: set[str] = set()
    for node, pages in waiting:
        if fleet.assigned >= fleet.limit + pages:
            break
        limits = [fleet, *map(headroom, groups_of(node))]
        full = [group for group in groups_of(node) if headroom(group).assigned >= headroom(group).limit]
        if full or fleet.assigned == fleet.limit:
            may_preempt = pages and all(one.assigned <= one.limit for one in limits)
            victims = (preemptible(full) if full else in_any_group) if may_preempt else iter(())
            victim = next((key for key in victims if key not in preempted), None)
            if victim is None and not full:
                break
            if victim is None:
                result.parked += [] if any(headroom(group).promised for group in full) else [node]
                continue
            preempted.add(victim)
            result.preempted.append(victim)
            for one in (fleet, *map(headroom, groups_of(victim))):
                one.assigned -= 1
        free = node in returning or all(one.occupied < one.limit for one in limits)
        (result.granted if free else result.promised).append(node)
        for one in limits:
            one.assigned += 1
            one.occupied += free and node not in returning
            one.promised |= not free
    return result
