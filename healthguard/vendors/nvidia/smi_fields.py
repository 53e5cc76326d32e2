"""Builds a `Gpu` from the cells that nvidia-smi printed for it."""

import re
from functools import partial

from healthguard.model.report import Gpu, MigSlice, Process, Signals, normal_pci
from healthguard.model.signals import Registry, Scope, Unit
from healthguard.model.text import one_line
from healthguard.vendors import readings
from healthguard.vendors.nvidia import fabric
from healthguard.vendors.nvidia.models import is_superchip
from healthguard.vendors.nvidia.smi_layouts import SmiCell, key, whole_number
from healthguard.vendors.nvidia.smi_rows import (
    ADDRESSING_MODE,
    FABRIC,
    IDENTITY,
    MARGIN,
    MIG_MODE,
    ROWS,
    SIGNAL_KEYS,
    SLOWDOWN_MARGIN,
    SRAM_KINDS,
    Convert,
)
from healthguard.vendors.nvidia.temperatures import limit_from_margin
from healthguard.vendors.readings import plausible, quantity, words

_FLAGS = frozenset(signal.name for signal in Registry().of(Scope.GPU) if signal.unit is Unit.FLAG)
_MIG = re.compile(r"(?:migdevices)?migdevice(.*)")
_SLICE_USED = "fbmemoryusageused", "sharedfbmemoryusageused"
_SLICE_TOTAL = "fbmemoryusagetotal", "sharedfbmemoryusagetotal"
_PROCESS = re.compile(r"(?:compute)?processes(?:processinfo)?(.*)")
_UNKNOWN = "unknown error"
_FABRIC_STATES = {"notstarted": fabric.NOT_STARTED, "inprogress": fabric.IN_PROGRESS, "completed": fabric.COMPLETED}
_FABRIC_SUMMARIES = {
    "healthy": fabric.HEALTHY,
    "unhealthy": fabric.UNHEALTHY,
    "limitedcapacity": fabric.LIMITED_CAPACITY,
}
_MISCONFIGURATIONS = ("incorrect", "nopartition", "insufficientnvlink", "incompatible", "invalid", "gpustate")


def reported_fault(text: str) -> str | None:
    """The signal for an error that nvidia-smi prints in place of a value."""
    text = text.strip("[] ").lower()
    return "lost" if text.startswith("gpu is lost") else "reset_required" if text.startswith("gpu requires r") else None


