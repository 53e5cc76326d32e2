"""Turns a GPU's state in the NVLink fabric into signals. NVML, nvidia-smi and DCGM all report it in NVML's terms.

The numbers are those of `NVML_GPU_FABRIC_*` in nvml.h.
"""

from healthguard.vendors.nvidia.models import may_have_fabric

NO_FABRIC, NOT_STARTED, IN_PROGRESS, COMPLETED = range(4)
"""The states of a GPU's registration with the fabric."""
HEALTHY, UNHEALTHY, LIMITED_CAPACITY = 1, 2, 3
"""The health summary. It is 0 where the driver has none."""
BANDWIDTH_DEGRADED, ROUTE_UNHEALTHY, MISCONFIGURED = 0x1, 0x10, 0x200
"""Health masks with one fault each."""

# The health mask is made of fields of several bits. In most, 0 is "not supported", 1 is true and 2 is false, so a
# healthy GPU's mask is not 0. The two fields for a recovery in progress are no faults: the summary judges them.
_BANDWIDTH, _ROUTE, _CONFIGURATION, _CAPACITY = 0x3, 0x30, 0xF00, 0x1C0000
_LINKS_DISABLED_BY_ADMIN = 0xC0000


def fabric_signals(
    state: int | None,
    failed: bool | None = None,
    mask: int | None = None,
    summary: int | None = None,
    model: str | None = None,
) -> dict[str, float]:
    """`fabric_waiting`, `fabric_unhealthy` and `fabric_degraded`, as far as they are known. None is "not reported".

    `failed` is whether a completed registration has another status than success. A GPU with no fabric gives nothing.
    """
    if state not in (None, NOT_STARTED, IN_PROGRESS, COMPLETED) or not may_have_fabric(model):
        return {}
    if state in (NOT_STARTED, IN_PROGRESS):
        # The status and the health mean nothing until registration is over.
        return {"fabric_waiting": 1.0}
    if state is None and not mask and not summary:
        return {}
    signals = {} if state is None else {"fabric_waiting": 0.0}
    bits = mask or 0
    if failed is not None or mask or summary:
        broken = summary == UNHEALTHY if summary else bits & _CONFIGURATION >= MISCONFIGURED
        signals["fabric_unhealthy"] = float(failed or broken or bits & _ROUTE == ROUTE_UNHEALTHY)
    if mask is not None or summary:
        limited = summary == LIMITED_CAPACITY and bits & _CAPACITY != _LINKS_DISABLED_BY_ADMIN
        signals["fabric_degraded"] = float(limited or bits & _BANDWIDTH == BANDWIDTH_DEGRADED)
    return signals
