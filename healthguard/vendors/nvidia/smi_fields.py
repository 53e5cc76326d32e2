"""Which field of nvidia-smi gives which signal: one table for its XML, its `-q` text and its CSV.

A field is known by its path, without case or punctuation, so one spelling often serves both XML and text. Temperature
limits, which newer GPUs give as margins, and aggregate ECC counts, which outlive repairs, have no row.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

from healthguard.model.errors import InputError, Problem
from healthguard.model.report import Gpu, MigSlice, Process, Signals, normal_pci
from healthguard.model.signals import Registry, Scope, Unit
from healthguard.model.text import one_line
from healthguard.vendors import readings
from healthguard.vendors.readings import Units, plausible, quantity, words

Convert = Callable[[str], float | None]


@lru_cache(maxsize=4096)
def key(path: str) -> str:
    """A field's path without case or punctuation. Drivers before 535 say `throttle` where later ones say `event`."""
    return re.sub(r"[^a-z0-9]", "", path.lower()).replace("clocksthrottle", "clocksevent")


class SmiCell(NamedTuple):
    key: str
    text: str
    line: int | None = None


@dataclass
class SmiGpu:
    """The cells of one GPU, in the order of the output."""

    cells: list[SmiCell] = field(default_factory=list)
    line: int = 1


@dataclass
class SmiSnapshot:
    entries: list[SmiGpu] = field(default_factory=list)
    driver: str | None = None
    attached: str | None = None
    """The number of GPUs in the machine. With `-i` fewer are listed, so a shorter list does not mean a lost GPU."""


class SmiRow(NamedTuple):
    """A signal is the sum of the terms that have a value, and a flag is set if any term is.

    A term lists several spellings of one field, and the first that has a value is used.
    """

    signal: str
    convert: Convert
    terms: tuple[tuple[str, ...], ...]


def _keys(names: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(key(name) for name in names.split()))


def _row(signal: str, convert: Convert | Units, *terms: str) -> SmiRow:
    return SmiRow(signal, convert if callable(convert) else partial(quantity, units=convert), tuple(map(_keys, terms)))


def _one_of(yes: str, no: str) -> Convert:
    meanings = dict.fromkeys(_keys(yes), 1.0) | dict.fromkeys(_keys(no), 0.0)
    return lambda text: meanings.get(key(text))


_flag = _one_of("yes active true 1", "no not_active false 0")
_REBOOTS = "reboot node_reboot system_reboot node_reboot_required"
_RESETS = "reset gpu_reset bus_reset drain_and_reset gpu_reset_required"
_NEITHER = "none drain_p2p recover_imex_domain"
_asks_for_reset = _one_of(f"{_RESETS} {_REBOOTS}", _NEITHER)
_asks_for_reboot = _one_of(_REBOOTS, f"{_RESETS} {_NEITHER}")


def _bits(mask: int) -> Convert:
    return lambda text: float(int(text, 16) & mask != 0) if re.fullmatch(r"0[xX]0*[0-9a-fA-F]{1,4}", text) else None


def _throttle(signal: str, mask: int, *reasons: str) -> Iterator[SmiRow]:
    names = "clocks_event_reasons.{0} clocks_event_reasons/clocks_event_reason_{0}"
    yield _row(signal, _flag, *(names.format(reason) for reason in reasons))
    yield _row(signal, _bits(mask), "clocks_event_reasons.active")


def _throttled_time(signal: str, *reasons: str) -> SmiRow:
    names = "clocks_event_reasons_counters.{0} clocks_event_reasons_counters/clocks_event_reasons_counters_{0}"
    return _row(signal, readings.MICROSECONDS, *(" ".join(map(names.format, one.split())) for one in reasons))


def _ecc(signal: str, bits: str, stem: str) -> Iterator[SmiRow]:
    """Before Ampere there is a total. Since then only the CSV has one."""
    old, new, csv = f"ecc_errors/volatile/{bits}/", "ecc_errors/volatile/", f"ecc.errors.{stem}ed.volatile."
    yield _row(signal, readings.COUNT, f"{old}total {csv}total")
    dram = f"{new}dram_{stem}able {csv}dram {csv}device_memory {old}device_memory"
    places = (f"{old}{at} {csv}{at}" for at in ("register_file", "l1_cache", "l2_cache", "texture_memory", "cbu"))
    yield _row(signal, readings.COUNT, dram, f"{new}sram_{stem}able {csv}sram", *places)


def _power(*names: str) -> str:
    return " ".join(f"{section}/{name}" for name in names for section in ("gpu_power_readings", "power_readings"))


def _width(end: str) -> str:
    return (
        f"pcie.link.width.{end} pci/gpu_link_info/link_width/{end} pci/pci_gpu_link_info/link_widths/{end}_link_width"
    )


