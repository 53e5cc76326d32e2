"""A chunk is a span of history, held as one array. This module defines it, and decodes Prometheus's reply into it.

Most of a reply repeats itself: a GPU's labels come with each of its metrics, and counters that do not change have the
same samples. So each distinct text is decoded only once.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np

from healthguard.adapters.sources.history.arrays import Floats, Indexes
from healthguard.vendors.metrics import UNKNOWN


class Grid(NamedTuple):
    """The steps of a chunk. Times are whole milliseconds, as Prometheus keeps them, so that chunks meet exactly.

    A step stands for the samples since the one before. Besides its own steps, a chunk has `lead` before them and one
    after, so that the result for a step does not depend on where the chunks are cut.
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


class GridSeries(NamedTuple):
    labels: dict[str, str]
    line: Floats


@dataclass
class SeriesBatch:
    """Many series. Each distinct name and label set is held once, and `name_of` and `labels_of` index into them."""

    names: list[str]
    name_of: Indexes
    labels: list[dict[str, str]]
    """Without the metric's name."""
    labels_of: Indexes
    lines: Floats
    """The last sample of each step: NaN for none, UNKNOWN for one that is no number."""
    samples: dict[int, tuple[Indexes, Floats]]
    """Every sample's time and value, for the series whose every sample was fetched."""

    def named(self, at: int) -> tuple[str, GridSeries]:
        return self.names[self.name_of[at]], GridSeries(self.labels[self.labels_of[at]], self.lines[at])

    def series(self) -> list[GridSeries]:
        """Each series by itself, with all its labels."""
        return [
            GridSeries(one.labels | {"__name__": name}, one.line) if name else one
            for name, one in map(self.named, range(len(self.lines)))
        ]


@dataclass
class Chunk:
    grid: Grid
    batch: SeriesBatch
    own_pods: set[str] = field(default_factory=set)
    answers: list[list[GridSeries]] = field(default_factory=list)
    """The series of each of the site's own queries."""


AT_ONCE = 512
"""How many series have their samples read together."""


class _Encoded(msgspec.Struct, gc=False):
    metric: msgspec.Raw
    values: msgspec.Raw = msgspec.Raw(b"[]")


_decode_series = msgspec.json.Decoder(_Encoded).decode
_decode_labels = msgspec.json.Decoder(dict[str, str]).decode
_decode_numbers = msgspec.json.Decoder(list[float]).decode
_decode_pairs = msgspec.json.Decoder(list[tuple[float, str]]).decode
_NAME = re.compile(rb'"__name__": ?"([\w:]*)"')


def labels_of(encoded: msgspec.Raw) -> dict[str, str]:
    return _decode_labels(_decode_series(encoded).metric)


def decode(grid: Grid, stepped: Sequence[msgspec.Raw], sampled: Sequence[msgspec.Raw] = ()) -> SeriesBatch:
    """Decodes the series, and keeps every sample of `sampled`. Empty series are left out. Raises ValueError."""
    lines = np.empty((len(stepped) + len(sampled), grid.width))
    metrics: list[msgspec.Raw] = []
    samples = {}
    for answer, keeps_samples in ((stepped, False), (sampled, True)):
        for start in range(0, len(answer), AT_ONCE):
            series = list(map(_decode_series, answer[start : start + AT_ONCE]))
            texts: dict[bytes, int] = {}
            text_of = np.array([texts.setdefault(bytes(one.values), len(texts)) for one in series])
            distinct, bounds, times, values = _on_grid(list(texts), grid)
            kept = np.flatnonzero(np.diff(bounds)[text_of])
            lines[len(metrics) : len(metrics) + len(kept)] = distinct[text_of[kept]]
            if keeps_samples:
                for at, text in enumerate(text_of[kept].tolist(), len(metrics)):
                    own = slice(bounds[text], bounds[text + 1])
                    samples[at] = times[own], values[own]
            metrics += [series[at].metric for at in kept.tolist()]
    return SeriesBatch(*_names_and_labels(metrics), lines[: len(metrics)], samples)


def _names_and_labels(metrics: list[msgspec.Raw]) -> tuple[list[str], Indexes, list[dict[str, str]], Indexes]:
    names: dict[str, int] = {}
    labels: list[dict[str, str]] = []
    known: dict[bytes, int] = {}
    name_of, labels_of = [], []
    for text in map(bytes, metrics):
        if found := _NAME.search(text):
            name, others = found[1].decode(), text[: found.start()] + text[found.end() :]
        else:
            name, others = _decode_labels(text).get("__name__", ""), text
        if (number := known.setdefault(others, len(labels))) == len(labels):
            labels.append(_decode_labels(text))
            labels[-1].pop("__name__", None)
        name_of.append(names.setdefault(name, len(names)))
        labels_of.append(number)
    return list(names), np.array(name_of, np.int64), labels, np.array(labels_of, np.int64)


def _on_grid(texts: list[bytes], grid: Grid) -> tuple[Floats, Indexes, Indexes, Floats]:
    """Returns a line for each text, the bounds of each text's samples, and the samples' times and values."""
    pairs, counts = _pairs(texts)
    times, values = (pairs[:, 0] * 1000 + 0.5).astype(np.int64), pairs[:, 1]
    owners, columns = np.repeat(np.arange(len(texts)), counts), grid.columns(times)
    if not (inside := (columns >= 0) & (columns < grid.width)).all():
        times, values, owners, columns = times[inside], values[inside], owners[inside], columns[inside]
    lines = np.full((len(texts), grid.width), np.nan)
    lines.put(owners * grid.width + columns, values)
    return lines, np.searchsorted(owners, np.arange(len(texts) + 1)), times, values


def _pairs(texts: list[bytes]) -> tuple[Floats, list[int]]:
    """Returns the time and value of every sample in the texts, and how many samples each text has."""
    with suppress(ValueError):
        # Without inner brackets and quotes they are one list of numbers, which is several times quicker to read.
        bare = [text.translate(None, b'[]"') for text in texts]
        counts = [(text.count(b",") + 1) // 2 for text in bare]
        numbers = _decode_numbers(b"[%b]" % b",".join(bare))
        return np.fromiter(numbers, np.float64, len(numbers)).reshape(sum(counts), 2), counts
    if len(texts) > 1:
        pieces = [_pairs([text])[0] for text in texts]
        return np.concatenate(pieces), list(map(len, pieces))
    pairs = np.array([(time, float(value)) for time, value in _decode_pairs(texts[0])]).reshape(-1, 2)
    pairs[~np.isfinite(pairs[:, 1]), 1] = UNKNOWN
    return pairs, [len(pairs)]
