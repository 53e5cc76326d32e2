"""Makes one kernel log of those in a bug report, with each event once and in its own boot.

dmesg and `journalctl -b -0` are of the present boot. The files in /var/log span many boots, and the report has only
their lines about NVIDIA, so the reboots do not show. An event there is of the present boot only if its time proves it.
"""

import re
from collections import Counter
from collections.abc import Iterable
from datetime import datetime, timedelta

from msgspec.structs import replace

from healthguard.adapters.formats.kernel_log import SOURCE as KERNEL_LOG
from healthguard.adapters.formats.section_reader import SectionReader
from healthguard.adapters.formats.sections import Section
from healthguard.model.report import Event, Report

EARLIER = "earlier boot"

_LOG_TITLE = re.compile(r"\n[ \t]*+(?:journalctl -b (?P<boot>-\d)|/\S{1,200}):[ \t]*+(?=\n)")
_SYSTEM_FILE = re.compile(r"\*\*\* ls: .{0,80}? (20[1-9]\d-\d\d-\d\d \d\d:\d\d:\d\d)\S*+(?: \S{5})? /(?:proc|sys)/")
_UPTIME = re.compile(r"^[ \t]*+(?:<\d>)?\[ *+(\d{1,9})\.\d", re.MULTILINE)
_BANNER = re.compile(r"Linux version \d|Booting Linux on")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CLOCK = re.compile(
    r"[\s\[]*+(?:(?P<iso>\d{4}-\d\d-\d\d)[T ]|(?P<month>[a-z]{3}) ++(?P<day>\d\d?) (?:(?P<year>\d{4}) )?)"
    r"(?P<time>\d\d:\d\d:\d\d)",
    re.IGNORECASE,
)
_NO_DIGITS = str.maketrans("", "", "0123456789")
_FLOOD = 200
_DRIFT = 0.001
"""How much the kernel's uptime can run ahead of the wall clock."""
_SCRIPT_SECONDS = 120
"""The script writes the date first, and reads dmesg up to this much later."""

_Key = tuple[object, ...]


