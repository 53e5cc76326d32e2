"""Connects one scheduler to the core: its node views go in, and stored writes go out until they succeed."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Protocol

import structlog
from tenacity import AsyncRetrying, retry_if_result, wait_exponential, wait_random

from healthguard.adapters.schedulers.base import Scheduler
from healthguard.controller.supervisor import Supervisor
from healthguard.core.core import Core
from healthguard.core.decision import NodeWrite
from healthguard.core.inputs import Input, NodeChanged, NodeRemoved, NodesListed, SchedulerFailed
from healthguard.core.write_queue import WriteQueue
from healthguard.model.scheduling import Intent, NodeView

log = structlog.get_logger()

BACKOFF = wait_exponential(multiplier=0.1, max=5) + wait_random(0, 0.1)


class Loop(Protocol):
    """What the reconcilers need of the `Controller`."""

    core: Core
    clock: Callable[[], float]
    supervisor: Supervisor

    def apply(self, given: Input, doing: str, node: str | None = None) -> str | None: ...
    def wake(self) -> None: ...
    async def stored(self) -> None: ...


class NodeReconciler:
    """The scheduler's observer, and the only caller of `Scheduler.apply`.

    The controller calls `submit` after a commit.
    """

    def __init__(self, name: str, scheduler: Scheduler, loop: Loop) -> None:
        self.name, self._scheduler, self._loop = name, scheduler, loop
        self.error: str | None = "not read yet"
        self.write_error: str | None = None
        self.answered = asyncio.Event()
        """Set once the first reading has worked or failed."""
        self._queue = WriteQueue(loop.core, name)
        self._writing: set[str] = set()
        """The scheduler's names of the nodes that have a write in flight."""
        self._has_failures = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def pending(self) -> int:
        return len(self._queue.pending)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                watch = partial(self._scheduler.watch, self)
                group.create_task(self._loop.supervisor.keep_running(f"reading {self.name}", watch, self.failed))
                group.create_task(self._retry())
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self._scheduler.close()

    def synced(self, views: Sequence[NodeView]) -> None:
        if self._loop.apply(NodesListed(self.name, views), "taking in the nodes"):
            # One by one, so that the node that caused the exception hides no other. The list still says which are gone.
            for view in views:
                self.changed(view)
            names = frozenset(view.name for view in views)
            self._loop.apply(NodesListed(self.name, (), unchanged=names), "taking in the nodes")
        if self.error:
            managed = self._loop.core.queries.budget().managed
            log.info("scheduler read", scheduler=self.name, nodes=len(views), managed_in_all=managed)
        self.error = None
        self.answered.set()
        self._loop.wake()

    def changed(self, view: NodeView) -> None:
        self._loop.apply(NodeChanged(self.name, view), "taking in a node", view.name)
        # The view that follows our own write waits for the rest of its batch, so that they share one commit.
        if view.name not in self._writing:
            self._loop.wake()

    def removed(self, name: str) -> None:
        self._loop.apply(NodeRemoved(self.name, name), "removing a node", name)
        self._loop.wake()

    def failed(self, error: str) -> None:
        self.error = error
        self._loop.apply(SchedulerFailed(self.name, error), "noting a scheduler's failure")
        self.answered.set()

    def submit(self, writes: Iterable[NodeWrite]) -> None:
        self._send_soon(self._queue.add(writes))

    def _send_soon(self, keys: list[str]) -> asyncio.Task[None] | None:
        if not keys:
            return None
        task = asyncio.create_task(self._send(keys))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _send(self, keys: list[str]) -> None:
        """Sends one batch. Nothing is awaited between the queue's last check of a write and its sending."""
        supervisor, started = self._loop.supervisor, dict[str, tuple[NodeWrite, Intent]]()
        for key in keys:
            supervisor.call("starting a write", self._start, key, started)
        self._writing.update(started)
        try:
            errors = await self._scheduler.apply([intent for _, intent in started.values()]) if started else {}
        except Exception as crash:
            errors = dict.fromkeys(started, supervisor.note(f"writing to {self.name}", crash))
        self._writing.difference_update(started)
        for name, (write, _) in started.items():
            error, first = errors.get(name), write.key not in self._queue.failures
            crash_text = supervisor.call(
                "noting a write", self._queue.finish, write, error, self._loop.clock(), node=name
            )
            if error := error or crash_text:
                self.write_error = error
                if first:
                    log.warning("scheduler write failed", scheduler=self.name, node=name, cause=error)
        if self._queue.failures:
            self._has_failures.set()
        else:
            self.write_error = None
        self._send_soon(
            [write.key for write, _ in started.values() if self._queue.pending.get(write.key, write) is not write]
        )
        self._loop.wake()

    def _start(self, key: str, started: dict[str, tuple[NodeWrite, Intent]]) -> None:
        if sending := self._queue.start(key, self._loop.clock()):
            started[sending[1].node] = sending

    async def _retry(self) -> None:
        """All failed writes are tried again together, so a scheduler that is down gets one batch for each pause."""

        async def again() -> bool:
            if task := self._send_soon(list(self._queue.failures)):
                await asyncio.shield(task)
            return bool(self._queue.failures)

        while True:
            await self._has_failures.wait()
            await AsyncRetrying(wait=BACKOFF, retry=retry_if_result(bool))(again)
            self._has_failures.clear()
