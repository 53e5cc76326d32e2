"""Engine, planner and incidents as one machine: feed it, `decide`, store the changes, then carry out the orders."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec

from healthguard.accounting.accountant import Accountant
from healthguard.accounting.capacity import Capacity
from healthguard.accounting.terms import UsageTerms
from healthguard.core.endings import Endings
from healthguard.core.operations import Operations
from healthguard.core.resumption import Resumption
from healthguard.core.vacancy import Vacancy
from healthguard.engine import continuity
from healthguard.engine.engine import Engine
from healthguard.engine.subjects import Case, NodeRecord
from healthguard.engine.timing import Timing
from healthguard.incidents.desk import Desk
from healthguard.incidents.incident import Incident
from healthguard.incidents.terms import IncidentTerms
from healthguard.lifecycle.lifecycle import Lifecycle
from healthguard.lifecycle.terms import LifeTerms
from healthguard.model.findings import Finding, Severity
from healthguard.model.frames import Frame
from healthguard.model.holdings import Demand
from healthguard.model.jobs import JobReport
from healthguard.model.journeys import Journey
from healthguard.model.messages import Delivery
from healthguard.model.records import Changes, Kind, Snapshot
from healthguard.model.report import Report
from healthguard.model.routes import Route
from healthguard.model.signals import Scope
from healthguard.planner.membership import Membership
from healthguard.planner.orders import Order
from healthguard.planner.placement import Mode, Placement
from healthguard.planner.places import is_sick
from healthguard.planner.planner import Move, Planner, Terms
from healthguard.policy.rules import Policy

SWEEP_EVERY = 3600.0
MAX_PASSES = 4
"""The life cycle and the planner answer each other; what is left after this many turns waits for the next decision."""


@dataclass(frozen=True)
class Options:
    timing: Timing = field(default_factory=Timing)
    terms: Terms = field(default_factory=Terms)
    resolve_after: float = 300.0
    channels: Mapping[str, Route | frozenset[Severity]] = field(default_factory=dict)
    life: LifeTerms = field(default_factory=LifeTerms)
    incidents: IncidentTerms = field(default_factory=IncidentTerms)
    usage: UsageTerms = field(default_factory=UsageTerms)

    @property
    def routes(self) -> dict[str, Route]:
        return {name: Route.of(channel) for name, channel in self.channels.items()}


class Decision(NamedTuple):
    findings: list[Finding]
    """Those that opened, cleared or changed."""
    moves: list[Move]
    orders: list[Order]
    deliveries: list[Delivery]
    steps: list[tuple[str, str]]
    """What happened in life cycles, and the pages that reached nobody, by node name."""
    unrouted: list[Finding]
    """Paging findings that have just found no route."""


def is_slurm(scheduler: str) -> bool:
    """Schedulers are named after their type: `slurm`, `slurm-2`."""
    return scheduler.partition("-")[0] == "slurm"


class Core:
    def __init__(self, policy: Policy, options: Options, now: float, snapshot: Snapshot | None = None) -> None:
        self.options = options
        self.engine = Engine(policy, options.timing)
        self.resumption = Resumption(self.engine, snapshot, now)
        snapshot = self.resumption.snapshot
        self.stopping = False
        """From now on, each decision stores the timers and the time."""
        self.planner = Planner(self.engine, options.terms)
        channels = {} if options.terms.mode is Mode.OBSERVE else options.routes
        cluster, census = options.terms.cluster, self.engine.fleet.census
        self.desk = Desk(
            cluster, channels, options.resolve_after, self.planner.describe, options.incidents, now, census
        )
        slurms = {name for name in options.terms.schedulers if is_slurm(name)}
        self.lifecycle = Lifecycle(self.engine, self.planner, options.life, slurms, now)
        self.endings = Endings(self.engine, self.planner, self.desk, options.life.max_disrupting, self._note)
        self.endings.restore(snapshot.records.get(Kind.ENDING, {}) if snapshot else {})
        self.unresolved_tests = dict(snapshot.records.get(Kind.DRILL, {})) if snapshot else {}
        """What a drill left when the last controller stopped."""
        self.access_records = dict(snapshot.records.get(Kind.ACCESS, {})) if snapshot else {}
        """The refused attempts and revoked tokens that it knew."""
        gpus = self.engine.fleet.tables[Scope.GPU]
        self._vacancy = Vacancy(self.desk, self.planner, self.lifecycle.workloads, gpus, options.timing)
        self._swept = self._decided = now
        self.demand: dict[str, list[Demand]] = {}
        """What waits for GPUs, by scheduler. One whose jobs cannot be read is left out."""
        usage = replace(options.usage, channels={}) if options.terms.mode is Mode.OBSERVE else options.usage
        capacity = Capacity(usage, options.terms.cluster, options.incidents.link([]))
        self.accountant = Accountant(self.engine, self.planner, usage, capacity, now)
        self.keeps_accounts = True
        """A replay has no use for GPU-hours by team."""
        if snapshot:
            self._restore(snapshot, now)
        self.membership = Membership(self.engine, self.planner, now)
        self.operations = Operations(self.engine, self.planner, self.membership, self.desk, self.lifecycle, slurms)
        self.operations.restore(snapshot.records.get(Kind.OPERATION, {}) if snapshot else {})

    def _note(self, node: str, text: str) -> None:
        self.lifecycle.records.news.append((node, text))

    def _restore(self, snapshot: Snapshot, now: float) -> None:
        for key, record in snapshot.records.get(Kind.NODE, {}).items():
            self.engine.fleet.restore_node(key, msgspec.json.decode(record, type=NodeRecord))
        for key, record in snapshot.records.get(Kind.PLACEMENT, {}).items():
            placement = msgspec.json.decode(record, type=Placement)
            self.planner.restore(key, placement)
            if placement.over_limit and not placement.hushed:
                self.desk.restore_over_limit(self.engine.fleet.nodes[key])
        for record in snapshot.records.get(Kind.INCIDENT, {}).values():
            self.desk.restore(msgspec.json.decode(record, type=Incident))
        for key, record in snapshot.records.get(Kind.JOURNEY, {}).items():
            self.lifecycle.restore(key, msgspec.json.decode(record, type=Journey))
        self.accountant.restore(snapshot.records.get(Kind.USAGE, {}))
        for finding in snapshot.findings:
            continuity.restore(self.engine, finding, now)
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

    def _plan(self, now: float) -> tuple[list[Case], list[Order], list[Move]]:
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

    def set_stuck(self, order: Order, cause: str | None) -> None:
        """A write keeps failing for this cause, or (with None) no longer does. Whoever was told of the node hears."""
        if self.planner.set_stuck(order, cause) and order.intent.action.out:
            self.desk.revise(order.key)

    def next_deadline(self) -> float:
        return min(self.engine.next_deadline(), self.desk.next_deadline(), self.operations.next_deadline())

    def take_changes(self, decision: Decision) -> Changes:
        """All that changed since the last call, copied, so that the store may take its time."""
        fleet, book = self.engine.fleet, self.engine.book
        nodes = {key: node.record for key in fleet.unsaved if (node := fleet.nodes.get(key))}
        records: dict[tuple[Kind, str], bytes | None] = {}
        owners: list[tuple[Kind, set[str], Mapping[str, object]]] = [
            (Kind.NODE, fleet.unsaved, nodes),
            (Kind.PLACEMENT, self.planner.unsaved, self.planner.placements),
            (Kind.INCIDENT, self.desk.unsaved, self.desk.incidents),
            (Kind.OPERATION, self.operations.unsaved, self.operations.kept),
            (Kind.ENDING, self.endings.unsaved, self.endings.kept),
            (Kind.JOURNEY, self.lifecycle.records.unsaved, self.lifecycle.records.journeys),
        ]
        for kind, unsaved, kept in owners:
            records |= {(kind, key): msgspec.json.encode(kept[key]) if key in kept else None for key in unsaved}
            unsaved.clear()
        records |= {(Kind.USAGE, key): record for key, record in self.accountant.take_unsaved().items()}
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
