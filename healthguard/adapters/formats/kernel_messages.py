"""Turns kernel messages into fault events, one message at a time.

A message is what the kernel printed, without a time stamp or any other prefix. A built-in pattern starts where the
message starts, or is longer than a process name, so a name that a message quotes cannot look like a fault. The caller
must check that the kernel really wrote the message. Most messages cost only a prefix test and a few keyword searches.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from healthguard.adapters.formats.message_matcher import MessageMatcher, index_with
from healthguard.catalogue import KINDS, code_of
from healthguard.model.events import KernelMessage, pci_in
from healthguard.model.report import Event
from healthguard.model.text import one_line
from healthguard.vendors.base import MAX_TEXT
from healthguard.vendors.registry import VENDORS

_NEW_BOOT = "Linux version "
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


def fault_keywords(messages: Sequence[KernelMessage] = ()) -> tuple[str, ...]:
    """A log line without any of these words cannot be part of a fault."""
    of_vendors = (word for vendor in VENDORS for word in vendor.log_keywords)
    return (*of_vendors, *kind_prefixes(), *index_with(tuple(messages)).keywords, _NEW_BOOT)


class MessageParser:
    """Reads the messages of one boot of one machine, in order. It tries the vendors, the kinds, and the table."""

    def __init__(self, messages: Sequence[KernelMessage] = ()) -> None:
        self.uuids: dict[str, str] = {}
        """By PCI address, for the GPUs that a driver has named so far."""
        self._parsers = [vendor.kernel_parser(self.uuids) for vendor in VENDORS]
        self._patterns = [(kind.name, kind.log_pattern) for kind in KINDS.values() if kind.log_pattern]
        self._prefixes = (*(prefix for vendor in VENDORS for prefix in vendor.log_prefixes), *kind_prefixes())
        self._unfinished = False
        self._matcher, self._position = MessageMatcher(), 0
        self._is_first_read = True
        self.use(messages)

    def use(self, messages: Sequence[KernelMessage]) -> None:
        """Looks for these messages of the site from now on. Any thread may call it."""
        self._matcher.index = index_with(tuple(messages))

    def feed(self, message: str, event_id: str | int | None = None) -> Event | None:
        """The fault that this message reports or completes. Its line breaks may be real, `\\x0a` or `#012`."""
        self._position += 1
        if message.startswith(_NEW_BOOT):
            self._matcher.forget()
        message = message[: 4 * MAX_TEXT]
        of_vendor, of_table = self._unfinished or message.startswith(self._prefixes), self._matcher.index.may_match
        if not of_vendor and not of_table(message):
            return None
        text = one_line(_LINE_BREAK.sub(" ", message), MAX_TEXT)
        event = self._parse(text) if of_vendor else None
        if (event is None or code_of(event) is None) and of_table(text):
            # A policy can move a code to another class. For any other message, only a pattern can do that.
            event = self._matcher.match(text, self._position, event_id) or event
        if event:
            event.id = event_id if event.id is None else event.id
            event.uuid = self.uuids.get(event.pci or "")
        return event

    def skip(self) -> None:
        """Counts a message that has none of the `fault_keywords`."""
        self._position += 1

    def _parse(self, text: str) -> Event | None:
        event = None
        self._unfinished = False
        for parser in self._parsers:
            event = event or parser.parse(text)
            self._unfinished |= parser.unfinished
        for kind, pattern in () if event else self._patterns:
            if found := pattern.match(text):
                return Event(kind, pci=pci_in(found), text=text)
        return event

    def waiting(self) -> list[Event]:
        """The faults whose outcome the log has not shown. At the end of a saved log, they count as they are."""
        return self._matcher.waiting()

    def overdue(self, now: float) -> list[Event]:
        """For a live log, after each read: the faults that have waited long enough. Each is returned once.

        The first read gives old lines, so their faults do not wait.
        """
        at_once, self._is_first_read = self._is_first_read, False
        return self._matcher.overdue(now, at_once)

    def timeout_ms(self, now: float) -> float | None:
        """How long a live reader may sleep before it calls `overdue` again. None: until the next message."""
        deadline = self._matcher.next_deadline()
        return None if deadline is None else max(0, deadline - now) * 1000

    def forget(self) -> None:
        """The lines so far were of an earlier boot, so no fault of theirs waits any more."""
        self._matcher.forget()
