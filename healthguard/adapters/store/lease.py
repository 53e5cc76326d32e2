"""Who leads: one row in PostgreSQL, with a term number and an expiry on the database's clock.

The row's table is not made by a migration, because only the leader may migrate. Taking, renewing and releasing are
single statements, so a controller that freezes holds no lock on it. Everything here blocks.
"""

import math
import secrets
import socket
import time
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, text

from healthguard.adapters.store.address import Address
from healthguard.adapters.store.errors import StoreError
from healthguard.adapters.store.migrations import LEASE_TABLE, check_format
from healthguard.adapters.store.session import PostgresSession, end_sessions

TRUSTED = 0.9
"""The part of a lease in which its holder acts. The rest allows for clocks that run at different speeds."""
_SET_UP_SECONDS = 30.0
_LOOK_SECONDS = 3.0
_SET_UP_LOCK = int.from_bytes(b"hlthgard")

# `term` is the key, so that a new term waits for the row's key-share locks, and a renewal does not.
_CREATE = f"""CREATE TABLE {LEASE_TABLE} (
    term bigint PRIMARY KEY, cluster text NOT NULL, holder text NOT NULL, host text NOT NULL,
    expires timestamptz NOT NULL, seconds float8 NOT NULL, stamp bigint NOT NULL)"""
_FIRST = text(f"INSERT INTO {LEASE_TABLE} VALUES (0, :cluster, '', '', 'epoch', 0, 0)")
_READ = text(
    "SELECT term, cluster, holder, host, seconds, extract(epoch FROM expires) AS expires, "
    f"expires <= clock_timestamp() AS expired FROM {LEASE_TABLE}"
)
_EXPIRY = "expires = clock_timestamp() + make_interval(secs => :seconds), seconds = :seconds"
_TAKE = text(
    f"UPDATE {LEASE_TABLE} SET term = term + 1, holder = :holder, host = :host, stamp = 0, {_EXPIRY} "
    "WHERE term = :term AND expires <= clock_timestamp()"
)
_OURS = "term = :term AND holder = :holder"
_RENEW = text(f"UPDATE {LEASE_TABLE} SET {_EXPIRY} WHERE {_OURS}")
_RELEASE = text(f"UPDATE {LEASE_TABLE} SET expires = 'epoch', seconds = 0 WHERE {_OURS}")
FENCE = text(f"SELECT 1 FROM {LEASE_TABLE} WHERE {_OURS} AND expires > clock_timestamp() FOR KEY SHARE")
STAMP = text(f"UPDATE {LEASE_TABLE} SET stamp = :stamp WHERE {_OURS}")
LAST_STAMP = text(f"SELECT stamp FROM {LEASE_TABLE} WHERE {_OURS} FOR SHARE")


def elapsed() -> float:
    """Monotonic seconds that go on while the machine is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


@dataclass
class Term:
    """One controller's time as the leader."""

    address: Address
    number: int
    holder: str
    deadline: float
    """On the clock `elapsed`. It counts from before the lease was asked for, so it precedes the database's expiry."""

    def holds(self) -> bool:
        return elapsed() < self.deadline

    @property
    def key(self) -> dict[str, object]:
        return {"term": self.number, "holder": self.holder}


def store_session(holder: str) -> str:
    return f"healthguard store {holder}"


