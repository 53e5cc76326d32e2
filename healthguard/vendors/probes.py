"""The contract between the agent and what reads its machine's GPUs, and what the readers have in common."""

import time
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from healthguard.model.report import Event, Gpu

KILL_AFTER = 60.0
"""Seconds that a reading may go on after its caller has stopped waiting, before its process is killed."""


class GpuReading(Struct, omit_defaults=True):
    gpus: list[Gpu] | None = None
    """None says nothing about the GPUs. A list is all that the driver has."""
    versions: dict[str, str] = {}
    hung: bool | None = None
    """Whether the driver's library has stopped answering. None where there is none."""
    error: str | None = None
    """Why there is nothing to say about the GPUs, or about some of them."""
    events: list[Event] = []
    """What was noticed since the last reading, such as a driver reload. They have no ids."""


class GpuProbe(Protocol):
    def read(self, timeout: float) -> GpuReading:
        """Safe to call from several threads. It never raises, and never takes much longer than the time-out."""

    def close(self) -> None:
        """Lets go of the driver. A later `read` starts afresh."""


class ProbeBackoff:
    """Spaces out attempts that keep failing: by half as long as they have failed, and a minute at most."""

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
    """The GPU with nothing said about its state."""
    return replace(gpu, signals={}, processes=None, mig=None)


def without_usage(reading: GpuReading) -> GpuReading:
    """A reading that was begun for an earlier caller. It must not pass for proof that a job left something behind."""
    for gpu in reading.gpus or ():
        gpu.processes = gpu.mig = None
        gpu.signals = {name: value for name, value in gpu.signals.items() if name not in ("processes", "memory_used")}
    return reading
