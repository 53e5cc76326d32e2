import itertools
import re
from pathlib import Path

import pytest

from healthguard.model.signals import Registry, Scope
from healthguard.vendors.amd.metrics import AMD, AMD_BLOCKS
from healthguard.vendors.metrics import LAST_XID
from healthguard.vendors.nvidia.metrics import NVIDIA
from tests.formats.scrapes import amd, dcgm, gpu, gpus

MIB = 2**20
ENGINE = "DCGM_FI_PROF_GR_ENGINE_ACTIVE"
TOTAL, WINDOWED = "DCGM_EXP_XID_ERRORS_TOTAL", "DCGM_EXP_XID_ERRORS_COUNT"

GENERATIONS = [
    ("GPU_UTIL", 87, "GPU_UTIL_RATIO", 0.87),
    ("FB_USED", 100, "FB_USED_BYTES", 100 * MIB),
    ("FB_FREE", 890, "FB_FREE_BYTES", 890 * MIB),
    ("FB_RESERVED", 10, "FB_RESERVED_BYTES", 10 * MIB),
    ("SM_CLOCK", 1980, "SM_CLOCK_HERTZ", 1.98e9),
    ("GPU_TEMP", 61, "GPU_TEMP_CELSIUS", 61),
    ("MEMORY_TEMP", 70, "MEMORY_TEMP_CELSIUS", 70),
    ("POWER_USAGE", 350.5, "BOARD_POWER_WATTS", 350.5),
    ("POWER_MGMT_LIMIT", 700, "BOARD_POWER_LIMIT_REQUESTED_WATTS", 700),
    ("ENFORCED_POWER_LIMIT", 600, "BOARD_POWER_LIMIT_ENFORCED_WATTS", 600),
    ("PCIE_REPLAY_COUNTER", 4, "PCIE_REPLAY_TOTAL", 4),
    ("ROW_REMAP_FAILURE", 1, "ROW_REMAP_FAILED", 1),
    ("THRESHOLD_SRM", 1, "SRAM_EXCEEDED", 1),
    ("RETIRED_PENDING", 3, "PAGE_RETIRED_PENDING", 3),
    ("GET_GPU_RECOVERY_ACTION", 1, "GPU_RECOVERY_ACTION", 1),
    ("NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL", 5, "NVLINK_CRC_FLIT_ERROR_TOTAL", 5),
    ("NVLINK_REPLAY_ERROR_COUNT_TOTAL", 2, "NVLINK_REPLAY_ERROR_TOTAL", 2),
    ("XID_ERRORS", 79, "XID_ERROR", 79),
    ("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", 0.4, "DCGM_FI_PROF_TENSOR_UTIL_RATIO", 0.4),
]
OLD = [dcgm(name, value) for name, value, _, _ in GENERATIONS]
NEW = [dcgm(name, value) for _, _, name, value in GENERATIONS]


@pytest.mark.parametrize("lines", [OLD, NEW, OLD + NEW], ids=["old", "new", "both"])
def test_both_generations_give_the_same_signals(lines):
    read = gpu(*lines)
    assert read.last_xid == 79
    assert read.signals == {
        "util": 0.87,
        "memory_used": 100 * MIB,
        "memory_total": 1000 * MIB,
        "sm_clock": 1980,
        "temperature": 61,
        "memory_temperature": 70,
        "power": 350.5,
        "power_limit": 600,
        "pcie_replays": 4,
        "remap_failed": 1,
        "sram_threshold_exceeded": 1,
        "remap_pending": 1,
        "reset_required": 1,
        "reboot_required": 0,
        "nvlink_errors": 7,
        "tensor_active": 0.4,
    }


@pytest.mark.parametrize(
    "blank", [9223372036854775794, 140737488355328, 2147483634, 4294967295, "1.8446744073709552e+19", "NaN", "+Inf"]
)
def test_a_blank_is_unknown_in_every_metric(blank):
    for write, rows in ((dcgm, NVIDIA), (amd, AMD)):
        read = gpu(*(write(name, blank, clock_type="system") for row in rows for name in row.names))
        assert (read.signals, read.last_xid) == ({}, None)


@pytest.mark.parametrize(
    ("name", "value"),
    [("GPU_UTIL", 101), ("GPU_TEMP", 999), ("MEMORY_TEMP", 0), ("ROW_REMAP_FAILURE", 2), ("ECC_SBE_VOL_TOTAL", -1)],
)
def test_an_impossible_value_is_unknown(name, value):
    assert gpu(dcgm(name, value)).signals == {}


def test_a_real_count_may_pass_the_32_bit_blank():
    assert gpu(dcgm("ECC_SBE_VOL_TOTAL", 3_000_000_000)).signals == {"ecc_correctable": 3e9}


