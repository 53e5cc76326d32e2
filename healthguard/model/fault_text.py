"""Faults whose class depends on the words of their log line.

The text may be a bare message or a whole line. It can hold a process name, which is up to 15 characters of a
user's choosing, so every pattern here is longer than that, or is looked for only beyond the name.
"""

import re
from collections.abc import Callable

from msgspec.structs import replace

from healthguard.model import fault_tables
from healthguard.model.fault_tables import Entry, Remedy, XidClass

_PROCESS_NAME = re.compile(r"\bname=.{0,15}(?:, |\Z)", re.DOTALL)

_REGISTERS = re.compile(r"\(\s*(0x[0-9a-f]{1,16}(?:[, ]+0x[0-9a-f]{1,16}){6})\s*\)", re.IGNORECASE)
_IGNORABLE_IN_FIRST = 1 << 0 | 1 << 23 | 1 << 30
_CORRECTED_IN_FIFTH = 1 << 20 | 1 << 23 | 1 << 26 | 1 << 29

_LINK_SEVERITY = re.compile(r"\b(non-?)?fatal\b", re.IGNORECASE)
_LINK_INTERRUPT = re.compile(r"Link +-?\d+ +\((0x[0-9a-f]{8})\b", re.IGNORECASE)
_LINK_DOWN_NEEDS_NO_RESET = (0x26, 0x28)

_RECOVERY_ACTION = re.compile(r"from 0x[0-9a-f]+ \([^()]{0,60}\) to 0x([0-9a-f]{1,8})\b", re.IGNORECASE)
_RECOVERY_ACTIONS = {
    0: (XidClass.BENIGN, Remedy.NONE, "the GPU needs no recovery any more"),
    1: (XidClass.FATAL, Remedy.RESET, "the driver asks for a GPU reset"),
    2: (XidClass.FATAL, Remedy.REBOOT, "the driver asks for a reboot of the node"),
    3: (XidClass.FATAL, Remedy.NONE, "the driver asks for all peer-to-peer work to stop"),
    4: (XidClass.FATAL, Remedy.RESET, "the driver asks for the GPU to be emptied and reset"),
    5: (XidClass.DEGRADING, Remedy.NONE, "the driver asks for the IMEX domain to be recovered"),
    6: (XidClass.FATAL, Remedy.REBOOT, "the driver asks for a reset of the PCI bus"),
    7: (XidClass.FATAL, Remedy.REBOOT, "the driver asks for a reboot of the whole system"),
}

_SWITCH_SEVERITY = re.compile(
    r"(?:^|\d, )(?:(?P<fatal>Fatal\b|Severity 1\b)|(?P<nonfatal>Non-?fatal\b|Severity 0\b)|Data \{)", re.IGNORECASE
)

_NO_HOST_MEMORY = re.compile(r"RmInitAdapter failed! \(0x[0-9a-f]+:0x51:")


def recovery_action(text: str) -> int | None:
    """The value that an Xid 154 changes to."""
    found = _RECOVERY_ACTION.search(text)
    return int(found[1], 16) if found else None


def _by_recovery_action(entry: Entry, text: str) -> Entry:
    action = recovery_action(text)
    if action is None:
        return entry
    unlisted = XidClass.UNKNOWN, Remedy.NONE, f"the driver asks for recovery {action:#x}, which is not in the catalogue"
    return Entry(entry.kind, entry.code, *_RECOVERY_ACTIONS.get(action, unlisted))


def _by_registers(entry: Entry, text: str) -> Entry:
    found = _REGISTERS.search(text)
    if not found:
        return entry
    first, second, third, fourth, fifth, *rest = (int(word, 16) for word in found[1].replace(",", " ").split())
    if any((first & ~_IGNORABLE_IN_FIRST, second, third, fourth, fifth & ~_CORRECTED_IN_FIFTH, *rest)):
        return entry
    if fifth:
        return Entry(entry.kind, entry.code, XidClass.DEGRADING, Remedy.NONE, "an NVLink corrected many errors")
    if first:
        return Entry(entry.kind, entry.code, XidClass.BENIGN, Remedy.NONE, "an NVLink event that needs no action")
    return entry


def _link_down_cause(text: str) -> int | None:
    """Bits 20-25 of the first register, if its low bits name a link-down event in either of NVIDIA's layouts."""
    found = _LINK_INTERRUPT.search(text)
    register = int(found[1], 16) if found else 0
    return register >> 20 & 0x3F if register & 0x3FF == 0x1C6 or register & 0x7F == 0x11 else None


def _by_link_severity(entry: Entry, text: str) -> Entry:
    name = _PROCESS_NAME.search(text)
    words = _LINK_SEVERITY.findall(text, name.end() if name else 0)
    if not words:
        return entry
    says_fatal = not words[-1]
    if says_fatal and entry.code == 149 and _link_down_cause(text) in _LINK_DOWN_NEEDS_NO_RESET:
        return replace(entry, meaning="an NVLink went down for a cause in software or the host, and needs no reset")
    if says_fatal:
        return Entry(entry.kind, entry.code, XidClass.FATAL, Remedy.RESET, f"{entry.meaning}, marked fatal")
    # NVIDIA lists no harmless case of a code that is fatal by itself, so one that claims to be is worth a look.
    xid_class = XidClass.DEGRADING if entry.xid_class is XidClass.FATAL else XidClass.BENIGN
    return Entry(entry.kind, entry.code, xid_class, Remedy.NONE, f"{entry.meaning}, marked non-fatal")


XID_READERS: dict[int | None, Callable[[Entry, str], Entry]] = {
    74: _by_registers,
    **dict.fromkeys((144, 145, 146, 149, 150), _by_link_severity),
    154: _by_recovery_action,
}


def unlisted_sxid(entry: Entry, text: str) -> Entry:
    """The switch driver's own verdict. A `Data` line has none, and leaves the fault to its headline."""
    found = _SWITCH_SEVERITY.search(text)
    if not found:
        return entry
    if found["fatal"]:
        return Entry(entry.kind, entry.code, XidClass.FATAL, Remedy.RESET, "a switch error that the driver calls fatal")
    if found["nonfatal"]:
        return replace(entry, xid_class=XidClass.DEGRADING, meaning="a switch error that the driver calls non-fatal")
    return replace(entry, xid_class=XidClass.BENIGN, meaning="the registers behind a switch error")


def init_failure(entry: Entry, text: str) -> Entry:
    """Status 0x51 is a failed allocation, which a job that fills the host's memory can cause on a sound GPU."""
    if _NO_HOST_MEMORY.search(text):
        return Entry(entry.kind, None, XidClass.DEGRADING, Remedy.NONE, "the driver had no memory to start the GPU")
    return entry


def amd_error(entry: Entry, text: str) -> Entry:
    """The earliest match decides, since a process name comes after the driver's own words."""
    matches = [(found.start(), row) for pattern, row in fault_tables.amd() if (found := pattern.search(text))]
    return min(matches, key=lambda match: match[0])[1] if matches else entry
