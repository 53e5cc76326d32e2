"""Keeps the cache up to date: lists the nodes, watches from there, and lists again after any break. Writes nothing."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from http import HTTPStatus

import structlog
from tenacity import AsyncRetrying, retry_if_exception_type, wait_exponential, wait_random

from healthguard.adapters.schedulers.kubernetes.api import ApiError, KubernetesApi, decode, status_error
from healthguard.adapters.schedulers.kubernetes.cache import NodeCache
from healthguard.adapters.schedulers.kubernetes.nodes import CachedNode
from healthguard.adapters.schedulers.kubernetes.objects import ApiStatus, Bookmark, NodeObject, WatchEvent

STEADY_AFTER = 30.0
"""A watch that lasted this long starts the back-off afresh. A list does not: the watch may be what is refused."""
SHORTEST_WATCH = 1.0
FIRST_PAUSE = 0.25

log = structlog.get_logger()


class NodeReflector:
    def __init__(
        self, api: KubernetesApi, cache: NodeCache, longest_pause: float, read_rules: Callable[[], Awaitable[None]]
    ) -> None:
        self._read_rules = read_rules
        self._api = api
        self._cache = cache
        self._pause = wait_exponential(FIRST_PAUSE, max=longest_pause) + wait_random(0, FIRST_PAUSE)

    async def run(self) -> None:
        while True:
            await AsyncRetrying(retry=retry_if_exception_type(ApiError), wait=self._pause)(self._follow)

    async def _follow(self) -> None:
        """Ends at the first break. Raises unless the watch had been steady."""
        listed = None
        try:
            await self._list()
            listed = time.monotonic()
            while True:
                await self._watch()
        except ApiError as error:
            steady = listed is not None and time.monotonic() - listed >= STEADY_AFTER
            if steady and error.code == HTTPStatus.GONE:  # The server forgot our place, which is routine.
                return
            log.warning("cannot read the Kubernetes nodes", cause=str(error))
            self._cache.fail(str(error))
            if not steady:
                raise

    async def _list(self) -> None:
        self._cache.begin_list()
        nodes: dict[str, CachedNode] = {}
        token = ""
        while True:
            page = await self._api.list_nodes(token)
            nodes.update((item.metadata.name, self._cache.read(item)) for item in page.items or ())
            if not (token := page.metadata.next_page):
                break
        await self._read_rules()
        self._cache.end_list(nodes, page.metadata.resource_version)

    async def _watch(self) -> None:
        began = time.monotonic()
        async with aclosing(self._api.watch_nodes(self._cache.position)) as events:
            async for event in events:
                self._take(event)
        await asyncio.sleep(max(0.0, began + SHORTEST_WATCH - time.monotonic()))

    def _take(self, event: WatchEvent) -> None:
        match event.type:
            case "ADDED" | "MODIFIED":
                self._cache.watched(decode(event.object, NodeObject))
            case "DELETED":
                self._cache.deleted(decode(event.object, NodeObject))
            case "BOOKMARK":
                self._cache.position = decode(event.object, Bookmark).metadata.resource_version
            case "ERROR":
                raise status_error(decode(event.object, ApiStatus), "watch", "nodes")