class SmiFields:
    """Looks up values in one GPU's cells, and builds the `Gpu` from them."""

    def __init__(self, cells: list[SmiCell], problems: list[tuple[int, str]]) -> None:
        """A value that cannot be read is unknown, and its line and cause are added to `problems`."""
        self._cells = cells
        self._problems = problems
        self._by_key = {cell.key: cell for cell in cells}

    def text(self, *keys: str) -> str | None:
        return next(filter(None, (words(self._by_key[name].text) for name in keys if name in self._by_key)), None)

    def identity(self) -> str | None:
        return self.text(*IDENTITY["pci"], *IDENTITY["index"], *IDENTITY["uuid"])

    def _read(self, convert: Convert, *keys: str) -> float | None:
        for cell in (self._by_key[name] for name in keys if name in self._by_key):
            try:
                if (value := convert(cell.text)) is not None:
                    return value
            except ValueError as error:
                self._problems.append((cell.line, str(error)))
        return None

    def gpu(self, position: int) -> Gpu:
        """`position` becomes the index of a GPU that has no UUID, address or index."""
        uuid, serial = self.text(*IDENTITY["uuid"]), self.text(*IDENTITY["serial"])
        pci = normal_pci(self.text(*IDENTITY["pci"]) or "")
        index, minor = (whole_number(self.text(*IDENTITY[name])) for name in ("index", "minor"))
        index = index if index is not None and index < 2**16 else None
        gpu = Gpu(uuid, index if uuid or pci or index is not None else position, pci, self.text(*IDENTITY["model"]))
        # A spreadsheet rounds a serial number to 1.65E+12.
        gpu.serial = None if "e+" in (serial or "").lower() else serial
        gpu.minor = minor if minor is not None and minor < 2**16 else None
        gpu.vbios = self.text(*IDENTITY["vbios"])
        gpu.signals = self._signals(gpu.model)
        if (self.text(*MIG_MODE) or "").lower() == "enabled":
            gpu.mig = self._slices()
        self._add_processes(gpu)
        return gpu

    def _signals(self, model: str | None) -> Signals:
        self._add_up_sram()
        values: dict[str, float | None] = {}
        for signal, convert, terms in ROWS:
            found = [value for term in terms if (value := self._read(convert, *term)) is not None]
            if found and signal in _FLAGS:
                values[signal] = max(values.get(signal) or 0.0, *found)
            elif found:
                values.setdefault(signal, sum(found))
        values |= self._fabric(model)
        if "temperature_limit" not in values:
            celsius = partial(quantity, units=readings.CELSIUS)
            margins = self._read(celsius, *MARGIN), self._read(celsius, *SLOWDOWN_MARGIN)
            values["temperature_limit"] = limit_from_margin(values.get("temperature"), *margins)
        addressing = self.text(ADDRESSING_MODE)
        if "memory_used" in values and (model or addressing):
            values["memory_is_numa"] = float(is_superchip(model) or key(addressing or "") == "ats")
        for sensor in ("memory_temperature", "pcie_width", "pcie_width_max"):
            values[sensor] = values.get(sensor) or None
        signals = plausible(Scope.GPU, values)
        # Process names are skipped, because a user could choose one that looks like an error.
        texts = [cell.text for cell in self._cells if not (_PROCESS.match(cell.key) and "name" in cell.key)]
        if signals and not any(_UNKNOWN in text.lower() for text in texts):
            signals["lost"] = 0.0
        faults = dict.fromkeys(filter(None, map(reported_fault, texts)), 1.0)
        # Sound laptop GPUs give this error for their power or fan, but not for their temperature.
        failed = next((cell for cell in self._cells if cell.key in SIGNAL_KEYS and _UNKNOWN in cell.text.lower()), None)
        if failed and not faults and "temperature" not in signals:
            self._problems.append((failed.line, "a GPU answers `Unknown Error`, so its state is unknown"))
        return signals | faults

    def _fabric(self, model: str | None) -> dict[str, float]:
        """Turns nvidia-smi's words back into NVML's numbers."""
        said = {name: key(self.text(path) or "") for name, path in FABRIC.items()}
        if FABRIC["state"] in self._by_key and said["state"] not in _FABRIC_STATES:
            return {}
        # A file may end in the middle of the word.
        failed = not ("success" in said["status"] or "success".startswith(said["status"])) if said["status"] else None
        faults = {
            fabric.BANDWIDTH_DEGRADED: said["bandwidth"] in ("degraded", "true"),
            fabric.ROUTE_UNHEALTHY: said["route_unhealthy"] == "true",
            fabric.MISCONFIGURED: said["incorrect_configuration"].startswith(_MISCONFIGURATIONS),
        }
        has_mask = any(FABRIC[name] in self._by_key for name in FABRIC.keys() - {"state", "status"})
        mask = sum(bit for bit, present in faults.items() if present) if has_mask else None
        state, summary = _FABRIC_STATES.get(said["state"]), _FABRIC_SUMMARIES.get(said["summary"])
        return fabric.fabric_signals(state, failed, mask, summary, model)

    def _add_up_sram(self) -> None:
        """Newer drivers count uncorrectable SRAM errors by kind, with or without their sum."""
        count = partial(quantity, units=readings.COUNT)
        for total in set(SRAM_KINDS.values()):
            kinds = (self._read(count, kind) for kind, part_of in SRAM_KINDS.items() if part_of == total)
            if (found := [value for value in kinds if value is not None]) and self._read(count, total) is None:
                self._by_key[total] = SmiCell(total, f"{sum(found):.0f}")

    def _records(self, section: re.Pattern[str], *leads: str) -> list["SmiFields"]:
        """The records of a repeated section. Each starts at a cell whose key is in `leads`."""
        records: list[list[SmiCell]] = []
        for cell in self._cells:
            if found := section.match(cell.key):
                if found[1] in leads:
                    records.append([])
                if records:
                    records[-1].append(cell._replace(key=found[1]))
        return [SmiFields(cells, self._problems) for cells in records]

    def _bytes(self, *keys: str) -> float | None:
        return self._read(partial(quantity, units=readings.MEBIBYTES), *keys)

    def _slices(self) -> list[MigSlice]:
        """Compute instances share their GPU instance's memory, so it is listed once."""
        slices = {
            number: MigSlice(number, None, None, one._bytes(*_SLICE_USED), one._bytes(*_SLICE_TOTAL))
            for one in self._records(_MIG, "gpuinstanceid")
            if (number := whole_number(one.text("gpuinstanceid"))) is not None
        }
        return list(slices.values())

    def _add_processes(self, gpu: Gpu) -> None:
        records = [
            (pid, one)
            for one in self._records(_PROCESS, "pid", "processid")
            if (pid := whole_number(one._cells[0].text))
        ]
        listed = self._by_key.get("processes") or self._by_key.get("computeprocesses")
        if not records and (listed is None or listed.text.lower() not in ("", "none")):
            return
        gpu.processes = [Process(pid, one._name(), one._bytes("usedmemory", "usedgpumemory")) for pid, one in records]
        gpu.signals["processes"] = float(sum(one.text("type") != "G" for _, one in records))

    def _name(self) -> str | None:
        cell = self._by_key.get("processname") or self._by_key.get("name")
        return (cell and one_line(cell.text, 253)) or None
