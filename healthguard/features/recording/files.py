"""The files of a recording: begins them, appends to them, and deletes the oldest. Every call can block on the disk."""

import os
import re
import zlib
from contextlib import suppress
from pathlib import Path

from healthguard.model.text import utc

FILES = 16
"""A file is ended at one part in this many of `max_size` or `max_age`, so deleting one loses only that much."""
LONGEST = 3600.0
LEVEL = 3
_GZIP = 16 + zlib.MAX_WBITS
_NAME = re.compile(r"reports-\d{8}T\d{6}Z(?:_\d+)?\.jsonl\.gz")


class RotatingFiles:
    """Owns the open file, and keeps the folder within its bounds. Only `RecordingWriter`'s thread calls it."""

    def __init__(self, folder: Path, max_size: int, max_age: float) -> None:
        self.folder, self._max_size, self._max_age = folder, max_size, max_age
        self._file: int | None = None
        self._compressor = zlib.compressobj(LEVEL, wbits=_GZIP)
        self._path = folder
        self._begun = self._written = 0.0
        self._size = self._older_size = 0

    @property
    def size(self) -> int:
        return self._older_size + self._size

    def is_due(self, now: float) -> bool:
        """Whether the next write needs a new file. It also does if somebody has deleted the open one."""
        if self._file is None or not os.fstat(self._file).st_nlink:
            return True
        return self._size >= self._max_size / FILES or now - self._begun >= min(LONGEST, self._max_age / FILES)

    def begin(self, now: float) -> None:
        self.close()
        self.folder.mkdir(0o750, parents=True, exist_ok=True)
        self._prune(now, self._max_size // FILES)
        stem = utc(now, "reports-%Y%m%dT%H%M%SZ")
        self._path, number = self.folder / f"{stem}.jsonl.gz", 0
        while self._path.exists():
            number += 1
            self._path = self.folder / f"{stem}_{number}.jsonl.gz"
        self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o640)
        self._compressor, self._begun = zlib.compressobj(LEVEL, wbits=_GZIP), now

    def write(self, text: bytes, now: float) -> None:
        """Once this returns, the text can be read back even if the process is killed. Raises OSError."""
        data = self._compressor.compress(text) + self._compressor.flush(zlib.Z_SYNC_FLUSH)
        if self._older_size and self.size + len(data) > self._max_size:
            self._prune(now, len(data))
        self._written = now
        self._append(data)

    def close(self, cleanly: bool = True) -> None:
        """After a failed write, pass `cleanly=False`. The file is then left as it is, or deleted if it is empty."""
        if self._file is None:
            return
        with suppress(OSError):
            if cleanly:
                self._append(self._compressor.flush())
            elif not self._size:
                self._path.unlink()
        with suppress(OSError):
            os.close(self._file)
        self._file, self._older_size, self._size = None, self.size, 0

    def _append(self, data: bytes) -> None:
        assert self._file is not None
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._file, rest) :]
        self._size += len(data)
        # A file's age is measured by the controller's clock, like the times in it.
        with suppress(OSError):
            os.utime(self._file, (self._written, self._written))

    def _prune(self, now: float, reserve: int) -> None:
        """Only files with our names are counted or deleted."""
        files = []
        for path in self.folder.iterdir():
            if _NAME.fullmatch(path.name) and (self._file is None or path != self._path):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    files.append((status.st_mtime, path, status.st_size))
        self._older_size = sum(size for _, _, size in files)
        for written, path, size in sorted(files):
            if self.size + reserve > self._max_size or now - written > self._max_age:
                path.unlink(missing_ok=True)
                self._older_size -= size
