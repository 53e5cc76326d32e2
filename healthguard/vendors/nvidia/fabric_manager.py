"""Reads Fabric Manager's log: its own file, or its lines in a system log.

Its own file spans many boots and shows none of them. So the errors from before the last clean start count as those of
an earlier boot.
"""

import itertools
import re
from dataclasses import dataclass, field

from healthguard.model.errors import Problem
from healthguard.model.report import MAX_TEXT, Event, Report, normal_pci
from healthguard.model.text import one_line, plural
from healthguard.vendors.base import CAVEAT, Parsed

SOURCE = "fabric-manager-log"
DOWN = "fabric_manager_down"
MAX_LINE = 1000

_ERROR_LEVELS = ("ERROR", "FATAL", "CRITICAL")
_OWN_LINE = re.compile(
    r"(?:[^\s\[]{1,300}+ ?)?(?:\[\w{3} +\d\d? \d{4} [\d:.]{8,15}\] *+|(?=\[\w+\] \[tid ))"
    r"\[(?P<level>[a-z]{4,8})\] *+(?:\[tid \d+\] *+)?(?P<message>.*)",
    re.IGNORECASE,
)
_TAG = r"(?:nv(?:idia)?-fabricmanager(?:-start\.sh)?|systemd(?=\[1\]: nvidia-fabricmanager\.service: ))"
_SYSTEM_LINE = re.compile(rf"(?:(?<!\S)(?P<host>\w[\w.-]*+) )?{_TAG}(?:\[\d+\])?: *+(?P<message>.*)")
_REBOOT = re.compile(
    r"-- (?:Reboot|Boot \w+) --|(?:[^:]*+:){2,3}\S++ (?P<host>\S++) kernel: (?:\[.{8,16}\] )?Linux version "
)
_HINT = re.compile(r"\] \[[a-z]{4,8}\]|\[tid |fabric ?manager|nvswitch|-- (?:re)?boot|linux version ", re.IGNORECASE)
_SXID = re.compile(
    r"detected NVSwitch (?:non-?)?fatal error (?P<code>\d{1,9})(?=\s)(?:.*? pci bus id (?P<pci>\S+))?", re.IGNORECASE
)
_LINK_FAILED = re.compile(r"Fabric Manager detected GPU NVL Fatal error", re.IGNORECASE)
_MULTICAST_FAILED = re.compile(r"failed to find the GPU handle \d++ in the multicast team", re.IGNORECASE)
_STARTING = re.compile(r"Fabric Manager version \S+ is running", re.IGNORECASE)
_STARTED = re.compile(r"Successfully configured all the available", re.IGNORECASE)
_SERVICE_FAILED = "nvidia-fabricmanager.service: Failed with result"
_SERVICE_STATE = re.compile(r"nvidia-fabricmanager\.service - (?:.*\n){1,6}?\W*+Active: (?P<state>\w++).{0,150}")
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
    has_switches: bool | None = None
    """Whether its last start in this boot found any. None if the text does not say."""
    stopped: str | None = None
    """What systemd says, if the service has ended since its last start."""
    others: list[str] = field(default_factory=list)
    """The errors since its last start that are not judged."""

    def take(self, message: str, is_error: bool, event_id: str) -> None:
        if found := _SXID.match(message):
            pci = normal_pci(found["pci"] or "")
            self.events.append(Event("sxid", event_id, int(found["code"]), pci, text=message))
        elif _LINK_FAILED.match(message):
            self.events.append(Event("gpu.fabric-link-failed", event_id, text=message))
        elif _MULTICAST_FAILED.match(message):
            self.events.append(Event("gpu.fabric-multicast-failed", event_id, text=message))
        elif _STARTED.match(message):
            self.start_afresh(event_id)
            self.has_switches = True
        elif message.startswith(_SERVICE_FAILED):
            self.stopped = message
        elif _STARTING.match(message):
            self.is_starting = True
        elif _NO_SWITCH in message.lower():
            self.is_starting, self.failure, self.has_switches = False, None, False
        elif _CANNOT_START.match(message) or (is_error and self.is_starting):
            self.failure = message if self.is_starting else self.failure or message
            self.is_starting = False
        elif is_error:
            self.others.append(message)

    def start_afresh(self, place: str) -> None:
        self.is_starting, self.failure, self.has_switches, self.stopped, self.others = False, None, None, None, []
        for event in itertools.takewhile(lambda event: not event.boot_id, reversed(self.events)):
            event.boot_id = f"before {place}"

    def report(self, node: str) -> Report:
        report = Report(node, source=SOURCE, events=self.events)
        if self.failure:
            report.signals[DOWN], report.notes[DOWN] = 1, f"its last start failed: {self.failure}"[:MAX_TEXT]
        elif self.stopped and self.has_switches:
            report.signals[DOWN], report.notes[DOWN] = 1, f"systemd says: {self.stopped}"[:MAX_TEXT]
        elif self.has_switches is False:
            report.notes[CAVEAT] = "Fabric Manager found no NVSwitch, and ended. That is a fault if the node has one."
        elif self.others:
            errors = f"Fabric Manager has logged {plural(len(self.others), 'error')} that no rule knows"
            report.notes[CAVEAT] = f"{errors}. The last: {self.others[-1]}"[:MAX_TEXT]
        return report


def parse_fabric_manager_log(text: str, node: str, file: str) -> Parsed | None:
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
    # `systemctl status` prints the state above the last lines of the log.
    for status in list(_SERVICE_STATE.finditer(text))[-1:] if len(hosts) < 2 else ():
        host = hosts.setdefault(next(iter(hosts), node), _Host())
        is_stopped = status["state"] in ("failed", "inactive")
        host.stopped = one_line(status[0].rpartition("Active: ")[2]) if is_stopped else None
    problems = [
        Problem(file, None, f"Fabric Manager does not run, which is a fault if the node has NVSwitches: {host.stopped}")
        for host in hosts.values()
        if host.stopped and not host.failure and host.has_switches is None
    ]
    return Parsed([host.report(known) for known, host in hosts.items()], problems[:1]) if hosts else None
