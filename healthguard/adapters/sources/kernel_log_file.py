"""Follows a plain log file through rotation, whether the file is renamed or copied and truncated.

An event's id is a checksum of the file's inode and first line, followed by the line's offset. So reading the file again
gives the same ids. A file can span several boots, and only the lines after the last start of a boot count as this
boot's. The times in the file are not trusted, and compressed copies are not read.
"""

import contextlib
import ctypes
import glob
import os
import re
import select
import stat
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path

from msgspec.structs import replace

from healthguard.adapters.formats.kernel_log import BANNER, BOOT_MARKER, REPEATED_LAST, line_event
from healthguard.adapters.formats.kernel_messages import KmsgHeader, MessageParser, fault_keywords, read_record
from healthguard.adapters.formats.log_lines import LineOrigin, LogLine
from healthguard.adapters.formats.log_records import read_entries
from healthguard.adapters.sources.kernel_log import FileCursor, LogPosition
from healthguard.model.events import KernelMessage
from healthguard.model.identifiers import boot_key
from healthguard.model.report import Event

_CHUNK = 65536
_MARKED = 256
_STEMS = 64
_ROTATED = re.compile(r"[._-]([0-9][0-9_.-]*?)(\.[a-z][a-z0-9]{0,3})?")
"""What rotation adds to a file's name: a number or a date, and perhaps a compressor's ending."""


@dataclass
class _File:
    descriptor: int
    cursor: FileCursor

    def mark(self) -> int:
        size = min(self.cursor.offset, _MARKED)
        ends = os.pread(self.descriptor, size, 0) + os.pread(self.descriptor, size, self.cursor.offset - size)
        return zlib.crc32(ends)

    def is_unchanged(self) -> bool:
        """Whether the file still holds what was read of it."""
        return self.mark() == self.cursor.mark

    def rows(self, cursor: FileCursor, end: int) -> Iterator[bytes]:
        """The complete lines before `end`. When a line is yielded, the cursor is just after it."""
        while cursor.offset < end:
            data = os.pread(self.descriptor, min(_CHUNK, end - cursor.offset), cursor.offset)
            *rows, _ = data.split(b"\n")
            if not rows:
                if len(data) < _CHUNK:
                    return
                # A writer that does not append leaves NULs where the file was truncated. Its line comes after them.
                nuls = len(data) - len(data.lstrip(b"\0"))
                cursor.offset, cursor.overlong = cursor.offset + (nuls or len(data)), not nuls
            for row in rows:
                overlong, cursor.overlong = cursor.overlong, False
                cursor.offset += len(row) + 1
                yield b"" if overlong else row.lstrip(b"\0")


def _open(path: Path | str) -> _File:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise OSError(0, "it is not a file")
    return _File(descriptor, FileCursor(status.st_ino))


def _entry(row: bytes, above: bytes = b"") -> LogLine | None:
    """None for a line from user space, also when it continues the line above."""
    lines = read_entries((above + b"\n" + row).decode(errors="replace"))
    return next((line for line in lines if line.number == 2 and line.origin is not LineOrigin.PROGRAM), None)


class _BootDetector:
    """Finds the start of a boot: the kernel's banner, journalctl's marker, or kmsg numbers that restart."""

    def __init__(self) -> None:
        self._last: KmsgHeader | None = None

    def starts_boot(self, row: bytes) -> bool:
        if record := read_record(row):
            last, self._last = self._last, record
            if last and record.sequence < last.sequence and record.microseconds < last.microseconds:
                return True
            if not record.from_kernel:
                return False
        if not (b"Linux version " in row or row.startswith(b"-- ")) or not (line := _entry(row)):
            return False
        return bool(BANNER.match(line.message) or BOOT_MARKER.match(line.message))


