"""Records the tasks that this node has started on the disk, so that none is ever started twice."""

import contextlib
import os
from pathlib import Path

import msgspec
from msgspec import field

from healthguard.agent.files import replace_file
from healthguard.agent.logs import log
from healthguard.config.files import read_bytes
from healthguard.model.errors import UserError
from healthguard.model.repairs import Purpose, TaskOutcome

FILE = "tasks.json"
MAX_ENTRIES = 200
_MAX_BYTES = 4 * 2**20


class TaskRecord(msgspec.Struct, omit_defaults=True):
    id: str = field(name="id")
    purpose: Purpose = field(name="purpose")
    name: str = field(name="name")
    boot_id: str = field(name="boot_id")
    over: bool = field(default=False, name="over")
    outcome: TaskOutcome | None = field(default=None, name="outcome")
    """None while the task runs, and for a task that was interrupted before it had a result."""
    process: tuple[int, str] | None = field(default=None, name="process")
    """The process id of its command, and that process's `start_time_of`."""
    deadline: float = field(default=0.0, name="deadline")
    """When the command times out, on the monotonic clock, which all processes of one boot share."""


def start_time_of(pid: int) -> str | None:
    """When a live process started. This tells it from a later process with the same id."""
    with contextlib.suppress(OSError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if fields[0] == b"Z" else fields[19].decode()
    return None


class TaskLog:
    """The task runner's records, in memory and in a file. Only one thread at a time may change them."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        self.entries: dict[str, TaskRecord] = {}
        self.damaged = False
        try:
            if os.path.lexists(self._path):
                saved = msgspec.json.decode(read_bytes(self._path, _MAX_BYTES), type=list[TaskRecord])
                self.entries = {entry.id: entry for entry in saved}
        except (UserError, ValueError, RecursionError) as error:
            log.warning("cannot use %s, so the next task is refused: %s", self._path, error)
            self.damaged = True

    def write(self, entry: TaskRecord) -> str | None:
        """Returns the error if the record could not be saved. The record is kept in memory either way."""
        self.entries = dict(list((self.entries | {entry.id: entry}).items())[-MAX_ENTRIES:])
        try:
            replace_file(self._path, msgspec.json.encode(list(self.entries.values())))
            folder = os.open(self._path.parent, os.O_RDONLY | os.O_DIRECTORY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        except OSError as error:
            return f"cannot write {self._path}: {error.strerror}"
        self.damaged = False
        return None
