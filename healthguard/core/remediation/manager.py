"""Takes each node that is out through the transition table, and offers the drains and repairs that result."""

import math
from collections import Counter
from collections.abc import Iterable

from healthguard.core.changes import ChangeSet
from healthguard.core.decision import DrainQuery, RepairRequest, WakeRequest
from healthguard.core.fleet.subjects import ActiveFinding, Node
from healthguard.core.inputs import DrainAnswered, RepairAnswered
from healthguard.core.options import RemediationOptions
from healthguard.core.planner.planner import Planner
from healthguard.core.remediation import deeds, repair, transitions, waking
from healthguard.core.remediation.absence import RepairHistory
from healthguard.core.remediation.context import NodeContext, keeps_out, rebooted_since
from healthguard.core.remediation.drains import DrainTracker
from healthguard.core.remediation.scheduled_checks import CheckScheduler
from healthguard.core.remediation.soak import Soak
from healthguard.core.remediation.store import RemediationStore
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.rules.proof import Offered
from healthguard.core.undo import Undoable, UndoSet
from healthguard.model.findings import Action
from healthguard.model.identifiers import same_boot
from healthguard.model.remediation import Attempt, Progress, Step
from healthguard.model.repairs import Purpose, Task, TaskOutcome

VISIT_ALL_EVERY = 1.0


