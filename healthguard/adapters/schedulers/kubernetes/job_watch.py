"""Lists and watches pods, looks up their DRA claims, and tells the observer who holds and who waits. Writes nothing.

A claim cannot change while a bound pod uses it, so it is read once for each pod and not watched.
"""

import asyncio
import random
import time
from contextlib import aclosing, suppress
from http import HTTPStatus

import structlog

from healthguard.adapters.schedulers.base import JobObserver
from healthguard.adapters.schedulers.kubernetes.api import ApiError, KubernetesApi, decode, status_error
from healthguard.adapters.schedulers.kubernetes.dra import Dra
from healthguard.adapters.schedulers.kubernetes.jobs import JobLabels
from healthguard.adapters.schedulers.kubernetes.objects import ApiStatus, Bookmark, DraDevice, WatchEvent
from healthguard.adapters.schedulers.kubernetes.pod_index import ClaimedGpus, GpuPod, PodIndex
from healthguard.adapters.schedulers.kubernetes.pods import Pod
from healthguard.adapters.schedulers.kubernetes.reflector import FIRST_PAUSE, SHORTEST_WATCH, STEADY_AFTER
from healthguard.model.findings import GpuIdentity

FORBIDDEN_PAUSE = 300.0
PAUSE_IN_INTERVALS = 6
"""A list of every pod costs the server far more than one of the nodes, so the back-off goes further."""
GATHER = 0.25
"""Changes that follow within this time reach the observer together."""
CLAIMS_AGAIN_EVERY = 60.0
CLAIMS_AT_ONCE = 8

log = structlog.get_logger()


class JobWatch:
    def __init__(self, api: KubernetesApi, dra: Dra, labels: JobLabels, observer: JobObserver) -> None:
        self._api, self._dra, self._observer = api, dra, observer
        self._book = PodIndex(labels)
        self._position = 0
        self._stirred = asyncio.Event()
        self._claims_trouble: str | None = None

    async def run(self, interval: float) -> None:
        pause, said = FIRST_PAUSE, None
        while True:
            error, lasted = await self._follow()
            if lasted >= STEADY_AFTER:
                pause, said = FIRST_PAUSE, None
            forbidden = error.code == HTTPStatus.FORBIDDEN
            # The server forgets our place now and then, which is routine unless it keeps happening.
            if error.code != HTTPStatus.GONE or pause > FIRST_PAUSE:
                if said != str(error):
                    said = str(error)
                    (log.info if forbidden else log.warning)("cannot read the Kubernetes pods", cause=said)
                self._observer.jobs_failed(str(error))
            await asyncio.sleep(FORBIDDEN_PAUSE if forbidden else pause + random.uniform(0, FIRST_PAUSE))
            pause = min(2 * pause, PAUSE_IN_INTERVALS * interval)

    async def _follow(self) -> tuple[ApiError, float]:
        """Returns the first break, and how long the watch had lasted."""
        try:
            await self._list()
        except ApiError as error:
            return error, 0.0
        listed = time.monotonic()
        async with asyncio.TaskGroup() as group:
            telling = group.create_task(self._tell_changes())
            failure = await self._watch()
            telling.cancel()
        return failure, time.monotonic() - listed

    async def _list(self) -> None:
        book, seen = self._book, set()
        async for page in self._api.pod_pages():
            self._position = page.metadata.resource_version
            for pod in page.items or ():
                seen.add(pod.metadata.uid)
                book.put(pod)
        book.keep_only(seen)
        await self._read_claims(list(book.unread.values()))
        book.changed.clear()
        self._observer.allocations({node: held for node in book.nodes() if (held := book.holdings(node))}, True)
        self._observer.pending_jobs(book.demand())

    async def _watch(self) -> ApiError:
        try:
            while True:
                began = time.monotonic()
                async with aclosing(self._api.watch_pods(self._position)) as events:
                    async for event in events:
                        self._take(event)
                await asyncio.sleep(max(0.0, began + SHORTEST_WATCH - time.monotonic()))
        except ApiError as error:
            return error

    def _take(self, event: WatchEvent) -> None:
        if event.type == "ERROR":
            raise status_error(decode(event.object, ApiStatus), "watch", "pods")
        if event.type == "BOOKMARK":
            self._position = decode(event.object, Bookmark).metadata.resource_version
            return
        pod = decode(event.object, Pod)
        self._position = pod.metadata.resource_version
        if event.type == "DELETED":
            self._book.remove(pod.metadata.uid)
        else:
            self._book.put(pod)
        if self._book.changed:
            self._stirred.set()

    async def _tell_changes(self) -> None:
        book, again = self._book, time.monotonic() + CLAIMS_AGAIN_EVERY
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(again - time.monotonic()):
                    await self._stirred.wait()
            self._stirred.clear()
            if retry := time.monotonic() >= again:
                again = time.monotonic() + CLAIMS_AGAIN_EVERY
            await self._read_claims(list(book.unread.values()) if retry else book.untried())
            changed, book.changed = book.changed, set()
            if nodes := changed - {""}:
                self._observer.allocations({node: book.holdings(node) for node in nodes}, False)
            if "" in changed:
                self._observer.pending_jobs(book.demand())
            await asyncio.sleep(GATHER)

    async def _read_claims(self, pods: list[GpuPod]) -> None:
        """After a failure that is not about one claim, the rest are left for the next attempt."""
        queue = iter(pods)
        cards: dict[str, dict[DraDevice, GpuIdentity]] = {}
        failures: list[ApiError] = []

        async def work() -> None:
            for pod in queue:
                claimed, final = ClaimedGpus(len(pod.claims) if pod.node else 0), False
                try:
                    if not failures:
                        claimed, final = await self._claims_of(pod, cards)
                except ApiError as error:
                    if error.code != HTTPStatus.NOT_FOUND:
                        failures.append(error)
                self._book.settle(pod, claimed, final)

        await asyncio.gather(*(work() for _ in range(min(CLAIMS_AT_ONCE, len(pods)))))
        if failures and self._claims_trouble != str(failures[0].code):
            log.warning("cannot tell which GPUs DRA claims hold", cause=str(failures[0]))
        if pods:
            self._claims_trouble = str(failures[0].code) if failures else None

    async def _claims_of(self, pod: GpuPod, cards: dict[str, dict[DraDevice, GpuIdentity]]) -> tuple[ClaimedGpus, bool]:
        """Also returns whether the answer is final. `cards` keeps each node's for the rest of the batch."""
        claims = [await self._dra.claim(pod.namespace, name) for name in pod.claims]
        if not pod.node:
            return ClaimedGpus(sum(claim.wanted for claim in claims)), True
        devices = {device for claim in claims for device in claim.gpus}
        if not devices:
            return ClaimedGpus(), True
        if pod.node not in cards:
            cards[pod.node] = await self._dra.cards(pod.node)
        found = [cards[pod.node].get(device, GpuIdentity()) for device in devices]
        names = [name for card in found if (name := card.uuid or card.pci)]
        return ClaimedGpus(len(devices), tuple(sorted(set(names)))), len(names) == len(devices)
