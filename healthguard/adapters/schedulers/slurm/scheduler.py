"""Polls Slurm for views, and applies intents by reading, writing and reading back.

Slurm has no conditional update. A change that someone makes between our read and our write can be overwritten.
"""

import asyncio
import itertools
import math
from collections.abc import Iterable, Sequence

import structlog
from tenacity import AsyncRetrying, retry_if_exception_type, wait_exponential

from healthguard.adapters.schedulers.base import JobObserver, Observer
from healthguard.adapters.schedulers.slurm import rebooting
from healthguard.adapters.schedulers.slurm.job_poller import JobOptions, JobPoller
from healthguard.adapters.schedulers.slurm.nodes import NodeUpdate, SlurmError, SlurmNode, Transport
from healthguard.adapters.schedulers.slurm.requeue import EvictionOptions, Requeuer
from healthguard.adapters.schedulers.slurm.topology import Topology
from healthguard.adapters.schedulers.slurm.updates import UnsafeUpdateError, update_for
from healthguard.adapters.schedulers.slurm.views import view_of
from healthguard.model.drains import DrainRequest, DrainStatus
from healthguard.model.report import Job
from healthguard.model.scheduling import Intent, NodeView

MAX_BACK_OFF = 30.0
_VIEWED_INLINE = 500
_UNKNOWN = "Slurm has no such node"

log = structlog.get_logger(scheduler="slurm")


class SlurmScheduler:
    def __init__(
        self,
        transport: Transport,
        interval: float,
        eviction: EvictionOptions | None = None,
        jobs: JobOptions | None = None,
    ) -> None:
        self._transport = transport
        self._emptier = Requeuer(transport, eviction or EvictionOptions())
        self._keeper = JobPoller(transport, interval, jobs or JobOptions())
        self._interval = interval
        self.topology = Topology()
        self._observer: Observer | None = None
        self._synced = False
        self._views: dict[str, NodeView] = {}
        self._turns = itertools.count()
        self._applied: dict[str, float] = {}
        """The turn at which `apply` last finished with a node. A poll from an earlier turn says nothing about it."""

    async def watch(self, observer: Observer) -> None:
        self._observer, self._synced = observer, False
        first = min(self._interval, 1.0)
        following = asyncio.create_task(self.topology.follow())
        try:
            while True:
                async for attempt in AsyncRetrying(
                    retry=retry_if_exception_type(SlurmError),
                    wait=wait_exponential(multiplier=first, max=MAX_BACK_OFF),
                ):
                    with attempt:
                        await self._poll(observer)
                await asyncio.sleep(self._interval)
        finally:
            self._observer = None
            following.cancel()
            await asyncio.wait([following])

    async def apply(self, intents: Sequence[Intent]) -> dict[str, str]:
        wanted = {intent.node: intent for intent in intents}
        self._applied.update(dict.fromkeys(wanted, math.inf))
        try:
            updates, failures = await self._compare(wanted)
            if updates:
                failures |= await self._write(updates, wanted)
            return failures
        finally:
            self._applied.update(dict.fromkeys(wanted, next(self._turns)))

    async def empty(self, requests: Sequence[DrainRequest]) -> dict[str, DrainStatus]:
        return await self._emptier.empty(requests)

    async def watch_jobs(self, observer: JobObserver) -> None:
        await self._keeper.watch(observer)

    async def end_job(self, job: Job) -> str | None:
        return await self._keeper.end(job)

    async def reboot(self, node: str) -> str | None:
        return await rebooting.reboot(self._transport, node)

    async def close(self) -> None:
        await self._transport.close()

    async def _poll(self, observer: Observer) -> None:
        turn = next(self._turns)
        try:
            nodes = await self._transport.read()
        except SlurmError as error:
            log.warning("cannot read the nodes", cause=str(error))
            self._synced = False
            observer.failed(str(error))
            raise
        self._keeper.note_nodes(nodes.values())
        views = (
            await asyncio.to_thread(_views, nodes.values()) if len(nodes) > _VIEWED_INLINE else _views(nodes.values())
        )
        views = {name: self.topology.place(view) for name, view in views.items()}

        self._applied = {name: finished for name, finished in self._applied.items() if finished > turn}
        before = self._views
        for name in before.keys() & {*self._applied, *(node.name for node in nodes.values() if not node.readable)}:
            views[name] = before[name]
        self._views = views
        if not self._synced:
            self._synced = True
            observer.synced(list(views.values()))
            return
        for name in before.keys() - views.keys():
            observer.removed(name)
        for view in [view for name, view in views.items() if view != before.get(name)]:
            observer.changed(view)

    async def _compare(self, wanted: dict[str, Intent]) -> tuple[dict[str, NodeUpdate], dict[str, str]]:
        """Reads the nodes. Returns the updates that they need, and the cause for each that cannot have one."""
        updates: dict[str, NodeUpdate] = {}
        failures: dict[str, str] = {}
        try:
            nodes = await self._transport.read(list(wanted)) if wanted else {}
        except SlurmError as error:
            return updates, dict.fromkeys(wanted, str(error))
        for name, intent in wanted.items():
            if name not in nodes:
                failures[name] = _UNKNOWN
                continue
            try:
                if update := update_for(nodes[name], intent):
                    updates[name] = update
            except UnsafeUpdateError as error:
                failures[name] = str(error)
            self._tell(nodes[name])
        return updates, failures

    async def _write(self, updates: dict[str, NodeUpdate], wanted: dict[str, Intent]) -> dict[str, str]:
        complaints = await self._transport.write(updates)
        left, failures = await self._compare({name: wanted[name] for name in updates})
        for name in left:
            failures[name] = complaints.get(name, "Slurm accepted the update, but the node does not show it")
        for name, update in updates.items():
            if name not in failures:
                log.debug("node updated", node=name, state=update.state, reason=update.reason, weight=update.weight)
        return failures

    def _tell(self, node: SlurmNode) -> None:
        """An unreadable node keeps its last view: a drain that merely cannot be seen has not been lifted."""
        if node.readable and (view := self.topology.place(view_of(node))) != self._views.get(node.name):
            self._views[node.name] = view
            if self._observer is not None:
                self._observer.changed(view)


def _views(nodes: Iterable[SlurmNode]) -> dict[str, NodeView]:
    return {node.name: view_of(node) for node in nodes}
