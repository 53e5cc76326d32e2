"""Which exporter metric gives which signal, and in what unit. A new signal is one row.

When several rows give a signal, the first with a reading stands. When a scrape has several of one row's names, the
highest reading stands. DCGM's windowed clock events have no row, as they do not say that a GPU is throttled now. Nor
has its NVLink throughput, which is a rate where the signals are counts.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

from healthguard.model.signals import BLANKS, Registry, Scope, Signal, Unit

UNKNOWN = -math.inf
"""A reading that is there but blank. It loses every comparison, and spoils every sum."""

LAST_XID = "last_xid"
"""Read like a signal, and then moved to `Gpu.last_xid`."""

UTIL_PERCENT = "DCGM_FI_DEV_GPU_UTIL"
UTIL_RATIO = "DCGM_FI_DEV_GPU_UTIL_RATIO"
XID_COUNTS = ("DCGM_EXP_XID_ERRORS_TOTAL", "DCGM_EXP_XID_ERRORS_COUNT")
"""The better one first."""

Convert = Callable[[float], float]


class Split(Enum):
    """How a GPU that is cut into MIG instances or AMD partitions gets one reading."""

    HIGHEST = auto()
    INSTANCES = auto()
    """The whole GPU's reading if there is one, else the sum over its MIG instances."""
    PARTITIONS = auto()
    """The sum over all partitions."""
    FIRST = auto()
    """Partition 0 alone has the sensor."""
    NEVER = auto()
    """The metric means nothing on such a GPU."""


@dataclass(frozen=True)
class Row:
    signal: str
    names: tuple[str, ...]
    convert: Convert = float
    split: Split = Split.HIGHEST
    term_of: str | None = None
    """Rows with the same name here are added up, and their sum is one more way to get the signal."""
    needed: bool = False
    """Without this term, the sum is unknown."""
    clock: str | None = None
    """Only series with this `clock_type` count."""


def _percent(raw: float) -> float:
    return raw / 100


def _mebibytes(raw: float) -> float:
    return raw * 2**20


def _hertz(raw: float) -> float:
    return raw / 1e6


def _nanoseconds(raw: float) -> float:
    """Scaling would bring the 64-bit blanks into range."""
    return raw / 1e9 if raw < 2**62 else UNKNOWN


def _nonzero(raw: float) -> float:
    """For a sensor that reads 0 where it is not fitted."""
    return raw or UNKNOWN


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


def _most_of_the_time(raw: float) -> float:
    return float(raw >= 50) if 0 <= raw <= 100 else UNKNOWN


def _inverted(raw: float) -> float:
    return 1 - raw


ARITHMETIC: frozenset[Convert] = frozenset({_percent, _mebibytes, _hertz, _inverted})
"""The conversions that take a whole array as well as a number."""


def _dev(*names: str) -> tuple[str, ...]:
    return tuple(f"DCGM_FI_DEV_{name}" for name in names)


def _prof(*names: str) -> tuple[str, ...]:
    return tuple(f"DCGM_FI_PROF_{name}" for name in names)


def _residency(*causes: str) -> tuple[str, ...]:
    return tuple(f"gpu_violation_{cause}_residency_percentage" for cause in causes)


_CLOCK_REASONS = _dev("CLOCK_THROTTLE_REASONS", "CLOCKS_EVENT_REASONS")

