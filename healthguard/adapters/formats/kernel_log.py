"""Turns a saved kernel log into one report for each host, with each fault assigned to its boot.

A log does not say which GPUs a node has, so the reports hold only events. A reboot counts only where the log shows one,
because the times in logs are too often wrong to infer it.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from msgspec.structs import replace

from healthguard.adapters.formats.kernel_messages import MessageParser, fault_keywords, kind_prefixes
from healthguard.adapters.formats.log_lines import LineOrigin, LogLine, sounds_like_kernel
from healthguard.adapters.formats.log_records import read_entries
from healthguard.adapters.formats.message_matcher import index_with
from healthguard.model import hosts
from healthguard.model.events import KernelMessage
from healthguard.model.report import Event, Report
from healthguard.model.text import one_line

SOURCE = "kernel-log"

_SNIFFED = 256 * 1024
_BINARY = re.compile("[\x01-\x08\x0e-\x1a\x1c\x1d\x1f\ufffd]")
_JOURNAL_NOTE = re.compile(r"-- (?:No entries --|(?:Logs|Journal) begins? at )")
BOOT_MARKER = re.compile(r"-- (?:Reboot|Boot (?P<id>[\w-]{1,64})) --$")
BANNER = re.compile(r"Linux version \d+\.\d+\S*+(?: \(|$)")
_REPEATED = re.compile(r"message repeated (?P<count>\d{1,9}) times: \[\s*+(?:\[[ \d.]{3,20}\] )?")
REPEATED_LAST = re.compile(r"last message repeated (?P<count>\d{1,9}) times?$")
_NAMELESS = ("localhost", "localhost.localdomain")


def looks_like_kernel_log(text: str, messages: Sequence[KernelMessage] = ()) -> bool:
    """Whether a line near the top looks like a kernel or system log. A text that has `NVRM: ` is searched in full."""
    head = text[:_SNIFFED]
    if len(_BINARY.findall(head)) > 8 + len(head) // 50:
        return False
    prefixes, table = kind_prefixes(), index_with(tuple(messages))
    return any(
        line.origin is not LineOrigin.UNMARKED
        or sounds_like_kernel(line.message)
        or line.message.startswith(prefixes)
        or (table.may_match(line.message) and any(row.reports for row, _ in table.matches(line.message)))
        or _JOURNAL_NOTE.match(line.message)
        or BOOT_MARKER.match(line.message)
        for line in read_entries(text if "NVRM: " in text else head)
    )


def may_hold_faults(text: str, messages: Sequence[KernelMessage] = ()) -> bool:
    """A quick test that saves parsing a large file. The caller must remove colour codes first.

    A JSON log always passes, because its messages can be encoded.
    """
    return any(word in text for word in (*fault_keywords(messages), '"MESSAGE"', '"msg"'))


def parse_kernel_log(text: str, node: str, file: str, messages: Sequence[KernelMessage] = ()) -> list[Report]:
    """Returns at least one report. `node` is for lines without a host; `file` makes the event ids unique."""
    by_host, name = _by_host(list(read_entries(text)), node), one_line(file, 400)
    return [_report(host, lines, name, messages) for host, lines in by_host.items()]


def log_events(text: str, messages: Sequence[KernelMessage] = ()) -> list[Event]:
    """The faults in some lines of one boot's log, without ids."""
    boots = _read_boots(list(read_entries(text)), "", messages)
    return [replace(event, id=None) for boot in boots for event in boot.events]


def _by_host(lines: list[LogLine], node: str) -> dict[str, list[LogLine]]:
    names = _host_names(lines)
    distinct = list(dict.fromkeys(names.values()))
    if len(distinct) <= 1:
        return {distinct[0] if distinct else node: lines}
    groups: dict[str, list[LogLine]] = {}
    host = distinct[0]
    for line in lines:
        # A boot marker, or the rest of a long message, goes with the line above it.
        if line.origin is not LineOrigin.UNMARKED:
            host = names.get(line.host or "", node)
        groups.setdefault(host, []).append(line)
    return groups


def _host_names(lines: list[LogLine]) -> dict[str, str]:
    """Maps each spelling of a host name to the first spelling of the same machine."""
    doubtful = Counter(line.host for line in lines if line.host_in_doubt)
    hostless = sum(line.host is None and line.origin is LineOrigin.KERNEL for line in lines)
    names: dict[str, str] = {}
    namesakes: dict[str, list[str]] = {}
    for line in lines:
        host = line.host
        if not host or host in names or (line.host_in_doubt and doubtful[host] <= hostless):
            continue
        if (normal := hosts.normal(host)) not in _NAMELESS:
            known = namesakes.setdefault(hosts.short(normal), [])
            names[host] = next((other for other in known if hosts.same_host(hosts.normal(other), normal)), host)
            if names[host] == host:
                known.append(host)
    return names


