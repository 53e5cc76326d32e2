"""Stores each decision before anything is done about it.

Decisions that are made while one is being written are stored together. When the store fails, nothing is acted on,
the writing is tried again with back-off, and on-call is paged past the outbox. With nothing to store it looks at the
store now and then, so that a failure is known before a fault needs it.
"""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress

import structlog

from healthguard.adapters.store.store import Store, StoreError
from healthguard.controller.head_start import BEFORE_TELLING
from healthguard.controller.supervisor import Supervisor
from healthguard.core.planner.writes import NodeWrite
from healthguard.model.records import Changes

log = structlog.get_logger()

ALARM_AFTER = 3
"""Failed attempts before on-call is paged."""
HUNG_AFTER = 30.0
"""A write that takes longer counts as a failing store, until it ends."""
LOOK_EVERY = 2.0
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 5.0


class Committer:
    def __init__(
        self,
        store: Store,
        act: Callable[[list[NodeWrite], Changes], None],
        alarm: Callable[[str | None], None],
        guard: Supervisor,
    ) -> None:
        """`alarm` tells on-call the cause, or with None that it is gone."""
        self.error: str | None = None
        self._store, self._act, self._alarm, self._supervisor = store, act, alarm, guard
        self._changes = Changes()
        self._orders: dict[tuple[str, str], NodeWrite] = {}
        self._waiters: list[asyncio.Future[None]] = []
        self._work = asyncio.Event()
        self._proven = False
        """Whether the last write worked. Until one has, a page that an earlier run left open may still be true."""

    def add(self, changes: Changes, orders: list[NodeWrite], waiters: list[asyncio.Future[None]]) -> None:
        """Each waiter is answered once all that was added so far is stored, or has failed to be."""
        self._changes.absorb(changes)
        self._orders |= {(order.scheduler, order.key): order for order in orders}
        self._waiters += waiters
        if self.error:
            answer(self._waiters, StoreError(self.error))
        if changes or orders or waiters:
            self._work.set()

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_EVERY if self._proven else 0):
                    await self._work.wait()
            await self._write_until_stored()

    async def _write_until_stored(self) -> None:
        """A plain loop, since a retry library's set-up would be paid ahead of every cordon."""
        for attempt in itertools.count(1):
            with suppress(StoreError):
                await self._write()
                return
            if attempt >= ALARM_AFTER:
                self._alarm(self.error)
            await asyncio.sleep(min(FIRST_PAUSE * 2 ** min(attempt - 1, 10), LONGEST_PAUSE))

    async def _write(self) -> None:
        idle = not self._work.is_set()
        self._work.clear()
        changes, orders, waiters = self._changes, self._orders, self._waiters
        self._changes, self._orders, self._waiters = Changes(), {}, []
        watchdog = asyncio.get_running_loop().call_later(HUNG_AFTER, self._hung, waiters)
        try:
            await self._store.commit(changes)
            if not changes and (idle or not self._proven):
                await self._store.probe(write=not self._proven)
        except Exception as error:
            cause = str(error) if isinstance(error, StoreError) else self._supervisor.note("storing", error)
            changes.absorb(self._changes)
            self._changes, self._orders = changes, orders | self._orders
            self._refuse(waiters, cause)
            raise StoreError(cause) from None
        finally:
            watchdog.cancel()
        if self.error:
            log.info("the store works again")
        self.error, self._proven = None, True
        self._alarm(None)
        self._act(list(orders.values()), changes)
        if orders and waiters:
            asyncio.get_running_loop().call_later(BEFORE_TELLING, answer, waiters, None)
        else:
            answer(waiters, None)

    def _refuse(self, waiters: list[asyncio.Future[None]], cause: str) -> None:
        log.error("the store failed; nothing is acted on until it works", cause=cause)
        self.error, self._proven = cause, False
        answer(waiters, StoreError(cause))
        answer(self._waiters, StoreError(cause))

    def _hung(self, waiters: list[asyncio.Future[None]]) -> None:
        self._refuse(waiters, f"a write to the database has taken over {HUNG_AFTER:g} s; check its disk or server")
        self._alarm(self.error)


def answer(waiters: list[asyncio.Future[None]], error: StoreError | None) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_exception(error) if error else waiter.set_result(None)
    waiters.clear()
