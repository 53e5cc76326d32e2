"""What is at the other end of a GPU's NVLinks. That takes two calls for each link, so it is asked rarely."""

import time

from healthguard.vendors.nvidia.nvml.calls import Calls
from healthguard.vendors.nvidia.nvml.links import MAX_LINKS

NVSWITCH = "nvswitch"
KEEP_FOR = 600.0
_SWITCH_TYPE = 2
_LAST_DEVICE = 31
"""A far end that is not on this machine's PCI bus may have an address of all ones."""


class Peers:
    def __init__(self) -> None:
        self._known: dict[str, tuple[float, float, list[str] | None]] = {}

    def of(self, handle: object, uuid: str | None, links_up: float | None) -> list[str] | None:
        """PCI addresses, and `nvswitch`. They are read again when the number of active links changes."""
        if not uuid or not links_up:
            return None
        now, known = time.monotonic(), self._known.get(uuid)
        if known is None or known[0] != links_up or now - known[1] > KEEP_FOR:
            known = self._known[uuid] = links_up, now, _read(handle)
        return known[2]


def _read(handle: object) -> list[str] | None:
    call, peers = Calls(), set()
    for link in range(MAX_LINKS):
        if call("DeviceGetNvLinkRemoteDeviceType", handle, link) == _SWITCH_TYPE:
            peers.add(NVSWITCH)
        elif (pci := call("DeviceGetNvLinkRemotePciInfo", handle, link)) and pci.device <= _LAST_DEVICE:
            peers.add(f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}")
    return sorted(peers) or None
