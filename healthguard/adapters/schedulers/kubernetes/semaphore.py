"""Limits how many writes are in flight, and gives a free slot to the most urgent one that waits."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator
from enum import IntEnum


class Urgency(IntEnum):
    TAKING_OUT = 0
    OTHER_MARKS = 1
    FOLLOW_UP = 2


class PrioritySemaphore:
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

    async def lull(self) -> None:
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
