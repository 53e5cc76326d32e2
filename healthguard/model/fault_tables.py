"""The catalogue's tables, read from `data/` on first use.

A row says what a code means by itself. `fault_text` refines the few codes whose log line says more.
"""

import csv
import re
from collections.abc import Iterator, Mapping
from enum import StrEnum
from functools import cache
from pathlib import Path

from msgspec import Struct


class XidClass(StrEnum):
    FATAL = "fatal"
    DEGRADING = "degrading"
    APPLICATION = "application"
    BENIGN = "benign"
    UNKNOWN = "unknown"


class Remedy(StrEnum):
    """The first repair step to try."""

    NONE = "none"
    RESET = "reset"
    REBOOT = "reboot"


class Entry(Struct, frozen=True):
    kind: str
    code: int | None
    xid_class: XidClass
    remedy: Remedy
    meaning: str


def _read(kind: str) -> Iterator[tuple[Entry, dict[str, str]]]:
    text = (Path(__file__).parent / "data" / f"{kind}.csv").read_text(encoding="utf-8")
    for row in csv.DictReader(text.splitlines()):
        code = int(row["code"]) if "code" in row else None
        yield Entry(kind, code, XidClass(row["class"]), Remedy(row["remedy"]), row["meaning"]), row


@cache
def numbered() -> Mapping[tuple[str, int | None], Entry]:
    """Xids, then SXids, by kind and code."""
    return {(kind, entry.code): entry for kind in ("xid", "sxid") for entry, _ in _read(kind)}


@cache
def amd() -> tuple[tuple[re.Pattern[str], Entry], ...]:
    """amdgpu numbers nothing, so each of its errors has a pattern for the words that it starts with."""
    return tuple((re.compile(rf"(?<!\w)(?:{row['pattern']})", re.IGNORECASE), entry) for entry, row in _read("amd"))
