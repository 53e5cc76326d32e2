"""Tries each format on one section of a saved file, and keeps whatever any of them can read."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from healthguard.adapters.formats import ib_tools
from healthguard.adapters.formats.exporters import looks_like_scrape, parse_scrape
from healthguard.adapters.formats.kernel_log import SOURCE as KERNEL_LOG
from healthguard.adapters.formats.kernel_log import looks_like_kernel_log, may_hold_faults, parse_kernel_log
from healthguard.adapters.formats.kernel_messages import fault_keywords
from healthguard.adapters.formats.reports import looks_like_reports, parse_reports
from healthguard.adapters.formats.sections import Saved, Section, Unread
from healthguard.model.errors import InputError, Problem
from healthguard.model.events import KernelMessage
from healthguard.model.report import Report
from healthguard.model.text import one_line
from healthguard.vendors.base import Parsed
from healthguard.vendors.nvidia.fabric_manager import SOURCE as FABRIC_LOG
from healthguard.vendors.registry import VENDORS

FORMATS = (*(one for vendor in VENDORS for one in vendor.saved_formats), *ib_tools.FORMATS)
LOGS = (KERNEL_LOG, FABRIC_LOG)
"""The sources that have events and no readings."""
MAX_BAD_LINES = 10
"""A scrape or a list of reports is read again without a line that was refused, this many times."""

_STAMPED = re.compile(r"\] |kernel: |Linux version ")
_KERNEL_LINE = re.compile(
    r"^(?:\[(?: *+\d++\.\d++|\w{3} \w{3} [ \d:]++)\] |NVRM: |[\w :.+-]{15,120} kernel: )(?!.{0,20}Linux version).*",
    re.MULTILINE,
)
"""The line that shows a boot stays, because Fabric Manager's parser needs it."""
_READING = re.compile(r'^[ \t]*+(?:\w++\{\w++=".*\} \S++|<([a-z]++_\w++)>[^<>\n]*+</\1>)$', re.MULTILINE)
"""A sample of a scrape, or an element of nvidia-smi's XML. Thousands of them hold a keyword, such as NVIDIA."""
_TOOL = re.compile(r"\b(?:nvidia-smi|amd-smi|rocm-smi|dcgmi|ibstat(?:us)?|dmesg|journalctl|curl|ssh)\b")
_NOT_RUN = re.compile(
    rf"^(?:(?:-?(?:\S{{0,30}}/)?(?:ba|da|z|t?c)?sh|sudo|env|timeout): (?=.{{0,100}}{_TOOL.pattern})|{_TOOL.pattern}: )"
    r".{0,300}(?:[Nn]ot found|No such file|Permission denied|not permitted).*"
    r"|^(?:ssh: |(?:ssh|kex)_exchange_|curl: \(\d|Host key verification failed|\S{1,300}: Permission denied \().*",
    re.MULTILINE,
)


@dataclass(frozen=True)
class SectionReader:
    file: str
    metrics: Mapping[str, str]
    messages: Sequence[KernelMessage]

    def unread(self, node: str, line: int | None, cause: str) -> Saved:
        return Saved([], [Unread(node, Problem(self.file, line, cause))])

    def log(self, section: Section, node: str) -> list[Report]:
        """The section as a kernel log. Each event's id ends with its line number in the file."""
        return _renumbered(parse_kernel_log(section.text, node, self.file, self.messages), section)

    def is_log(self, text: str) -> bool:
        return looks_like_kernel_log(text, self.messages)

    def logs_beside_tools(self, section: Section, node: str) -> list[Report]:
        """Most output of tools has no log in it, and quick tests tell so."""
        text = section.text
        if _STAMPED.search(text) and self.is_log(text):
            return self.log(section, node)
        section = section._replace(text=(text := _READING.sub("", text)))
        if not may_hold_faults(text, self.messages):
            return []
        if '"MESSAGE"' not in text and '"msg"' not in text:
            words = [word for word in fault_keywords(self.messages) if word in text]
            lines = [line for line in section.lines() if line[1] and any(word in line[1] for word in words)]
            section = Section.of(lines)
        return [log for log in self.log(section, node) if log.events]

    def tools(self, section: Section, node: str) -> Saved:
        """All formats but the kernel log. Each finds its own lines, and knows which of its snapshots counts."""
        if looks_like_reports(section.text):
            return _placed(_without_bad_lines(lambda text: parse_reports(text, self.file), section.text), section, node)
        # A kernel message can have as many commas as a CSV's row, and a large log would slow every parser down.
        section = section._replace(text=_KERNEL_LINE.sub("", section.text))
        found = [one.read(section.text, node, self.file) for one in FORMATS]
        if looks_like_scrape(section.text):
            found.insert(
                0, _without_bad_lines(lambda text: parse_scrape(text, node, self.file, self.metrics), section.text)
            )
        saved = Saved()
        for parsed in found:
            saved.add(_placed(parsed, section, node))
        for failed in islice(_NOT_RUN.finditer(section.text), MAX_BAD_LINES):
            tool = _TOOL.search(failed[0])
            # A paste can go on with the same command, as with `sudo dmesg` after `dmesg`.
            if not (tool and re.search(rf"[$#%>] (?:\S++ ){{0,3}}{tool[0]}\b", section.text[failed.end() :])):
                saved.add(self.unread(node, section.number_at(failed.start()), one_line(failed[0], 200)))
        if any(report.signals.get("driver_failed") for report in saved.reports):
            # Then the tool's failure is the finding, and no gap in the input.
            saved.unread = [one for one in saved.unread if not one.problem.cause.startswith("nvidia-smi failed")]
        return saved or self.why_unreadable(section, node)

    def why_unreadable(self, section: Section, node: str) -> Saved:
        """For a text from which no format has read anything."""
        problems = [problem for vendor in VENDORS if (problem := vendor.why_unreadable(section.text, self.file))]
        return _placed(Parsed([], problems), section, node)


def _without_bad_lines(parse: Callable[[str], list[Report]], text: str) -> Parsed:
    """One bad line must not hide a fault in the others."""
    problems: list[Problem] = []
    for _ in range(MAX_BAD_LINES + 1):
        try:
            return Parsed(parse(text), problems)
        except InputError as error:
            problems.append(error.problems[0])
        lines, bad = text.split("\n"), problems[-1].line
        if not bad or bad > len(lines):
            break
        text = "\n".join([*lines[: bad - 1], "", *lines[bad:]])
    return Parsed([], problems[:1])


def _placed(parsed: Parsed, section: Section, node: str) -> Saved:
    """Gives each problem its line in the file, and its node."""
    names = {report.node for report in parsed.reports} - {node}
    about = names.pop() if len(names) == 1 else node
    start = None if section.number(1) == 1 else section.number(1)
    unread = [Unread(about, replace(one, line=section.number(one.line) or start)) for one in parsed.problems]
    return Saved(_renumbered(parsed.reports, section), unread)


def _renumbered(reports: list[Report], section: Section) -> list[Report]:
    """A log's parser makes each event's id from its line number, which two sections can share."""
    if section.numbers and section.numbers[-1] != len(section.numbers):
        for event in (event for report in reports if report.source in LOGS for event in report.events):
            file, _, line = str(event.id).rpartition(":")
            if line.isdecimal():
                event.id = f"{file}:{section.number(int(line))}"
    return reports
