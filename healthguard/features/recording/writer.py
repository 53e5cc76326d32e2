"""Queues the lines of the recording, and has a thread of its own compress and write them.

The event loop only encodes a line and appends it to a bounded queue. A line for which the queue or the disk has no
room is dropped and counted. A new file is begun after any loss, so that a reader knows of the gap.
"""

import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
import structlog
from msgspec.structs import replace

from healthguard.features.recording.files import RotatingFiles
from healthguard.features.recording.schema import (
    VERSION,
    AnyLine,
    FileReason,
    HeaderLine,
    JobsLine,
    JobsUnreadLine,
    ListedLine,
    NodesReadLine,
    NodesUnreadLine,
    RecordingEntry,
    TickLine,
    UnlistedLine,
)
from healthguard.model.allocations import Allocation
from healthguard.model.report import Report

log = structlog.get_logger()

MAX_QUEUED = 64 * 2**20
WRITE_EVERY = 1.0
TICK_EVERY = 5.0
LAST_WRITE = 2.0
"""How long a stop waits for the disk."""

_encode = msgspec.json.encode


class RecordedState(NamedTuple):
    """What the recording has last said about the schedulers. Each new file repeats it."""

    listed: dict[tuple[str, str], ListedLine]
    allocations: dict[str, dict[str, tuple[Allocation, ...]]]
    """By scheduler and node name. A scheduler whose jobs cannot be read is left out."""
    unread: set[str]
    """The schedulers whose nodes cannot be read."""

    def follow(self, entry: RecordingEntry) -> None:
        if isinstance(entry, ListedLine):
            self.listed[entry.scheduler, entry.name] = entry
        elif isinstance(entry, UnlistedLine):
            self.listed.pop((entry.scheduler, entry.name), None)
        elif isinstance(entry, NodesUnreadLine):
            self.unread.add(entry.scheduler)
        elif isinstance(entry, NodesReadLine):
            self.unread.discard(entry.scheduler)
        elif isinstance(entry, JobsUnreadLine):
            self.allocations.pop(entry.scheduler, None)
        elif isinstance(entry, JobsLine) and entry.complete:
            self.allocations[entry.scheduler] = dict(entry.nodes)
        elif isinstance(entry, JobsLine) and entry.scheduler in self.allocations:
            self.allocations[entry.scheduler].update(entry.nodes)

    def copy(self) -> "RecordedState":
        allocations = {name: dict(nodes) for name, nodes in self.allocations.items()}
        return RecordedState(dict(self.listed), allocations, set(self.unread))

    def lines_at(self, now: float) -> Iterator[AnyLine]:
        yield from (NodesUnreadLine(now, name) for name in sorted(self.unread))
        yield from (replace(one, time=now) for one in self.listed.values())
        for name, nodes in self.allocations.items():
            yield JobsLine(now, name, {node: held for node, held in nodes.items() if held}, complete=True)


class RecordingWriter:
    """Owns the queue of lines and the thread that writes them. `InputRecorder` adds the lines."""

    def __init__(self, files: RotatingFiles, cluster: str) -> None:
        self.files = files
        self.header = HeaderLine(0, VERSION, cluster, FileReason.START)
        """Each file starts with a copy of it, which has the file's own time and reason."""
        self.state = RecordedState({}, {}, set())
        self.written = self.dropped = 0
        self.error: str | None = None
        self._lock = threading.RLock()
        """It is never held while the disk is used."""
        self._lines: list[bytes] = []
        self._queued = 0
        self._first = self._last = 0.0
        self._overflowed = False
        self._state_before = self.state.copy()
        """The state from before the first of the queued lines."""
        self._began: FileReason | None = FileReason.START
        self._stopping = threading.Event()
        # A daemon, so that a hung disk cannot keep the process from ending.
        self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)

    def add(self, entry: RecordingEntry) -> None:
        """The entry must have a time. This never raises, and never waits for the disk."""
        try:
            line = None if self._overflowed else _encode(entry)
        except (ValueError, TypeError, OverflowError):
            line = None
        with self._lock:
            if not isinstance(entry, Report):
                self.state.follow(entry)
            self._overflowed |= self._queued >= MAX_QUEUED
            if line is None or self._overflowed:
                self.dropped += 1
                return
            self._last = entry.time or self._last
            if not self._lines:
                self._first = self._last
            self._lines.append(line)
            self._queued += len(line)

    def add_together(self, lines: Iterable[AnyLine]) -> None:
        """Adds the lines of one input, so that no new file begins between them."""
        with self._lock:
            for line in lines:
                self.add(line)

    def tick(self, now: float, every: float = TICK_EVERY) -> None:
        """Shows a reader that the controller is running, if no line has done so for `every` seconds."""
        if now - self._last >= every and not self._overflowed:
            self.add(TickLine(now))

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(LAST_WRITE)

    def _run(self) -> None:
        while not self._stopping.wait(WRITE_EVERY):
            self.flush()
        self.flush()
        self.files.close()

    def flush(self) -> None:
        """Writes what is queued. The thread calls it once a second."""
        with self._lock:
            lines, first, last, overflowed, before = (
                self._lines,
                self._first,
                self._last,
                self._overflowed,
                self._state_before,
            )
            self._lines, self._queued, self._overflowed, self._state_before = [], 0, False, self.state.copy()
        if not lines:
            return
        try:
            head: list[AnyLine] = []
            if self._began or self.files.is_due(first):
                self.files.begin(first)
                header = replace(self.header, time=first, began=self._began or FileReason.ROTATION)
                head = [header, *before.lines_at(first)]
            self.files.write(b"\n".join([*map(_encode, head), *lines, b""]), last)
        except Exception as error:
            self.files.close(cleanly=False)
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

    def _lost(self, error: str) -> None:
        if error != self.error:
            log.warning("reports are not being recorded", folder=str(self.files.folder), cause=error)
        self.error, self._began = error, self._began or FileReason.LOSS
