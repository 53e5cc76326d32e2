"""Which metric of AMD's device-metrics-exporter gives which signal, and in what unit. A new signal is one row."""

from healthguard.vendors.metrics import (
    UNKNOWN,
    Exporter,
    MetricRow,
    Split,
    from_mebibytes,
    from_percent,
    inverted,
    nonzero,
)


def _most_of_the_time(raw: float) -> float:
    return float(raw >= 50) if 0 <= raw <= 100 else UNKNOWN


def _is_temperature(raw: float) -> float:
    return 1.0 if 0 < raw <= 250 else UNKNOWN


def _residency(*causes: str) -> tuple[str, ...]:
    return tuple(f"gpu_violation_{cause}_residency_percentage" for cause in causes)


AMD_BLOCKS = (
    *("athub", "bif", "df", "fuse", "gfx", "hdp", "ih", "jpeg", "mca", "mmhub"),
    *("mp0", "mp1", "mpio", "sdma", "sem", "smn", "umc", "vcn", "xgmi_wafl"),
)

AMD = (
    MetricRow("util", ("gpu_gfx_activity",), from_percent, Split.NEVER),
    MetricRow("util", ("gpu_gfx_busy_instantaneous",), from_percent),
    MetricRow("util", ("gpu_gfx_activity",), from_percent, Split.FIRST),
    MetricRow("dram_active", ("gpu_umc_activity",), from_percent, Split.FIRST),
    MetricRow("memory_used", ("gpu_used_vram",), from_mebibytes, Split.PARTITIONS),
    MetricRow("memory_total", ("gpu_total_vram",), from_mebibytes, Split.PARTITIONS),
    MetricRow("temperature", ("gpu_junction_temperature",), nonzero, Split.FIRST),
    MetricRow("temperature_is_hot_spot", ("gpu_junction_temperature",), _is_temperature, Split.FIRST),
    MetricRow("temperature", ("gpu_edge_temperature",), nonzero, Split.FIRST),
    MetricRow("memory_temperature", ("gpu_memory_temperature",), nonzero, Split.FIRST),
    MetricRow("power", ("gpu_power_usage",), nonzero, Split.FIRST),
    MetricRow("power", ("gpu_package_power", "gpu_average_package_power"), nonzero, Split.FIRST),
    MetricRow("sm_clock", ("gpu_clock",), split=Split.FIRST, variants={"system": float}),
    MetricRow("sm_clock_max", ("gpu_max_clock",), split=Split.FIRST, variants={"system": nonzero}),
    MetricRow("ecc_correctable", ("gpu_ecc_correct_total",)),
    *(MetricRow("ecc_correctable", (f"gpu_ecc_correct_{block}",), term_of="corrected") for block in AMD_BLOCKS),
    MetricRow("ecc_uncorrectable", ("gpu_ecc_uncorrect_total",)),
    *(MetricRow("ecc_uncorrectable", (f"gpu_ecc_uncorrect_{block}",), term_of="uncorrected") for block in AMD_BLOCKS),
    MetricRow("pcie_replays", ("pcie_replay_count",), float, Split.FIRST),
    MetricRow(
        "throttle_thermal",
        _residency("socket_thermal", "vr_thermal", "hbm_thermal", "processor_hot"),
        _most_of_the_time,
        Split.FIRST,
    ),
    MetricRow("throttle_power_cap", _residency("ppt"), _most_of_the_time, Split.FIRST),
    MetricRow("vendor_unhealthy", ("gpu_health",), inverted),
)

AMD_EXPORTER = Exporter(AMD, index_label="gpu_id", prefixed=True, lists_partitions=True)
