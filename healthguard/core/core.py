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
    planner: PlannerOptions = field(default_factory=PlannerOptions)
    resolve_after: float = 300.0
    channels: Mapping[str, Route | frozenset[Severity]] = field(default_factory=dict)
    remediation: RemediationOptions = field(default_factory=RemediationOptions)
    incidents: IncidentOptions = field(default_factory=IncidentOptions)
    usage: UsageOptions = field(default_factory=UsageOptions)

    @property
    def routes(self) -> dict[str, Route]:
        return {name: Route.of(channel) for name, channel in self.channels.items()}


class Decision(NamedTuple):
    findings: list[Finding]
    """Those that opened, cleared or changed."""
    action_changes: list[ActionChange]
    writes: list[NodeWrite]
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
        self.recovery = Recovery(self.engine, snapshot, now)
        snapshot = self.recovery.snapshot
        self.stopping = False
        """From now on, each decision stores the timers and the time."""
        self.planner = Planner(self.engine, options.planner)
        channels = {} if options.planner.mode is Mode.OBSERVE else options.routes
        cluster, version_counts = options.planner.cluster, self.engine.fleet.version_counts
        self.incidents = IncidentManager(
            cluster, channels, options.resolve_after, self.planner.describe, options.incidents, now, version_counts
        )
        slurms = {name for name in options.planner.schedulers if is_slurm(name)}
        self.remediation = RemediationManager(self.engine, self.planner, options.remediation, slurms, now)
        self.job_terminator = JobTerminator(
            self.engine, self.planner, self.incidents, options.remediation.max_disrupting, self._note
        )
        self.job_terminator.restore(snapshot.records.get(RecordKind.ENDING, {}) if snapshot else {})
        self.unresolved_tests = dict(snapshot.records.get(RecordKind.DRILL, {})) if snapshot else {}
        """What a drill left when the last controller stopped."""
        self.access_records = dict(snapshot.records.get(RecordKind.ACCESS, {})) if snapshot else {}
        """The refused attempts and revoked tokens that it knew."""
        gpus = self.engine.fleet.tables[Scope.GPU]
        self._downgrader = PageDowngrader(self.incidents, self.planner, self.remediation.drains, gpus, options.timing)
        self._swept = self._decided = now
        self.demand: dict[str, list[PendingJob]] = {}
        """What waits for GPUs, by scheduler. One whose jobs cannot be read is left out."""
        usage = replace(options.usage, channels={}) if options.planner.mode is Mode.OBSERVE else options.usage
        capacity = Capacity(usage, options.planner.cluster, options.incidents.link([]))
        self.accountant = Accountant(self.engine, self.planner, usage, capacity, now)
        self.keeps_accounts = True
        """A replay has no use for GPU-hours by team."""
        if snapshot:
            self._restore(snapshot, now)
        self.node_sync = NodeSync(self.engine, self.planner, now)
        self.commands = OperatorCommands(
            self.engine, self.planner, self.node_sync, self.incidents, self.remediation, slurms
        )
        self.commands.restore(snapshot.records.get(RecordKind.OPERATION, {}) if snapshot else {})

    def _note(self, node: str, text: str) -> None:
        self.remediation.records.news.append((node, text))

    def _restore(self, snapshot: Snapshot, now: float) -> None:
        for key, record in snapshot.records.get(RecordKind.NODE, {}).items():
            self.engine.fleet.restore_node(key, msgspec.json.decode(record, type=NodeRecord))
        for key, record in snapshot.records.get(RecordKind.PLACEMENT, {}).items():
            plan = msgspec.json.decode(record, type=NodePlan)
            self.planner.restore(key, plan)
            if plan.over_limit and not plan.limit_page_suppressed:
                self.incidents.restore_over_limit(self.engine.fleet.nodes[key])
        for record in snapshot.records.get(RecordKind.INCIDENT, {}).values():
            self.incidents.restore(msgspec.json.decode(record, type=Incident))
        for key, record in snapshot.records.get(RecordKind.JOURNEY, {}).items():
            self.remediation.restore(key, msgspec.json.decode(record, type=Remediation))
        self.accountant.restore(snapshot.records.get(RecordKind.USAGE, {}))
        for finding in snapshot.findings:
            restore.restore(self.engine, finding, now)
        self.recovery.go_on(self.incidents.incidents.values(), now)

    def ingest(self, report: Report, now: float) -> None:
        # The outcome goes first, so that a fault in the same report counts as having survived the repair.
        if report.outcome and (node := self.engine.fleet.find(report.node)):
            self.remediation.take_outcome(node, report.outcome, now)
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
        self.commands.advance(now)
        if judge:
            self.engine.advance(now)
        capacity = self.accountant.advance(self.demand.values(), now) if self.keeps_accounts else []
        if now - self._swept >= SWEEP_EVERY:
            self._swept = now
            self.node_sync.sweep(now)
            self.remediation.records.sweep(now)
        book, records = self.engine.findings, self.remediation.records
        self.remediation.rounds.make_room(now)
        cases, writes, action_changes = self._plan(now)
        news = cases, writes, action_changes
        for _ in range(MAX_PASSES if self.options.timing.soak is not None else 0):
            keys = [node.key for active in news[0] for node in active.nodes]
            self.remediation.advance([*keys, *(write.key for write in news[1]), *(move.key for move in news[2])], now)
            self.remediation.rounds.make_room(now)
            if not book.changed:
                break
            news = self._plan(now)
            cases, writes, action_changes = cases + news[0], writes + news[1], action_changes + news[2]
        while self.node_sync.matched_late:
            self.incidents.revise(self.node_sync.matched_late.pop())
        if self.options.incidents.hand_over:
            self._downgrader.look(self.engine.fleet.nodes, now)
        self.job_terminator.prepare(cases, now)
        deliveries = self.incidents.announce(now) + capacity
        self.job_terminator.note_warnings(deliveries, now)
        self.job_terminator.advance(now)
        steps, records.news = records.news, []
        unrouted, self.incidents.newly_unrouted = self.incidents.newly_unrouted, []
        findings = [active.finding for active in dict.fromkeys(cases)]
        return Decision(findings, action_changes, writes, deliveries, steps, unrouted)

    def _plan(self, now: float) -> tuple[list[ActiveFinding], list[NodeWrite], list[ActionChange]]:
        book = self.engine.findings
        cases, book.changed = list(book.changed.values()), {}
        self.incidents.assign(cases, now)
        self.planner.touched.update(node.key for active in cases for node in active.nodes)
        writes, action_changes = self.planner.plan(now)
        for key in dict.fromkeys(
            [move.key for move in action_changes] + [node.key for active in cases for node in active.nodes]
        ):
            self._tell_of_limit(key)
        return cases, writes, action_changes

    def _tell_of_limit(self, key: str) -> None:
        """The limit pages for a sick node that it keeps in: not for a mere hold, nor anew for a silenced node."""
        node, plan = self.engine.fleet.nodes.get(key), self.planner.plans.get(key)
        pages = False
        if node and plan and plan.over_limit:
            pages = is_sick(node) and (node.record.silence is None or self.incidents.knows_over_limit(key))
        if plan:
            plan.limit_page_suppressed = plan.over_limit and not pages
        self.incidents.moved(key, node, pages)

    def set_stuck(self, write: NodeWrite, cause: str | None) -> None:
        """A write keeps failing for this cause, or (with None) no longer does. Whoever was told of the node hears."""
        if self.planner.set_stuck(write, cause) and write.intent.action.out:
            self.incidents.revise(write.key)

    def next_deadline(self) -> float:
        return min(self.engine.next_deadline(), self.incidents.next_deadline(), self.commands.next_deadline())

    def take_changes(self, decision: Decision) -> Changes:
        """All that changed since the last call, copied, so that the store may take its time."""
        fleet, book = self.engine.fleet, self.engine.findings
        nodes = {key: node.record for key in fleet.unsaved if (node := fleet.nodes.get(key))}
        records: dict[tuple[RecordKind, str], bytes | None] = {}
        owners: list[tuple[RecordKind, set[str], Mapping[str, object]]] = [
            (RecordKind.NODE, fleet.unsaved, nodes),
            (RecordKind.PLACEMENT, self.planner.unsaved, self.planner.plans),
            (RecordKind.INCIDENT, self.incidents.unsaved, self.incidents.incidents),
            (RecordKind.OPERATION, self.commands.unsaved, self.commands.kept),
            (RecordKind.ENDING, self.job_terminator.unsaved, self.job_terminator.kept),
            (RecordKind.JOURNEY, self.remediation.records.unsaved, self.remediation.records.remediations),
        ]
        for kind, unsaved, kept in owners:
            records |= {(kind, key): msgspec.json.encode(kept[key]) if key in kept else None for key in unsaved}
            unsaved.clear()
        records |= {(RecordKind.USAGE, key): record for key, record in self.accountant.take_unsaved().items()}
        live, book.unsaved = (book.unsaved, decision.deliveries), {}
        findings, deliveries = _COPIER.decode(msgspec.json.encode(live))
        changes = Changes(records, findings, deliveries)
        self.recovery.add_to(changes, self._decided, self.incidents.next_deadline() < math.inf, self.stopping)
        return changes

    def discard_changes(self) -> None:
        """For a caller with no store."""
        for unsaved in (
            self.engine.fleet,
            self.engine.findings,
            self.planner,
            self.incidents,
            self.remediation.records,
        ):
            unsaved.unsaved.clear()
        self.engine.distinct.unsaved.clear()


_COPIER = msgspec.json.Decoder(tuple[dict[str, Finding], list[Delivery]])
