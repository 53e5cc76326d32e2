"""An entry of a PostgreSQL index holds 2,704 bytes. A longer key is stored as its digest, and in front of its body."""

import hashlib
import json

from sqlalchemy import Connection

_LONGEST = 350
"""Characters, each of which can take seven bytes once it is escaped."""
_DIGEST = "\uffffdigest "


def fitted(connection: Connection, key: str) -> str:
    if connection.dialect.name == "sqlite" or (len(key) <= _LONGEST and not key.startswith(_DIGEST)):
        return key
    return _DIGEST + hashlib.sha256(json.dumps(key).encode()).hexdigest()


def packed(connection: Connection, key: str, body: bytes | None) -> dict[str, str | bytes | None]:
    if (short := fitted(connection, key)) != key and body is not None:
        body = json.dumps(key).encode() + b"\n" + body
    return {"key": short, "body": body}


def unpacked(connection: Connection, key: str, body: bytes) -> tuple[str, bytes]:
    if connection.dialect.name == "sqlite" or not key.startswith(_DIGEST):
        return key, body
    whole, _, body = body.partition(b"\n")
    return json.loads(whole), body
