"""Reads the CSV of nvidia-smi's `--query-gpu`, `--query-remapped-rows` and `--query-retired-pages`."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from itertools import chain, pairwise

from healthguard.vendors.nvidia.smi_layouts import FAILURE, SmiCell, SmiGpu, SmiSnapshot, key, whole_number
from healthguard.vendors.nvidia.smi_rows import IDENTITY, SIGNAL_KEYS
from healthguard.vendors.readings import is_prompt, words

_COLUMN = re.compile(r"([^\[(]*)(?:[\[(]([^\])]*)[\])])?.*", re.DOTALL)
_PAGE = key("retired_pages.address")
_OWN_COLUMNS = SIGNAL_KEYS | {"pcibusid", "gpubusid", "gpuuuid", "gpuname", "vbiosversion", "driverversion", _PAGE}
_ROW_KEYS = IDENTITY["index"] + IDENTITY["pci"] + IDENTITY["uuid"]
_DELIMITERS = ",;\t|"
_EXACT_HEADER = re.compile(r"^ *+[a-z][\w.\[\]% /]*+(?:, [a-z][\w.\[\]% /]*+)++$", re.MULTILINE)
_COMMAND = re.compile(r"--query-(?:gpu|compute-apps|remapped-rows|retired-pages)[= ][\"']?([\w.,]++)")
_PAUSE = 0.9
_TOP = 50
"""A header that a spreadsheet has rewritten is looked for in this many lines. One further down must be unchanged."""


class _Table:
    """One header and its rows. If a GPU has several rows, the last is used."""

    def __init__(self, line: int, delimiter: str, columns: list[tuple[str, str]], is_command: bool) -> None:
        self._line, self._delimiter, self._columns, self._is_command = line, delimiter, columns, is_command
        self._names = [name for name, _ in columns]
        self._rows: dict[object, dict[str, SmiCell]] = {}
        self._pages: Counter[object] = Counter()
        self._problems: list[tuple[int, str]] = []
        self._shape: str | None = None
        """What the first cell of the last row looks like."""
        self._interrupted = False

    def take(self, number: int, line: str) -> None:
        """Other text can follow the rows or come between them. A row is told from it by its first cell."""
        cells, names = _split(line, self._delimiter), self._names
        if not any(cell.strip("-: ") for cell in cells) or FAILURE.match(line):
            return
        shape = re.sub(r"[0-9a-fA-F]+", "0", cells[0][:100])
        fits = len(cells) >= len(names) - names.count("") and not any(cells[len(names) :])
        # `is_prompt` alone would also take a row that ends in `100 %`.
        is_other = line.startswith(("#", "WARNING")) or "nvidia-smi" in line or ": " in cells[0]
        is_other |= is_prompt(line) and not line.lstrip()[0].isdigit() and not (fits and len(names) > 1)
        follows = not is_other and not self._interrupted
        if self._shape is None:
            like_a_row = follows and fits if self._is_command else not is_other
        else:
            like_a_row = self._shape.startswith(shape) or bool(re.fullmatch(r"\[[A-Za-z /]+\]", cells[0]))
            like_a_row |= follows and (fits or len(cells) > max(2, len(names) // 2))
        if like_a_row and fits:
            self._shape, self._interrupted = shape, False
            self._add(number, cells)
        elif like_a_row:
            hint = "the file seems to be cut off" if len(cells) < len(names) else "a value holds the separator"
            self._problems.append((number, f"{len(cells)} cells under {len(names)} columns; {hint}"))
        else:
            self._interrupted = True

    def _add(self, number: int, cells: list[str]) -> None:
        row = {
            name: SmiCell(name, f"{cell} {unit}" if unit and cell[-1:].isdigit() else cell, number)
            for (name, unit), cell in zip(self._columns, cells, strict=False)
        }
        identity: object = _text(row, *_ROW_KEYS)
        if not identity:
            identity = _text(row, "gpuserial") if _PAGE in row else number
            if 0 < (whole_number(_text(row, "count")) or 0) <= len(self._rows):
                self._rows.clear()
        # There is a row for each retired page, or one with no address if there are none.
        self._pages[identity] += bool(_text(row, _PAGE))
        if self._pages[identity]:
            row[_PAGE] = SmiCell(key("retired_pages.count"), str(self._pages[identity]), number)
        self._rows[identity] = row

    def snapshots(self, has_failure: bool) -> Iterator[SmiSnapshot]:
        """Nothing for a list of processes, or for a command whose output is not in the text."""
        if "pid" in self._names or (self._is_command and not self._rows):
            return
        rows, problems = list(self._rows.values()), self._problems
        if not rows and not problems and not has_failure:
            problems.append((self._line, "the CSV has a header and no rows; it seems to be cut off"))
        times = {(_text(row, "timestamp") or "")[:19] for row in rows}
        if len(times) > 2 and set(self._names).isdisjoint(_ROW_KEYS) and not (rows := _last_round(rows)):
            problems.append((self._line, "its rows are from several times and name no GPU; query `index` too"))
        yield SmiSnapshot(
            "a part" if problems else tuple(self._names),
            [SmiGpu(list(row.values()), next(iter(row.values())).line) for row in rows],
            next(filter(None, (_text(row, "driverversion", "kmdversion") for row in rows)), None),
            whole_number(_text(rows[0], "count")) if rows else None,
            problems,
        )


def _last_round(rows: list[dict[str, SmiCell]]) -> list[dict[str, SmiCell]]:
    """The rows of the last whole round of `-l`, which pauses for a second or more. Empty if no rounds show."""
    try:
        times = [datetime.fromisoformat((_text(row, "timestamp") or "").replace("/", "-")).timestamp() for row in rows]
    except (ValueError, OverflowError):
        return []
    starts = [0, *(at for at, (before, time) in enumerate(pairwise(times), 1) if time - before > _PAUSE)]
    rounds = [rows[start:end] for start, end in pairwise([*starts, len(rows)])]
    whole = [one for one in rounds if len(one) == len(rounds[0])]
    # Only the last round may be shorter, as when the loop was stopped. Else a GPU may have gone.
    is_even = len(rounds) > 2 and whole[: len(rounds) - 1] == rounds[:-1] and len(rounds[-1]) <= len(rounds[0])
    return whole[-1] if is_even else []


def read_csv(text: str) -> Iterator[SmiSnapshot]:
    top = text.split("\n", _TOP)[:_TOP]
    exact = (found[0] for found in _EXACT_HEADER.finditer(text))
    if "noheader" not in text and not any(map(_header, chain(top, exact))):
        return
    has_failure = bool(FAILURE.search(text))
    table = None
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    # `sort` puts the header below rows that start with a digit.
    if _header(lines[-1][1]) and all(line[0].isdigit() for _, line in lines[:-1] if not line.startswith("$ ")):
        lines.insert(0, lines.pop())
    for number, line in lines:
        if header := _header(line):
            if table:
                yield from table.snapshots(has_failure)
            table = _Table(number, *header)
        elif table:
            table.take(number, line)
    if table:
        yield from table.snapshots(has_failure)


def _header(line: str) -> tuple[str, list[tuple[str, str]], bool] | None:
    """The delimiter, each column's key and unit, and whether they come from a pasted command with `noheader`."""
    if "noheader" in line and "|" not in line and (command := _COMMAND.search(line)):
        is_typed = is_prompt(line) or line.lstrip().startswith("nvidia-smi")
        return (",", [(key(name), "") for name in command[1].split(",")], True) if is_typed else None
    if "--query" in line or any(mark in line for mark in "{:<") or line.lstrip()[:1].isdigit():
        return None
    delimiter = max(_DELIMITERS, key=line.count)
    found = (_COLUMN.fullmatch(cell[:200]) for cell in _split(line, delimiter))
    columns = [(key(column[1]), column[2] or "") for column in found if column]
    if _OWN_COLUMNS.isdisjoint(name for name, _ in columns) or (len(columns) == 1 and "." not in line):
        return None
    return delimiter, columns, False


def _split(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _text(row: dict[str, SmiCell], *names: str) -> str | None:
    return next(filter(None, (words(row[name].text) for name in names if name in row)), None)
