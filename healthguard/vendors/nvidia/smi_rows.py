"""Which field of nvidia-smi gives which signal: one table for its XML, its `-q` text and its CSV.

A field is known by its path, without case or punctuation, so one spelling often serves both XML and text. Aggregate
ECC counts, which outlive repairs, have no row.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from healthguard.vendors import readings
from healthguard.vendors.nvidia.smi_layouts import key
from healthguard.vendors.nvidia.temperatures import absolute_limit
from healthguard.vendors.readings import Units, quantity

Convert = Callable[[str], float | None]


class SmiRow(NamedTuple):
    """A signal is the sum of the terms that have a value, and a flag is set if any term is.

    A term lists several spellings of one field, and the first that has a value is used.
    """

    signal: str
    convert: Convert
    terms: tuple[tuple[str, ...], ...]


def keys(names: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(key(name) for name in names.split()))


def _row(signal: str, convert: Convert | Units, *terms: str) -> SmiRow:
    return SmiRow(signal, convert if callable(convert) else partial(quantity, units=convert), tuple(map(keys, terms)))


def _one_of(yes: str, no: str) -> Convert:
    meanings = dict.fromkeys(keys(yes), 1.0) | dict.fromkeys(keys(no), 0.0)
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


def _temperature(names: str) -> str:
    """Driver 610 added `Specification` to the names of the thresholds."""
    return " ".join(f"temperature/{name}{suffix}" for name in names.split() for suffix in ("", "_specification"))


def _limit(text: str) -> float | None:
    return absolute_limit(quantity(text, readings.CELSIUS))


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
    _row("temperature_limit", _limit, _temperature("gpu_temp_slow_threshold gpu_slowdown_temp")),
    _row("memory_temperature_limit", _limit, _temperature("gpu_temp_max_mem_threshold memory_max_operating_temp")),
    _row(
        "power",
        readings.WATTS,
        "power.draw power.draw.average power.draw.instant "
        + _power("power_draw", "average_power_draw", "instant_power_draw", "instantaneous_power_draw"),
    ),
    _row(
        "power_limit",
        readings.WATTS,
        "enforced.power.limit power.limit "
        + _power("gpu_ceiling_power_limit/current_power_limit", "enforced_power_limit", "current_power_limit")
        + f" {_power('power_limit')}",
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
    _row("retired_pages", readings.COUNT, "retired_pages.count"),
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
        "remapped_banks.pending",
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
    _row("repair_pending", _flag, "ecc_errors/channel_repair_pending", "ecc_errors/tpc_repair_pending"),
    _row("memory_unrepairable", _flag, "ecc_errors/unrepairable_memory"),
    _row("reboot_required", _asks_for_reboot, "gpu_recovery_action"),
    _row("reset_required", _asks_for_reset, "gpu_recovery_action"),
    _row(
        "reset_required",
        _flag,
        "gpu_reset_status/reset_required reset_status.reset_required",
        "gpu_reset_status/drain_and_reset_recommended reset_status.drain_and_reset_recommended",
    ),
)

SRAM_KINDS = {
    key(f"{prefix}{kind}"): key(prefix)
    for prefix in ("ecc_errors/volatile/sram_uncorrectable", "ecc.errors.uncorrected.volatile.sram")
    for kind in ("parity", "secded")
}

IDENTITY = {
    "uuid": keys("uuid gpu_uuid"),
    "index": keys("index"),
    "pci": keys("pci.bus_id pci/pci_bus_id gpu_bus_id id"),
    "model": keys("name gpu_name product_name"),
    "serial": keys("serial gpu_serial serial_number"),
    "minor": keys("minor_number"),
    "vbios": keys("vbios_version"),
}

# These fields give a signal only together with others.
MARGIN = keys(f"temperature.gpu.tlimit {_temperature('gpu_temp_tlimit gpu_t.limit_temp gpu_current_t.limit_temp')}")
SLOWDOWN_MARGIN = keys(_temperature("gpu_temp_slow_tlimit_threshold gpu_slowdown_t.limit_temp"))
FABRIC = {
    name.rpartition(".")[2]: key(f"fabric.{name}")
    for name in (
        *("state", "status", "health.summary", "health.bandwidth"),
        *("health.route_unhealthy", "health.incorrect_configuration"),
    )
}
MIG_MODE = keys("mig.mode.current mig_mode/current_mig")
ADDRESSING_MODE = key("addressing_mode")

SIGNAL_KEYS = frozenset(name for row in ROWS for term in row.terms for name in term).union(
    SRAM_KINDS, MARGIN, SLOWDOWN_MARGIN, FABRIC.values()
)
KNOWN_KEYS = SIGNAL_KEYS.union(*IDENTITY.values(), MIG_MODE, [ADDRESSING_MODE])
