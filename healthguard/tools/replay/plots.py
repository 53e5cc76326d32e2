"""The report's plots, as SVG elements. They need no script; the style sheet gives the colours."""

import math
from collections.abc import Callable, Sequence
from xml.etree.ElementTree import Element, SubElement

from healthguard.model.signals import Unit
from healthguard.model.text import format_bytes, format_duration, format_percent, one_line, utc
from healthguard.tools.replay.result import LimitSample, ReplayResult, RuleScore, Threshold

_SUFFIXES = {Unit.CELSIUS: " °C", Unit.WATTS: " W", Unit.MEGAHERTZ: " MHz"}
_TIME_STEPS = [60 * n for n in (1, 2, 5, 10, 15, 30)] + [3600 * n for n in (1, 2, 3, 6, 12, 24, 48)]


def add(parent: Element, tag: str, text: str | None = None, /, **attributes: object) -> Element:
    """Adds a child element. In attribute names, `kind` stands for `class`, and an underscore for a hyphen."""
    shown = {
        "class" if name == "kind" else name.replace("_", "-"): f"{value:.1f}" if type(value) is float else str(value)
        for name, value in attributes.items()
    }
    element = SubElement(parent, tag, shown)
    element.text = text and one_line(text, 2000)
    return element


def number(value: float, unit: str = "") -> str:
    if unit == Unit.SECONDS and value >= 60:
        return format_duration(value)
    if unit == Unit.BYTES:
        return format_bytes(value + 0.0, 4)
    power = sum(abs(value) >= 1000**step for step in range(1, 7)) if abs(value) >= 10_000 else 0
    prefix = ("", *"kMGTPE")[power]
    return f"{value / 1000**power + 0.0:.4g}{prefix}{_SUFFIXES.get(Unit(unit or Unit.NUMBER), '')}"


def percent(share: float) -> str:
    if 0 < share < 1e-5:
        return "< 0.001%"
    return "> 99.9%" if 0.999 < share < 1 - 1e-9 else format_percent(share)


def _svg(parent: Element, width: int, height: int, label: str) -> Element:
    return add(parent, "svg", viewBox=f"0 0 {width} {height}", role="img", aria_label=label)


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (value - low) / ((high - low) or 1) * (end - start)


def _ticks(low: float, high: float, most: int, least_step: float = 0.0) -> list[float]:
    rough = max((high - low) / most, least_step, 1e-12)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * n for n in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


def _steps(
    levels: Sequence[LimitSample], end: float, x: Callable[[float], float], y: Callable[[LimitSample], float]
) -> str:
    """The SVG path of a step line. It starts at the path's current point."""
    return "".join(f"H{x(level.time):.1f}V{y(level):.1f}" for level in levels) + f"H{x(end):.1f}"


def nodes_out(parent: Element, result: ReplayResult) -> None:
    levels, left, right, top, bottom = result.limit.timeline, 44.0, 1060.0, 12.0, 230.0
    svg = _svg(parent, 1100, 256, "Nodes out over time, against the limit")
    highest = max(1, *(max(level.limit, level.out + level.kept_in) for level in levels)) * 1.08
    x, y = _scale(result.start, result.to, left, right), _scale(0, highest, bottom, top)
    for tick in _ticks(0, highest, 6, least_step=1):
        add(svg, "line", x1=left, x2=right, y1=y(tick), y2=y(tick), kind="grid")
        add(svg, "text", number(tick), x=left - 8, y=y(tick) + 4, text_anchor="end")
    span = result.to - result.start
    step = next((one for one in _TIME_STEPS if span / one <= 9), math.ceil(span / 9 / 86400) * 86400)
    for time in range(math.ceil(result.start / step) * step, int(result.to) + 1, step):
        label = utc(time, "%Y-%m-%d" if step >= 86400 else "%m-%d %H:%M")
        add(svg, "line", x1=x(time), x2=x(time), y1=bottom, y2=bottom + 5, kind="grid")
        add(svg, "text", label, x=x(time), y=bottom + 20, text_anchor="middle")
    if any(level.kept_in for level in levels):
        wanted = _steps(levels, result.to, x, lambda level: y(level.out + level.kept_in))
        add(svg, "path", d=f"M{left} {bottom}{wanted}V{bottom}Z", kind="beyond area")
    out = _steps(levels, result.to, x, lambda level: y(level.out))
    add(svg, "path", d=f"M{left} {bottom}{out}V{bottom}Z", kind="within area")
    limit = _steps(levels, result.to, x, lambda level: y(level.limit))
    add(svg, "path", d=f"M{left} {y(levels[0].limit):.1f}{limit}", kind="threshold")


