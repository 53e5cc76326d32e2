"""Which metric of dcgm-exporter or nvidia_gpu_exporter gives which signal, and in what unit. A new signal is one row.

DCGM's windowed clock events have no row, because they do not say that a GPU is throttled now. Its NVLink throughput
has none either, because it is a rate and the signals are counts. nvidia_gpu_exporter's active NVLinks
have none, because a link that sleeps is not counted.
"""

from healthguard.vendors.metrics import (
    INDEX,
    LAST_XID,
    UNKNOWN,
    Convert,
    Exporter,
    MetricRow,
    Split,
    from_hertz,
    from_mebibytes,
    from_percent,
    nonzero,
)
from healthguard.vendors.nvidia import dcgm_health
from healthguard.vendors.nvidia.fabric import COMPLETED, fabric_signals
from healthguard.vendors.nvidia.temperatures import absolute_limit

UTIL_PERCENT = "DCGM_FI_DEV_GPU_UTIL"
UTIL_RATIO = "DCGM_FI_DEV_GPU_UTIL_RATIO"
RECENT_XIDS = "DCGM_EXP_XID_ERRORS_COUNT"
XID_COUNTS = ("DCGM_EXP_XID_ERRORS_TOTAL", RECENT_XIDS, "nvidia_smi_xid_errors_total")
"""In order of preference."""
GPU_INFO = "nvidia_smi_gpu_info"
"""It gives no signal. Only its labels have the model, the PCI address and the driver."""

FABRIC_INPUTS = ("fabric state", "fabric failed", "fabric mask", "fabric summary")
"""They are read like signals, and replaced by what `from_fabric_inputs` gives. No site's signal has a space."""
MADE_FROM = {
    "fabric_waiting": ("fabric state",),
    "fabric_unhealthy": FABRIC_INPUTS,
    "fabric_degraded": ("fabric state", "fabric mask", "fabric summary"),
    "memory_is_numa": ("memory_used",),
}
"""The signals that have no row, and the rows that each needs. They also depend on the GPU's model."""

_REGISTRATION_FAILED = 4
"""DCGM's status. Its lower values are NVML's states, and its higher ones say that it could not tell."""


def from_fabric_inputs(
    model: str | None, state: float | None, failed: float | None, mask: float | None, summary: float | None
) -> dict[str, float]:
    whole = [None if value is None else int(value) for value in (state, mask, summary)]
    return fabric_signals(whole[0], None if failed is None else bool(failed), whole[1], whole[2], model)


def _fabric_state(raw: float) -> float:
    return min(raw, COMPLETED) if raw in range(_REGISTRATION_FAILED + 1) else UNKNOWN


def _fabric_failed(raw: float) -> float:
    return float(raw == _REGISTRATION_FAILED) if raw in (COMPLETED, _REGISTRATION_FAILED) else UNKNOWN


def _fabric_mask(raw: float) -> float:
    return raw if 0 <= raw < 2**30 else UNKNOWN


def _limit(raw: float) -> float:
    return absolute_limit(raw) or UNKNOWN


def _nanoseconds(raw: float) -> float:
    """DCGM's 64-bit blank values are removed first, because they would look plausible after the division."""
    return raw / 1e9 if raw < 2**62 else UNKNOWN


def _code(raw: float) -> float:
    return raw if 0 <= raw < 2**16 and raw == int(raw) else UNKNOWN


def _lanes(raw: float) -> float:
    return raw if 1 <= raw <= 32 else UNKNOWN


def _bits(mask: int) -> Convert:
    return lambda raw: float(int(raw) & mask != 0) if 0 <= raw < 2**16 else UNKNOWN


def _any(raw: float) -> float:
    return min(_code(raw), 1.0)


def _asks_for_reset(raw: float) -> float:
    """Recovery actions 3 (drain peer-to-peer traffic) and 5 (recover the IMEX domain) reset nothing."""
    return float(raw not in (0, 3, 5)) if raw in range(8) else UNKNOWN


def _asks_for_reboot(raw: float) -> float:
    """Recovery action 2 reboots the node, and 7 the whole system."""
    return float(raw in (2, 7)) if raw in range(8) else UNKNOWN


def _dev(*names: str) -> tuple[str, ...]:
    return tuple(f"DCGM_FI_DEV_{name}" for name in names)


def _prof(*names: str) -> tuple[str, ...]:
    return tuple(f"DCGM_FI_PROF_{name}" for name in names)


def _smi(*names: str) -> tuple[str, ...]:
    return tuple(f"nvidia_smi_{name}" for name in names)


def _smi_reasons(*names: str) -> tuple[str, ...]:
    """Drivers before 535 say `throttle` for `event`."""
    return _smi(*(f"clocks_{word}_reasons_{name}" for name in names for word in ("event", "throttle")))


