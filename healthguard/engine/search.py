"""Finds the rows for which a condition is true, and reads no more than that takes.

Each side of an `and` is judged only while some row is left, the cheapest side first. The answer is that of `judge`.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from healthguard.engine.logic import judge
from healthguard.engine.table import Bools, Indexes
from healthguard.engine.windows import Reading
from healthguard.policy.expressions import Aggregate, Condition, Logic, Peers, Quantifier, Read, Term, inputs, terms

NARROW_FROM = 4096
"""With fewer rows, numpy's calls cost more than the rows do, so it is better to share what was read for all."""


class Readings(Protocol):
    def __call__(self, term: Term, /) -> Reading: ...

    def among(self, places: Indexes) -> "Readings": ...


Search = Callable[[Readings], Bools]


def search_for(condition: Condition) -> Search:
    if not isinstance(condition, Logic):
        return lambda read: judge(condition, read).true
    first, *others = map(search_for, sorted(_sides(condition, condition.operator), key=_cost))

    def every(read: Readings) -> Bools:
        true = first(read)
        for other in others:
            if true.any():
                true = where(true, other, read)
        return true

    def some(read: Readings) -> Bools:
        true = first(read)
        for other in others:
            true = true | other(read)
        return true

    return every if condition.operator == "and" else some


def where(wanted: Bools, search: Search, read: Readings) -> Bools:
    """The wanted rows that a search finds."""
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
    """Roughly, in reads of a standing value."""
    groups = sum(isinstance(term, Peers | Aggregate | Quantifier) for term in set(terms(condition)))
    return 8 * groups + sum(1 if isinstance(part, Read) else 4 for part in set(inputs(condition)))
