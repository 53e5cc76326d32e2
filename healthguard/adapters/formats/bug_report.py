"""Reads the file that NVIDIA's nvidia-bug-report.sh writes.

A line of underscores parts its sections, and the first line of each says what it holds. Only the sections named here
are read: the others quote old logs, or are binary dumps.
"""

import re

from msgspec.structs import replace

from healthguard.adapters.formats import ib_tools
from healthguard.adapters.formats.bug_report_logs import BootLogs
from healthguard.adapters.formats.exporters import tidy
from healthguard.adapters.formats.section_reader import SectionReader
from healthguard.adapters.formats.sections import Saved, Section
from healthguard.model.report import Gpu, Report, normal_pci
from healthguard.model.text import one_line
from healthguard.vendors.base import CAVEAT
from healthguard.vendors.nvidia.models import may_have_fabric
from healthguard.vendors.nvidia.smi_layouts import FAILURE

SOURCE = "bug-report"
_START = "Start of NVIDIA bug report log file"
_END = "End of NVIDIA bug report log file"
START = re.compile(rf"{_START}(?<![^\n]{_START})")
"""The first line of a report that has no indent or prefix. The words come first, so that the search is quick."""

_BOUNDS = re.compile(rf"{_START}|{_END}.*\n?")
_RULE = re.compile(r"_{40,50}[ \t]*+\n")
_TITLE = re.compile(r"\s*+(?:\*\*\* )?(.{0,300})")
_HOST = re.compile(r"^\s*+uname: \w+ (\w[\w.-]{0,252}) ", re.MULTILINE)
_DATE = re.compile(r"^[ \t]*+Date: (.+)", re.MULTILINE)
_TOOL = re.compile(
    r"^[ \t]*+(?:/\S{0,200}/)?(?P<line>(?:nvidia-smi|ib[a-z]++)(?: [-a-z].{0,100})?)[ \t]*+$", re.MULTILINE
)
_TOOL_TITLE = re.compile(rf"{_TOOL.pattern}|NVIDIA Kernel module instance")
_QUERY = re.compile(r"nvidia-smi (?:--query|-q|-a)")
_ALSO_READ = re.compile(r"nvidia-smi(?: nvlink (?:--status|-s))?|ibstat(?:us)?")
_OWN_GPU = re.compile(r"/proc/driver/nvidia/(?:\./)?gpus/(?P<pci>[0-9a-f:.]{12,16})/information$")
_EXCLUDED = re.compile(r"(?:GPU Excluded|Blacklisted):\s++Yes")
_NVIDIA_DEVICE = re.compile(
    r"\n[ \t]*+(?P<pci>[0-9a-f:]{5,14}\.0) (?P<name>.{0,60}: NVIDIA Corp.*(?:\n(?![ \t]*+[0-9a-f:]++\.\d ).+)*+)"
)
_MODEL = re.compile(r"(?:3D|VGA compatible) controller.{0,7}: NVIDIA Corporation ([^(\n]++)")
_OTHER_DRIVER = re.compile(r"Kernel driver in use: (?!nvidia\b)")
_UNREADABLE = re.compile(r"\(rev ff\)|header type 7f")
_SERVICE_STOPPED = re.compile(r"Active: ((?:failed|inactive).*)")
_NO_SMI = "(nvidia-smi not found)"
_HAS_DRIVER = re.compile(r"NVRM(?: version: |: loading )NVIDIA")
_ATTACHED = re.compile(r"Attached GPUs *+: (\d{1,3})\n")
_NO_ACCESS = re.compile(r"Insufficient Permissions|access blocked", re.IGNORECASE)


