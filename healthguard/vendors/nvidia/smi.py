"""Turns the saved output of `nvidia-smi -q -x`, `-q` or `--query-gpu` into a report, including its error messages."""

import re
from collections import Counter

from healthguard.model.errors import InputError, Problem
from healthguard.model.report import Gpu, Report, normal_pci
from healthguard.model.text import one_line
from healthguard.vendors.nvidia.smi_fields import SmiFields, SmiSnapshot, reported_fault, whole_number
from healthguard.vendors.nvidia.smi_layouts import FAILURE, read_csv, read_text, read_xml

SOURCE = "nvidia-smi"
MAX_GPUS = 256
"""As many as the core keeps for a node. A longer list is refused, since judging a part of it could miss a fault."""

_NO_HANDLE = re.compile(
    r"device handle for gpu ?(?:(?P<index>[0-9]{1,3}): )?"
    r"(?:(?P<pci>[0-9a-f]{4,8}(?::[0-9a-f]{2}){2}\.[0-7]) ?: ?)?(?P<why>.*)",
    re.IGNORECASE,
)
_UUID = re.compile(r"(?:<uuid>|GPU UUID {1,80}: |, |^)(GPU-[0-9a-f-]{36})(?=[<,]|$)", re.MULTILINE)
_TABLE = re.compile(r"^\s?\| NVIDIA-SMI \d", re.MULTILINE)
_BARE_ROW = re.compile(
    r"(?:^|, )(?:GPU-[0-9a-f]{8}-|(?:NVIDIA|Tesla) \w|\[(?:N/A|Not Supported|GPU |Unknown E)|[\d.]+ (?:MiB|W|%|MHz)\b)"
    r"|^[\d.]+(?:, [\d.]+)+$"
)


def parse_nvidia_smi(text: str, node: str, file: str) -> list[Report] | None:
    """One report; None if the text has neither a snapshot nor a failed GPU. Raises InputError."""
    snapshot = read_xml(text, file) or read_text(text, file) or read_csv(text, file)
    found = snapshot or SmiSnapshot()
    if len(found.entries) > MAX_GPUS:
        raise _too_many(file, found.entries[MAX_GPUS].line)
    gpus = [SmiFields(entry.cells, file).gpu(position) for position, entry in enumerate(found.entries)]
    failed = _failed_gpus(text)
    _number(gpus, found, {gpu.index for _, gpu in failed})
    lines = [entry.line for entry in found.entries]
    for line, gpu in failed:
        same = next((at for at, other in enumerate(gpus) if _same(gpu, other)), None)
        if same is None:
            if len(gpus) == MAX_GPUS:
                raise _too_many(file, line)
            gpus.append(gpu)
            lines.append(line)
        elif line > lines[same]:
            gpus[same].signals = gpus[same].signals | gpu.signals
    if not gpus:
        if snapshot is None:
            return None
        raise InputError(why_unreadable(text, file) or Problem(file, None, "nvidia-smi's output lists no GPU"))
    if not failed and not any(gpu.signals.get("lost") for gpu in gpus):
        _refuse_dropped_gpus(text, gpus, file)
    # People replace UUIDs with one placeholder before they share a file. That must not merge the GPUs.
    uuids = Counter(gpu.uuid for gpu in gpus)
    for gpu in gpus:
        if uuids[gpu.uuid] > 1 and (gpu.pci or gpu.index is not None):
            gpu.uuid = None
    return [Report(node, source=SOURCE, versions={"driver": found.driver} if found.driver else {}, gpus=gpus)]


def why_unreadable(text: str, file: str) -> Problem | None:
    """What is wrong, if the text comes from nvidia-smi and still gives no report."""
    if failure := FAILURE.search(text):
        line = text.count("\n", 0, failure.start()) + 1
        return Problem(file, line, f"nvidia-smi failed, so its GPUs' state is unknown: {one_line(failure[0], 200)}")
    if _TABLE.search(text):
        return Problem(file, None, "nvidia-smi's table leaves out most faults; save `nvidia-smi -q -x` instead")
    if "nvsmi_device" in text[:1000]:
        return Problem(file, None, "the XML is cut off before <nvidia_smi_log>")
    rows = [row.strip() for row in text.split("\n", 20)[:20] if row.strip() and "nvidia-smi" not in row]
    if rows and all(", " in row and _BARE_ROW.search(row[:2000]) for row in rows):
        return Problem(file, None, "it seems to be nvidia-smi's CSV with no header; leave out `noheader`")
    return None


def _too_many(file: str, line: int) -> InputError:
    advice = "give each node its own file, and query `index` if the rows are from several times"
    return InputError(Problem(file, line, f"it lists more than {MAX_GPUS} GPUs; {advice}"))


def _refuse_dropped_gpus(text: str, gpus: list[Gpu], file: str) -> None:
    """Only the last snapshot is judged. Refuse a file whose earlier snapshots have other GPUs, as from another node."""
    listed = {gpu.uuid for gpu in gpus}
    for found in _UUID.finditer(text) if any(listed) else ():
        if found[1] not in listed:
            message = f"the last snapshot lacks {found[1]}: the GPU has gone, or the file holds several nodes' output"
            raise InputError(Problem(file, text.count("\n", 0, found.start()) + 1, message))


def _failed_gpus(text: str) -> list[tuple[int, Gpu]]:
    """Each failed GPU with its line number. Newer drivers say `Unknown Error` for a GPU that fell off the bus."""
    failed = []
    if FAILURE.search(text):
        for number, line in enumerate(text.split("\n"), 1):
            found = FAILURE.match(line) and _NO_HANDLE.search(line)
            if found and (found["index"] or found["pci"]):
                signal = "lost" if found["why"].lower().startswith("unknown error") else reported_fault(found["why"])
                if signal:
                    gpu = Gpu(index=whole_number(found["index"]), pci=normal_pci(found["pci"] or ""))
                    gpu.signals = {signal: 1.0}
                    failed.append((number, gpu))
    return failed


def _same(gpu: Gpu, other: Gpu) -> bool:
    return gpu.pci == other.pci if gpu.pci and other.pci else gpu.index is not None and gpu.index == other.index


def _number(gpus: list[Gpu], snapshot: SmiSnapshot, failed: set[int | None]) -> None:
    """Only the CSV has indices. Otherwise a GPU's index is its position in the list, if the list is complete."""
    attached = min(whole_number(snapshot.attached) or 0, 2**16)
    free = [index for index in range(attached) if len(gpus) == attached or index not in failed]
    if len(free) == len(gpus) and all(gpu.index is None for gpu in gpus):
        for gpu, index in zip(gpus, free, strict=True):
            gpu.index = index
