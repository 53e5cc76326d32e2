"""The signals that differ between generations of GPUs and drivers, read from the stand-in library."""

from tests.standins.nvml import Error
from tests.vendors.test_nvml import signals, start  # noqa: F401

# ruff: noqa: F811


def column(read, name):
    return [gpu.get(name) for gpu in read]


def test_the_fabric(start):
    nvml, probe = start(gpus=7)
    nvml.set(0, fabric_state=1)
    nvml.set(1, fabric_state=2, fabric_status=3)
    nvml.set(2, fabric_summary=3)
    nvml.set(3, fabric_summary=Error.UNKNOWN, fabric_mask=0xA9)
    nvml.set(4, fabric_state=0)
    nvml.set(5, fabric_status=3)
    nvml.set(6, fabric_state=1, model="NVIDIA H100 PCIe")
    read = signals(probe)
    assert column(read, "fabric_waiting") == [1, 1, 0, 0, None, None, None]
    assert column(read, "fabric_degraded") == [None, None, 1, 1, None, None, None]
    assert column(read, "fabric_unhealthy") == [None, None, 0, 0, None, None, None]


def test_temperature_limits_are_never_margins(start):
    nvml, probe = start(gpus=5)
    nvml.set(1, slowdown_temperature=None, memory_max_temperature=None, slowdown_margin=-5)
    nvml.set(2, slowdown_temperature=2**32 - 2, memory_max_temperature=0, slowdown_margin=None)
    nvml.set(3, slowdown_temperature=None, temperature=91, temperature_margin=-4)
    nvml.set(4, slowdown_temperature=None, temperature_margin=None)
    read = signals(probe)
    assert column(read, "temperature_limit") == [89, 92, 89, 89, None]
    assert column(read, "memory_temperature_limit") == [95, None, None, 95, 95]


def test_what_never_changes_is_read_until_it_is_known(start):
    nvml, probe = start(gpus=2)
    nvml.set(1, memory_max_temperature=Error.UNKNOWN, numa_node=Error.UNKNOWN)
    assert column(signals(probe), "memory_is_numa") == [0, None]
    for gpu in range(2):
        nvml.set(gpu, memory_max_temperature=85, numa_node=2)
    read = signals(probe)
    assert (column(read, "memory_temperature_limit"), column(read, "memory_is_numa")) == ([95, 85], [0, 1])


def test_recoveries_apart_from_other_nvlink_errors(start):
    nvml, probe = start()
    nvml.set(0, nvlink_replays_total=5, nvlink_recoveries_total=2)
    nvml.set(1, links=[1, 1], recoveries_per_link=1, crc_errors_per_link=10)
    nvml.set(2, links=[1, 1], replays_per_link=None, recoveries_per_link=None, crc_errors_per_link=None)
    nvml.set(2, recovery_events_per_link=3, failed_recoveries_per_link=1, effective_errors_per_link=10)
    read = signals(probe)
    assert column(read, "nvlink_errors") == [7, 22, 26]
    assert column(read, "nvlink_recoveries") == [2, 2, 6]
    assert column(read, "nvlink_recovery_failures") == [None, None, 2]


def test_repairs_and_unrepairable_memory(start):
    nvml, probe = start(gpus=4)
    nvml.set(0, channel_repair_pending=1)
    nvml.set(1, tpc_repair_pending=1)
    nvml.set(2, unrepairable_memory=1)
    nvml.set(3, channel_repair_pending=None, unrepairable_memory=Error.NO_PERMISSION)
    read = signals(probe)
    assert column(read, "repair_pending") == [1, 1, 0, None]
    assert column(read, "memory_unrepairable") == [0, 0, 1, None]


def test_an_old_driver_gives_what_it_has(start):
    nvml, probe = start(gpus=2, old=True)
    nvml.set(1, model="NVIDIA GH200 480GB")
    read = signals(probe)
    assert (column(read, "memory_is_numa"), column(read, "temperature_limit")) == ([0, 1], [89, 89])
    assert not read[0].keys() & {"repair_pending", "memory_unrepairable", "fabric_waiting"}
