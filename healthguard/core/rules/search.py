"""Finds the rows for which a condition is true. It gives the same answer as `judge`, but reads as little as it can.

The sides of an `and` are judged one after the other, and only while some row is left. In a large table the cheapest
side goes first. In a small table a side costs the same however many rows are left, so the side that last ruled out all
rows goes first.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from healthguard.core.fleet.table import Bools, Indexes, any_of
from healthguard.core.rules.logic import holds
from healthguard.core.rules.windows import ValueRange
from healthguard.policy.expressions import Aggregate, Condition, Logic, Peers, Quantifier, Read, Term, inputs, terms

NARROW_FROM = 4096
"""With fewer rows than this, numpy's calls cost more than the rows do. Then it is faster to read all rows once."""


class Readings(Protocol):
    size: int

    def __call__(self, term: Term, /) -> ValueRange: ...

    def among(self, places: Indexes) -> "Readings": ...


Search = Callable[[Readings], Bools]


def search_for(condition: Condition) -> Search:
    if not isinstance(condition, Logic):
        return holds(condition)
    by_cost = [search_for(side) for side in sorted(_sides(condition, condition.operator), key=_cost)]
    learned = list(by_cost)

    def every(read: Readings) -> Bools:
        sides = learned if read.size < NARROW_FROM else by_cost
        true, last = sides[0](read), 0
        while any_of(true):
            if (last := last + 1) == len(sides):
                return true
            true = where(true, sides[last], read)
        if sides is learned:
            learned.insert(0, learned.pop(last))
        return true

    def some(read: Readings) -> Bools:
        true = by_cost[0](read)
        for other in by_cost[1:]:
            true = true | other(read)
        return true

    return every if condition.operator == "and" else some


def where(wanted: Bools, search: Search, read: Readings) -> Bools:
    """Which of the wanted rows the search finds."""
    if len(wanted) < NARROW_FROM or 8 * np.count_nonzero(wanted) > len(wanted):
        return wanted & search(read)
    places, found = np.flatnonzero(wanted), np.zeros(len(wanted), np.bool_)
    found[places] = search(read.among(places))
    return found


def _sides(condition: Condition, operator: str) -> list[Condition]:
    if isinstance(condition, Logic) and condition.operator == operator:
        return _sides(condition.left, operator) + _sides(condition.right, operator)
    return [condition]


def _cost(condition: Condition) -> int:
    """A rough cost, where reading one current value costs 1."""
    groups = sum(isinstance(term, Peers | Aggregate | Quantifier) for term in set(terms(condition)))
    return 8 * groups + sum(1 if isinstance(part, Read) else 4 for part in set(inputs(condition, optional=True)))
