"""Turns kernel messages into fault events, one message at a time.

A message is what the kernel printed, without a time stamp or any other prefix. Every pattern is anchored at the start
of the message, so a process name that is quoted later in it cannot look like a fault. The caller must check that the
kernel really wrote the message. A message from any other driver costs one prefix test.
"""

import re
from typing import NamedTuple

from healthguard.catalogue import KINDS
from healthguard.model.events import pci_in
from healthguard.model.report import Event
from healthguard.model.text import one_line
from healthguard.vendors.base import MAX_TEXT
from healthguard.vendors.registry import VENDORS

_LINE_BREAK = re.compile(r"(?:\\x0a|#012|\n)\s*")
_RECORD = re.compile(rb"(\d{1,4}),(\d{1,20}),(\d{1,20})(?:,[^;\s]{0,200})?;")


class KmsgHeader(NamedTuple):
    """The header of a /dev/kmsg record."""

    from_kernel: bool
    sequence: int
    microseconds: int
    start: int
    """Where the message starts."""


def read_record(row: bytes) -> KmsgHeader | None:
    found = _RECORD.match(row)
    return KmsgHeader(int(found[1]) < 8, int(found[2]), int(found[3]), found.end()) if found else None


def kind_prefixes() -> tuple[str, ...]:
    """The prefixes of the kinds of event that have their own pattern."""
    return tuple(prefix for kind in KINDS.values() for prefix in kind.log_prefixes)


def fault_keywords() -> tuple[str, ...]:
    """A log line without any of these words cannot be part of a fault."""
    return (*(word for vendor in VENDORS for word in vendor.log_keywords), *kind_prefixes())


class MessageParser:
    """Reads the messages of one boot of one machine, in order. It tries each vendor, then each kind's pattern."""

    def __init__(self) -> None:
        self.uuids: dict[str, str] = {}
        """By PCI address, for the GPUs that a driver has named so far."""
        self._parsers = [vendor.kernel_parser(self.uuids) for vendor in VENDORS]
        self._patterns = [(kind.name, kind.log_pattern) for kind in KINDS.values() if kind.log_pattern]
        self._prefixes = (*(prefix for vendor in VENDORS for prefix in vendor.log_prefixes), *kind_prefixes())
        self._unfinished = False

    def feed(self, message: str, event_id: str | int | None = None) -> Event | None:
        """The fault that this message reports or completes. Its line breaks may be real, `\\x0a` or `#012`."""
        if not message.startswith(self._prefixes) and not self._unfinished:
            return None
        event = self._parse(one_line(_LINE_BREAK.sub(" ", message[: 4 * MAX_TEXT]), MAX_TEXT))
        self._unfinished = False
        for parser in self._parsers:
            self._unfinished |= parser.unfinished
        if event:
            event.id = event_id
            event.uuid = self.uuids.get(event.pci or "")
        return event

    def _parse(self, text: str) -> Event | None:
        for parser in self._parsers:
            if event := parser.parse(text):
                return event
        for kind, pattern in self._patterns:
            if found := pattern.match(text):
                return Event(kind, pci=pci_in(found), text=text)
        return None
