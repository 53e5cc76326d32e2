"""Keeps a bug that one report, view or adapter runs into from ending the controller."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

import structlog
from tenacity import AsyncRetrying, RetryCallState, wait_exponential

log = structlog.get_logger()

LOG_AGAIN_AFTER = 60.0
RESTART_BACKOFF = wait_exponential(multiplier=0.2, max=10)


class Supervisor:
    """Catches, counts and logs unexpected exceptions.

    The controller's tasks and calls run through it.
    """

    def __init__(self) -> None:
        self.caught = 0
        self._logged: dict[tuple[str, type], float] = {}

    def note(self, doing: str, error: BaseException, node: str | None = None) -> str:
        """Counts the error, logs each kind once a minute, and returns a text that is safe to show."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        self.caught += 1
        kind, now = (doing, type(error)), time.monotonic()
        if now - self._logged.get(kind, -math.inf) >= LOG_AGAIN_AFTER:
            self._logged[kind] = now
            log.error("internal error; please report it", doing=doing, node=node, exc_info=error)
        return f"internal error while {doing} ({type(error).__name__}); see the log"

    def call(self, doing: str, work: Callable[..., object], *arguments: Any, node: str | None = None) -> str | None:
        """Returns the error's text if `work` raised an exception."""
        try:
            work(*arguments)
        except Exception as error:
            return self.note(doing, error, node)
        return None

    async def keep_running(
        self, doing: str, run: Callable[[], Awaitable[None]], crashed: Callable[[str], None] | None = None
    ) -> None:
        """Starts `run` again, with back-off, whenever it raises."""

        def report(state: RetryCallState) -> None:
            if state.outcome and (error := state.outcome.exception()):
                text = self.note(doing, error)
                if crashed:
                    crashed(text)

        async def once() -> None:
            # In a task of its own, so that a clean-up which fails cannot swallow our cancellation.
            task = asyncio.ensure_future(run())
            try:
                await asyncio.shield(task)
            except asyncio.CancelledError:
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)
                raise

        await AsyncRetrying(wait=RESTART_BACKOFF, before_sleep=report)(once)
