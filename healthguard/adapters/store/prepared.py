"""Runs the writes of a decision quickly, because a cordon waits for them.

SQLAlchemy spends several times as long on a statement as SQLite does. So for SQLite each is compiled once, and handed
straight to the driver. With PostgreSQL the round trip costs far more, so SQLAlchemy is used as usual.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Dialect, Insert, Table
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.dml import UpdateBase

Row = Mapping[str, Any]
Compiled = tuple[str, list[tuple[str, Callable[[Any], Any] | None]]]
"""The SQL, and each parameter's name and the function that converts its value."""


class PreparedWrite:
    """A statement that takes all its parameters from each row. The rows must always have the same keys."""

    def __init__(self, statement: UpdateBase) -> None:
        self._statement = statement
        self._compiled: Compiled | None = None

    def run(self, connection: Connection, rows: Sequence[Row]) -> None:
        """Runs in the connection's transaction. It may raise the driver's own errors."""
        if not rows:
            return
        if connection.dialect.name != "sqlite":
            connection.execute(self._statement, rows)
            return
        sql, parameters = self._compiled = self._compiled or self._compile(connection.dialect, list(rows[0]))
        values = [[adapt(row[name]) if adapt else row[name] for name, adapt in parameters] for row in rows]
        connection.connection.cursor().executemany(sql, values)

    def _compile(self, dialect: Dialect, keys: list[str]) -> Compiled:
        compiled = self._statement.compile(dialect=dialect, column_keys=keys)
        assert isinstance(compiled, SQLCompiler) and compiled.positiontup
        types = {name: compiled.binds[name].type.dialect_impl(dialect) for name in compiled.positiontup}
        return compiled.string, [(name, types[name].bind_processor(dialect)) for name in compiled.positiontup]


def upsert(table: Table, dialect: str) -> Insert:
    """An insert that overwrites the row with the same primary key."""
    statement = postgresql.insert(table) if dialect == "postgresql" else sqlite.insert(table)
    others = {column.name: statement.excluded[column.name] for column in table.c if not column.primary_key}
    return statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=others)
