"""Turns the saved output of `nvidia-smi -q -x`, `-q` or `--query-gpu` into a report, including its error messages."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain

from healthguard.model.errors import Problem
from healthguard.model.report import Gpu, Report, normal_pci
from healthguard.model.text import one_line
from healthguard.vendors.base import CAVEAT, Parsed
from healthguard.vendors.nvidia.smi_csv import read_csv
from healthguard.vendors.nvidia.smi_fields import SmiFields, reported_fault
from healthguard.vendors.nvidia.smi_layouts import FAILURE, SmiSnapshot, whole_number
from healthguard.vendors.nvidia.smi_rows import IDENTITY
from healthguard.vendors.nvidia.smi_text import read_text
from healthguard.vendors.nvidia.smi_xml import read_xml

SOURCE = "nvidia-smi"
MAX_GPUS = 256
"""As many as the core keeps for a node. A longer list is refused, since judging a part of it could miss a fault."""
_MAX_PROBLEMS = 10
_LASTING_FAULTS = (
    *("ecc_uncorrectable", "lost", "reset_required", "remap_pending", "remap_failed"),
    *("fabric_unhealthy", "fabric_waiting", "throttle_power_brake"),
)

_NO_HANDLE = re.compile(
    r"device handle for gpu ?(?:(?P<index>[0-9]{1,3}): )?"
    r"(?:(?P<pci>[0-9a-f]{1,8}(?::[0-9a-f]{2}){2}\.[0-7]) ?: ?)?(?P<why>.*)",
    re.IGNORECASE,
)
_UNREACHABLE = re.compile(r"^unknown error|insufficiently powered|issue with GPU interrupts", re.IGNORECASE)
"""Newer drivers say `Unknown Error` for a GPU that fell off the bus."""
_UUID = re.compile(r"(?:<uuid>|GPU UUID {1,80}: |, |^)(GPU-[0-9a-f-]{36})(?=[<,]|$)", re.MULTILINE)
_BARE_ROW = re.compile(
    r"(?:^|, )(?:GPU-[0-9a-f]{8}-|(?:NVIDIA|Tesla) \w|\[(?:N/A|Not Supported|GPU |Unknown E)|[\d.]+ (?:MiB|W|%|MHz)\b)"
    r"|^[\d.]+(?:, [\d.]+)+$"
)


class _NodeGpus:
    """The GPUs of one node, put together from all that a text says about them."""

    def __init__(self) -> None:
        self.gpus: list[Gpu] = []
        self.lines: list[int] = []
        """The last line on which each GPU was listed."""
        self.problems: list[tuple[int, str]] = []

    def add_snapshot(self, snapshot: SmiSnapshot, failed: set[int | None]) -> None:
        entries = snapshot.entries[: MAX_GPUS + 1]
        gpus = [SmiFields(entry.cells, self.problems).gpu(position) for position, entry in enumerate(entries)]
        _number(gpus, snapshot.attached, failed)
        # People replace UUIDs with one placeholder before they share a file. That must not merge the GPUs.
        uuids = Counter(gpu.uuid for gpu in gpus)
        earlier = len(self.gpus)
        for gpu, entry in zip(gpus, entries, strict=True):
            if uuids[gpu.uuid] > 1 and (gpu.pci or gpu.index is not None):
                gpu.uuid = None
            self.add(gpu, entry.line, among=earlier)

    def add(self, gpu: Gpu, line: int, among: int = MAX_GPUS) -> None:
        """What is further down in the text counts, and what is only further up stays."""
        same = next((at for at, other in enumerate(self.gpus[:among]) if _same(gpu, other)), None)
        if same is None:
            if len(self.gpus) <= MAX_GPUS:
                self.gpus.append(gpu)
                self.lines.append(line)
        elif line > self.lines[same]:
            known = self.gpus[same]
            for name in Gpu.__struct_fields__:
                if (value := getattr(gpu, name)) is not None:
                    setattr(known, name, known.signals | value if name == "signals" else value)
            self.lines[same] = line


def parse_nvidia_smi(text: str, node: str, file: str) -> Parsed | None:
    """One report, and what could not be read. None if the text has neither a snapshot nor a failed GPU."""
    snapshots = _latest_snapshots(text)
    failures = list(_failures(text))
    failed = [(line, gpu) for line, _, gpu in failures if gpu]
    if not snapshots and not failed:
        return None
    found = _NodeGpus()
    for snapshot in snapshots:
        found.problems += snapshot.problems
        found.add_snapshot(snapshot, {gpu.index for _, gpu in failed})
        if len(found.gpus) > MAX_GPUS:
            break
    last_listed = max(found.lines, default=0)
    for line, gpu in failed:
        found.add(gpu, line)
    gpus, problems = found.gpus, found.problems
    if len(gpus) > MAX_GPUS:
        advice = "give each node its own file, and query `index` if the rows are from several times"
        return Parsed([], [Problem(file, found.lines[-1], f"it lists more than {MAX_GPUS} GPUs; {advice}")])
    if not gpus:
        causes = [why_unreadable(text, file) if failures else None, *(Problem(file, *one) for one in problems)]
        return Parsed([], [next(filter(None, causes), Problem(file, None, "nvidia-smi's output lists no GPU"))])
    for line, message, lost in failures:
        if not lost and (_NO_HANDLE.search(message) or (line > last_listed and not failed and "Field" not in message)):
            problems.append((line, f"nvidia-smi failed: {one_line(message, 200)}"))
    if not failed and not any(gpu.signals.get("lost") for gpu in gpus):
        problems += _dropped_gpu(text, gpus)
    driver = next(filter(None, (snapshot.driver for snapshot in reversed(snapshots))), None)
    report = Report(node, source=SOURCE, versions={"driver": driver} if driver else {}, gpus=gpus)
    if caveat := next(filter(None, (snapshot.caveat for snapshot in snapshots)), None):
        report.notes[CAVEAT] = caveat
    return Parsed([report], [Problem(file, *problem) for problem in sorted(set(problems))[:_MAX_PROBLEMS]])


def why_unreadable(text: str, file: str) -> Problem | None:
    """What is wrong, if the text comes from nvidia-smi and still gives no report."""
    if failure := FAILURE.search(text):
        line = text.count("\n", 0, failure.start()) + 1
        return Problem(file, line, f"nvidia-smi failed, so its GPUs' state is unknown: {one_line(failure[0], 200)}")
    if "nvsmi_device" in text[:1000]:
        return Problem(file, None, "the XML is cut off before <nvidia_smi_log>")
    rows = [row.strip() for row in text.split("\n", 20)[:20] if row.strip() and "nvidia-smi" not in row]
    if rows and all(", " in row and _BARE_ROW.search(row[:2000]) for row in rows):
        return Problem(file, None, "it seems to be nvidia-smi's CSV with no header; leave out `noheader`")
    return None


def _latest_snapshots(text: str) -> list[SmiSnapshot]:
    """The last snapshot of each query, in the order of the text. With `-i`, each choice of GPUs is another query."""
    latest: dict[object, SmiSnapshot] = {}
    hidden = None
    for snapshot in chain(read_xml(text), read_text(text), read_csv(text)):
        chosen = None
        if len(snapshot.entries) != snapshot.attached:
            chosen = tuple(SmiFields(entry.cells, []).identity() for entry in snapshot.entries)
        if earlier := latest.get((snapshot.query, chosen)):
            hidden = hidden or _hidden_fault(earlier, snapshot)
        latest[snapshot.query, chosen] = snapshot
    found = sorted(latest.values(), key=lambda snapshot: snapshot.entries[0].line if snapshot.entries else 0)
    if hidden:
        found[-1].problems.append(hidden)
    return found


def _hidden_fault(earlier: SmiSnapshot, later: SmiSnapshot) -> tuple[int, str] | None:
    """Without UUIDs, a later snapshot may be another node's, as from a loop over ssh."""
    for entries in zip(earlier.entries[:MAX_GPUS], later.entries, strict=False):
        before, after = (SmiFields(entry.cells, []) for entry in entries)
        if earlier.query == "-q" or before.text(*IDENTITY["uuid"]):
            return None
        had = before.gpu(0).signals
        for name in (name for name in _LASTING_FAULTS if had.get(name) and not after.gpu(0).signals.get(name)):
            return entries[0].line, f"a GPU has {name} here, and not further down; give each node and time its own file"
    return None


