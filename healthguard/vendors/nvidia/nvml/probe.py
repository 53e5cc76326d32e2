"""Reads NVIDIA GPUs through a child process, and outlives whatever happens to it.

There is never more than one child: one that cannot be killed gets no successor until it has gone.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from healthguard.model.report import Event
from healthguard.vendors.nvidia.nvml.known_gpus import Roster
from healthguard.vendors.nvidia.nvml.process import Answer, Child
from healthguard.vendors.nvidia.nvml.watch import Watch
from healthguard.vendors.probes import PATIENCE, Reading, Retry, overdue

_DRIVER_NOT_LOADED, _LIBRARY_NOT_FOUND = 9, 12
_RECOVERY_ACTION_XID = 154
_READINGS_PER_CHILD = 1000
"""Bounds whatever the library leaks each time that it is started and shut down."""


class NvmlProbe:
    def __init__(self, on_xid: Callable[[Event], None] | None = None, patience: float = PATIENCE) -> None:
        """`on_xid` is called from a thread that also gathers the readings, so it must not block."""
        self._on_xid, self._patience = on_xid, patience
        self._turn = threading.Lock()
        self._changed = threading.Condition()
        self._child: Child | None = None
        self._roster, self._watch, self._retry = Roster(), Watch(), Retry()
        self._watching = False
        self._hung: bool | None = None
        self._error = ""
        self._suspects: list[int] = []
        """GPUs at which a child hung or crashed. They are read last."""

    def read(self, timeout: float) -> Reading:
        deadline = time.monotonic() + timeout
        if not self._turn.acquire(timeout=max(timeout, 0)):
            return Reading(hung=self._hung, error="NVML is busy with another reading")
        try:
            with self._changed:
                return self._read(deadline, timeout)
        except (OSError, RuntimeError) as error:
            return Reading(hung=self._hung, error=f"the NVML reader could not be started: {error}")
        finally:
            self._turn.release()

    def close(self) -> None:
        with self._changed:
            if self._child:
                self._child.answer = None
            self._end_child(wait=5)
            self._watch, self._retry = Watch(), Retry()
            self._changed.notify_all()

    def _read(self, deadline: float, timeout: float) -> Reading:
        late = None
        if (child := self._child) and (earlier := child.answer):
            self._wait(child, earlier, min(deadline, earlier.asked + self._patience))
            if child.answer is not earlier:
                return Reading(hung=self._hung, error="NVML was closed during the reading")
            age = time.monotonic() - earlier.asked
            if earlier.done and not earlier.error_code:
                late = earlier if age < 2 * self._patience else None
            elif earlier.done or child.ended or age >= self._patience:
                self._suspect(earlier)
                self._end_child()
            else:
                return self._unanswered(earlier, timeout)
            child.answer = None
        if not self._retry.due():
            return Reading(hung=self._hung, error=self._error)
        child = self._living_child()
        if child is None:
            self._hung = True
            return Reading(hung=True, error="the NVML reader is stuck in the driver and cannot be ended")
        answer = child.ask(self._suspects)
        self._wait(child, answer, deadline)
        if child.answer is not answer:
            return Reading(hung=self._hung, error="NVML was closed during the reading")
        if answer.done or child.ended:
            child.answer = None
            return self._succeeded(answer) if answer.done and not answer.error_code else self._failed(child, answer)
        if late:
            return overdue(self._succeeded(late))
        return self._reading(answer, self._unanswered(answer, timeout).error)

    def _wait(self, child: Child, answer: Answer, until: float) -> None:
        self._changed.wait_for(lambda: answer.done or child.ended, until - time.monotonic())

    def _living_child(self) -> Child | None:
        child = self._child
        if child and (child.ended or (child.readings >= _READINGS_PER_CHILD and not self._watching)):
            self._end_child()
            if self._child:
                return None
        self._child = self._child or Child(self._changed, self._take_xid)
        return self._child

    def _end_child(self, wait: float = 0.5) -> None:
        self._watching = False
        if self._child and self._child.kill(wait):
            self._child = None

    def _suspect(self, answer: Answer) -> None:
        if answer.at is not None:
            self._suspects = [*(index for index in self._suspects if index != answer.at), answer.at]

    def _unanswered(self, answer: Answer, timeout: float) -> Reading:
        waited = time.monotonic() - answer.asked
        # A caller that spent its time waiting for its turn has not seen a hang.
        if waited >= timeout / 2:
            self._hung = True
        where = "" if answer.at is None else f" about GPU {answer.at}"
        return Reading(hung=self._hung, error=f"NVML has not answered{where} for {waited:.0f} s")

    def _failed(self, child: Child, answer: Answer) -> Reading:
        """The child goes too: only a new process loads the library that a new driver brings."""
        self._end_child()
        self._suspect(answer)
        if not answer.done:
            self._error = f"the NVML reader crashed with status {child.status}"
        elif answer.error_code == _LIBRARY_NOT_FOUND:
            self._error = "NVML is not installed: libnvidia-ml.so.1 was not found"
        else:
            self._error = f"NVML cannot be used: {answer.error}"
        if answer.done and (self._hung or answer.error_code != _LIBRARY_NOT_FOUND):
            self._hung = False
        if answer.error_code == _DRIVER_NOT_LOADED:
            self._roster.driver_unloaded()
        if not answer.gpus:
            self._retry.failed()
        return self._reading(answer, self._error)

    def _succeeded(self, answer: Answer) -> Reading:
        self._hung, self._retry = False, Retry()
        reading = self._reading(answer, None)
        if self._on_xid and self._child:
            self._watching = self._watch.wanted(reading.gpus or [])
            self._child.watch(self._watching)
        return reading

    def _reading(self, answer: Answer, error: str | None) -> Reading:
        if answer.count is None or (error and not answer.gpus):
            return Reading(hung=self._hung, error=error)
        events = self._roster.driver_seen(answer.versions.get("driver"))
        if events:
            self._watch = Watch()
        return Reading(self._roster.complete(answer.count, answer.gpus), answer.versions, self._hung, error, events)

    def _take_xid(self, xid: Event) -> None:
        # Without its text, a call for a recovery looks the same as its withdrawal. `reset_required` tells them apart.
        if xid.code == _RECOVERY_ACTION_XID or not self._on_xid:
            return
        with self._changed:
            xid.pci = self._roster.pci_of(xid.uuid)
            if not self._watch.may_go_on(xid) and self._child and self._watching:
                self._watching = False
                self._child.watch(False)
        with suppress(Exception):
            self._on_xid(xid)
