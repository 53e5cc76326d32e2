"""Sleeps until a file grows, shrinks, appears or is replaced, through inotify.

Where the kernel has no watch to spare, it wakes every second instead.
"""

import contextlib
import ctypes
import os
import select
from pathlib import Path

_MODIFY, _ATTRIB, _MOVED_TO, _CREATE, _DELETE_SELF, _MOVE_SELF = 0x2, 0x4, 0x80, 0x100, 0x400, 0x800
_FILE = _MODIFY | _ATTRIB | _DELETE_SELF | _MOVE_SELF
_FOLDER = _CREATE | _MOVED_TO | _ATTRIB | _DELETE_SELF | _MOVE_SELF
_WITHOUT_WATCHES_MS = 1000


class Watch:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watches: set[int] = set()
        self._poll = select.poll()
        if self._descriptor >= 0:
            self._poll.register(self._descriptor, select.POLLIN)

    def aim(self, path: Path, open_files: list[int]) -> bool:
        """Watches these files, and the folders in which the path can appear. Returns whether any watch is new."""
        folders = {_nearest_folder(path), _nearest_folder(Path(os.path.realpath(path)))}
        wanted = [(folder, _FOLDER) for folder in folders] + [(f"/proc/self/fd/{one}", _FILE) for one in open_files]
        before = self._watches
        self._watches = {self._libc.inotify_add_watch(self._descriptor, os.fsencode(at), mask) for at, mask in wanted}
        for watch in before - self._watches:
            self._libc.inotify_rm_watch(self._descriptor, watch)
        return bool(self._watches - before)

    def wait(self) -> None:
        if self._poll.poll(_WITHOUT_WATCHES_MS if -1 in self._watches else None):
            with contextlib.suppress(BlockingIOError):
                os.read(self._descriptor, 65536)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1


def _nearest_folder(path: Path) -> str:
    return next((str(folder) for folder in path.absolute().parents if os.path.isdir(folder)), "/")