def _dropped_gpu(text: str, gpus: list[Gpu]) -> list[tuple[int, str]]:
    """Only the last snapshot is judged, so it is a problem if an earlier one has other GPUs, as from another node."""
    listed = {gpu.uuid for gpu in gpus}
    for found in _UUID.finditer(text) if all(listed) else ():
        if found[1] not in listed:
            message = f"the last snapshot lacks {found[1]}: the GPU has gone, or the file holds several nodes' output"
            return [(text.count("\n", 0, found.start()) + 1, message)]
    return []


def _failures(text: str) -> Iterator[tuple[int, str, Gpu | None]]:
    """Each error message with its line, and the GPU if the message names one and a fault."""
    if not FAILURE.search(text):
        return
    for number, line in enumerate(text.split("\n"), 1):
        if FAILURE.match(line):
            gpu = None
            if found := _NO_HANDLE.search(line):
                index, pci = whole_number(found["index"]), normal_pci(found["pci"] or "")
                signal = "lost" if _UNREACHABLE.search(found["why"]) else reported_fault(found["why"])
                if signal and (pci or index is not None):
                    gpu = Gpu(index=index, pci=pci, signals={signal: 1.0})
            yield number, line, gpu


def _same(gpu: Gpu, other: Gpu) -> bool:
    pairs = (gpu.pci, other.pci), (gpu.uuid, other.uuid), (gpu.index, other.index)
    return next((mine == theirs for mine, theirs in pairs if mine is not None and theirs is not None), False)


def _number(gpus: list[Gpu], attached: int | None, failed: set[int | None]) -> None:
    """Only the CSV has indices. Otherwise a GPU's index is its position in the list, if the list is complete."""
    free = [index for index in range(min(attached or 0, 2**16)) if len(gpus) == attached or index not in failed]
    if len(free) == len(gpus) and all(gpu.index is None for gpu in gpus):
        for gpu, index in zip(gpus, free, strict=True):
            gpu.index = index
