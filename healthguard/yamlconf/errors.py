"""pydantic's errors in plain words, each on its line and with the nearest valid name.

A value is quoted only where it should have been one of a few fixed words, or where a validator of ours quotes it.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from pydantic_core import ErrorDetails

from healthguard.model.errors import did_you_mean
from healthguard.model.text import one_line
from healthguard.yamlconf.coercion import Coercer, Route, fields_of
from healthguard.yamlconf.tree import Items, Node, Scalar, Table, shown_key

_MAPPING = "a mapping of keys and values"
_EXPECTED = {
    "string": "text",
    "int": "a whole number",
    "float": "a number",
    "finite": "a number",
    "bool": "true or false",
    "list": "a list",
    "tuple": "a list",
    "set": "a list",
    "frozen": "a list",
    "dict": _MAPPING,
    "mapping": _MAPPING,
    "model": _MAPPING,
    "path": "a path",
    "url": "a URL, such as https://host/path",
}
_BOUNDS = {"gt": "more than", "ge": "at least", "lt": "less than", "le": "at most"}
_CREDENTIALS = re.compile(r"(?<=://)[^\s/]*(?=@)")


@dataclass(frozen=True)
class Mistake:
    route: Route
    line: int
    cause: str
    meant: str | None = None
    """For an unknown key, the valid key nearest to it."""


@dataclass(frozen=True)
class _Place:
    route: Route
    line: int
    node: Node

    @property
    def name(self) -> str:
        keys = [part for part in self.route if isinstance(part, str)]
        key = f"'{shown_key(keys[-1])}'" if keys else "this entry"
        return f"each entry of {key}" if keys and isinstance(self.route[-1], int) else key


def listed(words: Iterable[str]) -> str:
    """`a, b or c`."""
    *rest, last = words
    return f"{', '.join(rest)} or {last}" if rest else last


def not_one_of(what: str, word: str, choices: list[str]) -> str:
    """The cause for a word that is none of the choices. It is quoted only if it looks like a word."""
    quoted = f" '{word}'" if re.fullmatch(r"[^\W\d]([^\W\d]|[ -]){0,23}[\d.]?|\d{1,5}", word) else ""
    near = did_you_mean(word[:64], choices)
    return f"unknown {what}{quoted}{near + ' Use' if near else '; use'} {listed(choices)}"


def explain(errors: list[ErrorDetails], top: Node, shaper: Coercer) -> list[Mistake]:
    found: dict[tuple[Route, str], list[tuple[ErrorDetails, _Place]]] = {}
    for error in errors:
        place = _locate(error["loc"], top, shaper)
        missing = str(error["loc"][-1]) if error["type"] == "missing" else ""
        found.setdefault((place.route, missing), []).append((error, place))
    mistakes = [_mistake(group, shaper) for (_, missing), group in found.items() if not missing]
    misspelt = {(mistake.route[:-1], mistake.meant) for mistake in mistakes}
    for (route, missing), [(_, place), *_] in found.items():
        if missing and (route, missing) not in misspelt:
            mistakes.append(Mistake((*route, missing), place.line, f"the key '{missing}' is missing"))
    return mistakes


def _locate(location: Route, top: Node, shaper: Coercer) -> _Place:
    """Follows an error's location, passing over the steps that name a union's member rather than a key."""
    place = _Place((), top.line, top)
    past_tag = False
    for step in location:
        node = place.node
        if place.route in shaper.tagged and not past_tag:
            past_tag = True
        elif isinstance(node, Items) and isinstance(step, int) and step < len(node.items):
            place, past_tag = _Place((*place.route, step), node.items[step].line, node.items[step]), False
        elif isinstance(node, Table) and isinstance(step, str):
            keys = [step] if step in node.entries else [key for key in node.entries if key.lower() == step]
            if keys:
                entry = node.entries[keys[0]]
                place, past_tag = _Place((*place.route, keys[0]), entry.line, entry.node), False
    return place


def _mistake(group: list[tuple[ErrorDetails, _Place]], shaper: Coercer) -> Mistake:
    """One mistake for one value, although each member of a union refuses it in its own way."""
    error, place = min(group, key=lambda pair: (pair[0]["loc"][-1:] != ("[key]",), _expected(pair[0]) is not None))
    if error["type"] == "extra_forbidden":
        return _unknown_key(place, shaper)
    if error["type"].startswith("union_tag") and isinstance(place.node, Table):
        return _unknown_type(error, place, place.node)
    blank = isinstance(place.node, Scalar) and place.node.value is None and error["loc"][-1:] != ("[key]",)
    if blank:
        cause = f"{place.name} needs a value"
    elif _expected(error):
        kinds = dict.fromkeys(kind for other, _ in group if (kind := _expected(other)))
        cause = f"{place.name} must be {listed(kinds)}{_instead(place.node, list(kinds))}"
    else:
        cause = _cause(error, place)
    return Mistake(place.route, place.line, one_line(_CREDENTIALS.sub("***", cause)))


def _expected(error: ErrorDetails) -> str | None:
    """The kind of value that was wanted, if the error is about its kind."""
    if error["type"] in ("string_too_short", "string_too_long", "string_pattern_mismatch", "url_scheme"):
        return None
    return _EXPECTED.get(error["type"].partition("_")[0])


def _instead(node: Node, wanted: list[str]) -> str:
    if isinstance(node, Items):
        return ", not a list"
    if "a list" in wanted:
        return "; start each entry with '- ', or put them in [ ]"
    return ", not a mapping" if isinstance(node, Table) else ""


def _words(quoted: str) -> list[str]:
    return [text or number for text, number in re.findall(r"'([^']*)'|(\d+)", quoted)]


def _cause(error: ErrorDetails, place: _Place) -> str:
    kind, context = error["type"], error.get("ctx", {})
    if kind in ("value_error", "assertion_error"):
        return str(context["error"])
    if kind in ("enum", "literal_error"):
        choices = _words(context["expected"])
        if error["loc"][-1:] == ("[key]",):
            return not_one_of("key", str(error["input"]), choices)
        keys = [part for part in place.route if isinstance(part, str)]
        if isinstance(place.node, Scalar) and keys:
            return not_one_of(shown_key(keys[-1]), place.node.text, choices)
        return f"{place.name} must be {listed(choices)}{_instead(place.node, [])}"
    for bound, words in _BOUNDS.items():
        if bound in context:
            return f"{place.name} must be {words} {context[bound]}"
    if kind.endswith("too_short"):
        least = context["min_length"]
        return f"{place.name} is empty" if least == 1 else f"{place.name} is too short: the least is {least}"
    if kind.endswith("too_long"):
        return f"{place.name} is too long: the most is {context['max_length']}"
    if kind == "string_pattern_mismatch":
        return f"{place.name} must match the pattern {context['pattern']}"
    if kind == "url_scheme":
        return f"{place.name} must be a URL that starts with {listed(_words(context['expected_schemes']))}"
    return f"{place.name} {re.sub(r'^(Input|Value) should', 'must', error['msg'])}"


def _unknown_key(place: _Place, shaper: Coercer) -> Mistake:
    key = str(place.route[-1])
    model = shaper.models.get(place.route[:-1])
    valid = list(fields_of(model)) if model else []
    near = did_you_mean(re.split("[:=]", key)[0][:64], valid)
    hint = near or (f"; the keys here are {', '.join(valid)}" if valid else "")
    meant = next((name for name in valid if f"'{name}'" in near), None)
    return Mistake(place.route, place.line, f"unknown key '{shown_key(key)}'{hint}", meant)


def _unknown_type(error: ErrorDetails, place: _Place, table: Table) -> Mistake:
    context = error.get("ctx", {})
    key = (_words(context["discriminator"]) or ["type"])[-1]
    if key not in table.entries or "expected_tags" not in context:
        return Mistake(place.route, place.line, f"the key '{key}' is missing")
    entry = table.entries[key]
    word = entry.node.text if isinstance(entry.node, Scalar) else ""
    return Mistake((*place.route, key), entry.line, not_one_of(key, word, _words(context["expected_tags"])))
