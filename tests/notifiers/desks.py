"""A ticket system's stand-in with a notifier and a dispatcher for it, on one virtual clock."""

import asyncio
import json
from contextlib import asynccontextmanager
from functools import partial

from healthguard.adapters.store.store import Store
from healthguard.config.settings import load_config
from healthguard.controller.dispatcher import Dispatcher
from tests.standins.github import GitHub
from tests.standins.jira import Jira
from tests.standins.servicenow import ServiceNow
from tests.standins.tracker import SECRET, Clock
from tests.store.samples import NOW, finding, message, sending

SERVICES = {
    "jira-cloud": partial(Jira, cloud=True),
    "jira-data-center": partial(Jira, cloud=False),
    "github": GitHub,
    "servicenow": ServiceNow,
}


def read_settings(folder, entry):
    (folder / "config.yaml").write_text(f"state: state\nnotify:\n  - {json.dumps(entry)}\n")
    return load_config(folder / "config.yaml").file.notify[0]


def lose(work):
    work()


class Desk:
    def __init__(self, service, folder, store):
        self.service, self.clock, self.folder, self.store = service, service.clock, folder, store
        self.options = {}
        self._running = None

    def build(self):
        settings = read_settings(self.folder, self.service.settings() | self.options)
        return settings.build(self.clock, self.clock.sleep)

    def restart(self, **options):
        """A new notifier over the same store."""
        self.options |= options
        self.clock.now += 1
        self.notifier = self.build()
        self.dispatcher = Dispatcher(self.store, {"desk": self.notifier}, self._sleep)

    async def lose_database(self):
        await self.store.close()
        self.store = await Store.open(self.folder / "afresh")
        self.restart()

    def news(self, summary="gpu017: Xid 79", status="firing", key="a", **changes):
        self.clock.now += 1
        usual = {"time": self.clock(), "findings": [finding(opened=self.clock())]}
        return message(key, status, summary, **usual | changes)

    async def tell(self, *arguments, **changes):
        await self.notifier.send(self.news(*arguments, **changes))

    async def post(self, *messages, channel="desk"):
        await self.store.commit(sending(*messages, channel=channel))
        self.dispatcher.wake()

    def start(self):
        self._running = asyncio.create_task(self.dispatcher.run())

    async def stop(self):
        if running := self._running:
            running.cancel()
            await asyncio.wait([running])
            assert running.cancelled(), running.exception()
            self._running = None

    async def until(self, check):
        async with asyncio.timeout(120):
            while not check():
                assert not self._running.done(), self._running.exception()
                await asyncio.sleep(0.001)

    async def drained(self):
        await self.until(lambda: not self.dispatcher.status()[0].pending)

    async def _sleep(self, seconds):
        self.clock.now += seconds
        await asyncio.sleep(0)


@asynccontextmanager
async def open_desk(name, folder):
    (folder / "secret").write_text(SECRET + "\n")
    with SERVICES[name](Clock(NOW)) as service:
        desk = Desk(service, folder, await Store.open(folder / "state"))
        desk.restart()
        try:
            yield desk
        finally:
            await desk.stop()
            await desk.store.close()
        assert service.violations == []
