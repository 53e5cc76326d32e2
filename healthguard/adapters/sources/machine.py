"""This machine's GPUs, whoever made them."""

import shutil
import threading
from collections.abc import Callable

from healthguard.adapters.sources.nvml.probe import NvmlProbe
from healthguard.adapters.sources.probes import Probe, Reading, identity
from healthguard.model.report import Event, Gpu


def open_probe(on_xid: Callable[[Event], None] | None = None) -> Probe:
    """Starts nothing before the first `read`.

    With `on_xid`, NVML's Xid events are handed to it from a thread, and it must not block. That holds the GPUs open.
    """
    nvidia = NvmlProbe(on_xid)
    if program := shutil.which("amd-smi"):
        from healthguard.adapters.sources.amd_smi import AmdProbe

        return _BothMakers(nvidia, AmdProbe(program))
    return nvidia


class _BothMakers:
    """Reads both at once. While one cannot be read, its GPUs stay in the other's list, so they do not go missing."""

    def __init__(self, nvidia: Probe, amd: Probe) -> None:
        self._nvidia, self._amd = nvidia, amd
        self._known: dict[str, list[Gpu]] = {"nvidia": [], "amd": []}

    def read(self, timeout: float) -> Reading:
        readings: dict[str, Reading] = {}
        thread = threading.Thread(target=lambda: readings.update(amd=self._amd.read(timeout)), daemon=True)
        thread.start()
        nvidia = self._nvidia.read(timeout)
        thread.join()
        amd = readings.get("amd", Reading(trouble="amd-smi could not be started"))
        first, second = self._listed("nvidia", nvidia), self._listed("amd", amd)
        for gpu in second if first else ():
            # Each maker counts from 0.
            gpu.index = None if gpu.uuid or gpu.pci else len(first) + (gpu.index or 0)
        answered = bool(nvidia.gpus or amd.gpus) or (not first and not second and [] in (nvidia.gpus, amd.gpus))
        troubles = [
            part.trouble for part, has in ((nvidia, first), (amd, second)) if part.trouble and (has or not answered)
        ]
        hangs = [part.hung for part in (nvidia, amd) if part.hung is not None]
        return Reading(
            gpus=first + second if answered else None,
            versions=nvidia.versions if first else amd.versions,
            hung=any(hangs) if hangs else None,
            trouble="; ".join(troubles) or None,
            events=nvidia.events + amd.events,
        )

    def close(self) -> None:
        self._nvidia.close()
        self._amd.close()

    def _listed(self, maker: str, reading: Reading) -> list[Gpu]:
        if reading.gpus is None:
            return [identity(gpu) for gpu in self._known[maker]]
        self._known[maker] = [identity(gpu) for gpu in reading.gpus]
        return reading.gpus
