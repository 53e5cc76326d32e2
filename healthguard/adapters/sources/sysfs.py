"""Reads this machine's InfiniBand and RoCE ports from sysfs, and finds the adapter nearest to each GPU.

Reading a counter asks the adapter's firmware, which can block, or refuse and log a kernel error each time. Devices can
come and go at any moment, so a value that cannot be read is unknown.
"""

import os
import re
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from healthguard.adapters.formats.port_counters import PortCounter, port_signals
from healthguard.adapters.sources.ignored_devices import IgnoredDevices
from healthguard.model.report import Port, Report
from healthguard.model.text import plural
from healthguard.vendors.ignored import IGNORED
from healthguard.vendors.readings import words

_NUMBER = re.compile(r"[0-9]{1,20}(?:\.[0-9]+)?(?=$|[: ])")
_PCI_ANCESTOR = re.compile(r"pci[0-9a-f]{4,}:[0-9a-f]{2}|[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_LINK_LAYERS = ("infiniband", "ethernet")
# On the host, a virtual function links to its parent and a sub-function has a number. In a VM, neither shows.
_VIRTUAL_FUNCTION_FILES = ("device/physfn", "device/sfnum")

SLOW_FILE = 2.0
ADAPTER_TIMEOUT = 4.0
FIRST_PAUSE, LONGEST_PAUSE = 60.0, 3600.0


class _Pause(NamedTuple):
    until: float
    length: float
    cause: str


class _Adapter:
    """Reads one adapter in a thread of its own. A file that fails or is slow is left for twice as long each time."""

    def __init__(self, path: str, clock: Callable[[], float]) -> None:
        self._path, self._name, self._clock = path, os.path.basename(path), clock
        self._pauses: dict[str, _Pause] = {}
        self._thread: threading.Thread | None = None
        self._numbers: list[str] = []
        self._unclaimed: SimpleQueue[list[Port]] = SimpleQueue()

    def start(self, numbers: list[str]) -> threading.Thread | None:
        """None while an earlier reading is still blocked."""
        self._numbers = numbers
        if self._is_reading():
            return None
        self._thread = threading.Thread(target=self._read, args=[numbers], name=self._name, daemon=True)
        self._thread.start()
        return self._thread

    def take(self) -> list[Port]:
        """The latest reading that has not been taken. Without one, the ports have no signals."""
        ports = [Port(f"{self._name}/{number}") for number in self._numbers]
        while not self._unclaimed.empty():
            ports = self._unclaimed.get()
        return ports

    def error(self) -> str | None:
        if self._is_reading():
            return "does not answer"
        if not (files := sorted(self._pauses.copy().items())):
            return None
        more = f" and {plural(len(files) - 1, 'other file')}" if files[1:] else ""
        return f"{files[0][0]} ({files[0][1].cause}){more} will be read less often, down to once an hour"

    def _is_reading(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _read(self, numbers: list[str]) -> None:
        if numbers:
            model = words(self._text("board_id")) or words(self._text("hca_type"))
            firmware = words(self._text("fw_ver"))
            self._unclaimed.put([self._port(number, model, firmware) for number in numbers])

    def _port(self, number: str, model: str | None, firmware: str | None) -> Port:
        def read(counter: PortCounter) -> float | None:
            found = _NUMBER.match(self._text(f"ports/{number}/{counter.file}"))
            return float(found[0]) * counter.file_scale if found else None

        name, layer = f"{self._name}/{number}", self._text(f"ports/{number}/link_layer").lower()
        return Port(name, port_signals(read), model, layer if layer in _LINK_LAYERS else None, firmware)

    def _text(self, file: str) -> str:
        began, pause = self._clock(), self._pauses.get(file)
        if pause and began < pause.until:
            return ""
        text, cause = "", None
        try:
            text = _read(f"{self._path}/{file}")
        except FileNotFoundError:
            # Many adapters lack some of the files, and looking for one asks no firmware.
            pass
        except OSError as error:
            cause = error.strerror
        if self._clock() - began >= SLOW_FILE:
            cause = "slow to read"
        elif text.startswith("N/A") and "counters/" in file:
            cause = "not available"
        if cause:
            length = min(2 * pause.length, LONGEST_PAUSE) if pause else FIRST_PAUSE
            self._pauses[file] = _Pause(self._clock() + length, length, cause)
        else:
            self._pauses.pop(file, None)
        return text


class PortReader:
    """Reads all ports again and again. An adapter that blocks delays no other. Only one thread may call it."""

    def __init__(
        self,
        root: Path = Path("/sys"),
        ignored: IgnoredDevices | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._folder, self._ignored, self._clock = f"{root}/class/infiniband", ignored or IgnoredDevices(), clock
        self._adapters: dict[str, _Adapter] = {}

    def read(self, timeout: float = ADAPTER_TIMEOUT) -> list[Port] | None:
        """None if the infiniband class is missing or unreadable. Virtual functions and sub-functions are left out."""
        folder, deadline = self._folder, time.monotonic() + timeout
        if (names := _listed(folder)) is None:
            return None
        self._adapters = {
            name: self._adapters.get(name) or _Adapter(f"{folder}/{name}", self._clock)
            for name in names
            if not any(os.path.lexists(f"{folder}/{name}/{file}") for file in _VIRTUAL_FUNCTION_FILES)
        }
        threads = []
        for name, adapter in self._adapters.items():
            numbers = _listed(f"{folder}/{name}/ports") or []
            threads.append(adapter.start([number for number in numbers if not self._ignored.has_port(name, number)]))
        for thread in filter(None, threads):
            thread.join(deadline - time.monotonic())
        # A virtual function that was removed before the test above has no folder now.
        present = [adapter for name, adapter in self._adapters.items() if os.path.exists(f"{folder}/{name}")]
        return self._ignored.ports([port for adapter in present for port in adapter.take()])

    def errors(self) -> dict[str, str | None]:
        """What is wrong with each adapter of the last reading."""
        return {name: adapter.error() for name, adapter in self._adapters.items()}


def add_nearest_nics(report: Report, root: Path = Path("/sys")) -> None:
    """Sets each GPU's `nic`. It reads sysfs only when the GPUs or adapters change, and never a file that can block."""
    ports = [port for port in report.ports or () if IGNORED not in port.signals]
    if report.gpus and ports:
        adapters = tuple(dict.fromkeys(port.name.partition("/")[0] for port in ports))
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
    try:
        numa = _read(f"{device}/numa_node")
    except OSError:
        numa = ""
    return set(filter(_PCI_ANCESTOR.fullmatch, above)), int(numa) if numa.isdecimal() else None


def _listed(folder: str) -> list[str] | None:
    try:
        return sorted(os.listdir(folder), key=lambda name: (len(name), name))
    except OSError:
        return None


def _read(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return file.read(256).decode(errors="replace").strip()
