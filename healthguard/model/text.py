"""How text is read from saved files, and how text, numbers, sizes, durations and times are shown to people."""

import codecs
import re
from datetime import UTC, datetime

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]+")


def decode(data: bytes) -> str:
    """A saved file as text with `\\n` line ends, whatever its BOM and line ends were."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8")
        except UnicodeDecodeError:
            # A log in UTF-8 can hold a few bytes that are no text. Another encoding has next to no valid UTF-8.
            text = data.decode("utf-8", errors="replace")
            if text.replace("\ufffd", "").isascii():
                text = data.decode("cp1252", errors="replace")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def one_line(text: str, limit: int = 500) -> str:
    """Text from a node or a user, without control characters and no longer than `limit`."""
    text = _CONTROL.sub(" ", text).strip()
    return text if len(text) <= limit else text[: limit - 3] + "..."


def csv_cell(value: object) -> str:
    """A cell that is safe to open. A spreadsheet runs a cell that starts like a formula, so it gets an apostrophe."""
    text = "" if value is None else one_line(str(value), 4000)
    return f"'{text}" if text.startswith(tuple("=+-@\uff1d\uff0b\uff0d\uff20")) else text


def with_full_stop(text: str) -> str:
    """For text that another sentence follows."""
    return text if text.endswith((".", "!", "?", "…")) else f"{text}."


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_number(value: float | None, digits: int = 3, missing: str = "unknown") -> str:
    """Rounds to `digits` significant digits. A larger number keeps all of its whole digits, and has no exponent."""
    if value is None:
        return missing
    return f"{value:.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def format_tenths(value: float, flags: str = "") -> str:
    """One decimal place, unless it is zero. `flags` are those of `format`: `+` for a sign, `,` for thousands."""
    return f"{value:{flags}.1f}".removesuffix(".0")


def format_percent(ratio: float) -> str:
    return f"{format_number(ratio * 100)}%"


def format_bytes(value: float, digits: int = 3) -> str:
    power = sum(abs(value) >= 1024**step for step in range(1, 5))
    return f"{format_number(value / 1024**power, digits)} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def format_duration(seconds: float) -> str:
    """The two largest units, such as `1d4h`."""
    if 0 < seconds < 1:
        return f"{round(seconds * 1000)}ms"
    left, parts = round(seconds), []
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, left = divmod(left, length)
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts[:2]) or "0s"


def format_elapsed(seconds: float) -> str:
    """The time between two moments, in whole seconds. It is never negative, even if two clocks disagree."""
    return format_duration(max(0, round(seconds)))


def format_exact_duration(seconds: float) -> str:
    """Exact to the millisecond, so that it can be pasted into a policy test."""
    minutes, rest = divmod(round(seconds, 3), 60)
    parts = zip((*divmod(minutes, 60), round(rest, 3)), "hms", strict=True)
    return "".join(f"{count:g}{unit}" for count, unit in parts if count) or "0s"


def utc(time: float | None, layout: str = "%Y-%m-%d %H:%M:%S") -> str:
    return "" if time is None else datetime.fromtimestamp(time, UTC).strftime(layout)


def iso_time(time: float) -> str:
    """In the form that `--from` and `--to` take."""
    return utc(time, "%Y-%m-%dT%H:%M:%SZ")
