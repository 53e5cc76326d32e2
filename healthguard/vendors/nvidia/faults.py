"""What NVIDIA's kinds of event mean: Xids, the SXids of an NVSwitch, and two messages without a code.

`xid.csv` and `sxid.csv` say what a code means by itself. For a few codes the log line says more, and the functions
here read it. The text may be a bare message or a whole line. It can hold a process name, which is up to 15 characters
that a user chooses, so each pattern is longer than that, or is searched for only after the name.
"""

import csv
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path

from msgspec.structs import replace

from healthguard.model.events import UNLISTED, DeviceType, EventClass, EventKind, FirstRepair, Meaning
from healthguard.model.report import Event

_FALLEN_OFF_BUS = 79
_LINK_DOWN = 149
_RECOVERY_ACTION_CHANGED = 154

_PROCESS_NAME = re.compile(r"\bname=.{0,15}(?:, |\Z)", re.DOTALL)

_REGISTERS = re.compile(r"\(\s*(0x[0-9a-f]{1,16}(?:[, ]+0x[0-9a-f]{1,16}){6})\s*\)", re.IGNORECASE)
_IGNORABLE_IN_FIRST = 1 << 0 | 1 << 23 | 1 << 30
_CORRECTED_IN_FIFTH = 1 << 20 | 1 << 23 | 1 << 26 | 1 << 29

_LINK_SEVERITY = re.compile(r"\b(non-?)?fatal\b", re.IGNORECASE)
_LINK_INTERRUPT = re.compile(r"Link +-?\d+ +\((0x[0-9a-f]{8})\b", re.IGNORECASE)
_LINK_DOWN_NEEDS_NO_RESET = (0x26, 0x28)

_RECOVERY_ACTION = re.compile(r"from 0x[0-9a-f]+ \([^()]{0,60}\) to 0x([0-9a-f]{1,8})\b", re.IGNORECASE)
_RECOVERY_ACTIONS = {
    0: Meaning(EventClass.BENIGN, FirstRepair.NONE, "the GPU needs no recovery any more"),
    1: Meaning(EventClass.FATAL, FirstRepair.RESET, "the driver asks for a GPU reset"),
    2: Meaning(EventClass.FATAL, FirstRepair.REBOOT, "the driver asks for a reboot of the node"),
    3: Meaning(EventClass.FATAL, FirstRepair.NONE, "the driver asks for all peer-to-peer work to stop"),
    4: Meaning(EventClass.FATAL, FirstRepair.RESET, "the driver asks for the GPU to be emptied and reset"),
    5: Meaning(EventClass.DEGRADING, FirstRepair.NONE, "the driver asks for the IMEX domain to be recovered"),
    6: Meaning(EventClass.FATAL, FirstRepair.REBOOT, "the driver asks for a reset of the PCI bus"),
    7: Meaning(EventClass.FATAL, FirstRepair.REBOOT, "the driver asks for a reboot of the whole system"),
}

_SWITCH_SEVERITY = re.compile(
    r"(?:^|\d, |^detected NVSwitch )"
    r"(?:(?P<fatal>Fatal\b|Severity 1\b)|(?P<nonfatal>Non-?fatal\b|Severity 0\b)|Data \{)",
    re.IGNORECASE,
)

_RESET_REQUEST = re.compile(r"\bRST: (?P<now>Yes|No), D-RST: (?P<later>Yes|No)\b")

_NO_HOST_MEMORY = re.compile(r"RmInitAdapter failed! \(0x[0-9a-f]+:0x51:")


@cache
def _table(file: str) -> Mapping[int, Meaning]:
    rows = csv.DictReader(Path(__file__).with_name(file).read_text(encoding="utf-8").splitlines())
    return {int(row["code"]): Meaning.from_row(row) for row in rows}


_xids, _sxids = partial(_table, "xid.csv"), partial(_table, "sxid.csv")


def _by_recovery_action(listed: Meaning, code: int, text: str) -> Meaning:
    found = _RECOVERY_ACTION.search(text)
    if not found:
        return listed
    action = int(found[1], 16)
    unlisted = f"the driver asks for recovery {action:#x}, which is not in the catalogue"
    return _RECOVERY_ACTIONS.get(action) or replace(UNLISTED, description=unlisted)


def _by_registers(listed: Meaning, code: int, text: str) -> Meaning:
    found = _REGISTERS.search(text)
    if not found:
        return listed
    first, second, third, fourth, fifth, *rest = (int(word, 16) for word in found[1].replace(",", " ").split())
    if any((first & ~_IGNORABLE_IN_FIRST, second, third, fourth, fifth & ~_CORRECTED_IN_FIFTH, *rest)):
        return listed
    if fifth:
        return Meaning(EventClass.DEGRADING, FirstRepair.NONE, "an NVLink corrected many errors")
    if first:
        return Meaning(EventClass.BENIGN, FirstRepair.NONE, "an NVLink event that needs no action")
    return listed


def _link_down_cause(text: str) -> int | None:
    """Bits 20-25 of the first register, if its low bits name a link-down event in either of NVIDIA's layouts."""
    found = _LINK_INTERRUPT.search(text)
    register = int(found[1], 16) if found else 0
    return register >> 20 & 0x3F if register & 0x3FF == 0x1C6 or register & 0x7F == 0x11 else None


