"""Splits one line of a saved log into its host and message, whatever dmesg, syslog, journalctl or grep put first.

Prefixes are removed from the left, one known piece at a time. A line is never searched for a message. So a fault that a
program or a process name only quotes stays inside that program's message.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto


class LineOrigin(Enum):
    KERNEL = auto()
    """Its prefix is one that kernel messages get."""
    PROGRAM = auto()
    """A system log's line from user space."""
    UNMARKED = auto()
    """A kernel message without a prefix, or any other text."""


@dataclass(slots=True)
class LogLine:
    message: str
    origin: LineOrigin = LineOrigin.UNMARKED
    host: str | None = None
    host_in_doubt: bool = False
    """The host name is where dmesg has the message, so it may really be the message's first word."""
    clock: str = ""
    """The wall-clock time as written."""
    boot_id: str | None = None
    number: int = 0


_HOST = r"(?:\w[\w.-]{0,252}+|[0-9a-f]{1,4}(?::[0-9a-f]{0,4}){2,7}(?<!:))"
_HMS = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
_WORD = r"(?:[^\W\d]{1,9}\.?|\d{1,2}[月월])"
_FACILITY = r"(?:kern|user|mail|daemon|auth|syslog|lpr|news|uucp|cron|authpriv|ftp|local\d)"
_LEVEL = r"(?:emerg|alert|crit|err|error|warn|warning|notice|info|debug)"

_RECORD = re.compile(
    r"\d{1,4},\d{1,20},\d{1,20}(?:,[^;\s]{0,200})?;"  # /dev/kmsg
    rf"|{_FACILITY} *+: *+{_LEVEL} *+: *"  # dmesg -x, Talos
    r"|<\d{1,3}>(?:1 (?=[\d-]))?"  # dmesg -r, syslog as it is sent
)
_CLOCK = re.compile(
    rf"(?:(?P<weekday>{_WORD} )?(?P<iso>\d{{4}}-\d\d-\d\d[T ]{_HMS})"
    r"(?:Z| ?[+-]\d\d:?\d\d|(?(weekday) (?:[A-Z]{3,5}|[+-]\d\d)| UTC))?"
    rf"|(?:{_WORD} )?(?P<bsd>{_WORD} {{1,2}}\d{{1,2}} (?:\d{{4}} )?{_HMS})(?: 20\d\d)?"
    rf"|(?P<other>\d{{10}}\.\d{{6}}|\d{{1,4}}[/.]\d\d?[/.]\d{{1,4}} {_HMS}))\s++"
)
_DMESG_ISO = re.compile(r"\S{10}T\S{8},\d{6}[+-]")
_BRACKETS = re.compile(r"(?:\[(?:(?=[^\[\]]{0,50}\d[.:]\d)[^\[\]]{3,70}| *+[TC]\d{1,8})\]:?\s*+){1,3}")
_DMESG_TIME = re.compile(rf"\[[ <+]*+(?:\d++\.\d|[TC]\d++\]|{_WORD} ?\d\d \d\d:\d\d\]|{_WORD} +{_WORD} +\d+ {_HMS})")
_KERNEL_TAG = re.compile(
    rf"(?:(?!kern\.\w+ kernel)(?P<host>{_HOST}) )?(?:kern\.{_LEVEL} )?kernel(?:\[[0-]?\])?:\s*+(?:<\d>)?"
)
_PROGRAM_TAG = re.compile(
    rf"(?:(?P<host>{_HOST}) )?(?:{_FACILITY}\.{_LEVEL} )?[^\s:\[]{{1,100}}(?P<pid>\[\d+\])?:(?: |$)"
)
_RFC5424 = re.compile(
    rf"(?:- )?(?:-|(?P<host>{_HOST})) (?P<app>\S{{1,48}}) (?P<pid>-|\d{{1,10}}) \S{{1,32}} "
    r"(?:-|(?:\[[^\]]*+\])++)(?:\s++|$)"
)
_UNTAGGED = re.compile(rf"(?P<host>{_HOST}) (?=\[ *+\d++\.\d{{6}}\]|last message repeated)")
_GREP_LEADS = tuple(
    re.compile(rf"{lead}(?=\S|\s\s)") for lead in (r"\d{1,10}[:-]", r"[^\s:]{1,255}+:(?:\d+:)?", r"[^\s:]{1,255}?-\d+-")
)
_REMOTE_SHELL = re.compile(rf"(?P<host>{_HOST}): ++")

