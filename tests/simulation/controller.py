"""The controller's process around the real core: decide, store, then act. It can crash between any two of these."""

from healthguard.core import inputs
from healthguard.core.core import Core
from healthguard.core.decision import DrainQuery, WakeRequest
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
        self.queue, self.adapter = WriteQueue(controller.core, scheduler.name), scheduler.connect(self)
        self.in_flight, self.is_synced = {}, False

    def synced(self, views):
        self.is_synced = True
        self._controller.apply(inputs.NodesListed(self.scheduler.name, views))
        self._world.promises.scheduler_listed(self.scheduler)

    def changed(self, view):
        self._controller.apply(inputs.NodeChanged(self.scheduler.name, view))

    def removed(self, name):
        self._controller.apply(inputs.NodeRemoved(self.scheduler.name, name))

    def failed(self, error):
        self.is_synced = False
        self._controller.apply(inputs.SchedulerFailed(self.scheduler.name, error))

    def start_writes(self, retry):
        for key in list(self.queue.pending):
            if (retry or key not in self.queue.failures) and (started := self.queue.start(key, self._world.now)):
                self.in_flight[key] = started

    def finish_writes(self):
        for key in list(self.in_flight):
            write, intent = self.in_flight.pop(key)
            error = self.adapter.apply(intent)
            if self._world.has("scheduler loses replies", self.scheduler.name):
                error = "the reply was lost"
            self.queue.finish(write, error, self._world.now)
            self._controller.woken = True

    def frozen_writes(self):
        """What a leader that freezes now has ready to send."""
        for _, intent in self.in_flight.values():
            if intent.node in self.scheduler.nodes and (change := self.adapter.prepare(intent)):
                yield self.scheduler, intent.node, change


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

    def time_has_passed(self):
        """The real controller asks every few seconds what runs on a node, so its answers are fresh for any report."""
        self.woken, self._asked = True, set()
        if self.core and self._requests:
            self.settle()

    def settle(self, tick=False):
        """Goes on until nothing more happens without time passing. Slurm is polled only with a `tick`."""
        for number in range(MAX_ROUNDS):
            for link in self.links.values():
                link.adapter.watch(poll=tick)
            if self.core is None or not (tick or self.woken):
                return
            self.decide(judge=tick)
            if self.core is None:
                return
            self._act(tick, retry=number == 0)
            tick = False
        self.world.promises.fail(10, "the controller never comes to rest")

    def _act(self, tick, retry):
        world = self.world
        if world.options.planner.mode is not Mode.OBSERVE:
            while self.store.outbox:
                world.on_call.delivered(self.store.outbox.pop(0))
        for link in self.links.values():
            slow = world.has("scheduler slow", link.scheduler.name)
            if slow and tick:
                link.finish_writes()
            link.start_writes(retry)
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
            is_down = world.has("scheduler down", request.scheduler)
            status = DrainStatus(error="its scheduler") if is_down else world.empty(request.request)
            self.apply(inputs.DrainAnswered(request, status, world.now))
        elif isinstance(request, WakeRequest):
            link.adapter.run_wake(request.node)
        else:
            self.apply(inputs.RepairAnswered(request, link.adapter.run_reboot(request.node)))
