"""The table of kernel messages that have no code: the built-in ones in `message_table.toml`, and those of a site.

The kind of such an event is what the message is about, a dot, and its name: `host.nvme-dead`, `gpu.probe-failed`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from healthguard.model.events import EventClass, FirstRepair, KernelMessage, Meaning
from healthguard.model.patterns import Pattern, compile_pattern, fill
from healthguard.model.text import one_line
from healthguard.vendors.base import MAX_TEXT

GPU, HOST = "gpu", "host"
BETWEEN_LINES = " | "
"""Joins the lines of one fault in an event's text."""


class Line(NamedTuple):
    """How to find a message in the log. `message_table.toml` explains the fields."""

    patterns: tuple[Pattern, ...]
    reports: str | None = None
    """The kind of event."""
    topic: str | None = None
    sets: str | None = None
    after: Sequence[str] = ()
    of: str | None = None
    within: int | None = None
    unless: Sequence[str] = ()
    waits: float | None = None
    begins: bool = False
    ends: Sequence[str] = ()
    device: re.Pattern[str] | None = None


@cache
def _table() -> dict[str, Any]:
    import tomllib

    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


@cache
def builtin_kinds() -> Mapping[str, str]:
    """The kind of each built-in message, by its name."""
    return {name: f"{row['about']}.{name}" for name, row in _table()["message"].items()}


@cache
def builtin_meanings() -> Mapping[str, Meaning]:
    """By kind. A description can hold names of words, such as <device>."""
    return {
        builtin_kinds()[name]: Meaning(
            EventClass(row["class"]), FirstRepair(row.get("repair", "none")), row["explanation"]
        )
        for name, row in _table()["message"].items()
    }


@cache
def _builtin_lines() -> tuple[Line, ...]:
    def line(patterns: list[str] | str, reports: str = "", device: str = "", **keys: Any) -> Line:
        texts = _table()["patterns"][patterns] if isinstance(patterns, str) else patterns
        compiled = tuple(one for text in texts for one in compile_pattern(text))
        kind = builtin_kinds().get(reports, reports)
        return Line(compiled, kind or None, device=re.compile(device) if device else None, **keys)

    return tuple(line(**row) for row in _table()["line"])


def _readable(message: KernelMessage) -> Iterator[Pattern]:
    """A later controller may send a pattern that this agent cannot read."""
    for text in message.patterns:
        with suppress(ValueError):
            yield from (pattern for pattern in compile_pattern(text) if pattern.keyword)


@lru_cache(maxsize=4)
def lines_with(site: tuple[KernelMessage, ...]) -> tuple[Line, ...]:
    """The site's lines come first, so that a site can name an exception to a built-in line."""
    return (*(Line(tuple(_readable(message)), message.kind) for message in site), *_builtin_lines())


@lru_cache(maxsize=64)
def explain(kind: str, text: str, site: tuple[KernelMessage, ...]) -> str | None:
    """The explanation of a message, with the words from this text. None if the table does not have it."""
    builtin = builtin_meanings()[kind].description if kind in builtin_meanings() else None
    explanation = next((one.explanation for one in site if one.kind == kind), builtin)
    if not explanation or "<" not in explanation:
        return explanation
    table = lines_with(site)
    topics = {line.topic for line in table if line.reports == kind and line.topic}
    lines = [line for line in table if line.reports == kind or line.topic in topics]
    text, values = one_line(text, MAX_TEXT), dict[str, str]()
    for part in text.split(BETWEEN_LINES) if topics else [text]:
        found = (pattern.match(" ".join(part.split())) for line in lines for pattern in line.patterns)
        values |= next(filter(None, found), {})
    return fill(explanation, values)
