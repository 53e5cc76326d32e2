"""Reads the cells of the last snapshot from nvidia-smi's XML, text or CSV.

Each reader returns None for another layout.
"""

import csv
import re
from collections.abc import Iterator
from xml.etree import ElementTree
from xml.parsers import expat

from healthguard.model.errors import InputError, Problem
from healthguard.vendors.nvidia.smi_fields import (
    IDENTITY,
    SIGNAL_KEYS,
    SmiCell,
    SmiFields,
    SmiGpu,
    SmiSnapshot,
    key,
    whole_number,
)
from healthguard.vendors.readings import is_prompt

_ROOT = re.compile(r"<nvidia_smi_log\s*>", re.IGNORECASE)
_ROOT_END = re.compile(r"</nvidia_smi_log\s*>", re.IGNORECASE)
_PROCESS_NAME = re.compile(r"(?<=<process_name>)(?:.{0,4096}?(?=</process_name>)|.{0,4096})")
_MARKUP = re.compile(r"<|&(?!(?:amp|lt|gt|quot|apos);)|[\x00-\x08\x0b-\x1f]")
_DEEPEST = 8

_BANNER = re.compile(r"={1,40} ?NVSMI LOG ?=+", re.IGNORECASE)
_GPU = re.compile(r"GPU\s+([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", re.IGNORECASE)
_GPU_LINE = re.compile(_GPU.pattern + r"[ \t]*+$", re.IGNORECASE | re.MULTILINE)
_VALUE = re.compile(r"\s:(?:\s|$)|:\s")

_COLUMN = re.compile(r"([^\[(]*)(?:[\[(]([^\])]*)[\])])?.*", re.DOTALL)
_KNOWN_COLUMNS = SIGNAL_KEYS.union(*IDENTITY.values(), {"driverversion", "timestamp", "count", "pstate", "memoryfree"})
_OWN_COLUMNS = SIGNAL_KEYS | {"pcibusid", "gpubusid", "gpuuuid", "gpuname", "vbiosversion", "driverversion"}
_DELIMITERS = ",;\t|"

FAILURE = re.compile(
    r"^[^\S\n]*+(Unable to determine the device handle for gpu|No devices were found|NVIDIA-SMI has failed"
    r"|NVIDIA-SMI couldn't find|Failed to initialize NVML|Field \"[^\"\n]*\" is not a valid field).*",
    re.IGNORECASE | re.MULTILINE,
)
"""nvidia-smi can print these errors in the middle of any layout."""


def read_xml(text: str, file: str) -> SmiSnapshot | None:
    """The parser is given the root element alone, so it never sees a DTD and knows no entity to expand."""
    starts = [found.start() for found in _ROOT.finditer(text)]
    if not starts:
        return None
    above = text.count("\n", 0, starts[-1])
    end = _ROOT_END.search(text, starts[-1])
    if not end:
        raise InputError(Problem(file, text.count("\n") + 1, "the XML is cut off: it has no </nvidia_smi_log>"))
    # nvidia-smi does not escape the names of processes.
    body = _PROCESS_NAME.sub(lambda name: _MARKUP.sub(_escaped, name[0]), text[starts[-1] : end.end()])
    try:
        root = ElementTree.fromstring(FAILURE.sub("", body).encode(errors="replace"))
    except ElementTree.ParseError as error:
        message = f"not valid XML: {expat.ErrorString(error.code)}"
        hint = "; entities are never expanded" if "entity" in message else ""
        raise InputError(Problem(file, above + error.position[0], message + hint)) from None
    snapshot = SmiSnapshot()
    for child in root:
        name = key(child.tag)
        if name == "timestamp":
            snapshot.entries = []
        elif name == "gpu":
            snapshot.entries.append(SmiGpu([SmiCell("id", child.get("id", "")), *_leaves(child, "", 0)], above + 1))
        else:
            _take_heading(snapshot, name, child.text or "")
    return snapshot


def _escaped(found: re.Match[str]) -> str:
    return {"<": "&lt;", "&": "&amp;"}.get(found[0], " ")


def _leaves(element: ElementTree.Element, path: str, depth: int) -> Iterator[SmiCell]:
    for child in element:
        name = path + key(child.tag)
        if not len(child):
            yield SmiCell(name, " ".join((child.text or "").split()))
        elif depth < _DEEPEST and name != "supportedclocks":
            yield from _leaves(child, name, depth + 1)


def _take_heading(snapshot: SmiSnapshot, name: str, text: str) -> None:
    if name == "driverversion" or (name == "kmdversion" and not snapshot.driver):
        snapshot.driver = SmiFields([SmiCell(name, text)], "").text(name)
    elif name == "attachedgpus":
        snapshot.attached = text


