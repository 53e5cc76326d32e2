"""A page about the controller itself. It goes past the outbox, which may be the very thing that is broken."""

import asyncio
from collections.abc import Callable, Collection

from healthguard.controller.dispatcher import DirectSender, Dispatcher
from healthguard.controller.open_pages import OpenPages
from healthguard.core.options import CoreOptions
from healthguard.model.findings import Severity
from healthguard.model.messages import Message

TRY_AGAIN_AFTER = 5.0
STORE = "store", "store its decisions"
DECISIONS = "controller", "make decisions"


class SelfAlert:
    def __init__(
        self,
        name: str,
        ability: str,
        dispatcher: Dispatcher | DirectSender,
        options: CoreOptions,
        clock: Callable[[], float],
        pages: OpenPages | None = None,
    ) -> None:
        """`ability` follows "healthguard cannot"."""
        self._ability, self._courier, self._clock, self._pages = ability, dispatcher, clock, pages
        self._cluster = options.planner.cluster
        self._key = f"{self._cluster}-{name}"
        self.last_word = f"{self._key} at the start"
        """Noted once a controller that could not start has had this page delivered."""
        self._link, routes = options.incidents.link([]), options.routes
        self._routes = {name: route for name, route in routes.items() if Severity.PAGE in route.severities} or routes
        self._news = {channel: asyncio.Event() for channel in self._routes}
        self._audience: Collection[str] = ()
        self._cause: str | None = None
        self._known = False

    def set(self, cause: str | None) -> None:
        """Pages, or with None resolves the page. One that an earlier run left open stays so until the first call."""
        if cause != self._cause or not self._known:
            if self._cause is None:
                self._audience = self.choose()
            self._cause, self._known = cause, True
            for news in self._news.values():
                news.set()

    def choose(self) -> Collection[str]:
        """The pagers on duty for the whole fleet; failing those, any on duty; failing those, all. It cannot wait."""
        now = self._clock()
        on_duty = {channel for channel, route in self._routes.items() if route.is_open(now)}
        return {channel for channel in on_duty if not self._routes[channel].narrow} or on_duty or set(self._routes)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for channel, news in self._news.items():
                group.create_task(self._keep_told(channel, news))

    async def _keep_told(self, channel: str, news: asyncio.Event) -> None:
        told = None if self._pages and self._pages.age(self._key, channel) is not None else False
        while True:
            await news.wait()
            news.clear()
            while (firing := self._cause is not None and channel in self._audience) != told:
                message = self.message(self._cause if firing else None)
                if firing and self._pages:
                    await _briefly(self._pages.note, self._key, channel)
                if not await self._courier.send_now(channel, message):
                    # It may have arrived with only its reply lost, so whichever state comes next must be sent.
                    told = None
                    await asyncio.sleep(TRY_AGAIN_AFTER)
                    continue
                told = firing
                if not firing and self._pages:
                    await _briefly(self._pages.forget, self.last_word, channel)
                    await _briefly(self._pages.forget, self._key, channel)

    def message(self, cause: str | None) -> Message:
        """The page, or with None its resolve."""
        trouble = f"cannot {self._ability}, so sick nodes may stay in service with nobody told: {cause}"
        return Message(
            key=self._key,
            cluster=self._cluster,
            status="resolved" if cause is None else "firing",
            severity=Severity.PAGE,
            summary=f"[{self._cluster}] healthguard {f'can {self._ability} again' if cause is None else trouble}",
            nodes=[],
            findings=[],
            link=self._link,
            time=self._clock(),
        )


async def _briefly(work: Callable[[str, str], None], key: str, channel: str) -> None:
    """The disk may be what hangs, and the page must not wait for it."""
    await asyncio.wait([asyncio.ensure_future(asyncio.to_thread(work, key, channel))], timeout=1)
