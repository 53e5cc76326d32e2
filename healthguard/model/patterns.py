"""The patterns of kernel messages. They are not regular expressions, and no pattern can take long.

    text      matches itself; a space matches any run of white space
    *         any text
    <name>    one word, which an explanation can show as <name>; <pci> is a PCI address
    <a|b|>    one of these texts

A pattern matches from the start of a message, and the message may go on after it. A `*` or a `<name>` ends at the first
place where the text after it appears, and no other place is tried. So a match reads the message once, from the left.
"""

import itertools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from healthguard.model.report import normal_pci

MAX_CHOICES = 64
PCI = "pci"

_CHOICE = re.compile(r"<([^<>|]*+\|[^<>]*+)>")
_NAME = re.compile(r"<([a-z][a-z_]{0,31})>")
_GAP = re.compile(r"(\*|<[a-z][a-z_]{0,31}>)")
_ADDRESS = re.compile(r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?")
_MAX_WORD = 80


class Pattern(NamedTuple):
    """A pattern without choices."""

    start: str
    steps: tuple[tuple[str, str], ...]
    """Each gap's name, which is empty for `*`, and the text after it."""

    @property
    def words(self) -> list[str]:
        return " ".join([self.start, *(text for _, text in self.steps)]).split()

    @property
    def keyword(self) -> str:
        """Every message that it matches holds this word."""
        return max(reversed(self.words), key=len, default="")

    def match(self, text: str) -> dict[str, str] | None:
        """The word in each named gap, or None if it does not match. `text` has only single spaces."""
        if not text.startswith(self.start):
            return None
        values, position = {}, len(self.start)
        for name, after in self.steps:
            if name == PCI:
                address = _ADDRESS.match(text, position)
                if not address or not text.startswith(after, end := address.end()):
                    return None
            elif (end := text.find(after, position) if after else f"{text} ".find(" ", position)) < 0:
                return None
            if name:
                word = text[position:end]
                if not word or " " in word:
                    return None
                values[name] = (normal_pci(word) or word) if name == PCI else word.rstrip(".,:;")[:_MAX_WORD]
            position = end + len(after)
        return values


def compile_pattern(text: str) -> list[Pattern]:
    """One pattern for each combination of its choices. Raises ValueError with the cause."""
    parts = [part.split("|") if number % 2 else [part] for number, part in enumerate(_CHOICE.split(text))]
    if math.prod(map(len, parts)) > MAX_CHOICES:
        raise ValueError(f"its choices give more than {MAX_CHOICES} combinations")
    return [_without_choices(" ".join("".join(chosen).split())) for chosen in itertools.product(*parts)]


def _without_choices(text: str) -> Pattern:
    start, *rest = _GAP.split(text)
    gaps, texts = rest[::2], rest[1::2]
    if any("<" in one for one in (start, *texts)):
        raise ValueError("a '<' starts a word such as <device>, or a choice such as <a|b>; match a real '<' with *")
    if not all(texts[:-1]):
        raise ValueError("there must be text between one * or <name> and the next")
    return Pattern(start, tuple((gap.strip("*<>"), after) for gap, after in zip(gaps, texts, strict=True)))


def names_in(text: str) -> set[str]:
    return set(_NAME.findall(text))


def fill(text: str, values: Mapping[str, str]) -> str:
    return _NAME.sub(lambda found: values.get(found[1], "(unknown)"), text) if "<" in text else text
