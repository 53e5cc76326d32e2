"""Parses YAML 1.2 into a tree that keeps each value's line and written text.

The tree is built from the parser's events, so no tag constructs anything, and depth and alias growth are bounded
before anything walks it. Messages never quote a value, which could be a secret. A no-break space, as in text
pasted from a web page, is read as a space, and white space at the end of a line is dropped.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from healthguard.model import hosts
from healthguard.model.errors import InputError, Problem
from healthguard.model.text import one_line

if TYPE_CHECKING:
    from ruamel.yaml.error import MarkedYAMLError

MAX_CHARACTERS = 4_000_000
MAX_DEPTH = 32
MAX_VALUES = 250_000
"""Aliases count as what they stand for. Long text counts as one value for each `_VALUE_WEIGHT` characters."""
MAX_NAMED_HOSTS = 4 * hosts.MAX_HOSTS
"""The limit for all of a file's hostlists together. A hostlist that is repeated counts once."""
_VALUE_WEIGHT = 64

_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
_CURLY_QUOTED = re.compile("[\u201c\u201e][^\u201c\u201d]*[\u201c\u201d]|\u2018[^\u2018\u2019]*\u2019")
_STAR = 'a value that starts with * needs quotes, as in "*H100*"; without them it must name an earlier &anchor'


@dataclass(frozen=True)
class YamlScalar:
    line: int
    text: str
    plain: bool = True
    """Unquoted, so that it can be a number, a boolean or null."""

    @property
    def value(self) -> str | int | float | bool | None:
        """The value according to YAML's core schema. Infinity and NaN stay text."""
        if not self.plain:
            return self.text
        if self.text in _NULLS:
            return None
        if re.fullmatch(r"[-+]?[0-9]{1,40}", self.text):
            return int(self.text)
        if re.fullmatch(r"0x[0-9a-fA-F]{1,32}|0o[0-7]{1,40}", self.text):
            return int(self.text, 0)
        if re.fullmatch(r"[-+]?(\.[0-9]{1,40}|[0-9]{1,40}(\.[0-9]*)?)([eE][-+]?[0-9]{1,2})?", self.text):
            return float(self.text)
        return _BOOLEANS.get(self.text, self.text)


@dataclass(frozen=True)
class YamlList:
    line: int
    items: list[YamlNode] = field(default_factory=list)


@dataclass(frozen=True)
class YamlEntry:
    line: int
    """The key's line."""
    node: YamlNode


@dataclass(frozen=True)
class YamlMapping:
    line: int
    entries: dict[str, YamlEntry] = field(default_factory=dict)

    def get(self, key: str) -> YamlNode | None:
        return self.entries[key].node if key in self.entries else None

    def without(self, *keys: str) -> YamlMapping:
        return YamlMapping(self.line, {key: entry for key, entry in self.entries.items() if key not in keys})


YamlNode = YamlScalar | YamlList | YamlMapping


def shown_key(key: str) -> str:
    """A key that is safe to quote. If it includes its value, as `token:abc` does, the value is left out."""
    return one_line(re.sub(r"(?s)([:= ]).+", r"\1...", key), 64)


def parse(text: str, file: str, packaged: bool = False) -> tuple[YamlMapping, list[Problem]]:
    """The top mapping, and the errors that did not stop the parser. Raises InputError for any other error.

    A `packaged` file is our own, and is known to be valid. It is read by libyaml, which is 30 times faster. A user's
    file is not, because libyaml knows only YAML 1.1 and gives other errors.
    """
    if len(text) > MAX_CHARACTERS:
        raise InputError(Problem(file, None, f"the file is too large: the limit is {MAX_CHARACTERS:,} characters"))
    text = "\n".join(line.rstrip(" \t") for line in text.replace("\xa0", " ").split("\n"))
    builder = _Builder(file, _packaged_events(text) if packaged else _events(text, file))
    try:
        return builder.document(), builder.problems
    except InputError as error:
        raise InputError(*builder.problems, *error.problems) from None


