"""Stores the position in the kernel log and the events that the controller has not acknowledged, in one file.

Events are aggregated while they wait. Before its first post an event is *sealed* and saved, and its id and count never
change again. So a resend after a lost reply or a crash is exactly the same event. If the file cannot be read, the spool
starts empty. If it cannot be written, the events wait in memory.
"""

import os
import threading
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import field
from msgspec.structs import replace

from healthguard.adapters.sources.kernel_log import LogPosition
from healthguard.agent.event_aggregation import EventAggregator
from healthguard.agent.files import SidecarFile, replace_file
from healthguard.agent.logs import ErrorLog, log
from healthguard.config.files import read_bytes
from healthguard.model.errors import UserError
from healthguard.model.report import Event

FILE = "spool.json"
VERSION = 1
_MAX_BYTES = 16 * 2**20


class _Saved(msgspec.Struct):
    version: int = field(name="version")
    boot_id: str = field(default="", name="boot_id")
    """The boot of those events that have no `boot_id` of their own."""
    place: LogPosition = field(default_factory=LogPosition, name="place")
    sealed: list[Event] = field(default_factory=list, name="sealed")
    waiting: list[Event] = field(default_factory=list, name="waiting")


def _load(path: Path, sidecar: SidecarFile) -> _Saved:
    try:
        if os.path.exists(path):
            saved = msgspec.json.decode(sidecar.read(read_bytes(path, _MAX_BYTES), _MAX_BYTES), type=_Saved)
            if saved.version != VERSION:
                raise ValueError(f"its version is {saved.version}, not {VERSION}")
            if not all(0 <= cursor.offset < 2**62 for cursor in saved.place.cursors):
                raise ValueError("an offset is out of range")
            return saved
    except (UserError, ValueError, RecursionError, msgspec.DecodeError) as error:
        log.warning("cannot use %s, so the kernel log is read from its start: %s", path, error)
    return _Saved(VERSION)


class Spool:
    """The log's reader adds events, and the sender takes them. It is thread-safe, and `add` does no I/O."""

    def __init__(self, folder: Path, boot_id: str) -> None:
        self._path, self._boot_id = folder / FILE, boot_id
        self._sidecar = SidecarFile(self._path.with_suffix(".latest"))
        saved = _load(self._path, self._sidecar)
        if saved.boot_id != boot_id:
            for event in saved.sealed + saved.waiting:
                event.boot_id = event.boot_id or saved.boot_id or "unknown"
        self.place = saved.place
        self._sealed, self._waiting = saved.sealed, EventAggregator(saved.waiting)
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._written, self._synced = b"", False
        self._sidecar_in_use = True
        self._errors = ErrorLog(f"saving {self._path}")

    def __bool__(self) -> bool:
        return bool(self._sealed or self._waiting.events)

    def unsent(self) -> list[Event]:
        with self._lock:
            return [*self._sealed, *self._waiting.events.values()]

    def waiting(self) -> set[Hashable]:
        """The aggregation keys of the events that are not sealed yet."""
        with self._lock:
            return set(self._waiting.events)

    def add(self, events: EventAggregator, place: LogPosition | None = None) -> None:
        with self._lock:
            self._waiting.merge(events)
            self.place = place or self.place

    def take(self, limit: int) -> list[Event]:
        """The next events to post. They stay until they are acknowledged."""
        with self._lock:
            sealing = None if self._sealed or not self._waiting.events else self._waiting
            if sealing:
                self._sealed, self._waiting = list(sealing.events.values()), EventAggregator()
            taken = [replace(event) for event in self._sealed[:limit]]
        if sealing:
            self.save(sync=False)
            if sealing.dropped:
                log.warning("the spool was full, and %d of the mildest events were dropped", sealing.dropped)
        return taken

    def acknowledge(self, count: int) -> None:
        with self._lock:
            del self._sealed[:count]

    def save(self, sync: bool = True) -> None:
        """Without `sync`, the data survives a crash of the agent but may not survive a power cut."""
        with self._writing:
            with self._lock:
                waiting = list(self._waiting.events.values())
                data = msgspec.json.encode(_Saved(VERSION, self._boot_id, self.place, self._sealed, waiting))
            if data == self._written and not self._sidecar_in_use and (self._synced or not sync):
                return
            if self._written and not sync:
                with suppress(OSError):
                    self._sidecar_in_use = True
                    self._sidecar.write(self._written, data)
                    return
            try:
                replace_file(self._path, data, sync)
            except OSError as error:
                self._errors.update(f"{error.strerror}; events wait in memory")
            else:
                self._written, self._synced = data, sync
                self._errors.update(None)
                with suppress(OSError):
                    # Empty the sidecar. It would be used again if the base file ever had the same content as before.
                    self._sidecar.write(b"", b"")
                    self._sidecar_in_use = False
