"""A state folder: its lock, and the SQLite file inside. All that is peculiar to SQLite is here.

The folder must be on a local disk or a block volume, because a write-ahead log needs shared memory. Everything here
blocks, and belongs to the thread that opened it.

SQLite goes on writing to a file that has been deleted or replaced, and all of it is lost with the process. So each
transaction checks that the paths still lead to the open files. If they do not, the database is written out again.
"""

import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import structlog
from sqlalchemy import Connection, StaticPool, create_engine, event
from sqlalchemy.exc import DBAPIError

from healthguard.adapters.store.errors import InUse, StoreError
from healthguard.adapters.store.migrations import upgrade

log = structlog.get_logger()

FILE_NAME = "healthguard.db"

_BUSY_SECONDS = 1.0
_LOG_BYTES_KEPT = 16 * 2**20
_ERRORS = {
    sqlite3.SQLITE_BUSY: "another program has locked it",
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened; check the owner and permissions of the file and its folder",
    sqlite3.SQLITE_FULL: "the disk is full",
    sqlite3.SQLITE_IOERR: "the disk gave an I/O error; it may be full, over quota or failing",
    sqlite3.SQLITE_READONLY: "it is read-only; check the owner and permissions of the file and its folder",
}

Identity = tuple[int, int] | None


class SqliteDatabase:
    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._log = folder / f"{FILE_NAME}-wal"
        self._files: tuple[Identity, Identity] | None = None
        """The device and inode of the open database, and of its write-ahead log."""
        self._written: int | None = None
        with ExitStack() as held:
            self._lock = _Lock(folder)
            held.callback(lambda: self._lock.release())
            self._engine = create_engine("sqlite://", creator=self._connect, poolclass=StaticPool)
            held.callback(self._engine.dispose)
            event.listen(self._engine, "begin", self._begin)
            with self.transaction() as connection:
                self._check()
                upgrade(connection, str(self.path))
            # The log is started only now, so that a file which was refused above is left unchanged.
            with self._as_store_errors():
                self._start_log()
            self._held = held.pop_all()

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """Commits to disk when the block ends, or rolls back if it raises."""
        with self._as_store_errors():
            self._restore_files()
            self._check_if_overwritten()
            with self._engine.begin() as connection:
                before = self._driver.total_changes
                yield connection
            if self._driver.total_changes != before:
                self._written = _modified(self.path)
            # The transaction is committed, so raising now would make the caller repeat it. The next one raises.
            with suppress(StoreError, sqlite3.Error, OSError):
                self._restore_files()

    def damaged(self, detail: str) -> StoreError:
        return StoreError(
            f"{self.path} is damaged ({detail}); restore a backup, or move the folder aside to start afresh"
        )

    def close(self) -> None:
        with suppress(StoreError, sqlite3.Error, OSError):
            self._restore_files()
        self._held.close()

    def _check(self) -> None:
        if self._driver.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
            raise self.damaged("it fails SQLite's own check")

    def _start_log(self) -> None:
        self._driver.execute("PRAGMA journal_mode = WAL").fetchall()
        self._driver.execute("PRAGMA schema_version").fetchall()  # The first read creates the log.
        self._files, self._written = (_identity(self.path), _identity(self._log)), _modified(self.path)

    def _check_if_overwritten(self) -> None:
        """Notices another program that wrote over the file. SQLite's cache would hide that until the next start."""
        if self._files and (modified := _modified(self.path)) != self._written:
            self._driver.rollback()
            self._driver.execute("PRAGMA shrink_memory")
            self._check()
            self._written = modified

    def _restore_files(self) -> None:
        if self._files is None:
            return
        if not self._lock.in_place():
            old, self._lock = self._lock, _Lock(self.path.parent)
            old.release()
        if self._files != (_identity(self.path), _identity(self._log)):
            self._rewrite_file(replaced=_identity(self.path) not in (None, self._files[0]))

    def _rewrite_file(self, replaced: bool) -> None:
        """Copies the open database to its path. A file that replaced it is older, and is kept under another name."""
        fresh = self.path.with_name(f"{FILE_NAME}.new")
        aside = self.path.with_name(f"{FILE_NAME}.replaced-{time.time_ns()}")
        self._engine.connect().close()  # An earlier attempt may have failed with the connection closed.
        self._driver.rollback()
        try:
            for ending in ("", "-journal", "-wal", "-shm"):
                Path(f"{fresh}{ending}").unlink(missing_ok=True)
            with closing(sqlite3.connect(fresh)) as copy:
                self._driver.backup(copy)
            if replaced:
                self.path.rename(aside)
            for ending in ("-wal", "-shm"):
                Path(f"{self.path}{ending}").unlink(missing_ok=True)
            fresh.rename(self.path)
        finally:
            fresh.unlink(missing_ok=True)
        _sync(self.path.parent)
        self._engine.dispose()
        self._engine.connect().close()
        self._start_log()
        kept = {"kept_as": str(aside)} if replaced else {}
        log.warning("the database was deleted or replaced, and has been written again", path=str(self.path), **kept)

    def _connect(self) -> sqlite3.Connection:
        # Left to itself the driver begins no transaction before DDL or a SELECT, so `_begin` takes that over.
        self._driver = sqlite3.connect(self.path, timeout=_BUSY_SECONDS, isolation_level=None)
        try:
            self._driver.execute("PRAGMA synchronous = FULL")
            self._driver.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES_KEPT}")
        except sqlite3.Error:
            self._driver.close()
            raise
        return self._driver

    def _begin(self, _: Connection) -> None:
        # A COMMIT that failed can leave its transaction open.
        self._driver.rollback()
        self._driver.execute("BEGIN")

    @contextmanager
    def _as_store_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as os_error:
            raise StoreError(f"cannot use {self.path}: {os_error.strerror}") from None
        except (DBAPIError, sqlite3.Error) as wrapped:
            error = getattr(wrapped, "orig", wrapped)
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise self.damaged(str(error)) from None
            raise StoreError(f"cannot use {self.path}: {_ERRORS.get(code, error)}") from None


class _Lock:
    """The state folder's lock. The kernel drops it when its process dies, so a crash leaves nothing to clean up."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "lock"
        with ExitStack() as held:
            try:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
                held.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InUse(f"another controller is using the state folder {folder}; stop it first") from None
            except FileExistsError:
                raise StoreError(f"the state folder {folder} is not a folder") from None
            except OSError as error:
                raise StoreError(f"cannot write to the state folder {folder}: {error.strerror}") from None
            self._file = _identity(self._path)
            self.release = held.pop_all().close

    def in_place(self) -> bool:
        return _identity(self._path) == self._file


def _identity(path: Path) -> Identity:
    try:
        found = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found.st_dev, found.st_ino


def _modified(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


def _sync(folder: Path) -> None:
    with suppress(OSError), ExitStack() as held:
        descriptor = os.open(folder, os.O_RDONLY)
        held.callback(os.close, descriptor)
        os.fsync(descriptor)
