"""Calls the heartbeat's URL, but only just after the controller has shown that it still decides and stores.

A heartbeat says nothing about schedulers, sources or notifiers. The metrics cover those.
"""

import asyncio
from collections.abc import Awaitable, Callable

import structlog

from healthguard.adapters.notifiers.base import Refused, Retry
from healthguard.adapters.store.store import StoreError
from healthguard.controller.controller import Controller
from healthguard.controller.stats import HeartbeatStatus
from healthguard.core.options import Mode

log = structlog.get_logger()

STUCK_AFTER = 10.0
"""Signals are judged every second. After this many seconds without that, the controller is stuck."""
TRY_AGAIN_AFTER = 10.0


async def keep_beating(controller: Controller, call: Callable[[], Awaitable[None]], interval: float) -> None:
    """A dry run makes no call. Its calls would hide the death of a real controller with the same configuration."""
    if controller.mode is Mode.OBSERVE:
        return
    status = controller.stats.heartbeat = controller.stats.heartbeat or HeartbeatStatus()
    await controller.ready.wait()
    while True:
        began, pause = controller.clock(), 0.0
        if error := await _why_unhealthy(controller):
            error = f"withheld: {error}"
        else:
            try:
                await call()
                status.calls, status.last = status.calls + 1, controller.clock()
            except (Retry, Refused) as failure:
                error = str(failure)
                pause = min(failure.after or 0.0, interval) if isinstance(failure, Retry) else 0.0
        if error and error != status.error:
            log.warning("no heartbeat went out", cause=error)
        elif status.error and not error:
            log.info("the heartbeat works again")
        status.error = error
        gap = min(interval, TRY_AGAIN_AFTER) if error else interval
        await asyncio.sleep(max(pause, began + gap - controller.clock()))


async def _why_unhealthy(controller: Controller) -> str | None:
    try:
        await controller.stored()
    except StoreError as error:
        return str(error)
    if controller.clock() - controller.stats.decided > STUCK_AFTER:
        return controller.broken or "the controller has stopped making decisions"
    return controller.broken
