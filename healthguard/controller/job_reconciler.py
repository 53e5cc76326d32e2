"""Hands one scheduler's word on its jobs to the core, and has it end the jobs that the core has decided to end.

No job is ended until that decision is stored, and found to be still right.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

import structlog

from healthguard.adapters.schedulers.base import JobSource
from healthguard.adapters.store.store import StoreError
from healthguard.controller.dispatcher import Dispatcher
from healthguard.controller.recording.inputs import InputRecorder
from healthguard.controller.supervisor import Supervisor
from healthguard.core.core import Core
from healthguard.model.allocations import Allocation, PendingJob

log = structlog.get_logger()

LOOK_EVERY = 1.0


class JobReconciler:
    def __init__(
        self,
        name: str,
        keeper: JobSource,
        core: Core,
        clock: Callable[[], float],
        wake: Callable[[], None],
        input_recorder: InputRecorder | None = None,
    ) -> None:
        self._input_recorder = input_recorder or InputRecorder(core)
        self._name, self._keeper, self._core, self._clock, self._wake = name, keeper, core, clock, wake
        self.error: str | None = None
        """Why the jobs cannot be read, if they cannot."""
        core.engine.attribution.failed(name, clock())
        self._input_recorder.jobs_failed(name, clock())

    async def watch(self, guard: Supervisor) -> None:
        await guard.keep_running("reading jobs", lambda: self._keeper.watch_jobs(self), self.jobs_failed)

    def allocations(self, by_node: Mapping[str, Sequence[Allocation]], complete: bool) -> None:
        if complete and self.error:
            log.info("the jobs can be read again", scheduler=self._name)
            self.error = None
        self._core.engine.attribution.holdings(self._name, by_node, complete, self._clock())
        self._input_recorder.holdings(self._name, by_node, complete, self._clock())
        if self._core.engine.findings.changed:
            self._wake()

    def pending_jobs(self, pending: Sequence[PendingJob]) -> None:
        self._core.demand[self._name] = list(pending)

    def jobs_failed(self, cause: str) -> None:
        if cause != self.error:
            log.warning("cannot read the jobs", scheduler=self._name, cause=cause)
        self.error = cause
        self._core.demand.pop(self._name, None)
        self._core.engine.attribution.failed(self._name, self._clock())
        self._input_recorder.jobs_failed(self._name, self._clock())

    async def end_jobs(self, dispatcher: Dispatcher, stored: Callable[[], Awaitable[None]]) -> None:
        """Runs until cancelled."""
        job_terminator = self._core.job_terminator
        while True:
            await asyncio.sleep(LOOK_EVERY)
            job_terminator.behind = {one.channel for one in dispatcher.status() if one.pending and one.last_error}
            for job_id, ending in job_terminator.to_carry_out(self._clock()).items():
                if ending.scheduler != self._name:
                    continue
                with suppress(StoreError):
                    await stored()
                    if job_terminator.to_carry_out(self._clock()).get(job_id) is not ending:
                        continue
                    if cause := await self._keeper.end_job(ending.job):
                        log.warning("job not ended", job=job_id, rule=ending.rule, cause=cause)
                    else:
                        log.info("job ended", job=job_id, rule=ending.rule, user=ending.job.user)
                    job_terminator.carried_out(job_id, cause, self._clock())
                    self._wake()
