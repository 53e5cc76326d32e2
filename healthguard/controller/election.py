"""Takes turns with other controllers on one PostgreSQL database: stands by, leads, and stands by again."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import structlog

from healthguard.adapters import fencing
from healthguard.adapters.store.errors import StoreError
from healthguard.adapters.store.lease import Lease, Term, elapsed

log = structlog.get_logger()

T = TypeVar("T")

POLL_EVERY = 0.5
FAILURES_TO_PAGE = 3
RELEASE_TIMEOUT = 2.0
"""How long a stopping controller waits for the database to release its lease."""


class Election:
    """Owns this controller's lease and its current term. The service runs it, and gives it what to do as the leader."""

    def __init__(self, lease: Lease, page: Callable[[str | None], None]) -> None:
        """`page` tells on-call why the database cannot be used, or with None that it can."""
        self.error: str | None = None
        self.store_error: Callable[[], str | None] = lambda: None
        """Asks the running controller why its store fails, if it does."""
        self._lease, self._page = lease, page
        self._pause = min(POLL_EVERY, lease.seconds / 10)
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="lease")
        self._term: Term | None = None
        self._start_error: str | None = None
        """Why the last term could not begin."""
        self._loading = False
        self._failures, self._failing_since = 0, 0.0

    def why_standby(self) -> str:
        """Why this controller does not lead. It names no host, because it is shown without a token."""
        if self.error:
            return "it cannot use the database"
        return "another one leads" if self._lease.leader and not self._term else "it waits for its turn to lead"

    async def join(self) -> str | None:
        """Tries for the lease once, at the start. Returns the host of another leader, if any. Raises StoreError."""
        self._term = await self._on_thread(self._lease.take)
        return self._lease.leader

    async def run(self, lead: Callable[[Term, asyncio.Event], Awaitable[None]], stop: asyncio.Event) -> None:
        """Runs until `stop` is set. `lead` must then return soon. It is cancelled when another controller leads."""
        first = self._term is not None
        while not stop.is_set():
            if self._term is None:
                log.info("standing by", leader=self._lease.leader)
                await _race(self._wait_for_term(), stop.wait())
            if (term := self._term) is None:
                return
            log.info("leading", term=term.number)
            try:
                await _race(self._lead_fenced(lead, term, stop), self._keep_renewing(term))
            except StoreError as error:
                if first:
                    raise
                log.error("cannot take over", cause=str(error))
                self._start_error = str(error)
                self._set_error(None)
                await self._release()
                await _race(asyncio.sleep(self._lease.seconds / 2), stop.wait())
            first = False
            if not stop.is_set():
                self._term = None

    def began(self, store_error: Callable[[], str | None]) -> None:
        """`lead` calls this when it has loaded the state."""
        self.store_error, self._start_error, self._loading = store_error, None, False

    async def close(self) -> None:
        await self._release()
        self._lease.abort()
        self._thread.submit(self._lease.close)
        self._thread.shutdown(wait=False)

    async def _lead_fenced(
        self, lead: Callable[[Term, asyncio.Event], Awaitable[None]], term: Term, stop: asyncio.Event
    ) -> None:
        self._loading = True
        try:
            with fencing.leader_scope(term.holds):
                await lead(term, stop)
        finally:
            self.store_error, self._loading = lambda: None, False

    async def _wait_for_term(self) -> None:
        def take() -> None:
            # The term is recorded on the thread, so that a term which is won just as we stop is released.
            self._term = self._lease.take()

        while self._term is None:
            await asyncio.sleep(self._pause)
            try:
                await self._on_thread(take)
            except StoreError as error:
                self._set_error(str(error))
            else:
                self._start_error = None if self._lease.leader else self._start_error
                self._set_error(None)

    async def _keep_renewing(self, term: Term) -> None:
        """Renews from the event loop, so a controller whose loop hangs loses its term. Returns when it is lost."""
        while True:
            await asyncio.sleep(self._pause)
            try:
                if not await self._on_thread(lambda: self._lease.renew(term)):
                    log.warning("another controller has taken over", term=term.number)
                    return
            except StoreError as error:
                self._set_error(str(error))
            else:
                self._set_error(None)

    async def _release(self) -> None:
        def release() -> None:
            if term := self._term:
                self._term = None
                self._lease.release(term)

        if self._term:
            self._term.deadline = -math.inf
        with suppress(StoreError, TimeoutError):
            await asyncio.wait_for(self._on_thread(release), RELEASE_TIMEOUT)

    async def _on_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _set_error(self, error: str | None) -> None:
        """Pages only for a failure that lasts: not for a database's quick restart, or one failure after a freeze."""
        if error and not self.error:
            log.error("the lease cannot be reached", cause=error)
        elif self.error and not error:
            log.info("the lease can be reached again")
        self.error = error
        if not (failure := error or self._start_error or self.store_error()):
            self._failures = 0
            if not self._loading:
                self._page(None)
            return
        self._failures += 1
        if self._failures < FAILURES_TO_PAGE:
            self._failing_since = elapsed()
        elif elapsed() - self._failing_since >= self._lease.seconds / 2:
            self._page(failure)


async def _race(*work: Awaitable[Any]) -> None:
    """Runs all until the first one ends. The others are cancelled, and waited for."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