def _by_link_severity(listed: Meaning, code: int, text: str) -> Meaning:
    name = _PROCESS_NAME.search(text)
    words = _LINK_SEVERITY.findall(text, name.end() if name else 0)
    if not words:
        return listed
    says_fatal = not words[-1]
    if says_fatal and code == _LINK_DOWN and _link_down_cause(text) in _LINK_DOWN_NEEDS_NO_RESET:
        description = "an NVLink went down for a cause in software or the host, and needs no reset"
        return replace(listed, description=description)
    if says_fatal:
        return Meaning(EventClass.FATAL, FirstRepair.RESET, f"{listed.description}, marked fatal")
    # NVIDIA lists no harmless case of a code that is fatal by itself, so a non-fatal one is still degrading.
    event_class = EventClass.DEGRADING if listed.event_class is EventClass.FATAL else EventClass.BENIGN
    return Meaning(event_class, FirstRepair.NONE, f"{listed.description}, marked non-fatal")


def _by_reset_request(listed: Meaning, code: int, text: str) -> Meaning:
    """`RST` asks for a reset at once, and `D-RST` for one when the other work on the GPU has ended."""
    found = _RESET_REQUEST.search(text)
    if found and found["now"] == "Yes":
        return Meaning(EventClass.FATAL, FirstRepair.RESET, f"{listed.description}; the driver asks for a GPU reset")
    if found and found["later"] == "Yes":
        request = "the driver asks for the GPU to be emptied and reset"
        return Meaning(EventClass.FATAL, FirstRepair.RESET, f"{listed.description}; {request}")
    return listed


_TEXT_READERS: dict[int, Callable[[Meaning, int, str], Meaning]] = {
    74: _by_registers,
    94: _by_reset_request,
    **dict.fromkeys((144, 145, 146, _LINK_DOWN, 150), _by_link_severity),
    _RECOVERY_ACTION_CHANGED: _by_recovery_action,
}


def xid_meaning(event: Event) -> Meaning:
    if event.code is None or not (listed := _xids().get(event.code)):
        return UNLISTED
    reader = _TEXT_READERS.get(event.code)
    return reader(listed, event.code, event.text or "") if reader else listed


def _undated_meaning(event: Event) -> Meaning:
    meaning = xid_meaning(event)
    event_class = EventClass.DEGRADING if meaning.event_class is EventClass.FATAL else meaning.event_class
    note = "time unknown: it was in the exporter's first scrape, and the GPU was busy and without errors then"
    return replace(meaning, event_class=event_class, description=f"{meaning.description} ({note})")


def _sxid_meaning(event: Event) -> Meaning:
    """An unlisted code has the severity that the driver gives it. A `Data` line only adds detail to an earlier line."""
    found = _SWITCH_SEVERITY.search(event.text or "")
    if event.code is not None and (listed := _sxids().get(event.code)):
        if listed.event_class is EventClass.BENIGN and found and (found["fatal"] or "").lower() == "fatal":
            return Meaning(EventClass.FATAL, FirstRepair.RESET, f"{listed.description}, marked fatal")
        return listed
    if not found:
        return UNLISTED
    if found["fatal"]:
        return Meaning(EventClass.FATAL, FirstRepair.RESET, "a switch error that the driver calls fatal")
    if found["nonfatal"]:
        return Meaning(EventClass.DEGRADING, FirstRepair.NONE, "a switch error that the driver calls non-fatal")
    return Meaning(EventClass.BENIGN, FirstRepair.NONE, "the registers behind a switch error")


def _init_failure_meaning(event: Event) -> Meaning:
    """Status 0x51 is a failed allocation. A job that fills the host's memory can cause it on a healthy GPU."""
    if _NO_HOST_MEMORY.search(event.text or ""):
        return Meaning(EventClass.DEGRADING, FirstRepair.NONE, "the driver had no memory to start the GPU")
    return Meaning(EventClass.FATAL, FirstRepair.REBOOT, "the driver could not start the GPU")


EVENT_KINDS = (
    EventKind(
        name="xid",
        meaning=xid_meaning,
        label="Xid",
        title="Xid",
        codes=_xids,
        depends_on_text=lambda code: code in _TEXT_READERS,
        recovery_code=_RECOVERY_ACTION_CHANGED,
        has_gauge=True,
    ),
    EventKind(name="undated_xid", meaning=_undated_meaning, label="Xid", title="undated Xid", undated="xid"),
    EventKind(
        name="sxid",
        meaning=_sxid_meaning,
        # The address is that of a switch, and several switches report the same fault.
        device=DeviceType.NONE,
        label="SXid",
        title="SXid",
        codes=_sxids,
        depends_on_text=lambda code: code is not None and code not in _sxids(),
    ),
    EventKind(name="fallen_off_bus", meaning=lambda event: _xids()[_FALLEN_OFF_BUS], same_as=("xid", _FALLEN_OFF_BUS)),
    EventKind(name="init_failed", meaning=_init_failure_meaning),
)
