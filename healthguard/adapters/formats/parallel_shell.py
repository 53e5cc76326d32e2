"""Splits the output of pdsh, clush or `srun -l` by host.

Either each line starts with `HOSTS: `, or a header names the hosts of the lines below it, as `clush -b` and `dshbak`
write it. HOSTS is a name or a hostlist; for srun it is a task's number.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from heapq import merge

from healthguard.adapters.formats.commands import Command
from healthguard.adapters.formats.log_lines import sounds_like_kernel
from healthguard.adapters.formats.sections import Section
from healthguard.model import hosts
from healthguard.model.errors import InputError, Problem

MAX_HOSTS = 32_768
TASK = "task-"
"""With its number, the name of a node that srun knows only as a task."""

# A hostlist never has a single number in brackets. A program's tag does: `systemd[1]: `.
_HOSTS = r"\w(?:[\w.,-]|\[\d++[,-][\d,-]++\])*+"
_LABEL = re.compile(rf"(?P<hosts>{_HOSTS}):(?: |$)")
_LABELLED = re.compile(rf"^(?: *+\d++|{_HOSTS}):(?: |$)", re.MULTILINE)
_RULE = re.compile(r"-{15,16}")
_HEADER = re.compile(rf"(?P<hosts>{_HOSTS}|pdsh@\S++|@\S++)(?: \(\d+\))?")
_ANY_HEADER = re.compile(rf"-{{15}} *+\n\s*+(?:{_HEADER.pattern}) *+\n\s*+-{{15,16}}(?!-)")
_SHELL = re.compile(r"clush|pdsh@[^\s:]++")
_ERROR = re.compile(
    rf"(?:{_SHELL.pattern}|srun: error): (?P<hosts>{_HOSTS})(?: \(\d+\))?: "
    r"(?:tasks? (?P<tasks>[\d,-]+): )?(?P<cause>.+)"
)
_GATHERED = re.compile(r"\| *+(?:dshbak|clubak|tee|sort)\b.*")
_SSH_NOTE = re.compile(r"Warning: Permanently added |(?:Shared c|C)onnection to \S+ closed\.$")
_NO_HOST = re.compile(
    r"(?:ba|z|s|clu)?sh|srun|sudo|dmesg|kern(?:el)?|daemon|user|std(?:out|err)|error|warning|info|debug|note"
    r"|data|log|message|output",
    re.IGNORECASE,
)

_Lines = list[tuple[int, str]]
_Errors = list[tuple[int, re.Match[str]]]


@dataclass
class ByHost:
    outputs: list[tuple[list[str], Section]] = field(default_factory=list)
    """Hosts that printed the same, and what they printed."""
    errors: dict[str, tuple[int, str]] = field(default_factory=dict)
    """By host: the line number and the text of the first error that pdsh, clush or srun gave about it."""
    rest: _Lines = field(default_factory=list)
    """The lines of no host."""
    is_likely: bool = False
    """Most lines have a host. Other text can look the same, so the caller must still find a format in some output."""


def has_header(text: str) -> bool:
    return "-" * 15 in text and _ANY_HEADER.search(text) is not None


def split_by_host(commands: Sequence[Command], file: str) -> ByHost:
    """Raises InputError for too many hosts."""
    found, labelled, errors = ByHost(), dict[str, _Lines](), _Errors()
    for command in commands:
        section = _unindented(command.output)
        if _LABELLED.search(section.text) or has_header(section.text) or "pdsh@" in section.text:
            lines = section.lines()
            # What was typed can say how to read the output, as with the columns of a CSV that has no header.
            prompt = [(lines.pop(0)[0], f"$ {_GATHERED.sub('', command.line)}")] if command.line else []
            for label, own in _split(lines, found, errors).items():
                labelled.setdefault(label, []).extend(prompt + own)
    if sum(map(hosts.count, {*labelled, *(error["hosts"] for _, error in errors)})) > 8 * MAX_HOSTS:
        raise InputError(Problem(file, None, f"it names more than {MAX_HOSTS:,} hosts"))
    _sort_out(found, labelled, errors)
    if sum(len(names) for names, _ in found.outputs) > MAX_HOSTS or len(found.errors) > MAX_HOSTS:
        raise InputError(Problem(file, None, f"it names more than {MAX_HOSTS:,} hosts"))
    return found


def _split(lines: _Lines, found: ByHost, errors: _Errors) -> dict[str, _Lines]:
    """The lines of each label."""
    labelled: dict[str, _Lines] = {}
    block, position = None, 0
    while position < len(lines):
        number, line = lines[position]
        position += 1
        if line.startswith("---") and (header := _header(lines[position - 1 : position + 2])):
            block, position = header, position + 2
            continue
        # dshbak takes the shell's own name for a host, and makes a block of its errors.
        if error := _ERROR.match(f"{block}: {line}" if block and _SHELL.fullmatch(block) else line):
            errors.append((number, error))
        elif block:
            labelled.setdefault(block, []).append((number, line))
        elif label := _label(line):
            labelled.setdefault(label["hosts"], []).append((number, label.string[label.end() :]))
        elif line.strip():
            found.rest.append((number, line))
    if not block and "0" not in labelled:
        # Tasks are counted from 0. Other numbers are those of lines.
        numbered = [label for label in labelled if label.isdigit()]
        found.rest += [(number, f"{label}: {line}") for label in numbered for number, line in labelled.pop(label)]
    found.is_likely = bool(block or errors) or (
        len(found.rest) <= sum(map(len, labelled.values()))
        and not any(sounds_like_kernel(line) for _, line in found.rest)
    )
    return labelled


def _unindented(section: Section) -> Section:
    """Removes the indent that a paste into a ticket gives to all lines."""
    if re.search(r"(?m)^\S", section.text) or not (indents := re.findall(r"(?m)^[ \t]++(?=\S)", section.text)):
        return section
    return section._replace(text=re.sub(f"(?m)^{min(indents, key=len)}", "", section.text))


def _header(lines: _Lines) -> str | None:
    texts = [line.strip() for _, line in lines]
    found = len(texts) == 3 and texts[0] == texts[2] and _RULE.fullmatch(texts[0]) and _HEADER.fullmatch(texts[1])
    return found["hosts"] if found else None


def _label(line: str) -> re.Match[str] | None:
    """srun pads its numbers on the left."""
    found = _LABEL.match(line) or (_LABEL.match(line.lstrip(" ")) if line.partition(":")[0].strip().isdigit() else None)
    if not found or len(found["hosts"].partition(",")[0]) > hosts.MAX_NAME or _NO_HOST.fullmatch(found["hosts"]):
        return None
    return None if sounds_like_kernel(line) else found


def _names(label: str) -> list[str]:
    if label.isdigit():
        return [TASK + label]
    try:
        return hosts.expand(label) if "," in label or "[" in label else [label]
    except ValueError:
        return [label[: hosts.MAX_NAME]]


def _sort_out(found: ByHost, labelled: dict[str, _Lines], errors: _Errors) -> None:
    """A host can be in several labels, because `clush -bL` folds the hosts of each line."""
    spelling: dict[str, str] = {}
    for number, error in errors:
        names = _names(error["hosts"])
        for name in names:
            found.errors.setdefault(name, (number, error["cause"].strip()))
        if (error["tasks"] or "").isdigit():
            spelling[TASK + error["tasks"]] = names[0]
    labels_of: dict[str, list[str]] = {}
    for label in labelled:
        for name in () if _SHELL.fullmatch(label) else _names(label):
            labels_of.setdefault(spelling.setdefault(name.lower(), name), []).append(label)
    alike: dict[tuple[str, ...], list[str]] = {}
    for name, labels in labels_of.items():
        alike.setdefault(tuple(labels), []).append(name)
    for key, names in alike.items():
        lines = [line for line in merge(*(labelled[label] for label in key)) if not _SSH_NOTE.match(line[1])]
        found.outputs.append((names, Section.of(lines)))
