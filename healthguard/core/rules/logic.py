"""Evaluates a condition for many rows at once. For each row it is true, false or unknown.

Each value is a range. So a window that is mostly empty can still decide a comparison, if its data is already enough.
"""

from collections.abc import Callable
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from healthguard.core.fleet.table import Bools, Floats
from healthguard.core.rules.windows import ValueRange
from healthguard.policy.expressions import (
    Arithmetic,
    Comparison,
    Condition,
    Default,
    Not,
    Number,
    Quantifier,
    Term,
    Value,
    terms,
)

Reader = Callable[[Term], ValueRange]
_Range = tuple[Floats, Floats]
_OPERATIONS: dict[str, np.ufunc] = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}


class Truth(NamedTuple):
    """The rows in which a condition is true, and those in which it is false. In all others it is unknown."""

    true: Bools
    false: Bools


def judge(condition: Condition, read: Reader) -> Truth:
    if isinstance(condition, Comparison):
        return _compare(condition.operator, span(condition.left, read), span(condition.right, read))
    if isinstance(condition, Quantifier):
        reading = read(condition)
        return Truth(reading.low == 1, reading.high == 0)
    if isinstance(condition, Not):
        true, false = judge(condition.operand, read)
        return Truth(false, true)
    left, right = judge(condition.left, read), judge(condition.right, read)
    if condition.operator == "and":
        return Truth(left.true & right.true, left.false | right.false)
    return Truth(left.true | right.true, left.false & right.false)


def holds(condition: Condition) -> Callable[[Reader], Bools]:
    """Gives a function that computes only the `true` of `judge`, which is all that a search needs."""
    if not isinstance(condition, Comparison) or condition.operator in ("==", "!="):
        return lambda read: judge(condition, read).true
    more, less = condition.left, condition.right
    if condition.operator in ("<", "<="):
        more, less = less, more
    exceeds = np.greater if condition.operator in ("<", ">") else np.greater_equal
    # Most comparisons are with a constant. numpy is faster with a scalar than with an array of one element.
    if not any(terms(less)):
        limit = span(less, _unread)[1].reshape(())
        return lambda read: exceeds(span(more, read)[0], limit)
    if not any(terms(more)):
        limit = span(more, _unread)[0].reshape(())
        return lambda read: exceeds(limit, span(less, read)[1])
    return lambda read: exceeds(span(more, read)[0], span(less, read)[1])


def _unread(term: Term) -> ValueRange:
    raise AssertionError(f"{term} is no constant")


def _compare(operator: str, left: _Range, right: _Range) -> Truth:
    if operator in ("<", ">="):
        left, right = right, left
    (low, high), (other_low, other_high) = left, right
    if operator in ("==", "!="):
        yes, no = (low == other_high) & (high == other_low), (high < other_low) | (low > other_high)
    else:
        yes, no = low > other_high, high <= other_low
    return Truth(yes, no) if operator in ("<", ">", "==") else Truth(no, yes)


def estimate(value: Value, read: Reader) -> Floats:
    """The value of the data that there is, to show to people."""
    if not isinstance(value, (Number, Arithmetic)):
        return read(value).seen
    return span(value, lambda term: ValueRange.exactly(read(term).seen))[0]


def or_default(term: Default, read: Reader) -> ValueRange:
    """A window that has some data keeps its own range, so a default never decides for a window that is filling."""
    own, other = ((*span(side, read), estimate(side, read)) for side in (term.value, term.fallback))
    unknown = np.isnan(own[2])
    return ValueRange(*(np.where(unknown, fallback, value) for value, fallback in zip(own, other, strict=True)))


@lru_cache(1024)
def _constant(value: float) -> _Range:
    number = np.array([value], np.float64)
    number.flags.writeable = False
    return number, number


def span(value: Value, read: Reader) -> _Range:
    """The least and the most that a value can be."""
    if isinstance(value, Number):
        return _constant(value.value)
    if not isinstance(value, Arithmetic):
        reading = read(value)
        return reading.low, reading.high
    (low, high), (other_low, other_high) = span(value.left, read), span(value.right, read)
    with np.errstate(all="ignore"):
        if low is high and other_low is other_high:
            exact = _OPERATIONS[value.operator](low, other_low)
            exact = np.where(other_low == 0, np.nan, exact) if value.operator == "/" else exact
            return exact, exact
        if value.operator == "+":
            return low + other_low, high + other_high
        if value.operator == "-":
            return low - other_high, high - other_low
        if value.operator == "*":
            corners = [one * other for one in (low, high) for other in (other_low, other_high)]
        else:
            apart = (other_low > 0) | (other_high < 0)
            corners = [np.where(apart, one / other, np.nan) for one in (low, high) for other in (other_low, other_high)]
        return reduce(np.minimum, corners), reduce(np.maximum, corners)