def _throttle_rows(names: tuple[str, ...]) -> list[MetricRow]:
    masks = {"thermal": 0x20 | 0x40, "power_brake": 0x80, "hardware": 0x08, "power_cap": 0x04}
    return [MetricRow(f"throttle_{cause}", names, _bits(mask)) for cause, mask in masks.items()]


def _recovery_rows(names: tuple[str, ...]) -> list[MetricRow]:
    converts = {"reset_required": _asks_for_reset, "reboot_required": _asks_for_reboot, "recovery_action": _code}
    return [MetricRow(signal, names, convert) for signal, convert in converts.items()]


_HEALTH = ("DCGM_EXP_GPU_HEALTH_STATUS",)
_RECOVERIES = _dev("NVLINK_RECOVERY_ERROR_COUNT_TOTAL", "NVLINK_RECOVERY_ERROR_TOTAL")
_BLACKWELL_RECOVERIES = _dev("NVLINK_COUNT_LINK_RECOVERY_EVENTS", "NVLINK_RECOVERY_EVENT_TOTAL")
_BLACKWELL_ERRORS = _dev("NVLINK_COUNT_EFFECTIVE_ERRORS", "NVLINK_EFFECTIVE_ERROR_TOTAL")

NVIDIA = (
    MetricRow("util", (UTIL_PERCENT,), from_percent, Split.NEVER),
    MetricRow("util", (UTIL_RATIO,), float, Split.NEVER),
    MetricRow("util", _prof("GR_ENGINE_ACTIVE", "GR_ENGINE_UTIL_RATIO")),
    MetricRow("sm_active", _prof("SM_ACTIVE", "SM_UTIL_RATIO")),
    MetricRow("sm_occupancy", _prof("SM_OCCUPANCY", "SM_OCCUPANCY_RATIO")),
    MetricRow("tensor_active", _prof("PIPE_TENSOR_ACTIVE", "TENSOR_UTIL_RATIO")),
    MetricRow("dram_active", _prof("DRAM_ACTIVE", "DRAM_UTIL_RATIO")),
    MetricRow("memory_used", _dev("FB_USED"), from_mebibytes, Split.INSTANCES),
    MetricRow("memory_used", _dev("FB_USED_BYTES"), float, Split.INSTANCES),
    MetricRow("memory_total", _dev("FB_TOTAL"), from_mebibytes, Split.INSTANCES),
    MetricRow("memory_total", _dev("FB_CAPACITY_BYTES"), float, Split.INSTANCES),
    MetricRow("memory_total", _dev("FB_USED"), from_mebibytes, Split.INSTANCES, "MiB of memory", needed=True),
    MetricRow("memory_total", _dev("FB_FREE"), from_mebibytes, Split.INSTANCES, "MiB of memory", needed=True),
    MetricRow("memory_total", _dev("FB_RESERVED"), from_mebibytes, Split.INSTANCES, "MiB of memory"),
    MetricRow("memory_total", _dev("FB_USED_BYTES"), float, Split.INSTANCES, "bytes of memory", needed=True),
    MetricRow("memory_total", _dev("FB_FREE_BYTES"), float, Split.INSTANCES, "bytes of memory", needed=True),
    MetricRow("memory_total", _dev("FB_RESERVED_BYTES"), float, Split.INSTANCES, "bytes of memory"),
    MetricRow("temperature", _dev("GPU_TEMP", "GPU_TEMP_CELSIUS")),
    MetricRow("memory_temperature", _dev("MEMORY_TEMP", "MEMORY_TEMP_CELSIUS"), nonzero),
    MetricRow("temperature_limit", _dev("SLOWDOWN_TEMP", "GPU_TEMP_SLOWDOWN_CELSIUS"), _limit),
    MetricRow("memory_temperature_limit", _dev("MEM_MAX_OP_TEMP", "MEMORY_MAX_OP_TEMP_CELSIUS"), _limit),
    MetricRow("power", _dev("POWER_USAGE", "BOARD_POWER_WATTS")),
    MetricRow("power_limit", _dev("ENFORCED_POWER_LIMIT", "BOARD_POWER_LIMIT_ENFORCED_WATTS"), nonzero),
    MetricRow("power_limit", _dev("POWER_MGMT_LIMIT", "BOARD_POWER_LIMIT_REQUESTED_WATTS"), nonzero),
    MetricRow("sm_clock", _dev("SM_CLOCK")),
    MetricRow("sm_clock", _dev("SM_CLOCK_HERTZ"), from_hertz),
    MetricRow("sm_clock_max", _dev("MAX_SM_CLOCK"), nonzero),
    MetricRow("ecc_correctable", _dev("ECC_SBE_VOL_TOTAL")),
    MetricRow("ecc_uncorrectable", _dev("ECC_DBE_VOL_TOTAL")),
    MetricRow("pcie_replays", _dev("PCIE_REPLAY_COUNTER", "PCIE_REPLAY_TOTAL")),
    *(
        MetricRow(
            "nvlink_errors", _dev(f"NVLINK_{kind}_ERROR_COUNT_TOTAL", f"NVLINK_{kind}_ERROR_TOTAL"), term_of="NVLink"
        )
        for kind in ("CRC_FLIT", "CRC_DATA", "REPLAY", "RECOVERY")
    ),
    MetricRow("nvlink_errors", _BLACKWELL_RECOVERIES, term_of="NVLink 5"),
    MetricRow("nvlink_errors", _BLACKWELL_ERRORS, term_of="NVLink 5"),
    MetricRow("nvlink_recoveries", _RECOVERIES + _BLACKWELL_RECOVERIES),
    MetricRow("nvlink_recoveries", _dev("NVLINK_ERROR_DL_RECOVERY", "NVLINK_RECOVERY_TOTAL")),
    MetricRow(
        "nvlink_recoveries", _dev("NVLINK_COUNT_LINK_RECOVERY_SUCCESSFUL_EVENTS", "NVLINK_RECOVERY_SUCCESSFUL_TOTAL")
    ),
    MetricRow(
        "nvlink_recovery_failures", _dev("NVLINK_COUNT_LINK_RECOVERY_FAILED_EVENTS", "NVLINK_RECOVERY_FAILED_TOTAL")
    ),
    MetricRow("fabric state", _dev("FABRIC_MANAGER_STATUS"), _fabric_state),
    MetricRow("fabric failed", _dev("FABRIC_MANAGER_STATUS"), _fabric_failed),
    MetricRow("fabric mask", _dev("FABRIC_HEALTH_MASK"), _fabric_mask),
    MetricRow("fabric summary", _dev("FABRIC_HEALTH_SUMMARY"), _code),
    MetricRow("pcie_width", _dev("PCIE_LINK_WIDTH"), _lanes),
    MetricRow("pcie_width_max", _dev("PCIE_MAX_LINK_WIDTH"), _lanes),
    *(
        MetricRow("retired_pages", _dev(f"RETIRED_{cause}", f"PAGE_RETIRED_{cause}_TOTAL"), _code, term_of="pages")
        for cause in ("SBE", "DBE")
    ),
    *(
        MetricRow("remapped_rows", _dev(f"{cause}_REMAPPED_ROWS", f"ROW_REMAP_{cause}_TOTAL"), _code, term_of="rows")
        for cause in ("CORRECTABLE", "UNCORRECTABLE")
    ),
    MetricRow("throttle_thermal_seconds", _dev("THERMAL_VIOLATION"), _nanoseconds),
    MetricRow("throttle_thermal_seconds", _dev("GPU_THERMAL_THROTTLE_SECONDS_TOTAL")),
    *(
        MetricRow(
            "throttle_thermal_seconds", _dev(f"CLOCKS_EVENT_REASON_{by}_THERM_SLOWDOWN_NS"), _nanoseconds, term_of="hot"
        )
        for by in ("SW", "HW")
    ),
    MetricRow("throttle_power_brake_seconds", _dev("CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN_NS"), _nanoseconds),
    MetricRow(
        "throttle_power_cap_seconds", _dev("POWER_VIOLATION", "CLOCKS_EVENT_REASON_SW_POWER_CAP_NS"), _nanoseconds
    ),
    MetricRow("throttle_power_cap_seconds", _dev("GPU_POWER_THROTTLE_SECONDS_TOTAL")),
    *_throttle_rows(_dev("CLOCK_THROTTLE_REASONS", "CLOCKS_EVENT_REASONS")),
    MetricRow("remap_pending", _dev("ROW_REMAP_PENDING", "RETIRED_PENDING", "PAGE_RETIRED_PENDING"), _any),
    MetricRow("remap_failed", _dev("ROW_REMAP_FAILURE", "ROW_REMAP_FAILED")),
    MetricRow("sram_threshold_exceeded", _dev("THRESHOLD_SRM", "SRAM_EXCEEDED")),
    MetricRow("memory_unrepairable", _dev("MEMORY_UNREPAIRABLE_FLAG", "MEMORY_UNREPAIRABLE")),
    *_recovery_rows(_dev("GET_GPU_RECOVERY_ACTION", "GPU_RECOVERY_ACTION")),
    MetricRow("vendor_unhealthy", _HEALTH, variants=dcgm_health.UNHEALTHY),
    MetricRow("vendor_warning", _HEALTH, variants=dcgm_health.WARNING),
    MetricRow(LAST_XID, _dev("XID_ERRORS", "XID_ERROR"), _code),
)