class BootLogs:
    def __init__(self, reader: SectionReader, node: str, date: str) -> None:
        self._reader, self._node = reader, node
        self._dmesg: Section | None = None
        self._journals: dict[str, Section] = {}
        self._files: list[Section] = []
        self._fabric_logs: list[Section] = []
        self._date = _date(date)
        self._times = [self._date] if self._date else []
        """Local times that are surely in the present boot."""

    def take(self, title: str, part: Section) -> None:
        """Is given each section of the report."""
        if title == "dmesg:":
            self._dmesg = part
        elif title.startswith("Scanning kernel log files"):
            titles = list(_LOG_TITLE.finditer(part.text))
            for found, log in zip(titles, part.cut(one.start() + 1 for one in titles)[1:], strict=True):
                if found["boot"]:
                    self._journals[found["boot"]] = log
                else:
                    self._files.append(log)
        elif title.endswith("/fabricmanager.log"):
            self._fabric_logs.append(part)
        # The kernel dates a file in /proc or /sys when it is first used.
        elif (listed := _SYSTEM_FILE.search(part.text, 0, 1000)) and (time := _time(listed[1], None)):
            self._times.append(time)

    def merged(self) -> tuple[list[Report], list[str]]:
        """The log, unless the report has none, and sentences on what it lacks."""
        dmesg = self._dmesg.text if self._dmesg else ""
        journal, is_whole = self._journals.get("-0"), _BANNER.search(dmesg, 0, 20_000) is not None
        since = self._since(dmesg, journal)
        present = _once(self._events(log) for log in (self._dmesg, journal) if log)
        recent: list[list[Event]] = []
        earlier = [
            [
                replace(event, boot_id=f"boot {boot}")
                for boot, log in sorted(self._journals.items(), reverse=True)
                for event in (self._events(log) if boot != "-0" else ())
            ]
        ]
        for log in self._files:
            late, early = self._by_time(_without(self._events(log), present), log, None if is_whole else since)
            recent.append(late)
            earlier.append(early)
        present += _once(recent)
        past = _once(earlier)
        report = Report(self._node, source=KERNEL_LOG)
        for log in self._fabric_logs:
            for found in self._reader.tools(log, self._node).reports:
                late, early = self._by_time(_not_in(found.events, present), log, since)
                present += late
                past += _not_in(early, past)
                last = max(filter(None, (_time(line, None) for line in log.text[-4000:].split("\n"))), default=None)
                if since and last and last >= since:
                    report.signals, report.notes = found.signals, found.notes
        if not (past or present or report.signals or journal or self._reader.is_log(dmesg)):
            return [], []
        caveats = [] if is_whole else ["Its dmesg does not go back to the boot, so older faults may be missing."]
        return [replace(report, events=past + present)], caveats

    def _events(self, log: Section) -> list[Event]:
        """A host may have had other names. A central syslog server has other hosts' lines, which do not count."""
        reports = self._reader.log(self._without_floods(log), self._node)
        own = [one for one in reports if one.node.partition(".")[0].lower() == self._node.partition(".")[0].lower()]
        return [event for report in own or reports for event in report.events]

    def _without_floods(self, log: Section) -> Section:
        """A sick driver repeats a few messages for megabytes. If one is no event, most of its lines can go."""
        shapes = log.text.translate(_NO_DIGITS).split("\n")
        places: dict[str, list[int]] = {}
        for place, shape in enumerate(shapes):
            if "NVRM: " in shape:
                places.setdefault(shape, []).append(place)
        floods = [same for same in places.values() if len(same) > _FLOOD]
        lines, dropped = log.lines() if floods else [], set[int]()
        for same in floods:
            if not any(report.events for report in self._reader.log(Section.of([lines[same[0]]]), self._node)):
                dropped.update(same[_FLOOD // 2 : -_FLOOD // 2])
        return Section.of([line for place, line in enumerate(lines) if place not in dropped]) if dropped else log

    def _since(self, dmesg: str, journal: Section | None) -> datetime | None:
        """The earliest time that is known to be in the present boot."""
        if not self._times:
            return None
        now, times = max(self._times), list(self._times)
        if self._date and (uptimes := _UPTIME.findall(dmesg[-4000:])):
            times.append(self._date - timedelta(seconds=int(uptimes[-1]) * (1 - _DRIFT) - _SCRIPT_SECONDS))
        if journal and (first := _time(journal.text.partition("\n")[2][:100], now)):
            times.append(first)
        return min(times)

    def _by_time(self, events: list[Event], log: Section, since: datetime | None) -> tuple[list[Event], list[Event]]:
        """The events of the present boot, and the others."""
        lines = {str(number): line for number, line in log.lines()} if events and since else {}
        now = max(self._times, default=None)
        # Lines without a year look recent again after a year, so the search goes backwards and stops at an old one.
        first = len(events)
        while since and first and not events[first - 1].boot_id:
            time = _time(lines.get(str(events[first - 1].id).rpartition(":")[2], ""), now)
            if not time or time < since:
                break
            first -= 1
        return events[first:], [replace(event, boot_id=EARLIER) for event in events[:first]]


def _time(line: str, now: datetime | None) -> datetime | None:
    """The local time at the start of a line. Without a year, it is the last such time before `now`."""
    if not (found := _CLOCK.match(line)):
        return None
    try:
        if found["iso"]:
            return datetime.fromisoformat(f"{found['iso']} {found['time']}")
        hour, minute, second = map(int, found["time"].split(":"))
        month, day, year = _MONTHS.index(found["month"].lower()) + 1, int(found["day"]), int(found["year"] or 0)
        if now and not year:
            soon = now + timedelta(days=1)
            year = soon.year - ((month, day) > (soon.month, soon.day))
        return datetime(year, month, day, hour, minute, second)
    except (ValueError, OverflowError):
        return None


def _date(text: str) -> datetime | None:
    """What `date` has printed. The order of its parts depends on the locale."""
    text = re.sub(r"(0?[1-9]|1[0-2])[月월]", lambda found: f" {_MONTHS[int(found[1]) - 1]} ", text.lower())
    clock = re.search(r"(\d\d):(\d\d:\d\d)(?: ([ap])m\b)?", text)
    rest = re.sub(r"\d\d:\d\d:\d\d| [-+]\d+", " ", text)
    year, day = re.search(r"20\d\d", rest), re.search(r"(?<!\d)\d\d?(?!\d)", rest)
    # `mar` is also Tuesday in several languages, and the weekday comes first.
    months = [word for word in re.findall(r"\b[a-z]{3}", rest.strip().partition(" ")[2]) if word in _MONTHS]
    if not (clock and year and day and months):
        return None
    hour = int(clock[1]) % 12 + 12 * (clock[3] == "p") if clock[3] else int(clock[1])
    return _time(f"{months[0]} {day[0]} {year[0]} {hour:02}:{clock[2]}", None)


def _key(event: Event) -> _Key:
    return event.kind, event.code, event.pci, "".join((event.text or "").split())


def _not_in(events: list[Event], logged: list[Event]) -> list[Event]:
    """Fabric Manager repeats the faults that the switches' driver has logged, in other words."""
    known = {_key(event)[:3] for event in logged}
    return [event for event in events if _key(event)[:3] not in known]


def _without(events: list[Event], known: list[Event]) -> list[Event]:
    """The events, less the last ones that `known` has too."""
    counts: Counter[_Key] = Counter()
    for event in known:
        counts[_key(event)] += event.count
    kept = []
    for event in reversed(events):
        shared = min(event.count, counts[key := _key(event)])
        counts[key] -= shared
        if event.count > shared:
            kept.append(replace(event, count=event.count - shared) if shared else event)
    return kept[::-1]


def _once(logs: Iterable[list[Event]]) -> list[Event]:
    """Each event as often as the log that has most of it. What only a later log has is older, so it goes first."""
    merged: list[Event] = []
    for log in logs:
        merged = _without(log, merged) + merged
    return merged
