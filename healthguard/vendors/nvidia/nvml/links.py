"""Reads a GPU's NVLinks, what they are connected to, and the GPU's state in the NVLink fabric."""

import time
from collections.abc import Mapping

from healthguard.vendors.nvidia.fabric import COMPLETED, fabric_signals
from healthguard.vendors.nvidia.nvml.calls import NO_SUCH_THING, NOT_SUPPORTED, Field, NvmlCalls, scaled, total

LINK_COUNT = 91
MAX_LINKS = 36
_STATE, _ACTIVE, _ASLEEP = 165, 1, 2
_SENT_KIB, _RECEIVED_KIB = (138, 2**32 - 1), (139, 2**32 - 1)
_ERROR_TOTALS = (38, 45, 52, 59)  # CRC of flits and of data, replays, recoveries
_COUNTERS_BY_LINK = (
    (161, 162, 163),  # replays, recoveries, CRC
    (214, 215, 219),  # from NVLink 5: failed recoveries, all recoveries, errors left after forward correction
)
_SUMS = {
    "nvlink_errors": (*_ERROR_TOTALS, 161, 162, 163, 215, 219),
    "nvlink_recoveries": (59, 162, 215),
    "nvlink_recovery_failures": (214,),
}


def nvlink_signals(call: NvmlCalls, handle: object, fields: Mapping[Field, float | None]) -> dict[str, float | None]:
    count = fields.get(LINK_COUNT, MAX_LINKS)
    links = range(min(int(count or 0), MAX_LINKS))
    up = _links_up(call, handle, links)
    if up is None:
        return {}
    found = call.fields(handle, [_SENT_KIB, _RECEIVED_KIB, *_ERROR_TOTALS])
    counts = [(field, found[field]) for field in _ERROR_TOTALS if field in found]
    for family in _COUNTERS_BY_LINK:
        if not counts:
            wanted = [(field, link) for field in family for link in links]
            answers = call.fields(handle, wanted)
            counts = [(field, answers[field, link]) for field, link in wanted if (field, link) in answers]
    sums = {name: total(*(value for field, value in counts if field in terms)) for name, terms in _SUMS.items()}
    return sums | {
        "nvlinks_up": up,
        "nvlink_sent": scaled(found.get(_SENT_KIB), 1024),
        "nvlink_received": scaled(found.get(_RECEIVED_KIB), 1024),
    }


def _links_up(call: NvmlCalls, handle: object, links: range) -> float | None:
    """A link that sleeps to save power is up."""
    states = list(call.fields(handle, [(_STATE, link) for link in links]).values())
    if not states:
        for link in links:
            state = call("DeviceGetNvLinkState", handle, link)
            if call.last_error not in NO_SUCH_THING:
                states.append(state)
    return total(*(None if state is None else state in (_ACTIVE, _ASLEEP) for state in states))


def fabric(call: NvmlCalls, handle: object, model: str | None) -> dict[str, float]:
    info = (
        call.filled("DeviceGetGpuFabricInfoV", handle, "c_nvmlGpuFabricInfo_v3_t")
        or call.filled("DeviceGetGpuFabricInfoV", handle, "c_nvmlGpuFabricInfo_v2_t")
        or call.filled("DeviceGetGpuFabricInfo", handle, "c_nvmlGpuFabricInfo_t")
    )
    if info is None or (info.state == COMPLETED and info.status == NOT_SUPPORTED):
        return {}
    mask, summary = getattr(info, "healthMask", 0), getattr(info, "healthSummary", 0)
    return fabric_signals(info.state, info.status != 0, mask, summary, model)


NVSWITCH = "nvswitch"
KEEP_FOR = 600.0
_SWITCH_TYPE = 2
_LAST_DEVICE = 31
"""A far end that is not on this machine's PCI bus may have an address of all ones."""


class NvlinkPeers:
    """Caches what is at the other end of each GPU's NVLinks, because reading it takes two calls for each link."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[float, float, list[str] | None]] = {}

    def of(self, handle: object, uuid: str | None, links_up: float | None) -> list[str] | None:
        """PCI addresses, and `nvswitch`. They are read again when the number of active links changes."""
        if not uuid or not links_up:
            return None
        now, known = time.monotonic(), self._known.get(uuid)
        if known is None or known[0] != links_up or now - known[1] > KEEP_FOR:
            known = self._known[uuid] = links_up, now, _read_peers(handle)
        return known[2]


def _read_peers(handle: object) -> list[str] | None:
    call, peers = NvmlCalls(), set()
    for link in range(MAX_LINKS):
        if call("DeviceGetNvLinkRemoteDeviceType", handle, link) == _SWITCH_TYPE:
            peers.add(NVSWITCH)
        elif (pci := call("DeviceGetNvLinkRemotePciInfo", handle, link)) and pci.device <= _LAST_DEVICE:
            peers.add(f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}")
    return sorted(peers) or None