# If a signal has several rows, the first with a value is used. A flag is set if any of its rows sets it.
ROWS = (
    _row("util", readings.PERCENT, "utilization.gpu utilization/gpu_util"),
    _row("memory_used", readings.MEBIBYTES, "memory.used fb_memory_usage/used memory_usage/used"),
    _row("memory_total", readings.MEBIBYTES, "memory.total fb_memory_usage/total memory_usage/total"),
    _row("temperature", readings.CELSIUS, "temperature.gpu temperature/gpu_temp temperature/gpu_current_temp"),
    _row(
        "memory_temperature",
        readings.CELSIUS,
        "temperature.memory temperature/memory_temp temperature/memory_current_temp",
    ),
    _row(
        "power",
        readings.WATTS,
        "power.draw power.draw.average power.draw.instant "
        + _power("power_draw", "average_power_draw", "instant_power_draw", "instantaneous_power_draw"),
    ),
    _row(
        "power_limit",
        readings.WATTS,
        "enforced.power.limit power.limit " + _power("enforced_power_limit", "current_power_limit", "power_limit"),
    ),
    _row("sm_clock", readings.MEGAHERTZ, "clocks.current.sm clocks.sm clocks/sm_clock"),
    _row("sm_clock_max", readings.MEGAHERTZ, "clocks.max.sm max_clocks/sm max_clocks/sm_clock"),
    *_ecc("ecc_correctable", "single_bit", "correct"),
    *_ecc("ecc_uncorrectable", "double_bit", "uncorrect"),
    _row("pcie_replays", readings.COUNT, "pci/replay_counter pci/replays_since_reset"),
    _row("pcie_width", readings.LANES, _width("current")),
    _row("pcie_width_max", readings.LANES, _width("max")),
    _row(
        "retired_pages",
        readings.COUNT,
        "retired_pages.single_bit_ecc.count retired_pages.sbe retired_pages/single_bit_ecc"
        " retired_pages/multiple_single_bit_retirement/retired_count",
        "retired_pages.double_bit.count retired_pages.dbe retired_pages/double_bit_ecc"
        " retired_pages/double_bit_retirement/retired_count",
    ),
    _row(
        "remapped_rows",
        readings.COUNT,
        "remapped_rows.correctable remapped_rows/correctable_error remapped_rows/remapped_row_corr",
        "remapped_rows.uncorrectable remapped_rows/uncorrectable_error remapped_rows/remapped_row_unc",
    ),
    *_throttle("throttle_thermal", 0x60, "sw_thermal_slowdown", "hw_thermal_slowdown"),
    *_throttle("throttle_power_brake", 0x80, "hw_power_brake_slowdown"),
    *_throttle("throttle_hardware", 0x08, "hw_slowdown"),
    *_throttle("throttle_power_cap", 0x04, "sw_power_cap"),
    _throttled_time(
        "throttle_thermal_seconds", "sw_thermal_slowdown sw_therm_slowdown", "hw_thermal_slowdown hw_therm_slowdown"
    ),
    _throttled_time("throttle_power_brake_seconds", "hw_power_brake_slowdown hw_power_brake hw_power_braking"),
    _throttled_time("throttle_power_cap_seconds", "sw_power_cap sw_power_capping"),
    _row(
        "remap_pending",
        _flag,
        "remapped_rows.pending remapped_rows/remapped_row_pending",
        "retired_pages.pending retired_pages/pending_retirement retired_pages/pending_page_retirement",
        "retired_pages/pending_blacklist retired_pages/pending_page_blacklist",
    ),
    _row(
        "remap_failed",
        _flag,
        "remapped_rows.failure remapped_rows/remapped_row_failure remapped_rows/remapping_failure_occurred",
    ),
    _row(
        "sram_threshold_exceeded",
        _flag,
        "ecc_errors/aggregate/sram_threshold_exceeded ecc.errors.uncorrected.aggregate.sram.thresholdExceeded",
    ),
    _row("reboot_required", _asks_for_reboot, "gpu_recovery_action"),
    _row("reset_required", _asks_for_reset, "gpu_recovery_action"),
    _row(
        "reset_required",
        _flag,
        "gpu_reset_status/reset_required reset_status.reset_required",
        "gpu_reset_status/drain_and_reset_recommended reset_status.drain_and_reset_recommended",
    ),
    _row("fabric_unhealthy", _one_of("unhealthy", "healthy limited_capacity"), "fabric.health.summary"),
    _row("fabric_unhealthy", _flag, "fabric.health.route_unhealthy"),
)

_FLAGS = frozenset(signal.name for signal in Registry().of(Scope.GPU) if signal.unit is Unit.FLAG)
_SRAM_KINDS = {
    key(f"{prefix}{kind}"): key(prefix)
    for prefix in ("ecc_errors/volatile/sram_uncorrectable", "ecc.errors.uncorrected.volatile.sram")
    for kind in ("parity", "secded")
}

