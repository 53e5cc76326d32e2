"""What the agent needs of a kernel log, whether that is /dev/kmsg or a plain file."""

from collections.abc import Iterator
from typing import Protocol

from msgspec import Struct

from healthguard.model.report import Event


class Cursor(Struct):
    """How far one plain file has been read."""

    inode: int = 0
    offset: int = 0
    mark: int = 0
    """A checksum of the file's first bytes and of those before the offset."""
    stem: str = ""
    """Names the file in event ids. It is empty until the first line is whole."""
    overlong: bool = False
    """The offset is inside a line that was too long to read."""


class Place(Struct):
    """All that a reader needs to go on where another stopped."""

    boot_id: str = ""
    sequence: int = -1
    cursors: list[Cursor] = []
    """The file that was last rotated away, if it is still open, and then the present one."""
    stems: list[str] = []
    """Those of the latest files, so that a new file which starts like an old one gets other ids."""
    shows_boots: bool = False


class KernelLog(Protocol):
    error: str | None
    """Why the log cannot be read at present."""

    def read(self) -> Iterator[Event]:
        """The faults since the last call, without waiting. The first call gives the whole backlog."""

    def place(self) -> Place:
        """Just after what `read` has given."""

    def wait(self) -> None:
        """Sleeps until there may be more to read."""

    def close(self) -> None: ...
