"""How many nodes may be out, and who gets the places."""

import math
import re
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache

Group = tuple[str, str]
"""The title of a limit, and the label value, partition or feature that its nodes share."""


@dataclass(frozen=True)
class Quota:
    """A count of nodes, or a percentage of them."""

    amount: Fraction
    percent: bool

    @classmethod
    def parse(cls, text: str) -> "Quota":
        found = re.fullmatch(r"(\d{1,9})|(\d{1,3}(?:\.\d{1,6})?)\s*%", text.strip(), re.ASCII)
        if not found or (found[2] and Fraction(found[2]) > 100):
            raise ValueError(f"'{text}' is neither a count of nodes, such as 4, nor a percentage, such as 10%")
        return cls(Fraction(found[1] or found[2]), percent=bool(found[2]))

    def of(self, nodes: int) -> int:
        return math.ceil(self.amount * nodes / 100) if self.percent else int(self.amount)

    def of_group(self, nodes: int) -> int:
        """A percentage below 100 never takes a group's last node."""
        return max(0, min(self.of(nodes), nodes - 1)) if self.percent and self.amount < 100 else self.of(nodes)


class SlotQueue:
    """The nodes that want out and have no place: those that page first, then the longest waiting."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[bool, float, str]] = {}
        self._ordered: list[tuple[bool, float, str]] = []

    def add(self, node: str, pages: bool, since: float) -> None:
        self.discard(node)
        self._entries[node] = (not pages, since, node)
        insort(self._ordered, self._entries[node])

    def discard(self, node: str) -> None:
        if entry := self._entries.pop(node, None):
            del self._ordered[bisect_left(self._ordered, entry)]

    def __iter__(self) -> Iterator[tuple[str, bool]]:
        return ((node, not only_tickets) for only_tickets, _, node in self._ordered)


@dataclass
class Headroom:
    """The places under one limit."""

    limit: int
    spoken_for: int
    occupied: int
    """A node that is leaving keeps its place until the scheduler shows it back, so the limit holds at every moment."""
    promised: bool = False


@dataclass
class SlotGrants:
    granted: list[str] = field(default_factory=list)
    promised: list[str] = field(default_factory=list)
    """These get a place that another node is still leaving."""
    displaced: list[str] = field(default_factory=list)
    parked: list[str] = field(default_factory=list)
    """These get no place until something changes in one of their groups."""


def admit(
    waiting: Iterable[tuple[str, bool]],
    yielding: Callable[[list[Group]], Iterator[str]],
    leaving: set[str],
    fleet: Headroom,
    groups_of: Callable[[str], tuple[Group, ...]],
    room_of: Callable[[Group], Headroom],
) -> SlotGrants:
    """Shares out the free places. It stops at the first node that the fleet's limit refuses, as no later one can pass.

    `waiting` has each node and whether it pages, the most urgent first. `yielding` gives the nodes that a paging one
    may displace, among those that are in all of some groups.
    """
    result, room, anywhere = SlotGrants(), cache(room_of), yielding([])
    displaced: set[str] = set()
    for node, pages in waiting:
        if fleet.spoken_for >= fleet.limit + pages:
            break
        rooms = [fleet, *map(room, groups_of(node))]
        full = [group for group in groups_of(node) if room(group).spoken_for >= room(group).limit]
        if full or fleet.spoken_for == fleet.limit:
            may_displace = pages and all(one.spoken_for <= one.limit for one in rooms)
            victims = (yielding(full) if full else anywhere) if may_displace else iter(())
            victim = next((key for key in victims if key not in displaced), None)
            if victim is None and not full:
                break
            if victim is None:
                result.parked += [] if any(room(group).promised for group in full) else [node]
                continue
            displaced.add(victim)
            result.displaced.append(victim)
            for one in (fleet, *map(room, groups_of(victim))):
                one.spoken_for -= 1
        free = node in leaving or all(one.occupied < one.limit for one in rooms)
        (result.granted if free else result.promised).append(node)
        for one in rooms:
            one.spoken_for += 1
            one.occupied += free and node not in leaving
            one.promised |= not free
    return result
