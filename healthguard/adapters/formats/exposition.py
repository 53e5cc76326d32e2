"""The Prometheus text format and OpenMetrics, read by splitting lines.

An exporter repeats one label set for every metric of a GPU, scrape after scrape. So samples are grouped by their
label text, which is parsed only when it is new, and a line whose metric is not wanted is dropped before its labels
are looked at. That also drops shell prompts and HTTP headers. `# TYPE` lines and exemplars are ignored, and metric
names in quotes are not read.
"""

import re
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from healthguard.model.errors import InputError, Problem
from healthguard.model.text import one_line

T = TypeVar("T")

_LONGEST_NAME = 256
_QUOTED = r'"(?:[^"\\]++|\\.)*+"'
_PAIR = re.compile(rf"\s*+([a-zA-Z_]\w*+|{_QUOTED})\s*+=\s*+({_QUOTED})\s*+")
_LABEL_SET = re.compile(rf"(?:{_PAIR.pattern}(?:,|(?=\}})))*+\s*+(?=\}})")
_ESCAPE = re.compile(r'\\([\\"n])')


class SampleGroup(NamedTuple, Generic[T]):
    """The samples that share a label set and a timestamp."""

    labels: T
    time: float
    """In the input's own unit; 0 when it gives none."""
    values: dict[str, float]
    """By metric name."""


class ExpositionParser(Generic[T]):
    """Reads one exporter's scrapes. It remembers the label sets of the last scrape, and no others.

    `wanted` turns the text before a line's labels into the name to file its value under, or None to skip the line.
    `interpret` turns a label set into whatever the caller wants to keep of it.
    """

    def __init__(self, wanted: Callable[[str], str | None], interpret: Callable[[dict[str, str]], T]) -> None:
        self._wanted = wanted
        self._interpret = interpret
        self._known: dict[str, T] = {}

    def parse(self, text: str, file: str) -> list[SampleGroup[T]]:
        """Raises InputError for a malformed line that is wanted. Of two samples of a series, the later is used."""
        wanted = self._wanted
        groups: dict[tuple[str, float], SampleGroup[T]] = {}
        untimed: dict[str, dict[str, float]] = {}
        lines = text.split("\n")
        last = len(lines)
        for number, line in enumerate(lines, 1):
            head, brace, rest = line.partition("{")
            if not brace:
                if not line or line[0] == "#" or line.isspace():
                    continue
                head, *words = line.split()
                rest = "}" + " ".join(words)
            if len(head) > _LONGEST_NAME or (name := wanted(head)) is None:
                continue
            label_text, _, tail = rest.rpartition("}")
            try:
                untimed[label_text][name] = float(tail)
            except (KeyError, ValueError):
                try:
                    self._add(name, rest, groups, untimed)
                except ValueError as error:
                    hint = "; the text seems to be cut off" if number == last else ""
                    raise InputError(Problem(file, number, f"{head.strip()}: {error}{hint}")) from None
            if number == last and tail.endswith("."):
                raise InputError(Problem(file, number, f"{head.strip()}: the text is cut off inside the value"))
        self._known = {label_text: group.labels for (label_text, _), group in groups.items()}
        return list(groups.values())

    def _add(
        self,
        name: str,
        rest: str,
        groups: dict[tuple[str, float], SampleGroup[T]],
        untimed: dict[str, dict[str, float]],
    ) -> None:
        """The slow path, for the first line with a label set and for a line with more than a value after its labels."""
        label_text, brace, tail = rest.rpartition("}")
        if not brace or label_text not in self._known:
            found = _LABEL_SET.match(rest)
            if not found:
                raise ValueError('its labels are not of the form {name="value",...}')
            label_text, tail = found.group(), rest[found.end() + 1 :]
        value, time = _numbers(tail)
        group = groups.get((label_text, time))
        if group is None:
            labels = self._known[label_text] if label_text in self._known else self._interpret(_labels(label_text))
            group = groups[label_text, time] = SampleGroup(labels, time, {})
            if label_text and not time:
                untimed[label_text] = group.values
        group.values[name] = value


def _labels(label_text: str) -> dict[str, str]:
    return {_unquote(name) if name[0] == '"' else name: _unquote(value) for name, value in _PAIR.findall(label_text)}


def _unquote(quoted: str) -> str:
    text = quoted[1:-1]
    return _ESCAPE.sub(lambda found: "\n" if found[1] == "n" else found[1], text) if "\\" in text else text


def _numbers(tail: str) -> tuple[float, float]:
    """A sample's value and timestamp."""
    words = tail.partition("#")[0].split()
    if not words:
        raise ValueError("it has no value")
    try:
        value, time = words if len(words) > 1 else (words[0], "0")
        return float(value), float(time)
    except ValueError:
        raise ValueError(f"'{one_line(tail, 60)}' is not a number") from None