def test_a_sum_needs_its_terms():
    assert "memory_total" not in gpu(dcgm("FB_USED", 5), dcgm("FB_RESERVED", 1)).signals
    assert gpu(dcgm("FB_USED", 5), dcgm("FB_FREE", 1)).signals["memory_total"] == 6 * MIB
    assert gpu(dcgm("NVLINK_REPLAY_ERROR_TOTAL", 5), dcgm("NVLINK_CRC_FLIT_ERROR_TOTAL", 2147483634)).signals == {}


@pytest.mark.parametrize(
    ("mask", "raised"),
    [
        (0x0, ""),
        (0x1 | 0x2 | 0x10 | 0x100, ""),
        (0x4, "power_cap"),
        (0x20, "thermal"),
        (0x48, "thermal hardware"),
        (0x88, "power_brake hardware"),
    ],
)
def test_clock_reasons(mask, raised):
    expected = {f"throttle_{why}": why in raised.split() for why in ("thermal", "power_brake", "hardware", "power_cap")}
    assert gpu(dcgm("CLOCK_THROTTLE_REASONS", mask)).signals == expected


def test_past_throttling_raises_no_flag():
    past = dcgm("THERMAL_VIOLATION", 9e12), dcgm("DCGM_EXP_CLOCK_EVENTS_COUNT", 1, clock_event="hw_power_brake")
    assert gpu(dcgm("GPU_TEMP", 40), *past).signals == {"temperature": 40, "throttle_thermal_seconds": 9000}


def test_recovery_actions():
    flags = [gpu(dcgm("GPU_RECOVERY_ACTION", action)).signals.get("reset_required") for action in range(9)]
    assert flags == [0, 1, 1, 0, 1, 0, 1, 1, None]
    flags = [gpu(dcgm("GPU_RECOVERY_ACTION", action)).signals.get("reboot_required") for action in range(9)]
    assert flags == [0, 0, 1, 0, 0, 0, 0, 1, None]


@pytest.mark.parametrize(("raw", "expected"), [((87, 1), [0.87, 0.01]), ((0.5, 1), [0.5, 1])])
def test_a_ratio_that_is_really_a_percentage(raw, expected):
    read = gpus(*(dcgm("GPU_UTIL_RATIO", value, index) for index, value in enumerate(raw)))
    assert [one.signals["util"] for one in read] == expected


def test_mig_instances_make_one_gpu():
    lines = []
    for instance, (busy, used) in enumerate([(0.0, 10), (0.9, 500), (0.0, 10)]):
        values = {"GPU_UTIL": 0, ENGINE: busy, "FB_USED": used, "POWER_USAGE": 200, "ECC_SBE_VOL_TOTAL": 3}
        for job in ("1", f"2{instance}"):
            lines += [dcgm(name, value, GPU_I_ID=instance, hpc_job=job) for name, value in values.items()]
    read = gpu(*lines)
    assert read.signals == {"util": 0.9, "memory_used": 520 * MIB, "power": 200, "ecc_correctable": 3}
    assert [job.id for job in read.jobs] == ["1", "20", "21", "22"]
    assert gpu(*lines, dcgm("FB_USED", 530)).signals["memory_used"] == 530 * MIB


def test_mig_without_the_engine_ratio_is_not_idle():
    assert "util" not in gpu(dcgm("GPU_UTIL", 0), dcgm("GPU_TEMP", 40, GPU_I_ID=1)).signals


def test_the_xid_gauge_is_a_state():
    assert [gpu(dcgm("XID_ERRORS", code)).last_xid for code in (0, 79)] == [0, 79]
    assert gpu(dcgm("GPU_TEMP", 40)).last_xid is None


def test_several_xid_gauges_give_one_answer_in_any_order():
    untimed = [dcgm("XID_ERRORS", code, err_code=code) for code in (0, 79, 45)]
    timed = [dcgm("XID_ERRORS", code, err_code=code, time=time) for code, time in ((79, 10), (31, 30), (94, 20))]
    assert {gpu(*lines).last_xid for lines in itertools.permutations(untimed)} == {79}
    assert {gpu(*lines).last_xid for lines in itertools.permutations(timed)} == {31}


def test_xid_counts():
    heat = dcgm("GPU_TEMP", 40)
    assert gpu(heat).xid_counts is None
    assert gpu(dcgm(WINDOWED, 0)).xid_counts == {}
    assert gpu(heat, f"# TYPE {TOTAL} counter\n").xid_counts == {}
    assert gpu(dcgm(WINDOWED, 2, xid=13), dcgm(WINDOWED, 1, xid=79)).xid_counts == {13: 2, 79: 1}
    assert gpu(dcgm(TOTAL, 2, xid=13, hpc_job=1), dcgm(TOTAL, 2, xid=13, hpc_job=2)).xid_counts == {13: 2}
    assert gpu(dcgm(TOTAL, "NaN", xid=13)).xid_counts is None
    both = gpus(dcgm(WINDOWED, 1, xid=13), dcgm(TOTAL, 9, xid=13), dcgm(WINDOWED, 0, gpu=1))
    assert [one.xid_counts for one in both] == [{13: 9}, {}]


