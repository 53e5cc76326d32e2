"""What a probe can learn about its machine without a vendor's tool: the PCI devices and the processes.

In a container, sysfs still shows the host's devices and drivers. The processes may be hidden.
"""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

_NAME_LENGTH = 15
"""The kernel cuts a process's name to this length."""
_CONTAINER_FILES = (".dockerenv", "run/.containerenv", ".singularity.d")


class PciDevice(NamedTuple):
    address: str
    """Such as `0000:3b:00.0`."""
    kind: str
    """`DEVICE:CLASS` in hexadecimal, such as `2330:030200`."""
    driver: str | None
    """The driver that has it, or else the one that it is reserved for."""
    is_bound: bool
    is_boot_display: bool


class HostProcess(NamedTuple):
    pid: int
    name: str
    age: float


class Host:
    """It reads only files that cannot block, and never raises."""

    def __init__(self, root: Path = Path("/")) -> None:
        self.root = root

    def text(self, path: str, limit: int = 4096) -> str:
        """Empty if the file cannot be read."""
        try:
            with open(self.root / path, "rb", buffering=0) as file:
                return file.read(limit).decode(errors="replace").strip()
        except OSError:
            return ""

    def listed(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self.root / folder))
        except OSError:
            return []

    def has(self, path: str) -> bool:
        return os.path.lexists(self.root / path)

    def uptime(self) -> float:
        return float(self.text("proc/uptime").partition(" ")[0] or 0)

    def pci_devices(self, vendor: str) -> Iterator[PciDevice]:
        """Virtual functions of a device on this machine are left out."""
        for address in self.listed("sys/bus/pci/devices"):
            at = f"sys/bus/pci/devices/{address}"
            if self.text(f"{at}/vendor") != f"0x{vendor}" or self.has(f"{at}/physfn"):
                continue
            kind = f"{self.text(f'{at}/device')[2:]}:{self.text(f'{at}/class')[2:]}"
            if is_bound := self.has(f"{at}/driver"):
                driver = os.path.basename(os.path.realpath(self.root / at / "driver"))
            else:
                driver = self.text(f"{at}/driver_override").removeprefix("(null)")
            yield PciDevice(address, kind, driver or None, is_bound, self.text(f"{at}/boot_vga") == "1")

    def shows_processes(self) -> bool:
        """Whether all processes can be seen. A container's own PID namespace, or `hidepid`, hides the kernel's."""
        return self.process(2, ["kthreadd"]) is not None

    def is_container(self) -> bool:
        """Whether the libraries and device files here may differ from the host's."""
        return (
            "KUBERNETES_SERVICE_HOST" in os.environ
            or any(map(self.has, _CONTAINER_FILES))
            or not self.shows_processes()
        )

    def processes(self, names: Collection[str]) -> Iterator[HostProcess]:
        for pid in filter(str.isdecimal, self.listed("proc")):
            if process := self.process(int(pid), names):
                yield process

    def process(self, pid: int, names: Collection[str]) -> HostProcess | None:
        """The process, if it runs under one of these names."""
        head, _, tail = self.text(f"proc/{pid}/stat").rpartition(")")
        short, fields = head.partition("(")[2], tail.split()
        name = next((name for name in names if name[:_NAME_LENGTH] == short), None)
        if name is None or fields[0] == "Z":
            return None
        return HostProcess(pid, name, self.uptime() - int(fields[19]) / os.sysconf("SC_CLK_TCK"))
