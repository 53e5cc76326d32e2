"""Polls Slurm for views, and applies intents by reading, writing and reading back.

Slurm has no conditional update. A change that someone makes between our read and our write can be overwritten.
"""

import asyncio
import itertools
import math
from collections.abc import Collection, Iterable, Sequence

import structlog
from tenacity import AsyncRetrying, retry_if_exception_type, wait_exponential

from healthguard.adapters.schedulers.base import JobObserver, Observer
from healthguard.adapters.schedulers.slurm import rebooting
from healthguard.adapters.schedulers.slurm.history import NodeHistory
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
    """Implements Scheduler, Rebooter, Waker, GuardsRepairs and JobSource over any transport. It owns the last views."""

    def __init__(
        self,
        transport: Transport,
        interval: float,
        eviction: EvictionOptions | None = None,
        jobs: JobOptions | None = None,
        topology: Topology | None = None,
    ) -> None:
        self._transport = transport
        self._requeuer = Requeuer(transport, eviction or EvictionOptions())
        self._job_poller = JobPoller(transport, interval, jobs or JobOptions())
        self._interval = interval
        self._topology = topology or Topology()
        self._observer: Observer | None = None
        self._synced = False
        self._views: dict[str, NodeView] = {}
        self._history = NodeHistory()
        self._despite: Collection[str] = ()
        self._sequence = itertools.count()
        self._applied: dict[str, float] = {}
        """By node: the sequence number at which `apply` last finished. A poll that started earlier is out of date."""

    async def watch(self, observer: Observer) -> None:
        self._observer, self._synced = observer, False
        first = min(self._interval, 1.0)
        topology_task = asyncio.create_task(self._topology.follow())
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
            topology_task.cancel()
            await asyncio.wait([topology_task])

    async def apply(self, intents: Sequence[Intent]) -> dict[str, str]:
        wanted = {intent.node: intent for intent in intents}
        self._applied.update(dict.fromkeys(wanted, math.inf))
        try:
            updates, failures = await self._compare(wanted)
            if updates:
                failures |= await self._write(updates, wanted)
            return failures
        finally:
            self._applied.update(dict.fromkeys(wanted, next(self._sequence)))

    async def empty(self, requests: Sequence[DrainRequest]) -> dict[str, DrainStatus]:
        return await self._requeuer.empty(requests)

    async def watch_jobs(self, observer: JobObserver) -> None:
        await self._job_poller.watch(observer)

    async def end_job(self, job: Job) -> str | None:
        return await self._job_poller.end(job)

    async def reboot(self, node: str) -> str | None:
        return await rebooting.reboot(self._transport, node, self._despite)

    async def wake(self, node: str) -> str | None:
        return await rebooting.wake(self._transport, node, self._despite)

    def allow_under_others(self, kinds: Collection[str]) -> None:
        self._despite = kinds

    async def close(self) -> None:
        await self._transport.close()

    async def _poll(self, observer: Observer) -> None:
        started = next(self._sequence)
        try:
            nodes = await self._transport.read()
        except SlurmError as error:
            log.warning("cannot read the nodes", cause=str(error))
            self._synced = False
            observer.failed(str(error))
            raise
        self._job_poller.note_nodes(nodes.values())
        self._history.keep_only(nodes)
        nodes = {
            name: node if self._applied.get(name, -1) > started else self._history.recall(node)
            for name, node in nodes.items()
        }
        views = (
            await asyncio.to_thread(_views, nodes.values()) if len(nodes) > _VIEWED_INLINE else _views(nodes.values())
        )
        views = {name: self._topology.add_switches(view) for name, view in views.items()}

        self._applied = {name: finished for name, finished in self._applied.items() if finished > started}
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
        """Reads the nodes. Returns the updates that they need, and the error for each that cannot have one."""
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
            node = self._history.recall(nodes[name])
            try:
                if update := update_for(node, intent):
                    updates[name] = update
            except UnsafeUpdateError as error:
                failures[name] = str(error)
            self._report_view(node)
        return updates, failures

    async def _write(self, updates: dict[str, NodeUpdate], wanted: dict[str, Intent]) -> dict[str, str]:
        for name, update in updates.items():
            self._history.will_write(name, update)
        errors = await self._transport.write(updates)
        left, failures = await self._compare({name: wanted[name] for name in updates})
        for name in left:
            failures[name] = errors.get(name, "Slurm accepted the update, but the node does not show it")
        for name, update in updates.items():
            if name not in failures:
                log.debug("node updated", node=name, state=update.state, reason=update.reason, weight=update.weight)
        return failures

    def _report_view(self, node: SlurmNode) -> None:
        """An unreadable node keeps its last view: otherwise our drain would look as if a person had lifted it."""
        if node.readable and (view := self._topology.add_switches(view_of(node))) != self._views.get(node.name):
            self._views[node.name] = view
            if self._observer is not None:
                self._observer.changed(view)


def _views(nodes: Iterable[SlurmNode]) -> dict[str, NodeView]:
    return {node.name: view_of(node) for node in nodes}