class Lease:
    """One controller's access to the lease row. The election calls it, always from the same thread.

    Each method can raise StoreError, and can be tried again after it.
    """

    def __init__(self, address: Address, cluster: str, seconds: float) -> None:
        self.address, self.seconds = address, seconds
        self.leader: str | None = None
        """The host of the other controller that led at the last look."""
        self._cluster, self._holder = cluster, secrets.token_hex(8)
        self._session = PostgresSession(address, f"healthguard lease {self._holder}", autocommit=True)
        self._timeout = max(seconds / 3, 1.0)
        self._checked: int | None = None
        """The term in which the database's format was last checked."""
        self._seen: object = None
        self._not_before = -math.inf

    def take(self) -> Term | None:
        """Begins a new term, if the last one has expired."""
        try:
            return self._take()
        except StoreError:
            self._checked = None
            # The leader may have lost its connection too. Waiting lets it reconnect first and keep its term.
            self._not_before = max(self._not_before, elapsed() + self.seconds / 2)
            raise

    def renew(self, term: Term) -> bool:
        """Returns False if another controller has led since. Otherwise the term goes on, even if it had expired."""
        asked = elapsed()
        try:
            with self._session.transaction(self._timeout) as connection:
                ours = _exists(connection) and connection.execute(_RENEW, term.key | {"seconds": self.seconds}).rowcount
        except StoreError:
            self._checked = None
            raise
        term.deadline = asked + TRUSTED * self.seconds if ours else -math.inf
        return bool(ours)

    def release(self, term: Term) -> None:
        term.deadline = -math.inf
        with self._session.transaction(self._timeout) as connection:
            connection.execute(_RELEASE, term.key)

    def examine(self) -> None:
        """Raises what `take` would, and changes nothing."""
        with self._session.transaction(self._timeout) as connection:
            if _exists(connection):
                self._read(connection)
                check_format(connection, str(self.address))
            else:
                self._check_new(connection)

    def close(self) -> None:
        self._session.close()

    def abort(self) -> None:
        self._session.abort()

    def _take(self) -> Term | None:
        if self._checked is None:
            self._set_up()
        with self._session.transaction(self._timeout) as connection:
            row = self._read(connection)
            if self._checked != row.term:
                check_format(connection, str(self.address))
                self._checked = row.term
            if self._seen != (seen := (row.term, row.expires)):
                # If the database's clock is set forward, that must not end a lease which we saw being renewed just now.
                renewed = self._seen is not None
                self._seen, self._not_before = seen, elapsed() + TRUSTED * row.seconds if renewed else -math.inf
            self.leader = None if row.expired or row.holder == self._holder else row.host
            if not row.expired or elapsed() < self._not_before:
                return None
            end_sessions(connection, store_session(row.holder))
            asked = elapsed()
            claim = {"term": row.term, "holder": self._holder, "host": socket.gethostname(), "seconds": self.seconds}
            if not connection.execute(_TAKE, claim).rowcount:
                return None
        return Term(self.address, row.term + 1, self._holder, asked + TRUSTED * self.seconds)

    def _read(self, connection: Connection) -> Row[Any]:
        row = connection.execute(_READ).first()
        if row is None:
            raise StoreError(f"the table {LEASE_TABLE} in {self.address} has been emptied; drop it")
        if row.cluster != self._cluster:
            raise StoreError(
                f"{self.address} holds the state of the cluster '{row.cluster}'; "
                f"give '{self._cluster}' a database or a schema of its own"
            )
        return row

    def _check_new(self, connection: Connection) -> None:
        check_format(connection, str(self.address))
        encoding = connection.exec_driver_sql("SHOW server_encoding").scalar_one()
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise StoreError(f"{self.address} has the encoding {encoding}; create one with ENCODING 'UTF8'")
        if not connection.exec_driver_sql("SELECT has_schema_privilege(current_schema(), 'CREATE')").scalar():
            raise StoreError(f"this role may create no tables in {self.address}; let it own the database or a schema")

    def _set_up(self) -> None:
        with self._session.transaction(self._timeout) as connection:
            if _exists(connection):
                return
        once = PostgresSession(self.address, f"healthguard set-up {self._holder}")
        try:
            with once.transaction(_SET_UP_SECONDS) as connection:
                connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _SET_UP_LOCK})
                if not _exists(connection):
                    self._check_new(connection)
                    connection.exec_driver_sql(_CREATE)
                    connection.execute(_FIRST, {"cluster": self._cluster})
        finally:
            once.close()


def _exists(connection: Connection) -> bool:
    query = text("SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = :name")
    return connection.execute(query, {"name": LEASE_TABLE}).first() is not None


def leader(address: Address) -> str | None:
    """The host of the controller that leads. None if none does, or the database cannot be read. It only reads."""
    session = PostgresSession(address, f"healthguard look {secrets.token_hex(8)}")
    try:
        with session.transaction(_LOOK_SECONDS) as connection:
            query = f"SELECT host FROM {LEASE_TABLE} WHERE expires > clock_timestamp()"
            host: str | None = connection.exec_driver_sql(query).scalar()
            return host
    except StoreError:
        return None
    finally:
        session.close()
