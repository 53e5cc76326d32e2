"""A stretch of history as one array."""

from dataclasses import dataclass, field
from typing import NamedTuple

from healthguard.adapters.sources.history.arrays import Floats, Indexes


class Grid(NamedTuple):
    """The steps of a chunk. Times are whole milliseconds, as Prometheus keeps them, so that seams are exact.

    A step stands for the samples since the one before. Besides its own steps, a chunk has `lead` before them and one
    after, so that what is made of a step does not depend on where the seams fall.
    """

    first: int
    step: int
    size: int
    lead: int

    @property
    def width(self) -> int:
        return self.lead + self.size + 1

    @property
    def own(self) -> slice:
        return slice(self.lead, self.lead + self.size)

    @property
    def left(self) -> int:
        return self.first - self.lead * self.step

    @property
    def right(self) -> int:
        return self.first + self.size * self.step

    def seconds(self, own_step: int) -> float:
        return (self.first + own_step * self.step) / 1000

    def columns(self, times: Indexes) -> Indexes:
        return -((self.left - times) // self.step)


class Series(NamedTuple):
    labels: dict[str, str]
    line: Floats


@dataclass
class Batch:
    """Many series, by their numbers. They share few names and sets of labels, and each of those is held once."""

    names: list[str]
    name_of: Indexes
    labels: list[dict[str, str]]
    """Without the metric's name."""
    labels_of: Indexes
    lines: Floats
    """The last sample of each step: NaN for none, UNKNOWN for one that is no number."""
    samples: dict[int, tuple[Indexes, Floats]]
    """Every sample's time and value, for the series of which they were asked for."""

    def named(self, at: int) -> tuple[str, Series]:
        return self.names[self.name_of[at]], Series(self.labels[self.labels_of[at]], self.lines[at])

    def series(self) -> list[Series]:
        """One by one, each with all its labels."""
        return [
            Series(one.labels | {"__name__": name}, one.line) if name else one
            for name, one in map(self.named, range(len(self.lines)))
        ]


@dataclass
class Chunk:
    grid: Grid
    batch: Batch
    own_pods: set[str] = field(default_factory=set)
    answers: list[list[Series]] = field(default_factory=list)
    """For each of the site's queries."""
