"""Work on arrays that have a line for each series and a column for each step."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from healthguard.model.signals import BLANKS
from healthguard.vendors.metrics import ARITHMETIC, UNKNOWN, Convert

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Indexes = NDArray[np.int64]
A = TypeVar("A", Floats, Bools, Indexes)

_BLANKS = np.array(sorted(BLANKS))


def numbered(keys: Iterable[Hashable]) -> tuple[Indexes, int]:
    """Gives each key a number, the same for equal keys. Also returns how many distinct keys there are."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64), len(numbers)


def renumbered(numbers: Indexes) -> tuple[Indexes, Indexes]:
    """Returns the distinct numbers in order of first appearance, and each number's index among them."""
    distinct, first, places = np.unique(numbers, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return distinct[order], np.argsort(order)[places]


def paired(a: Indexes, b: Indexes) -> tuple[Indexes, int]:
    """Like `numbered`, for pairs of numbers."""
    distinct, numbers = np.unique(a << 32 | b, return_inverse=True)
    return numbers, len(distinct)


def fold(
    join: Callable[[A, A], A], lines: A, groups: Indexes, count: int, empty: float, rows: Indexes | None = None
) -> A:
    """Joins the lines, or only `rows`, into one line for each of `count` groups. Much faster than `ufunc.at`."""
    order = np.argsort(groups, kind="stable")
    groups, rows = groups[order], order if rows is None else rows[order]
    ranks = np.arange(len(groups)) - np.searchsorted(groups, groups)
    firsts = rows[ranks == 0]
    if len(firsts) == count:
        result: A = lines[firsts]
    else:
        result = np.full((count, lines.shape[1]), empty, lines.dtype)
        result[groups[ranks == 0]] = lines[firsts]
    for rank in range(1, ranks.max(initial=0) + 1):
        into = groups[ranks == rank]
        result[into] = join(result[into], lines[rows[ranks == rank]])
    return result


def first_choice(present: Bools, groups: Indexes, count: int, ranks: Indexes, hold: int) -> Bools:
    """Marks the steps where a line has its group's lowest rank, of the lines with a sample in the last `hold` steps."""
    recent = present.copy()
    for back in range(1, hold + 1):
        recent[:, back:] |= present[:, :-back]
    last = np.iinfo(np.int64).max
    best = fold(np.minimum, np.where(recent, ranks[:, None], last), groups, count, last)
    chosen: Bools = present & (best[groups] == ranks[:, None])
    return chosen


def plausible(raw: Floats, values: Floats, low: float, high: float) -> Floats:
    """The values, with UNKNOWN for blanks and for what is out of bounds. NaN stays. No copy is made if all is well."""
    wrong = (values < low) | (values > high)
    if (large := raw >= _BLANKS[0]).any():
        wrong[large] |= np.isin(raw[large], _BLANKS)
    return np.where(wrong, UNKNOWN, values) if wrong.any() else values


def converted(raw: Floats, convert: Convert) -> Floats:
    """Codes and flags take few values, so their conversion is called once for each."""
    if convert is float:
        return raw
    if convert in ARITHMETIC:
        whole: Any = convert
        return np.asarray(whole(raw))
    flat = np.ascontiguousarray(raw).ravel()
    bits = flat.view(np.int64)
    starts = np.flatnonzero(np.concatenate(([True], bits[1:] != bits[:-1])))
    distinct, which = np.unique(flat[starts], return_inverse=True)
    results = np.array([convert(value) if value == value else value for value in distinct.tolist()])
    return np.repeat(results[which], np.diff(starts, append=len(flat))).reshape(raw.shape)


def added(a: Floats, b: Floats) -> Floats:
    """The sum, ignoring a NaN unless both values are NaN."""
    return np.where(a != a, b, np.where(b != b, a, a + b))
