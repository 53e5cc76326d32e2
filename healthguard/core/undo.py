"""An undo log, and the containers that write to it.

The core changes its state in place. While a transaction is open, each change also logs how to take it back, so that an
exception can put everything back as it was. The cost follows the number of changes, not the size of the fleet.

State that a transaction may change must be kept in one of these:

- an attribute of an `Undoable` object;
- an `UndoDict`, `UndoSet` or `UndoList` whose values are immutable, or are undoable themselves;
- a `RecordTable` (see changes.py);
- anything else, if its owner calls `UndoLog.save`, `save_attributes` or `add` before changing it.

tests/core/test_atomicity.py finds state that is kept in none of them.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from msgspec import Struct

K = TypeVar("K")
V = TypeVar("V")
_MISSING: Any = object()


class UndoLog:
    """How to take back each change of the open transaction. `ChangeSet` opens and ends the transactions."""

    def __init__(self) -> None:
        self.is_open = False
        self.entries: list[tuple[Any, ...]] = []
        """Each is a function, followed by its arguments."""
        self.saved: dict[int, object] = {}
        """What `save` has already copied, by id. It keeps the objects alive, so that no id is used twice."""

    def add(self, undo: Callable[..., object], *arguments: object) -> None:
        """After an exception, `undo(*arguments)` is called. The latest entry is undone first."""
        if self.is_open:
            self.entries.append((undo, *arguments))

    def save(self, value: object, deep: bool = False) -> None:
        """Remembers the present content of a dict, set, list or Struct. With `deep`, also of those inside it."""
        if not self.is_open or id(value) in self.saved:
            return
        inside: Iterable[object]
        if isinstance(value, dict):
            self.entries.append((_refill_dict, value, dict(value)))
            inside = value.values()
        elif isinstance(value, list):
            self.entries.append((list.__setitem__, value, slice(None), list(value)))
            inside = value
        elif isinstance(value, set):
            self.entries.append((_refill_set, value, set(value)))
            inside = ()
        elif isinstance(value, Struct) and not value.__struct_config__.frozen:
            inside = [getattr(value, name) for name in value.__struct_fields__]
            self.entries.append((refill_struct, value, inside))
        else:
            return
        self.saved[id(value)] = value
        for part in inside if deep else ():
            if isinstance(part, dict | list | set | Struct):
                self.save(part, deep)

    def save_attributes(self, target: object, *names: str) -> None:
        """Remembers the present values of some attributes, for an object that is too hot to be `Undoable`."""
        if self.is_open:
            self.entries += [(setattr, target, name, getattr(target, name)) for name in names]

    def set_attributes(self, target: object, values: Mapping[str, object]) -> None:
        """Remembers the present values of some attributes, and then sets them."""
        for name, value in values.items():
            if self.is_open:
                self.entries.append((setattr, target, name, getattr(target, name)))
            setattr(target, name, value)

    def roll_back(self) -> None:
        self.is_open = False
        for undo, *arguments in reversed(self.entries):
            undo(*arguments)


def _refill_dict(target: dict[K, V], content: dict[K, V]) -> None:
    dict.clear(target)
    dict.update(target, content)


def _refill_set(target: set[K], content: set[K]) -> None:
    set.clear(target)
    set.update(target, content)


def refill_struct(target: Struct, values: Iterable[object]) -> None:
    for name, value in zip(target.__struct_fields__, values, strict=True):
        setattr(target, name, value)


class Undoable:
    """An object whose attributes are put back after an exception."""

    _undo: UndoLog

    def __init__(self, undo: UndoLog) -> None:
        vars(self)["_undo"] = undo

    def _set_attribute(self, name: str, value: object) -> None:
        before = getattr(self, name, _MISSING)
        if self._undo.is_open and before is not _MISSING and before is not value:
            self._undo.entries.append((object.__setattr__, self, name, before))
        object.__setattr__(self, name, value)

    # Assigned under another name, because mypy stops checking attribute names in a class that defines __setattr__.
    vars()["__setattr__"] = _set_attribute


def _saving_first(*methods: str) -> Callable[[type[V]], type[V]]:
    """Makes these methods of a container copy all of it to the undo log before they change it."""

    def wrap(original: Callable[..., object]) -> Callable[..., object]:
        def method(self: Any, *arguments: object, **keywords: object) -> object:
            self._undo.save(self)
            return original(self, *arguments, **keywords)

        return method

    def decorate(container: type[V]) -> type[V]:
        for name in methods:
            setattr(container, name, wrap(getattr(container, name)))
        return container

    return decorate


@_saving_first("clear", "popitem", "update", "__ior__")
class UndoDict(dict[K, V], Generic[K, V]):
    """A key that is put back goes to the end, so do not rely on the order of the keys after an exception."""

    __slots__ = ("_undo",)

    def __init__(self, undo: UndoLog, content: Mapping[K, V] | Iterable[tuple[K, V]] = ()) -> None:
        super().__init__(content)
        self._undo = undo

    def __setitem__(self, key: K, value: V) -> None:
        if self._undo.is_open and (before := self.get(key, _MISSING)) is not value:
            absent = before is _MISSING
            self._undo.entries.append((dict.pop, self, key, None) if absent else (dict.__setitem__, self, key, before))
        dict.__setitem__(self, key, value)

    def __delitem__(self, key: K) -> None:
        self.pop(key)

    def pop(self, key: K, *default: Any) -> Any:
        if self._undo.is_open and key in self:
            self._undo.entries.append((dict.__setitem__, self, key, self[key]))
        return dict.pop(self, key, *default)

    def setdefault(self, key: K, default: V = _MISSING) -> V:
        if key not in self:
            self[key] = default
        return self[key]


@_saving_first(
    *("clear", "pop", "remove", "difference_update", "intersection_update", "symmetric_difference_update"),
    *("__ior__", "__iand__", "__isub__", "__ixor__"),
)
class UndoSet(set[K], Generic[K]):
    __slots__ = ("_undo",)

    def __init__(self, undo: UndoLog, content: Iterable[K] = ()) -> None:
        super().__init__(content)
        self._undo = undo

    def add(self, member: K) -> None:
        if self._undo.is_open and member not in self:
            self._undo.entries.append((set.discard, self, member))
        set.add(self, member)

    def discard(self, member: object) -> None:
        if self._undo.is_open and member in self:
            self._undo.entries.append((set.add, self, member))
        set.discard(self, member)

    def update(self, *others: Iterable[K]) -> None:
        for other in others:
            for member in other:
                self.add(member)

    def put(self, member: K, belongs: bool) -> None:
        """Adds the member if it belongs, and removes it otherwise."""
        if belongs != (member in self):
            (self.add if belongs else self.discard)(member)

    def take(self) -> set[K]:
        """Empties the set, and returns what it held."""
        members = set(self)
        if members:
            self.clear()
        return members


@_saving_first(
    *("append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"),
    *("__setitem__", "__delitem__", "__iadd__"),
)
class UndoList(list[V], Generic[V]):
    """`heapq` changes a list without calling its methods, so it cannot be used on this one. `bisect.insort` can."""

    __slots__ = ("_undo",)

    def __init__(self, undo: UndoLog, content: Iterable[V] = ()) -> None:
        super().__init__(content)
        self._undo = undo

    def take(self) -> list[V]:
        """Empties the list, and returns what it held."""
        members = list(self)
        if members:
            self.clear()
        return members
