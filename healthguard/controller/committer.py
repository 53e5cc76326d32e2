"""Stores each decision before anything is done about it.

Decisions that are made during a commit share the next one. While the store fails, nothing is acted on, the commit is
tried again with back-off, and on-call is paged directly, because the outbox is in the store too. When there is nothing
to store, the store is probed every few seconds, so that a failure is known before a fault needs the store.
"""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress

import structlog

from healthguard.adapters.store.store import Store, StoreError
from healthguard.controller.supervisor import Supervisor
from healthguard.controller.tuning import REPLY_DELAY
from healthguard.core.decision import Decision, NodeWrite, Request
from healthguard.model.records import Changes

log = structlog.get_logger()

ALARM_AFTER = 3
"""Failed attempts before on-call is paged."""
HUNG_AFTER = 30.0
"""A write that takes longer counts as a failing store, until it ends."""
LOOK_EVERY = 2.0
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 5.0


class Committer:
    """Owns the decisions that are not stored yet. The controller adds them, and is called back to act on them."""

    def __init__(
        self,
        store: Store,
        act: Callable[[Changes, list[NodeWrite], list[Request]], None],
        alarm: Callable[[str | None], None],
        guard: Supervisor,
    ) -> None:
        """`alarm` pages on-call with an error, or resolves that page when it is given None."""
        self.error: str | None = None
        self._store, self._act, self._alarm, self._supervisor = store, act, alarm, guard
        self._changes = Changes()
        self._writes: dict[tuple[str, str], NodeWrite] = {}
        self._requests: list[Request] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._work = asyncio.Event()
        self._works = False
        """Whether the last commit worked.

        Until one has, a page about the store from an earlier run may still be true.
        """

    def add_decision(self, decision: Decision, waiters: list[asyncio.Future[None]]) -> None:
        """Each waiter is answered once all that was added so far is stored, or has failed to be."""
        self._writes |= {(write.scheduler, write.key): write for write in decision.writes}
        if decision.writes or waiters or decision.requests != self._requests:
            self._work.set()
        self._requests = decision.requests
        self._waiters += waiters
        self.add(decision.changes)

    def add(self, changes: Changes) -> None:
        """For records and messages that are no part of a decision."""
        self._changes.absorb(changes)
        if self.error:
            answer(self._waiters, StoreError(self.error))
        if changes:
            self._work.set()

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_EVERY if self._works else 0):
                    await self._work.wait()
            await self._commit_until_stored()

    async def _commit_until_stored(self) -> None:
        """This is a plain loop, because setting up a retry library would delay every cordon."""
        for attempt in itertools.count(1):
            with suppress(StoreError):
                await self._commit()
                return
            if attempt >= ALARM_AFTER:
                self._alarm(self.error)
            await asyncio.sleep(min(FIRST_PAUSE * 2 ** min(attempt - 1, 10), LONGEST_PAUSE))

    async def _commit(self) -> None:
        idle = not self._work.is_set()
        self._work.clear()
        changes, writes, requests, waiters = self._changes, self._writes, self._requests, self._waiters
        self._changes, self._writes, self._waiters = Changes(), {}, []
        watchdog = asyncio.get_running_loop().call_later(HUNG_AFTER, self._hung, waiters)
        try:
            await self._store.commit(changes)
            if not changes and (idle or not self._works):
                await self._store.probe(write=not self._works)
        except Exception as error:
            error_text = str(error) if isinstance(error, StoreError) else self._supervisor.note("storing", error)
            changes.absorb(self._changes)
            self._changes, self._writes = changes, writes | self._writes
            self._refuse(waiters, error_text)
            raise StoreError(error_text) from None
        finally:
            watchdog.cancel()
        if self.error:
            log.info("the store works again")
        self.error, self._works = None, True
        self._alarm(None)
        self._act(changes, list(writes.values()), requests)
        if writes and waiters:
            asyncio.get_running_loop().call_later(REPLY_DELAY, answer, waiters, None)
        else:
            answer(waiters, None)

    def _refuse(self, waiters: list[asyncio.Future[None]], error_text: str) -> None:
        log.error("the store failed; nothing is acted on until it works", cause=error_text)
        self.error, self._works = error_text, False
        answer(waiters, StoreError(error_text))
        answer(self._waiters, StoreError(error_text))

    def _hung(self, waiters: list[asyncio.Future[None]]) -> None:
        self._refuse(waiters, f"a write to the database has taken over {HUNG_AFTER:g} s; check its disk or server")
        self._alarm(self.error)


def answer(waiters: list[asyncio.Future[None]], error: StoreError | None) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_exception(error) if error else waiter.set_result(None)
    waiters.clear()
