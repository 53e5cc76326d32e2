"""A rule's `summary` with placeholders: `{VALUE}`, `{VALUE | UNIT}` and `{throttle_reason}`.

The values are parsed with the grammar of conditions. `str.format` is never used, because it can read any attribute.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from healthguard.model.errors import did_you_mean
from healthguard.model.signals import Registry, Scope
from healthguard.model.text import format_bytes, format_duration, format_number, format_percent
from healthguard.policy.conditions import compile_value
from healthguard.policy.expressions import Read, Value
from healthguard.policy.grammar import ExpressionError

UNKNOWN = "unknown"
_REASONS = {
    "throttle_thermal": "thermal slowdown",
    "throttle_power_brake": "power brake",
    "throttle_hardware": "hardware slowdown",
    "throttle_power_cap": "power cap",
}
_PIECE = re.compile(r"\{\{|\}\}|\{[^{}]*\}|[{}]|[^{}]+")


# For each unit: how to format a value, and the words to use in its place when there is no subject.
UNITS: dict[str, tuple[Callable[[float], str], str]] = {
    "duration": (lambda seconds: format_duration(seconds) if seconds >= 0 else UNKNOWN, "some time"),
    "bytes": (format_bytes, "N GiB"),
    "percent": (format_percent, "N%"),
    "hours": (lambda seconds: format_number(seconds / 3600), "N"),
}
_BARE = (format_number, "N")


@dataclass(frozen=True)
class Placeholder:
    value: Value
    unit: str = ""


@dataclass(frozen=True)
class ThrottleReason:
    flags: tuple[Read, ...]


Piece = str | Placeholder | ThrottleReason


@dataclass(frozen=True)
class Template:
    pieces: tuple[Piece, ...]

    @property
    def values(self) -> Iterator[Value]:
        for piece in self.pieces:
            if not isinstance(piece, str):
                yield from piece.flags if isinstance(piece, ThrottleReason) else (piece.value,)

    @property
    def general(self) -> str:
        """The text for when there is no subject, as in a drill."""
        return "".join(map(_general, self.pieces))

    def fill(self, measure: Callable[[Value], float]) -> str:
        """`measure` gives each placeholder's value, or NaN if it is unknown."""
        return "".join(_filled(piece, measure) for piece in self.pieces)


def _general(piece: Piece) -> str:
    if isinstance(piece, Placeholder):
        return UNITS.get(piece.unit, _BARE)[1]
    return piece if isinstance(piece, str) else "some reason"


def _filled(piece: Piece, measure: Callable[[Value], float]) -> str:
    if isinstance(piece, str):
        return piece
    if isinstance(piece, ThrottleReason):
        return ", ".join(_REASONS[flag.signal.name] for flag in piece.flags if measure(flag) > 0) or "no reason given"
    value = measure(piece.value)
    return UNITS.get(piece.unit, _BARE)[0](value) if math.isfinite(value) else UNKNOWN


def compile_summary(text: str, scope: Scope, registry: Registry) -> Template:
    """Raises ExpressionError with an error for each placeholder that is wrong."""
    pieces, errors = list[Piece](), list[str]()
    for piece in _PIECE.findall(text):
        if piece in ("{", "}"):
            errors.append(f"the summary has a '{piece}' with no partner; write '{piece * 2}' for the character itself")
        elif piece in ("{{", "}}"):
            pieces.append(piece[0])
        elif not piece.startswith("{"):
            pieces.append(piece)
        else:
            try:
                pieces.append(_placeholder(piece[1:-1], scope, registry))
            except ExpressionError as error:
                errors += [f"in the summary's {piece}, {message}" for message in error.errors]
    if errors:
        raise ExpressionError(*dict.fromkeys(errors))
    return Template(tuple(pieces))


def _placeholder(text: str, scope: Scope, registry: Registry) -> Piece:
    value, bar, unit = (part.strip() for part in text.partition("|"))
    if not value:
        raise ExpressionError("there is no value")
    if value.lower() == "throttle_reason":
        if bar or scope is not Scope.GPU:
            raise ExpressionError("throttle_reason needs the scope gpu, and takes no unit")
        return ThrottleReason(tuple(Read(signal) for signal in registry.of(scope) if signal.name in _REASONS))
    if bar and unit.lower() not in UNITS:
        raise ExpressionError(f"unknown unit '{unit}'{did_you_mean(unit, UNITS) or '; use ' + ', '.join(UNITS)}")
    return Placeholder(compile_value(value, scope, registry), unit.lower())
