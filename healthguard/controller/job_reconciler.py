"""Gives the core one scheduler's list of jobs."""

from collections.abc import Mapping, Sequence

import structlog

from healthguard.adapters.schedulers.base import JobSource
from healthguard.controller.reconciler import Loop
from healthguard.core.inputs import JobsFailed, JobsListed
from healthguard.model.allocations import Allocation, PendingJob

log = structlog.get_logger()


class JobReconciler:
    """Turns a `JobSource`'s updates into inputs, and keeps its pending jobs. The controller runs `watch` as a task."""

    def __init__(self, name: str, source: JobSource, loop: Loop) -> None:
        self._name, self.source, self._loop = name, source, loop
        self.error: str | None = None
        """Why the jobs cannot be read, if they cannot."""
        self.pending: list[PendingJob] = []
        """The jobs that wait for GPUs. Empty while the jobs cannot be read."""

    async def watch(self) -> None:
        await self._loop.supervisor.keep_running("reading jobs", lambda: self.source.watch_jobs(self), self.jobs_failed)

    def allocations(self, by_node: Mapping[str, Sequence[Allocation]], complete: bool) -> None:
        if complete and self.error:
            log.info("the jobs can be read again", scheduler=self._name)
            self.error = None
        if error := self._loop.apply(JobsListed(self._name, by_node, complete), "taking in the jobs"):
            # The core has missed this update. The exception restarts the watch, which then sends a complete list.
            raise RuntimeError(error)
        if self._loop.core.needs_step:
            self._loop.wake()

    def pending_jobs(self, pending: Sequence[PendingJob]) -> None:
        self.pending = list(pending)

    def jobs_failed(self, error: str) -> None:
        if error != self.error:
            log.warning("cannot read the jobs", scheduler=self._name, cause=error)
        self.error = error
        self.pending = []
        self._loop.apply(JobsFailed(self._name), "taking in the jobs")
