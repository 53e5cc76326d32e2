"""Makes any Python string usable as a key. One key that cannot be stored would make every later commit fail."""

import hashlib
import json
import re

from sqlalchemy import Connection, Dialect, Text, TypeDecorator

_LONGEST = 350
"""An entry of a PostgreSQL index holds 2,704 bytes, and one character can take seven bytes once it is escaped."""
_DIGEST = "\uffffdigest "


def stored_key(connection: Connection, key: str) -> str:
    """The key itself, or its digest if it is too long for a PostgreSQL index."""
    if connection.dialect.name == "sqlite" or (len(key) <= _LONGEST and not key.startswith(_DIGEST)):
        return key
    return _DIGEST + hashlib.sha256(json.dumps(key).encode()).hexdigest()


def pack_record(connection: Connection, key: str, body: bytes | None) -> dict[str, str | bytes | None]:
    """The columns of a record. A key that is stored as its digest is also stored whole, in front of the body."""
    if (short := stored_key(connection, key)) != key and body is not None:
        body = json.dumps(key).encode() + b"\n" + body
    return {"key": short, "body": body}


def unpack_record(connection: Connection, key: str, body: bytes) -> tuple[str, bytes]:
    if connection.dialect.name == "sqlite" or not key.startswith(_DIGEST):
        return key, body
    whole, _, body = body.partition(b"\n")
    return json.loads(whole), body


_UNSTORABLE = r"[\ud800-\udfff]|\uffff(?=[0-9a-f]{4})"
_TO_ESCAPE = {"sqlite": re.compile(_UNSTORABLE), "postgresql": re.compile(rf"\x00|{_UNSTORABLE}")}
_ESCAPED = re.compile(r"\uffff([0-9a-f]{4})")


class AnyText(TypeDecorator[str]):
    """A column for any string. PostgreSQL takes no NUL, and neither database takes a lone surrogate.

    Each such character is stored as U+FFFF and four hex digits. All other text is stored as it is.
    """

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and _TO_ESCAPE[dialect.name].sub(lambda found: f"\uffff{ord(found[0]):04x}", value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        return value and _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value)
