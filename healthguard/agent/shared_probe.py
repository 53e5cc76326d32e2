"""The agent's one way to the GPUs' driver, which makes room for repairs and active checks."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from healthguard.model.report import Gpu
from healthguard.vendors.probes import GpuProbe, GpuReading, without_state

_MAX_KNOWN = 256


class SharedProbe:
    def __init__(self, probe: GpuProbe) -> None:
        self._probe = probe
        self._changed = threading.Condition()
        self._readers = 0
        self._paused = False
        self._task_changes = 0
        """Counts the starts and ends of tasks, so it is odd while one runs."""
        self._known: dict[str, Gpu] = {}

    def read(self, timeout: float) -> GpuReading:
        with self._changed:
            if self._paused:
                return GpuReading(error="paused for a reset")
            self._readers += 1
            task_changes = self._task_changes
        try:
            reading = self._probe.read(timeout)
        finally:
            with self._changed:
                self._readers -= 1
                self._changed.notify_all()
        with self._changed:
            for gpu in reading.gpus or ():
                if (name := gpu.pci or gpu.uuid) and (name in self._known or len(self._known) < _MAX_KNOWN):
                    self._known[name] = replace(without_state(gpu), index=None)
            if reading.hung and (task_changes % 2 or task_changes != self._task_changes):
                reading.hung = None
        return reading

    def known(self) -> list[Gpu]:
        """Each GPU that was ever read. Indices shift, so they have none."""
        with self._changed:
            return list(self._known.values())

    def close(self) -> None:
        self._probe.close()

    @contextmanager
    def task_running(self) -> Iterator[None]:
        """Meanwhile, a reading that is held up says nothing about the driver."""
        self._task_changes += 1
        try:
            yield
        finally:
            self._task_changes += 1

    @contextmanager
    def closed_for_reset(self) -> Iterator[None]:
        """Meanwhile, nothing of ours has the driver open."""
        try:
            with self._changed:
                self._paused = True
                self._changed.wait_for(lambda: not self._readers)
            self._probe.close()
            yield
        finally:
            self._paused = False
