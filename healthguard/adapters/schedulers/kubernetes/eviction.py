"""Lists and evicts the pods of a node or of a job. It uses only the Eviction API, and never deletes a pod."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path
from time import monotonic

import structlog

from healthguard.adapters.schedulers.kubernetes import patches
from healthguard.adapters.schedulers.kubernetes.api import ApiError, KubernetesApi
from healthguard.adapters.schedulers.kubernetes.dra import Dra
from healthguard.adapters.schedulers.kubernetes.nodes import CachedNode
from healthguard.adapters.schedulers.kubernetes.objects import DraDevice
from healthguard.adapters.schedulers.kubernetes.pods import JobLabels, Pod, pods_of
from healthguard.adapters.schedulers.kubernetes.slices import devices_of
from healthguard.model.drains import DrainRequest, DrainStatus, SickGpu
from healthguard.model.findings import GpuIdentity
from healthguard.model.report import Job
from healthguard.model.scheduling import Intent, NodeView, Owner
from healthguard.model.text import one_line

NODES_AT_ONCE = 16
EVICTIONS_AT_ONCE = 8
LONGEST_RETRY_AFTER = 120.0
OBSTACLES_SHOWN = 3
PODS_NAMED = 10
NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")

log = structlog.get_logger()


def own_pod() -> str | None:
    """The `namespace/pod` that this process runs in, if it does."""
    namespace = os.environ.get("POD_NAMESPACE")
    if not namespace and os.environ.get("KUBERNETES_SERVICE_HOST"):
        with suppress(OSError):
            namespace = NAMESPACE_FILE.read_text().strip()
    return f"{namespace}/{os.environ.get('POD_NAME') or socket.gethostname()}" if namespace else None


class Evictor:
    """Implements `empty` and `end_job` for KubernetesScheduler."""

    def __init__(
        self,
        api: KubernetesApi,
        dra: Dra,
        read_node: Callable[[str], Awaitable[CachedNode | None]],
        protected_namespaces: Collection[str],
    ) -> None:
        self._api, self._dra, self._read_node = api, dra, read_node
        self._protected_namespaces, self._own_pod = protected_namespaces, own_pod()
        self._nodes = asyncio.Semaphore(NODES_AT_ONCE)
        self._evictions = asyncio.Semaphore(EVICTIONS_AT_ONCE)
        self._retry_after: dict[str, tuple[float, str]] = {}
        """By pod UID: until when the server asked us to wait, and why."""
        self._blocked: dict[str, str] = {}
        """By node: the obstacle that its last Event named."""

    async def empty(self, requests: Sequence[DrainRequest]) -> dict[str, DrainStatus]:
        self._expire_waits()
        statuses = await asyncio.gather(*map(self._status, requests))
        return {request.node: status for request, status in zip(requests, statuses, strict=True)}

    async def end_job(self, job: Job, labels: JobLabels) -> str | None:
        """Lists the pods again, as their owner may have just labelled them. If one is exempt, none is evicted."""
        self._expire_waits()
        namespace, slash, _ = job.id.partition("/")
        if not namespace or not slash:
            return f"{one_line(job.id)} is not a Kubernetes job"
        try:
            listed = [pod async for page in self._api.pod_pages(namespace) for pod in page.items or ()]
            running = [
                pod for pod in pods_of(job, listed) if pod.spec.node_name and not pod.metadata.deletion_timestamp
            ]
            due = [pod for pod in running if pod.plugin_gpus or await self._claimed(pod)]
        except ApiError as error:
            return str(error)
        obstacles = [self._exemption(pod, labels) for pod in due]
        if not any(obstacles):
            obstacles = await asyncio.gather(*map(self._evict, due))
        return _summary(list(filter(None, obstacles)))

    def _exemption(self, pod: Pod, labels: JobLabels) -> str | None:
        if pod.part_of_node:
            return f"{pod.name} is a DaemonSet's or a static pod, and would come straight back"
        return f"{pod.name} is a standby" if labels.is_standby(pod) else self._protection(pod)

    def _expire_waits(self) -> None:
        now = monotonic()
        self._retry_after = {uid: entry for uid, entry in self._retry_after.items() if entry[0] > now}

    async def _status(self, request: DrainRequest) -> DrainStatus:
        try:
            async with self._nodes:
                return await self._empty(request)
        except ApiError as error:
            return DrainStatus(error=str(error))

    async def _empty(self, request: DrainRequest) -> DrainStatus:
        pods = await self._api.list_pods(request.node)
        # The node is read last, and not from the cache, because a person may have just returned it to service.
        node = await self._read_node(request.node)
        if node is None:
            return DrainStatus(error="Kubernetes has no such node")
        work = [pod for pod in sorted(pods, key=lambda pod: pod.name) if await self._is_work(pod)]
        affected, uncertain, uncertainty = (
            await self._pods_on(request.only, node.view, work) if request.only else (work, [], None)
        )
        running = [pod for pod in affected if pod.metadata.deletion_timestamp is None]
        obstacles = [uncertainty, *map(self._protection, running)]
        evicted: list[str] = []
        if request.evict and (due := [pod for pod in running if not self._protection(pod)]):
            if node.view.stopped_by is Owner.NOBODY and not node.tainted:
                obstacles.append("no pod is evicted while the node is in service")
            else:
                errors = await asyncio.gather(*map(self._evict, due))
                obstacles += errors
                evicted = [pod.name for pod, error in zip(due, errors, strict=True) if not error]
        blocked = _summary(list(filter(None, obstacles)))
        if request.evict:
            await self._tell(node.view, evicted, blocked)
        leaving = [pod.name for pod in affected if pod.metadata.deletion_timestamp or pod.name in evicted]
        return DrainStatus(
            work=tuple(pod.name for pod in work),
            to_end=tuple(pod.name for pod in affected + uncertain),
            blocked=blocked,
            ending=tuple(leaving) if blocked and request.evict else (),
        )

    async def _tell(self, view: NodeView, evicted: list[str], blocked: str | None) -> None:
        """Puts Events on the Node. An Event that cannot be made does not fail the eviction."""
        news = []
        if evicted:
            more = f" and {len(evicted) - PODS_NAMED} more" if len(evicted) > PODS_NAMED else ""
            news.append(("GpuNodeEvicted", f"healthguard evicted {', '.join(evicted[:PODS_NAMED])}{more}"))
        if blocked != self._blocked.pop(view.name, None) and blocked:
            news.append(("GpuNodeEvictionBlocked", f"Not evicted: {blocked}"))
        if blocked:
            self._blocked[view.name] = blocked
        for reason, message in news:
            event = patches.event(view, Intent(node=view.name, action=view.action), datetime.now(UTC))
            with suppress(ApiError):
                await self._api.create_event(
                    event | {"type": "Warning", "reason": reason, "message": one_line(message, 1000)}
                )

    def _protection(self, pod: Pod) -> str | None:
        if pod.name == self._own_pod:
            return f"{pod.name} holds a GPU, and is healthguard's own pod"
        if pod.metadata.namespace in self._protected_namespaces:
            return f"{pod.name} holds a GPU, and is in a protected namespace"
        return None

    async def _is_work(self, pod: Pod) -> bool:
        """A protected pod is never evicted, so it keeps a node from being empty only if it has a GPU."""
        if pod.part_of_node:
            return False
        return not self._protection(pod) or bool(pod.plugin_gpus or await self._claimed(pod))

    async def _claimed(self, pod: Pod) -> set[DraDevice]:
        namespace = pod.metadata.namespace
        return {device for name in pod.claims for device in (await self._dra.claim(namespace, name)).gpus}

    async def _pods_on(
        self, sick: Sequence[SickGpu], view: NodeView, work: list[Pod]
    ) -> tuple[list[Pod], list[Pod], str | None]:
        """Returns the pods that use these GPUs, the pods that may use them, and why that is not known."""
        gpus: dict[DraDevice, GpuIdentity] = {}
        claimed: dict[str, set[DraDevice]] = {}
        detail = ""
        if claimants := [pod for pod in work if pod.claims]:
            try:
                claimed = {pod.name: await self._claimed(pod) for pod in claimants}
                gpus = await self._dra.gpus(view.name)
            except ApiError as error:
                detail = f" ({error})"
        gpu_pods = [pod for pod in work if pod.plugin_gpus or claimed.get(pod.name) or (detail and pod.claims)]
        named: set[str] = set()
        unsure: set[str] = set()
        unmatched_gpus = []
        for gpu in sick:
            devices = devices_of(gpu.identity, gpus)
            named.update(gpu.jobs or (), (name for name, held in claimed.items() if held & devices))
            # An id without a namespace is a Slurm job, which says nothing about the pod around it.
            if gpu.jobs is None or not all("/" in job for job in gpu.jobs):
                may_be = {pod.name for pod in gpu_pods if not (devices and claimed.get(pod.name))}
                unsure |= may_be
                unmatched_gpus += [gpu.identity.label] if may_be else []
        if unsure and len(gpu_pods) == 1 and _holds_all(gpu_pods[0], claimed.get(gpu_pods[0].name, set()), view, gpus):
            named |= unsure
        uncertain = [pod for pod in work if pod.name in unsure - named]
        uncertainty = (
            f"nothing shows which pod is on {', '.join(unmatched_gpus)}{detail}, so those that may be are left running"
        )
        return [pod for pod in work if pod.name in named], uncertain, uncertainty if uncertain else None

    async def _evict(self, pod: Pod) -> str | None:
        """Returns why the pod cannot be evicted now, or None if it was evicted or is gone."""
        if waiting := self._retry_after.get(pod.metadata.uid):
            return waiting[1]
        try:
            async with self._evictions:
                await self._api.evict(pod)
        except ApiError as error:
            if error.code in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):  # The pod is gone or was replaced.
                return None
            obstacle = _obstacle(pod, error)
            if error.retry_after:
                until = monotonic() + min(error.retry_after, LONGEST_RETRY_AFTER)
                self._retry_after[pod.metadata.uid] = (until, obstacle)
            return obstacle
        log.info("evicted a pod", pod=pod.name)
        return None


def _holds_all(pod: Pod, claimed: set[DraDevice], view: NodeView, gpus: Collection[DraDevice]) -> bool:
    """Whether the pod has every GPU of the node. The node's label is read too: its capacity may omit a sick GPU."""
    label = view.labels.get("nvidia.com/gpu.count", "")
    total = max(view.gpus or 0, len(gpus), int(label) if label.isdecimal() else 0)
    return 0 < total <= max(pod.plugin_gpus, len(claimed))


def _obstacle(pod: Pod, error: ApiError) -> str:
    for cause in error.causes:
        if cause.reason == "DisruptionBudget":
            return f"{pod.name} is held by a disruption budget: {one_line(cause.message, 400)}"
    if "more than one PodDisruptionBudget" in str(error):
        return f"{pod.name} is under more than one disruption budget, and Kubernetes evicts no such pod"
    return f"{pod.name} cannot be evicted: {error}"


def _summary(obstacles: list[str]) -> str | None:
    more = [f"and {len(obstacles) - OBSTACLES_SHOWN} more"] if len(obstacles) > OBSTACLES_SHOWN else []
    return "; ".join(obstacles[:OBSTACLES_SHOWN] + more) or None
