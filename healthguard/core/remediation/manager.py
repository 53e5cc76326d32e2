"""Moves each node that is out along its life cycle.

The step follows from the node's findings each time, so a repair that a person made is noticed as ours is. Nothing here
takes a node out or puts it back: it opens and closes findings, and the planner acts on those.
"""

import math
from collections.abc import Iterable

from healthguard.core.decision import DrainQuery
from healthguard.core.fleet.subjects import ActiveFinding, Node
from healthguard.core.options import RemediationOptions
from healthguard.core.planner.planner import Planner
from healthguard.core.remediation.drains import CLOSING, DrainTracker, in_words
from healthguard.core.remediation.escalation import RepairStep, next_rung, nothing_left
from healthguard.core.remediation.eviction import Eviction, evicting_cases
from healthguard.core.remediation.reasons import (
    PAUSE,
    faults_of,
    keeps_out,
    reasons_of,
    rebooted_under,
    running,
    swapped_since,
)
from healthguard.core.remediation.scheduled_checks import ScheduledChecks
from healthguard.core.remediation.store import RemediationStore
from healthguard.core.remediation.verification import Verification
from healthguard.core.rules import system_rules
from healthguard.core.rules.engine import RuleEngine
from healthguard.model.directive import BY_NODE
from healthguard.model.durations import format_duration
from healthguard.model.remediation import Attempt, Progress, Remediation, Step
from healthguard.model.repairs import REBOOT, RESET, Outcome, Purpose, Task
from healthguard.model.signals import Scope

LOOK_EVERY = 1.0


