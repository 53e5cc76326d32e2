"""Background writes that nobody waits for. Only the latest for each key is kept, and it is retried with back-off.

The backlog lives in memory: what is in it when the process ends is lost.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable

import structlog
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, stop_never, wait_random_exponential

from healthguard.adapters.schedulers.kubernetes.api import ApiError
from healthguard.adapters.schedulers.kubernetes.semaphore import PrioritySemaphore, Urgency

Write = Callable[[], Awaitable[None]]

AT_ONCE = 4
FIRST_PAUSE = 0.5
LONGEST_PAUSE = 120.0

log = structlog.get_logger()


class WorkQueue:
    def __init__(
        self, what: str, slots: PrioritySemaphore, limit: int | None = None, attempts: int | None = None
    ) -> None:
        """A new key beyond `limit` is dropped, and so is a write that has used up its `attempts`."""
        self._what = what
        self._slots = slots
        self._limit = limit
        self._retrying = AsyncRetrying(
            retry=retry_if_exception_type(ApiError),
            wait=wait_random_exponential(FIRST_PAUSE, max=LONGEST_PAUSE, min=FIRST_PAUSE / 2),
            stop=stop_after_attempt(attempts) if attempts else stop_never,
            reraise=True,
        )
        self._share = asyncio.Semaphore(AT_ONCE)
        self._latest: dict[Hashable, Write] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._last_trouble: str | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._latest

    def put(self, key: Hashable, write: Write) -> None:
        if key not in self._latest:
            if self._limit is not None and len(self._latest) >= self._limit:
                self._complain("too many are waiting")
                return
            task = asyncio.create_task(self._deliver(key))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._latest[key] = write

    async def close(self, patience: float) -> None:
        try:
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=patience)
        finally:
            for task in self._tasks:
                task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _deliver(self, key: Hashable) -> None:
        try:
            # To set up the retries costs about as much as a write, and would come out of the cordons' time.
            async with self._share:
                await self._slots.lull()
            await self._retrying.copy()(self._write_latest, key)
        except ApiError:
            pass  # Out of attempts; each failure has been logged.
        finally:
            del self._latest[key]

    async def _write_latest(self, key: Hashable) -> None:
        written = None
        while written is not self._latest[key]:
            async with self._share, self._slots.take(Urgency.FOLLOW_UP):
                written = self._latest[key]
                try:
                    await written()
                except ApiError as error:
                    self._complain(str(error), kind=str(error.code))
                    raise
            self._last_trouble = None

    def _complain(self, cause: str, kind: str = "") -> None:
        """One line for a run of like failures, rather than one for each node."""
        if self._last_trouble != kind:
            self._last_trouble = kind
            log.warning("cannot write to Kubernetes", what=self._what, cause=cause)
