"""Describes JSON documents by their wire names, with no name of a class or an attribute."""

import msgspec
from msgspec import inspect as types

_LISTS = (types.ListType, types.SetType, types.FrozenSetType, types.VarTupleType)


def describe_types(stored_types):
    """For each path in each document: its JSON types, its allowed values, and `required` or its default."""
    found = {}
    for name, stored_type in stored_types.items():
        for path, fact in _facts(types.type_info(stored_type), name):
            found.setdefault(path, []).append(fact)
    return found


def _facts(kind, path):
    if isinstance(kind, types.Metadata):
        yield from _facts(kind.type, path)
    elif isinstance(kind, types.UnionType):
        for member in kind.types:
            yield from _facts(member, path)
    elif isinstance(kind, types.StructType):
        path += f"({kind.tag_field}={kind.tag})" if kind.tag else ""
        yield path, "array" if kind.array_like else "object"
        for field in kind.fields:
            yield f"{path}.{field.encode_name}", _default(field)
            yield from _facts(field.type, f"{path}.{field.encode_name}")
    elif isinstance(kind, _LISTS):
        yield from _facts(kind.item_type, f"{path}[]")
    elif isinstance(kind, types.TupleType):
        for index, item in enumerate(kind.item_types):
            yield from _facts(item, f"{path}[{index}]")
    elif isinstance(kind, types.DictType):
        yield from _facts(kind.value_type, f"{path}.*")
    elif isinstance(kind, types.EnumType):
        yield from ((path, f"value {member.value}") for member in kind.cls)
    elif isinstance(kind, types.LiteralType):
        yield from ((path, f"value {value}") for value in kind.values)
    elif isinstance(kind, types.CustomType):
        yield path, "float" if issubclass(kind.cls, float) else "custom"
    else:
        yield path, type(kind).__name__.removesuffix("Type").lower()


def _default(field):
    if field.required:
        return "required"
    value = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    if isinstance(value, msgspec.Struct):
        return "default object"
    # 0 and 0.0 are one default.
    if value is msgspec.NODEFAULT:
        return "default unset"
    return f"default {value:g}" if isinstance(value, float) else f"default {msgspec.json.encode(value).decode()}"


def leaves(value, path=()):
    """Yields the path and the value of each number, string, flag, null and empty container."""
    if value and isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def key_paths(value):
    """Such as `.nodes[].opened number`. Each level is listed. A null has no type."""
    names = {dict: "object", list: "list", str: "string", bool: "flag", int: "number", float: "number"}

    def walk(value, path):
        yield path if value is None else f"{path} {names[type(value)]}"
        if isinstance(value, dict):
            for key, item in value.items():
                yield from walk(item, f"{path}.{key}")
        elif isinstance(value, list):
            for item in value:
                yield from walk(item, f"{path}[]")

    found = set(walk(value, ""))
    return sorted(found - {path.rpartition(" ")[0] for path in found} - {" object"})


def missing_paths(released, today):
    """A key that was null may have any type today."""
    return sorted(set(released) - set(today) - {path.rpartition(" ")[0] for path in today})
