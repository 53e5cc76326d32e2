"""Orders the writes to the API server, so that conditions and Events never delay a cordon."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from enum import IntEnum

import structlog
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, stop_never, wait_random_exponential

from healthguard.adapters.schedulers.kubernetes.api import ApiError

Write = Callable[[], Awaitable[None]]

AT_ONCE = 4
FIRST_PAUSE = 0.5
LONGEST_PAUSE = 120.0

log = structlog.get_logger()


class Urgency(IntEnum):
    TAKING_OUT = 0
    OTHER_MARKS = 1
    FOLLOW_UP = 2


class PrioritySemaphore:
    """Limits how many writes are in flight, and gives a free slot to the most urgent write that waits."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._waiting: list[deque[asyncio.Future[None]]] = [deque() for _ in Urgency]

    @contextlib.asynccontextmanager
    async def take(self, urgency: Urgency) -> AsyncIterator[None]:
        if self._free:
            self._free -= 1
        else:
            await self._wait(urgency)
        try:
            yield
        finally:
            self._pass_on()

    async def wait_for_urgent(self) -> None:
        """Returns once no more urgent write is waiting."""
        async with self.take(Urgency.FOLLOW_UP):
            return

    async def _wait(self, urgency: Urgency) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting[urgency].append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._pass_on()
            raise

    def _pass_on(self) -> None:
        for queue in self._waiting:
            while queue:
                if not (turn := queue.popleft()).cancelled():
                    turn.set_result(None)
                    return
        self._free += 1


class WorkQueue:
    """Background writes that nobody waits for. It keeps the latest write for each key, and retries it with back-off.

    The queue is in memory, so the writes that still wait when the process ends are lost.
    """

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
        self._own_slots = asyncio.Semaphore(AT_ONCE)
        self._latest: dict[Hashable, Write] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._last_error: str | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._latest

    def put(self, key: Hashable, write: Write) -> None:
        if key not in self._latest:
            if self._limit is not None and len(self._latest) >= self._limit:
                self._warn("too many are waiting")
                return
            task = asyncio.create_task(self._deliver(key))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._latest[key] = write

    async def close(self, timeout: float) -> None:
        try:
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=timeout)
        finally:
            for task in self._tasks:
                task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _deliver(self, key: Hashable) -> None:
        try:
            # Setting up the retries takes about as much CPU as a write, so it waits until the cordons are sent.
            async with self._own_slots:
                await self._slots.wait_for_urgent()
            await self._retrying.copy()(self._write_latest, key)
        except ApiError:
            pass  # Out of attempts; each failure has been logged.
        finally:
            del self._latest[key]

    async def _write_latest(self, key: Hashable) -> None:
        written = None
        while written is not self._latest[key]:
            async with self._own_slots, self._slots.take(Urgency.FOLLOW_UP):
                written = self._latest[key]
                try:
                    await written()
                except ApiError as error:
                    self._warn(str(error), kind=str(error.code))
                    raise
            self._last_error = None

    def _warn(self, error: str, kind: str = "") -> None:
        """Logs one line for a series of errors of the same kind, rather than one line for each node."""
        if self._last_error != kind:
            self._last_error = kind
            log.warning("cannot write to Kubernetes", what=self._what, cause=error)