@pytest.mark.parametrize("prefix", ["", "amd_", "site_amd_"])
def test_amd(prefix):
    values = {
        "gpu_health": 0,
        "gpu_gfx_activity": 75,
        "gpu_used_vram": 10,
        "gpu_junction_temperature": 0,
        "gpu_edge_temperature": 48,
        "gpu_ecc_correct_total": 9,
        "gpu_ecc_correct_umc": 8,
        "gpu_ecc_uncorrect_umc": 2,
        "gpu_ecc_uncorrect_gfx": 1,
        "gpu_violation_hbm_thermal_residency_percentage": 80,
        "gpu_violation_ppt_residency_percentage": 3,
    }
    clocks = [("GPU_CLOCK_TYPE_SYSTEM", 900), ("memory", 1300)]
    read = gpu(
        *(amd(prefix + name, value) for name, value in values.items()),
        *(amd(prefix + "gpu_clock", value, clock_type=kind) for kind, value in clocks),
    )
    assert read.signals == {
        "vendor_unhealthy": 1,
        "util": 0.75,
        "memory_used": 10 * MIB,
        "temperature": 48,
        "ecc_correctable": 9,
        "ecc_uncorrectable": 3,
        "throttle_thermal": 1,
        "throttle_power_cap": 0,
        "sm_clock": 900,
    }


def test_another_tools_gpu_health_is_not_amds():
    assert gpu(dcgm("GPU_TEMP", 40), 'site_gpu_health{gpu="0",Hostname="gpu7"} 0\n').signals == {"temperature": 40}


@pytest.mark.parametrize("serials", [("a", "b"), ("", "")])
def test_amd_partitions_make_one_gpu(serials):
    lines = []
    for index in range(4):
        card, partition = divmod(index, 2)
        labels = {"gpu_partition_id": partition, "serial_number": serials[card], "gpu_uuid": f"u{index}"}
        values = {"gpu_junction_temperature": 200 if partition else 50, "gpu_used_vram": 5, "gpu_health": index < 3}
        values |= {"gpu_gfx_activity": 0, "gpu_gfx_busy_instantaneous": 60 * partition}
        lines += [amd(name, int(value), index, job_id=index + 1, **labels) for name, value in values.items()]
    first, second = gpus(*reversed(lines))
    assert (first.uuid, second.uuid) == ("u0", "u2")
    assert first.signals == {"temperature": 50, "memory_used": 10 * MIB, "vendor_unhealthy": 0, "util": 0.6}
    assert second.signals["vendor_unhealthy"] == 1
    assert [job.id for job in second.jobs] == ["3", "4"]


def test_configured_metrics():
    extra = {"DCGM_FI_DEV_PCIE_LINK_WIDTH": "pcie_width", "pcie_speed": "pcie_speed"}
    assert gpu(dcgm("PCIE_LINK_WIDTH", 8), extra=extra).signals == {"pcie_width": 8}
    assert gpu(dcgm("PCIE_LINK_WIDTH", 9223372036854775794), extra=extra).signals == {}
    assert gpu(amd("pcie_speed", 32), extra=extra).signals == {"pcie_speed": 32}


def test_every_row_gives_a_registered_signal():
    assert {row.signal for row in NVIDIA + AMD} - {signal.name for signal in Registry().of(Scope.GPU)} == {LAST_XID}


def test_the_manual_lists_every_metric():
    page = (Path(__file__).parents[2] / "docs/sources.md").read_text()
    table = page.partition("## Metrics")[2].partition("\n## ")[0]
    rows = [[re.findall(r"`([^`]+)`", cell) for cell in row.split("|")[1:4]] for row in table.splitlines()]
    documented = {(row[0][0], name) for row in rows if row and row[0] for name in row[1] + row[2]}
    blocks = "|".join(AMD_BLOCKS)
    assert documented == {
        (row.signal, re.sub(f"correct_({blocks})$", "correct_BLOCK", re.sub("^DCGM_FI_(DEV_)?", "", name)))
        for row in NVIDIA + AMD
        for name in row.names
    }


def test_link_widths_repairs_and_throttled_time():
    values = {
        "PCIE_LINK_WIDTH": 8,
        "PCIE_MAX_LINK_WIDTH": 16,
        "RETIRED_SBE": 1,
        "PAGE_RETIRED_DBE_TOTAL": 2,
        "CORRECTABLE_REMAPPED_ROWS": 3,
        "ROW_REMAP_UNCORRECTABLE_TOTAL": 4,
        "GPU_POWER_THROTTLE_SECONDS_TOTAL": 5,
        "CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN_NS": 6e9,
        "THERMAL_VIOLATION": 9223372036854775794,
    }
    assert gpu(*(dcgm(name, value) for name, value in values.items())).signals == {
        "pcie_width": 8,
        "pcie_width_max": 16,
        "retired_pages": 3,
        "remapped_rows": 7,
        "throttle_power_cap_seconds": 5,
        "throttle_power_brake_seconds": 6,
    }
