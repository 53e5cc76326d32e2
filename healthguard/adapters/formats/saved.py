"""Reads a saved file of any format that `check` knows. The content decides the format, not the name.

A file is split by command, and a command's output by host if it came through pdsh or clush. What cannot be read is
listed beside the reports, so that it hides no fault in the rest.
"""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy

from msgspec.structs import replace

from healthguard.adapters.formats import bug_report
from healthguard.adapters.formats.commands import Command, by_command
from healthguard.adapters.formats.exporters import tidy
from healthguard.adapters.formats.host_blocks import with_host_labels
from healthguard.adapters.formats.parallel_shell import TASK, ByHost, has_header, split_by_host
from healthguard.adapters.formats.reports import looks_like_reports
from healthguard.adapters.formats.section_reader import FORMATS, SectionReader
from healthguard.adapters.formats.sections import Saved, Section, Unread
from healthguard.model.errors import InputError, Problem
from healthguard.model.events import KernelMessage
from healthguard.model.text import one_line

KNOWN = (
    f"a kernel log, nvidia-bug-report.log, an exporter's scrape, {', '.join(one.name for one in FORMATS)},"
    " or healthguard reports as JSON"
)
_ASKED = "<host>"
"""Stands for the hosts that printed one output, until each gets its own copy of the reports."""
_PARALLEL = re.compile(r"\b(?:pdsh|clush|srun) ")
_NO_HEADER = re.compile(r"^(?=.*noheader).*--query-(?:gpu|remapped)")
_EARLIER_BOOT = re.compile(r"journalctl\b.*?\s(?:-[a-z]*b ?|--boot[ =])(?P<boot>-[1-9]\d{0,5})\b")


def parse_saved(
    text: str, node: str, file: str, metrics: Mapping[str, str], messages: Sequence[KernelMessage] = ()
) -> Saved:
    """`node` is for a part that names no host. Raises InputError if nothing is known of any host."""
    if not text.strip():
        raise InputError(Problem(file, None, f"it is empty; expected {KNOWN}"))
    saved = _read(SectionReader(file, metrics, messages), Section.whole(text), node, levels=2)
    if not saved:
        raise InputError(Problem(file, None, f"its format is not one that healthguard reads; expected {KNOWN}"))
    if not saved.reports and all(one.node == node for one in saved.unread):
        raise InputError(*(one.problem for one in saved.unread))
    return Saved(saved.reports, list(dict.fromkeys(saved.unread)))


def _read(reader: SectionReader, section: Section, node: str, levels: int = 0) -> Saved:
    """`levels` is how many host names a line can start with: pdsh can run pdsh on a head node."""
    # Most of a bug report is of no use here, and is too large to tidy.
    start = bug_report.START.search(section.text)
    if not start:
        text = tidy(section.text).replace("\xa0", " ")
        section = section._replace(text=with_host_labels(text) if levels else text)
    saved, local, remote = Saved(), [], []
    if not (start and levels and has_header(section.text[: start.start()])):
        reports, section = bug_report.cut_out(section)
        for report in reports:
            saved.add(bug_report.read(reader, report, node))
    for command in _whole_blocks(by_command(section)):
        if levels and _has_real_hosts(reader, by_host := split_by_host([command], reader.file), levels - 1):
            remote.append((command, by_host))
            command = Command("", command.host, Section.of(sorted(by_host.rest)))
        local.append(command)
    if remote[1:]:
        # A host's output of all commands is read as one text.
        saved.add(_remote(reader, split_by_host([command for command, _ in remote], reader.file), levels - 1))
    elif remote:
        saved.add(_remote(reader, remote[0][1], levels - 1))
    saved.add(_by_prompt(reader, local, node))
    return saved


def _whole_blocks(commands: list[Command]) -> list[Command]:
    """A script can print its commands, as `sh -x` does. Under a header of `clush -b`, they belong to those hosts."""
    groups: list[list[Command]] = []
    in_block = False
    for command in commands:
        if in_block and not command.host and not _PARALLEL.search(command.line):
            groups[-1].append(command)
        else:
            groups.append([command])
            in_block = has_header(command.output.text)
    return [group[0]._replace(output=Section.joined([one.output for one in group])) for group in groups]


