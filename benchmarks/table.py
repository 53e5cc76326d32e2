"""The table that every benchmark prints: a figure, its baseline from the same run, and the target."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

HEADER = ("Measure", "Ours", "Baseline", "Ratio", "Target", "Result")


@dataclass(frozen=True)
class Row:
    """One line of the table.

    Give ``ours`` and ``baseline`` as numbers in ``unit`` and the ratio is worked out. Text is printed
    as it is. ``baseline`` is None for an absolute target, ``met`` is None for a figure without a target.
    """

    measure: str
    ours: float | str
    baseline: float | str | None = None
    target: str = ""
    met: bool | None = None
    unit: str = ""

    def cells(self) -> tuple[str, ...]:
        ratio = ""
        if isinstance(self.ours, int | float) and isinstance(self.baseline, int | float) and self.baseline:
            ratio = f"{self.ours / self.baseline:.3g}x"
        result = {True: "met", False: "MISSED", None: ""}[self.met]
        return self.measure, self._figure(self.ours), self._figure(self.baseline), ratio, self.target, result

    def _figure(self, value: float | str | None) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        number = f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"
        return f"{number} {self.unit}".strip()


def show(rows: Iterable[Row]) -> bool:
    """Print the rows as a Markdown table, and return whether no target was missed."""
    rows = list(rows)
    lines = [HEADER, *(row.cells() for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in widths))
    for line in lines:
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |", flush=True)
    return all(row.met is None or row.met for row in rows)
