"""How the agent writes its state files, so that a crash or a power cut never leaves half of one."""

import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path

from healthguard.config.files import read_bytes
from healthguard.model.errors import UserError

_HEAD = struct.Struct("<III")
"""The checksum of the base file's content, the checksum of the sidecar's content, and the length of the latter."""


def replace_file(path: Path, data: bytes, sync: bool = True) -> None:
    """Writes a draft that only its owner can read, and renames it to `path`. Raises OSError."""
    draft = path.with_suffix(".new")
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
        file.flush()
        if sync:
            os.fsync(file.fileno())
    draft.replace(path)


class SidecarFile:
    """A newer content for a base file, written in place beside it. That is much faster than replacing the base file.

    It survives a crash of the process, but it is never flushed to the disk. It is used only if it is complete and the
    base file has not changed since. Otherwise the base file's content is used.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, base: bytes, max_bytes: int) -> bytes:
        """The latest content. `base` is what the base file holds."""
        with suppress(UserError, struct.error):
            stored = read_bytes(self._path, max_bytes)
            base_checksum, checksum, length = _HEAD.unpack_from(stored)
            data = stored[_HEAD.size :][:length]
            if data and (base_checksum, checksum) == (zlib.crc32(base), zlib.crc32(data)):
                return data
        return base

    def write(self, base: bytes, data: bytes) -> None:
        """Raises OSError."""
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(_HEAD.pack(zlib.crc32(base), zlib.crc32(data), len(data)) + data)
