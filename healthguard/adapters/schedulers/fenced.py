"""Fences the writing methods of any scheduler."""

from collections.abc import Sequence
from functools import partial

from healthguard.adapters.fencing import NOT_LEADER, NotLeaderError, fenced
from healthguard.adapters.schedulers.base import JobSource, Observer, Rebooter, Scheduler, Waker
from healthguard.model.drains import DrainRequest, DrainStatus
from healthguard.model.repairs import NotNow
from healthguard.model.report import Job
from healthguard.model.scheduling import Intent


class FencedScheduler:
    """Wraps each scheduler that the controller builds. It turns the end of the term into an ordinary failure.

    It is a Rebooter, a Waker or a JobSource only if the scheduler inside is one. Reads are passed through.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        if isinstance(scheduler, Rebooter):
            self.reboot = partial(_reboot, scheduler)
        if isinstance(scheduler, Waker):
            self.wake = partial(_wake, scheduler)
        if isinstance(scheduler, JobSource):
            self.watch_jobs, self.end_job = scheduler.watch_jobs, partial(_end_job, scheduler)

    async def watch(self, observer: Observer) -> None:
        await self._scheduler.watch(observer)

    async def close(self) -> None:
        await self._scheduler.close()

    async def apply(self, intents: Sequence[Intent]) -> dict[str, str]:
        try:
            return await fenced(self._scheduler.apply, intents)
        except NotLeaderError:
            return {intent.node: NOT_LEADER for intent in intents}

    async def empty(self, requests: Sequence[DrainRequest]) -> dict[str, DrainStatus]:
        if not any(request.evict for request in requests):
            return await self._scheduler.empty(requests)
        try:
            return await fenced(self._scheduler.empty, requests)
        except NotLeaderError:
            # The error is shown after the words "waits for".
            return {request.node: DrainStatus(error=f"a leader, as {NOT_LEADER}") for request in requests}


async def _reboot(scheduler: Rebooter, node: str) -> str | None:
    try:
        return await fenced(scheduler.reboot, node)
    except NotLeaderError as error:
        # An error means that no reboot was ordered, which is not certain once the call has started.
        return None if error.started else NotNow(NOT_LEADER)


async def _wake(scheduler: Waker, node: str) -> str | None:
    try:
        return await fenced(scheduler.wake, node)
    except NotLeaderError:
        return NOT_LEADER


async def _end_job(scheduler: JobSource, job: Job) -> str | None:
    try:
        return await fenced(scheduler.end_job, job)
    except NotLeaderError:
        return NOT_LEADER