NVIDIA = (
    Row("util", (UTIL_PERCENT,), _percent, Split.NEVER),
    Row("util", (UTIL_RATIO,), float, Split.NEVER),
    Row("util", _prof("GR_ENGINE_ACTIVE", "GR_ENGINE_UTIL_RATIO")),
    Row("sm_active", _prof("SM_ACTIVE", "SM_UTIL_RATIO")),
    Row("sm_occupancy", _prof("SM_OCCUPANCY", "SM_OCCUPANCY_RATIO")),
    Row("tensor_active", _prof("PIPE_TENSOR_ACTIVE", "TENSOR_UTIL_RATIO")),
    Row("dram_active", _prof("DRAM_ACTIVE", "DRAM_UTIL_RATIO")),
    Row("memory_used", _dev("FB_USED"), _mebibytes, Split.INSTANCES),
    Row("memory_used", _dev("FB_USED_BYTES"), float, Split.INSTANCES),
    Row("memory_total", _dev("FB_TOTAL"), _mebibytes, Split.INSTANCES),
    Row("memory_total", _dev("FB_CAPACITY_BYTES"), float, Split.INSTANCES),
    Row("memory_total", _dev("FB_USED"), _mebibytes, Split.INSTANCES, "MiB of memory", needed=True),
    Row("memory_total", _dev("FB_FREE"), _mebibytes, Split.INSTANCES, "MiB of memory", needed=True),
    Row("memory_total", _dev("FB_RESERVED"), _mebibytes, Split.INSTANCES, "MiB of memory"),
    Row("memory_total", _dev("FB_USED_BYTES"), float, Split.INSTANCES, "bytes of memory", needed=True),
    Row("memory_total", _dev("FB_FREE_BYTES"), float, Split.INSTANCES, "bytes of memory", needed=True),
    Row("memory_total", _dev("FB_RESERVED_BYTES"), float, Split.INSTANCES, "bytes of memory"),
    Row("temperature", _dev("GPU_TEMP", "GPU_TEMP_CELSIUS")),
    Row("memory_temperature", _dev("MEMORY_TEMP", "MEMORY_TEMP_CELSIUS"), _nonzero),
    Row("power", _dev("POWER_USAGE", "BOARD_POWER_WATTS")),
    Row("power_limit", _dev("ENFORCED_POWER_LIMIT", "BOARD_POWER_LIMIT_ENFORCED_WATTS"), _nonzero),
    Row("power_limit", _dev("POWER_MGMT_LIMIT", "BOARD_POWER_LIMIT_REQUESTED_WATTS"), _nonzero),
    Row("sm_clock", _dev("SM_CLOCK")),
    Row("sm_clock", _dev("SM_CLOCK_HERTZ"), _hertz),
    Row("sm_clock_max", _dev("MAX_SM_CLOCK"), _nonzero),
    Row("ecc_correctable", _dev("ECC_SBE_VOL_TOTAL")),
    Row("ecc_uncorrectable", _dev("ECC_DBE_VOL_TOTAL")),
    Row("pcie_replays", _dev("PCIE_REPLAY_COUNTER", "PCIE_REPLAY_TOTAL")),
    *(
        Row("nvlink_errors", _dev(f"NVLINK_{kind}_ERROR_COUNT_TOTAL", f"NVLINK_{kind}_ERROR_TOTAL"), term_of="NVLink")
        for kind in ("CRC_FLIT", "CRC_DATA", "REPLAY", "RECOVERY")
    ),
    Row("pcie_width", _dev("PCIE_LINK_WIDTH"), _lanes),
    Row("pcie_width_max", _dev("PCIE_MAX_LINK_WIDTH"), _lanes),
    *(
        Row("retired_pages", _dev(f"RETIRED_{cause}", f"PAGE_RETIRED_{cause}_TOTAL"), _code, term_of="pages")
        for cause in ("SBE", "DBE")
    ),
    *(
        Row("remapped_rows", _dev(f"{cause}_REMAPPED_ROWS", f"ROW_REMAP_{cause}_TOTAL"), _code, term_of="rows")
        for cause in ("CORRECTABLE", "UNCORRECTABLE")
    ),
    Row("throttle_thermal_seconds", _dev("THERMAL_VIOLATION"), _nanoseconds),
    Row("throttle_thermal_seconds", _dev("GPU_THERMAL_THROTTLE_SECONDS_TOTAL")),
    *(
        Row(
            "throttle_thermal_seconds", _dev(f"CLOCKS_EVENT_REASON_{by}_THERM_SLOWDOWN_NS"), _nanoseconds, term_of="hot"
        )
        for by in ("SW", "HW")
    ),
    Row("throttle_power_brake_seconds", _dev("CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN_NS"), _nanoseconds),
    Row("throttle_power_cap_seconds", _dev("POWER_VIOLATION", "CLOCKS_EVENT_REASON_SW_POWER_CAP_NS"), _nanoseconds),
    Row("throttle_power_cap_seconds", _dev("GPU_POWER_THROTTLE_SECONDS_TOTAL")),
    Row("throttle_thermal", _CLOCK_REASONS, _bits(0x20 | 0x40)),
    Row("throttle_power_brake", _CLOCK_REASONS, _bits(0x80)),
    Row("throttle_hardware", _CLOCK_REASONS, _bits(0x08)),
    Row("throttle_power_cap", _CLOCK_REASONS, _bits(0x04)),
    Row("remap_pending", _dev("ROW_REMAP_PENDING", "RETIRED_PENDING", "PAGE_RETIRED_PENDING"), _any),
    Row("remap_failed", _dev("ROW_REMAP_FAILURE", "ROW_REMAP_FAILED")),
    Row("sram_threshold_exceeded", _dev("THRESHOLD_SRM", "SRAM_EXCEEDED")),
    Row("reset_required", _dev("GET_GPU_RECOVERY_ACTION", "GPU_RECOVERY_ACTION"), _asks_for_reset),
    Row("reboot_required", _dev("GET_GPU_RECOVERY_ACTION", "GPU_RECOVERY_ACTION"), _asks_for_reboot),
    Row(LAST_XID, _dev("XID_ERRORS", "XID_ERROR"), _code),
)

