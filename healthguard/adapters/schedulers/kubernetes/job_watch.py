"""Watches pods and their DRA claims, and reports which jobs have GPUs and which wait for them. It writes nothing.

A claim cannot change while a bound pod uses it. So it is read once for each pod, and is not watched.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from http import HTTPStatus

import msgspec
import structlog

from healthguard.adapters.schedulers.base import JobObserver
from healthguard.adapters.schedulers.kubernetes.api import ApiError, KubernetesApi, decode
from healthguard.adapters.schedulers.kubernetes.dra import Dra
from healthguard.adapters.schedulers.kubernetes.objects import DraDevice, WatchEvent
from healthguard.adapters.schedulers.kubernetes.pod_index import UNBOUND, ClaimedGpus, GpuPod, PodIndex
from healthguard.adapters.schedulers.kubernetes.pods import JobLabels, Pod
from healthguard.adapters.schedulers.kubernetes.reflector import Reflector
from healthguard.model.findings import GpuIdentity

FORBIDDEN_PAUSE = 300.0
PAUSE_IN_INTERVALS = 6
"""The longest back-off. A list of all pods costs the server far more than a list of the nodes."""
BATCH_SECONDS = 0.25
"""Changes that follow within this time reach the observer together."""
CLAIMS_AGAIN_EVERY = 60.0
CLAIMS_AT_ONCE = 8

log = structlog.get_logger()


class JobWatch:
    """The ReflectorStore for pods. It owns a PodIndex, and is the only caller of the job observer."""

    def __init__(self, api: KubernetesApi, dra: Dra, labels: JobLabels, observer: JobObserver) -> None:
        self._api, self._dra, self._observer = api, dra, observer
        self._index = PodIndex(labels)
        self._synced = False
        """Whether the observer has a complete list, to which changes can be added."""
        self._changed = asyncio.Event()
        self._claims_error: str | None = None

    async def run(self, interval: float) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._report_changes())
            await Reflector("pods", self, PAUSE_IN_INTERVALS * interval, FORBIDDEN_PAUSE).run()

    async def relist(self) -> int:
        index, seen, self._synced = self._index, set(), False
        async for page in self._api.pod_pages():
            for pod in page.items or ():
                seen.add(pod.metadata.uid)
                index.put(pod)
        index.keep_only(seen)
        await self._read_claims(list(index.unread.values()))
        index.changed.clear()
        self._synced = True
        self._observer.allocations({node: found for node in index.nodes() if (found := index.allocations(node))}, True)
        self._observer.pending_jobs(index.pending_jobs())
        return page.metadata.resource_version

    def watch(self, version: int) -> AsyncGenerator[WatchEvent]:
        return self._api.watch_pods(version)

    def update(self, data: msgspec.Raw, deleted: bool) -> int:
        pod = decode(data, Pod)
        if deleted:
            self._index.remove(pod.metadata.uid)
        else:
            self._index.put(pod)
        if self._index.changed:
            self._changed.set()
        return pod.metadata.resource_version

    def fail(self, error: str) -> None:
        self._synced = False
        self._observer.jobs_failed(error)

    async def _report_changes(self) -> None:
        index, retry_at = self._index, time.monotonic() + CLAIMS_AGAIN_EVERY
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(retry_at - time.monotonic()):
                    await self._changed.wait()
            self._changed.clear()
            if retry := time.monotonic() >= retry_at:
                retry_at = time.monotonic() + CLAIMS_AGAIN_EVERY
            if self._synced:
                await self._read_claims(list(index.unread.values()) if retry else index.untried())
            # The watch may have failed while the claims were read.
            if self._synced:
                changed, index.changed = index.changed, set()
                if nodes := changed - {UNBOUND}:
                    self._observer.allocations({node: index.allocations(node) for node in nodes}, False)
                if UNBOUND in changed:
                    self._observer.pending_jobs(index.pending_jobs())
            await asyncio.sleep(BATCH_SECONDS)

    async def _read_claims(self, pods: list[GpuPod]) -> None:
        """After any error but a missing claim, the remaining pods are left for the next attempt."""
        queue = iter(pods)
        gpus: dict[str, dict[DraDevice, GpuIdentity]] = {}
        failures: list[ApiError] = []

        async def work() -> None:
            for pod in queue:
                claimed, final = ClaimedGpus(len(pod.claims) if pod.node else 0), False
                try:
                    if not failures:
                        claimed, final = await self._claims_of(pod, gpus)
                except ApiError as error:
                    if error.code != HTTPStatus.NOT_FOUND:
                        failures.append(error)
                self._index.set_claimed(pod, claimed, final)

        await asyncio.gather(*(work() for _ in range(min(CLAIMS_AT_ONCE, len(pods)))))
        if failures and self._claims_error != str(failures[0].code):
            log.warning("cannot tell which GPUs DRA claims hold", cause=str(failures[0]))
        if pods:
            self._claims_error = str(failures[0].code) if failures else None

    async def _claims_of(self, pod: GpuPod, gpus: dict[str, dict[DraDevice, GpuIdentity]]) -> tuple[ClaimedGpus, bool]:
        """Returns the pod's GPUs, and whether all of them are known. `gpus` caches each node's ResourceSlices."""
        claims = [await self._dra.claim(pod.namespace, name) for name in pod.claims]
        if not pod.node:
            return ClaimedGpus(sum(claim.wanted for claim in claims)), True
        devices = {device for claim in claims for device in claim.gpus}
        if not devices:
            return ClaimedGpus(), True
        if pod.node not in gpus:
            gpus[pod.node] = await self._dra.gpus(pod.node)
        found = [gpus[pod.node].get(device, GpuIdentity()) for device in devices]
        names = [name for gpu in found if (name := gpu.uuid or gpu.pci)]
        return ClaimedGpus(len(devices), tuple(sorted(set(names)))), len(names) == len(devices)
