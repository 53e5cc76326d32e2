"""Collects what the core has changed since its last decision, and makes each piece of work all or nothing."""

from collections.abc import Callable, Iterator, KeysView, Mapping, MutableMapping
from types import MappingProxyType
from typing import Any, Generic, ParamSpec, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from healthguard.core.decision import Escalation, JudgedEvent
from healthguard.core.undo import UndoDict, UndoList, UndoLog, refill_struct
from healthguard.model.findings import Finding
from healthguard.model.messages import Delivery
from healthguard.model.records import Changes, RecordKind, Snapshot

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound=Struct)

_encode = msgspec.json.encode
_COPIER = msgspec.json.Decoder(tuple[dict[str, Finding], list[Delivery]])


class ChangeSet:
    """Owns the transactions, and all that waits for the next decision: records, findings, messages and log lines.

    `Core` makes one, and gives it to each of its parts. The parts add to it, and only `Core` takes from it.
    """

    def __init__(self, stored: Snapshot | None = None) -> None:
        """Without `stored` there is no database: no record is encoded, and nothing is undone after an exception."""
        self.has_store = stored is not None
        self.stored = stored or Snapshot()
        """What the database held at the start. `finish_restoring` empties it."""
        self.undo = undo = UndoLog()
        self.findings = UndoDict[str, Finding](undo)
        """The findings to store, by id."""
        self.deliveries = UndoList[Delivery](undo)
        self.remediation_log = UndoList[tuple[str, str]](undo)
        self.unrouted = UndoList[Finding](undo)
        self.escalations = UndoList[Escalation](undo)
        self.events = UndoList[JudgedEvent](undo)
        self._records = UndoDict[tuple[RecordKind, str], Struct | bytes | None](undo)
        self._tables: list[RecordTable[Any]] = []

    def finish_restoring(self) -> None:
        """Call it before the first transaction. Without it, a record that a constructor used could not be put back."""
        self._collect()
        self.stored = Snapshot()

    def run(self, work: Callable[P, R], *arguments: P.args, **keywords: P.kwargs) -> R:
        """Calls `work` as one transaction. If it raises, all that it changed is put back."""
        undo = self.undo
        if not self.has_store or undo.is_open:
            return work(*arguments, **keywords)
        undo.is_open = True
        try:
            result = work(*arguments, **keywords)
            if undo.entries:
                self._collect()
            return result
        except BaseException:
            undo.roll_back()
            raise
        finally:
            undo.is_open = False
            undo.entries.clear()
            undo.saved.clear()

    def table(self, kind: RecordKind, record_type: type[S]) -> "RecordTable[S]":
        """The stored records of one kind, for their one owner."""
        self._tables.append(RecordTable(self, kind, record_type))
        return self._tables[-1]

    def put(self, kind: RecordKind, key: str, record: Struct | bytes | None) -> None:
        """Stores a record that is in no table; None deletes it. A Struct is encoded when the decision is made."""
        if self.has_store:
            self._records[kind, key] = record

    def _collect(self) -> None:
        for table in self._tables:
            if table.used:
                table.collect()

    def take(self) -> Changes:
        """Empties the records, findings and messages into a copy, which later changes to the core do not affect."""
        self._collect()
        changes = Changes()
        if self._records:
            changes.records = {
                key: _encode(one) if isinstance(one, Struct) else one for key, one in self._records.items()
            }
            self._records.clear()
        if self.findings or self.deliveries:
            changes.findings, changes.deliveries = _COPIER.decode(_encode((self.findings, self.deliveries.take())))
            self.findings.clear()
        return changes


class RecordTable(MutableMapping[str, S], Generic[S]):
    """The records of one kind, by key. Its owner changes them in place, and need not say so.

    The table notes each record that it hands out. When the transaction ends, it stores those whose JSON differs, or
    puts them back after an exception. So get a record from the table in each transaction that changes it; do not keep
    it from an earlier one. Code that only reads should use `view`, which notes nothing.
    """

    def __init__(self, changes: ChangeSet, kind: RecordKind, record_type: type[S]) -> None:
        self._changes, self._kind = changes, kind
        self._decode = msgspec.json.Decoder(record_type).decode
        self._json = UndoDict(changes.undo, changes.stored.records.get(kind, {}))
        """Each record as it was when the last transaction ended."""
        self._records = {key: self._decode(text) for key, text in self._json.items()}
        self.view: Mapping[str, S] = MappingProxyType(self._records)
        self.used: set[str] = set()
        """The keys of the records that were handed out in this transaction."""

    def _use(self, key: str) -> None:
        changes = self._changes
        if changes.has_store and key not in self.used:
            # Outside a transaction this logs nothing, and the record is stored with the next one.
            changes.undo.add(self._put_back, key, self._records.get(key), self._json.get(key))
            self.used.add(key)

    def _put_back(self, key: str, record: S | None, text: bytes | None) -> None:
        self.used.discard(key)
        if record is None or text is None:
            self._records.pop(key, None)
        else:
            self._records[key] = record
            if not record.__struct_config__.frozen:
                refill_struct(record, astuple(self._decode(text)))

    def collect(self) -> None:
        """Hands the records that have changed to the change set."""
        for key in self.used:
            record = self._records.get(key)
            text = None if record is None else _encode(record)
            if text != self._json.get(key):
                self._changes.put(self._kind, key, text)
                if text is None:
                    del self._json[key]
                else:
                    self._json[key] = text
        self._changes.undo.save(self.used)
        self.used.clear()

    def __getitem__(self, key: str) -> S:
        record = self._records[key]
        self._use(key)
        return record

    def find(self, key: str) -> S | None:
        """As `get`, but faster when there is no such record."""
        return self[key] if key in self._records else None

    def __setitem__(self, key: str, record: S) -> None:
        self._use(key)
        self._records[key] = record

    def __delitem__(self, key: str) -> None:
        self._use(key)
        del self._records[key]

    def __contains__(self, key: object) -> bool:
        return key in self._records

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def keys(self) -> KeysView[str]:
        return self._records.keys()