AMD_BLOCKS = (
    *("athub", "bif", "df", "fuse", "gfx", "hdp", "ih", "jpeg", "mca", "mmhub"),
    *("mp0", "mp1", "mpio", "sdma", "sem", "smn", "umc", "vcn", "xgmi_wafl"),
)

AMD = (
    Row("util", ("gpu_gfx_activity",), _percent, Split.NEVER),
    Row("util", ("gpu_gfx_busy_instantaneous",), _percent),
    Row("util", ("gpu_gfx_activity",), _percent, Split.FIRST),
    Row("dram_active", ("gpu_umc_activity",), _percent, Split.FIRST),
    Row("memory_used", ("gpu_used_vram",), _mebibytes, Split.PARTITIONS),
    Row("memory_total", ("gpu_total_vram",), _mebibytes, Split.PARTITIONS),
    Row("temperature", ("gpu_junction_temperature",), _nonzero, Split.FIRST),
    Row("temperature", ("gpu_edge_temperature",), _nonzero, Split.FIRST),
    Row("memory_temperature", ("gpu_memory_temperature",), _nonzero, Split.FIRST),
    Row("power", ("gpu_power_usage",), _nonzero, Split.FIRST),
    Row("power", ("gpu_package_power", "gpu_average_package_power"), _nonzero, Split.FIRST),
    Row("sm_clock", ("gpu_clock",), float, Split.FIRST, clock="system"),
    Row("sm_clock_max", ("gpu_max_clock",), _nonzero, Split.FIRST, clock="system"),
    Row("ecc_correctable", ("gpu_ecc_correct_total",)),
    *(Row("ecc_correctable", (f"gpu_ecc_correct_{block}",), term_of="corrected") for block in AMD_BLOCKS),
    Row("ecc_uncorrectable", ("gpu_ecc_uncorrect_total",)),
    *(Row("ecc_uncorrectable", (f"gpu_ecc_uncorrect_{block}",), term_of="uncorrected") for block in AMD_BLOCKS),
    Row("pcie_replays", ("pcie_replay_count",), float, Split.FIRST),
    Row(
        "throttle_thermal",
        _residency("socket_thermal", "vr_thermal", "hbm_thermal", "processor_hot"),
        _most_of_the_time,
        Split.FIRST,
    ),
    Row("throttle_power_cap", _residency("ppt"), _most_of_the_time, Split.FIRST),
    Row("vendor_unhealthy", ("gpu_health",), _inverted),
)