NVIDIA_SMI = (
    MetricRow(INDEX, _smi("index"), _code),
    MetricRow("util", _smi("utilization_gpu_ratio"), float, Split.NEVER),
    MetricRow("util", _smi("mig_graphics_activity_ratio")),
    MetricRow("sm_active", _smi("sm_activity_ratio", "mig_sm_activity_ratio")),
    MetricRow("sm_occupancy", _smi("sm_occupancy_ratio", "mig_sm_occupancy_ratio")),
    MetricRow("tensor_active", _smi("tensor_activity_ratio", "mig_tensor_activity_ratio")),
    MetricRow("dram_active", _smi("dram_bandwidth_utilization_ratio", "mig_dram_bandwidth_utilization_ratio")),
    MetricRow("memory_used", _smi("memory_used_bytes", "mig_memory_used_bytes"), float, Split.INSTANCES),
    MetricRow("memory_total", _smi("memory_total_bytes", "mig_memory_total_bytes"), float, Split.INSTANCES),
    MetricRow("temperature", _smi("temperature_gpu")),
    MetricRow("memory_temperature", _smi("temperature_memory"), nonzero),
    MetricRow("temperature_limit", _smi("temperature_threshold_slowdown_celsius"), _limit),
    MetricRow("memory_temperature_limit", _smi("temperature_threshold_memory_max_celsius"), _limit),
    MetricRow("power", _smi("power_draw_watts")),
    MetricRow("power", _smi("power_draw_average_watts", "power_draw_instant_watts")),
    MetricRow("power_limit", _smi("enforced_power_limit_watts"), nonzero),
    MetricRow("power_limit", _smi("power_limit_watts"), nonzero),
    MetricRow("sm_clock", _smi("clocks_current_sm_clock_hz"), from_hertz),
    MetricRow("sm_clock_max", _smi("clocks_max_sm_clock_hz"), from_hertz),
    MetricRow("ecc_correctable", _smi("ecc_errors_corrected_volatile_total")),
    MetricRow("ecc_uncorrectable", _smi("ecc_errors_uncorrected_volatile_total")),
    MetricRow("pcie_replays", _smi("pcie_replays_total")),
    MetricRow("nvlink_recoveries", _smi("nvlink_recovery_events_total")),
    MetricRow("nvlink_recovery_failures", _smi("nvlink_recovery_failed_events_total")),
    MetricRow("fabric state", _smi("fabric_state"), _code),
    MetricRow("fabric failed", _smi("fabric_status"), _any),
    MetricRow("pcie_width", _smi("pcie_link_width_current"), _lanes),
    MetricRow("pcie_width_max", _smi("pcie_link_width_max"), _lanes),
    *(
        MetricRow("retired_pages", _smi(f"retired_pages_{cause}_count"), _code, term_of="nvidia-smi's pages")
        for cause in ("single_bit_ecc", "double_bit")
    ),
    *(
        MetricRow("remapped_rows", _smi(f"remapped_rows_{cause}"), _code, term_of="nvidia-smi's rows")
        for cause in ("correctable", "uncorrectable")
    ),
    *(
        MetricRow(
            "throttle_thermal_seconds",
            _smi(f"clocks_event_reasons_counters_{by}_thermal_slowdown_seconds"),
            term_of="nvidia-smi's heat",
        )
        for by in ("sw", "hw")
    ),
    MetricRow("throttle_power_brake_seconds", _smi("clocks_event_reasons_counters_hw_power_brake_slowdown_seconds")),
    MetricRow("throttle_power_cap_seconds", _smi("clocks_event_reasons_counters_sw_power_cap_seconds")),
    MetricRow("throttle_thermal", _smi_reasons("sw_thermal_slowdown", "hw_thermal_slowdown")),
    MetricRow("throttle_power_brake", _smi_reasons("hw_power_brake_slowdown")),
    MetricRow("throttle_hardware", _smi_reasons("hw_slowdown")),
    MetricRow("throttle_power_cap", _smi_reasons("sw_power_cap")),
    *_throttle_rows(_smi_reasons("active")),
    MetricRow("remap_pending", _smi("remapped_rows_pending", "retired_pages_pending"), _any),
    MetricRow("remap_failed", _smi("remapped_rows_failure")),
    MetricRow("sram_threshold_exceeded", _smi("ecc_errors_uncorrected_aggregate_sram_threshold_exceeded")),
    MetricRow("repair_pending", _smi("repair_pending")),
    MetricRow("memory_unrepairable", _smi("unrepairable_memory")),
    *_recovery_rows(_smi("gpu_recovery_action")),
)
"""nvidia_gpu_exporter's metrics."""

DCGM_EXPORTER = Exporter(NVIDIA + NVIDIA_SMI, index_label="gpu")
"""It has the rows of both exporters. Where both show a GPU, dcgm-exporter's values come first."""
