"""Reads durations as Prometheus writes them (`90s`, `5m`, `1h30m`), and times. text.py has the formatters."""

import math
import re
from datetime import UTC, datetime

from healthguard.model.errors import UserError
from healthguard.model.text import one_line

_SECONDS = {"w": 604800.0, "d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_PART = re.compile(r"(?<!\d)(\d++(?:\.\d++)?)(ms|[smhdw])")


def parse_duration(text: str) -> float:
    """Returns seconds. Only zero needs no unit. Raises ValueError."""
    compact = text.strip().replace(" ", "")
    if compact == "0":
        return 0.0
    if re.fullmatch(r"\d+(\.\d+)?", compact):
        raise ValueError(f"the duration '{compact}' has no unit; write {compact}s, {compact}m or {compact}h")
    if not compact or _PART.sub("", compact):
        raise ValueError(f"'{text}' is not a duration; write a number and a unit (ms, s, m, h, d, w), such as 5m")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(compact))
    if not math.isfinite(seconds):
        raise ValueError(f"the duration '{compact[:20]}...' is too long")
    return seconds


def read_moment(name: str, text: str, now: float) -> float:
    """A duration before now, an ISO 8601 date or time (UTC unless it names a zone), epoch seconds, or `now`."""
    text = text.strip()
    try:
        if text == "now":
            return now
        if re.fullmatch(r"[0-9]{9,11}(\.[0-9]+)?", text):
            return float(text)
        if re.match(r"[0-9]{4}-", text):
            moment = datetime.fromisoformat(text)
            return max(0.0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
        return max(0.0, now - parse_duration(text))
    except (ValueError, OverflowError):
        raise UserError(
            f"'{name}' cannot be '{one_line(text, 60)}'; write how long ago (7d), a date (2026-03-01) or a time "
            "(2026-03-01T08:00Z)"
        ) from None
