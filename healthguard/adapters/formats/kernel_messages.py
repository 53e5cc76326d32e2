"""Kernel messages to fault events, one message at a time.

A message is what the kernel printed, with no time stamp or other prefix. Every pattern is anchored at its start, so
that a process name quoted further along cannot pass for a fault. Whether the kernel really wrote the message is for
the caller to know. A message from any other driver costs one prefix test.
"""

import re
from typing import NamedTuple

from healthguard.model.report import Event, normal_pci
from healthguard.model.text import one_line
from healthguard.vendors.amd.faults import known_errors

MAX_TEXT = 1000
_MAX_DEVICES = 1024

_DRIVERS = ("NVRM:", "nvidia-nvswitch", "SXid", "amdgpu", "[drm")
_LINE_BREAK = re.compile(r"(?:\\x0a|#012|\n)\s*")
_RECORD = re.compile(rb"(\d{1,4}),(\d{1,20}),(\d{1,20})(?:,[^;\s]{0,200})?;")


class Record(NamedTuple):
    """The header of a /dev/kmsg record."""

    from_kernel: bool
    sequence: int
    microseconds: int
    start: int
    """Where the message starts."""


def read_record(row: bytes) -> Record | None:
    found = _RECORD.match(row)
    return Record(int(found[1]) < 8, int(found[2]), int(found[3]), found.end()) if found else None


def _pattern(text: str) -> re.Pattern[str]:
    """In these patterns a space is any run of white space, and <PCI> stands for an address."""
    address = r"(?:PCI:)?(?P<pci>[0-9a-fA-F]{1,8}(?::[0-9a-fA-F]{1,2}){1,2}(?:\.[0-7])?)"
    return re.compile(text.replace("<PCI>", address).replace(" ", r"\s++"), re.ASCII)


_NVRM = _pattern(r"NVRM:\s*(?:GPU\d+:? )?")
_XID = _pattern(r"Xid\s*\(<PCI>(?:\s[^)]{0,40})?\):\s*(?P<code>\d{1,9})\b")
_OFF_BUS = _pattern(r"(?:GPU (?:at )?<PCI>:? )?(?:GPU )?has fallen off the bus")
_INIT_FAILED = _pattern(r"(?:GPU <PCI>: )?(?:RmInitAdapter failed|(?P<echo>rm_init_adapter(?:\(\d+\))? failed))")
_IDENTITY = _pattern(r"GPU at <PCI>: (?P<uuid>GPU-[\w-]{1,64})")
_NOTICE_START = _pattern(r"The NVIDIA GPU <PCI>")
_NOTICE_MIDDLE = _pattern(r"\(PCI ID:|installed in this system")
_NOTICE_END = _pattern(r"(?:has )?fallen off the bus")
_SXID = _pattern(
    r"(?:nvidia-nvswitch\d*: )?SXid\s*\(<PCI>\):\s*(?P<code>\d{1,9})\b(?P<detail>, (?:Severity \d|Data \{))?"
)
_AMD_LEAD = _pattern(
    r"(?:amdgpu <PCI>: )?(?:amdgpu: |\[drm(?::[\w.]+(?: \[\w+\])?)?\] |\*ERROR\* |ERROR: |\{\d+\}\s*"
    r"|socket: \d+,? die: \d+,? ){0,6}"
)


def _pci(found: re.Match[str]) -> str | None:
    return normal_pci(found["pci"]) if found["pci"] else None


class MessageParser:
    """Reads the messages of one boot of one machine, in order.

    A line that only restates the one before it gives no second event: an SXid's `Severity` and `Data` lines, and the
    `rm_init_adapter` line. Met alone, each is an event.
    """

    def __init__(self) -> None:
        self.uuids: dict[str, str] = {}
        """By PCI address, for the GPUs that the driver has named so far."""
        self._notice: tuple[str | None, str] | None = None
        self._failed_init: Event | None = None
        self._last_sxid: dict[str | None, int] = {}

    def feed(self, message: str, event_id: str | int | None = None) -> Event | None:
        """The fault that this message reports or completes. Its line breaks may be real, `\\x0a` or `#012`."""
        if not message.startswith(_DRIVERS) and self._notice is None:
            return None
        text = one_line(_LINE_BREAK.sub(" ", message[: 4 * MAX_TEXT]), MAX_TEXT)
        if lead := _NVRM.match(text):
            event = self._nvidia(text, lead.end())
        else:
            event = self._switch(text) or _amd(text) or self._continue_notice(text, 0)
        if event:
            event.id = event_id
            event.uuid = self.uuids.get(event.pci or "")
        return event

    def _nvidia(self, text: str, start: int) -> Event | None:
        failed_init, self._failed_init = self._failed_init, None
        if self._notice and (_NOTICE_MIDDLE.match(text, start) or _NOTICE_END.match(text, start)):
            return self._continue_notice(text, start)
        self._notice = None
        if found := _XID.match(text, start):
            return Event("xid", code=int(found["code"]), pci=_pci(found), text=text)
        if found := _OFF_BUS.match(text, start):
            return Event("fallen_off_bus", pci=_pci(found), text=text)
        if _NOTICE_END.match(text, start):
            return Event("fallen_off_bus", text=text)
        if found := _NOTICE_START.match(text, start):
            return self._extend_notice(_pci(found), text)
        if found := _INIT_FAILED.match(text, start):
            event = Event("init_failed", pci=_pci(found), text=text)
            if found["echo"]:
                return None if failed_init and failed_init.pci == event.pci else event
            self._failed_init = event
            return event
        if (found := _IDENTITY.match(text, start)) and (pci := _pci(found)) and len(self.uuids) < _MAX_DEVICES:
            self.uuids[pci] = found["uuid"]
        return None

    def _continue_notice(self, text: str, start: int) -> Event | None:
        if self._notice and (_NOTICE_MIDDLE.match(text, start) or _NOTICE_END.match(text, start)):
            pci, so_far = self._notice
            return self._extend_notice(pci, f"{so_far[-MAX_TEXT:]} {text}")
        return None

    def _extend_notice(self, pci: str | None, text: str) -> Event | None:
        """Several of the driver's notices start alike. Only the end tells a lost GPU from an unsupported one."""
        if "fallen off the bus" in text:
            self._notice = None
            return Event("fallen_off_bus", pci=pci, text=one_line(text, MAX_TEXT))
        self._notice = pci, text
        return None

    def _switch(self, text: str) -> Event | None:
        found = _SXID.match(text)
        if not found:
            return None
        pci, code = _pci(found), int(found["code"])
        if found["detail"] and self._last_sxid.get(pci) == code:
            return None
        if len(self._last_sxid) >= _MAX_DEVICES:
            self._last_sxid.clear()
        self._last_sxid[pci] = code
        return Event("sxid", code=code, pci=pci, text=text)


def _amd(text: str) -> Event | None:
    lead = _AMD_LEAD.match(text)
    if lead and "amdgpu" in lead[0] and any(pattern.match(text, lead.end()) for pattern, _ in known_errors()):
        return Event("amd", pci=_pci(lead), text=text)
    return None
