"""The real core on a virtual clock, fed by a scene, with a scheduler that does at once what it is told."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import msgspec

from healthguard.catalogue import kind_of
from healthguard.core.core import Core
from healthguard.core.decision import NodeWrite
from healthguard.core.inputs import NodesListed
from healthguard.core.options import CoreOptions, PlannerOptions
from healthguard.core.rules.conditions import Conditions
from healthguard.model.drains import DrainStatus
from healthguard.model.findings import Action, Finding, Severity
from healthguard.model.messages import Message
from healthguard.model.repairs import Offers
from healthguard.model.report import Event
from healthguard.model.scheduling import Owner
from healthguard.model.timing import EPSILON
from healthguard.policy.expressions import Comparison, Condition, Logic, Not, Quantifier, Window, inputs
from healthguard.policy.rules import Policy
from healthguard.tools.policy_test.fixture import Fixture
from healthguard.tools.policy_test.sections import Settings

SCHEDULER = "kubernetes"
MAX_ROUNDS = 8
_TIMING = ("interval", "boot_grace", "stale_after", "soak")


def options_for(base: CoreOptions, *layers: Settings) -> CoreOptions:
    """A test always enforces, and has one channel for each severity."""
    given: dict[str, Any] = {key: value for layer in layers for key, value in layer if value is not None}
    timing = base.timing._replace(**{key: given[key] for key in _TIMING if key in given})
    terms = PlannerOptions(base.planner.cluster, max_out=given.get("max_out", base.planner.max_out))
    if given.get("as_replay"):
        timing = timing._replace(offline=True)
    else:
        terms = replace(terms, schedulers={SCHEDULER: None}, per_group=base.planner.per_group)
    channels = {str(severity): frozenset({severity}) for severity in (Severity.PAGE, Severity.TICKET)}
    resolve_after = given.get("resolve_after", base.resolve_after)
    return CoreOptions(timing, terms, resolve_after, channels, base.remediation, base.incidents)


def leaves(condition: Condition) -> Iterator[Comparison | Quantifier]:
    if isinstance(condition, Logic):
        yield from leaves(condition.left)
        yield from leaves(condition.right)
    elif isinstance(condition, Not):
        yield from leaves(condition.operand)
    else:
        yield condition


def _has_data(conditions: Conditions, condition: Condition, row: int, now: float) -> bool:
    """Whether any comparison is decided. Growth counts before its window is full, as enough of it decides at once."""
    for leaf in leaves(condition):
        verdict, values = conditions.look(leaf, row, now)
        grows = any(isinstance(part, Window) and part.function in ("increase", "rate") for part in inputs(leaf))
        if verdict.true[0] or verdict.false[0] or (grows and None not in values.values()):
            return True
    return False


class PolicyTestRunner:
    def __init__(self, scene: Fixture, policy: Policy, options: CoreOptions, watched: Collection[str]) -> None:
        """`watched` are the rules of which it is noted whether they ever had data."""
        self.scene, self.start = scene, scene.case.start
        self.now = self.start
        self.core = Core(policy, options, self.now)
        self.findings: dict[str, Finding] = {}
        """All so far, open or not."""
        self.notices: list[Message] = []
        self.faults: list[tuple[float, str, Event]] = []
        self.unjudged = {rule.name: rule for rule in policy.rules if rule.name in watched}
        self._offers = Offers(tuple(dict.fromkeys(step for rule in policy.rules for step in rule.repair)))
        self._told: dict[tuple[str, str], str] = {}
        self._steps = {round(step * scene.case.step, 6): step for step in range(scene.steps)}
        self._ahead = sorted({*self._steps, *scene.events, *(round(one.at, 6) for one in scene.case.expect)})[::-1]
        self._views = {name: node.view for name, node in scene.nodes.items()}
        if options.planner.schedulers:
            self.core.apply(NodesListed(SCHEDULER, list(self._views.values())), self.now)

    def run_to(self, end: float) -> None:
        while self._ahead and self._ahead[-1] <= round(end, 6):
            time = self._ahead.pop()
            while (deadline := max(self.core.next_deadline(), self.now + 10 * EPSILON)) < self.start + time - EPSILON:
                self.now = deadline
                self._settle()
            self.now = self.start + time
            self._feed(time)
            self._settle()
            self._note_judged()

    def _feed(self, time: float) -> None:
        """An event sees the values and jobs of its own moment, and those values belong to the new boot."""
        scene, step = self.scene, self._steps.get(time)
        boots = {name: node.boot_id for name, node in scene.nodes.items()}
        happenings = scene.happenings(time)
        rebooted = {name for name, node in scene.nodes.items() if node.boot_id != boots[name]}
        reports = [report for report in happenings if report.node in rebooted]
        if step is not None:
            reports += [scene.report(node, step) for node in scene.nodes.values() if node.shows(step)]
        for report in reports + [report for report in happenings if report.node not in rebooted]:
            report.offers = self._offers
            self.core.apply(report, self.now)
            self.faults += [(self.now, report.node, event) for event in report.events if kind_of(event.kind).is_fault]

    def _settle(self) -> None:
        core = self.core
        for _ in range(MAX_ROUNDS):
            decision = core.step(self.now)
            self.findings |= {finding.id: finding for finding in decision.findings}
            for delivery in decision.changes.deliveries:
                message, key = delivery.message, (delivery.channel, delivery.message.key)
                if self._told.get(key) != message.status:
                    self._told[key] = message.status
                    told = msgspec.json.decode(msgspec.json.encode(message), type=Message)
                    told.severity = Severity(delivery.channel)
                    self.notices.append(told)
            written = [self._carry_out(order) for order in decision.writes]
            self._tell_of_work()
            for node, attempt in core.remediation.startable().items():
                core.remediation.start(node, attempt)
            if not any(written):
                return

    def _carry_out(self, order: NodeWrite) -> bool:
        intent = self.core.intent_for(order)
        if intent is None:
            return False
        before, action = self._views[intent.node], min(intent.action, Action.CORDON, key=lambda one: one.rank)
        stopped_by = Owner.US if action is Action.CORDON else Owner.NOBODY
        view = msgspec.structs.replace(before, action=action, stopped_by=stopped_by, mark=intent.mark)
        if view != before:
            self._views[intent.node] = view
            self.core.node_sync.changed(SCHEDULER, view, self.now)
        self.core.planner.write_succeeded(order, self.now)
        return view != before

    def _tell_of_work(self) -> None:
        """A node runs the jobs that its reports show."""
        life, nodes = self.core.remediation, self.core.engine.fleet.nodes
        for key, questions in life.drains.questions.items():
            work = tuple(dict.fromkeys(job.id for gpu in nodes[key].gpus for job in gpu.jobs or ()))
            for question in questions.values():
                life.drains.answer(question, DrainStatus(work=work), self.now)
            life.touched.add(key)

    def _note_judged(self) -> None:
        fleet = self.core.engine.fleet
        for name, rule in list(self.unjudged.items()):
            if rule.events:
                judged = any(
                    kind_of(tally.kind).is_fault for node in fleet.nodes.values() for tally in node.record.recent
                )
            else:
                assert rule.when
                conditions = fleet.conditions[rule.scope]
                judged = any(_has_data(conditions, rule.when, row, self.now) for row in fleet.subjects[rule.scope])
            if judged:
                del self.unjudged[name]

    @property
    def open(self) -> list[Finding]:
        return [case.finding for case in self.core.engine.findings]

    def action_on(self, name: str) -> Action:
        node = self.core.engine.fleet.find(name)
        plan = self.core.planner.plans.get(node.key) if node else None
        return plan.action if plan else Action.NONE