_AMD_NAMES = frozenset(name for row in AMD for name in row.names)
_AMD_NAME = re.compile(rf"(?:[a-zA-Z]\w*?)??({'|'.join(sorted(_AMD_NAMES))})")
_BUILTIN = Registry()


class Table:
    """The rows, with a site's own in front, indexed for reading. A row is known by its position."""

    def __init__(self, extra: Mapping[str, str]) -> None:
        own = tuple(Row(signal, (name,)) for name, signal in extra.items())
        self.rows = own + NVIDIA + AMD
        self._exact = frozenset(name for row in own + NVIDIA for name in row.names) | set(XID_COUNTS)
        self._by_name: dict[bool, dict[str, list[tuple[int, Row, float, float]]]] = {False: {}, True: {}}
        for position, row in enumerate(self.rows):
            signal = _BUILTIN.find(Scope.GPU, row.signal) or Signal(row.signal, Scope.GPU, Unit.NUMBER)
            vendors = (False, True) if position < len(own) else (position >= len(own) + len(NVIDIA),)
            for amd in vendors:
                for name in row.names:
                    self._by_name[amd].setdefault(name, []).append((position, row, *signal.bounds))
        self._needed = Counter(row.term_of for row in self.rows if row.needed)
        self.wanted = lru_cache(maxsize=4096)(self._wanted)

    def names(self, amd_prefixes: tuple[str, ...]) -> list[str]:
        """Every metric name worth asking for."""
        return sorted(self._exact | {prefix + name for prefix in amd_prefixes for name in _AMD_NAMES})

    def names_for(self, signals: Container[str], amd_prefixes: tuple[str, ...]) -> list[str]:
        """The metric names that these signals come from."""
        names = {name for row in self.rows if row.signal in signals for name in row.names}
        return sorted(names & self._exact | {prefix + name for prefix in amd_prefixes for name in names & _AMD_NAMES})

    def readers(self, name: str, amd: bool) -> Sequence[tuple[int, Row, float, float]]:
        """The rows that read a metric, each with its position and the bounds of its signal."""
        return self._by_name[amd].get(name, ())

    def _wanted(self, written: str) -> str | None:
        """The table's name for a metric: without AMD's prefix, or the suffix that OpenMetrics gives a counter."""
        name = written.strip()
        for candidate in (name, name.removesuffix("_total")):
            if candidate in self._exact:
                return candidate
        found = _AMD_NAME.fullmatch(name)
        return found[1] if found else None

    def read(self, values: Mapping[str, float], amd: bool, clock: str | None, into: dict[int, float]) -> None:
        """Puts one label set's readings into `into`, by row, where they are higher than what it holds."""
        by_name = self._by_name[amd]
        for name, raw in values.items():
            for position, row, low, high in by_name.get(name, ()):
                if row.clock and row.clock != clock:
                    continue
                value = row.convert(raw)
                # Signal.accepts, without a call for each sample. Scaling would disguise a blank, so it is sought first.
                if raw in BLANKS or not low <= value <= high:
                    value = UNKNOWN
                if position not in into or value > into[position]:
                    into[position] = value

    def signals(self, readings: Mapping[int, float]) -> dict[str, float]:
        """One GPU's signals, from its readings by row."""
        signals: dict[str, float] = {}
        sums: dict[str, tuple[str, float, int]] = {}
        for position in sorted(readings):
            row, value = self.rows[position], readings[position]
            if row.term_of:
                _, total, needed = sums.get(row.term_of, ("", 0.0, 0))
                sums[row.term_of] = row.signal, total + value, needed + row.needed
            elif value != UNKNOWN and row.signal not in signals:
                signals[row.signal] = value
        for name, (signal, total, needed) in sums.items():
            if total != UNKNOWN and needed == self._needed[name]:
                signals.setdefault(signal, total)
        return signals
