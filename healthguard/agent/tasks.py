"""Runs the repair step or active check that a live reply names: one at a time, and each at most once.

A task that was cut short through no fault of the hardware has no outcome, since a failure sends a node up the ladder.
"""

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import msgspec

from healthguard.agent import steps
from healthguard.agent.commands import Runner, kill_group
from healthguard.agent.driver import Driver
from healthguard.agent.logs import ThreadSupervisor, log
from healthguard.agent.settings import Settings, Step
from healthguard.agent.task_log import Begun, TaskLog, birth
from healthguard.model.directive import DIRECTIVE_VERSION
from healthguard.model.repairs import REBOOT, RESET, Offers, Outcome, Purpose, Task
from healthguard.model.report import Gpu
from healthguard.model.text import one_line
from healthguard.vendors.nvidia.dcgmi import Verdict

GOING_DOWN = 3.0
"""A shutdown may end a command before it signals the agent. So long, a failure that looks like one is held back."""
_MAX_ID = 128
_ORPHAN_LOOKS = 0.2


class _Order(msgspec.Struct):
    """The part of a directive that concerns tasks."""

    version: int = DIRECTIVE_VERSION
    mode: str = "observe"
    task: Task | None = None


class Tasks:
    def __init__(
        self,
        settings: Settings,
        boot_id: str,
        driver: Driver,
        read_gpus: Callable[[], list[Gpu] | None],
        ended: Callable[[], None],
    ) -> None:
        self.offers = Offers(tuple(one.name for one in settings.repairs), tuple(one.name for one in settings.verify))
        self._steps = {(Purpose.REPAIR, step.name): step for step in settings.repairs}
        self._steps |= {(Purpose.CHECK, step.name): step for step in settings.verify}
        self._boot_id, self._driver, self._read_gpus, self._ended = boot_id, driver, read_gpus, ended
        self._book, self._runner = TaskLog(settings.folder), Runner()
        self._lock = threading.Lock()
        self._closed, self._called_off = threading.Event(), threading.Event()
        self._named: str | None = None
        self._current: Begun | None = None

    @property
    def busy(self) -> bool:
        return self._current is not None

    def start(self) -> None:
        last = next(reversed(self._book.entries.values()), None)
        if last and not last.over and last.boot_id == self._boot_id:
            self._begin(last, partial(self._recover, last))

    def outcome(self) -> Outcome | None:
        entry = self._book.entries.get(self._named or "")
        return entry.outcome if entry else None

    def direct(self, reply: bytes) -> None:
        """Takes the controller's reply to a report. It never waits for a command or the disk."""
        try:
            order = msgspec.json.decode(reply, type=_Order)
        except (ValueError, RecursionError):
            return
        task = order.task if order.version == DIRECTIVE_VERSION and order.mode == "enforce" else None
        if task and not 0 < len(task.id) <= _MAX_ID:
            task = None
        with self._lock:
            before, self._named = self._named, task.id if task else None
            if self._current:
                if self._current.id != self._named:
                    self._call_off()
            elif task and task.id not in self._book.entries and task.boot_id in (self._boot_id, None):
                entry = Begun(task.id, task.purpose, one_line(task.name, _MAX_ID), self._boot_id)
                self._begin(entry, partial(self._carry_out, task, entry))
        if self._named != before and self.outcome():
            self._ended()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._call_off()

    def _call_off(self) -> None:
        """Half a repair is worse than a whole one, so only a check is stopped."""
        if self._current and self._current.purpose is Purpose.CHECK:
            self._called_off.set()
            self._runner.kill()

    def _begin(self, entry: Begun, work: Callable[[], None]) -> None:
        def run() -> None:
            if not ThreadSupervisor(f"running '{entry.name}'").call(work):
                self._finish(entry, Verdict(False, "the agent had an internal error; see its log"))
            with self._lock:
                self._current = None
            self._ended()

        self._called_off.clear()
        self._current = entry
        try:
            threading.Thread(target=run, name="task", daemon=True).start()
        except RuntimeError:
            self._current = None
            raise

    def _carry_out(self, task: Task, entry: Begun) -> None:
        try:
            step = self._step_for(task)
            calls = steps.plan(step, task, self._read_gpus() or [], self._driver.known())
            with self._driver.strained(), self._driver.let_go() if _is(entry, RESET) else nullcontext():
                if self._closed.is_set() or self._called_off.is_set() or self._named != task.id:
                    return
                if error := self._book.write(entry):
                    raise steps.Refusal(error)
                log.info("%s '%s' starts", entry.purpose, entry.name)
                verdict = self._run(step, calls, entry)
        except steps.Refusal as refusal:
            verdict = Verdict(False, f"not run: {refusal}")
        # If this is no shutdown, the next agent finds the task unfinished.
        if not self._closed.is_set() or (verdict and verdict.ok):
            self._finish(entry, verdict)

    def _step_for(self, task: Task) -> Step:
        if not (step := self._steps.get((task.purpose, task.name))):
            key = "repairs" if task.purpose is Purpose.REPAIR else "verify"
            raise steps.Refusal(f"'{one_line(task.name, _MAX_ID)}' is not listed under '{key}' in the agent's settings")
        if task.boot_id is None:
            raise steps.Refusal("the task names no boot")
        if self._book.damaged:
            raise steps.Refusal("the agent's record of tasks was damaged, so this one may have run already")
        return step

    def _run(self, step: Step, calls: list[steps.Call], entry: Begun) -> Verdict | None:
        def started(pid: int) -> None:
            if self._called_off.is_set():
                self._runner.kill()
            entry.process, entry.deadline = (pid, birth(pid) or ""), time.monotonic() + step.timeout
            self._book.write(entry)

        notes = []
        for call in calls:
            if self._closed.is_set() or self._called_off.is_set():
                return None
            ended = self._runner.run(call.command, step.timeout, call.env, steps.output_wanted(step), started)
            ok, note = steps.judge(step, ended)
            notes.append(f"{call.gpu}: {note}" if call.gpu and note else note)
            if ok:
                continue
            if self._called_off.is_set() or (_is(entry, REBOOT) and (ended.signalled or ended.how == "timeout")):
                return None
            if ended.signalled or _is(entry, REBOOT):
                self._closed.wait(GOING_DOWN)
            return Verdict(False, notes[-1])
        return Verdict(True, "; ".join(filter(None, notes)))

    def _recover(self, entry: Begun) -> None:
        """Sees off the command of an earlier agent of this boot, so that nothing is run on top of it."""
        pid, born = entry.process or (0, "")
        with self._driver.strained(), self._driver.let_go() if _is(entry, RESET) else nullcontext():
            while born and birth(pid) == born:
                if entry.purpose is Purpose.CHECK or time.monotonic() >= entry.deadline:
                    kill_group(pid)
                    break
                if self._closed.wait(_ORPHAN_LOOKS):
                    return
        self._finish(entry, None if _is(entry, REBOOT) else Verdict(False, "interrupted by a restart of the agent"))

    def _finish(self, entry: Begun, verdict: Verdict | None) -> None:
        outcome = Outcome(entry.id, verdict.ok, one_line(verdict.note, 2000)) if verdict else None
        self._book.write(msgspec.structs.replace(entry, over=True, process=None, outcome=outcome))
        how = f"{'succeeded' if outcome.ok else 'failed'}: {outcome.note}" if outcome else "ended without an outcome"
        log.info("%s '%s' %s", entry.purpose, entry.name, how.removesuffix(": "))


def _is(entry: Begun, repair: str) -> bool:
    return entry.purpose is Purpose.REPAIR and entry.name == repair
