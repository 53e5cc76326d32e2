"""Pages when a shared database cannot be used. Nobody leads then, so this one page needs no term."""

import asyncio
import time

from healthguard.adapters.notifiers.alertmanager import Alertmanager
from healthguard.config.settings import Config
from healthguard.controller.dispatcher import DirectSender
from healthguard.controller.open_pages import OpenPages
from healthguard.controller.self_alerts import STORE, SelfAlert
from healthguard.core.options import CoreOptions, Mode


class Outage:
    def __init__(self, config: Config, options: CoreOptions) -> None:
        """It has notifiers of its own, so nothing that a term has queued can leave with its page."""
        self._quiet = options.planner.mode is Mode.OBSERVE
        self._notifiers = {entry.channel: entry.build() for entry in config.file.notify}
        self._alarm = SelfAlert(*STORE, DirectSender(self._notifiers), options, time.time, OpenPages.of(config))
        self.set = self._alarm.set

    async def run(self) -> None:
        if self._quiet:
            return
        async with asyncio.TaskGroup() as group:
            group.create_task(self._alarm.run())
            for notifier in self._notifiers.values():
                if isinstance(notifier, Alertmanager):
                    group.create_task(_repeat(notifier))


async def _repeat(notifier: Alertmanager) -> None:
    try:
        while True:
            await asyncio.sleep(notifier.refresh_every)
            notifier.refresh()
    finally:
        await notifier.close()
