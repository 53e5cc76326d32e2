"""The place in the log and the events that the controller has yet to acknowledge, together in one file.

Events are folded while they wait. Before its first post an event is *sealed* and saved: its id and count never change
again, so a resend after a lost reply or a crash is the very same event. A file that cannot be read counts as empty,
and one that cannot be written leaves the events in memory.
"""

import os
import threading
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from healthguard.adapters.sources.kernel_follow import Place
from healthguard.agent.event_aggregation import Folded
from healthguard.agent.logs import Trouble, log
from healthguard.agent.sidecar_file import SidecarFile
from healthguard.config.files import read_bytes
from healthguard.model.errors import UserError
from healthguard.model.report import Event

FILE = "spool.json"
VERSION = 1
_MAX_BYTES = 16 * 2**20


class _Saved(msgspec.Struct):
    version: int
    boot_id: str = ""
    """The boot of the events that name none."""
    place: Place = msgspec.field(default_factory=Place)
    sealed: list[Event] = []
    waiting: list[Event] = []


def _load(path: Path, overlay: SidecarFile) -> _Saved:
    try:
        if os.path.exists(path):
            saved = msgspec.json.decode(overlay.read(read_bytes(path, _MAX_BYTES), _MAX_BYTES), type=_Saved)
            if saved.version != VERSION:
                raise ValueError(f"its version is {saved.version}, not {VERSION}")
            if not all(0 <= cursor.offset < 2**62 for cursor in saved.place.cursors):
                raise ValueError("an offset is out of range")
            return saved
    except (UserError, ValueError, RecursionError, msgspec.DecodeError) as error:
        log.warning("cannot use %s, so the kernel log is read from its start: %s", path, error)
    return _Saved(VERSION)


class Spool:
    """Safe to call from several threads. Adding never waits for the disk."""

    def __init__(self, folder: Path, boot_id: str) -> None:
        self._path, self._boot_id = folder / FILE, boot_id
        self._overlay = SidecarFile(self._path.with_suffix(".latest"))
        saved = _load(self._path, self._overlay)
        if saved.boot_id != boot_id:
            for event in saved.sealed + saved.waiting:
                event.boot_id = event.boot_id or saved.boot_id or "unknown"
        self.place = saved.place
        self._sealed, self._waiting = saved.sealed, Folded(saved.waiting)
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._written, self._synced = b"", False
        self._overlaid = True
        self._trouble = Trouble(f"saving {self._path}")

    def __bool__(self) -> bool:
        return bool(self._sealed or self._waiting.events)

    def unsent(self) -> list[Event]:
        with self._lock:
            return [*self._sealed, *self._waiting.events.values()]

    def waiting(self) -> set[Hashable]:
        """The likenesses of the events that are not sealed yet."""
        with self._lock:
            return set(self._waiting.events)

    def add(self, events: Folded, place: Place | None = None) -> None:
        with self._lock:
            self._waiting.absorb(events)
            self.place = place or self.place

    def take(self, limit: int) -> list[Event]:
        """The next events to post. They stay until they are acknowledged."""
        with self._lock:
            sealing = None if self._sealed or not self._waiting.events else self._waiting
            if sealing:
                self._sealed, self._waiting = list(sealing.events.values()), Folded()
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
        """Without `sync`, the file outlives the agent but perhaps not a power cut."""
        with self._writing:
            with self._lock:
                waiting = list(self._waiting.events.values())
                data = msgspec.json.encode(_Saved(VERSION, self._boot_id, self.place, self._sealed, waiting))
            if data == self._written and not self._overlaid and (self._synced or not sync):
                return
            if self._written and not sync:
                with suppress(OSError):
                    self._overlaid = True
                    self._overlay.write(self._written, data)
                    return
            draft = self._path.with_suffix(".new")
            try:
                with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                    file.write(data)
                    file.flush()
                    if sync:
                        os.fsync(file.fileno())
                draft.replace(self._path)
            except OSError as error:
                self._trouble.note(f"{error.strerror}; events wait in memory")
            else:
                self._written, self._synced = data, sync
                self._trouble.note(None)
                with suppress(OSError):
                    # It would count again if the file came back to the same content.
                    self._overlay.write(b"", b"")
                    self._overlaid = False
