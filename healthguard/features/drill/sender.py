"""Sends a drill's messages to one notifier: slowly, and only while no real message waits for it.

They bypass the outbox, so that no real message ever waits behind a test or its retries.
"""

import asyncio
from collections.abc import Callable

from healthguard.adapters.notifiers.base import Notifier, Refused, Retry, send
from healthguard.controller.dispatcher import ChannelStatus, Sleep
from healthguard.model.messages import Message

TRIES = 3
TRIES_WHEN_THROTTLED = 6
LONGEST_WAIT = 120.0
"""How long to wait for real messages, or for a Retry-After. A longer wait fails the test."""
POLL_EVERY = 0.25


class DrillSender:
    """Owns the pacing of tests to one notifier. `DrillRunner` has one for each notifier."""

    def __init__(self, notifier: Notifier, status: Callable[[], ChannelStatus], sleep: Sleep) -> None:
        self._notifier, self._status, self._sleep = notifier, status, sleep
        self._lock = asyncio.Lock()
        self.delay = 0.0
        """How long to wait before the next request."""
        self.unresolved: set[str] = set()
        """The keys of the tests that the service has received, or may have received, and that are not resolved."""

    def note_waited(self, seconds: float) -> None:
        """Call it after waiting elsewhere, so that the delay is not waited twice."""
        self.delay = max(0.0, self.delay - seconds)

    async def send(self, message: Message, gap: float) -> None:
        """Raises Refused, or Retry once its tries are spent."""
        async with self._lock:
            for attempt in range(1, TRIES_WHEN_THROTTLED + 1):
                await self._wait_for_turn()
                self.delay = gap
                try:
                    await self._attempt(message)
                except Retry as error:
                    self.delay = max(gap * 2 ** (attempt - 1), error.after or 0)
                    if attempt >= (TRIES if error.after is None else TRIES_WHEN_THROTTLED):
                        raise
                else:
                    return

    async def _wait_for_turn(self) -> None:
        if self.delay > LONGEST_WAIT:
            raise Retry(f"the service asks to be left alone for {self.delay:.0f} s", self.delay)
        await self._sleep(self.delay)
        self.delay, waited = 0.0, 0.0
        while (status := self._status()).pending:
            if waited >= LONGEST_WAIT or (status.last_error and waited >= LONGEST_WAIT / 10):
                raise Retry(f"real messages go first, and {status.pending} wait: {status.last_error or 'it is slow'}")
            await self._sleep(POLL_EVERY)
            waited += POLL_EVERY

    async def _attempt(self, message: Message) -> None:
        known = message.key in self.unresolved
        self.unresolved.add(message.key)
        try:
            await send(self._notifier, message)
        except Refused:
            if not known:
                self.unresolved.discard(message.key)
            raise
