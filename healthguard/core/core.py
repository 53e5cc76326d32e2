"""Engine, planner and incidents as one machine: feed it, `decide`, store the changes, then carry out the orders."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec

from healthguard.core.accounting.accountant import Accountant
from healthguard.core.accounting.capacity import Capacity
from healthguard.core.accounting.options import UsageOptions
from healthguard.core.commands import OperatorCommands
from healthguard.core.fleet.subjects import ActiveFinding, NodeRecord
from healthguard.core.incidents.downgrade import PageDowngrader
from healthguard.core.incidents.incident import Incident
from healthguard.core.incidents.manager import IncidentManager
from healthguard.core.incidents.options import IncidentOptions
from healthguard.core.planner.budget import is_sick
from healthguard.core.planner.node_plan import Mode, NodePlan
from healthguard.core.planner.node_sync import NodeSync
from healthguard.core.planner.planner import ActionChange, Planner, PlannerOptions
from healthguard.core.planner.writes import NodeWrite
from healthguard.core.recovery import Recovery
from healthguard.core.remediation.job_termination import JobTerminator
from healthguard.core.remediation.manager import RemediationManager
from healthguard.core.remediation.options import RemediationOptions
from healthguard.core.rules import restore
from healthguard.core.rules.engine import RuleEngine
from healthguard.model.allocations import PendingJob
from healthguard.model.findings import Finding, Severity
from healthguard.model.frames import Frame
from healthguard.model.jobs import JobReport
from healthguard.model.messages import Delivery
from healthguard.model.records import Changes, RecordKind, Snapshot
from healthguard.model.remediation import Remediation
from healthguard.model.report import Report
from healthguard.model.routes import Route
from healthguard.model.signals import Scope
from healthguard.model.timing import TimingOptions
from healthguard.policy.rules import Policy

SWEEP_EVERY = 3600.0
MAX_PASSES = 4
"""The life cycle and the planner answer each other; what is left after this many turns waits for the next decision."""


@dataclass(frozen=True)
class CoreOptions:
    timing: TimingOptions = field(default_factory=TimingOptions)
    terms: PlannerOptions = field(default_factory=PlannerOptions)
    resolve_after: float = 300.0
    channels: Mapping[str, Route | frozenset[Severity]] = field(default_factory=dict)
    life: RemediationOptions = field(default_factory=RemediationOptions)
    incidents: IncidentOptions = field(default_factory=IncidentOptions)
    usage: UsageOptions = field(default_factory=UsageOptions)

    @property
    def routes(self) -> dict[str, Route]:
        return {name: Route.of(channel) for name, channel in self.channels.items()}


class Decision(NamedTuple):
    findings: list[Finding]
    """Those that opened, cleared or changed."""
    moves: list[ActionChange]
    orders: list[NodeWrite]
    deliveries: list[Delivery]
    steps: list[tuple[str, str]]
    """What happened in life cycles, and the pages that reached nobody, by node name."""
    unrouted: list[Finding]
    """Paging findings that have just found no route."""


def is_slurm(scheduler: str) -> bool:
    """Schedulers are named after their type: `slurm`, `slurm-2`."""
    return scheduler.partition("-")[0] == "slurm"


class Core:
    def __init__(self, policy: Policy, options: CoreOptions, now: float, snapshot: Snapshot | None = None) -> None:
        self.options = options
        self.engine = RuleEngine(policy, options.timing)
        self.resumption = Recovery(self.engine, snapshot, now)
        snapshot = self.resumption.snapshot
        self.stopping = False
        """From now on, each decision stores the timers and the time."""
        self.planner = Planner(self.engine, options.terms)
        channels = {} if options.terms.mode is Mode.OBSERVE else options.routes
        cluster, census = options.terms.cluster, self.engine.fleet.census
        self.desk = IncidentManager(
            cluster, channels, options.resolve_after, self.planner.describe, options.incidents, now, census
        )
        slurms = {name for name in options.terms.schedulers if is_slurm(name)}
        self.lifecycle = RemediationManager(self.engine, self.planner, options.life, slurms, now)
        self.endings = JobTerminator(self.engine, self.planner, self.desk, options.life.max_disrupting, self._note)
        self.endings.restore(snapshot.records.get(RecordKind.ENDING, {}) if snapshot else {})
        self.unresolved_tests = dict(snapshot.records.get(RecordKind.DRILL, {})) if snapshot else {}
        """What a drill left when the last controller stopped."""
        self.access_records = dict(snapshot.records.get(RecordKind.ACCESS, {})) if snapshot else {}
        """The refused attempts and revoked tokens that it knew."""
        gpus = self.engine.fleet.tables[Scope.GPU]
        self._vacancy = PageDowngrader(self.desk, self.planner, self.lifecycle.workloads, gpus, options.timing)
        self._swept = self._decided = now
        self.demand: dict[str, list[PendingJob]] = {}
        """What waits for GPUs, by scheduler. One whose jobs cannot be read is left out."""
        usage = replace(options.usage, channels={}) if options.terms.mode is Mode.OBSERVE else options.usage
        capacity = Capacity(usage, options.terms.cluster, options.incidents.link([]))
        self.accountant = Accountant(self.engine, self.planner, usage, capacity, now)
        self.keeps_accounts = True
        """A replay has no use for GPU-hours by team."""
        if snapshot:
            self._restore(snapshot, now)
        self.membership = NodeSync(self.engine, self.planner, now)
        self.operations = OperatorCommands(
            self.engine, self.planner, self.membership, self.desk, self.lifecycle, slurms
        )
        self.operations.restore(snapshot.records.get(RecordKind.OPERATION, {}) if snapshot else {})

    def _note(self, node: str, text: str) -> None:
        self.lifecycle.records.news.append((node, text))

    def _restore(self, snapshot: Snapshot, now: float) -> None:
        for key, record in snapshot.records.get(RecordKind.NODE, {}).items():
            self.engine.fleet.restore_node(key, msgspec.json.decode(record, type=NodeRecord))
        for key, record in snapshot.records.get(RecordKind.PLACEMENT, {}).items():
            placement = msgspec.json.decode(record, type=NodePlan)
            self.planner.restore(key, placement)
            if placement.over_limit and not placement.hushed:
                self.desk.restore_over_limit(self.engine.fleet.nodes[key])
        for record in snapshot.records.get(RecordKind.INCIDENT, {}).values():
            self.desk.restore(msgspec.json.decode(record, type=Incident))
        for key, record in snapshot.records.get(RecordKind.JOURNEY, {}).items():
            self.lifecycle.restore(key, msgspec.json.decode(record, type=Remediation))
        self.accountant.restore(snapshot.records.get(RecordKind.USAGE, {}))
        for finding in snapshot.findings:
            restore.restore(self.engine, finding, now)
        self.resumption.go_on(self.desk.incidents.values(), now)

    def ingest(self, report: Report, now: float) -> None:
        # The outcome goes first, so that a fault in the same report counts as having survived the repair.
        if report.outcome and (node := self.engine.fleet.find(report.node)):
            self.lifecycle.take_outcome(node, report.outcome, now)
        self.engine.ingest(report, now)

    def ingest_frame(self, frame: Frame, now: float) -> None:
        """Call `engine.expect_frames` before the first report."""
        self.engine.ingest_frame(frame, now)

    def ingest_job(self, report: JobReport, now: float) -> None:
        """A job that holds no known GPU is ignored."""
        self.engine.ingest_job(report, now)

    def decide(self, now: float, judge: bool = True) -> Decision:
        """With `judge` off, queued signals wait; what events and schedulers have changed is still acted on."""
        self._decided = now
        self.operations.advance(now)
        if judge:
            self.engine.advance(now)
        capacity = self.accountant.advance(self.demand.values(), now) if self.keeps_accounts else []
        if now - self._swept >= SWEEP_EVERY:
            self._swept = now
            self.membership.sweep(now)
            self.lifecycle.records.sweep(now)
        book, records = self.engine.book, self.lifecycle.records
        self.lifecycle.rounds.make_room(now)
        cases, orders, moves = self._plan(now)
        news = cases, orders, moves
        for _ in range(MAX_PASSES if self.options.timing.soak is not None else 0):
            keys = [node.key for case in news[0] for node in case.nodes]
            self.lifecycle.advance([*keys, *(order.key for order in news[1]), *(move.key for move in news[2])], now)
            self.lifecycle.rounds.make_room(now)
            if not book.changed:
                break
            news = self._plan(now)
            cases, orders, moves = cases + news[0], orders + news[1], moves + news[2]
        while self.membership.matched_late:
            self.desk.revise(self.membership.matched_late.pop())
        if self.options.incidents.hand_over:
            self._vacancy.look(self.engine.fleet.nodes, now)
        self.endings.prepare(cases, now)
        deliveries = self.desk.announce(now) + capacity
        self.endings.note_warnings(deliveries, now)
        self.endings.advance(now)
        steps, records.news = records.news, []
        unrouted, self.desk.newly_unrouted = self.desk.newly_unrouted, []
        findings = [case.finding for case in dict.fromkeys(cases)]
        return Decision(findings, moves, orders, deliveries, steps, unrouted)

    def _plan(self, now: float) -> tuple[list[ActiveFinding], list[NodeWrite], list[ActionChange]]:
        book = self.engine.book
        cases, book.changed = list(book.changed.values()), {}
        self.desk.assign(cases, now)
        self.planner.touched.update(node.key for case in cases for node in case.nodes)
        orders, moves = self.planner.plan(now)
        for key in dict.fromkeys([move.key for move in moves] + [node.key for case in cases for node in case.nodes]):
            self._tell_of_limit(key)
        return cases, orders, moves

    def _tell_of_limit(self, key: str) -> None:
        """The limit pages for a sick node that it keeps in: not for a mere hold, nor anew for a silenced node."""
        node, placement = self.engine.fleet.nodes.get(key), self.planner.placements.get(key)
        pages = False
        if node and placement and placement.over_limit:
            pages = is_sick(node) and (node.record.silence is None or self.desk.knows_over_limit(key))
        if placement:
            placement.hushed = placement.over_limit and not pages
        self.desk.moved(key, node, pages)

    def set_stuck(self, order: NodeWrite, cause: str | None) -> None:
        """A write keeps failing for this cause, or (with None) no longer does. Whoever was told of the node hears."""
        if self.planner.set_stuck(order, cause) and order.intent.action.out:
            self.desk.revise(order.key)

    def next_deadline(self) -> float:
        return min(self.engine.next_deadline(), self.desk.next_deadline(), self.operations.next_deadline())

    def take_changes(self, decision: Decision) -> Changes:
        """All that changed since the last call, copied, so that the store may take its time."""
        fleet, book = self.engine.fleet, self.engine.book
        nodes = {key: node.record for key in fleet.unsaved if (node := fleet.nodes.get(key))}
        records: dict[tuple[RecordKind, str], bytes | None] = {}
        owners: list[tuple[RecordKind, set[str], Mapping[str, object]]] = [
            (RecordKind.NODE, fleet.unsaved, nodes),
            (RecordKind.PLACEMENT, self.planner.unsaved, self.planner.placements),
            (RecordKind.INCIDENT, self.desk.unsaved, self.desk.incidents),
            (RecordKind.OPERATION, self.operations.unsaved, self.operations.kept),
            (RecordKind.ENDING, self.endings.unsaved, self.endings.kept),
            (RecordKind.JOURNEY, self.lifecycle.records.unsaved, self.lifecycle.records.journeys),
        ]
        for kind, unsaved, kept in owners:
            records |= {(kind, key): msgspec.json.encode(kept[key]) if key in kept else None for key in unsaved}
            unsaved.clear()
        records |= {(RecordKind.USAGE, key): record for key, record in self.accountant.take_unsaved().items()}
        live, book.unsaved = (book.unsaved, decision.deliveries), {}
        findings, deliveries = _COPIER.decode(msgspec.json.encode(live))
        changes = Changes(records, findings, deliveries)
        self.resumption.add_to(changes, self._decided, self.desk.next_deadline() < math.inf, self.stopping)
        return changes

    def discard_changes(self) -> None:
        """For a caller with no store."""
        for unsaved in (self.engine.fleet, self.engine.book, self.planner, self.desk, self.lifecycle.records):
            unsaved.unsaved.clear()
        self.engine.blame.unsaved.clear()


_COPIER = msgspec.json.Decoder(tuple[dict[str, Finding], list[Delivery]])
