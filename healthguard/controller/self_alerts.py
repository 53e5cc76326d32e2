"""Pages about the controller itself. They bypass the store and the outbox, which may be what is broken.

There are three cases. A running controller cannot store or cannot decide (`SelfAlert`). A shared database cannot be
used, so nobody leads (`DatabaseAlert`). The controller cannot start on its state (`page_if_unusable`).
"""

import asyncio
import hashlib
import os
import stat
import tempfile
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from healthguard.adapters.notifiers.base import Resender
from healthguard.adapters.store.errors import InUse, StoreError
from healthguard.config.settings import Config
from healthguard.controller.dispatcher import DirectSender, Dispatcher, resend_incidents
from healthguard.controller.supervisor import Supervisor
from healthguard.core.options import CoreOptions, Mode
from healthguard.model.findings import Severity
from healthguard.model.messages import Message

STORE = "store", "store its decisions"
DECISIONS = "controller", "make decisions"
"""The `name` and `ability` of each SelfAlert."""
TRY_AGAIN_AFTER = 5.0
EXIT_TIMEOUT = 20.0
"""How long a controller that cannot start waits for its page to be delivered."""
REMIND_AFTER = 3600.0
"""The least time between two pages about a failed start. systemd and Kubernetes restart us every few seconds."""


class OpenPages:
    """Notes which self-alerts may be open, so that the controller's next run can resolve them.

    Each note is an empty file, which can be made even on a full disk, in each of a few folders. If the notes are lost,
    only a resolve is lost, so every failure here is ignored.
    """

    def __init__(self, folders: Sequence[Path], owner: str) -> None:
        self._folders, self._owner = folders, owner

    @classmethod
    def of(cls, config: Config) -> Self:
        """The state folder survives a reboot. The temporary folder survives when the state folder is moved aside."""
        state = config.file.state
        folders = [state] if isinstance(state, Path) else []
        with suppress(OSError):
            folders.append(Path(tempfile.gettempdir()))
        return cls(folders, f"{os.getuid()} {state} {config.file.listen}")

    def age(self, key: str, channel: str) -> float | None:
        """Seconds since the page was noted, or None if there is no note."""
        ages = []
        for path in self._paths(key, channel):
            with suppress(OSError):
                found = path.lstat()
                if stat.S_ISREG(found.st_mode) and found.st_uid == os.getuid():
                    ages.append(time.time() - found.st_mtime)
        return min(ages, default=None)

    def note(self, key: str, channel: str) -> None:
        self.forget(key, channel)
        for path in self._paths(key, channel):
            with suppress(OSError):
                # O_EXCL does not follow a link that someone else has put in a shared folder.
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))

    def forget(self, key: str, channel: str) -> None:
        for path in self._paths(key, channel):
            with suppress(OSError):
                path.unlink()

    def _paths(self, key: str, channel: str) -> Iterator[Path]:
        name = hashlib.sha256(repr((self._owner, key, channel)).encode()).hexdigest()[:24]
        return (folder / f"healthguard-page-{name}" for folder in self._folders)


