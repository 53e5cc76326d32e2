"""Runs the repair step or active check that the controller's reply names. A stored directive never starts one.

A task that is interrupted for a reason other than the hardware has no outcome. Reporting it as failed would make the
controller go on to the next repair step.
"""

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import msgspec

from healthguard.agent import steps
from healthguard.agent.commands import CommandRunner, kill_group
from healthguard.agent.logs import ThreadSupervisor, log
from healthguard.agent.settings import AgentOptions, StepOptions
from healthguard.agent.shared_probe import SharedProbe
from healthguard.agent.task_log import TaskLog, TaskRecord, start_time_of
from healthguard.model.directive import DIRECTIVE_VERSION
from healthguard.model.identifiers import same_boot
from healthguard.model.repairs import REBOOT, RESET, Offers, Purpose, StepResult, Task, TaskOutcome
from healthguard.model.report import Gpu
from healthguard.model.text import one_line

SHUTDOWN_WAIT = 3.0
"""A shutdown can kill a command before it signals the agent. So a failure that may be due to a shutdown is held back
for this many seconds.
"""
_MAX_ID = 128
_ORPHAN_POLL_INTERVAL = 0.2


class _TaskDirective(msgspec.Struct):
    """The part of a directive that concerns tasks."""

    version: int = DIRECTIVE_VERSION
    mode: str = "observe"
    task: Task | None = None