class RemediationManager:
    def __init__(self, engine: RuleEngine, planner: Planner, options: RemediationOptions, now: float) -> None:
        slurms = planner.options.schedulers_that(lambda can: can.reboots_nodes)
        inner = planner.options.schedulers_that(lambda can: can.runs_inside_others)
        self._engine, self._planner, self._options, self._slurms = engine, planner, options, slurms
        self.records = RemediationStore(engine, options, planner.options.cluster, now)
        self.drains = DrainTracker(planner, inner, engine.fleet.stale_schedulers)
        self.rounds = ScheduledChecks(engine, planner, self.records, self.drains, options)
        self._verification = Verification(engine, planner, self.records, self.drains, options)
        self._eviction = Eviction(self.records, self.drains, options)
        self.touched: set[str] = set()
        self._disrupting: set[str] = set()
        self._looked = -math.inf
        engine.clearer.awaits_verdict = lambda active: (
            active.nodes[0].key in self.records.under_way and keeps_out(active)
        )

    def restore(self, key: str, remediation: Remediation) -> None:
        self.records.restore(key, remediation)
        self._count(key, remediation)

    def progress(self, node: Node, now: float) -> Progress | None:
        remediation = self.records.remediations.get(node.key)
        if not remediation or not remediation.step or self.records.past_probation(remediation, now):
            return None
        return Progress(remediation.step, remediation.since, remediation.waits_for, remediation.relapses)

    def outstanding(self, node: Node) -> Attempt | None:
        """A repair that was ordered and given up on, and may yet happen."""
        remediation = self.records.remediations.get(node.key)
        attempt = remediation.attempts[-1] if remediation and remediation.given_up and remediation.attempts else None
        return attempt if attempt and attempt.purpose is Purpose.REPAIR and not rebooted_under(node, attempt) else None

    def task_for(self, node: Node) -> Task | None:
        """The step that the node's agent is to run. It is named only while the node is shown closed and empty."""
        attempt = self._running(node)
        if not attempt or attempt.scheduler or node.key in self.records.unstarted:
            return None
        if not self._may_run(node):
            if attempt.purpose is Purpose.CHECK:
                self.records.withheld.add(node.key)
            return None
        return Task(attempt.id, attempt.purpose, attempt.name, attempt.boot_id, attempt.gpus)

    def startable(self) -> dict[str, Attempt]:
        """By node key: the attempts that nothing holds back, once they are stored."""
        return {key: attempt for key, attempt in self.records.unstarted.items() if self._may_start(key, attempt)}

    def start(self, key: str, attempt: Attempt) -> bool:
        """An attempt is stored. Returns whether it may start now; if not, it is offered again."""
        if allowed := self.records.unstarted.get(key) is attempt and self._may_start(key, attempt):
            del self.records.unstarted[key]
        return allowed

    def may_put(self, question: DrainQuery) -> bool:
        node = self._engine.fleet.nodes.get(question.key)
        return bool(node and self.drains.is_open(question) and (not question.request.evict or self._may_act(node)))

    def _may_start(self, key: str, attempt: Attempt) -> bool:
        node = self._engine.fleet.nodes.get(key)
        stopped = attempt.purpose is not Purpose.CHECK and self._planner.exceeded(key)
        return bool(node and self._may_run(node) and not stopped)

    def _may_run(self, node: Node) -> bool:
        return self._may_act(node) and self.drains.shown_empty(node)

    def _may_act(self, node: Node) -> bool:
        planner = self._planner
        stopped = planner.paused or planner.halted(node) or planner.passive(node) or _hold(node)
        return node.key in planner.out and bool(reasons_of(node)) and not stopped and self.drains.closed(node)

    def _running(self, node: Node) -> Attempt | None:
        return running(self.records.remediations[node.key]) if node.key in self.records.under_way else None

    def take_outcome(self, node: Node, outcome: Outcome, now: float) -> None:
        attempt = self._running(node)
        if not attempt or attempt.id != outcome.id:
            return
        repaired = outcome.ok and attempt.purpose is Purpose.REPAIR
        if repaired and attempt.name == REBOOT:
            # A reboot that was accepted is not yet a reboot: only a new boot is.
            return
        self.records.finish(node, attempt, outcome.ok, outcome.note, now)
        self.touched.add(node.key)
        because = f"the repair '{attempt.name}' was done"
        for gpu in node.gpus if repaired else ():
            if gpu.name in attempt.gpus:
                self._engine.clearer.reset_gpu(gpu, now, because)
        for active in faults_of(node) if repaired and attempt.name != RESET else ():
            if active.rule.repair:
                self._engine.clearer.repair(active, now, because)

    def advance(self, keys: Iterable[str], now: float) -> None:
        """Looks at these nodes and, about once a second, at all that are under way."""
        due, self.touched = self.touched.union(keys), set()
        self.drains.now = now
        if everything := now - self._looked >= min(LOOK_EVERY, self._engine.timing.interval / 2):
            self._looked = now
            due |= self.records.under_way | self._planner.out
        remediations = self.records.remediations
        following = [key for key in due if key in self.records.under_way or key in self._planner.out]
        for key in sorted(following, key=lambda key: (remediations[key].since if key in remediations else now, key)):
            if node := self._engine.fleet.nodes.get(key):
                self._follow(node, now)
            if key in remediations:
                self._count(key, remediations[key])
        if everything or due:
            self.rounds.start_due(len(self._disrupting), now)

    def _count(self, key: str, remediation: Remediation) -> None:
        under_way = key in self.records.under_way
        disrupting = under_way and (remediation.evicting is not None or remediation.step is Step.REPAIRING)
        (self._disrupting.add if disrupting else self._disrupting.discard)(key)
        # A repair that gave no outcome may yet happen, so that node must not be put back for another's sake.
        self._planner.pin(key, disrupting or (under_way and remediation.given_up))

    def _follow(self, node: Node, now: float) -> None:
        if node.key not in self._planner.out or self._planner.passive(node) or not reasons_of(node):
            if node.key in self.records.under_way:
                self._end(node, now)
            return
        if node.key not in self.records.under_way:
            self.records.begin(node, self._was_out(node), now)
        remediation, maintenance = self.records.of(node), self._planner.halted(node)
        if maintenance or self._planner.paused:
            self._eviction.stop(node)
            self.drains.drop(node.key)
            self.records.suspend(node, now)
        if maintenance:
            remediation.waits_for = f"the end of {maintenance}"
            return
        self.records.check_relapse(node, now)
        self._notice_swaps(node, now)
        if self._repairing(node, remediation, now):
            return
        faults, hold = faults_of(node), _hold(node)
        broken = [active for active in faults if active.finding.repaired is None]
        if not hold and self._eviction.is_due(node, now) and self._evicting(node, remediation, now):
            return
        self._eviction.stop(node)
        if faults and not broken and not hold:
            self._verification.after_repair(node, faults, now)
        elif all(active.rule.name == system_rules.SCHEDULED_CHECK for active in reasons_of(node)):
            self.rounds.checking.add(node.key)
            if active := self._engine.findings.get(system_rules.SCHEDULED_CHECK, node):
                self._verification.on_schedule(node, active, now)
        elif hold:
            self._verification.abandon(node, now)
            self._rest(node, Step.HELD, f"a person to release it: {hold.finding.summary}", now)
        else:
            self._verification.abandon(node, now)
            self._mend(node, remediation, broken, now)

    def _was_out(self, node: Node) -> bool:
        """Whether a controller's marks had the node out already, at a time of which the journey knows nothing."""
        known, rules = self.records.of(node).since, {active.rule.name for active in faults_of(node)}
        marks = [view.mark for view in self._planner.views.get(node.key, {}).values() if view.mark and view.action.out]
        marked = (one for mark in marks if BY_NODE not in mark.boots for one in mark.findings)
        return any(one.rule in rules and one.opened > known for one in marked)

    def _notice_swaps(self, node: Node, now: float) -> None:
        """A new GPU may answer the findings about the whole node that an old one caused."""
        book = self._engine.findings
        if (failed := book.get(system_rules.FAILED_CHECK, node)) and swapped_since(node, failed.finding.last_seen):
            self._engine.clearer.repair(failed, now, "a GPU was replaced")
        hold = book.get(system_rules.REPEAT_OFFENDER, node)
        if hold and swapped_since(node, hold.finding.opened) and not self.records.is_offender(node, now):
            book.close(hold, now, "the GPU was replaced")

    def _end(self, node: Node, now: float) -> None:
        if attempt := self._running(node):
            rebooted = attempt.purpose is Purpose.REPAIR and rebooted_under(node, attempt)
            self.records.finish(node, attempt, rebooted, "" if rebooted else "the node was put back first", now)
            self.records.of(node).given_up = attempt.purpose is Purpose.REPAIR and not rebooted
        self._verification.abandon(node, now)
        self._eviction.stop(node)
        self.drains.drop(node.key)
        self.records.end(node, now)

    def _rest(self, node: Node, step: Step, waits_for: str, now: float) -> None:
        """A step in which only a person, or time, can do anything."""
        if step is Step.HELD or not evicting_cases(node):
            self.drains.drop(node.key)
        self.records.wait(node, step, waits_for, self._options.out_timeout, now)

    def _evicting(self, node: Node, remediation: Remediation, now: float) -> bool:
        self._verification.abandon(node, now)
        if not self.drains.closed(node):
            self._eviction.stop(node)
        waits_for = self._obstacle(node) if remediation.evicting is None else None
        if waits_for := waits_for or self._eviction.go_on(node, now):
            self.records.wait(node, Step.EMPTYING, waits_for, self._options.emptying_timeout, now)
        return bool(waits_for)

    def _mend(self, node: Node, remediation: Remediation, broken: list[ActiveFinding], now: float) -> None:
        relapsed = remediation.step is Step.VERIFYING and bool(broken)
        if relapsed:
            self.records.note(node, "the repair did not hold", now)
            self.records.withdraw_ticket(node, now)
        if not (rung := self._rung(node, remediation, broken, now)):
            if relapsed or any(active.rule.repair for active in broken):
                self.records.ticket(node, "no repair", nothing_left(remediation, bool(node.record.schedulers)), now)
            self._rest(node, Step.OUT, "a person to repair it" if broken else "its findings to clear", now)
            return
        occupancy = self.drains.ask(node, now)
        busy = None if occupancy.empty else in_words(occupancy, occupancy.work)
        if waits_for := self._obstacle(node, busy):
            self.records.wait(node, Step.EMPTYING, waits_for, self._options.emptying_timeout, now)
            return
        scheduler = self._rebooter(node) if rung.name == REBOOT else None
        self.records.attempt(node, Purpose.REPAIR, rung.name, rung.gpus, now, scheduler)
        self.records.withdraw_ticket(node, now)
        self.records.move(node, Step.REPAIRING, f"the repair '{rung.name}'", now)
        remediation.timed_from = now

    def _repairing(self, node: Node, remediation: Remediation, now: float) -> bool:
        """Whether a repair is still running. Nothing but its outcome, a new boot or its time-out ends it."""
        attempt = running(remediation)
        if not attempt or attempt.purpose is not Purpose.REPAIR:
            return False
        if rebooted_under(node, attempt):
            self.records.finish(node, attempt, True, "the node rebooted", now)
        elif self.records.overdue(remediation.timed_from, self._options.repairing_timeout, now):
            # It may still be running, so nothing is piled on top of it.
            note = f"no outcome within {format_duration(self._options.repairing_timeout)}"
            self.records.finish(node, attempt, False, note, now)
            self.records.ticket(node, "silent repair", f"the repair '{attempt.name}' gave {note}", now)
            remediation.given_up = True
        else:
            self.drains.ask(node, now)
            remediation.waits_for = PAUSE if self._planner.paused else f"the repair '{attempt.name}'"
            return True
        self.drains.drop(node.key)
        return False

    def _obstacle(self, node: Node, busy: str | None = None) -> str | None:
        """Why no eviction or repair may start."""
        if self._planner.paused:
            return PAUSE
        if not self.drains.closed(node):
            return CLOSING
        if busy:
            return busy
        if limit := self._planner.exceeded(node.key):
            return f"fewer nodes to want out than {limit} allows"
        if len(self._disrupting - {node.key}) >= self._options.max_disrupting:
            return "a place under max_disrupting"
        return None

    def _rebooter(self, node: Node) -> str | None:
        return next((scheduler for scheduler in node.record.schedulers if scheduler in self._slurms), None)

    def _rung(self, node: Node, remediation: Remediation, broken: list[ActiveFinding], now: float) -> RepairStep | None:
        opted = [active for active in broken if active.rule.repair]
        if not opted or remediation.given_up or remediation.forgotten or not node.record.schedulers:
            return None
        available = {*node.record.offers.repairs, *([REBOOT] if self._rebooter(node) else [])}
        values = self._engine.fleet.tables[Scope.GPU].standing([gpu.row for gpu in node.gpus], now)
        return next_rung(node, opted, remediation, available, any(signals.get("reboot_required") for signals in values))


def _hold(node: Node) -> ActiveFinding | None:
    return next((active for active in reasons_of(node) if active.rule.name in system_rules.HOLDS), None)
