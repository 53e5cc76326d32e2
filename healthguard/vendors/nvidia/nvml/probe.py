"""Reads NVIDIA GPUs through a child process, and survives a hang or a crash of that process.

There is never more than one child. If one cannot be killed, no other is started until it has gone.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from healthguard.model.events import EventClass
from healthguard.model.report import Event, Gpu
from healthguard.vendors.host import Host
from healthguard.vendors.nvidia.fabric_watch import FabricManagerWatch
from healthguard.vendors.nvidia.faults import xid_meaning
from healthguard.vendors.nvidia.nvml.known_gpus import KnownGpus
from healthguard.vendors.nvidia.nvml.process import NvmlChild, PartialReading
from healthguard.vendors.probes import KILL_AFTER, GpuReading, ProbeBackoff, ToolFailure, without_usage

_DRIVER_NOT_LOADED, _LIBRARY_NOT_FOUND = 9, 12
_FAILURES = {
    _LIBRARY_NOT_FOUND: ToolFailure.NOT_INSTALLED,
    _DRIVER_NOT_LOADED: ToolFailure.NO_DRIVER,
    18: ToolFailure.MISMATCH,
    # Too little power, an interrupt problem, a lost GPU, no GPU found, and an unknown error.
    **dict.fromkeys((8, 11, 15, 28, 999), ToolFailure.DRIVER_ERROR),
}
_RECOVERY_ACTION_XID = 154
_READINGS_PER_CHILD = 1000
"""The child is replaced after this many readings, which limits what NVML leaks at each start and shutdown."""
_NEEDS_REPAIR = ("lost", "reset_required", "remap_pending")


class XidWatchState:
    """Decides when to listen for NVML's Xids. Listening keeps the GPUs open, so it stops while a reset may be due."""

    def __init__(self) -> None:
        self._emptied: dict[str | None, bool] = {}
        """The GPUs that have had a fatal Xid, and whether each has been without processes since."""

    def keep_watching(self, xid: Event) -> bool:
        if xid_meaning(xid).event_class is EventClass.FATAL:
            self._emptied[xid.uuid] = False
        return not self._emptied

    def wanted(self, gpus: list[Gpu]) -> bool:
        """NVML does not report resets. A GPU that was empty and has work again is assumed to have been reset."""
        processes = {gpu.uuid: gpu.signals.get("processes") for gpu in gpus}
        for uuid, emptied in list(self._emptied.items()):
            if uuid not in processes or (emptied and processes[uuid]):
                del self._emptied[uuid]
            elif processes[uuid] == 0:
                self._emptied[uuid] = True
        return not self._emptied and not any(gpu.signals.get(name) for gpu in gpus for name in _NEEDS_REPAIR)


