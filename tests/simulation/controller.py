"""The controller's process around the real core: decide, store, then act. It can crash between any two of these."""

from healthguard.adapters.schedulers.slurm.updates import UnsafeUpdateError
from healthguard.core import inputs
from healthguard.core.core import Core
from healthguard.core.decision import DrainQuery, RepairRequest
from healthguard.core.options import Mode
from healthguard.core.write_queue import WriteQueue
from healthguard.model.drains import DrainStatus
from healthguard.model.records import Changes
from tests.core.world import Store

MAX_ROUNDS = 30


class InjectedError(Exception):
    """Stands for a bug in the core."""


class Link:
    """Connects one scheduler to the core, as `NodeReconciler` does. It ends with the process."""

    def __init__(self, controller, scheduler):
        self._controller, self._world, self.scheduler = controller, controller.world, scheduler
        self.queue = WriteQueue(controller.core, scheduler.name)
        self.in_flight = {}
        self.synced = self.failed = False
        self.shown = {}
        """By node: the last view that the core was given."""

    @property
    def is_down(self):
        return self._world.has("scheduler down", self.scheduler.name)

    def read(self, poll):
        scheduler, apply = self.scheduler, self._controller.apply
        if self.is_down:
            if not self.failed and (poll or scheduler.watched):
                self.synced, self.failed = False, True
                apply(inputs.SchedulerFailed(scheduler.name, "connection refused"))
        elif not self.synced:
            self.synced, self.failed = True, False
            self.shown = {name: scheduler.view(name) for name in scheduler.nodes}
            if scheduler.watched:
                scheduler.changes.clear()
            apply(inputs.NodesListed(scheduler.name, list(self.shown.values())))
            self._world.promises.scheduler_listed(scheduler)
        elif scheduler.watched:
            while scheduler.changes:
                self._show(*scheduler.changes.pop(0))
        elif poll:
            for name in scheduler.nodes:
                self._show(name, scheduler.view(name))

    def _show(self, name, view):
        if view is None:
            self.shown.pop(name, None)
            self._controller.apply(inputs.NodeRemoved(self.scheduler.name, name))
        elif view != self.shown.get(name):
            self.shown[name] = view
            self._controller.apply(inputs.NodeChanged(self.scheduler.name, view))

    def start_writes(self, retry):
        for key in list(self.queue.pending):
            if (retry or key not in self.queue.failures) and (started := self.queue.start(key, self._world.now)):
                self.in_flight[key] = started

    def finish_writes(self):
        for key in list(self.in_flight):
            write, intent = self.in_flight.pop(key)
            self.queue.finish(write, self._write(intent), self._world.now)
            self._controller.woken = True

    def _write(self, intent):
        """Reads the node, sends the change, and reads the node back. Returns the error."""
        scheduler, name = self.scheduler, intent.node
        if self.is_down:
            return "connection refused"
        self._read_node(name)
        if name not in scheduler.nodes:
            return "there is no such node"
        try:
            change = scheduler.prepare(intent)
        except UnsafeUpdateError as error:
            return str(error)
        if change:
            with self._world.promises.writing(scheduler, name):
                scheduler.send(name, change)
            if self._world.has("scheduler loses replies", scheduler.name):
                return "the reply was lost"
        scheduler.follow_up(intent)
        self._read_node(name)
        return None

    def _read_node(self, name):
        self.read(poll=False)
        if not self.scheduler.watched:
            self._show(name, self.scheduler.view(name))

    def frozen_writes(self):
        """What a leader that freezes now has ready to send."""
        for _, intent in self.in_flight.values():
            try:
                if intent.node in self.scheduler.nodes and (change := self.scheduler.prepare(intent)):
                    yield self.scheduler, intent.node, change
            except UnsafeUpdateError:
                continue


class Controller:
    def __init__(self, world):
        self.world, self.store = world, Store()
        self.core, self.links = None, {}
        self.crash_at = None
        """`commit` or `act`: it crashes just before it does that for its next decision that changes a node."""

    def start(self, took_over=False):
        world = self.world
        self.core = Core(world.policy, world.options, world.now, self.store.snapshot())
        self._unstored, self._writes, self._requests, self._asked = Changes(), [], [], set()
        self.woken, self.crash_at, self.started = True, None, world.now
        if took_over:
            self.apply(inputs.TookOver())
        self.links = {scheduler.name: Link(self, scheduler) for scheduler in world.schedulers}
        self.settle(tick=True)

    def crash(self):
        self.core, self.links = None, {}

    @property
    def can_store(self):
        return self.core is not None and not self.world.has("database down")

    def apply(self, given):
        self.world.now += 0.001
        self.woken = True
        return self.core.apply(given, self.world.now)

    def post(self, report):
        """The reply to a report. None if there is no 2xx."""
        if self.core is None:
            return None
        woken = self.woken
        self.apply(report)
        self.woken = woken or self.core.needs_step or bool(report.outcome)
        if report.events or self.core.has_unstored_findings:
            if not self.decide(judge=False):
                return None
            self.woken = True
        return self.core.apply(inputs.IssueDirective(report.node), self.world.now)

    def decide(self, judge):
        """Returns whether the decision was stored."""
        world, self.woken = self.world, False
        try:
            decision = self.core.step(world.now, judge)
        except InjectedError:
            self.woken = True
            return False
        for _, error in decision.errors:
            if not isinstance(error, InjectedError):
                raise error
            self.woken = True
        self._unstored.absorb(decision.changes)
        self._writes += decision.writes
        if not self.can_store or self._crashes("commit"):
            return False
        self.store.commit(self._unstored)
        world.promises.stored(self._unstored.findings.values())
        if self._crashes("act"):
            return False
        for link in self.links.values():
            link.queue.add(self._writes)
        self._unstored, self._writes, self._requests = Changes(), [], decision.requests
        return True

    def _crashes(self, before):
        if self.crash_at != before or not self._writes:
            return False
        self.world.log(f"the controller crashes before it can {before}")
        self.world.stop_controller(ticks=1)
        return True

    def settle(self, tick=False):
        """Goes on until nothing more happens without time passing. Polls and retries come only with a `tick`."""
        if tick:
            self._asked = set()
        for _ in range(MAX_ROUNDS):
            for link in self.links.values():
                link.read(poll=tick)
            if self.core is None or not (tick or self.woken):
                return
            self.decide(judge=tick)
            if self.core is None:
                return
            self._act(tick)
            tick = False
        self.world.promises.fail(10, "the controller never comes to rest")

    def _act(self, tick):
        world = self.world
        if world.options.planner.mode is not Mode.OBSERVE:
            while self.store.outbox:
                world.promises.delivered(self.store.outbox.pop(0))
        for link in self.links.values():
            slow = world.has("scheduler slow", link.scheduler.name)
            if slow and tick:
                link.finish_writes()
            link.start_writes(retry=tick)
            if not slow:
                link.finish_writes()
        if world.options.planner.mode is Mode.ENFORCE and self.can_store:
            for request in self._requests:
                if request not in self._asked and self.core.apply(inputs.StartRequest(request), world.now):
                    self._asked.add(request)
                    self._carry_out(request)

    def _carry_out(self, request):
        if request.scheduler is None:
            return
        world, link = self.world, self.links[request.scheduler]
        if isinstance(request, DrainQuery):
            status = DrainStatus(error="its scheduler") if link.is_down else world.empty(request.request)
            self.apply(inputs.DrainAnswered(request, status, world.now))
        elif isinstance(request, RepairRequest):
            error = "connection refused" if link.is_down else link.scheduler.reboot(request.node)
            self.apply(inputs.RepairAnswered(request, error))
