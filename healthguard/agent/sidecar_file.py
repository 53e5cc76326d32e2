"""A newer content for a file, written in place beside it. That takes a fraction of the time that replacing it does.

It outlives the process, but is never flushed. It counts only while it is whole and the file is still the one that it
was laid over, so whatever a crash or a power cut leaves of it, the file is there to fall back on.
"""

import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path

from healthguard.config.files import read_bytes
from healthguard.model.errors import UserError

_HEAD = struct.Struct("<III")
"""The checksums of the content below and of its own, and the length of its own."""


class SidecarFile:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, below: bytes, most: int) -> bytes:
        """The latest content, given the file's."""
        with suppress(UserError, struct.error):
            stored = read_bytes(self._path, most)
            under, own, length = _HEAD.unpack_from(stored)
            data = stored[_HEAD.size :][:length]
            if data and (under, own) == (zlib.crc32(below), zlib.crc32(data)):
                return data
        return below

    def write(self, below: bytes, data: bytes) -> None:
        """Raises OSError."""
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(_HEAD.pack(zlib.crc32(below), zlib.crc32(data), len(data)) + data)
