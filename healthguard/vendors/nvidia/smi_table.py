"""The table that `nvidia-smi` prints when it has no options.

Columns have moved between drivers, and pastes lose spaces, bars and line ends. So a GPU's row is found by its PCI
address, and its cells by their order and units.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from healthguard.model.errors import Problem
from healthguard.model.report import Gpu, MigSlice, Process, Report, normal_pci
from healthguard.model.signals import Scope
from healthguard.model.text import one_line
from healthguard.vendors.base import CAVEAT, Parsed
from healthguard.vendors.nvidia.smi_layouts import SOME_GPUS
from healthguard.vendors.readings import plausible, words

SOURCE = "nvidia-smi table"

_ERROR = r"ERR!|Unknown Error|GPU is lost|GPU requires reset"
_NO_VALUE = rf"\[?(?:N/A|{_ERROR}|Not Supported|Not Found|Insufficient Perm\w*|Function Not Found)\]?"
_BAR = r"[\s|]*+"


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE | re.ASCII)


def _cell(name: str, unit: str = "") -> str:
    """A number that is too wide for its column ends in dots."""
    return rf"(?P<{name}>\d{{1,20}}+(?: ?{unit}|\w{{0,2}}\.{{2,3}})|{_NO_VALUE})"


_TITLE = _pattern(r"NVIDIA-SMI\s*\d[\d.]*\s*(?:Driver|KMD)\s*Version:\s*(\S[\w./]{0,30})")
_ADDRESS_END = _pattern(r"\.[0-7][ \t]*+(?:On|Off|N/A|ERR!)(?![a-z])")
_BEFORE_ADDRESS_END = _pattern(
    r"(?:(?:\||\n)[^\w|\n]{0,20}(?P<index>\d{1,3})\s*(?P<name>[a-z][^|\n]{0,40}?)\s*"
    r"(?:On|Off|TCC|WDDM|MCDM|N/A|ERR!)\*?[ \t]*\|?|\|)\s*(?P<pci>\w{4,8}:\w\w:\w\w)\Z"
)
_ECC = _pattern(rf"{_BAR}(?P<ecc>\d{{1,20}}+(?![%C])|On|Off|{_NO_VALUE})[*.]*+(?=[ \t]*+(?:\||\n))")
_SECOND_LINE = _pattern(
    rf"{_cell('fan', '%')}\s*{_cell('temperature', 'C')}\s*(?P<state>P\d\d?(?!W)|{_NO_VALUE})\s*"
    rf"{_cell('power', 'W')}\s*/\s*{_cell('power_limit', 'W')}{_BAR}"
    rf"{_cell('memory_used', 'MiB')}(?:\s*/\s*{_cell('memory_total', 'MiB')})?{_BAR}{_cell('util', '%')}"
    rf"(?:\s*(?P<mode>[a-z][a-z. !/]{{1,14}})\|[^\w+]{{0,200}}(?P<mig>Enabled|ERR!))?"
)
_READING = _pattern(r"C\s*+P\d\d?\s*+(?:\d+W|N/A|ERR!)\s*/|MiB[ |]++\d+%|ERR! *+(?:ERR!|[/|])")
_IS_ERROR = _pattern(_ERROR)
_MIG_TITLE = _pattern(r"\|\s*MIG\s*devices:")
_MIG_ROW = _pattern(
    r"\|\s*(?P<index>\d{1,3})\s+(?P<instance>\d{1,3})\s+\d+\s+\d+\s*\|"
    r"(?:\s*(?P<used>\d{1,9})MiB\s*/\s*(?P<total>\d{1,9})MiB)?[^|]{0,80}\|\s*\d+\s+(?P<ecc>\d{1,20})?"
)
# The list ends at its border, which no process name is long enough to imitate. If it was cut, it ends at other text.
_PROCESSES = _pattern(
    r"[|\t] *+(?:Compute )?Processes:(?s:(.*?))"
    r"(?:-{60}|\Z|(?=\n(?![^|\n]*+\|)[^\w\n]*+\w)|(?=\n[^\w\n]{0,20}(?:NVIDIA-SMI|GPU +Name)))"
)
_PROCESS_ROW = _pattern(
    r"\|\s*(?P<index>\d{1,3})\s+(?:(?:N/A|\d+)\s+){0,2}(?P<pid>\d{1,10})\s+(?P<type>[CGMO+]{1,5})\s"
    r"(?P<name>.{0,120}?)\s(?:(?P<used>\d{1,9})MiB|N/A)\s*\|"
)
_SCALES = {"temperature": 1, "power": 1, "power_limit": 1, "memory_used": 2**20, "memory_total": 2**20, "util": 0.01}
_SENSORS = ("fan", "power", "power_limit")
"""A GPU that works can show `ERR!` for these."""
_ADVICE = "save `nvidia-smi -q -x`"


class _Row(NamedTuple):
    gpu: Gpu
    position: int


def parse_table(text: str, node: str, file: str) -> Parsed:
    """Of several tables, as from `watch` or `-l`, the last row of each GPU is judged."""
    return _Tables(f"\n{text}\n", file).read(node) if _ADDRESS_END.search(text) or _TITLE.search(text) else Parsed([])


class _Tables:
    def __init__(self, text: str, file: str) -> None:
        self._whole = text
        # Users choose the names of their processes, so nothing in those lists may be taken for a GPU's row.
        self._text = _PROCESSES.sub(lambda found: " " * len(found[0]), text)
        self._file = file
        self._problems: dict[str, int] = {}
        """The position of each cause."""
        self._caveats: dict[str, None] = {}

    def read(self, node: str) -> Parsed:
        titles = list(_TITLE.finditer(self._text))
        rows = list(self._rows())
        starts = [title.start() for title in titles if rows and title.start() < rows[-1].position]
        latest: dict[str | int | None, _Row] = {}
        for row, following in zip(rows, [*rows[1:], None], strict=False):
            # A table ends where the indexes start again.
            if following and (row.gpu.index or 0) >= (following.gpu.index or 0) and following.gpu.index is not None:
                starts.append(following.position)
        last_start = max(starts, default=0)
        self._add_slices_and_processes(rows)
        for row in rows:
            key = row.gpu.pci or row.gpu.index
            if key in latest and _has_fault(latest[key].gpu) and not _has_fault(row.gpu):
                cause = f"GPU {key} has a fault here, and none in a later table; give each node and time its own file"
                self._problems.setdefault(cause, latest[key].position)
            latest[key] = row
        indexes = {row.gpu.index for row in latest.values() if row.position >= last_start}
        lacking = {str(key): row for key, row in latest.items() if row.position < last_start}
        for row in lacking.values():
            row.gpu.index = None if row.gpu.pci and row.gpu.index in indexes else row.gpu.index
        above = max((row.position for row in rows if row.position < last_start), default=0)
        if lacking and not SOME_GPUS.search(self._text, above, last_start):
            why = "it is cut off, a GPU has gone, or it is another node's"
            cause = f"the last table lacks GPU {one_line(', '.join(lacking), 300)}: {why}"
            self._problems[cause] = min(row.position for row in lacking.values())
        if titles and not rows:
            self._problems[f"nvidia-smi's table has no GPU's row; {_ADVICE}"] = titles[-1].start()
        problems = [
            Problem(self._file, self._whole.count("\n", 0, position + 1), cause)
            for cause, position in list(self._problems.items())[:20]
        ]
        if not rows:
            return Parsed([], problems)
        driver = words(titles[-1][1]) if titles else None
        report = Report(node, source=SOURCE, versions={"driver": driver} if driver else {})
        report.gpus = [row.gpu for row in latest.values()]
        if not _PROCESSES.search(self._whole, rows[-1].position):
            self._caveats["The table ends before its list of processes, so it may leave out GPUs."] = None
        if self._caveats:
            report.notes[CAVEAT] = one_line(" ".join(self._caveats))
        return Parsed([report], problems)

    def _rows(self) -> Iterator[_Row]:
        text, found = self._text, []
        for end in _ADDRESS_END.finditer(text):
            head = _BEFORE_ADDRESS_END.search(text, max(0, end.start() - 120), end.start())
            if head and (normal_pci(head["pci"]) or head["index"]):
                found.append((head, end))
        if not found:
            return
        read_up_to = 0
        for at, (head, end) in enumerate(found):
            self._look_for_stray_cells(read_up_to, head.start())
            limit = found[at + 1][0].start() + 1 if at + 1 < len(found) else len(text)
            ecc = _ECC.match(text, end.end(), limit)
            read_up_to = (ecc or end).end()
            second = _SECOND_LINE.search(text, read_up_to, min(limit, read_up_to + 500))
            read_up_to = second.end() if second else read_up_to
            cells = head.groupdict() | (ecc.groupdict() if ecc else {}) | (second.groupdict() if second else {})
            gpu = self._gpu({name: cell for name, cell in cells.items() if cell}, end.start())
            if not (ecc and second):
                self._problems.setdefault(f"the row of {_label(gpu)} is cut off or damaged", end.start())
            yield _Row(gpu, end.start())
        self._look_for_stray_cells(read_up_to, len(text))

    def _look_for_stray_cells(self, start: int, end: int) -> None:
        if stray := _READING.search(self._text, start, end):
            self._problems.setdefault("a row of nvidia-smi's table is damaged, and is not judged", stray.start())

    def _gpu(self, cells: dict[str, str], position: int) -> Gpu:
        name = cells.get("name", "")
        gpu = Gpu(index=int(cells["index"]) if "index" in cells else None, pci=normal_pci(cells["pci"]))
        # A name that was cut must not replace the whole one from another input.
        gpu.model = None if name.endswith(("..", "\u2026")) else words(name)
        gpu.mig = [] if cells.get("mig", "").lower() == "enabled" else None
        values = {signal: _number(cells.get(signal, ""), scale) for signal, scale in _SCALES.items()}
        values["temperature"] = values["temperature"] or None
        values["ecc_uncorrectable"] = _number(cells.get("ecc", ""), 1)
        errors = {name: cell.lower() for name, cell in cells.items() if _IS_ERROR.search(cell)}
        grave = [name for name in errors if name not in _SENSORS]
        if any("reset" in cell for cell in errors.values()):
            values["reset_required"] = 1
        elif len(grave) > 1 or any("lost" in cell for cell in errors.values()):
            values["lost"] = 1
        elif grave:
            self._problems.setdefault(f"{_label(gpu)} shows an error in place of a value; {_ADVICE}", position)
        elif errors:
            self._caveats[f"{_label(gpu)} cannot read its {'fan' if 'fan' in errors else 'power'} sensor."] = None
        gpu.signals = plausible(Scope.GPU, values)
        return gpu

    def _add_slices_and_processes(self, rows: list[_Row]) -> None:
        """Each list belongs to the rows above it."""
        above: dict[int | None, Gpu] = {}
        for row, following in zip(rows, [*rows[1:], None], strict=False):
            above[row.gpu.index] = row.gpu
            end = following.position if following else len(self._text)
            if title := _MIG_TITLE.search(self._text, row.position, end):
                for found in _MIG_ROW.finditer(self._text, title.end(), end):
                    if gpu := above.get(int(found["index"])):
                        _add_slice(gpu, found)
            if listed := _PROCESSES.search(self._whole, row.position, end):
                _add_processes(above, listed)
                above = {}


def _label(gpu: Gpu) -> str:
    return f"GPU {gpu.pci if gpu.index is None else gpu.index}"


def _has_fault(gpu: Gpu) -> bool:
    return any(gpu.signals.get(name) for name in ("ecc_uncorrectable", "lost", "reset_required"))


def _number(cell: str, scale: float) -> float | None:
    found = re.fullmatch(r"(\d+) ?[a-zA-Z%]*", cell)
    return round(int(found[1]) * scale, 9) if found else None


def _add_slice(gpu: Gpu, row: re.Match[str]) -> None:
    """Compute instances share their GPU instance's memory and errors, so it is listed once."""
    gpu.mig = gpu.mig or []
    if all(one.instance != int(row["instance"]) for one in gpu.mig):
        used, total = (_number(row[name] or "", 2**20) for name in ("used", "total"))
        gpu.mig.append(MigSlice(int(row["instance"]), memory_used=used, memory_total=total))
        # With MIG on, the GPU's own row has no count. A slice counts only SRAM errors, so its 0 proves nothing.
        if errors := int(row["ecc"] or 0):
            count = max(errors, gpu.signals.get("ecc_uncorrectable") or 0)
            gpu.signals |= plausible(Scope.GPU, {"ecc_uncorrectable": float(count)})


def _add_processes(gpus: dict[int | None, Gpu], listed: re.Match[str]) -> None:
    """A container sees no process of the host, so a GPU with none in the list is not known to have none."""
    for row in _PROCESS_ROW.finditer(listed[1]):
        if gpu := gpus.get(int(row["index"])):
            gpu.processes = gpu.processes or []
            name = one_line(row["name"]) or None
            gpu.processes.append(Process(int(row["pid"]), name, _number(row["used"] or "", 2**20)))
            gpu.signals["processes"] = (gpu.signals.get("processes") or 0.0) + (row["type"].upper() != "G")
