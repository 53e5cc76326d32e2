"""Calls the heartbeat's URL, but only just after the controller has shown that it still decides and stores.

It says nothing of schedulers, sources or notifiers: the metrics tell of those.
"""

import asyncio
from collections.abc import Awaitable, Callable

import structlog

from healthguard.adapters.notifiers.base import Refused, Retry
from healthguard.adapters.store.store import StoreError
from healthguard.controller.controller import Controller
from healthguard.controller.stats import Pulse
from healthguard.core.options import Mode

log = structlog.get_logger()

STUCK_AFTER = 10.0
"""Signals are judged every second, so this long without that means that it has stopped."""
TRY_AGAIN_AFTER = 10.0


async def keep_beating(controller: Controller, call: Callable[[], Awaitable[None]], interval: float) -> None:
    """A dry run makes no call: it would hide the death of the controller whose configuration it shares."""
    if controller.mode is Mode.OBSERVE:
        return
    pulse = controller.stats.pulse = controller.stats.pulse or Pulse()
    await controller.ready.wait()
    while True:
        began, pause = controller.clock(), 0.0
        if cause := await _unfit(controller):
            cause = f"withheld: {cause}"
        else:
            try:
                await call()
                pulse.calls, pulse.last = pulse.calls + 1, controller.clock()
            except (Retry, Refused) as error:
                cause = error.cause
                pause = min(error.after or 0.0, interval) if isinstance(error, Retry) else 0.0
        if cause and cause != pulse.error:
            log.warning("no heartbeat went out", cause=cause)
        elif pulse.error and not cause:
            log.info("the heartbeat works again")
        pulse.error = cause
        gap = min(interval, TRY_AGAIN_AFTER) if cause else interval
        await asyncio.sleep(max(pause, began + gap - controller.clock()))


async def _unfit(controller: Controller) -> str | None:
    try:
        await controller.stored()
    except StoreError as error:
        return str(error)
    if controller.clock() - controller.stats.decided > STUCK_AFTER:
        return controller.broken or "the controller has stopped making decisions"
    return controller.broken
