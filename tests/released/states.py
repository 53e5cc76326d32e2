"""Dumps, restores and reads a controller's database with plain SQL. A state is a folder or a PostgreSQL URL."""

import json
import re
import socket
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import psycopg

from tests.clusters import postgres


def _connect(state):
    return closing(sqlite3.connect(state / "healthguard.db") if isinstance(state, Path) else psycopg.connect(state))


def dump(state):
    """SQL in which the JSON documents are text, so that a person can read them."""
    if isinstance(state, Path):
        with _connect(state) as database:
            text = "\n".join(database.iterdump()) + "\n"
        return re.sub(r"X'([0-9A-F]+)'(?=\);$)", lambda blob: _as_text(bytes.fromhex(blob[1])), text, flags=re.M)
    flags = ["--inserts", "--no-owner", f"--dbname={state}?options=-cbytea_output%3Descape"]
    text = subprocess.check_output([postgres.install() / "pg_dump", *flags], text=True)
    lines = [line for line in text.splitlines() if line and not line.startswith(("--", "\\"))]
    return "\n".join(lines).replace(f"'{socket.gethostname()}", "'controller") + "\n"


def _as_text(blob):
    return "CAST('{}' AS BLOB)".format(blob.decode().replace("'", "''"))


def restore(state, sql):
    if isinstance(state, Path):
        state.mkdir()
    with _connect(state) as database:
        (database.executescript if isinstance(state, Path) else database.execute)(sql)
        database.commit()
    return state


def documents(state):
    """Each stored JSON document, by its kind (or else its table) and its key."""
    query = """SELECT kind, key, body FROM records UNION ALL SELECT 'findings', id, body FROM findings
        UNION ALL SELECT 'tickets', key, body FROM tickets
        UNION ALL SELECT 'outbox', CAST(id AS TEXT), body FROM outbox WHERE body IS NOT NULL"""
    return {(kind, key): json.loads(body) for kind, key, body in rows(state, query)}


def rows(state, query):
    with _connect(state) as database:
        return database.execute(query).fetchall()


def document_name(kind, key, names):
    """Some kinds hold several shapes of document. The first word of the key tells them apart."""
    name = f"{kind}/{re.split('[ -]', key)[0]}"
    return name if name in names else kind
