"""Carries out what the life cycle has decided: asks schedulers about work, ends it, and starts repairs.

Nothing is ended or started until the decision behind it is stored. A reboot is ordered at most once: if the controller
dies between storing and ordering it, the step times out into a ticket.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

import structlog

from healthguard.adapters.schedulers.base import Rebooter, Scheduler
from healthguard.adapters.store.store import StoreError
from healthguard.core.core import Core
from healthguard.core.remediation.drains import FRESH, DrainQuery
from healthguard.model.drains import DrainStatus
from healthguard.model.remediation import Attempt
from healthguard.model.repairs import Outcome

log = structlog.get_logger()

LOOK_EVERY = 0.25


class RemediationRunner:
    def __init__(
        self,
        core: Core,
        schedulers: Mapping[str, Scheduler],
        clock: Callable[[], float],
        stored: Callable[[], Awaitable[None]],
        wake: Callable[[], None],
    ) -> None:
        self._core, self._life, self._schedulers = core, core.remediation, schedulers
        self._clock, self._stored, self._wake = clock, stored, wake
        self._ask_every = min(max(core.options.timing.interval, 1.0), FRESH / 3)

    async def ask(self, name: str) -> None:
        """Puts the open questions to one scheduler, all at once, until cancelled."""
        workloads, last = self._life.drains, 0.0
        asked: set[DrainQuery] = set()
        while True:
            await asyncio.sleep(LOOK_EVERY)
            questions = {of_node[name] for of_node in workloads.questions.values() if name in of_node}
            if self._clock() - last >= self._ask_every:
                asked, last = set(), self._clock()
            if not (due := questions - asked):
                continue
            asked |= due
            with suppress(StoreError):
                await self._stored()
                due = set(filter(self._life.may_put, due))
                if not due:
                    continue
                began = self._clock()
                answers = await self._schedulers[name].empty([question.request for question in due])
                for question in due:
                    unanswered = DrainStatus(error=f"{name} to say what runs there")
                    workloads.answer(question, answers.get(question.request.node, unanswered), began)
                    self._life.touched.add(question.key)
                self._wake()

    async def start_attempts(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(LOOK_EVERY)
                if not (decided := self._life.startable()):
                    continue
                with suppress(StoreError):
                    await self._stored()
                    for key, attempt in decided.items():
                        if self._life.start(key, attempt) and attempt.scheduler:
                            group.create_task(self._reboot(key, attempt.scheduler, attempt))

    async def _reboot(self, key: str, name: str, attempt: Attempt) -> None:
        scheduler, node = self._schedulers[name], self._core.engine.fleet.nodes[key]
        refusal: str | None = f"{name} cannot reboot it"
        if isinstance(scheduler, Rebooter) and name in node.record.schedulers:
            refusal = await scheduler.reboot(node.record.schedulers[name])
        if refusal:
            log.warning("reboot refused", node=node.name, scheduler=name, cause=refusal)
            self._life.take_outcome(node, Outcome(attempt.id, ok=False, note=refusal), self._clock())
            self._wake()