class _FaultFinder:
    """Turns lines into faults, in any log style with one entry on each line. Most lines cost only one search."""

    def __init__(self, boot_id: str, user_records: bool) -> None:
        self._boot_id, self._user_records = boot_key(boot_id), user_records
        self.parser = MessageParser()
        self.use(())
        self._head = b""
        self._previous: Event | None = None

    def use(self, messages: Sequence[KernelMessage]) -> None:
        self.parser.use(messages)
        words = (*fault_keywords(messages), "last message repeated")
        self._keywords = re.compile("|".join(map(re.escape, words)).encode())

    def feed(self, row: bytes, cursor: FileCursor) -> Event | None:
        """The cursor is just after the row."""
        previous, self._previous = self._previous, None
        indented = row[:1].isspace()
        if not indented:
            self._head = row
        if not self._keywords.search(row):
            # Some lines count only within a number of kernel messages after another.
            if b"kernel" in row or row.startswith(b"[") or b",-;" in row:
                self.parser.skip()
            return None
        if (record := read_record(row)) and not (record.from_kernel or self._user_records):
            return None
        line = _entry(row, self._head if indented else b"")
        if not line or (line.boot_id and boot_key(line.boot_id) != self._boot_id):
            return None
        if previous and (again := REPEATED_LAST.match(line.message)):
            self._previous = previous
            return replace(previous, id=f"{cursor.stem}:{cursor.offset}", count=max(1, int(again["count"])))
        line.number = cursor.offset  # It goes into the event's id.
        self._previous = line_event(line, self.parser, cursor.stem)
        return self._previous


_MODIFY, _ATTRIB, _MOVED_TO, _CREATE, _DELETE_SELF, _MOVE_SELF = 0x2, 0x4, 0x80, 0x100, 0x400, 0x800
_FILE = _MODIFY | _ATTRIB | _DELETE_SELF | _MOVE_SELF
_FOLDER = _CREATE | _MOVED_TO | _ATTRIB | _DELETE_SELF | _MOVE_SELF
_WITHOUT_WATCHES_MS = 1000


