"""Runs the real core on a virtual clock, with the reports of a fixture and a scheduler that obeys at once."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import msgspec

from healthguard.catalogue import kind_of
from healthguard.core.core import Core
from healthguard.core.decision import DrainQuery, RepairRequest, Request
from healthguard.core.inputs import DrainAnswered, NodeChanged, NodesListed, StartRequest
from healthguard.core.options import CoreOptions, PlannerOptions
from healthguard.core.queries.values import SubjectInfo
from healthguard.core.write_queue import WriteQueue
from healthguard.model.drains import DrainStatus
from healthguard.model.findings import Action, Finding, Severity
from healthguard.model.messages import Message
from healthguard.model.repairs import Offers
from healthguard.model.report import Event
from healthguard.model.scheduling import Owner
from healthguard.model.signals import Scope
from healthguard.model.timing import EPSILON
from healthguard.policy.expressions import Comparison, Condition, Logic, Not, Quantifier, Window, inputs
from healthguard.policy.rules import Policy
from healthguard.tools.policy_test.fixture import Fixture
from healthguard.tools.policy_test.sections import Settings

SCHEDULER = "kubernetes"
MAX_ROUNDS = 8
_TIMING = ("interval", "boot_grace", "stale_after", "soak")


def options_for(base: CoreOptions, *layers: Settings) -> CoreOptions:
    """A test always enforces, and has one notifier for each severity."""
    given: dict[str, Any] = {key: value for layer in layers for key, value in layer if value is not None}
    timing = base.timing._replace(**{key: given[key] for key in _TIMING if key in given})
    planner = PlannerOptions(base.planner.cluster, max_out=given.get("max_out", base.planner.max_out))
    if given.get("as_replay"):
        timing = timing._replace(offline=True)
    else:
        planner = replace(planner, schedulers={SCHEDULER: None}, per_group=base.planner.per_group)
    channels = {str(severity): frozenset({severity}) for severity in (Severity.PAGE, Severity.TICKET)}
    resolve_after = given.get("resolve_after", base.resolve_after)
    return CoreOptions(timing, planner, resolve_after, channels, base.remediation, base.incidents)


def leaves(condition: Condition) -> Iterator[Comparison | Quantifier]:
    if isinstance(condition, Logic):
        yield from leaves(condition.left)
        yield from leaves(condition.right)
    elif isinstance(condition, Not):
        yield from leaves(condition.operand)
    else:
        yield condition


class PolicyTestRunner:
    """Owns the core of one test, and keeps all that it decided. `policy test` and `policy extract` call `run_to`."""

    def __init__(self, fixture: Fixture, policy: Policy, options: CoreOptions, watched: Collection[str]) -> None:
        """Each rule that is named in `watched` stays in `unjudged` until it has had data."""
        self.fixture, self.start = fixture, fixture.case.start
        self.now = self.start
        self._core = Core(policy, options, self.now)
        self._writes = WriteQueue(self._core, SCHEDULER)
        self.queries, self.resolve_after = self._core.queries, options.resolve_after
        self.findings: dict[str, Finding] = {}
        """All findings so far, open or cleared."""
        self.messages: list[Message] = []
        self.faults: list[tuple[float, str, Event]] = []
        self.unjudged = {rule.name: rule for rule in policy.rules if rule.name in watched}
        self._offers = Offers(tuple(dict.fromkeys(step for rule in policy.rules for step in rule.repair)))
        self._last_status: dict[tuple[str, str], str] = {}
        self._steps = {round(step * fixture.case.step, 6): step for step in range(fixture.steps)}
        self._remaining_times = sorted(
            {*self._steps, *fixture.events, *(round(one.at, 6) for one in fixture.case.expect)}
        )[::-1]
        self._views = {name: node.view for name, node in fixture.nodes.items()}
        if options.planner.schedulers:
            self._core.apply(NodesListed(SCHEDULER, list(self._views.values())), self.now)

    def run_to(self, end: float) -> None:
        while self._remaining_times and self._remaining_times[-1] <= round(end, 6):
            time = self._remaining_times.pop()
            while (deadline := max(self._core.next_deadline(), self.now + 10 * EPSILON)) < self.start + time - EPSILON:
                self.now = deadline
                self._settle()
            self.now = self.start + time
            self._feed(time)
            self._settle()
            self._note_judged()

    def _feed(self, time: float) -> None:
        """Reboots go first, so that the values belong to the new boot. Events go last, so that they see the values."""
        fixture, step = self.fixture, self._steps.get(time)
        boots = {name: node.boot_id for name, node in fixture.nodes.items()}
        event_reports = fixture.event_reports(time)
        rebooted = {name for name, node in fixture.nodes.items() if node.boot_id != boots[name]}
        reports = [report for report in event_reports if report.node in rebooted]
        if step is not None:
            reports += [fixture.report(node, step) for node in fixture.nodes.values() if node.shows(step)]
        for report in reports + [report for report in event_reports if report.node not in rebooted]:
            report.offers = self._offers
            self._core.apply(report, self.now)
            self.faults += [(self.now, report.node, event) for event in report.events if kind_of(event.kind).is_fault]

    def _settle(self) -> None:
        for _ in range(MAX_ROUNDS):
            decision = self._core.step(self.now)
            self.findings |= {finding.id: finding for finding in decision.findings}
            for delivery in decision.changes.deliveries:
                message, key = delivery.message, (delivery.channel, delivery.message.key)
                if self._last_status.get(key) != message.status:
                    self._last_status[key] = message.status
                    copy = msgspec.json.decode(msgspec.json.encode(message), type=Message)
                    copy.severity = Severity(delivery.channel)
                    self.messages.append(copy)
            changed = [self._write(key) for key in self._writes.add(decision.writes)]
            for request in decision.requests:
                self._answer(request)
            if not any(changed):
                return

    def _write(self, key: str) -> bool:
        """Returns whether the node's view has changed."""
        if not (started := self._writes.start(key, self.now)):
            return False
        write, intent = started
        before, action = self._views[intent.node], min(intent.action, Action.CORDON, key=lambda one: one.rank)
        stopped_by = Owner.US if action is Action.CORDON else Owner.NOBODY
        view = msgspec.structs.replace(before, action=action, stopped_by=stopped_by, mark=intent.mark)
        if view != before:
            self._views[intent.node] = view
            self._core.apply(NodeChanged(SCHEDULER, view), self.now)
        self._writes.finish(write, None, self.now)
        return view != before

    def _answer(self, request: Request) -> None:
        """A node runs the jobs that its reports show. A repair starts, and only the test's events can finish it."""
        if isinstance(request, DrainQuery):
            jobs = tuple(one.name for one in self.queries.subjects(request.key) if one.scope is Scope.JOB)
            self._core.apply(DrainAnswered(request, DrainStatus(work=jobs), self.now), self.now)
        elif isinstance(request, RepairRequest):
            self._core.apply(StartRequest(request), self.now)

    def _note_judged(self) -> None:
        for name, rule in list(self.unjudged.items()):
            if rule.events:
                tallies = (tally for key in self.queries.node_keys() for tally in self.queries.history(key).events)
                judged = any(kind_of(tally.kind).is_fault for tally in tallies)
                # Lines that give no event are the near miss of a pattern.
                judged |= any(one.log and self.start + min(one.at) <= self.now for one in self.fixture.case.events)
            else:
                assert rule.when
                judged = any(self._has_data(rule.when, one) for one in self.queries.offline.subjects(rule.scope))
            if judged:
                del self.unjudged[name]

    def _has_data(self, condition: Condition, subject: SubjectInfo) -> bool:
        """Whether any comparison is decided.

        `increase` and `rate` count before their window is full, because enough growth would decide them at once.
        """
        for leaf in leaves(condition):
            holds, values = self.queries.offline.verdict(leaf, subject, self.now)
            grows = any(isinstance(part, Window) and part.function in ("increase", "rate") for part in inputs(leaf))
            if holds is not None or (grows and None not in values.values()):
                return True
        return False

    @property
    def open(self) -> list[Finding]:
        return [one.finding for one in self.queries.findings()]

    def action_on(self, name: str) -> Action:
        key = self.queries.node_key(name)
        return Action.NONE if key is None else self.queries.plan(key).action
