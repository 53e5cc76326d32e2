"""Sends a drill's messages to one notifier: slowly, and only while no real message waits for it.

They go past the outbox, so no real message ever queues behind one, or behind its retries.
"""

import asyncio
from collections.abc import Callable

from healthguard.adapters.notifiers.base import Notifier, Refused, Retry, send
from healthguard.controller.dispatcher import ChannelStatus, Sleep
from healthguard.features.drill.schema import DEFAULT_GAP
from healthguard.model.messages import Message

TRIES = 3
TRIES_WHEN_THROTTLED = 6
LONGEST_WAIT = 120.0
"""For real messages to go first, or for a Retry-After. A longer one fails the test."""
LOOK_EVERY = 0.25


class DrillSender:
    def __init__(self, notifier: Notifier, status: Callable[[], ChannelStatus], sleep: Sleep) -> None:
        self._notifier, self._status, self._sleep = notifier, status, sleep
        self._turn = asyncio.Lock()
        self._rest = 0.0
        """What the last request earned, and the next must sit out."""
        self.doubtful: set[str] = set()
        """The keys of the tests that the service has, or may have."""

    @property
    def rest(self) -> float:
        return self._rest

    def rested(self, seconds: float) -> None:
        self._rest = max(0.0, self._rest - seconds)

    async def send(self, message: Message, gap: float = DEFAULT_GAP) -> None:
        """Raises Refused, or Retry once its tries are spent."""
        async with self._turn:
            for attempt in range(1, TRIES_WHEN_THROTTLED + 1):
                await self._give_way()
                self._rest = gap
                try:
                    await self._attempt(message)
                except Retry as error:
                    self._rest = max(gap * 2 ** (attempt - 1), error.after or 0)
                    if attempt >= (TRIES if error.after is None else TRIES_WHEN_THROTTLED):
                        raise
                else:
                    return

    async def _give_way(self) -> None:
        if self._rest > LONGEST_WAIT:
            raise Retry(f"the service asks to be left alone for {self._rest:.0f} s", self._rest)
        await self._sleep(self._rest)
        self._rest, waited = 0.0, 0.0
        while (status := self._status()).pending:
            if waited >= LONGEST_WAIT or (status.last_error and waited >= LONGEST_WAIT / 10):
                raise Retry(f"real messages go first, and {status.pending} wait: {status.last_error or 'it is slow'}")
            await self._sleep(LOOK_EVERY)
            waited += LOOK_EVERY

    async def _attempt(self, message: Message) -> None:
        known = message.key in self.doubtful
        self.doubtful.add(message.key)
        try:
            await send(self._notifier, message)
        except Refused:
            if not known:
                self.doubtful.discard(message.key)
            raise
