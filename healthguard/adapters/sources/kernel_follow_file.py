"""Follows a plain log file through rotation, by renaming or by copying and truncating.

An event's id is a checksum of the file's inode and first line, and then the line's offset, so reading the file afresh
gives the same ids. A file outlives boots: only lines after its last sign of a boot count as this boot's. No time in
the file is believed, and compressed copies are not read.
"""

import contextlib
import glob
import os
import stat
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path

from msgspec.structs import replace

from healthguard.adapters.sources.kernel_follow import Cursor, Place
from healthguard.adapters.sources.kernel_follow_lines import BootSigns, Faults
from healthguard.adapters.sources.kernel_follow_watch import Watch
from healthguard.model.report import Event

_CHUNK = 65536
_MARKED = 256
_STEMS = 64


@dataclass
class _File:
    descriptor: int
    cursor: Cursor

    def mark(self) -> int:
        size = min(self.cursor.offset, _MARKED)
        ends = os.pread(self.descriptor, size, 0) + os.pread(self.descriptor, size, self.cursor.offset - size)
        return zlib.crc32(ends)

    def fits(self) -> bool:
        """Whether the file still holds what was read of it."""
        return self.mark() == self.cursor.mark

    def rows(self, cursor: Cursor, end: int) -> Iterator[bytes]:
        """The whole lines before `end`. As each is given, the cursor stands just after it."""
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
    return _File(descriptor, Cursor(status.st_ino))


class LogFile:
    def __init__(self, path: Path, boot_id: str, place: Place, user_records: bool = False) -> None:
        self.error: str | None = None
        self._path, self._boot_id = path, boot_id
        self._stems, self._shows_boots = list(place.stems), place.shows_boots
        self._earlier = place.boot_id if place.boot_id not in ("", boot_id) else None
        """The boot in which reading stopped, until the backlog is read."""
        self._faults = Faults(boot_id, user_records)
        self._watch: Watch | None = None
        self._aimed = False
        self._present: _File | None = None
        self._rotated: list[_File] = []
        """Their writer may not have let go of them yet."""
        self._stored = list(place.cursors)
        """Where reading stopped, kept until the file is there."""
        self._look()

    def read(self) -> Iterator[Event]:
        self._look()
        if self._present is None:
            return
        spans = [(file, os.fstat(file.descriptor).st_size) for file in self._files()]
        signs = BootSigns()
        boots = [
            (number, cursor.offset)
            for number, (file, end) in enumerate(spans)
            for cursor in [replace(file.cursor)]
            for row in file.rows(cursor, end)
            if signs.starts_boot(row)
        ]
        # A log that shows boots, and not yet this one, still ends in the earlier one.
        behind = bool(self._earlier and self._shows_boots and not boots)
        for number, (file, end) in enumerate(spans):
            cursor = file.cursor
            # Where the file was truncated and reading began anew, its lines cannot be told from this boot's.
            resumed = bool(cursor.stem)
            try:
                for row in file.rows(cursor, end):
                    cursor.stem = cursor.stem or self._new_stem(cursor.inode, row)
                    if not (event := self._faults.feed(row)):
                        continue
                    event.id, at = f"{cursor.stem}:{cursor.offset}", (number, cursor.offset)
                    if not (behind and resumed) and (not boots or at >= boots[-1]):
                        yield event
                    elif self._earlier and (not boots or at < boots[0]):
                        yield replace(event, boot_id=self._earlier)
            finally:
                cursor.mark = file.mark()
        self._shows_boots |= bool(boots)
        self._earlier = None
        while len(self._rotated) > 1:
            os.close(self._rotated.pop(0).descriptor)

    def _files(self) -> list[_File]:
        return [*self._rotated, self._present] if self._present else list(self._rotated)

    def _look(self) -> None:
        """Notices a file that has appeared, or was replaced or truncated."""
        for overwritten in [file for file in self._rotated if not file.fits()]:
            self._rotated.remove(overwritten)
            os.close(overwritten.descriptor)
        present = self._present
        if present and not present.fits():
            cursor, present.cursor = present.cursor, Cursor(present.cursor.inode)
            self._find_rotated(cursor)
        try:
            if not present or self._path.stat().st_ino != present.cursor.inode:
                self._aimed = False
                self._present = _open(self._path)
                self._rotated += [present] if present else []
                if back := next((one for one in self._rotated if one.cursor.inode == self._present.cursor.inode), None):
                    self._rotated.remove(back)
                    os.close(self._present.descriptor)
                    self._present = back
            self.error = None
        except OSError as error:
            self.error, self._aimed = error.strerror, False
        while self._present and self._stored:
            self._resume(self._present, self._stored.pop(0))

    def _resume(self, present: _File, cursor: Cursor) -> None:
        fits = _File(present.descriptor, cursor).fits()
        if fits and present.cursor.inode == cursor.inode:
            present.cursor = replace(cursor)
        elif not self._find_rotated(cursor) and fits and self._earlier and cursor.offset:
            # Some file systems number their inodes anew at each mount.
            present.cursor = replace(cursor, inode=present.cursor.inode)

    def _find_rotated(self, cursor: Cursor) -> bool:
        """Takes up the renamed file, or the copy, that holds the rest of what the cursor was in."""
        for name in sorted(glob.glob(glob.escape(str(self._path)) + "?*")):
            with contextlib.suppress(OSError):
                file = _open(name)
                inode = file.cursor.inode
                file.cursor = replace(cursor, inode=inode)
                known = any(inode == other.cursor.inode for other in self._rotated)
                if not known and (cursor.offset or inode == cursor.inode) and file.fits():
                    self._rotated.append(file)
                    self._aimed = False
                    return True
                os.close(file.descriptor)
        return False

    def _new_stem(self, inode: int, first_row: bytes) -> str:
        stem = blake2b(b"%d %b" % (inode, first_row), digest_size=6).hexdigest()
        if alike := [other for other in self._stems if other.startswith(stem)]:
            stem = f"{stem}.{int(alike[-1].partition('.')[2] or 0) + 1}"
        self._stems = [*self._stems[1 - _STEMS :], stem]
        return stem

    def place(self) -> Place:
        cursors = self._stored + [replace(file.cursor) for file in self._files()]
        return Place(self._earlier or self._boot_id, cursors=cursors, stems=self._stems, shows_boots=self._shows_boots)

    def wait(self) -> None:
        self._watch = self._watch or Watch()
        aimed, self._aimed = self._aimed, True
        # What was written before a watch began wakes nobody, so a new watch calls for another look.
        if aimed or not self._watch.aim(self._path, [file.descriptor for file in self._files()]):
            self._watch.wait()

    def close(self) -> None:
        for file in self._files():
            os.close(file.descriptor)
        self._present, self._rotated = None, []
        if self._watch:
            self._watch.close()