def findings_per_rule(parent: Element, scores: Sequence[RuleScore]) -> None:
    svg = _svg(parent, 1100, 24 * len(scores) + 4, "Findings per rule")
    x = _scale(0, max(score.findings for score in scores), 0, 760)
    for place, score in enumerate(sorted(scores, key=lambda score: -score.findings)):
        top, width = 24 * place + 4, max(2.0, x(score.findings))
        add(svg, "text", one_line(score.rule, 34), x=250, y=top + 13, text_anchor="end", kind="strong")
        add(svg, "rect", x=260, y=top, width=width, height=17, kind=score.severity)
        add(svg, "text", f"{score.findings:,}", x=266 + width, y=top + 13)


def distribution(parent: Element, one: Threshold) -> None:
    """The bars' heights are logarithmic, so that a tail with one sample in a million still shows."""
    left, right, top, bottom = 62.0, 500.0, 22.0, 150.0
    svg = _svg(parent, 520, 174, f"Distribution of {one.value}")
    low, high = one.bins[0].low, one.bins[-1].high

    def warp(value: float) -> float:
        return value if one.scale is None else math.asinh(value / one.scale)

    along = _scale(warp(low), warp(high), left + 6, right - 6)
    floor = min(-2, math.floor(math.log10(min(part.share for part in one.bins if part.share)) - 0.3))
    y = _scale(floor, 0, bottom, top)
    for power in range(0, floor, -math.ceil(-floor / 4)):
        add(svg, "line", x1=left, x2=right, y1=y(power), y2=y(power), kind="grid")
        label = f"{10.0 ** (power + 2):.{max(0, -power - 2)}f}%" if power > -7 else f"1e{power + 2}%"
        add(svg, "text", label, x=left - 6, y=y(power) + 4, text_anchor="end")
    add(svg, "line", x1=left, x2=right, y1=bottom, y2=bottom, kind="grid")
    for part in one.bins:
        start, width = along(warp(part.low)), along(warp(part.high)) - along(warp(part.low))
        for share, kind in ((part.share, "within"), (part.beyond, "beyond")):
            if share:
                level = y(math.log10(share))
                bar = add(svg, "rect", x=start, y=level, width=max(1.0, width - 1), height=bottom - level, kind=kind)
                add(bar, "title", f"{number(part.low, one.unit)} to {number(part.high, one.unit)}: {percent(share)}")
    taken: list[float] = []
    for tick in _value_ticks(one, low, high):
        if all(abs(along(warp(tick)) - other) >= 52 for other in taken):
            taken.append(along(warp(tick)))
            add(svg, "line", x1=taken[-1], x2=taken[-1], y1=bottom, y2=bottom + 4, kind="grid")
            add(svg, "text", number(tick, one.unit), x=taken[-1], y=bottom + 17, text_anchor="middle")
    at = along(warp(one.threshold))
    add(svg, "line", x1=at, x2=at, y1=top - 6, y2=bottom, kind="threshold")
    anchor = "end" if at > right - 40 else "middle"
    add(svg, "text", f"{one.operator} {number(one.threshold, one.unit)}", x=at, y=12, text_anchor=anchor, kind="strong")


def _value_ticks(one: Threshold, low: float, high: float) -> list[float]:
    if one.scale is not None:
        base = 4 if one.unit == Unit.BYTES else 10
        powers = (sign * float(base) ** power for power in range(-9, 32) for sign in (1, -1))
        return [tick for tick in (0.0, *powers) if low <= tick <= high and (tick == 0 or abs(tick) > one.scale)]
    units = {Unit.BYTES: (2**20, 2**30), Unit.SECONDS: (60, 3600, 86400)}.get(Unit(one.unit), ())
    unit = max((unit for unit in units if high >= 3 * unit), default=1)
    return [tick * unit for tick in _ticks(low / unit, high / unit, 6)]
