"""Queues the lines of the recording, and has a thread of its own compress and write them.

The event loop only encodes a line and appends it to a bounded queue. What finds no room there, or on the disk, is
dropped and counted. A new file is begun after any loss, so that a reader knows of the gap.
"""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import structlog
from msgspec.structs import replace

from healthguard.controller.recording.files import RotatingWriter
from healthguard.model.allocations import Allocation
from healthguard.model.recording import VERSION, Began, Entry, Header, Held, JobsUnread, Listed, Note, Tick, Unlisted

log = structlog.get_logger()

MAX_QUEUED = 64 * 2**20
WRITE_EVERY = 1.0
TICK_EVERY = 5.0
LAST_WRITE = 2.0
"""How long a stop waits for the disk."""

_encode = msgspec.json.encode


class RecordedState(NamedTuple):
    """What schedulers have last said. They say it once, so each file repeats it."""

    listed: dict[tuple[str, str], Listed]
    held: dict[str, dict[str, tuple[Allocation, ...]]]
    """By scheduler whose jobs can be read, and node."""

    def follow(self, entry: Entry) -> None:
        if isinstance(entry, Listed):
            self.listed[entry.scheduler, entry.name] = entry
        elif isinstance(entry, Unlisted):
            self.listed.pop((entry.scheduler, entry.name), None)
        elif isinstance(entry, JobsUnread):
            self.held.pop(entry.scheduler, None)
        elif isinstance(entry, Held) and entry.complete:
            self.held[entry.scheduler] = dict(entry.nodes)
        elif isinstance(entry, Held) and entry.scheduler in self.held:
            self.held[entry.scheduler].update(entry.nodes)

    def copy(self) -> "RecordedState":
        return RecordedState(dict(self.listed), {name: dict(nodes) for name, nodes in self.held.items()})

    def notes(self, now: float) -> list[Note]:
        held = [Held(now, name, {k: v for k, v in nodes.items() if v}, True) for name, nodes in self.held.items()]
        return [*(replace(one, time=now) for one in self.listed.values()), *held]


class Recorder:
    def __init__(self, reel: RotatingWriter, cluster: str, schedulers: Sequence[str] = ()) -> None:
        self.reel, self._cluster, self._schedulers = reel, cluster, tuple(schedulers)
        self.standing = RecordedState({}, {})
        self.written = self.dropped = 0
        self.error: str | None = None
        self._lock = threading.Lock()
        """Never held while the disk is used."""
        self._lines: list[bytes] = []
        self._queued = 0
        self._first = self._last = 0.0
        self._overflowed = False
        self._before = self.standing.copy()
        """As it was before the first of the queued lines."""
        self._began: Began | None = Began.START
        self._stopping = threading.Event()
        # A daemon, so that a hung disk cannot keep the process from ending.
        self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)

    def add(self, entry: Entry) -> None:
        """It has its time. Never raises, and never waits for the disk."""
        try:
            line = None if self._overflowed else _encode(entry)
        except (ValueError, TypeError, OverflowError):
            line = None
        with self._lock:
            self.standing.follow(entry)
            self._overflowed |= self._queued >= MAX_QUEUED
            if line is None or self._overflowed:
                self.dropped += 1
                return
            self._last = entry.time or self._last
            if not self._lines:
                self._first = self._last
            self._lines.append(line)
            self._queued += len(line)

    def tick(self, now: float, every: float = TICK_EVERY) -> None:
        if now - self._last >= every and not self._overflowed:
            self.add(Tick(now))

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(LAST_WRITE)

    def _run(self) -> None:
        while not self._stopping.wait(WRITE_EVERY):
            self.flush()
        self.flush()
        self.reel.close()

    def flush(self) -> None:
        """Writes what is queued. This is the thread's work."""
        with self._lock:
            lines, first, last, overflowed, before = (
                self._lines,
                self._first,
                self._last,
                self._overflowed,
                self._before,
            )
            self._lines, self._queued, self._overflowed, self._before = [], 0, False, self.standing.copy()
        if not lines:
            return
        try:
            head: list[Note] = []
            if self._began or self.reel.is_due(first):
                self.reel.begin(first)
                header = Header(first, VERSION, self._cluster, self._began or Began.ROTATION, self._schedulers)
                head = [header, *before.notes(first)]
            self.reel.write(b"\n".join([*map(_encode, head), *lines, b""]), last)
        except Exception as error:
            self.reel.close(whole=False)
            with self._lock:
                self.dropped += len(lines)
            self._lost(getattr(error, "strerror", None) or repr(error))
            return
        self.written += len(lines)
        self._began = None
        if overflowed:
            self._lost("the disk does not keep up")
        elif self.error:
            log.info("recording again", dropped=self.dropped)
            self.error = None

    def _lost(self, cause: str) -> None:
        if cause != self.error:
            log.warning("reports are not being recorded", folder=str(self.reel.folder), cause=cause)
        self.error, self._began = cause, self._began or Began.LOSS
