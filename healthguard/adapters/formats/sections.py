"""The parts of a saved file, and what was read from them. A part keeps its line numbers in the file, for errors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, Self

from healthguard.model.errors import Problem
from healthguard.model.report import Report


class Section(NamedTuple):
    text: str
    numbers: Sequence[int]
    """For each line of the text, its number in the file."""

    @classmethod
    def whole(cls, text: str) -> Self:
        return cls(text, range(1, text.count("\n") + 2))

    @classmethod
    def of(cls, lines: Sequence[tuple[int, str]]) -> Self:
        return cls("\n".join(line for _, line in lines) + "\n", [number for number, _ in lines])

    @classmethod
    def joined(cls, sections: Sequence[Self]) -> Self:
        return sections[0] if len(sections) == 1 else cls.of([line for one in sections for line in one.lines()])

    def lines(self) -> list[tuple[int, str]]:
        return list(zip(self.numbers, self.text.removesuffix("\n").split("\n"), strict=False))

    def cut(self, starts: Iterable[int]) -> list["Section"]:
        """The text before the first position, then the text from each one to the next. Each is the start of a line."""
        parts, above = [], 0
        for start, end in pairwise([0, *starts, len(self.text)]):
            count = self.text.count("\n", start, end)
            parts.append(Section(self.text[start:end], self.numbers[above : above + count + 1]))
            above += count
        return parts

    def number(self, line: int | None) -> int | None:
        """The number in the file of a line of this text."""
        return self.numbers[min(line, len(self.numbers)) - 1] if line and self.numbers else None

    def number_at(self, position: int) -> int | None:
        return self.number(self.text.count("\n", 0, position) + 1)


class Unread(NamedTuple):
    """A part of the input that could not be read, and the node that it may be about."""

    node: str
    problem: Problem


@dataclass
class Saved:
    reports: list[Report] = field(default_factory=list)
    unread: list[Unread] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.reports or self.unread)

    @property
    def shows_failure(self) -> bool:
        """Whether a tool has said that it cannot reach the driver, or a GPU."""
        return any(
            report.signals.get("driver_failed") or any(gpu.signals.get("lost") for gpu in report.gpus or ())
            for report in self.reports
        )

    def add(self, other: "Saved") -> None:
        self.reports += other.reports
        self.unread += other.unread
