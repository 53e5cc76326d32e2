"""Helpers for parsing the output of tools: numbers with units, and the words that stand for a missing value."""

import re
from collections.abc import Mapping

from healthguard.model.identifiers import NO_VALUE
from healthguard.model.report import Signals
from healthguard.model.signals import Registry, Scope
from healthguard.model.text import one_line

_BUILTIN = Registry()
_BLANK = re.compile(f"{NO_VALUE}|.* deprecated", re.IGNORECASE)
_QUANTITY = re.compile(r"([-+]?\d{1,30}(?:[.,]\d{1,30})?(?:e[-+]?\d{1,2})?)\s*+°?([a-zµ%]{0,4})", re.IGNORECASE)
_GROUPED = re.compile(r"[1-9]\d{0,2},\d{3}")

Units = Mapping[str, float]
"""The factor from each unit to the signal's unit, by lower-case name. The empty name is for a bare number."""

COUNT: Units = {"": 1}
PERCENT: Units = {"": 0.01, "%": 0.01}
CELSIUS: Units = {"": 1, "c": 1}
WATTS: Units = {"": 1, "w": 1, "mw": 1e-3}
MEGAHERTZ: Units = {"": 1, "mhz": 1}
LANES: Units = {"": 1, "x": 1}
MICROSECONDS: Units = {"": 1e-6, "us": 1e-6, "µs": 1e-6}
# Both vendors have written MB for 2**20 bytes.
MEBIBYTES: Units = {"": 2**20, "b": 1, "mib": 2**20, "mb": 2**20, "gib": 2**30, "gb": 2**30}


def words(text: str | None) -> str | None:
    """The text on one line, or None if it is a placeholder such as `N/A`."""
    text = one_line(text or "", 253)
    return None if _BLANK.fullmatch(text) else text


def quantity(text: str | None, units: Units) -> float | None:
    """None for any words, as tools have many for a missing value. Raises ValueError for a number that is ambiguous."""
    text = (text or "").strip()
    if not re.match(r"[-+(']?\d", text):
        return None
    found = _QUANTITY.fullmatch(text)
    if not found or _GROUPED.fullmatch(found[1]):
        raise ValueError(f"'{one_line(text, 60)}' is not a plain number; save the tool's output unchanged")
    if found[2].lower() not in units:
        raise ValueError(f"'{text}' has a unit that does not fit this field")
    return round(float(found[1].replace(",", ".")) * units[found[2].lower()], 9)


def plausible(scope: Scope, values: Mapping[str, float | None]) -> Signals:
    """The values that are readings: neither None, nor a driver's blank, nor impossible."""
    return {
        name: value
        for name, value in values.items()
        if value is not None and (signal := _BUILTIN.find(scope, name)) and signal.accepts(value)
    }


def is_prompt(line: str) -> bool:
    """Whether a line is a shell prompt, comment or code fence around pasted output. A damaged report is not."""
    text = line.strip()
    if text.startswith(("#", "//", "```")):
        return True
    if text.startswith(("{", '"')) or text.endswith(("}", "]", ",")):
        return False
    return any(mark in f"{text[:200]} " for mark in ("$ ", "# ", "> ", "% "))
