"""Looks at Fabric Manager, the service that sets up a host's NVSwitches. NVML does not show when it dies.

It does not run on a GB200 tray, in a VM whose switches belong to its host, or on a host without switches.
"""

import re
import time
from collections.abc import Callable

from healthguard.vendors.host import Host, HostProcess
from healthguard.vendors.probes import GpuReading

SIGNAL = "fabric_manager_down"
STAYED = 300.0
"""Where it has nothing to do, it starts and soon exits. One that has run for this long belongs on the host."""
SEARCH_GAP = 30.0

_NAMES = ("nv-fabricmanager",)
_SWITCHES = "proc/driver/nvidia-nvswitch/devices"
_CONFIG = "/usr/share/nvidia/nvswitch/fabricmanager.cfg"
_CONFIG_ARGUMENT = re.compile(r"\0(?:-c\0?|--config[\0=])(/[^\0]+)")
_MODE = re.compile(r"^[\s\ufeff]*(?:SHARED_)?FABRIC_MODE[ \t]*=[ \t]*([0-9]+)", re.MULTILINE)


class FabricManagerWatch:
    def __init__(self, host: Host, clock: Callable[[], float] = time.monotonic) -> None:
        self._host, self._clock = host, clock
        self._process: HostProcess | None = None
        self._has_stayed = False
        self._search_at = float("-inf")

    def annotate(self, reading: GpuReading) -> None:
        """Sets `fabric_manager_down` where that can be known, and lowers `fabric_waiting` where waiting is normal."""
        if not reading.gpus:
            # It is stopped for as long as the driver is away.
            return
        gpus, host = reading.gpus, self._host
        waiting = [gpu for gpu in gpus if gpu.signals.get("fabric_waiting")]
        # From the B200 on, the switches are not on the PCI bus, and the driver does not list them.
        has_switches = any("nvlinks_up" in gpu.signals for gpu in gpus) and bool(host.listed(_SWITCHES))
        uses_switches = any("nvswitch" in (gpu.nvlink_peers or ()) for gpu in gpus)
        if (has_switches or uses_switches or waiting or self._has_stayed) and host.shows_processes():
            if process := self._find(has_switches or self._has_stayed):
                self._has_stayed |= process.age >= STAYED
                reading.signals[SIGNAL] = 0
            elif has_switches or self._has_stayed:
                reading.signals[SIGNAL] = 1
                reading.notes[SIGNAL] = "the host has NVSwitches, and no nv-fabricmanager process"
        if waiting and self._waits_for_partitions():
            for gpu in waiting:
                gpu.signals["fabric_waiting"] = 0.0

    def _find(self, belongs: bool) -> HostProcess | None:
        """A search reads a file of each process. So it is repeated at once only where no result means a fault."""
        self._process = self._process and self._host.process(self._process.pid, _NAMES)
        if not self._process and (belongs or self._clock() >= self._search_at):
            self._process = next(self._host.processes(_NAMES), None)
            if not self._process:
                self._search_at = self._clock() + SEARCH_GAP
        return self._process

    def _waits_for_partitions(self) -> bool:
        """In the modes for virtual machines, a GPU joins the fabric only when its partition is activated."""
        paths = [_CONFIG[1:]]
        if self._process:
            at = f"proc/{self._process.pid}"
            found = _CONFIG_ARGUMENT.search(self._host.text(f"{at}/cmdline"))
            config = found[1] if found else _CONFIG
            # It may run in another container.
            paths = [f"{at}/root{config}", config.lstrip("/")]
        text = next(filter(None, (self._host.text(path, 2**17) for path in paths)), "")
        return any(int(mode) for mode in _MODE.findall(text))
