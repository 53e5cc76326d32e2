"""What the agent needs from a reader of this machine's GPUs, and the helpers that such readers share."""

import time
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from healthguard.model.report import Event, Gpu

KILL_AFTER = 60.0
"""Seconds that a reading may go on after its caller has stopped waiting, before its process is killed."""


class GpuReading(Struct, omit_defaults=True):
    gpus: list[Gpu] | None = None
    """None means that the GPUs are unknown. A list holds all the GPUs that the driver has."""
    versions: dict[str, str] = {}
    hung: bool | None = None
    """Whether the driver's library has stopped answering. None if it is not installed."""
    error: str | None = None
    """Why some or all of the GPUs could not be read."""
    events: list[Event] = []
    """What was noticed since the last reading, such as a driver reload. They have no ids."""


class GpuProbe(Protocol):
    def read(self, timeout: float) -> GpuReading:
        """Safe to call from several threads. It never raises, and never takes much longer than the time-out."""

    def close(self) -> None:
        """Closes the driver. A later `read` opens it again."""


class ProbeBackoff:
    """Spaces out attempts that keep failing. It waits half as long as they have been failing, and at most a minute."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._next = float("-inf")

    def due(self) -> bool:
        return time.monotonic() >= self._next

    def failed(self) -> None:
        now = time.monotonic()
        self._since = now if self._since is None else self._since
        self._next = now + min((now - self._since) / 2, 60)


def without_state(gpu: Gpu) -> Gpu:
    """A copy of the GPU that holds only its identity."""
    return replace(gpu, signals={}, processes=None, mig=None)


def without_usage(reading: GpuReading) -> GpuReading:
    """Removes processes and used memory from a reading that was started for an earlier caller.

    They may be from before a job ended, and must not be taken as proof that the job left something behind.
    """
    for gpu in reading.gpus or ():
        gpu.processes = gpu.mig = None
        gpu.signals = {name: value for name, value in gpu.signals.items() if name not in ("processes", "memory_used")}
    return reading
