"""Reads series as promtool writes them, such as `0+10x30 _x5 1x20`.

There are two differences: the last value stays until the test ends, and a repeat may be a duration.
"""

import math
import re
from dataclasses import dataclass

from healthguard.model.durations import parse_duration
from healthguard.model.text import format_duration, one_line

MAX_STEPS = 100_000

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?(?:[kmgt]i)?"
_TERM = re.compile(
    rf"(?:_|(?P<first>[+-]?{_NUMBER}|true|false)(?P<change>[+-]{_NUMBER})?)(?:x(?P<times>\d\S{{0,31}}))?"
)
_FACTORS = {"ki": 2.0**10, "mi": 2.0**20, "gi": 2.0**30, "ti": 2.0**40}


@dataclass(frozen=True)
class SeriesTerm:
    """One word of a series, such as `0+10x30`."""

    first: float | None
    """None is a gap."""
    change: float = 0.0
    samples: int = 1
    seconds: float | None = None
    """Its length, if that is given as a time."""


def parse(text: str) -> list[SeriesTerm]:
    """Raises ValueError."""
    if not text.split():
        raise ValueError("the series is empty; write values such as 0+10x30 _x5 1x20")
    return [_term(word) for word in text.split()]


def expand(text: str, step: float, length: int) -> list[float | None]:
    """The first `length` samples. Raises ValueError."""
    values: list[float | None] = []
    for term in parse(text):
        samples = term.samples
        if term.seconds is not None:
            samples = round(min(term.seconds / step, 1e15))
            if samples < 1 or not math.isclose(samples * step, term.seconds):
                span, each = format_duration(term.seconds), format_duration(step)
                raise ValueError(f"{span} is not a whole number of steps of {each}; change it, or set 'step'")
        first, taken = term.first, range(min(samples, length - len(values)))
        # Rounded, so that 0.1+0.1x2 ends at 0.3, as it was meant to.
        values += [round(first + term.change * n, 12) if n and first is not None else first for n in taken]
    return values + values[-1:] * (length - len(values))


def _term(word: str) -> SeriesTerm:
    found, shown = _TERM.fullmatch(word.lower()) if len(word) <= 100 else None, one_line(word, 40)
    if not found or (found["change"] and not found["times"]):
        raise ValueError(f"'{shown}' is no part of a series; write terms such as 5, 5x10, 0+10x30, 1x20m, _ or _x5")
    first, change = _number(found["first"]) if found["first"] else None, _number(found["change"] or "0")
    if not math.isfinite((first or 0) + change):
        raise ValueError(f"a number in '{shown}' is too large")
    times = found["times"]
    if not times:
        return SeriesTerm(first)
    if not times.isdecimal():
        return SeriesTerm(first, change, seconds=parse_duration(times))
    if int(times) > MAX_STEPS:
        raise ValueError(f"'{shown}' repeats too often: the limit is {MAX_STEPS:,}")
    if first is None and not int(times):
        raise ValueError(f"the gap '{shown}' has no length")
    return SeriesTerm(first, change, int(times) + (first is not None))


def _number(text: str) -> float:
    if text in ("true", "false"):
        return float(text == "true")
    return float(text[:-2]) * _FACTORS[text[-2:]] if text[-2:] in _FACTORS else float(text)