class SelfAlert:
    """One page about the controller. Its owner calls `set`, and `run` keeps the notifiers up to date."""

    def __init__(
        self,
        name: str,
        ability: str,
        sender: Dispatcher | DirectSender,
        options: CoreOptions,
        clock: Callable[[], float],
        pages: OpenPages | None = None,
    ) -> None:
        """`name` ends the incident's key, and `ability` completes the sentence "healthguard cannot ..."."""
        self._ability, self._sender, self._clock, self._pages = ability, sender, clock, pages
        self._cluster = options.planner.cluster
        self._key = f"{self._cluster}-{name}"
        self.failed_start_key = f"{self._key} at the start"
        """The note that a controller which could not start has had this page delivered."""
        self._link, routes = options.incidents.link([]), options.routes
        self._routes = {name: route for name, route in routes.items() if Severity.PAGE in route.severities} or routes
        self._changed = {channel: asyncio.Event() for channel in self._routes}
        self._recipients: Collection[str] = ()
        self._error: str | None = None
        self._known = False

    def set(self, error: str | None) -> None:
        """Pages, or with None resolves the page. A page that an earlier run left open stays so until the first call."""
        if error != self._error or not self._known:
            if self._error is None:
                self._recipients = self.choose_recipients()
            self._error, self._known = error, True
            for changed in self._changed.values():
                changed.set()

    def choose_recipients(self) -> Collection[str]:
        """The pagers that are on duty for the whole fleet, or else any that are on duty, or else all of them."""
        now = self._clock()
        on_duty = {channel for channel, route in self._routes.items() if route.is_open(now)}
        return {channel for channel in on_duty if not self._routes[channel].narrow} or on_duty or set(self._routes)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for channel, changed in self._changed.items():
                group.create_task(self._keep_notified(channel, changed))

    async def _keep_notified(self, channel: str, changed: asyncio.Event) -> None:
        # Whether the page is open at this notifier. None if that is not known.
        is_open = None if self._pages and self._pages.age(self._key, channel) is not None else False
        while True:
            await changed.wait()
            changed.clear()
            while (firing := self._error is not None and channel in self._recipients) != is_open:
                message = self.message(self._error if firing else None)
                if firing and self._pages:
                    await _wait_briefly(self._pages.note, self._key, channel)
                if not await self._sender.send_now(channel, message):
                    # It may have arrived with only its reply lost, so whichever state comes next must be sent.
                    is_open = None
                    await asyncio.sleep(TRY_AGAIN_AFTER)
                    continue
                is_open = firing
                if not firing and self._pages:
                    await _wait_briefly(self._pages.forget, self.failed_start_key, channel)
                    await _wait_briefly(self._pages.forget, self._key, channel)

    def message(self, error: str | None) -> Message:
        """The page, or with None its resolve."""
        failing = f"cannot {self._ability}, so sick nodes may stay in service with nobody told: {error}"
        return Message(
            key=self._key,
            cluster=self._cluster,
            status="resolved" if error is None else "firing",
            severity=Severity.PAGE,
            summary=f"[{self._cluster}] healthguard {f'can {self._ability} again' if error is None else failing}",
            nodes=[],
            findings=[],
            link=self._link,
            time=self._clock(),
        )


async def _wait_briefly(work: Callable[[str, str], None], key: str, channel: str) -> None:
    """The disk may be what hangs, and the page must not wait for it."""
    await asyncio.wait([asyncio.ensure_future(asyncio.to_thread(work, key, channel))], timeout=1)


class DatabaseAlert(SelfAlert):
    """Pages when a shared database cannot be used. The election calls `set`.

    Nobody leads then, so this page is sent outside any term and is not fenced. It has notifiers of its own, so that
    nothing which a term has queued can be sent along with it.
    """

    def __init__(self, config: Config, options: CoreOptions) -> None:
        self._observing = options.planner.mode is Mode.OBSERVE
        self._notifiers = {entry.channel: entry.build() for entry in config.file.notify}
        super().__init__(*STORE, DirectSender(self._notifiers), options, time.time, OpenPages.of(config))

    async def run(self) -> None:
        if not self._observing:
            async with asyncio.TaskGroup() as group:
                group.create_task(super().run())
                group.create_task(resend_incidents(self._notifiers, lambda channel: (), {}, Supervisor()))


async def page_if_unusable(serving: Awaitable[None], config: Config, dry_run: bool) -> None:
    """Runs the controller, and pages if it cannot start on its state. The next run that can start resolves the page."""
    try:
        await serving
    except StoreError as error:
        if not isinstance(error, InUse) and config.options(dry_run).planner.mode is not Mode.OBSERVE:
            await _page_failed_start(config, f"it does not start, because {error}")
        raise


async def _page_failed_start(config: Config, error: str) -> None:
    notifiers = {entry.channel: entry.build() for entry in config.file.notify}
    sender, pages = DirectSender(notifiers), OpenPages.of(config)
    alert = SelfAlert(*STORE, sender, config.options(), time.time, pages)
    message = alert.message(error)

    async def page(channel: str) -> None:
        # This needs a note of its own, because the alert's note says only that the page may have arrived.
        age = pages.age(alert.failed_start_key, channel)
        if age is None or not 0 <= age < REMIND_AFTER or isinstance(notifiers[channel], Resender):
            pages.note(message.key, channel)
            if await sender.send_now(channel, message):
                pages.note(alert.failed_start_key, channel)

    if tasks := [asyncio.create_task(page(channel)) for channel in alert.choose_recipients()]:
        await asyncio.wait(tasks, timeout=EXIT_TIMEOUT)
