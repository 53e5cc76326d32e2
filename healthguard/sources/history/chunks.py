"""A stretch of history as one array, and how a reply's series get into it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np

from healthguard.formats.exporter_metrics import UNKNOWN
from healthguard.sources.history.arrays import Floats, Indexes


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
    """The last sample of each step: NaN for none, UNKNOWN for one that is no number."""
    samples: tuple[Indexes, Floats] | None = None
    """Every sample's time and value, where they were asked for."""


@dataclass
class Chunk:
    grid: Grid
    series: list[Series] = field(default_factory=list)
    own_pods: set[str] = field(default_factory=set)
    answers: list[list[Series]] = field(default_factory=list)
    """For each of the site's queries."""


class _Encoded(msgspec.Struct, gc=False):
    metric: dict[str, str]
    values: msgspec.Raw = msgspec.Raw(b"[]")


_decode_series = msgspec.json.Decoder(_Encoded).decode
_decode_numbers = msgspec.json.Decoder(list[float]).decode
_decode_pairs = msgspec.json.Decoder(list[tuple[float, str]]).decode


def labels_of(encoded: msgspec.Raw) -> dict[str, str]:
    return _decode_series(encoded).metric


def decode(answer: Sequence[msgspec.Raw], grid: Grid, keep_samples: bool = False) -> list[Series]:
    """Raises ValueError."""
    found = []
    lines = np.full((len(answer), grid.width), np.nan)
    for one, line in zip(map(_decode_series, answer), lines, strict=True):
        times, values = _samples(bytes(one.values))
        columns = grid.columns(times)
        if len(times) and (columns[0] < 0 or columns[-1] >= grid.width):
            inside = (columns >= 0) & (columns < grid.width)
            times, values, columns = times[inside], values[inside], columns[inside]
        if len(times):
            line[columns] = values
            found.append(Series(one.metric, line, (times, values) if keep_samples else None))
    return found


def _samples(text: bytes) -> tuple[Indexes, Floats]:
    try:
        # Without its inner brackets and quotes it is a list of numbers, which is several times quicker to read.
        numbers = _decode_numbers(b"[%b]" % text.translate(None, b'[]"'))
        pairs = np.fromiter(numbers, np.float64, len(numbers)).reshape(-1, 2)
    except ValueError:
        pairs = np.array([(time, float(value)) for time, value in _decode_pairs(text)]).reshape(-1, 2)
        pairs[~np.isfinite(pairs[:, 1]), 1] = UNKNOWN
    return (pairs[:, 0] * 1000 + 0.5).astype(np.int64), pairs[:, 1]
