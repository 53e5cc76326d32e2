"""Reads `nvidia-smi -q`, also with `-d`, as it is printed and as people paste it."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from healthguard.vendors.nvidia.smi_layouts import DEEPEST, FAILURE, HEADINGS, SmiCell, SmiGpu, SmiSnapshot, key
from healthguard.vendors.nvidia.smi_rows import KNOWN_KEYS, SIGNAL_KEYS

_BANNER = re.compile(r"=* ?NVSMI LOG ?=*", re.IGNORECASE)
_GPU = re.compile(r"GPU +([0-9a-fx*]{4,8}:[0-9a-fx*]{2}:[0-9a-fx*]{2}\.[0-7x*])", re.IGNORECASE)
"""People hide a part of the address with `x` or `*`."""
_SECTION = re.compile(
    r"Fabric|Remapped Rows|Retired Pages|ECC Errors|Clocks (?:Event|Throttle) Reasons|Temperature", re.IGNORECASE
)
"""The sections that people paste alone."""
_MARK = re.compile(
    rf"^[^\S\n]*+(?:{_BANNER.pattern}|{_GPU.pattern}|{_SECTION.pattern})[^\S\n]*+$", re.IGNORECASE | re.MULTILINE
)
_FIELD = re.compile(r"([A-Za-z][\w .()/-]{0,59}?)\s*+(?::(.*))?")
_PROCESSES = ("processes", "computeprocesses")
_FULL_ONLY = frozenset({"productbrand", "displaymode", "displayactive"})
_KNOWN_STARTS = frozenset(known[:length] for known in KNOWN_KEYS for length in range(len(known)))
_HEALTH_SECTIONS = ("remappedrows", "retiredpages", "eccerrors", "eccerrorsaggregate", "clockseventreasons")
"""Their fields have long names that no other section uses, so `grep` may leave out the heading."""


class _Line(NamedTuple):
    number: int
    indent: int
    name: str
    value: str | None
    """None for the heading of a section."""


class _Block(NamedTuple):
    """The lines about one GPU."""

    address: str | None
    head: _Line
    lines: list[_Line]

    @property
    def is_indented(self) -> bool:
        return bool(self.lines) and self.lines[0].indent > self.head.indent


def read_text(text: str) -> Iterator[SmiSnapshot]:
    if not _MARK.search(text):
        return
    snapshot, has_banner = SmiSnapshot(), False
    blocks: list[_Block] = []
    is_over = False
    """Whether other text has followed the last GPU. Tools such as dmidecode use the same names for their fields."""
    rows = text.split("\n")
    for number, row in enumerate(rows, 1):
        content = row.strip()
        if not content:
            continue
        indent = len(row.expandtabs(4)) - len(row.expandtabs(4).lstrip())
        field = None if FAILURE.match(row) else _FIELD.fullmatch(content)
        line = _Line(number, indent, key(field[1]), field[2] and field[2].strip()) if field else None
        is_banner = bool(_BANNER.fullmatch(content))
        is_section = bool(_SECTION.fullmatch(content))
        is_outside = bool(blocks) and indent <= blocks[-1].head.indent
        if is_banner or (is_outside and line and line.name == "timestamp") or (is_over and is_section):
            yield from _finished(snapshot, blocks, has_banner and number == len(rows), len(rows))
            snapshot, blocks, has_banner = SmiSnapshot(), [], is_banner
            is_over = is_outside = False
        if address := _GPU.fullmatch(content):
            blocks.append(_Block(address[1], _Line(number, indent, "", None), []))
            is_over = False
        elif line and line.name in HEADINGS and line.value and not blocks:
            snapshot.take_heading(line.name, line.value)
        elif line and is_section and _starts_a_gpu(line, blocks):
            above = _FIELD.fullmatch(rows[number - 2].strip()) if number > 1 and not blocks else None
            if above and above[2] and key(above[1]) not in HEADINGS:
                snapshot.problems.append((number - 1, "the start of `nvidia-smi -q` is cut off"))
            blocks.append(_Block(None, line._replace(indent=-1), [line]))
        elif is_outside and blocks[-1].is_indented:
            is_over = is_over or not rows[number - 2].strip() or any(one.name in _PROCESSES for one in blocks[-1].lines)
        elif line and blocks and not is_over:
            blocks[-1].lines.append(line)
    # The output of `--query --unit` has a banner and no GPUs.
    yield from _finished(snapshot, blocks, has_banner and "Attached Units" not in text, len(rows))


def _starts_a_gpu(heading: _Line, blocks: list[_Block]) -> bool:
    """Where the lines that name the GPUs were left out, a section that comes again belongs to the next GPU."""
    if not blocks:
        return True
    return not blocks[-1].address and any(line.name == heading.name for line in blocks[-1].lines)


def _finished(snapshot: SmiSnapshot, blocks: list[_Block], expected: bool, last_row: int) -> Iterator[SmiSnapshot]:
    """`expected` is whether it is a problem if there are no GPUs."""
    for block in blocks:
        cells = _cells(block)
        if block.address:
            address = SmiCell("id", block.address, block.head.number)
            snapshot.entries.append(SmiGpu([address, *cells], block.head.number))
        elif any(cell.key in SIGNAL_KEYS for cell in cells):
            snapshot.entries.append(SmiGpu(cells, block.head.number))
    entries = snapshot.entries
    # A line like a heading, or like a GPU's, can be in any text.
    if not expected and not any(cell.key != "id" for entry in entries for cell in entry.cells):
        return
    if any(entry.cells[0].key != "id" for entry in entries):
        snapshot.query = "a part"
        snapshot.caveat = (
            "This is only a part of `nvidia-smi -q`. It does not name its GPUs, so they are numbered from 0."
        )
    elif not entries or _is_cut_off(entries, blocks[-1], snapshot.attached, last_row):
        snapshot.query = "a part"
        end = entries[-1].cells[-1].line if entries else last_row
        if entries or snapshot.attached != 0:
            snapshot.problems.append((end, "the output of `nvidia-smi -q` is cut off"))
        if entries and end == last_row and entries[-1].cells[1:]:
            entries[-1].cells.pop()  # With no end of line, `16x` may have become `1`.
    else:
        fields = KNOWN_KEYS.intersection(cell.key for cell in entries[0].cells)
        snapshot.query = "-q" if "productname" in fields else fields
        if "productname" in fields and not any(line.name in _PROCESSES for line in blocks[-1].lines):
            snapshot.caveat = "This `nvidia-smi -q` is shortened, so it may leave out a fault."
    yield snapshot


def _is_cut_off(entries: list[SmiGpu], last: _Block, attached: int | None, last_row: int) -> bool:
    """A GPU's full report ends with its processes. With `-d` or `grep`, it has the same fields as the first GPU's.

    People also shorten a report to a few fields. Then it lacks those that follow the name in every full one.
    """
    if any(line.name in _PROCESSES for line in last.lines):
        return False
    first, keys = ([cell.key for cell in entry.cells] for entry in (entries[0], entries[-1]))
    if 1 < len(entries) == attached and keys[1:] and keys == first:
        return False
    is_whole = len(entries) == attached or attached is None
    is_short = is_whole and _FULL_ONLY.isdisjoint(keys) and not SIGNAL_KEYS.isdisjoint(keys) and last.lines[-1].value
    if "productname" in keys and not (is_short and last.lines[-1].number != last_row):
        return True
    return not keys[1:] or (len(keys) < len(first) and keys == first[: len(keys)])


def _cells(block: _Block) -> list[SmiCell]:
    lines = block.lines
    # A copy from a web page can lose all indentation, or keep one space of it.
    nested = any(one.value is None and one.indent < other.indent for one, other in pairwise(lines))
    return list(_by_indentation(lines) if nested else _by_names(lines))


def _by_indentation(lines: list[_Line]) -> Iterator[SmiCell]:
    sections: list[tuple[int, str]] = []
    for line in lines:
        while sections and (sections[-1][0] >= line.indent or len(sections) > DEEPEST):
            sections.pop()
        path = (sections[-1][1] if sections else "") + line.name
        if line.value is None:
            sections.append((line.indent, path))
        else:
            yield SmiCell(path, line.value, line.number)


def _by_names(lines: list[_Line]) -> Iterator[SmiCell]:
    """Without indentation, nothing marks the end of a section.

    So a line belongs to the innermost open section in which it gives a known field. Only the first value of a field
    counts, because unknown sections repeat names: BAR1's `Used` follows that of the frame buffer.
    """
    sections, heading, listing = [""], "", ""
    seen: set[str] = set()
    for number, _, name, value in lines:
        if listing == "migdevice" and name in ("accountingmode", "serialnumber"):
            listing = ""
        if value is None:
            heading = name
            listing = name if name in ("migdevice", *_PROCESSES) else listing
            for depth in () if listing else reversed(range(len(sections))):
                path = sections[depth] + name
                if path in _KNOWN_STARTS:
                    sections[depth + 1 :] = [path]
                    break
        elif listing:
            yield SmiCell(listing + (heading if name in ("total", "used") else "") + name, value, number)
        else:
            paths = (section + name for section in (*sections[::-1], *(_HEALTH_SECTIONS if len(name) > 10 else ())))
            path = next((path for path in paths if path in KNOWN_KEYS), name)
            if path not in seen or path not in KNOWN_KEYS:
                seen.add(path)
                yield SmiCell(path, value, number)
