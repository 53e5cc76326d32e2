"""The core's one way in and one way out: `apply` takes an input, and `step` gives a decision."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, overload

import msgspec

from healthguard.core import inputs
from healthguard.core.commands import OperatorCommands
from healthguard.core.decision import (
    ActionChange,
    CommandDone,
    Decision,
    DrainQuery,
    EndJobRequest,
    NodeWrite,
    RepairRequest,
    Request,
    StepError,
)
from healthguard.core.directives import Directives
from healthguard.core.fleet.subjects import ActiveFinding
from healthguard.core.incidents.downgrade import PageDowngrader
from healthguard.core.incidents.incident import Incident
from healthguard.core.incidents.manager import IncidentManager
from healthguard.core.offline import OfflineInputs
from healthguard.core.options import CoreOptions, Mode
from healthguard.core.planner.budget import is_sick
from healthguard.core.planner.node_sync import NodeSync
from healthguard.core.planner.outcome import describe
from healthguard.core.planner.planner import Planner
from healthguard.core.queries import Queries
from healthguard.core.recovery import Recovery
from healthguard.core.remediation.job_termination import JobTerminator
from healthguard.core.remediation.manager import RemediationManager
from healthguard.core.rules.engine import RuleEngine
from healthguard.model.directive import Directive
from healthguard.model.findings import Finding
from healthguard.model.frames import Frame
from healthguard.model.jobs import JobReport
from healthguard.model.records import RecordKind, Snapshot
from healthguard.model.remediation import Remediation
from healthguard.model.repairs import Outcome
from healthguard.model.report import Report
from healthguard.model.samples import Samples
from healthguard.model.scheduling import Intent
from healthguard.model.signals import Scope
from healthguard.policy.rules import Policy

FORGET_EVERY = 3600.0
MAX_PASSES = 4
"""Remediation opens and closes findings, which needs new plans.

