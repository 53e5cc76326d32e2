"""A column for any Python string. PostgreSQL takes no NUL, and neither database takes a lone surrogate.

One key that cannot be stored would fail every later commit, so each such character is stored as U+FFFF and four hex
digits. All other text is stored as it is.
"""

import re

from sqlalchemy import Dialect, Text, TypeDecorator

_AWKWARD = r"[\ud800-\udfff]|\uffff(?=[0-9a-f]{4})"
_TO_ESCAPE = {"sqlite": re.compile(_AWKWARD), "postgresql": re.compile(rf"\x00|{_AWKWARD}")}
_ESCAPED = re.compile(r"\uffff([0-9a-f]{4})")


class AnyText(TypeDecorator[str]):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and _TO_ESCAPE[dialect.name].sub(lambda found: f"\uffff{ord(found[0]):04x}", value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        return value and _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value)
