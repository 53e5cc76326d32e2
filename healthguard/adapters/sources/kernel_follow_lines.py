"""The lines of a growing log file, one at a time, to faults and to signs of a boot.

It takes every style with one entry to a line. A line without a driver's words costs one search.
"""

import re

from msgspec.structs import replace

from healthguard.adapters.formats.kernel_log import BANNER, BOOT_MARKER, REPEATED_LAST, line_event
from healthguard.adapters.formats.kernel_messages import MessageParser, Record, fault_keywords, read_record
from healthguard.adapters.formats.log_lines import Line, Origin
from healthguard.adapters.formats.log_records import read_entries
from healthguard.model.report import Event


def _entry(row: bytes, above: bytes = b"") -> Line | None:
    """None for a program's line, also when it runs on from the one above."""
    lines = read_entries((above + b"\n" + row).decode(errors="replace"))
    return next((line for line in lines if line.number == 2 and line.origin is not Origin.PROGRAM), None)


class BootSigns:
    """A sign is the kernel's banner, journalctl's marker, or kmsg records that start counting afresh."""

    def __init__(self) -> None:
        self._last: Record | None = None

    def starts_boot(self, row: bytes) -> bool:
        if record := read_record(row):
            last, self._last = self._last, record
            if last and record.sequence < last.sequence and record.microseconds < last.microseconds:
                return True
            if not record.from_kernel:
                return False
        if not (b"Linux version " in row or row.startswith(b"-- ")) or not (line := _entry(row)):
            return False
        return bool(BANNER.match(line.message) or BOOT_MARKER.match(line.message))


class Faults:
    def __init__(self, boot_id: str, user_records: bool) -> None:
        self._boot_id, self._user_records = boot_id.replace("-", ""), user_records
        self._parser = MessageParser()
        self._keywords = re.compile("|".join(map(re.escape, (*fault_keywords(), "last message repeated"))).encode())
        self._head = b""
        self._previous: Event | None = None

    def feed(self, row: bytes) -> Event | None:
        previous, self._previous = self._previous, None
        indented = row[:1].isspace()
        if not indented:
            self._head = row
        if not self._keywords.search(row):
            return None
        if (record := read_record(row)) and not (record.from_kernel or self._user_records):
            return None
        line = _entry(row, self._head if indented else b"")
        if not line or (line.boot_id and line.boot_id.replace("-", "") != self._boot_id):
            return None
        if previous and (again := REPEATED_LAST.match(line.message)):
            self._previous = previous
            return replace(previous, count=max(1, int(again["count"])))
        self._previous = line_event(line, self._parser, "")
        return self._previous