def _packaged_events(text: str) -> Iterator[Any]:
    import yaml

    yield from yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))


def _type_of(event: object) -> str:
    """The two parsers have their own classes of event, with the same names."""
    return type(event).__name__


def _events(text: str, file: str) -> Iterator[Any]:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError, YAMLError
    from ruamel.yaml.reader import ReaderError

    try:
        yield from YAML(typ="safe", pure=True).parse(text)
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        message = f"this line holds a control character (U+{error.character:04X}); is it a text file?"
        raise InputError(Problem(file, line, message)) from None
    except MarkedYAMLError as error:
        raise InputError(_syntax_problem(error, text, file)) from None
    except (YAMLError, AssertionError, ValueError, OverflowError):
        # The scanner raises these for an unknown %YAML version and for an escape beyond Unicode.
        raise InputError(Problem(file, None, "this is not valid YAML 1.2")) from None


def _syntax_problem(error: MarkedYAMLError, text: str, file: str) -> Problem:
    problem, context = str(error.problem), str(error.context)
    unclosed = "quoted scalar" in context or "simple key" in context or "flow" in context
    mark = (error.context_mark if unclosed else None) or error.problem_mark
    lines = text.split("\n")
    number = min(mark.line, len(lines) - 1)
    indent = lines[number][: len(lines[number]) - len(lines[number].lstrip())]
    if "'\\t'" in problem or "\t" in indent:
        message = "this line has a tab; YAML needs spaces"
    elif lines[number].startswith("```"):
        message = "this line is a Markdown fence; remove it"
    elif "alias" in context:
        message = _STAR
    elif "escape" in problem:
        message = "a backslash inside double quotes starts an escape; use single quotes"
    elif "quoted scalar" in context:
        message = "a quote that opens on this line is never closed"
    elif "simple key" in context:
        message = "expected 'key: value', with a space after the colon"
    elif "flow" in context:
        message = (
            "a { } or [ ] that opens on this line lacks a comma or its end; "
            'inside one, a value with brackets needs quotes, as in "gpu[01-04]"'
        )
    elif "mapping values" in problem:
        message = "a colon is out of place; check the indentation, and put quotes around text that holds ': '"
    elif "cannot start any token" in problem or any(word in context for word in ("anchor", "tag", "block scalar")):
        message = "a value that starts with punctuation needs quotes"
    else:
        message = "this line does not fit the ones above it; check its indentation, dashes and quotes"
    return Problem(file, number + 1, f"invalid YAML: {message}")


