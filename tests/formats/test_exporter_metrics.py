import itertools
import re
from pathlib import Path

import pytest

from healthguard.model.signals import Registry, Scope
from healthguard.vendors.amd.metrics import AMD, AMD_BLOCKS
from healthguard.vendors.metrics import INDEX, LAST_XID
from healthguard.vendors.nvidia.metrics import FABRIC_INPUTS, MADE_FROM, NVIDIA, NVIDIA_SMI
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
    ("SLOWDOWN_TEMP", 89, "GPU_TEMP_SLOWDOWN_CELSIUS", 89),
    ("MEM_MAX_OP_TEMP", 95, "MEMORY_MAX_OP_TEMP_CELSIUS", 95),
    ("MEMORY_UNREPAIRABLE_FLAG", 0, "MEMORY_UNREPAIRABLE", 0),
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
        "recovery_action": 1,
        "temperature_limit": 89,
        "memory_temperature_limit": 95,
        "memory_unrepairable": 0,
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
    assert first.signals.pop("temperature_is_hot_spot") == 1
    assert first.signals == {"temperature": 50, "memory_used": 10 * MIB, "vendor_unhealthy": 0, "util": 0.6}
    assert second.signals["vendor_unhealthy"] == 1
    assert [job.id for job in second.jobs] == ["3", "4"]


def test_configured_metrics():
    extra = {"DCGM_FI_DEV_PCIE_LINK_WIDTH": "pcie_width", "pcie_speed": "pcie_speed"}
    assert gpu(dcgm("PCIE_LINK_WIDTH", 8), extra=extra).signals == {"pcie_width": 8}
    assert gpu(dcgm("PCIE_LINK_WIDTH", 9223372036854775794), extra=extra).signals == {}
    assert gpu(amd("pcie_speed", 32), extra=extra).signals == {"pcie_speed": 32}


def test_every_row_gives_a_registered_signal():
    given = {row.signal for row in NVIDIA + NVIDIA_SMI + AMD} | MADE_FROM.keys()
    assert given - {signal.name for signal in Registry().of(Scope.GPU)} == {LAST_XID, INDEX, *FABRIC_INPUTS}


def test_the_manual_lists_every_metric():
    page = (Path(__file__).parents[2] / "docs/sources.md").read_text()
    table = page.partition("## Metrics")[2].partition("\n## ")[0]
    rows = [[re.findall(r"`([^`]+)`", cell) for cell in row.split("|")[1:5]] for row in table.splitlines()]
    documented = {(row[0][0], name) for row in rows if row and row[0] for name in row[1] + row[2] + row[3]}
    blocks = "|".join(AMD_BLOCKS)
    assert documented == {
        (
            "fabric_*" if row.signal in FABRIC_INPUTS else row.signal,
            re.sub(f"correct_({blocks})$", "correct_BLOCK", re.sub("^DCGM_FI_(DEV_)?|^nvidia_smi_", "", name)),
        )
        for row in NVIDIA + NVIDIA_SMI + AMD
        for name in row.names
        if row.signal != INDEX and "clocks_throttle" not in name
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


def health(watch, code, value, model="NVIDIA A100-SXM4-40GB"):
    code = code and f"DCGM_FR_{code}"
    return dcgm("DCGM_EXP_GPU_HEALTH_STATUS", value, health_watch=watch, health_error_code=code, modelName=model)


@pytest.mark.parametrize(
    ("result", "raised"),
    [
        (("MEM", "VOLATILE_DBE_DETECTED", 20), "unhealthy"),
        (("ALL", "FALLEN_OFF_BUS", 20), "unhealthy"),
        (("DRIVER", "", 20), "unhealthy"),
        (("NVLINK", "NVLINK_CRC_ERROR_THRESHOLD", 20), "unhealthy"),
        (("PCIE", "PCI_REPLAY_RATE", 10), "warning"),
        (("NVLINK", "NVLINK_ERROR_CRITICAL", 20), "warning"),
        (("NVLINK", "FABRIC_PROBE_STATE", 20), "warning"),
        (("NVLINK", "", 20), "warning"),
        (("NVLINK", "NVLINK_DOWN", 20), "warning"),
        (("ALL", "XID_ERROR", 20), "warning"),
        (("NVLINK", "NVLINK_DOWN", 20, "NVIDIA A100 80GB PCIe"), None),
        (("NVLINK", "IMEX_UNHEALTHY", 20), None),
        (("MEM", "XID_ERROR", 10), None),
        (("POWER", "CLOCK_THROTTLE_POWER", 10), None),
        (("THERMAL", "CLOCKS_EVENT_THERMAL", 10), None),
        (("MEM", "OK", 0), None),
    ],
)
def test_dcgms_health_result_depends_on_its_cause(result, raised):
    lines = [health("SM", "OK", 0), health(*result), health("NVLINK", "IMEX_UNHEALTHY", 20)]
    for order in itertools.permutations(lines):
        assert gpu(*order).signals == {f"vendor_{one}": one == raised for one in ("unhealthy", "warning")}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"MANAGER_STATUS": 0, "HEALTH_MASK": 0}, {}),
        ({"MANAGER_STATUS": 5}, {}),
        ({"MANAGER_STATUS": 1}, {"waiting": 1}),
        ({"MANAGER_STATUS": 2, "HEALTH_MASK": 0x11}, {"waiting": 1}),
        ({"MANAGER_STATUS": 3}, {"waiting": 0, "unhealthy": 0}),
        ({"MANAGER_STATUS": 4}, {"waiting": 0, "unhealthy": 1}),
        ({"MANAGER_STATUS": 3, "HEALTH_MASK": 0x1AA}, {"waiting": 0, "unhealthy": 0, "degraded": 0}),
        ({"HEALTH_MASK": 0x1A9}, {"unhealthy": 0, "degraded": 1}),
        ({"HEALTH_SUMMARY": 2}, {"unhealthy": 1, "degraded": 0}),
    ],
)
def test_the_fabric(values, expected):
    def read(model):
        return gpu(*(dcgm(f"FABRIC_{name}", value, modelName=model) for name, value in values.items())).signals

    assert read("NVIDIA B200") == {f"fabric_{name}": value for name, value in expected.items()}
    assert read("NVIDIA H100 PCIe") == {}


