"""Which metric of dcgm-exporter gives which signal, and in what unit. A new signal is one row.

DCGM's windowed clock events have no row, because they do not say that a GPU is throttled now. Its NVLink throughput
has none either, because it is a rate and the signals are counts.
"""

from healthguard.vendors.metrics import (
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

UTIL_PERCENT = "DCGM_FI_DEV_GPU_UTIL"
UTIL_RATIO = "DCGM_FI_DEV_GPU_UTIL_RATIO"
XID_COUNTS = ("DCGM_EXP_XID_ERRORS_TOTAL", "DCGM_EXP_XID_ERRORS_COUNT")
"""In order of preference."""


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


_CLOCK_REASONS = _dev("CLOCK_THROTTLE_REASONS", "CLOCKS_EVENT_REASONS")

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
    MetricRow("throttle_thermal", _CLOCK_REASONS, _bits(0x20 | 0x40)),
    MetricRow("throttle_power_brake", _CLOCK_REASONS, _bits(0x80)),
    MetricRow("throttle_hardware", _CLOCK_REASONS, _bits(0x08)),
    MetricRow("throttle_power_cap", _CLOCK_REASONS, _bits(0x04)),
    MetricRow("remap_pending", _dev("ROW_REMAP_PENDING", "RETIRED_PENDING", "PAGE_RETIRED_PENDING"), _any),
    MetricRow("remap_failed", _dev("ROW_REMAP_FAILURE", "ROW_REMAP_FAILED")),
    MetricRow("sram_threshold_exceeded", _dev("THRESHOLD_SRM", "SRAM_EXCEEDED")),
    MetricRow("reset_required", _dev("GET_GPU_RECOVERY_ACTION", "GPU_RECOVERY_ACTION"), _asks_for_reset),
    MetricRow("reboot_required", _dev("GET_GPU_RECOVERY_ACTION", "GPU_RECOVERY_ACTION"), _asks_for_reboot),
    MetricRow(LAST_XID, _dev("XID_ERRORS", "XID_ERROR"), _code),
)

DCGM_EXPORTER = Exporter(NVIDIA, index_label="gpu")
