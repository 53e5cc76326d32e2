"""What the agent needs from a kernel log, and the reader for /dev/kmsg. `kernel_log_file` reads a plain file."""

import os
import select
import time
from collections.abc import Iterator, Sequence
from typing import Protocol

from msgspec import Struct, field

from healthguard.adapters.formats.kernel_messages import MessageParser, read_record
from healthguard.model.events import KernelMessage
from healthguard.model.report import Event


class FileCursor(Struct):
    """How far one plain file has been read."""

    inode: int = field(default=0, name="inode")
    offset: int = field(default=0, name="offset")
    mark: int = field(default=0, name="mark")
    """A checksum of the file's first bytes and of those before the offset."""
    stem: str = field(default="", name="stem")
    """Names the file in event ids. It is empty until the first line is whole."""
    overlong: bool = field(default=False, name="overlong")
    """The offset is inside a line that was too long to read."""


class LogPosition(Struct):
    """All that a reader needs to continue where an earlier one stopped. The spool stores it."""

    boot_id: str = field(default="", name="boot_id")
    sequence: int = field(default=-1, name="sequence")
    cursors: list[FileCursor] = field(default_factory=list, name="cursors")
    """The file that was last rotated away, if it is still open, and then the current file."""
    stems: list[str] = field(default_factory=list, name="stems")
    """The stems of the latest files, so that a new file which starts like an old one gets different event ids."""
    shows_boots: bool = field(default=False, name="shows_boots")
    """The log has shown the start of a boot before, so it can be expected to show the next one."""


class KernelLog(Protocol):
    error: str | None
    """Why the log cannot be read at present."""
    missed: str | None
    """Says which part of the log was gone before it could be read. The caller sets it back to None."""

    def read(self) -> Iterator[Event]:
        """The faults since the last call, without waiting. The first call gives the whole backlog."""

    def use(self, messages: Sequence[KernelMessage]) -> None:
        """Looks for these messages of the site from now on. Any thread may call it."""

    def assume(self, message: str) -> None:
        """Reads on as if the log had shown this message, which must be no fault. Call it before the first `read`."""

    def position(self) -> LogPosition:
        """The position just after the last event that `read` has returned."""

    def wait(self) -> None:
        """Sleeps until there may be more to read."""

    def close(self) -> None: ...


_BUFFER = 16384
_BACKLOG_READS = 2**20
_LIVE_READS = 1000


def _sequence(event: Event) -> int:
    return int(event.id or 0)


class Kmsg:
    """Follows /dev/kmsg, or a pipe that carries its records. An event's id is the sequence number of its record.

    Only the kernel can write with facility 0. Other records are ignored unless `user_records` is set.
    """

    def __init__(
        self,
        descriptor: int | None,
        boot_id: str,
        position: LogPosition,
        user_records: bool = False,
        error: str | None = None,
    ) -> None:
        self.error = error
        self._descriptor, self._boot_id, self._user_records = descriptor, boot_id, user_records
        self._handled = self._sequence = position.sequence if position.boot_id == boot_id else -1
        self.missed: str | None = None
        self._resuming = self._handled >= 0
        self._parser = MessageParser()
        self._partial = b""
        self._reads = _BACKLOG_READS

    def read(self) -> Iterator[Event]:
        reads, self._reads = self._reads, _LIVE_READS
        for _ in range(reads):
            if (data := self._next()) is None:
                break
            *rows, rest = (self._partial + data).split(b"\n")
            self._partial = rest[:_BUFFER]
            for row in rows:
                record = read_record(row)
                if record and self._resuming:
                    self._resuming = False
                    if record.sequence > self._handled + 1:
                        self.missed = "the kernel overwrote records while the agent was stopped"
                if record and (record.from_kernel or self._user_records):
                    # Records that were already handled are parsed too, because they give the GPUs' UUIDs.
                    event = self._parser.feed(row[record.start :].decode(errors="replace"), str(record.sequence))
                    self._sequence = max(self._sequence, record.sequence)
                    if event and record.sequence > self._handled:
                        yield event
        yield from (event for event in self._parser.overdue(time.monotonic()) if _sequence(event) > self._handled)

    def use(self, messages: Sequence[KernelMessage]) -> None:
        self._parser.use(messages)

    def assume(self, message: str) -> None:
        self._parser.feed(message)

    def _next(self) -> bytes | None:
        if self._descriptor is None:
            return None
        try:
            if data := os.read(self._descriptor, _BUFFER):
                return data
            self.error = "it has ended"
        except BlockingIOError:
            return None
        except BrokenPipeError:
            self.missed = "the kernel overwrote records before the agent could read them"
            # The next read returns the oldest record that is left.
            return b""
        except OSError as error:
            self.error = error.strerror
        self.close()
        return None

    def position(self) -> LogPosition:
        """It stays before a fault that waits for its outcome, so that the next reader reports that fault."""
        waiting = (max(self._handled, _sequence(event) - 1) for event in self._parser.waiting())
        return LogPosition(self._boot_id, min(waiting, default=self._sequence))

    def wait(self) -> None:
        poll = select.poll()
        if self._descriptor is not None:
            poll.register(self._descriptor, select.POLLIN)
        poll.poll(self._parser.timeout_ms(time.monotonic()))

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