After this many passes the rest waits for the next step.
"""
_DECODE_FINDINGS = msgspec.json.Decoder(list[Finding]).decode


class Core:
    """Owns all of healthguard's logic and state. It does no I/O and reads no clock.

    The controller, replay, policy tests and every other tool drive it in the same way:

        core.apply(report, now)      # any number of inputs
        decision = core.step(now)
        ...                          # store decision.changes, then carry out its writes, messages and requests

    Each input and each decision is one transaction: if it raises an exception, the core is left as it was before.
    """

    def __init__(
        self,
        policy: Policy,
        options: CoreOptions,
        now: float,
        stored: Snapshot | None = None,
        *,
        stopped: float | None = None,
        recorded_schedulers: Collection[str] = (),
    ) -> None:
        """`stored` is what the database holds. Without a database, no records are made and nothing is undone.

        A replay gives the last two, to restart as the recorded controller did. `stopped` replaces the time at which
        the database says that a controller last ran. Stored nodes stay in the `recorded_schedulers`.
        """
        self.options = options
        self.recovery = Recovery(stored, options.timing, now, stopped)
        self.started, self.stopped = now, self.recovery.stopped_at
        """When this core was made, and when the one before it was last known to run."""
        self.downtime = self.recovery.downtime
        """How long no controller ran before this one."""
        self.set_back = self.recovery.set_back
        """How far the clock is behind the last controller's. The stored times were moved back by this much."""
        self._changes = changes = self.recovery.changes
        self.engine = engine = RuleEngine(policy, options.timing, changes, options.takes_frames)
        self.planner = planner = Planner(engine, options.planner, changes)
        routes = {} if options.planner.mode is Mode.OBSERVE else options.routes
        self.incidents = incidents = IncidentManager(
            options.planner.cluster,
            routes,
            options.resolve_after,
            partial(describe, planner),
            options.incidents,
            now,
            engine.fleet.version_counts,
            changes,
        )
        self.remediation = RemediationManager(engine, planner, options.remediation, now)
        self.job_terminator = JobTerminator(engine, planner, incidents, options.remediation.max_disrupting, self._note)
        gpus = engine.fleet.tables[Scope.GPU]
        self._downgrader = PageDowngrader(incidents, planner, self.remediation.drains, gpus, options.timing)

        self._restore(changes.stored, now)
        self.node_sync = NodeSync(engine, planner, changes.undo, now, recorded_schedulers)
        self.commands = OperatorCommands(engine, planner, self.node_sync, incidents, self.remediation, changes)
        self._directives = Directives(engine, planner, self.remediation)
        self.queries = Queries(
            engine, planner, self.remediation, incidents, self.commands, options.incidents, self.node_sync
        )
        self._handlers = self._input_handlers()
        self._forgotten_at = now
        changes.stored = Snapshot()

    def _note(self, node: str, text: str) -> None:
        self.remediation.records.news.append((node, text))

    def _restore(self, stored: Snapshot, now: float) -> None:
        for key, plan in self.planner.plans.items():
            if plan.over_limit and not plan.limit_page_suppressed:
                self.incidents.restore_over_limit(self.engine.fleet.nodes[key])
        for record in stored.records.get(RecordKind.INCIDENT, {}).values():
            self.incidents.restore(msgspec.json.decode(record, type=Incident))
        for key, record in stored.records.get(RecordKind.JOURNEY, {}).items():
            self.remediation.restore(key, msgspec.json.decode(record, type=Remediation))
        self.job_terminator.restore(stored.records.get(RecordKind.ENDING, {}))
        self.recovery.resume(self.engine, self.incidents, now)

    # The way in.

    @overload
    def apply(self, given: inputs.RunCommand, now: float) -> CommandDone: ...
    @overload
    def apply(self, given: inputs.IssueDirective, now: float) -> Directive: ...
    @overload
    def apply(self, given: inputs.StartRequest, now: float) -> bool: ...
    @overload
    def apply(self, given: inputs.Input, now: float) -> object: ...
    def apply(self, given: inputs.Input, now: float) -> object:
        """Takes one input. An event opens its finding here; all that follows from it comes with the next `step`."""
        return self._changes.run(self._handlers[type(given)], given, now)

    def _input_handlers(self) -> Mapping[type, Callable[[Any, float], object]]:
        engine, planner, nodes, jobs = self.engine, self.planner, self.node_sync, self.engine.attribution
        offline = OfflineInputs(engine, nodes)
        return {
            Report: self._take_report,
            Frame: engine.ingest_frame,
            JobReport: engine.ingest_job,
            Samples: engine.ingest_samples,
            inputs.IssueDirective: lambda one, now: self._directives.of(engine.fleet.find(one.node)),
            inputs.NodesListed: lambda one, now: nodes.listed(one, now),
            inputs.NodeChanged: lambda one, now: nodes.changed(one.scheduler, one.view, now),
            inputs.NodeRemoved: lambda one, now: nodes.removed(one.scheduler, one.name, now),
            inputs.SchedulerFailed: lambda one, now: nodes.failed(one.scheduler, one.error),
            inputs.JobsListed: lambda one, now: jobs.holdings(one.scheduler, one.by_node, one.complete, now),
            inputs.JobsFailed: lambda one, now: jobs.failed(one.scheduler, now),
            inputs.WriteSucceeded: lambda one, now: planner.write_succeeded(one.write, now),
            inputs.WriteFailed: lambda one, now: planner.write_failed(one.write, one.error, one.attempts),
            inputs.WriteDropped: lambda one, now: planner.write_dropped(one.write),
            inputs.StartRequest: lambda one, now: self._start(one.request, now),
            inputs.DrainAnswered: self._drain_answered,
            inputs.RepairRefused: self._repair_refused,
            inputs.EndJobAnswered: lambda one, now: self.job_terminator.carried_out(one.request.job_id, one.error, now),
            inputs.NotifiersFailing: lambda one, now: setattr(self.job_terminator, "behind", one.channels),
            inputs.RunCommand: self.commands.run,
            inputs.PolicyChanged: lambda one, now: engine.set_policy(one.policy, now),
            inputs.TookOver: lambda one, now: nodes.stale_writes.begin(now),
            inputs.ControllerStalled: lambda one, now: engine.staleness.restart(now),
            inputs.ClockSkewed: lambda one, now: engine.fleet.set_skew(one.seconds),
            inputs.RecordingStarted: offline.start_recording,
            inputs.RecordingGap: offline.pass_gap,
            inputs.NodeReleased: offline.release,
            inputs.RepairAssumed: offline.assume_repair,
        }

    def _take_report(self, report: Report, now: float) -> None:
        # The repair's outcome goes first, so that a fault in the same report counts as a fault after the repair.
        if report.outcome and (node := self.engine.fleet.find(report.node)):
            self.remediation.take_outcome(node, report.outcome, now)
        self.node_sync.self_drains.reported(self.engine.ingest(report, now), report, now)

    def _start(self, request: Request, now: float) -> bool:
        if isinstance(request, DrainQuery):
            return self.remediation.may_put(request)
        if isinstance(request, EndJobRequest):
            return request.job_id in self.job_terminator.to_carry_out(now)
        attempt = self.remediation.records.unstarted.get(request.key)
        return attempt is not None and attempt.id == request.attempt and self.remediation.start(request.key, attempt)

    def _drain_answered(self, answer: inputs.DrainAnswered, now: float) -> None:
        self.remediation.drains.answer(answer.query, answer.status, answer.asked)
        self.remediation.touched.add(answer.query.key)

    def _repair_refused(self, refused: inputs.RepairRefused, now: float) -> None:
        if node := self.engine.fleet.nodes.get(refused.request.key):
            self.remediation.take_outcome(node, Outcome(refused.request.attempt, ok=False, note=refused.error), now)

    def _open_requests(self, now: float) -> list[Request]:
        nodes, requests = self.engine.fleet.nodes, list[Request]()
        requests += (one for of_node in self.remediation.drains.questions.values() for one in of_node.values())
        for key, attempt in self.remediation.startable().items():
            name = nodes[key].record.schedulers.get(attempt.scheduler or "", nodes[key].name)
            requests.append(RepairRequest(attempt.scheduler, key, name, attempt.id))
        for key, one in self.job_terminator.kept.items():
            if not one.done and now >= one.retry_at:
                requests.append(EndJobRequest(one.scheduler, key, one.job, one.rule))
        return requests

    # When to step.

    @property
    def needs_step(self) -> bool:
        """Whether a finding has changed since the last decision, so that the next step should come at once."""
        return bool(self.engine.findings.changed)

    @property
    def has_unstored_findings(self) -> bool:
        return bool(self._changes.findings)

    @property
    def has_unjudged_signals(self) -> bool:
        return self.engine.has_news

    def next_deadline(self) -> float:
        """The earliest time at which a step could change anything, if no input comes before."""
        return min(self.engine.next_deadline(), self.incidents.next_deadline(), self.commands.next_deadline())

    # The way out.

    def step(self, now: float, judge: bool = True, final: bool = False) -> Decision:
        """Lets time pass until `now`, and decides what to do about all that has changed.

        Without `judge`, signals wait for a later step, and only events, schedulers and commands are acted on. With
        `final`, the controller is about to stop, so all timers are stored.

        If the decision raises an exception, nothing has changed, and the next step starts from the same inputs.
        """
        # These are transactions of their own, so that one that keeps failing does not stop cordons and pages.
        errors: list[StepError] = []
        self._try("ending silences and maintenance", errors, self.commands.expire, now)
        if judge:
            self._try("judging signals", errors, self.engine.advance, now)
        if now - self._forgotten_at >= FORGET_EVERY:
            self._try("forgetting old nodes", errors, self._forget, now)
            self._forgotten_at = now
        if self._changes.has_store:
            self._try("storing timers", errors, self.recovery.store_timers, self.engine, now, final)
        return self._changes.run(self._decide, now, final, errors)

    def _try(self, doing: str, errors: list[StepError], work: Callable[..., object], *arguments: object) -> None:
        try:
            self._changes.run(work, *arguments)
        except Exception as error:
            if not self._changes.has_store:
                raise
            errors.append(StepError(doing, error))

    def _forget(self, now: float) -> None:
        self.node_sync.forget_old_nodes(now)
        self.remediation.records.sweep(now)

    def _decide(self, now: float, final: bool, errors: list[StepError]) -> Decision:
        changes = self._changes
        findings, writes, action_changes = self._plan_and_remediate(now)
        for key in sorted(self.planner.take_changed_outcomes()):
            self.incidents.revise(key)
        if self.options.incidents.hand_over:
            self._downgrader.look(self.engine.fleet.nodes, now)
        self.job_terminator.prepare(findings, now)
        deliveries = self.incidents.announce(now)
        self.job_terminator.note_warnings(deliveries, now)
        self.job_terminator.advance(now)
        changes.deliveries.extend(deliveries)
        self._collect_flagged()
        stored = changes.take()
        if changes.has_store:
            self.recovery.add_last_alive(stored, now, self.incidents.next_deadline() < math.inf, final)
        return Decision(
            stored,
            writes,
            self._open_requests(now),
            _copied([active.finding for active in dict.fromkeys(findings)]),
            action_changes,
            changes.escalations.take(),
            changes.remediation_log.take(),
            _copied(changes.unrouted.take()),
            errors,
            changes.events.take(),
        )

    def _plan_and_remediate(self, now: float) -> tuple[list[ActiveFinding], list[NodeWrite], list[ActionChange]]:
        all_findings, all_writes, all_action_changes = [], [], []
        self.remediation.rounds.make_room(now)
        for number in range(MAX_PASSES + 1):
            findings, writes, action_changes = self._plan(now)
            all_findings += findings
            all_writes += writes
            all_action_changes += action_changes
            if number == MAX_PASSES or self.options.timing.offline:
                break
            keys = [node.key for active in findings for node in active.nodes]
            self.remediation.advance([*keys, *(one.key for one in writes), *(one.key for one in action_changes)], now)
            self.remediation.rounds.make_room(now)
            if not self.engine.findings.changed:
                break
        return all_findings, all_writes, all_action_changes

    def _plan(self, now: float) -> tuple[list[ActiveFinding], list[NodeWrite], list[ActionChange]]:
        """Gives each changed finding its incident, and each of their nodes a new plan."""
        findings = self.engine.findings.take_changed()
        self.incidents.assign(findings, now)
        keys = [node.key for active in findings for node in active.nodes]
        writes, action_changes = self.planner.plan(keys, now)
        for key in dict.fromkeys([change.key for change in action_changes] + keys):
            self._page_for_limit(key)
        return findings, writes, action_changes

    def _page_for_limit(self, key: str) -> None:
        """A sick node that the limit keeps in service pages. A held node does not, nor does one that is silenced."""
        node, plan = self.engine.fleet.nodes.get(key), self.planner.plans.get(key)
        pages = False
        if node and plan and plan.over_limit:
            pages = is_sick(node) and (node.record.silence is None or self.incidents.knows_over_limit(key))
        self.planner.set_limit_page(key, pages)
        self.incidents.moved(key, node, pages)

    def intent_for(self, write: NodeWrite) -> Intent | None:
        """What to send for a write just now, or None if it is out of date. Only `WriteQueue` asks this."""
        return self.planner.intent_for(write)

    def _collect_flagged(self) -> None:
        changes = self._changes
        owners: list[tuple[RecordKind, set[str], Mapping[str, Any]]] = [
            (RecordKind.INCIDENT, self.incidents.unsaved, self.incidents.incidents),
            (RecordKind.ENDING, self.job_terminator.unsaved, self.job_terminator.kept),
            (RecordKind.JOURNEY, self.remediation.records.unsaved, self.remediation.records.remediations),
        ]
        for kind, unsaved, kept in owners:
            for key in unsaved:
                changes.put(kind, key, kept.get(key))
            unsaved.clear()
        changes.remediation_log.extend(self.remediation.records.news)
        changes.unrouted.extend(self.incidents.newly_unrouted)
        self.remediation.records.news, self.incidents.newly_unrouted = [], []


def _copied(findings: list[Finding]) -> list[Finding]:
    return _DECODE_FINDINGS(msgspec.json.encode(findings)) if findings else []