@dataclass
class _Boot:
    parser: MessageParser
    id: str | None = None
    events: list[Event] = field(default_factory=list)
    has_lines: bool = False
    has_banner: bool = False


def _report(node: str, lines: list[LogLine], file: str, messages: Sequence[KernelMessage]) -> Report:
    boots = _read_boots(_oldest_first(lines) if _is_newest_first(lines) else lines, file, messages)
    ids = [boot.id or f"{file}:boot-{number}" for number, boot in enumerate(boots, 1)]
    events = []
    for boot, boot_id in zip(boots, ids, strict=True):
        for event in boot.events:
            event.uuid = event.uuid or boot.parser.uuids.get(event.pci or "")
            event.boot_id = None if boot_id == ids[-1] else boot_id
            events.append(event)
    return Report(node, boot_id=ids[-1] if len(set(ids)) > 1 else None, source=SOURCE, events=events)


def _read_boots(lines: list[LogLine], file: str, messages: Sequence[KernelMessage]) -> list[_Boot]:
    # Among lines with prefixes, a bare banner is someone's `cat /proc/version`.
    banner_origin = (
        LineOrigin.KERNEL if any(line.origin is LineOrigin.KERNEL for line in lines) else LineOrigin.UNMARKED
    )
    boots = [_Boot(MessageParser(messages))]
    previous: Event | None = None
    for line in lines:
        boot = boots[-1]
        marker = BOOT_MARKER.match(line.message) if line.origin is LineOrigin.UNMARKED else None
        banner = line.origin is banner_origin and not line.boot_id and BANNER.match(line.message) is not None
        if marker or (line.boot_id and line.boot_id != boot.id):
            if boot.has_lines or boot.id:
                boots.append(boot := _Boot(MessageParser(messages)))
            boot.id = marker["id"] if marker else line.boot_id
        elif banner and (boot.has_banner or boot.events or boot.parser.waiting()):
            boots.append(boot := _Boot(MessageParser(messages)))
        boot.has_banner |= banner
        if previous and (again := REPEATED_LAST.match(line.message)):
            previous.count = min(previous.count + int(again["count"]), 2**40)
            continue
        previous = None if line.origin is LineOrigin.PROGRAM else line_event(line, boot.parser, file)
        if previous:
            boot.events.append(previous)
        boot.has_lines |= banner or previous is not None or line.origin is not LineOrigin.UNMARKED
    for boot in boots:
        boot.events += boot.parser.waiting()
    return boots


def line_event(line: LogLine, parser: MessageParser, file: str) -> Event | None:
    repeated = _REPEATED.match(line.message)
    message = line.message[repeated.end() :].removesuffix("]") if repeated else line.message
    if event := parser.feed(message, f"{file}:{line.number}"):
        event.count = max(1, int(repeated["count"])) if repeated else 1
    return event


def _oldest_first(lines: list[LogLine]) -> list[LogLine]:
    """Reverses the entries. The rest of a long message stays after its start, and a marker before its boot."""
    boots: list[list[list[LogLine]]] = [[]]
    for line in lines:
        if line.origin is LineOrigin.UNMARKED and BOOT_MARKER.match(line.message):
            boots.append([[line]])
        elif line.origin is LineOrigin.UNMARKED and boots[-1]:
            boots[-1][-1].append(line)
        else:
            boots[-1].append([line])
    ordered = []
    for number, entries in reversed(list(enumerate(boots))):
        marker, rest = (entries[0], entries[1:]) if number else ([LogLine("-- Reboot --")], entries)
        ordered += [*marker, *(line for entry in reversed(rest) for line in entry)] if entries else []
    return ordered


def _is_newest_first(lines: list[LogLine]) -> bool:
    """Whether the times run backwards throughout, as after `journalctl -r`. A clock that was set back does so once."""
    clocks = [line.clock for line in lines if line.clock]
    steps = [one > other for one, other in pairwise(clocks) if one != other and one[:3] == other[:3]]
    return sum(steps) >= 2 and sum(steps) > 0.9 * len(steps)
