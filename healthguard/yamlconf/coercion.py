"""A YAML tree to plain data, read in the light of the model that will check it.

YAML alone cannot know that a label's `1.10` is text, or that `Page` is the severity `page`; the model's annotations
can. Nothing is judged here except keys that were left blank.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from healthguard.yamlconf.fields import Section
from healthguard.yamlconf.tree import Entry, Items, Node, Scalar, Table

Route = tuple[str | int, ...]
"""The keys and indexes that lead to a value."""


def fields_of(model: type[BaseModel]) -> dict[str, FieldInfo]:
    """A model's fields, by the key that a file uses."""
    return {
        info.validation_alias if isinstance(info.validation_alias, str) else name: info
        for name, info in model.model_fields.items()
    }


def _options(annotation: Any) -> list[Any]:
    """The types that an annotation allows, with unions flattened and metadata dropped."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _options(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [option for member in get_args(annotation) for option in _options(member)]
    return [annotation]


def _is(option: Any, *bases: type) -> bool:
    kind = get_origin(option) or option
    return isinstance(kind, type) and issubclass(kind, bases)


def _members(options: list[Any]) -> list[Any]:
    """What the lists among the options hold."""
    lists = [option for option in options if _is(option, Sequence, Set) and get_args(option)]
    return [member for option in lists for member in _options(get_args(option)[0])]


def _choices(options: list[Any]) -> dict[str, Any]:
    """The options' fixed values, by their lower-case text."""
    values = [value for option in options if get_origin(option) is Literal for value in get_args(option)]
    values += [member.value for option in options if _is(option, Enum) for member in option]
    return {str(value).lower(): value for value in values}


def _scalar(node: Scalar, options: list[Any]) -> Any:
    value = node.value
    if value is None or Any in options:
        return value
    choices = _choices(options)
    if node.text.strip().lower() in choices and str not in options:
        return choices[node.text.strip().lower()]
    if type(value) in options or (type(value) is int and float in options):
        return value
    return node.text


def _model_for(table: Table, options: list[Any]) -> tuple[type[BaseModel] | None, bool]:
    """The model that a mapping is meant to be, and whether a key such as `type` chose it among several."""
    models = [option for option in options if _is(option, BaseModel)]
    if len(models) == 1:
        tag = table.entries.get("type")
        if tag and isinstance(tag.node, Scalar) and issubclass(models[0], Section):
            return models[0].for_type(tag.node.text), False
        return models[0], False
    for key, entry in table.entries.items():
        tags = [_choices(_options(info.annotation)) if (info := fields_of(m).get(key)) else {} for m in models]
        if all(tags) and isinstance(entry.node, Scalar):
            named = [model for model, tag in zip(models, tags, strict=True) if entry.node.text.strip().lower() in tag]
            if len(named) == 1:
                return named[0], True
    return None, False


@dataclass
class Coercer:
    """Converts one tree, and remembers what it learnt for the error messages."""

    models: dict[Route, type[BaseModel]] = field(default_factory=dict)
    tagged: set[Route] = field(default_factory=set)
    """The mappings that are one member of a tagged union."""
    blanks: list[tuple[Route, int]] = field(default_factory=list)
    """Optional keys with nothing after the colon, and their lines. A blank `match:` must not mean every node."""

    def shape(self, node: Node, options: list[Any], route: Route = ()) -> Any:
        if isinstance(node, Items):
            members = _members(options) or [Any]
            return [self.shape(item, members, (*route, index)) for index, item in enumerate(node.items)]
        options = options + _members(options)
        if isinstance(node, Scalar):
            return _scalar(node, options)
        model, tagged = _model_for(node, options)
        if model is None:
            return self._mapping(node, options, route)
        self.models[route] = model
        if tagged:
            self.tagged.add(route)
        return self._section(node, model, route)

    def _mapping(self, table: Table, options: list[Any], route: Route) -> dict[Any, Any]:
        typed = [get_args(option) for option in options if _is(option, Mapping) and get_args(option)]
        keys, values = map(_options, typed[0] if typed else (str, Any))
        choices = _choices(keys)
        data = {}
        for key, entry in table.entries.items():
            clean = choices.get(key.lower(), key)
            # Two spellings of one key must not hide each other: the odd one is left for the model to refuse.
            clash = clean in data or (clean != key and clean in table.entries)
            data[key if clash else clean] = self.shape(entry.node, values, (*route, key))
        return data

    def _section(self, table: Table, model: type[BaseModel], route: Route) -> dict[str, Any]:
        fields = fields_of(model)
        data = {}
        for key, entry in table.entries.items():
            info = fields.get(key)
            options = _options(info.annotation) if info else [Any]
            if info and not info.is_required() and self._keeps_default((*route, key), entry, options):
                continue
            data[key] = self.shape(entry.node, options, (*route, key))
        return data

    def _keeps_default(self, route: Route, entry: Entry, options: list[Any]) -> bool:
        """Whether the key is a list or section with nothing in it, as when its lines are commented out."""
        if not isinstance(entry.node, Scalar) or entry.node.value is not None:
            return False
        if NoneType in options:
            if not entry.node.text:
                self.blanks.append((route, entry.line))
            return False
        return bool(_members(options)) or any(_is(option, Mapping, BaseModel) for option in options)
