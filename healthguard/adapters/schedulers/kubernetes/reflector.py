"""The one list-and-watch loop, as in client-go. It serves both nodes and pods, and writes nothing."""

import asyncio
import random
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from http import HTTPStatus
from typing import Protocol

import msgspec
import structlog

from healthguard.adapters.schedulers.kubernetes.api import ApiError, decode, status_error
from healthguard.adapters.schedulers.kubernetes.objects import ApiStatus, Bookmark, WatchEvent

STEADY_AFTER = 30.0
"""A watch that lasted this many seconds resets the back-off. A good list does not: only the watch may be failing."""
SHORTEST_WATCH = 1.0
FIRST_PAUSE = 0.25

log = structlog.get_logger()


class ReflectorStore(Protocol):
    """A local copy of all objects of one kind. Its methods may raise ApiError."""

    async def relist(self) -> int:
        """Replaces the copy with a new list from the server. Returns the list's resourceVersion."""

    def watch(self, version: int) -> AsyncGenerator[WatchEvent]:
        """Opens one watch for the changes after this resourceVersion."""

    def update(self, data: msgspec.Raw, deleted: bool) -> int:
        """Takes the object of one watch event. Returns its resourceVersion."""

    def fail(self, error: str) -> None:
        """The copy is stale until the next `relist`."""


class Reflector:
    """Keeps a store up to date: it lists, watches from the list's version, and lists again after any error.

    It owns the resourceVersion and the back-off, and decides which errors count as failures.
    """

    def __init__(self, resource: str, store: ReflectorStore, longest_pause: float, forbidden_pause: float = 0) -> None:
        """Give `forbidden_pause` for a resource that a site may deny us on purpose. It is the wait after a 403."""
        self._resource, self._store = resource, store
        self._longest_pause, self._forbidden_pause = longest_pause, forbidden_pause

    async def run(self) -> None:
        """Runs until it is cancelled."""
        pause, logged = FIRST_PAUSE, None
        while True:
            error, steady = await self._list_and_watch()
            if steady:
                pause, logged = FIRST_PAUSE, None
            denied = error.code == HTTPStatus.FORBIDDEN and self._forbidden_pause > 0
            # 410 Gone says that our resourceVersion has expired. That is routine, unless it happens again at once.
            routine = error.code == HTTPStatus.GONE and pause == FIRST_PAUSE
            if not routine:
                if logged != str(error):
                    logged = str(error)
                    (log.info if denied else log.warning)(f"cannot read the Kubernetes {self._resource}", cause=logged)
                self._store.fail(str(error))
            if denied:
                await self._back_off(self._forbidden_pause)
            elif not (steady or routine):
                await self._back_off(pause)
            if not steady:
                pause = min(2 * pause, self._longest_pause)

    async def _back_off(self, seconds: float) -> None:
        await asyncio.sleep(seconds + random.uniform(0, FIRST_PAUSE))

    async def _list_and_watch(self) -> tuple[ApiError, bool]:
        """Returns the first error, and whether the watch had lasted STEADY_AFTER by then."""
        listed = None
        try:
            version = await self._store.relist()
            listed = time.monotonic()
            while True:
                version = await self._watch(version)
        except ApiError as error:
            return error, listed is not None and time.monotonic() - listed >= STEADY_AFTER

    async def _watch(self, version: int) -> int:
        """Follows one watch until the server ends it. Returns the resourceVersion at which the next one starts."""
        began = time.monotonic()
        async with aclosing(self._store.watch(version)) as events:
            async for event in events:
                match event.type:
                    case "ADDED" | "MODIFIED" | "DELETED":
                        version = self._store.update(event.object, event.type == "DELETED")
                    case "BOOKMARK":
                        version = decode(event.object, Bookmark).metadata.resource_version
                    case "ERROR":
                        raise status_error(decode(event.object, ApiStatus), "watch", self._resource)
        await asyncio.sleep(max(0.0, began + SHORTEST_WATCH - time.monotonic()))
        return version
