"""The state in PostgreSQL, for one term of one leader. Every transaction is fenced by that term.

Everything here blocks, and belongs to the thread that opened it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sqlalchemy import Connection

from healthguard.adapters import fencing
from healthguard.adapters.store.errors import StoreError
from healthguard.adapters.store.lease import FENCE, LAST_STAMP, STAMP, Term, store_session
from healthguard.adapters.store.migrations import upgrade
from healthguard.adapters.store.session import PostgresSession

TRANSACTION_SECONDS = 15.0
MIGRATION_SECONDS = 600.0


class PostgresDatabase:
    def __init__(self, term: Term) -> None:
        self._term = term
        self._session = PostgresSession(term.address, store_session(term.holder))
        self._stamp = 0
        self._on_stored: Callable[[], None] | None = None
        """Set from the start of a commit until we know whether it was stored."""

    def migrate(self) -> None:
        with self.transaction(MIGRATION_SECONDS) as connection:
            upgrade(connection, str(self._term.address))

    @contextmanager
    def transaction(self, seconds: float | None = None) -> Iterator[Connection]:
        """Commits when the block ends. After a StoreError it may still be stored: see `if_commit_seems_to_fail`."""
        self._check()
        with self._session.transaction(seconds or TRANSACTION_SECONDS) as connection:
            # The lock keeps a new term from beginning until this transaction is over, or is ended by the successor.
            if not connection.execute(FENCE, self._term.key).first():
                raise self._expired()
            if self._on_stored:
                stamp = connection.execute(LAST_STAMP, self._term.key).scalar_one()
                on_stored, self._on_stored = self._on_stored, None
                if stamp == self._stamp:
                    on_stored()
            yield connection
            self._check()
        self._on_stored = None

    def if_commit_seems_to_fail(self, connection: Connection, on_stored: Callable[[], None]) -> None:
        """Call this last in a transaction. If it commits but its reply is lost, the next calls `on_stored` first."""
        self._stamp += 1
        connection.execute(STAMP, self._term.key | {"stamp": self._stamp})
        self._on_stored = on_stored

    def damaged(self, detail: str) -> StoreError:
        advice = "restore a backup, or name an empty database to start afresh"
        return StoreError(f"{self._term.address} is damaged ({detail}); {advice}")

    def abort(self) -> None:
        """Makes the running transaction fail. Any thread may call it."""
        self._session.abort()

    def close(self) -> None:
        self._session.close()

    def _check(self) -> None:
        if not self._term.holds():
            raise self._expired()

    def _expired(self) -> StoreError:
        return StoreError(f"cannot use {self._term.address}: {fencing.NOT_LEADER}")
