"""One scheduler's tie to the core: its views go in, and stored orders go out until they have come true.

This is the only caller of `Scheduler.apply`. A node has at most one write in flight, and the latest order wins.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import structlog
from tenacity import AsyncRetrying, retry_if_result, wait_exponential, wait_random

from healthguard.adapters.schedulers.base import Scheduler
from healthguard.controller.recording.inputs import InputRecorder
from healthguard.controller.supervisor import Supervisor
from healthguard.core.core import Core, Decision
from healthguard.core.planner.writes import NodeWrite
from healthguard.model.scheduling import Intent, NodeView

log = structlog.get_logger()

BACKOFF = wait_exponential(multiplier=0.1, max=5) + wait_random(0, 0.1)
STUCK_AFTER = 5
"""Failed attempts before those who were told of the node hear that it has not changed."""


class NodeReconciler:
    def __init__(
        self,
        name: str,
        scheduler: Scheduler,
        core: Core,
        clock: Callable[[], float],
        wake: Callable[[], None],
        guard: Supervisor,
        input_recorder: InputRecorder | None = None,
    ) -> None:
        self.name = name
        self.error: str | None = "not read yet"
        self.write_error: str | None = None
        self.answered = asyncio.Event()
        """Set once the first reading has worked or failed."""
        self._scheduler, self._core, self._clock, self._wake = scheduler, core, clock, wake
        self._supervisor, self._input_recorder = guard, input_recorder or InputRecorder(core)
        self._orders: dict[str, NodeWrite] = {}
        self._unseen: dict[str, NodeWrite] = {}
        """Nodes that should go out, and get no order until the scheduler has been read."""
        self._flying: set[str] = set()
        self._writing: set[str] = set()
        """The same nodes, by the scheduler's names for them."""
        self._failures: Counter[str] = Counter()
        self._has_failures = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def pending(self) -> int:
        return len(self._orders)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                watch = partial(self._scheduler.watch, self)
                group.create_task(self._supervisor.keep_running(f"reading {self.name}", watch, self.failed))
                group.create_task(self._retry())
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self._scheduler.close()

    def synced(self, views: Sequence[NodeView]) -> None:
        now = self._clock()
        cause = self._supervisor.call("taking in the nodes", self._core.node_sync.synced, self.name, views, now)
        self._supervisor.call("recording the nodes", self._input_recorder.views, self.name, views, True, now)
        if cause:
            # One by one, so that the node that caused it hides no other.
            for view in views:
                self.changed(view)
        if self.error:
            log.info(
                "scheduler read", scheduler=self.name, nodes=len(views), managed_in_all=self._core.planner.fleet_size
            )
        while self._unseen:
            self._core.set_stuck(self._unseen.popitem()[1], None)
        self.error = None
        self.answered.set()
        self._wake()

    def changed(self, view: NodeView) -> None:
        take, now = self._core.node_sync.changed, self._clock()
        self._supervisor.call("taking in a node", take, self.name, view, now, node=view.name)
        self._supervisor.call(
            "recording a node", self._input_recorder.views, self.name, [view], False, now, node=view.name
        )
        # The echo of our own write is taken up with the rest of its batch, and not by a commit for each node.
        if view.name not in self._writing:
            self._wake()

    def removed(self, name: str) -> None:
        self._supervisor.call(
            "removing a node", self._core.node_sync.removed, self.name, name, self._clock(), node=name
        )
        self._input_recorder.removed(self.name, name, self._clock())
        self._wake()

    def failed(self, cause: str) -> None:
        self.error = cause
        self._core.node_sync.failed(self.name)
        self.answered.set()

    def note_unseen(self, decision: Decision) -> None:
        """On-call must not believe that a node is out when no write can even be tried."""
        if self.error is None:
            return
        planner = self._core.planner
        for move in decision.action_changes:
            node = self._core.engine.fleet.nodes.get(move.key)
            if order := self._unseen.pop(move.key, None):
                self._core.set_stuck(order, None)
            unseen = node and self.name in node.record.schedulers and self.name not in planner.views.get(move.key, {})
            if node and unseen and move.action.out and not planner.passive(node):
                order = self._unseen[move.key] = NodeWrite(
                    self.name, move.key, Intent(node=move.node, action=move.action)
                )
                self._core.set_stuck(order, self.error)

    def submit(self, orders: Iterable[NodeWrite]) -> None:
        latest = {order.key: order for order in orders}
        self._orders |= latest
        self._launch(latest)

    def _launch(self, keys: Iterable[str]) -> asyncio.Task[None] | None:
        ready = [key for key in keys if key in self._orders and key not in self._flying]
        if not ready:
            return None
        self._flying.update(ready)
        task = asyncio.create_task(self._carry_out(ready))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _carry_out(self, keys: list[str]) -> None:
        orders = [self._orders[key] for key in keys]
        intents: dict[str, Intent] = {}
        names = [order.intent.node for order in orders]
        self._writing.update(names)
        try:
            intents = {order.key: intent for order in orders if (intent := self._core.planner.prepare(order))}
            causes = await self._scheduler.apply(list(intents.values())) if intents else {}
        except Exception as error:
            crash = self._supervisor.note(f"writing to {self.name}", error)
            causes = {order.intent.node: crash for order in orders}
        self._flying.difference_update(keys)
        self._writing.difference_update(names)
        newer = [order.key for order in orders if self._orders[order.key] is not order]
        for order in orders:
            node = order.intent.node
            cause = causes.get(node)
            if not cause and order.key in intents:
                cause = self._supervisor.call(
                    "noting a write", self._core.planner.applied, order, self._clock(), node=node
                )
            if cause:
                self._note_failure(order, cause)
                continue
            if self._failures.pop(order.key, 0):
                self._core.set_stuck(order, None)
            if self._orders[order.key] is order:
                del self._orders[order.key]
        if not self._failures:
            self.write_error = None
        self._launch(newer)
        self._wake()

    def _note_failure(self, order: NodeWrite, cause: str) -> None:
        if order.key not in self._failures:
            log.warning("scheduler write failed", scheduler=self.name, node=order.intent.node, cause=cause)
        self.write_error = cause
        self._failures[order.key] += 1
        self._has_failures.set()
        if self._failures[order.key] >= STUCK_AFTER:
            self._core.set_stuck(order, cause)

    async def _retry(self) -> None:
        """All failed writes are tried again together, so a scheduler that is down gets one batch for each pause."""

        async def again() -> bool:
            if task := self._launch(list(self._failures)):
                await asyncio.shield(task)
            return bool(self._failures)

        while True:
            await self._has_failures.wait()
            await AsyncRetrying(wait=BACKOFF, retry=retry_if_result(bool))(again)
            self._has_failures.clear()