def test_nvlink_recoveries_are_also_counted_apart():
    hopper = gpu(dcgm("NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL", 50), dcgm("NVLINK_RECOVERY_ERROR_COUNT_TOTAL", 2))
    assert hopper.signals == {"nvlink_errors": 52, "nvlink_recoveries": 2}
    values = {"EFFECTIVE_ERRORS": 7, "LINK_RECOVERY_EVENTS": 3, "LINK_RECOVERY_FAILED_EVENTS": 1, "SYMBOL_BER": 4095}
    blackwell = gpu(*(dcgm(f"NVLINK_COUNT_{name}", value) for name, value in values.items()))
    assert blackwell.signals == {"nvlink_errors": 10, "nvlink_recoveries": 3, "nvlink_recovery_failures": 1}


@pytest.mark.parametrize("margin", [0, -2, 31])
def test_a_margin_is_no_temperature_limit(margin):
    assert gpu(dcgm("SLOWDOWN_TEMP", margin), dcgm("MEM_MAX_OP_TEMP", margin), dcgm("GPU_TEMP_LIMIT", 60)).signals == {}


def test_the_model_says_that_memory_is_numa_but_is_no_reading_by_itself():
    assert gpu(dcgm("FB_USED", 1, modelName="NVIDIA GB200")).signals == {"memory_used": MIB, "memory_is_numa": 1}
    assert gpu(dcgm("FB_USED", 1, modelName="NVIDIA B200")).signals == {"memory_used": MIB}
    assert gpu(dcgm("FB_USED", "NaN", modelName="NVIDIA GB200")).signals == {}


def test_only_the_windowed_count_says_that_an_xid_is_recent():
    assert gpu(dcgm(TOTAL, 1, xid=48)).recent_xids is None
    assert gpu(dcgm(TOTAL, 1, xid=48), dcgm(TOTAL, 1, xid=74), dcgm(WINDOWED, 1, xid=74)).recent_xids == [74]


@pytest.mark.parametrize(
    ("labels", "jobs"),
    [
        ({"jobid": "41", "userid": "1007"}, [("41", "1007")]),
        ({"slurm_job_id": "41_2", "user": "ada"}, [("41_2", "ada")]),
        ({"slurmjobid": "41"}, [("41", None)]),
        ({"hpc_job": "41 1007"}, [("41", "1007")]),
        ({"jobid": "0", "userid": "0"}, []),
        ({"jobid": ""}, []),
        ({"job": "dcgm", "user": "ada"}, None),
    ],
)
def test_sites_labels_for_a_batch_job(labels, jobs):
    read = gpu(dcgm("GPU_TEMP", 40, **labels)).jobs
    assert (read and [(job.id, job.user) for job in read]) == jobs


def test_a_sites_signal_may_have_any_name():
    extra = {"DCGM_FI_DEV_FABRIC_MANAGER_STATUS": "fabric_state", "DCGM_FI_DEV_NVML_INDEX": "index"}
    signals = gpu(dcgm("FABRIC_MANAGER_STATUS", 2), dcgm("NVML_INDEX", 4), extra=extra).signals
    assert signals == {"fabric_state": 2, "index": 4, "fabric_waiting": 1}


def test_the_ids_of_mig_instances_are_listed():
    read = gpu(dcgm("GPU_TEMP", 40, GPU_I_ID=5), dcgm("GPU_TEMP", 40, GPU_I_ID=0), dcgm("FB_USED", 1, GPU_I_ID=5))
    assert [one.instance for one in read.mig] == [0, 5]
    assert gpu(dcgm("GPU_TEMP", 40)).mig is None


def test_a_verdicts_note_names_the_watches_that_set_it():
    results = [("MEM", "DCGM_FR_FAULTY_MEMORY", 20), ("PCIE", "", 10), ("POWER", "", 10), ("INFOROM", "", 0)]
    lines = [dcgm("DCGM_EXP_GPU_HEALTH_STATUS", n, health_watch=one, health_error_code=why) for one, why, n in results]
    assert gpu(*lines).notes == {
        "vendor_unhealthy": "watch MEM (DCGM_FR_FAULTY_MEMORY)",
        "vendor_warning": "watch PCIE",
    }
    assert gpu(*lines[2:]).notes is None
