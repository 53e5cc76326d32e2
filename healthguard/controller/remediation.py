"""Carries out the core's requests: lists and evicts work, wakes and repairs nodes, and ends jobs.

A request is carried out only after the decision behind it is stored. A reboot is ordered at most once: if the
controller stops in the moment between offering and ordering it, the repair step times out, and that opens a ticket.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

import structlog

from healthguard.adapters.schedulers.base import JobSource, Rebooter, Scheduler, Waker
from healthguard.adapters.store.store import StoreError
from healthguard.controller.dispatcher import Dispatcher
from healthguard.controller.reconciler import Loop
from healthguard.core.decision import DrainQuery, EndJobRequest, RepairRequest, Request, WakeRequest
from healthguard.core.inputs import DrainAnswered, EndJobAnswered, NotifiersFailing, RepairAnswered, StartRequest
from healthguard.model.drains import DrainStatus
from healthguard.model.repairs import REBOOT

log = structlog.get_logger()

POLL_EVERY = 0.25
END_JOBS_EVERY = 1.0
MAX_ASK_EVERY = 10.0
"""It must stay well below `drains.FRESH_FOR`, after which the core stops trusting an answer."""


class RemediationRunner:
    """Owns no state but the latest requests, which the controller puts in `requests` after each commit.

    The controller runs `ask`, `start_repairs` and `end_jobs` as tasks, until it cancels them.
    """

    def __init__(self, loop: Loop, schedulers: Mapping[str, Scheduler]) -> None:
        self._loop, self._schedulers = loop, schedulers
        self.requests: list[Request] = []
        self._ask_every = min(max(loop.core.options.timing.interval, 1.0), MAX_ASK_EVERY)

    async def _store_works(self) -> bool:
        with suppress(StoreError):
            await self._loop.stored()
            return True
        return False

    def _may_start(self, request: Request) -> bool:
        try:
            return self._loop.core.apply(StartRequest(request), self._loop.clock())
        except Exception as crash:
            self._loop.supervisor.note("starting a request", crash)
            return False

    async def ask(self, name: str) -> None:
        """Sends one scheduler its new drain queries at once, and repeats the open ones every few seconds."""
        loop, asked, last = self._loop, set[DrainQuery](), 0.0
        while True:
            await asyncio.sleep(POLL_EVERY)
            if loop.clock() - last >= self._ask_every:
                asked, last = set(), loop.clock()
            due = {one for one in self.requests if isinstance(one, DrainQuery) and one.scheduler == name} - asked
            asked |= due
            if not due or not await self._store_works() or not (due := set(filter(self._may_start, due))):
                continue
            began = loop.clock()
            answers = await self._schedulers[name].empty([query.request for query in due])
            for query in due:
                # The error is shown after "waits for".
                status = answers.get(query.request.node, DrainStatus(error=f"{name} to say what runs there"))
                loop.apply(DrainAnswered(query, status, began), "taking in a node's work", query.request.node)
            loop.wake()

    async def start_repairs(self) -> None:
        """A step for an agent needs only the `StartRequest`. The core then puts it in the agent's next directive."""
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(POLL_EVERY)
                requests = [one for one in self.requests if isinstance(one, RepairRequest | WakeRequest)]
                for request in requests if requests and await self._store_works() else ():
                    if not self._may_start(request) or not request.scheduler:
                        continue
                    if isinstance(request, WakeRequest):
                        group.create_task(self._wake(request))
                    else:
                        group.create_task(self._repair(request.scheduler, request))

    async def _wake(self, request: WakeRequest) -> None:
        """A failure is only logged. The core asks again, and opens a ticket if the node stays down."""
        scheduler = self._schedulers[request.scheduler]
        try:
            error = await scheduler.wake(request.node) if isinstance(scheduler, Waker) else "it cannot wake nodes"
        except Exception as crash:
            error = self._loop.supervisor.note("waking a node", crash, request.node)
        if error:
            log.warning("wake refused", node=request.node, scheduler=request.scheduler, cause=error)

    async def _repair(self, name: str, request: RepairRequest) -> None:
        """Carries out a repair step that no agent runs. The only such step is a reboot by the scheduler `name`."""
        scheduler = self._schedulers[name]
        try:
            if request.step == REBOOT and isinstance(scheduler, Rebooter):
                error = await scheduler.reboot(request.node)
            else:
                error = f"{name} cannot {request.step} it"
        except Exception as crash:
            # The step may have been ordered, so it gets no answer, and waits for its time-out. Other nodes' steps go
            # on.
            self._loop.supervisor.note("starting a repair", crash, request.node)
            return
        if error:
            log.warning(f"{request.step} refused", node=request.node, scheduler=name, cause=error)
        self._loop.apply(RepairAnswered(request, error), "noting a repair's result", request.node)
        self._loop.wake()

    async def end_jobs(self, name: str, source: JobSource, dispatcher: Dispatcher) -> None:
        """Ends one scheduler's jobs. It first tells the core which notifiers may not have delivered the warning."""
        loop = self._loop
        while True:
            await asyncio.sleep(END_JOBS_EVERY)
            failing = frozenset(one.channel for one in dispatcher.status() if one.pending and one.last_error)
            loop.apply(NotifiersFailing(failing), "noting the notifiers that fail")
            for request in [one for one in self.requests if isinstance(one, EndJobRequest) and one.scheduler == name]:
                if not await self._store_works() or not self._may_start(request):
                    continue
                try:
                    error = await source.end_job(request.job)
                except Exception as crash:
                    error = loop.supervisor.note("ending a job", crash)
                if error:
                    log.warning("job not ended", job=request.job_id, rule=request.rule, cause=error)
                else:
                    log.info("job ended", job=request.job_id, rule=request.rule, user=request.job.user)
                loop.apply(EndJobAnswered(request, error), "noting an ended job")
                loop.wake()