class TaskRunner:
    """Owns the running task and the task log. It runs one task at a time, and each task at most once."""

    def __init__(
        self,
        options: AgentOptions,
        boot_id: str,
        probe: SharedProbe,
        read_gpus: Callable[[], list[Gpu] | None],
        on_end: Callable[[], None],
    ) -> None:
        self.offers = Offers(tuple(one.name for one in options.repairs), tuple(one.name for one in options.verify))
        self._steps = {(Purpose.REPAIR, step.name): step for step in options.repairs}
        self._steps |= {(Purpose.CHECK, step.name): step for step in options.verify}
        self._boot_id, self._probe, self._read_gpus, self._on_end = boot_id, probe, read_gpus, on_end
        self._log, self._runner = TaskLog(options.folder), CommandRunner()
        self._lock = threading.Lock()
        self._closed, self._cancelled = threading.Event(), threading.Event()
        self._wanted_id: str | None = None
        self._current: TaskRecord | None = None

    def start(self) -> None:
        last = next(reversed(self._log.entries.values()), None)
        if last and not last.over and last.boot_id == self._boot_id:
            self._begin(last, partial(self._recover, last))

    def outcome(self) -> TaskOutcome | None:
        entry = self._log.entries.get(self._wanted_id or "")
        return entry.outcome if entry else None

    def direct(self, reply: bytes) -> None:
        """Takes the controller's reply to a report. It never waits for a command or the disk."""
        try:
            directive = msgspec.json.decode(reply, type=_TaskDirective)
        except (ValueError, RecursionError):
            return
        task = directive.task if directive.version == DIRECTIVE_VERSION and directive.mode == "enforce" else None
        if task and not 0 < len(task.id) <= _MAX_ID:
            task = None
        with self._lock:
            before, self._wanted_id = self._wanted_id, task.id if task else None
            if self._current:
                if self._current.id != self._wanted_id:
                    self._cancel_check()
            elif (
                task
                and task.id not in self._log.entries
                and (task.boot_id is None or same_boot(task.boot_id, self._boot_id))
            ):
                entry = TaskRecord(task.id, task.purpose, one_line(task.name, _MAX_ID), self._boot_id)
                self._begin(entry, partial(self._execute, task, entry))
        if self._wanted_id != before and self.outcome():
            self._on_end()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._cancel_check()

    def _cancel_check(self) -> None:
        """Only a check is stopped, because a repair that is stopped halfway can leave the node worse off."""
        if self._current and self._current.purpose is Purpose.CHECK:
            self._cancelled.set()
            self._runner.kill()

    def _begin(self, entry: TaskRecord, work: Callable[[], None]) -> None:
        def run() -> None:
            if not ThreadSupervisor(f"running '{entry.name}'").call(work):
                self._finish(entry, StepResult(False, "the agent had an internal error; see its log"))
            with self._lock:
                self._current = None
            self._on_end()

        self._cancelled.clear()
        self._current = entry
        try:
            threading.Thread(target=run, name="task", daemon=True).start()
        except RuntimeError:
            self._current = None
            raise

    def _execute(self, task: Task, entry: TaskRecord) -> None:
        try:
            step = self._step_for(task)
            calls = steps.plan(step, task, self._read_gpus() or [], self._probe.known())
            with (
                self._probe.task_running(),
                self._probe.closed_for_reset() if _is_repair(entry, RESET) else nullcontext(),
            ):
                if self._closed.is_set() or self._cancelled.is_set() or self._wanted_id != task.id:
                    return
                if error := self._log.write(entry):
                    raise steps.TaskRefused(error)
                log.info("%s '%s' starts", entry.purpose, entry.name)
                result = self._run(step, calls, entry)
        except steps.TaskRefused as refused:
            result = StepResult(False, f"not run: {refused}")
        # A failure while the agent stops is not recorded. If the node is not shutting down, the next agent finds the
        # task unfinished.
        if not self._closed.is_set() or (result and result.ok):
            self._finish(entry, result)

    def _step_for(self, task: Task) -> StepOptions:
        if not (step := self._steps.get((task.purpose, task.name))):
            key = "repairs" if task.purpose is Purpose.REPAIR else "verify"
            raise steps.TaskRefused(
                f"'{one_line(task.name, _MAX_ID)}' is not listed under '{key}' in the agent's settings"
            )
        if task.boot_id is None:
            raise steps.TaskRefused("the task names no boot")
        if self._log.damaged:
            raise steps.TaskRefused("the agent's record of tasks was damaged, so this one may have run already")
        return step

    def _run(self, step: StepOptions, calls: list[steps.StepCommand], entry: TaskRecord) -> StepResult | None:
        def started(pid: int) -> None:
            if self._cancelled.is_set():
                self._runner.kill()
            entry.process, entry.deadline = (pid, start_time_of(pid) or ""), time.monotonic() + step.timeout
            self._log.write(entry)

        notes = []
        for call in calls:
            if self._closed.is_set() or self._cancelled.is_set():
                return None
            ended = self._runner.run(call.command, step.timeout, call.env, steps.output_wanted(step), started)
            ok, note = steps.judge(step, ended)
            notes.append(f"{call.gpu}: {note}" if call.gpu and note else note)
            if ok:
                continue
            if self._cancelled.is_set() or (
                _is_repair(entry, REBOOT) and (ended.signalled or ended.status == "timeout")
            ):
                return None
            if ended.signalled or _is_repair(entry, REBOOT):
                self._closed.wait(SHUTDOWN_WAIT)
            return StepResult(False, notes[-1])
        return StepResult(True, "; ".join(filter(None, notes)))

    def _recover(self, entry: TaskRecord) -> None:
        """Waits for, or kills, a command that an earlier agent left running, so that no task overlaps it."""
        pid, start_time = entry.process or (0, "")
        with self._probe.task_running(), self._probe.closed_for_reset() if _is_repair(entry, RESET) else nullcontext():
            while start_time and start_time_of(pid) == start_time:
                if entry.purpose is Purpose.CHECK or time.monotonic() >= entry.deadline:
                    kill_group(pid)
                    break
                if self._closed.wait(_ORPHAN_POLL_INTERVAL):
                    return
        self._finish(
            entry, None if _is_repair(entry, REBOOT) else StepResult(False, "interrupted by a restart of the agent")
        )

    def _finish(self, entry: TaskRecord, result: StepResult | None) -> None:
        outcome = TaskOutcome(entry.id, result.ok, one_line(result.note, 2000)) if result else None
        self._log.write(msgspec.structs.replace(entry, over=True, process=None, outcome=outcome))
        how = f"{'succeeded' if outcome.ok else 'failed'}: {outcome.note}" if outcome else "ended without an outcome"
        log.info("%s '%s' %s", entry.purpose, entry.name, how.removesuffix(": "))


def _is_repair(entry: TaskRecord, repair: str) -> bool:
    return entry.purpose is Purpose.REPAIR and entry.name == repair
