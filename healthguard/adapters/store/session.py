"""One connection to PostgreSQL: made when it is needed, dropped after any failure, and never waited on for long.

Everything here blocks. Only one thread may use it, except that any thread may call `abort`.
"""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psycopg
from sqlalchemy import Connection, NullPool, create_engine, text
from sqlalchemy.exc import DBAPIError

from healthguard.adapters.store.address import Address
from healthguard.adapters.store.errors import StoreError
from healthguard.model.text import one_line

CONNECT_SECONDS = 3
IDLE_SECONDS = 15
"""How long the server lets a frozen controller keep a transaction open."""

_SET_UP = f"""SELECT set_config('idle_in_transaction_session_timeout', '{IDLE_SECONDS}s', false),
    set_config('default_transaction_isolation', 'read committed', false),
    set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), false)"""
_END_OTHERS = text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
    "WHERE application_name = :name AND usename = session_user AND pid <> pg_backend_pid()"
)


def end_sessions(connection: Connection, name: str) -> None:
    """Ends the other sessions of this name, with their transactions and locks. A role may end only its own."""
    connection.execute(_END_OTHERS, {"name": name})


class PostgresSession:
    def __init__(self, address: Address, name: str, autocommit: bool = False) -> None:
        """`name` is unique: the server shows it as `application_name`."""
        self.address, self._name = address, name
        self._engine = create_engine(
            "postgresql+psycopg://",
            creator=self._connect,
            poolclass=NullPool,
            isolation_level="AUTOCOMMIT" if autocommit else None,
            use_native_hstore=False,
        )
        self._connection: Connection | None = None
        self._socket: socket.socket | None = None
        self._socket_lock = threading.Lock()
        self._password = ""
        self._timed_out = self._aborted = False

    @contextmanager
    def transaction(self, seconds: float) -> Iterator[Connection]:
        """Raises StoreError, at the latest after `seconds` and the time allowed for connecting."""
        self._timed_out = False
        watchdog = threading.Timer(seconds + (0 if self._connection else CONNECT_SECONDS), self._give_up)
        watchdog.daemon = True
        watchdog.start()
        try:
            if self._connection is None:
                self._connection = self._engine.connect()
                with self._connection.begin():
                    self._connection.exec_driver_sql(_SET_UP)
                    # The server may not have noticed that the last connection is gone.
                    end_sessions(self._connection, self._name)
            with self._connection.begin():
                yield self._connection
        except (DBAPIError, psycopg.Error) as error:
            self.close()
            reason = "it did not answer in time" if self._timed_out else self._describe(getattr(error, "orig", error))
            raise StoreError(f"cannot use {self.address}: {reason}") from None
        finally:
            watchdog.cancel()

    def abort(self) -> None:
        """Makes the running transaction fail, and every later one too. Any thread may call it."""
        self._aborted = True
        self._give_up()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(DBAPIError, psycopg.Error):
                connection.invalidate()
                connection.close()
        self._set_socket(None)

    def _connect(self) -> psycopg.Connection:
        if self._aborted:
            raise StoreError(f"the connection to {self.address} is closed")
        given = self.address.parameters()
        self._password = given.get("password", "")
        defaults = {"connect_timeout": str(CONNECT_SECONDS), "target_session_attrs": "read-write"}
        ours = {"application_name": self._name, "client_encoding": "UTF8"}
        try:
            driver = psycopg.connect(psycopg.conninfo.make_conninfo("", **(defaults | given | ours)))
        except UnicodeError:
            raise StoreError(f"cannot use {self.address}: that is not a host name") from None
        self._set_socket(socket.socket(fileno=os.dup(driver.fileno())))
        return driver

    def _set_socket(self, duplicate: socket.socket | None) -> None:
        with self._socket_lock:
            if self._socket:
                self._socket.close()
            self._socket = duplicate

    def _give_up(self) -> None:
        # If the server is frozen but its kernel still answers, no time-out fires. Shutting the socket down works.
        with self._socket_lock, suppress(OSError):
            self._timed_out = True
            if self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)

    def _describe(self, error: BaseException) -> str:
        """Only the error's first line is used, because the rest can quote SQL and stored values."""
        line = str(error).strip().partition("\n")[0].rpartition("failed: ")[2].removeprefix("FATAL:").strip()
        # A short password is also a part of ordinary words, and hiding it there would give it away.
        return one_line(line.replace(self._password, "***") if len(self._password) >= 12 else line, 300)
