"""Turns a YAML tree into plain data, guided by the types of the model that will check it.

YAML alone cannot know that a label's `1.10` is text, or that `Page` is the severity `page`; the model's annotations
can. The only error that is found here is a key without a value.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from healthguard.yamlconf.fields import Section
from healthguard.yamlconf.tree import YamlEntry, YamlList, YamlMapping, YamlNode, YamlScalar

KeyPath = tuple[str | int, ...]
"""The keys and indexes that lead to a value."""


@cache
def fields_of(model: type[BaseModel]) -> Mapping[str, FieldInfo]:
    """A model's fields, by the key that a file uses."""
    return {
        info.validation_alias if isinstance(info.validation_alias, str) else name: info
        for name, info in model.model_fields.items()
    }


def _allowed_types(annotation: Any) -> list[Any]:
    """The types that an annotation allows, with unions flattened and metadata dropped."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _allowed_types(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [one_type for member in get_args(annotation) for one_type in _allowed_types(member)]
    return [annotation]


def _is(one_type: Any, *bases: type) -> bool:
    kind = get_origin(one_type) or one_type
    return isinstance(kind, type) and issubclass(kind, bases)


def _item_types(types: list[Any]) -> list[Any]:
    """The types of the items, for those of the types that are lists."""
    lists = [one_type for one_type in types if _is(one_type, Sequence, Set) and get_args(one_type)]
    return [member for one_type in lists for member in _allowed_types(get_args(one_type)[0])]


def _choices(types: list[Any]) -> dict[str, Any]:
    """The fixed values that the types allow, by their lower-case text."""
    values = [value for one_type in types if get_origin(one_type) is Literal for value in get_args(one_type)]
    values += [member.value for one_type in types if _is(one_type, Enum) for member in one_type]
    return {str(value).lower(): value for value in values}


def _scalar(node: YamlScalar, types: list[Any]) -> Any:
    value = node.value
    if value is None or Any in types:
        return value
    choices = _choices(types)
    if node.text.strip().lower() in choices and str not in types:
        return choices[node.text.strip().lower()]
    if type(value) in types or (type(value) is int and float in types):
        return value
    return node.text


def _model_for(table: YamlMapping, types: list[Any]) -> tuple[type[BaseModel] | None, bool]:
    """The model that a mapping is meant to be, and whether a key such as `type` chose it among several."""
    models = [one_type for one_type in types if _is(one_type, BaseModel)]
    if len(models) == 1:
        tag = table.entries.get("type")
        if tag and isinstance(tag.node, YamlScalar) and issubclass(models[0], Section):
            return models[0].for_type(tag.node.text), False
        return models[0], False
    for key, entry in table.entries.items():
        tags = [_choices(_allowed_types(info.annotation)) if (info := fields_of(m).get(key)) else {} for m in models]
        if all(tags) and isinstance(entry.node, YamlScalar):
            named = [model for model, tag in zip(models, tags, strict=True) if entry.node.text.strip().lower() in tag]
            if len(named) == 1:
                return named[0], True
    return None, False


@dataclass
class Coercer:
    """Converts one tree, and remembers which model each mapping is, for the error messages."""

    models: dict[KeyPath, type[BaseModel]] = field(default_factory=dict)
    tagged: set[KeyPath] = field(default_factory=set)
    """The mappings that are one member of a tagged union."""
    blanks: list[tuple[KeyPath, int]] = field(default_factory=list)
    """Optional keys with nothing after the colon, and their lines. A blank `match:` must not mean every node."""

    def coerce(self, node: YamlNode, types: list[Any], path: KeyPath = ()) -> Any:
        if isinstance(node, YamlList):
            members = _item_types(types) or [Any]
            return [self.coerce(item, members, (*path, index)) for index, item in enumerate(node.items)]
        types = types + _item_types(types)
        if isinstance(node, YamlScalar):
            return _scalar(node, types)
        model, tagged = _model_for(node, types)
        if model is None:
            return self._mapping(node, types, path)
        self.models[path] = model
        if tagged:
            self.tagged.add(path)
        return self._section(node, model, path)

    def _mapping(self, table: YamlMapping, types: list[Any], path: KeyPath) -> dict[Any, Any]:
        typed = [get_args(one_type) for one_type in types if _is(one_type, Mapping) and get_args(one_type)]
        keys, values = map(_allowed_types, typed[0] if typed else (str, Any))
        choices = _choices(keys)
        data = {}
        for key, entry in table.entries.items():
            clean = choices.get(key.lower(), key)
            # Two spellings of one key must not hide each other: one stays as it is, for the model to refuse.
            clash = clean in data or (clean != key and clean in table.entries)
            data[key if clash else clean] = self.coerce(entry.node, values, (*path, key))
        return data

    def _section(self, table: YamlMapping, model: type[BaseModel], path: KeyPath) -> dict[str, Any]:
        fields = fields_of(model)
        data = {}
        for key, entry in table.entries.items():
            info = fields.get(key)
            types = _allowed_types(info.annotation) if info else [Any]
            if info and not info.is_required() and self._keeps_default((*path, key), entry, types):
                continue
            data[key] = self.coerce(entry.node, types, (*path, key))
        return data

    def _keeps_default(self, path: KeyPath, entry: YamlEntry, types: list[Any]) -> bool:
        """Whether the key is a list or section with nothing in it, as when its lines are commented out."""
        if not isinstance(entry.node, YamlScalar) or entry.node.value is not None:
            return False
        if NoneType in types:
            if not entry.node.text:
                self.blanks.append((path, entry.line))
            return False
        return bool(_item_types(types)) or any(_is(one_type, Mapping, BaseModel) for one_type in types)