class _Builder:
    def __init__(self, file: str, stream: Iterator[Any]) -> None:
        self.problems: list[Problem] = []
        self._file = file
        self._stream = stream
        self._anchors: dict[str, tuple[YamlNode, int, int] | None] = {}
        """Each anchor's node, weight and height; None while it is still being read."""
        self._weight = 0
        """The size of the document so far, with its aliases written out."""
        self._deepest = 0
        self._hostlists: set[str] = set()
        self._hosts = 0

    def document(self) -> YamlMapping:
        top: YamlNode | None = None
        for event in self._stream:
            if _type_of(event) == "DocumentStartEvent":
                node = self._node(next(self._stream), 0)
                if isinstance(node, YamlScalar) and node.value is None:
                    continue
                if top is not None:
                    line = event.start_mark.line + 1
                    raise self._fatal(line, "a second YAML document starts here; give each its own file")
                top = node
        if top is None:
            raise self._fatal(1, "the file is empty")
        if not isinstance(top, YamlMapping):
            found = "a list" if isinstance(top, YamlList) else "plain text"
            raise self._fatal(top.line, f"the file must hold keys and values, such as 'version: 1', not {found}")
        return top

    def _fatal(self, line: int, message: str) -> InputError:
        return InputError(Problem(self._file, line, message))

    def _note(self, line: int, message: str) -> None:
        self.problems.append(Problem(self._file, line, message))

    def _grow(self, line: int, weight: int, depth: int) -> None:
        self._weight += weight
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise self._fatal(line, f"values are nested more than {MAX_DEPTH} deep")
        if self._weight > MAX_VALUES * _VALUE_WEIGHT:
            raise self._fatal(
                line, f"the file is too large once its aliases are written out: over {MAX_VALUES:,} values"
            )

    def _node(self, event: Any, depth: int) -> YamlNode:
        line = event.start_mark.line + 1
        if _type_of(event) == "AliasEvent":
            return self._alias(event.anchor, line, depth)
        if event.tag is not None and event.tag not in _CORE_TAGS:
            raise self._fatal(line, "a value that starts with ! is a YAML tag, and tags are not supported; quote it")
        if event.anchor:
            self._anchors[event.anchor] = None
        weight, deepest, self._deepest = self._weight, self._deepest, depth
        self._grow(line, max(_VALUE_WEIGHT, len(getattr(event, "value", ""))), depth)
        node: YamlNode
        if _type_of(event) == "ScalarEvent":
            node = self._scalar(event, line)
        elif _type_of(event) == "SequenceStartEvent":
            node = YamlList(line, list(self._children(depth)))
        else:
            node = self._table(line, depth)
        if event.anchor:
            self._anchors[event.anchor] = node, self._weight - weight, self._deepest - depth
        self._deepest = max(self._deepest, deepest)
        return node

    def _children(self, depth: int) -> Iterator[YamlNode]:
        while _type_of(event := next(self._stream)) not in ("SequenceEndEvent", "MappingEndEvent"):
            yield self._node(event, depth + 1)

    def _alias(self, name: str, line: int, depth: int) -> YamlNode:
        if name not in self._anchors:
            raise self._fatal(line, _STAR)
        anchored = self._anchors[name]
        if anchored is None:
            raise self._fatal(line, "this alias refers to a value that contains it")
        node, weight, height = anchored
        self._grow(line, weight, depth + height)
        return node

    def _scalar(self, event: Any, line: int) -> YamlScalar:
        if "[" in event.value and event.value not in self._hostlists:
            self._count_hosts(event.value, line)
        plain = not event.style if event.tag is None else not event.tag.endswith(":str")
        if plain and _CURLY_QUOTED.fullmatch(event.value):
            self._note(line, 'this value is in curly quotes, which YAML keeps as part of it; type straight ones (")')
            return YamlScalar(line, event.value[1:-1], plain=False)
        return YamlScalar(line, event.value, plain)

    def _count_hosts(self, text: str, line: int) -> None:
        """A hostlist that is too long by itself is refused where it is used."""
        self._hostlists.add(text)
        self._hosts += named if (named := hosts.count(text)) <= hosts.MAX_HOSTS else 0
        if self._hosts > MAX_NAMED_HOSTS:
            message = (
                f"the file's hostlists name more than {MAX_NAMED_HOSTS:,} hosts in all; match by label or partition"
            )
            raise self._fatal(line, message)

    def _table(self, line: int, depth: int) -> YamlMapping:
        entries: dict[str, YamlEntry] = {}
        children = self._children(depth)
        for key in children:
            node = next(children)
            if not isinstance(key, YamlScalar):
                self._note(key.line, "a key must be a name, not a list or mapping; is a template left unfilled?")
            elif key.text in entries:
                first = entries[key.text].line
                self._note(key.line, f"duplicate key '{shown_key(key.text)}'; it is also on line {first}")
            else:
                entries[key.text] = YamlEntry(key.line, node)
        if merge := entries.pop("<<", None):
            for source in merge.node.items if isinstance(merge.node, YamlList) else [merge.node]:
                if isinstance(source, YamlMapping):
                    entries |= source.without(*entries.keys() & source.entries.keys()).entries
                else:
                    self._note(merge.line, "'<<' merges mappings; give it an alias of one, or a list of them")
        return YamlMapping(line, entries)