class RemediationManager(Undoable):
    """Owns the remediation records; only this package changes them.

    At each step, `Core` calls `prepare` before the planner runs, and `advance` after it. Remediation never takes a node
    out or returns it by itself. It opens and clears findings, and the planner acts on those.
    """

    def __init__(
        self, engine: RuleEngine, planner: Planner, options: RemediationOptions, changes: ChangeSet, now: float
    ) -> None:
        super().__init__(undo := changes.undo)
        self._engine, self._nodes, self._planner, self._options = engine, engine.fleet.nodes, planner, options
        self._store = RemediationStore(engine, options, planner.options.cluster, changes, now)
        self.records = self._store.records
        """By node key, to read."""
        self.drains = DrainTracker(planner, engine.fleet.stale_schedulers, undo)
        self.history = RepairHistory(self._store, self.drains, planner, options.remember)
        self.soak = Soak(engine, undo, self._offered)
        self._checks = CheckScheduler(engine, planner, self._store, self.drains, options, undo)
        self._to_visit = UndoSet[str](undo)
        self._visited_all = -math.inf
        self._advanced = 0.0
        """The time of the latest step. Until the next one, the age of a scheduler's answer is counted up to this."""
        for key in self.records:
            self._count(key)

    def _offered(self, key: str) -> Offered:
        record = self.records.get(key)
        return Offered(record.gpus_offered, record.whole_gpus) if record else Offered()

    # Questions.

    def progress(self, key: str, now: float) -> Progress | None:
        """The node's step. None if it is in service and not on probation."""
        record = self.records.get(key)
        if not record or not record.step or self._store.is_past_probation(record, now):
            return None
        return Progress(record.step, record.since, self._store.waits_for.get(key, record.waits_for), record.relapses)

    def count_steps(self, now: float) -> Counter[Step]:
        records = (one for key, one in self.records.items() if not self._is_away(key))
        return Counter(one.step for one in records if one.step and not self._store.is_past_probation(one, now))

    def _is_away(self, key: str) -> bool:
        return key not in self._nodes or self._nodes[key].record.removed is not None

    def unanswered_repair(self, node: Node) -> Attempt | None:
        """A repair that was ordered and gave no outcome. It may still happen."""
        record = self.records.get(node.key)
        attempt = record.attempts[-1] if record and record.repairs_stopped and record.attempts else None
        return attempt if attempt and attempt.purpose is Purpose.REPAIR and not rebooted_since(node, attempt) else None

    # A step.

    def prepare(self, now: float) -> None:
        """Clears the findings that have soaked, and calls off the scheduled checks whose slots are needed."""
        self.soak.advance(now, self._needs_verification)
        self._checks.free_slots(now)

    def _needs_verification(self, active: ActiveFinding) -> bool:
        return active.nodes[0].key in self._store.in_progress and keeps_out(active)

    def advance(self, changed: Iterable[str], now: float) -> None:
        """Visits the changed nodes, and about once a second all that are out. The longest waiting goes first."""
        keys, in_progress, out = self._to_visit.take().union(changed), self._store.in_progress, self._planner.out
        self._advanced, records = now, self.records
        if visit_all := now - self._visited_all >= min(VISIT_ALL_EVERY, self._engine.timing.interval / 2):
            self._visited_all = now
            keys |= in_progress | out
        due = [key for key in keys if key in in_progress or key in out]
        for key in sorted(due, key=lambda key: (records[key].since if key in records else now, key)):
            self._visit(key, now)
        if visit_all or keys:
            self._checks.start_due(now)
        self._checks.free_slots(now)

    def tidy_up(self, now: float) -> None:
        """Ends the probations that are over, and forgets the nodes that are gone. `Core` calls it once an hour."""
        for key, record in list(self.records.items()):
            if self._store.is_past_probation(record, now) and key not in self._planner.out:
                self._visit(key, now)
        self._store.forget_old_nodes(now)

    def _visit(self, key: str, now: float) -> None:
        if node := self._nodes.get(key):
            transitions.visit(self._context(node, now))
            self._note_held_back(key)
        if key in self.records:
            self._count(key)

    def _note_held_back(self, key: str) -> None:
        """Stores that a scheduler's step is not on offer, so that a controller that starts knows it was not ordered."""
        attempt = self.records[key].running if key in self._store.unstarted else None
        if attempt and attempt.scheduler and attempt.held_back == self._may_start(self._nodes[key], attempt):
            self._store.edit(key).attempts[-1].held_back = not attempt.held_back

    def _context(self, node: Node, now: float) -> NodeContext:
        return NodeContext(self._engine, self._planner, self._store, self.drains, self.soak, self._options, node, now)

    def _count(self, key: str) -> None:
        record, in_progress = self.records[key], key in self._store.in_progress
        disrupting = in_progress and (record.evicting_since is not None or record.step is Step.REPAIRING)
        self._store.disrupting.put(key, disrupting and not self._is_away(key))
        self._store.waking.put(key, in_progress and record.waking_since is not None)
        # A repair that gave no outcome may still happen, so that node must not be returned to free its slot either.
        self._planner.pin(key, disrupting or (in_progress and record.repairs_stopped))
        evicts = key in self._planner.plans and self._planner.plans[key].wanted is Action.EVICT
        done = deeds.in_words(record, self._store.waits_for.get(key, record.waits_for), evicts) if in_progress else ""
        self._planner.write_status.set_deeds(key, done, in_progress and record.running_repair is not None)

    # Requests, and what comes of them.

    def open_requests(self) -> list[DrainQuery | RepairRequest | WakeRequest]:
        requests: list[DrainQuery | RepairRequest | WakeRequest] = [*self.drains.open_queries()]
        for key in sorted(self._store.unstarted):
            if attempt := self._startable(key):
                node = self._nodes[key]
                name = node.record.schedulers.get(attempt.scheduler or "", node.name)
                requests.append(RepairRequest(attempt.scheduler, key, name, attempt.id, attempt.name))
        requests += filter(None, map(self._wake_request, sorted(self._store.waking)))
        return requests

    def start(self, request: DrainQuery | RepairRequest | WakeRequest) -> bool:
        """Returns whether a stored request may be carried out now. If not, it is offered again when it may."""
        if isinstance(request, DrainQuery):
            node = self._nodes.get(request.key)
            return bool(node and self.drains.is_open(request) and (not request.request.evict or self._may_act(node)))
        if isinstance(request, WakeRequest):
            if is_due := self._wake_request(request.key) == request:
                self._store.woken_at[request.key] = self._advanced
            return is_due
        attempt = self._startable(request.key)
        if not attempt or attempt.id != request.attempt:
            return False
        self._store.unstarted.discard(request.key)
        return True

    def task_for(self, node: Node) -> Task | None:
        """The repair step or check for the node's directive. It is named only while the node is out and empty."""
        attempt = self.records[node.key].running if node.key in self._store.in_progress else None
        if not attempt or attempt.scheduler or node.key in self._store.unstarted:
            return None
        if attempt.purpose is Purpose.CHECK and node.record.boots.is_over(attempt.boot_id):
            return None
        # An agent that was cut off may ask much later. Until it has the step, all conditions for a start still apply.
        is_handed = node.key in self._store.handed_at
        if self._may_run(node) if is_handed else self._may_start(node, attempt):
            if not is_handed:
                self._store.handed_at[node.key] = max(self._advanced, node.reported or 0)
            return Task(attempt.id, attempt.purpose, attempt.name, attempt.boot_id, attempt.gpus)
        if attempt.purpose is Purpose.CHECK:
            self._store.interrupted_checks.add(node.key)
        return None

    def _startable(self, key: str) -> Attempt | None:
        node = self._nodes.get(key)
        if not node or key not in self._store.unstarted or not (attempt := self.records[key].running):
            return None
        return attempt if not attempt.held_back and self._may_start(node, attempt) else None

    def _may_start(self, node: Node, attempt: Attempt) -> bool:
        over_limit = attempt.purpose is Purpose.REPAIR and self._planner.exceeded(node.key)
        return self._may_run(node) and not over_limit and not self._context(node, self._advanced).powered_down_in()

    def _wake_request(self, key: str) -> WakeRequest | None:
        if not (node := self._nodes.get(key)) or not self._may_act(node):
            return None
        context = self._context(node, self._advanced)
        scheduler = context.powered_down_in()
        if not scheduler or not waking.should_ask(context):
            return None
        return WakeRequest(scheduler, key, node.record.schedulers[scheduler])

    def _may_run(self, node: Node) -> bool:
        return self._may_act(node) and self.drains.is_empty(node, self._advanced)

    def _may_act(self, node: Node) -> bool:
        """Whether the node may be emptied, woken, repaired or checked. An input since the last step may change that."""
        context = self._context(node, self._advanced)
        stopped = self._planner.paused or node.in_maintenance or context.hold or context.claim()
        return context.is_out and not stopped and self.drains.is_closed(node)

    def drain_answered(self, answer: DrainAnswered, now: float) -> None:
        self.drains.take_answer(answer.query, answer.status, answer.asked)
        deeds.note_answer(self._store, answer)
        self._to_visit.add(answer.query.key)

    def repair_answered(self, answer: RepairAnswered, now: float) -> None:
        if node := self._nodes.get(answer.request.key):
            self.take_outcome(node, TaskOutcome(answer.request.attempt, answer.error is None, answer.error or ""), now)

    def take_outcome(self, node: Node, outcome: TaskOutcome, now: float, boot_id: str | None = None) -> None:
        """`boot_id` is that of the report. A check from before a reboot says nothing about the node after it."""
        attempt = self.records[node.key].running if node.key in self._store.in_progress else None
        if not attempt or (
            attempt.purpose is Purpose.CHECK and boot_id and attempt.boot_id and not same_boot(boot_id, attempt.boot_id)
        ):
            return
        if repair.take_outcome(self._context(node, now), outcome):
            self._to_visit.add(node.key)
