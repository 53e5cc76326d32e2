"""Reads this machine's InfiniBand and RoCE ports from sysfs, and finds the adapter nearest to each GPU.

Reading a counter asks the adapter's firmware, and can block when the firmware is sick. Devices can come and go at any
moment, so a value that cannot be read is unknown.
"""

import os
import re
from collections import Counter
from functools import lru_cache
from pathlib import Path

from healthguard.adapters.formats.port_counters import PortCounter, port_signals
from healthguard.model.report import Port, Report
from healthguard.vendors.readings import words

_NUMBER = re.compile(r"[0-9]{1,20}(?:\.[0-9]+)?(?=$|[: ])")
_PCI_ANCESTOR = re.compile(r"pci[0-9a-f]{4,}:[0-9a-f]{2}|[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_LINK_LAYERS = ("infiniband", "ethernet")
# On the host, a virtual function links to its parent and a sub-function has a number. In a VM, neither shows.
_VIRTUAL_FUNCTION_FILES = ("device/physfn", "device/sfnum")


def read_ports(root: Path = Path("/sys")) -> list[Port] | None:
    """None if the infiniband class is missing or unreadable. Virtual functions and sub-functions are left out."""
    folder = f"{root}/class/infiniband"
    devices = _listed(folder)
    if devices is None:
        return None
    ports = []
    for device in devices:
        path = f"{folder}/{device}"
        if any(os.path.lexists(f"{path}/{file}") for file in _VIRTUAL_FUNCTION_FILES):
            continue
        model = words(_text(f"{path}/board_id")) or words(_text(f"{path}/hca_type"))
        firmware = words(_text(f"{path}/fw_ver"))
        numbers = _listed(f"{path}/ports") or []
        found = [_port(f"{device}/{number}", f"{path}/ports/{number}", model, firmware) for number in numbers]
        # A virtual function that was removed before the test above has no folder now.
        if os.path.exists(path):
            ports += found
    return ports


def _port(name: str, folder: str, model: str | None, firmware: str | None) -> Port:
    def read(counter: PortCounter) -> float | None:
        found = _NUMBER.match(_text(f"{folder}/{counter.file}"))
        return float(found[0]) * counter.file_scale if found else None

    layer = _text(f"{folder}/link_layer").lower()
    return Port(name, port_signals(read), model, layer if layer in _LINK_LAYERS else None, firmware)


def add_nearest_nics(report: Report, root: Path = Path("/sys")) -> None:
    """Sets each GPU's `nic`. It reads sysfs only when the GPUs or adapters change, and never a file that can block."""
    if report.gpus and report.ports:
        adapters = tuple(dict.fromkeys(port.name.partition("/")[0] for port in report.ports))
        nearest = _nearest(root, tuple(gpu.pci for gpu in report.gpus if gpu.pci), adapters)
        for gpu in report.gpus:
            gpu.nic = nearest.get(gpu.pci or "")


@lru_cache(maxsize=1)
def _nearest(root: Path, gpus: tuple[str, ...], adapters: tuple[str, ...]) -> dict[str, str]:
    """The nearest adapter shares the most PCI ancestors, and then the NUMA node. Equally near adapters take turns."""
    positions = {name: _pci_position(f"{root}/class/infiniband/{name}/device") for name in adapters}
    nearest: dict[str, str] = {}
    taken: Counter[str] = Counter()
    for pci in sorted(gpus):
        ancestors, numa = _pci_position(f"{root}/bus/pci/devices/{pci}.0")
        scores = {
            name: (len(ancestors & theirs), numa is not None and numa == their_numa)
            for name, (theirs, their_numa) in positions.items()
        }
        best = max(scores.values())
        equals = [name for name in adapters if scores[name] == best]
        # A virtual machine may show all devices on one bus, which says nothing of the real ones.
        if best[1] or best[0] > (len(equals) > 1):
            nearest[pci] = min(equals, key=taken.__getitem__)
            taken[nearest[pci]] += 1
    return nearest


def _pci_position(device: str) -> tuple[set[str], int | None]:
    """The root complex and the bridges above a device, and its NUMA node."""
    above = Path(os.path.realpath(device)).parent.parts
    numa = _text(f"{device}/numa_node")
    return set(filter(_PCI_ANCESTOR.fullmatch, above)), int(numa) if numa.isdecimal() else None


def _listed(folder: str) -> list[str] | None:
    try:
        return sorted(os.listdir(folder), key=lambda name: (len(name), name))
    except OSError:
        return None


def _text(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(256).decode(errors="replace").strip()
    except OSError:
        return ""