_KERNEL_WORDS = re.compile(
    r"NVRM:|SXid \(|\[drm[:\]]|Linux version \d|(?:nvidia[\w-]*+|amdgpu): \S+ \S|nvidia-peermem \w+:"
    r"|[a-z][\w-]{1,30} [0-9a-f]{4,5}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7](?: \S+){0,2}: "
    r"|usb (?:\d+-[\d.]+|usb\d+): |(?:EXT[234]-fs|XFS|BTRFS \w+) \(|(?:eth|ib|bond|docker|nvme nvme)\d+: \S+ \S"
    r"|(?:ACPI|BIOS-e820|DMAR|EDAC \w+|IPv6|NET|PCI|audit|clocksource|mce|perf|rcu|sched|usbcore|watchdog): \S+ \S"
    r"|Command line: BOOT_IMAGE|Out of memory: Kill|(?:\{\d+\})?\[Hardware Error\]: "
)


def sounds_like_kernel(message: str) -> bool:
    """Whether a message starts as those of the GPU drivers and the most talkative subsystems do."""
    return _KERNEL_WORDS.match(message) is not None


def without_grep(text: str) -> Iterator[str]:
    """Yields the text, and then the text without each prefix that grep can add: `12:`, `file:` or `file-12-`.

    A program's tag looks the same, except that exactly one space follows it.
    """
    yield text
    for lead in _GREP_LEADS:
        if found := lead.match(text):
            yield text[found.end() :].lstrip()


def read_line(text: str) -> LogLine:
    """`text` has no white space before it."""
    for rest in without_grep(text):
        if _is_recognised(line := _read(rest)):
            return line
    for rest in without_grep(text):
        if (shell := _REMOTE_SHELL.match(rest)) and (
            line := _read(rest[shell.end() :])
        ).origin is not LineOrigin.UNMARKED:
            line.host = line.host or shell["host"]
            return line
    return LogLine(text)


def _is_recognised(line: LogLine) -> bool:
    return line.origin is not LineOrigin.UNMARKED or sounds_like_kernel(line.message)


def _read(text: str) -> LogLine:
    if text.startswith("["):  # Plain dmesg: neither a record nor a clock starts so.
        return _after_uptime(text)
    record = _RECORD.match(text)
    rest = text[record.end() :].lstrip() if record else text
    clock = _CLOCK.match(rest)
    if clock and _DMESG_ISO.match(rest):
        line = LogLine(_unstamped(rest[clock.end() :]), LineOrigin.KERNEL)
    elif clock or (record and record[0].endswith(">1 ")):
        line = _after_clock(rest[clock.end() :] if clock else rest)
    else:
        line = _after_uptime(rest)
    if record and line.origin is LineOrigin.UNMARKED:
        line.origin = LineOrigin.KERNEL
    if clock:
        line.clock = clock["iso"] or clock["bsd"] or clock["other"]
    return line


def _after_clock(text: str) -> LogLine:
    """Reads what follows the time in a system log."""
    if found := _KERNEL_TAG.match(text):
        return LogLine(_unstamped(text[found.end() :]), LineOrigin.KERNEL, found["host"])
    if sounds_like_kernel(message := _unstamped(text)):
        return LogLine(message, LineOrigin.KERNEL)
    if found := _PROGRAM_TAG.match(text):
        # Without a host or a process id, `INFO: started` has the same shape.
        return LogLine(text, LineOrigin.PROGRAM, found["host"]) if found["host"] or found["pid"] else LogLine(text)
    if found := _RFC5424.match(text):
        from_kernel = found["app"] in ("kernel", "kernel:") and found["pid"] in ("-", "0")
        return LogLine(
            _unstamped(text[found.end() :]), LineOrigin.KERNEL if from_kernel else LineOrigin.PROGRAM, found["host"]
        )
    if found := _UNTAGGED.match(text):
        return LogLine(_unstamped(text[found.end() :]), LineOrigin.KERNEL, found["host"])
    return LogLine(text)


def _after_uptime(text: str) -> LogLine:
    """dmesg's own styles, journalctl's monotonic one, and lines whose time was cut off."""
    message = _unstamped(text)
    stamped = len(message) < len(text) and _DMESG_TIME.match(text) is not None
    if found := _KERNEL_TAG.match(message):
        inner = _unstamped(message[found.end() :])
        # `kernel: 6.8.0` is a line of YAML, and `The kernel: what it does` is prose.
        if stamped or sounds_like_kernel(inner) or (" " in inner and not found["host"]):
            return LogLine(inner, LineOrigin.KERNEL, found["host"], host_in_doubt=True)
    if stamped and (found := _PROGRAM_TAG.match(message)) and found["pid"]:
        return LogLine(message, LineOrigin.PROGRAM, found["host"], host_in_doubt=True)
    return LogLine(message, LineOrigin.KERNEL if stamped else LineOrigin.UNMARKED)


def _unstamped(text: str) -> str:
    found = _BRACKETS.match(text)
    return text[found.end() :] if found else text