class NvmlProbe:
    """The `GpuProbe` for NVIDIA. It owns the child process, and replaces it when it hangs, crashes or gets old."""

    def __init__(self, on_xid: Callable[[Event], None] | None = None, kill_after: float = KILL_AFTER) -> None:
        """`on_xid` is called from a thread that also gathers the readings, so it must not block."""
        self._on_xid, self._kill_after = on_xid, kill_after
        self._reading_lock = threading.Lock()
        self._changed = threading.Condition()
        self._child: NvmlChild | None = None
        self._known_gpus, self._xid_watch, self._backoff = KnownGpus(), XidWatchState(), ProbeBackoff()
        self._watching = False
        self._hung: bool | None = None
        self._error = ""
        self._failure: ToolFailure | None = None
        self._skipped: Sequence[str] = ()
        self._fabric_manager = FabricManagerWatch(Host())
        self._suspects: list[int] = []
        """GPUs at which a child hung or crashed. They are read last."""

    def skip(self, patterns: Sequence[str]) -> None:
        self._skipped = patterns

    def read(self, timeout: float) -> GpuReading:
        deadline = time.monotonic() + timeout
        if not self._reading_lock.acquire(timeout=max(timeout, 0)):
            return GpuReading(hung=self._hung, error="NVML is busy with another reading")
        try:
            with self._changed:
                reading = self._read(deadline, timeout)
            self._fabric_manager.annotate(reading)
            return reading
        except (OSError, RuntimeError) as error:
            return GpuReading(hung=self._hung, error=f"the NVML reader could not be started: {error}")
        finally:
            self._reading_lock.release()

    def close(self) -> None:
        with self._changed:
            if self._child:
                self._child.partial = None
            self._end_child(wait=5)
            self._xid_watch, self._backoff = XidWatchState(), ProbeBackoff()
            self._changed.notify_all()

    def _read(self, deadline: float, timeout: float) -> GpuReading:
        late = None
        if (child := self._child) and (earlier := child.partial):
            self._wait(child, earlier, min(deadline, earlier.asked + self._kill_after))
            if child.partial is not earlier:
                return GpuReading(hung=self._hung, error="NVML was closed during the reading")
            age = time.monotonic() - earlier.asked
            if earlier.done and not earlier.error_code:
                late = earlier if age < 2 * self._kill_after else None
            elif earlier.done or child.ended or age >= self._kill_after:
                self._suspect(earlier)
                self._end_child()
            else:
                return self._unanswered(earlier, timeout)
            child.partial = None
        if not self._backoff.due():
            return GpuReading(hung=self._hung, error=self._error, failure=self._failure)
        child = self._living_child()
        if child is None:
            self._hung = True
            return GpuReading(hung=True, error="the NVML reader is stuck in the driver and cannot be ended")
        partial = child.ask(self._suspects, self._skipped)
        self._wait(child, partial, deadline)
        if child.partial is not partial:
            return GpuReading(hung=self._hung, error="NVML was closed during the reading")
        if partial.done or child.ended:
            child.partial = None
            return self._succeeded(partial) if partial.done and not partial.error_code else self._failed(child, partial)
        if late:
            return without_usage(self._succeeded(late))
        return self._reading(partial, self._unanswered(partial, timeout).error)

    def _wait(self, child: NvmlChild, partial: PartialReading, until: float) -> None:
        self._changed.wait_for(lambda: partial.done or child.ended, until - time.monotonic())

    def _living_child(self) -> NvmlChild | None:
        child = self._child
        if child and (child.ended or child.outdated or (child.readings >= _READINGS_PER_CHILD and not self._watching)):
            self._end_child()
            if self._child:
                return None
        self._child = self._child or NvmlChild(self._changed, self._take_xid)
        return self._child

    def _end_child(self, wait: float = 0.5) -> None:
        self._watching = False
        if self._child and self._child.kill(wait):
            self._child = None

    def _suspect(self, partial: PartialReading) -> None:
        if partial.at is not None:
            self._suspects = [*(index for index in self._suspects if index != partial.at), partial.at]

    def _unanswered(self, partial: PartialReading, timeout: float) -> GpuReading:
        waited = time.monotonic() - partial.asked
        # A caller that spent most of its time waiting for the lock has not seen a hang.
        if waited >= timeout / 2:
            self._hung = True
        where = "" if partial.at is None else f" about GPU {partial.at}"
        return GpuReading(hung=self._hung, error=f"NVML has not answered{where} for {waited:.0f} s")

    def _failed(self, child: NvmlChild, partial: PartialReading) -> GpuReading:
        """Ends the child too, because only a new process loads the library of a newly installed driver."""
        self._end_child()
        self._suspect(partial)
        if not partial.done:
            self._error = f"the NVML reader crashed with status {child.status}"
        elif partial.error_code == _LIBRARY_NOT_FOUND:
            self._error = "NVML is not installed: libnvidia-ml.so.1 was not found"
        else:
            self._error = f"NVML cannot be used: {partial.error}"
        if partial.done and (self._hung or partial.error_code != _LIBRARY_NOT_FOUND):
            self._hung = False
        if partial.error_code == _DRIVER_NOT_LOADED:
            self._known_gpus.driver_unloaded()
        if not partial.gpus:
            self._backoff.failed()
        self._failure = _FAILURES.get(partial.error_code)
        reading = self._reading(partial, self._error)
        reading.failure = self._failure
        return reading

    def _succeeded(self, partial: PartialReading) -> GpuReading:
        self._hung, self._backoff = False, ProbeBackoff()
        reading = self._reading(partial, None)
        if self._on_xid and self._child:
            self._watching = self._xid_watch.wanted(reading.gpus or [])
            self._child.watch(self._watching)
        return reading

    def _reading(self, partial: PartialReading, error: str | None) -> GpuReading:
        if partial.count is None or (error and not partial.gpus):
            return GpuReading(hung=self._hung, error=error)
        events = self._known_gpus.driver_seen(partial.versions.get("driver"))
        if events:
            self._xid_watch = XidWatchState()
        return GpuReading(
            self._known_gpus.complete(partial.count, partial.gpus), partial.versions, self._hung, error, events
        )

    def _take_xid(self, xid: Event) -> None:
        # NVML gives no text, so a request for a recovery looks the same as its withdrawal. The signal `reset_required`
        # is used instead.
        if xid.code == _RECOVERY_ACTION_XID or not self._on_xid:
            return
        with self._changed:
            xid.pci = self._known_gpus.pci_of(xid.uuid)
            if not self._xid_watch.keep_watching(xid) and self._child and self._watching:
                self._watching = False
                self._child.watch(False)
        with suppress(Exception):
            self._on_xid(xid)
