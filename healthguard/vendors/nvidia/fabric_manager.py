"""Reads Fabric Manager's log: its own file, or its lines in a system log.

Its own file spans many boots and shows none of them. So the errors from before the last clean start count as those of
an earlier boot.
"""

import itertools
import re
from dataclasses import dataclass, field

from healthguard.model.report import MAX_TEXT, Event, Report, normal_pci
from healthguard.model.text import one_line

SOURCE = "fabric-manager-log"
DOWN = "fabric_manager_down"
MAX_LINE = 1000

_ERROR_LEVELS = ("ERROR", "FATAL", "CRITICAL")
_OWN_LINE = re.compile(
    r"(?:[^\s\[]{1,300}+ ?)?(?:\[\w{3} +\d\d? \d{4} [\d:.]{8,15}\] *+|(?=\[\w+\] \[tid ))"
    r"\[(?P<level>[a-z]{4,8})\] *+(?:\[tid \d+\] *+)?(?P<message>.*)",
    re.IGNORECASE,
)
_SYSTEM_LINE = re.compile(r"(?:(?<!\S)(?P<host>\w[\w.-]*+) )?nv-fabricmanager\[\d+\]: *+(?P<message>.*)")
_REBOOT = re.compile(
    r"-- (?:Reboot|Boot \w+) --|(?:[^:]*+:){2,3}\S++ (?P<host>\S++) kernel: (?:\[.{8,16}\] )?Linux version "
)
_HINT = re.compile(r"\] \[[a-z]{4,8}\]|\[tid |fabric ?manager|nvswitch|-- (?:re)?boot|linux version ", re.IGNORECASE)
_SXID = re.compile(
    r"detected NVSwitch (?:non-?)?fatal error (?P<code>\d{1,9})(?=\s)(?:.*? pci bus id (?P<pci>\S+))?", re.IGNORECASE
)
_LINK_FAILED = re.compile(r"Fabric Manager detected GPU NVL Fatal error", re.IGNORECASE)
_STARTING = re.compile(r"Fabric Manager version \S+ is running", re.IGNORECASE)
_STARTED = re.compile(r"Successfully configured all the available", re.IGNORECASE)
_NO_SWITCH = "nv_warn_nothing_to_do"
_CANNOT_START = re.compile(
    r"fabric manager NVIDIA GPU driver interface version .* match|request to query NVSwitch device information"
    r"|(?:failed to (?:initialize|start)|aborting) fabric ?manager|fabric manager config file item"
    r"|NVLink initialization failed|detected number of NVSwitches don't match|failed to open fabric topology",
    re.IGNORECASE,
)
"""These end a start, also where the log lacks the line that began it."""


@dataclass
class _Host:
    events: list[Event] = field(default_factory=list)
    is_starting: bool = False
    failure: str | None = None
    """The first error of the latest start, until a start succeeds."""

    def take(self, message: str, is_error: bool, event_id: str) -> None:
        if found := _SXID.match(message):
            pci = normal_pci(found["pci"] or "")
            self.events.append(Event("sxid", event_id, int(found["code"]), pci, text=message))
        elif _LINK_FAILED.match(message):
            self.events.append(Event("gpu.fabric-link-failed", event_id, text=message))
        elif _STARTED.match(message):
            self.start_afresh(event_id)
        elif _STARTING.match(message):
            self.is_starting = True
        elif _NO_SWITCH in message.lower():
            self.is_starting, self.failure = False, None
        elif _CANNOT_START.match(message) or (is_error and self.is_starting):
            self.failure = message if self.is_starting else self.failure or message
            self.is_starting = False

    def start_afresh(self, place: str) -> None:
        self.is_starting, self.failure = False, None
        for event in itertools.takewhile(lambda event: not event.boot_id, reversed(self.events)):
            event.boot_id = f"before {place}"

    def report(self, node: str) -> Report:
        report = Report(node, source=SOURCE, events=self.events)
        if self.failure:
            report.signals[DOWN], report.notes[DOWN] = 1, f"its last start failed: {self.failure}"[:MAX_TEXT]
        return report


def parse_fabric_manager_log(text: str, node: str, file: str) -> list[Report] | None:
    """None if no line is Fabric Manager's. Other lines are skipped, so the log may be a part of the text."""
    if "IMEX" in text and not re.search(r"fabric ?manager|nvswitch", text, re.IGNORECASE):
        # The lines of nvidia-imex have the same shape.
        return None
    hosts: dict[str, _Host] = {}
    name = one_line(file, 400)
    for number, row in enumerate(text.split("\n"), 1):
        if not _HINT.search(row := row[:MAX_LINE]):
            continue
        row, place = " ".join(one_line(row, MAX_LINE).split()), f"{name}:{number}"
        if found := _OWN_LINE.match(row):
            hosts.setdefault(node, _Host()).take(found["message"], found["level"].upper() in _ERROR_LEVELS, place)
        elif found := _SYSTEM_LINE.search(row):
            hosts.setdefault(found["host"] or node, _Host()).take(found["message"], False, place)
        elif _SXID.match(row) or _CANNOT_START.match(row):
            hosts.setdefault(node, _Host()).take(row, True, place)
        elif found := _REBOOT.match(row):
            for host in (host for known, host in hosts.items() if found["host"] in (None, known)):
                host.start_afresh(place)
    return [host.report(known) for known, host in hosts.items()] or None