def read_text(text: str, file: str) -> SmiSnapshot | None:
    """`-q`, in which indentation says what section a field is in."""
    if not _BANNER.search(text) and not _GPU_LINE.search(text):
        return None
    snapshot: SmiSnapshot | None = None
    entry: SmiGpu | None = None
    sections: list[tuple[int, str]] = []
    margin = 0
    for number, line in enumerate(text.split("\n"), 1):
        content = line.strip()
        if not content or FAILURE.match(line):
            continue
        indent = len(line.expandtabs(4)) - len(line.expandtabs(4).lstrip())
        name, *value = _VALUE.split(content, 1)
        if (address := _GPU.fullmatch(content)) is not None:
            snapshot = snapshot or SmiSnapshot()
            snapshot.entries.append(entry := SmiGpu([SmiCell("id", address[1], number)], number))
            sections, margin = [], indent
        elif entry and indent > margin:
            while sections and (sections[-1][0] >= indent or len(sections) > _DEEPEST):
                sections.pop()
            path = (sections[-1][1] if sections else "") + key(name[:100])
            if value:
                entry.cells.append(SmiCell(path, value[0].strip(), number))
            else:
                sections.append((indent, path))
        elif entry and value and key(name[:100]) == "productname":
            raise InputError(Problem(file, number, "the text has lost its indentation, which tells its sections apart"))
        elif _BANNER.fullmatch(content) or (snapshot and snapshot.entries and value and key(name[:100]) == "timestamp"):
            snapshot, entry = SmiSnapshot(), None
        elif value and key(name[:100]) in ("driverversion", "kmdversion", "attachedgpus"):
            snapshot = snapshot or SmiSnapshot()
            _take_heading(snapshot, key(name), value[0])
    # A line like a heading, or like a GPU's, can be in any text.
    if snapshot is None or not (_BANNER.search(text) or any(one.cells[1:] for one in snapshot.entries)):
        return None
    if _is_cut_off(snapshot.entries) and not (FAILURE.search(text) and not snapshot.entries):
        raise InputError(Problem(file, text.rstrip().count("\n") + 1, "the output of `nvidia-smi -q` is cut off"))
    return snapshot


def _is_cut_off(entries: list[SmiGpu]) -> bool:
    """A GPU's full report ends with its processes. With `-d`, it must have the same fields as the first GPU's."""
    if not entries or not entries[-1].cells[1:]:
        return True
    keys = [cell.key for cell in entries[-1].cells]
    if "productname" in keys:
        return not any(name.startswith(("processes", "computeprocesses")) for name in keys)
    first = [cell.key for cell in entries[0].cells]
    return len(keys) < len(first) and keys == first[: len(keys)]


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _columns(cells: list[str]) -> list[tuple[str, str]]:
    """Each column's key and unit."""
    return [(key(found[1]), found[2] or "") for cell in cells if (found := _COLUMN.fullmatch(cell[:200]))]


def _header(lines: list[str]) -> tuple[int, str, list[tuple[str, str]]] | None:
    for position, line in enumerate(lines[:50]):
        if "--query" in line or "{" in line:
            continue
        delimiter = max(_DELIMITERS, key=line.count)
        columns = _columns(_split(line.strip(" "), delimiter))
        names = {name for name, _ in columns}
        if names & _OWN_COLUMNS and (len(columns) > 1 or "." in line) and ":" not in line:
            return position, delimiter, columns
    return None


def read_csv(text: str, file: str) -> SmiSnapshot | None:
    """Reads `--query-gpu` and `--query-remapped-rows`. If a GPU has several rows, the last is used."""
    lines = text.split("\n", 50)
    if not (header := _header(lines[:50])):
        return None
    start, delimiter, columns = header
    names = [name for name, _ in columns]
    entries: dict[object, SmiGpu] = {}
    for number, line in enumerate(text.split("\n")[start + 1 :], start + 2):
        cells = _split(line.strip(" "), delimiter)
        if not any(cell.strip("-: ") for cell in cells) or FAILURE.match(line):
            continue
        if not _KNOWN_COLUMNS.isdisjoint(key(cell[:200].partition("[")[0]) for cell in cells):
            if _columns(cells) != columns:
                raise InputError(Problem(file, number, "a header with other columns; give each query its own file"))
            entries = {}
            continue
        if len(cells) < len(names) and is_prompt(line):
            continue
        if len(cells) < len(names) - names.count("") or any(cells[len(names) :]):
            hint = "the file seems to be cut off" if len(cells) < len(names) else "a value holds the separator"
            raise InputError(Problem(file, number, f"{len(cells)} cells under {len(names)} columns; {hint}"))
        row = [
            SmiCell(name, _with_unit(cell, unit), number) for (name, unit), cell in zip(columns, cells, strict=False)
        ]
        entries[_row_identity(SmiFields(row, file), number, entries)] = SmiGpu(row, number)
    if not entries and not FAILURE.search(text):
        raise InputError(Problem(file, start + 1, "the CSV has a header and no rows; it seems to be cut off"))
    rows = [SmiFields(entry.cells, file) for entry in entries.values()]
    if len({(row.text("timestamp") or "")[:19] for row in rows}) > 2 and set(names).isdisjoint(_ROW_KEYS):
        raise InputError(Problem(file, start + 1, "its rows are from several times and name no GPU; query `index` too"))
    driver = next(filter(None, (row.text("driverversion") for row in rows)), None)
    return SmiSnapshot(list(entries.values()), driver, rows[0].text("count") if rows else None)


_ROW_KEYS = IDENTITY["index"] + IDENTITY["pci"] + IDENTITY["uuid"]


def _row_identity(row: SmiFields, line: int, earlier: dict[object, SmiGpu]) -> object:
    if identity := row.text(*_ROW_KEYS):
        return identity
    count = whole_number(row.text("count"))
    if count and len(earlier) >= count:
        earlier.clear()
    return line


def _with_unit(cell: str, unit: str) -> str:
    return f"{cell} {unit}" if unit and cell[-1:].isdigit() else cell