IDENTITY = {
    "uuid": _keys("uuid gpu_uuid"),
    "index": _keys("index"),
    "pci": _keys("pci.bus_id pci/pci_bus_id gpu_bus_id id"),
    "model": _keys("name gpu_name product_name"),
    "serial": _keys("serial gpu_serial serial_number"),
    "minor": _keys("minor_number"),
    "vbios": _keys("vbios_version"),
}
SIGNAL_KEYS = frozenset(name for row in ROWS for term in row.terms for name in term) | set(_SRAM_KINDS)

_MIG_MODE = _keys("mig.mode.current mig_mode/current_mig")
_MIG = re.compile(r"(?:migdevices?){1,2}(.*)")
_PROCESS = re.compile(r"(?:compute)?processes(?:processinfo)?(.*)")


def whole_number(text: str | None) -> int | None:
    found = re.fullmatch(r"([0-9]{1,10})(?:[.,]0+)?", (text or "").strip())
    return int(found[1]) if found else None


def reported_fault(text: str) -> str | None:
    """The signal for an error that nvidia-smi prints in place of a value."""
    text = text.strip("[] ").lower()
    return "lost" if text.startswith("gpu is lost") else "reset_required" if text.startswith("gpu requires r") else None


class SmiFields:
    """Looks up values in one GPU's cells, and builds the `Gpu` from them."""

    def __init__(self, cells: list[SmiCell], file: str) -> None:
        self._cells = cells
        self._file = file
        self._by_key = {cell.key: cell for cell in cells}

    def text(self, *keys: str) -> str | None:
        return next(filter(None, (words(self._by_key[name].text) for name in keys if name in self._by_key)), None)

    def _read(self, convert: Convert, *keys: str) -> float | None:
        for cell in (self._by_key[name] for name in keys if name in self._by_key):
            try:
                if (value := convert(cell.text)) is not None:
                    return value
            except ValueError as error:
                raise InputError(Problem(self._file, cell.line, str(error))) from None
        return None

    def gpu(self, position: int) -> Gpu:
        """`position` becomes the index of a GPU that has no UUID, address or index. Raises InputError."""
        uuid, serial = self.text(*IDENTITY["uuid"]), self.text(*IDENTITY["serial"])
        pci = normal_pci(self.text(*IDENTITY["pci"]) or "")
        index, minor = (whole_number(self.text(*IDENTITY[name])) for name in ("index", "minor"))
        index = index if index is not None and index < 2**16 else None
        gpu = Gpu(uuid, index if uuid or pci or index is not None else position, pci, self.text(*IDENTITY["model"]))
        # A spreadsheet rounds a serial number to 1.65E+12.
        gpu.serial = None if "e+" in (serial or "").lower() else serial
        gpu.minor = minor if minor is not None and minor < 2**16 else None
        gpu.vbios = self.text(*IDENTITY["vbios"])
        gpu.signals = self._signals()
        if (self.text(*_MIG_MODE) or "").lower() == "enabled":
            gpu.mig = self._slices()
        self._add_processes(gpu)
        return gpu

    def _signals(self) -> Signals:
        self._add_up_sram()
        values: dict[str, float | None] = {}
        for signal, convert, terms in ROWS:
            found = [value for term in terms if (value := self._read(convert, *term)) is not None]
            if found and signal in _FLAGS:
                values[signal] = max(values.get(signal) or 0.0, *found)
            elif found:
                values.setdefault(signal, sum(found))
        # The status means nothing until registration is over.
        if key(self.text("fabricstate") or "") == "completed" and (status := self.text("fabricstatus")):
            values["fabric_unhealthy"] = values.get("fabric_unhealthy") or float("success" not in status.lower())
        for sensor in ("memory_temperature", "pcie_width", "pcie_width_max"):
            values[sensor] = values.get(sensor) or None
        signals = plausible(Scope.GPU, values)
        # Process names are skipped, because a user could choose one that looks like an error.
        texts = [cell.text for cell in self._cells if not (_PROCESS.match(cell.key) and "name" in cell.key)]
        if signals and not any("unknown error" in text.lower() for text in texts):
            signals["lost"] = 0.0
        return signals | dict.fromkeys(filter(None, map(reported_fault, texts)), 1.0)

    def _add_up_sram(self) -> None:
        """Newer drivers count uncorrectable SRAM errors by kind, with or without their sum."""
        count = partial(quantity, units=readings.COUNT)
        for total in set(_SRAM_KINDS.values()):
            kinds = (self._read(count, kind) for kind, part_of in _SRAM_KINDS.items() if part_of == total)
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
        return [SmiFields(cells, self._file) for cells in records]

    def _bytes(self, *keys: str) -> float | None:
        return self._read(partial(quantity, units=readings.MEBIBYTES), *keys)

    def _slices(self) -> list[MigSlice]:
        """Compute instances share their GPU instance's memory, so it is listed once."""
        slices = {
            number: MigSlice(number, None, None, one._bytes("fbmemoryusageused"), one._bytes("fbmemoryusagetotal"))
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
