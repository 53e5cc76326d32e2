"""Which pages about the controller itself may be open, so that its next run can resolve them.

The store cannot hold that, as it may be what is broken. Each is an empty file, which a full disk still takes, in every
one of a few folders. Losing them costs a resolve and nothing else, so no failure here is an error.
"""

import hashlib
import os
import stat
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from healthguard.config.settings import Config


class OpenPages:
    def __init__(self, folders: Sequence[Path], owner: str) -> None:
        self._folders, self._owner = folders, owner

    @classmethod
    def of(cls, config: Config) -> "OpenPages":
        """The state folder outlasts a reboot, and the temporary one a state folder that is moved aside."""
        state = config.file.state
        folders = [state] if isinstance(state, Path) else []
        with suppress(OSError):
            folders.append(Path(tempfile.gettempdir()))
        return cls(folders, f"{os.getuid()} {state} {config.file.listen}")

    def age(self, key: str, channel: str) -> float | None:
        """Seconds since it was noted, or None if it was not."""
        ages = []
        for path in self._paths(key, channel):
            with suppress(OSError):
                found = path.lstat()
                if stat.S_ISREG(found.st_mode) and found.st_uid == os.getuid():
                    ages.append(time.time() - found.st_mtime)
        return min(ages, default=None)

    def note(self, key: str, channel: str) -> None:
        self.forget(key, channel)
        for path in self._paths(key, channel):
            with suppress(OSError):
                # Exclusively, so that a link which someone has put in a shared folder is not followed.
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))

    def forget(self, key: str, channel: str) -> None:
        for path in self._paths(key, channel):
            with suppress(OSError):
                path.unlink()

    def _paths(self, key: str, channel: str) -> Iterator[Path]:
        name = hashlib.sha256(repr((self._owner, key, channel)).encode()).hexdigest()[:24]
        return (folder / f"healthguard-page-{name}" for folder in self._folders)
