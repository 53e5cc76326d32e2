"""nvidia_gpu_exporter's scrapes."""

import pytest

from healthguard.adapters.formats.exporters import looks_like_scrape
from healthguard.model.errors import InputError
from healthguard.vendors.nvidia.metrics import NVIDIA_SMI
from tests.formats.scrapes import UUID, dcgm, gpu, gpus, reports, smi

OTHER = UUID.replace("7d", "8e")


def test_a_gpu_takes_its_identity_from_the_info_series():
    info = {"name": "NVIDIA GH200 480GB", "index": 3, "pci_bus_id": "00000009:01:00.0", "serial": "165"}
    (report,) = reports(smi("memory_used_bytes", "3.221225472e+09"), smi("gpu_info", 1, driver_version="575.1", **info))
    (read,) = report.gpus
    assert (report.node, report.versions) == ("given", {"driver": "575.1"})
    assert (read.uuid, read.index, read.pci, read.serial) == (f"GPU-{UUID}", 3, "0009:01:00", "165")
    assert (read.model, read.signals) == ("NVIDIA GH200 480GB", {"memory_used": 3 * 2**30, "memory_is_numa": 1})


def test_an_old_release_gives_the_index_as_a_metric():
    read = gpus(smi("index", 1), smi("index", 0, OTHER), smi("temperature_gpu", 44))
    assert [(one.index, one.signals) for one in read] == [(0, {}), (1, {"temperature": 44})]


def test_a_name_from_service_discovery_is_no_model():
    assert gpu(smi("temperature_gpu", 44, name="gpu-metrics")).model is None
    assert gpu(smi("gpu_info", 1, name="gpu-metrics", exported_name="Tesla T4")).model == "Tesla T4"


def test_the_uuid_may_have_its_prefix():
    read = gpu(smi("temperature_gpu", 44), smi("gpu_info", 1, f"GPU-{UUID}", name="NVIDIA L4"))
    assert (read.uuid, read.model) == (f"GPU-{UUID}", "NVIDIA L4")


def test_a_paste_with_zeros_for_the_uuid_is_one_gpu():
    zeros = "00000000-0000-0000-0000-000000000000"
    read = gpu(smi("temperature_gpu", 44, zeros), smi("gpu_info", 1, zeros, index=2, name="NVIDIA L4"))
    assert (read.uuid, read.model, read.signals) == (None, "NVIDIA L4", {"temperature": 44})


@pytest.mark.parametrize(
    ("values", "signals"),
    [
        ({"utilization_gpu_ratio": 0.4, "clocks_current_sm_clock_hz": 1.41e9}, {"util": 0.4, "sm_clock": 1410}),
        ({"power_limit_watts": 700, "enforced_power_limit_watts": 500}, {"power_limit": 500}),
        ({"ecc_errors_uncorrected_volatile_total": 2}, {"ecc_uncorrectable": 2}),
        ({"ecc_errors_uncorrected_aggregate_total": 9, "temperature_gpu_tlimit": 40, "temperature_memory": 0}, {}),
        ({"retired_pages_single_bit_ecc_count": 3, "retired_pages_double_bit_count": 1}, {"retired_pages": 4}),
        ({"remapped_rows_pending": 1, "remapped_rows_failure": 0}, {"remap_pending": 1, "remap_failed": 0}),
        ({"clocks_throttle_reasons_hw_power_brake_slowdown": 1}, {"throttle_power_brake": 1}),
        (
            {"clocks_event_reasons_sw_thermal_slowdown": 0, "clocks_event_reasons_hw_thermal_slowdown": 1},
            {"throttle_thermal": 1},
        ),
        ({"gpu_recovery_action": 2}, {"reset_required": 1, "reboot_required": 1, "recovery_action": 2}),
        ({"fabric_state": 2}, {"fabric_waiting": 1}),
        ({"fabric_state": 3, "fabric_status": 0}, {"fabric_waiting": 0, "fabric_unhealthy": 0}),
        ({"fabric_state": 0, "fabric_status": 0, "nvlink_active_links": 0}, {}),
    ],
)
def test_signals(values, signals):
    assert gpu(smi("gpu_info", 1), *(smi(name, value) for name, value in values.items())).signals == signals


@pytest.mark.parametrize("blank", ["NaN", "+Inf", -1, 4294967295])
def test_a_blank_is_unknown_in_every_metric(blank):
    names = {name.removeprefix("nvidia_smi_") for row in NVIDIA_SMI for name in row.names} - {"temperature_gpu"}
    assert gpu(*(smi(name, blank) for name in names - {"temperature_memory"})).signals == {}


def test_either_kind_of_repair_is_pending():
    read = gpu(smi("repair_pending", 1, type="channel"), smi("repair_pending", 0, type="tpc"))
    assert read.signals == {"repair_pending": 1}


def test_mig_instances_make_one_gpu():
    lines = [smi("mig_memory_used_bytes", 100, gpu_instance_id=one) for one in (1, 2)]
    lines += [smi("mig_graphics_activity_ratio", one / 4, gpu_instance_id=one) for one in (1, 2)]
    assert gpu(*lines).signals == {"memory_used": 200, "util": 0.5}


def test_xid_counts():
    assert gpu(smi("xid_errors_total", 2, xid=79), smi("xid_last_timestamp_seconds", 9, xid=79)).xid_counts == {79: 2}


def test_beside_dcgm_exporter_a_gpu_is_listed_once():
    read = gpu(dcgm("GPU_TEMP", 50, UUID=f"GPU-{UUID}"), smi("temperature_gpu", 51), smi("remapped_rows_pending", 1))
    assert read.signals == {"temperature": 50, "remap_pending": 1}


def test_an_exporter_whose_nvidia_smi_fails_says_so():
    text = "nvidia_smi_command_exit_code 18\nnvidia_smi_failed_scrapes_total 40\n"
    assert looks_like_scrape(text)
    with pytest.raises(InputError, match=r"cannot read the GPUs \(nvidia_smi_command_exit_code is 18\)"):
        reports(text)