class Inotify:
    """Sleeps until a file grows, shrinks, appears or is replaced. Without a free watch, it wakes every second."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watches: set[int] = set()
        self._poll = select.poll()
        if self._descriptor >= 0:
            self._poll.register(self._descriptor, select.POLLIN)

    def watch(self, path: Path, open_files: list[int]) -> bool:
        """Watches these files, and the folders in which the path can appear. Returns whether any watch is new."""
        folders = {_nearest_folder(path), _nearest_folder(Path(os.path.realpath(path)))}
        wanted = [(folder, _FOLDER) for folder in folders] + [(f"/proc/self/fd/{one}", _FILE) for one in open_files]
        before = self._watches
        self._watches = {self._libc.inotify_add_watch(self._descriptor, os.fsencode(at), mask) for at, mask in wanted}
        for watch in before - self._watches:
            self._libc.inotify_rm_watch(self._descriptor, watch)
        return bool(self._watches - before)

    def wait(self, timeout_ms: float | None) -> None:
        if -1 in self._watches and (timeout_ms is None or timeout_ms > _WITHOUT_WATCHES_MS):
            timeout_ms = _WITHOUT_WATCHES_MS
        if self._poll.poll(timeout_ms):
            with contextlib.suppress(BlockingIOError):
                os.read(self._descriptor, 65536)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1


def _nearest_folder(path: Path) -> str:
    return next((str(folder) for folder in path.absolute().parents if os.path.isdir(folder)), "/")


class LogFile:
    """The `KernelLog` for a plain file. It owns the open files and a cursor in each."""

    def __init__(self, path: Path, boot_id: str, position: LogPosition, user_records: bool = False) -> None:
        self.error: str | None = None
        self.missed: str | None = None
        self._lost_earlier_file = False
        self._path, self._boot_id = path, boot_id
        self._stems, self._shows_boots = list(position.stems), position.shows_boots
        self._earlier = position.boot_id if position.boot_id not in ("", boot_id) else None
        """The earlier boot in which the last reader stopped. It is None once the backlog has been read."""
        self._faults = _FaultFinder(boot_id, user_records)
        self._inotify: Inotify | None = None
        self._watching = False
        self._current: _File | None = None
        self._rotated: list[_File] = []
        """Files that were rotated away. Their writer may still be appending to them."""
        self._stored = list(position.cursors)
        """The cursors of the last reader, kept until the file exists."""
        self._settled = position
        """The position from before the faults that wait for their outcome. After a restart they are read again."""
        self._check_files()

    def read(self) -> Iterator[Event]:
        self._check_files()
        if self._current is None:
            return
        spans = [(file, os.fstat(file.descriptor).st_size) for file in self._files()]
        detector = _BootDetector()
        boots = [
            (number, cursor.offset)
            for number, (file, end) in enumerate(spans)
            for cursor in [replace(file.cursor)]
            for row in file.rows(cursor, end)
            if detector.starts_boot(row)
        ]
        # If the log usually shows boots and does not show this one yet, its last lines are from the earlier boot.
        behind = bool(self._earlier and self._shows_boots and not boots)
        if behind and self._lost_earlier_file and spans[-1][1]:
            self.missed = "the start of this boot is not in it, and may have been rotated away"
        parser, boot_starts = self._faults.parser, set(boots)
        if not parser.waiting():
            self._settled = self.position()
        for number, (file, end) in enumerate(spans):
            cursor = file.cursor
            # If the file was truncated and is read from its start, its lines have to be taken as this boot's.
            resumed = bool(cursor.stem)
            try:
                for row in file.rows(cursor, end):
                    cursor.stem = cursor.stem or self._new_stem(cursor.inode, row)
                    if (at := (number, cursor.offset)) in boot_starts:
                        parser.forget()
                    if not (event := self._faults.feed(row, cursor)):
                        continue
                    if not (behind and resumed) and (not boots or at >= boots[-1]):
                        yield event
                    elif self._earlier and (not boots or at < boots[0]):
                        yield replace(event, boot_id=self._earlier)
            finally:
                cursor.mark = file.mark()
            if behind and resumed:
                parser.forget()
        self._shows_boots |= bool(boots)
        self._earlier = None
        while len(self._rotated) > 1:
            os.close(self._rotated.pop(0).descriptor)
        yield from parser.overdue(time.monotonic())

    def use(self, messages: Sequence[KernelMessage]) -> None:
        self._faults.use(messages)

    def assume(self, message: str) -> None:
        self._faults.parser.feed(message)

    def _files(self) -> list[_File]:
        return [*self._rotated, self._current] if self._current else list(self._rotated)

    def _check_files(self) -> None:
        """Notices a file that has appeared, or was replaced or truncated."""
        for overwritten in [file for file in self._rotated if not file.is_unchanged()]:
            self._rotated.remove(overwritten)
            os.close(overwritten.descriptor)
        current = self._current
        if current and not current.is_unchanged():
            cursor, current.cursor = current.cursor, FileCursor(current.cursor.inode)
            if self._find_rotated(cursor):
                self._check_for_files_after(self._rotated[-1])
            else:
                self.missed = "it was truncated, and no uncompressed copy lies beside it"
        try:
            if not current or self._path.stat().st_ino != current.cursor.inode:
                self._watching = False
                self._current = _open(self._path)
                self._rotated += [current] if current else []
                if back := next((one for one in self._rotated if one.cursor.inode == self._current.cursor.inode), None):
                    self._rotated.remove(back)
                    os.close(self._current.descriptor)
                    self._current = back
                elif current:
                    self._check_for_files_after(current)
            self.error = None
        except OSError as error:
            self.error, self._watching = error.strerror, False
        while self._current and self._stored:
            self._resume(self._current, self._stored.pop(0))

    def _resume(self, current: _File, cursor: FileCursor) -> None:
        is_unchanged = _File(current.descriptor, cursor).is_unchanged()
        if is_unchanged and current.cursor.inode == cursor.inode:
            current.cursor = replace(cursor)
        elif self._find_rotated(cursor):
            if not self._stored and not self._earlier:
                self._check_for_files_after(self._rotated[-1])
            self._lost_earlier_file = bool(self._earlier and self._files_after(self._rotated[-1]))
        elif is_unchanged and self._earlier and cursor.offset:
            # Some file systems number their inodes anew at each mount.
            current.cursor = replace(cursor, inode=current.cursor.inode)
        elif self._earlier:
            self._lost_earlier_file = not self._stored
        elif not self._stored:
            self.missed = "it was rotated while the agent was stopped, and no uncompressed copy lies beside it"

    def _check_for_files_after(self, last: _File) -> None:
        if names := self._files_after(last):
            self.missed = f"it was rotated more than once, and the agent did not read {', '.join(names[:5])}"

    def _files_after(self, last: _File) -> list[str]:
        """The names of the files with content that were rotated away after this one."""
        own, files = os.fstat(last.descriptor), []
        for name in glob.glob(glob.escape(str(self._path)) + "?*"):
            if found := _ROTATED.fullmatch(name, len(str(self._path))):
                number = int(re.sub(r"\D", "", found[1]))
                with contextlib.suppress(OSError):
                    # A higher number is older, and a higher date is newer.
                    files.append((number if len(found[1]) > 5 else -number, name, bool(found[2]), os.stat(name)))
        files.sort()
        place = next((place for place, _, _, status in files if status.st_ino == own.st_ino), None)
        if place is not None:
            later = [file for file in files if file[0] > place and (file[0] > 0) == (place > 0)]
        else:
            # It was deleted, or its compressed copy is the first of these.
            later = [file for file in files if file[3].st_mtime_ns >= own.st_mtime_ns]
            later = later[1:] if later and later[0][2] else later
        return [os.path.basename(name) for _, name, _, status in later if status.st_size]

    def _find_rotated(self, cursor: FileCursor) -> bool:
        """Opens the renamed file, or the copy, that holds the lines after the cursor. Returns whether there is one."""
        for name in sorted(glob.glob(glob.escape(str(self._path)) + "?*")):
            with contextlib.suppress(OSError):
                file = _open(name)
                inode = file.cursor.inode
                file.cursor = replace(cursor, inode=inode)
                known = any(inode == other.cursor.inode for other in self._rotated)
                if not known and (cursor.offset or inode == cursor.inode) and file.is_unchanged():
                    self._rotated.append(file)
                    self._watching = False
                    return True
                os.close(file.descriptor)
        return False

    def _new_stem(self, inode: int, first_row: bytes) -> str:
        stem = blake2b(b"%d %b" % (inode, first_row), digest_size=6).hexdigest()
        if alike := [other for other in self._stems if other.startswith(stem)]:
            stem = f"{stem}.{int(alike[-1].partition('.')[2] or 0) + 1}"
        self._stems = [*self._stems[1 - _STEMS :], stem]
        return stem

    def position(self) -> LogPosition:
        if self._faults.parser.waiting():
            return self._settled
        cursors = self._stored + [replace(file.cursor) for file in self._files()]
        return LogPosition(
            self._earlier or self._boot_id, cursors=cursors, stems=self._stems, shows_boots=self._shows_boots
        )

    def wait(self) -> None:
        self._inotify = self._inotify or Inotify()
        watching, self._watching = self._watching, True
        # A write from before a watch was added wakes nobody. So after adding a watch, return and read again.
        if watching or not self._inotify.watch(self._path, [file.descriptor for file in self._files()]):
            self._inotify.wait(self._faults.parser.timeout_ms(time.monotonic()))

    def close(self) -> None:
        for file in self._files():
            os.close(file.descriptor)
        self._current, self._rotated = None, []
        if self._inotify:
            self._inotify.close()
