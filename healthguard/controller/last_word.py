"""A controller that cannot start on its state pages on-call before it ends. The next one that can resolves the page."""

import asyncio
import time
from collections.abc import Awaitable

from healthguard.adapters.notifiers.alertmanager import Alertmanager
from healthguard.adapters.store.errors import InUse, StoreError
from healthguard.config.settings import Config
from healthguard.controller.dispatcher import DirectSender
from healthguard.controller.open_pages import OpenPages
from healthguard.controller.self_alerts import STORE, SelfAlert
from healthguard.core.options import Mode

PATIENCE = 20.0
REMIND_AFTER = 3600.0
"""A supervisor starts it again every few seconds, and not every service drops repeats."""


async def page_if_unusable(serving: Awaitable[None], config: Config, dry_run: bool) -> None:
    try:
        await serving
    except InUse:
        raise
    except StoreError as error:
        if config.options(dry_run).planner.mode is not Mode.OBSERVE:
            await _page(config, f"it does not start, because {error}")
        raise


async def _page(config: Config, cause: str) -> None:
    notifiers = {entry.channel: entry.build() for entry in config.file.notify}
    runner, pages = DirectSender(notifiers), OpenPages.of(config)
    alarm = SelfAlert(*STORE, runner, config.options(), time.time, pages)
    message = alarm.message(cause)

    async def tell(channel: str) -> None:
        # A note of its own, as the alarm's says only that the page may have arrived.
        age = pages.age(alarm.last_word, channel)
        if age is None or not 0 <= age < REMIND_AFTER or isinstance(notifiers[channel], Alertmanager):
            pages.note(message.key, channel)
            if await runner.send_now(channel, message):
                pages.note(alarm.last_word, channel)

    if telling := [asyncio.create_task(tell(channel)) for channel in alarm.choose()]:
        await asyncio.wait(telling, timeout=PATIENCE)
