"""Brings a database to the format that this version writes. Formats are numbered from 1, and never go back."""

import threading
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, inspect

from healthguard.adapters.store.errors import StoreError

LEASE_TABLE = "lease"
"""In PostgreSQL only. It is there before the first migration."""

# Alembic keeps the migration in progress in module globals.
_ONE_AT_A_TIME = threading.Lock()


def upgrade(connection: Connection, where: str) -> None:
    """Runs inside the caller's transaction, so a migration that fails leaves the old format whole."""
    with _ONE_AT_A_TIME:
        if not check_format(connection, where):
            command.upgrade(_config(connection), "head")


def check_format(connection: Connection, where: str) -> bool:
    """Returns whether it needs no migration. Raises StoreError if this version cannot use it."""
    known = [script.revision for script in ScriptDirectory.from_config(_config(connection)).walk_revisions()]
    # The tables are read first, because another controller's first migration may commit in between.
    tables = set(inspect(connection).get_table_names())
    found = MigrationContext.configure(connection).get_current_revision()
    shared = connection.dialect.name == "postgresql"
    if found is None and tables - ({LEASE_TABLE} if shared else set()):
        own = "a database or a schema" if shared else "a folder"
        raise StoreError(f"{where} is not a healthguard database; give `state` {own} of its own")
    if found is not None and found not in known:
        raise StoreError(
            f"{where} was written by a later version of healthguard (format {found}; this one reads up to "
            f"{known[0]}); run that version, or restore a backup from before the upgrade"
        )
    return found == known[0]


def _config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config