def cut_out(section: Section) -> tuple[list[Section], Section]:
    """Each bug report in a text, and all the text around them."""
    text, starts = section.text, list[tuple[int, bool]]()
    for found in _BOUNDS.finditer(text) if _START in text else ():
        line = text.rfind("\n", 0, found.start()) + 1
        if not text[line : found.start()].strip():
            starts.append((line, True) if found[0] == _START else (found.end(), False))
    if not starts:
        return [], section
    parts = list(zip([False, *(opens for _, opens in starts)], section.cut(at for at, _ in starts), strict=True))
    around = Section.joined([part for is_report, part in parts if not is_report])
    return [part for is_report, part in parts if is_report], around


def read(reader: SectionReader, report: Section, node: str) -> Saved:
    return _BugReport(reader, report, node).read()


class _BugReport:
    def __init__(self, reader: SectionReader, report: Section, node: str) -> None:
        self._reader, self._report = reader, report
        self._parts = report.cut(found.end() for found in _RULE.finditer(report.text))
        head = self._parts[0].text[:4000]
        host, date = _HOST.search(head), _DATE.search(head)
        self._node = host[1] if host and not host[1].startswith("localhost") else node
        self._date = one_line(date[1], 60) if date else ""
        self._is_whole = _END in self._parts[-1].text
        self._saved = Saved()
        self._logs = BootLogs(reader, self._node, self._date)
        self._has_query = False
        self._excluded: set[str] = set()
        self._own_gpus: dict[str, int | None] = {}
        """The line number of each GPU that the kernel's driver has, by PCI address."""
        self._devices: dict[str, str] = {}
        """What lspci says of each NVIDIA device."""
        self._fabric_manager: str | None = None
        """Its service's state, if it is not running."""

    def read(self) -> Saved:
        for part in self._parts:
            self._take(part)
        own = Report(self._node, source=SOURCE, gpus=self._unlisted_gpus() or None)
        # The service also stops on each machine that has no NVSwitch, and does not need it.
        has_switch = any(name.startswith("Bridge") for name in self._devices.values())
        if self._fabric_manager and has_switch:
            own.signals["fabric_manager_down"] = 1
            own.notes["fabric_manager_down"] = f"its service is {self._fabric_manager}"
        caveats = [f"The bug report is from {self._date}."] if self._date else []
        last = self._report.number_at(len(self._report.text.rstrip()))
        logs, log_caveats = self._logs.merged()
        models = {gpu.model or "" for one in self._saved.reports for gpu in one.gpus or ()}
        if models and not has_switch and not any(may_have_fabric(model) or "SXM" in model for model in models):
            logs = [replace(log, signals={}, notes={}) for log in logs]
        if not self._is_whole and self._has_query:
            caveats.append(f"It is cut off at line {last}.")
        elif not self._is_whole:
            self._unread(last, "the bug report is cut off; its script stops like this when the driver hangs")
        elif not self._has_query and logs and _HAS_DRIVER.search(self._report.text) and _NO_SMI in self._report.text:
            caveats.append("The node has no nvidia-smi, so only its logs are judged.")
            lost = {gpu.pci for gpu in own.gpus or ()}
            own.gpus = [*(own.gpus or ()), *(Gpu(pci=pci) for pci in self._own_gpus if pci not in lost)] or None
        elif not self._has_query:
            self._unread(self._report.number(1), "the bug report has no `nvidia-smi --query`: it was skipped")
        if caveats or log_caveats:
            own.notes[CAVEAT] = " ".join(caveats + log_caveats)
        return Saved([own, *self._saved.reports, *logs], self._saved.unread)

    def _unread(self, line: int | None, cause: str) -> None:
        self._saved.add(self._reader.unread(self._node, line, cause))

    def _take(self, part: Section) -> None:
        title = found[1].strip() if (found := _TITLE.match(part.text)) else ""
        if _TOOL_TITLE.match(title):
            self._take_tools(part)
        elif title.strip("=") == "NVSMI LOG":
            self._take_query(part._replace(text=tidy(part.text)), False)
        elif gpu := _OWN_GPU.match(title):
            if _EXCLUDED.search(part.text):
                self._excluded.add(normal_pci(gpu["pci"]) or "")
            else:
                self._own_gpus[normal_pci(gpu["pci"]) or ""] = part.number_at(part.text.index(title))
        elif "lspci" in title:
            for device in _NVIDIA_DEVICE.finditer(part.text):
                pci = normal_pci(device["pci"]) or ""
                self._devices[pci] = self._devices.get(pci, "") + device["name"]
        elif title.endswith("status nvidia-fabricmanager.service"):
            stopped = _SERVICE_STOPPED.search(part.text)
            self._fabric_manager = one_line(stopped[1], 150) if stopped else None
        else:
            self._logs.take(title, part)

    def _take_tools(self, part: Section) -> None:
        part = part._replace(text=tidy(_RULE.sub("", part.text)).replace("\xa0", " "))
        commands = list(_TOOL.finditer(part.text))
        for command, output in zip(commands, part.cut(found.start() for found in commands)[1:], strict=True):
            is_cut_off = not self._is_whole and command is commands[-1] and part.numbers == self._parts[-1].numbers
            if _QUERY.fullmatch(command["line"].strip()):
                self._take_query(output, is_cut_off)
            elif _ALSO_READ.fullmatch(command["line"].strip()):
                if is_cut_off:
                    # Half of a GPU's links would look like links that are down.
                    self._unread(output.number(1), f"the output of `{command['line']}` is cut off")
                elif not FAILURE.search(output.text) or not self._saved.shows_failure:
                    found = self._reader.tools(output, self._node)
                    # The script runs these tools on each machine, also on one that uses no NVLink or InfiniBand.
                    self._saved.reports += [
                        one
                        for one in found.reports
                        if not one.signals.get("driver_failed") and not (one.ports and one.source != ib_tools.SOURCE)
                    ]
                    self._saved.unread += found.unread if found.reports else []

    def _take_query(self, output: Section, is_cut_off: bool) -> None:
        found = self._reader.tools(output, self._node)
        attached, listed = _ATTACHED.search(output.text), sum(len(one.gpus or ()) for one in found.reports)
        self._has_query |= not is_cut_off or bool(attached and int(attached[1]) == listed and not found.unread)
        said = [line.strip() for line in output.text.split("\n", 20)[1:20] if line.strip()]
        is_failure = said and "NVSMI LOG" not in output.text and not _NO_ACCESS.search(output.text)
        if not found.reports and not is_cut_off and is_failure:
            note = {"driver_failed": f"nvidia-smi says: {one_line(said[0], 200)}"}
            found = Saved([Report(self._node, source="nvidia-smi", signals={"driver_failed": 1}, notes=note)])
        elif not found and not is_cut_off:
            self._unread(output.number(1), "`nvidia-smi --query` lists no GPU")
        self._saved.add(Saved([replace(one, node=self._node) for one in found.reports], found.unread))

    def _unlisted_gpus(self) -> list[Gpu]:
        """nvidia-smi can leave out a GPU without a word. It is lost if the PCI bus cannot read it either."""
        listed = {gpu.pci for report in self._saved.reports for gpu in report.gpus or ()} - {None}
        is_complete = listed and not self._saved.unread and not self._saved.shows_failure and self._has_query
        # A GPU that the driver lacks counts if another of its model works. Others may be too old, or turned off.
        models = {pci: found[1].strip() for pci, said in self._devices.items() if (found := _MODEL.search(said))}
        working = {model for pci, model in models.items() if pci in listed}
        alike = [
            pci
            for pci, model in models.items()
            if model in working and pci not in self._excluded and not _OTHER_DRIVER.search(self._devices[pci])
        ]
        lost = []
        for pci, line in (dict.fromkeys(alike) | self._own_gpus).items():
            if pci not in listed and _UNREADABLE.search(self._devices.get(pci, "")):
                lost.append(Gpu(pci=pci, signals={"lost": 1}))
            elif pci not in listed and is_complete:
                who = "the driver" if line else "lspci"
                self._unread(line, f"{who} has a GPU at {pci} that nvidia-smi does not list")
        return lost
