"""The fabric's state and health, with masks built from pynvml's own constants."""

import pynvml
import pytest

from healthguard.vendors.nvidia import fabric
from healthguard.vendors.nvidia.fabric import COMPLETED, fabric_signals

SOUND = {"fabric_waiting": 0, "fabric_unhealthy": 0, "fabric_degraded": 0}


def mask(**fields):
    """A healthy GB200's mask, but for the given fields."""
    healthy = dict.fromkeys(("DEGRADED_BW", "ROUTE_RECOVERY", "ROUTE_UNHEALTHY", "ACCESS_TIMEOUT_RECOVERY"), "FALSE")
    prefix = "NVML_GPU_FABRIC_HEALTH_MASK"
    return sum(
        getattr(pynvml, f"{prefix}_{name}_{value}") << getattr(pynvml, f"{prefix}_SHIFT_{name}")
        for name, value in (healthy | fields).items()
    )


@pytest.mark.parametrize(
    ("fields", "summary", "raised"),
    [
        ({}, 0, None),
        ({}, fabric.HEALTHY, None),
        ({}, fabric.UNHEALTHY, "fabric_unhealthy"),
        ({}, fabric.LIMITED_CAPACITY, "fabric_degraded"),
        ({"DEGRADED_BW": "TRUE"}, 0, "fabric_degraded"),
        ({"ROUTE_UNHEALTHY": "TRUE"}, 0, "fabric_unhealthy"),
        ({"ROUTE_RECOVERY": "TRUE", "ACCESS_TIMEOUT_RECOVERY": "TRUE"}, 0, None),
        ({"INCORRECT_CONFIGURATION": "NONE"}, 0, None),
        ({"INCORRECT_CONFIGURATION": "INCORRECT_SYSGUID"}, 0, "fabric_unhealthy"),
        ({"INCORRECT_CONFIGURATION": "GPU_STATE_INVALID"}, 0, "fabric_unhealthy"),
    ],
)
def test_health_of_a_registered_gpu(fields, summary, raised):
    assert fabric_signals(COMPLETED, False, mask(**fields), summary) == SOUND | ({raised: 1} if raised else {})


@pytest.mark.parametrize("state", [pynvml.NVML_GPU_FABRIC_STATE_NOT_STARTED, pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS])
def test_health_is_unknown_until_registration_is_over(state):
    assert fabric_signals(state, True, mask(ROUTE_UNHEALTHY="TRUE"), fabric.UNHEALTHY) == {"fabric_waiting": 1}


@pytest.mark.parametrize(("access_capacity", "degraded"), [(2, 1), (3, 0)])
def test_links_that_an_administrator_disabled_are_no_fault(access_capacity, degraded):
    signals = fabric_signals(COMPLETED, False, mask() | access_capacity << 18, fabric.LIMITED_CAPACITY)
    assert signals["fabric_degraded"] == degraded


def test_what_is_not_reported_stays_unknown():
    assert fabric_signals(COMPLETED) == {"fabric_waiting": 0}
    assert fabric_signals(COMPLETED, True) == {"fabric_waiting": 0, "fabric_unhealthy": 1}
    assert fabric_signals(None, mask=mask(DEGRADED_BW="TRUE")) == {"fabric_unhealthy": 0, "fabric_degraded": 1}
    assert fabric_signals(None, False, 0) == fabric_signals(fabric.NO_FABRIC, True, 1, 2) == fabric_signals(27) == {}


@pytest.mark.parametrize("model", ["A100-SXM4-80GB", "A10G", "H100 PCIe", "H200 NVL", "L40S", "RTX PRO 6000", "GB10"])
def test_a_model_without_a_fabric_gives_nothing(model):
    assert fabric_signals(fabric.NOT_STARTED, model=f"NVIDIA {model}") == {}


@pytest.mark.parametrize("model", ["H100 80GB HBM3", "H20", "H800", "GH200 480GB", "B300 SXM6 AC", "GB200 NVL"])
def test_a_model_with_a_fabric_can_wait_for_it(model):
    assert fabric_signals(fabric.IN_PROGRESS, model=f"NVIDIA {model}") == {"fabric_waiting": 1}
