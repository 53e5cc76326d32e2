"""Follows /dev/kmsg, or a pipe that carries its records. An event's id is its record's sequence number.

Only the kernel can write with facility 0, so other records are ignored unless they are asked for.
"""

import os
import select
import stat
from collections.abc import Iterator
from pathlib import Path

from healthguard.adapters.formats.kernel_messages import MessageParser, read_record
from healthguard.adapters.sources.kernel_follow import KernelLog, Place
from healthguard.model.report import Event

_BUFFER = 16384
_BACKLOG_READS = 2**20
_LIVE_READS = 1000


def open_log(path: Path, boot_id: str, place: Place, user_records: bool = False) -> KernelLog:
    """It never raises: a log that cannot be read says so in `error`."""
    try:
        mode = path.stat().st_mode
    except OSError:
        mode = stat.S_IFREG
    if not (stat.S_ISCHR(mode) or stat.S_ISFIFO(mode)):
        # It brings OpenSSL, ctypes and the patterns of every log format: 3 MB that /dev/kmsg has no use for.
        from healthguard.adapters.sources.kernel_follow_file import LogFile

        return LogFile(path, boot_id, place, user_records)
    try:
        # A pipe that is also open for writing does not end when its writer leaves.
        descriptor = os.open(path, (os.O_RDWR if stat.S_ISFIFO(mode) else os.O_RDONLY) | os.O_NONBLOCK)
    except OSError as error:
        return Kmsg(None, boot_id, place, error=error.strerror)
    return Kmsg(descriptor, boot_id, place, user_records)


class Kmsg:
    def __init__(
        self, descriptor: int | None, boot_id: str, place: Place, user_records: bool = False, error: str | None = None
    ) -> None:
        self.error = error
        self._descriptor, self._boot_id, self._user_records = descriptor, boot_id, user_records
        self._handled = self._sequence = place.sequence if place.boot_id == boot_id else -1
        self._parser = MessageParser()
        self._partial = b""
        self._reads = _BACKLOG_READS

    def read(self) -> Iterator[Event]:
        reads, self._reads = self._reads, _LIVE_READS
        for _ in range(reads):
            if (data := self._next()) is None:
                return
            *rows, rest = (self._partial + data).split(b"\n")
            self._partial = rest[:_BUFFER]
            for row in rows:
                record = read_record(row)
                if record and (record.from_kernel or self._user_records):
                    # Handled records go through the parser too: they name the GPUs.
                    event = self._parser.feed(row[record.start :].decode(errors="replace"), str(record.sequence))
                    self._sequence = max(self._sequence, record.sequence)
                    if event and record.sequence > self._handled:
                        yield event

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
            return b""  # Records were overwritten, and the position has moved on to the oldest that is left.
        except OSError as error:
            self.error = error.strerror
        self.close()
        return None

    def place(self) -> Place:
        return Place(self._boot_id, self._sequence)

    def wait(self) -> None:
        poll = select.poll()
        if self._descriptor is not None:
            poll.register(self._descriptor, select.POLLIN)
        poll.poll()

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