def _has_real_hosts(reader: SectionReader, by_host: ByHost, levels: int) -> bool:
    """False if the labels are ordinary words, as in `eth0: link up`."""
    if by_host.is_likely:
        return bool(by_host.errors) or any(_read(reader, text, names[0], levels) for names, text in by_host.outputs)
    numbered = ((names[0], output) for names, output in by_host.outputs if any(map(str.isdigit, names[0])))
    return any(reader.tools(output, name).reports for name, output in numbered)


def _remote(reader: SectionReader, by_host: ByHost, levels: int) -> Saved:
    saved, errors = Saved(), dict(by_host.errors)
    for names, output in by_host.outputs:
        found = _read(reader, output, _ASKED, levels)
        said = [] if found else [line for line in output.lines() if line[1].strip() and not line[1].startswith("$ ")]
        if said:
            found = reader.unread(_ASKED, said[0][0], f"no format fits its output: {one_line(said[0][1], 200)}")
        for name in names:
            saved.add(_renamed(found if name is names[-1] else deepcopy(found), name))
            if not found:
                errors.setdefault(name, (output.number(1) or 1, "it printed nothing"))
            if name in errors and _explains(found, errors[name][1]):
                del errors[name]
    for name, (line, cause) in errors.items():
        saved.add(reader.unread(name, line, one_line(cause, 200)))
    return saved


def _explains(found: Saved, error: str) -> bool:
    """Whether a host's output says why its command failed. Exit code 1 is also grep's, when a log has no such line."""
    return (
        bool(found.unread) or found.shows_failure or (bool(found) and error.lower().endswith("exited with exit code 1"))
    )


def _renamed(saved: Saved, name: str) -> Saved:
    """The name under which a host was asked counts, unless its output is about several hosts, or it is srun's task."""
    own = {report.node for report in saved.reports} - {_ASKED}
    if len(own) == 1 and name.startswith(TASK):
        (name,) = own
    renamed = {_ASKED, *own} if len(own) == 1 else {_ASKED}
    return Saved(
        [replace(report, node=name) if report.node in renamed else report for report in saved.reports],
        [Unread(name, one.problem) if one.node in renamed else one for one in saved.unread],
    )


def _by_prompt(reader: SectionReader, commands: list[Command], node: str) -> Saved:
    """Prompts name the nodes only if they show several. A single one is often a login node's, or a container's."""
    by_host: dict[str, list[Command]] = {}
    host = next((command.host for command in commands if command.host), node)
    for command in commands:
        by_host.setdefault(host := command.host or host, []).append(command)
    read = [found for host, own in by_host.items() if len(by_host) > 1 and (found := _one_host(reader, own, host))]
    if len(read) < 2:
        return _one_host(reader, commands, node)
    return Saved([one for found in read for one in found.reports], [one for found in read for one in found.unread])


def _one_host(reader: SectionReader, commands: list[Command], node: str) -> Saved:
    saved, texts = Saved(), []
    boots: dict[str | None, list[Section]] = {}
    for line, _, output in commands:
        if looks_like_reports(output.text):
            saved.add(reader.tools(output, node))
        else:
            texts.append(output)
            earlier = _EARLIER_BOOT.search(line[:500])
            boots.setdefault(earlier["boot"] if earlier else None, []).append(output)
    if texts:
        saved.add(reader.tools(Section.joined(texts), node))
    for line, _, output in commands if commands[1:] else ():
        if (
            _NO_HEADER.search(line[:2000])
            and output.text.strip().count("\n")
            and not reader.tools(output, node).reports
        ):
            saved.add(
                reader.unread(node, output.number(1), "a CSV with no header cannot be read; leave out `noheader`")
            )
    has_tools = bool(saved.reports)
    for boot, outputs in boots.items():
        log = Section.joined(outputs)
        if has_tools:
            logs = reader.logs_beside_tools(log, node)
        else:
            logs = reader.log(log, node) if reader.is_log(log.text) else []
        for event in (event for one in logs for event in one.events if boot):
            event.boot_id = f"boot {boot}"
        saved.reports += [one for one in logs if one.events or has_tools or not saved.unread]
    return saved
