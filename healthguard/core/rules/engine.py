"""Reports, rules and time in; findings out.

`ingest` judges a report's events at once and queues its signals. `advance` judges the rows that were written since its
last call, and once a step it samples the windows and judges every row. Neither reads a clock.
"""

import math
from collections.abc import Mapping

import numpy as np

from healthguard.core.changes import ChangeSet
from healthguard.core.fleet.baselines import DerivedSignals
from healthguard.core.fleet.boots import REPORTS
from healthguard.core.fleet.ecc_history import EccHistory
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.interning import shared
from healthguard.core.fleet.job_signals import JobSignals
from healthguard.core.fleet.samples import SampleWriter
from healthguard.core.fleet.staleness import SIGNAL, StalenessTracker
from healthguard.core.fleet.subjects import ActiveFinding, Node, facts_of, nodes_of
from healthguard.core.fleet.table import Rows
from healthguard.core.rules.clearing import FindingClearer
from healthguard.core.rules.conditions import DueChange
from healthguard.core.rules.events import EventJudge
from healthguard.core.rules.findings import FindingSet, explain
from healthguard.core.rules.for_state import ForStateStore
from healthguard.core.rules.ingest.attribution import JobAttribution
from healthguard.core.rules.ingest.devices import DeviceIngest
from healthguard.core.rules.ingest.frames import FrameIngest
from healthguard.core.rules.ingest.identity import GpuResolver
from healthguard.core.rules.ingest.presence import MAX_SOURCES, PresenceTracker
from healthguard.model.findings import SYSTEM_RULES, Evidence, Finding
from healthguard.model.frames import Frame
from healthguard.model.jobs import JobReport
from healthguard.model.report import Report
from healthguard.model.samples import Samples
from healthguard.model.signals import Scope
from healthguard.model.timing import EPSILON, TimingOptions
from healthguard.policy.rules import Policy, Rule

MAX_VERSIONS = 32
MAX_NOTES = 128
CONDITION_ENDED = "the condition no longer holds"


class RuleEngine:
    def __init__(self, policy: Policy, timing: TimingOptions, changes: ChangeSet | None = None) -> None:
        changes = changes or ChangeSet()
        self.timing = timing
        self.fleet = Fleet(policy.registry, timing, changes)
        self.conditions = self.fleet.conditions
        self.findings = FindingSet(self.fleet, changes)
        self.clearer = FindingClearer(self.fleet, self.findings, timing)
        self.identities = GpuResolver(self.fleet, self.findings, self.clearer)
        self.attribution = JobAttribution(self.fleet, self.identities, timing.stale_after)
        self._baselines = DerivedSignals(self.fleet)
        self._wear = EccHistory(self.fleet)
        self.job_signals = JobSignals(self.fleet, policy.registry)
        self._samples = SampleWriter(self.fleet)
        self._events = EventJudge(
            self.fleet, self.findings, self.clearer, self.identities, self.attribution, timing, changes
        )
        presence = PresenceTracker(self.fleet, self.findings, self.identities)
        self._parts = DeviceIngest(self.fleet, self.identities, self.attribution, presence, self._events)
        self.distinct = self._events.distinct
        self.for_state = ForStateStore(self.fleet, timing)
        silent = policy.registry.find(Scope.NODE, SIGNAL)
        assert silent
        self.staleness = StalenessTracker(self.fleet, silent)
        self.expects_all = True
        """Whether every node that has sent signals owes telemetry. With schedulers, only their nodes do."""
        self.rules: dict[str, Rule] = {}
        self._queued: set[Node] = set()
        self._frames: FrameIngest | None = None
        self._framed = False
        self._turned: int | None = None
        self._sampled: int | None = None
        self._judged = self._busy_until = -math.inf
        self.advanced = -math.inf
        self.set_policy(policy, 0.0)

    @property
    def judged(self) -> float:
        """When all rows were last judged."""
        return self._judged

    def resume(self, timers: Mapping[str, bytes], stopped: float, now: float) -> None:
        """Goes on where a controller stopped, once its nodes and findings are restored."""
        self.for_state.restore(timers, stopped, now)
        self.distinct.restore(timers)
        for conditions in self.fleet.conditions.values():
            conditions.resume()

    @property
    def policy(self) -> Policy:
        return self._events.policy

    def set_policy(self, policy: Policy, now: float) -> None:
        """Open findings take their rule's new terms, or are retired if it no longer applies."""
        self._flush()
        self._events.policy = policy
        self.rules = {rule.name: rule for rule in policy.rules}
        self._turned, self._busy_until = None, max(self._busy_until, now)
        for scope, conditions in self.fleet.conditions.items():
            conditions.set_rules(policy.rules)
            for subject in self.fleet.subjects[scope].values():
                self.fleet.cover(subject)
        for active in self.findings:
            self.review(active, now)

    def review(self, active: ActiveFinding, now: float) -> None:
        if active.rule.name in SYSTEM_RULES:
            return
        rule = self.rules.get(active.rule.name)
        if rule is None or bool(rule.events) != bool(active.rule.events) or rule.scope is not active.rule.scope:
            self.findings.close(active, now, "its rule was removed")
        elif (rule.match, rule.exclude) != (active.rule.match, active.rule.exclude) and _left_out(rule, active):
            self.findings.close(active, now, "its rule no longer covers it")
        else:
            self.findings.follow(active, rule)

    def ingest(self, report: Report, now: float) -> Node:
        node = self._take(report, now)
        if self._frames:
            self._frames.keep(node, report)
        return node

    def expect_frames(self) -> None:
        """Call before the first report of a history. Frames need the reports kept, which a live fleet cannot afford."""
        self._frames = self._frames or FrameIngest(self.fleet, self.identities, self._take)

    def ingest_frame(self, frame: Frame, now: float) -> None:
        """As if each node that has a value repeated its latest report's part for this scope, with these values."""
        if not self._frames:
            raise RuntimeError("call Engine.expect_frames() before the reports that frames refer to")
        self._pass_idle_steps(now)
        self._turn(now)
        rows, owing = self._frames.take(frame, now)
        if len(rows):
            self._framed, self._busy_until = True, max(self._busy_until, now + self.timing.stale_after)
            if self.expects_all:
                self.staleness.expect_all(owing, now)

    def _take(self, report: Report, now: float) -> Node:
        node = self.fleet.find(report.node) or self.fleet.add_node(report.node)
        if self._frames:
            self._frames.catch_up(node)
        self._pass_idle_steps(now)
        self._turn(now)
        if report.boot_id:
            self.clearer.see_boot(node, REPORTS, report.boot_id, now)
        if report.boot_id not in node.record.boots.past:
            self._take_state(node, report, now)
        if report.events:
            self._events.take(node, report, now)
        return node

    def ingest_job(self, report: JobReport, now: float) -> None:
        self._expect_values(now)
        self.job_signals.take(report, now)

    def ingest_samples(self, samples: Samples, now: float) -> None:
        self._expect_values(now)
        self._samples.write(samples, now)

    def _expect_values(self, now: float) -> None:
        self._pass_idle_steps(now)
        self._turn(now)
        self._busy_until = max(self._busy_until, now + self.timing.stale_after)

    def _pass_idle_steps(self, now: float) -> None:
        """A step that was skipped as idle began before this report, so it must not sample it."""
        step = self.timing.step(now)
        if self._sampled is None or step <= self._sampled or self._busy:
            return
        if step * self.timing.interval + EPSILON < now < self.next_deadline():
            self._sampled = step

    @property
    def _busy(self) -> bool:
        """Whether a value may still have stood when all rows were last judged."""
        return self._judged <= self._busy_until

    def _take_state(self, node: Node, report: Report, now: float) -> None:
        if node in self._queued:
            self._flush()
        self._queued.add(node)
        self.fleet.latest.note(node.row, report.source, now)
        tables, source = self.fleet.tables, report.source or ""
        if report.offers is not None and report.offers != node.record.offers:
            node.record.offers = report.offers
            self.fleet.unsaved.add(node.key)
        if report.uptime is not None:
            self.clearer.see_uptime(node, report.uptime, now)
        self._take_versions(node, report.versions, source, now)
        if report.notes or node.notes:
            self._take_notes(node, report)
        if report.signals:
            signals = {name: value for name, value in report.signals.items() if name != SIGNAL}
            tables[Scope.NODE].queue([node.row], [signals], now, source)
        # An exporter that shows nothing has failed at its own job, which says nothing of the hardware.
        if report.ports or (report.ports is not None and not report.omits_free):
            self._parts.take_ports(node, report.ports, source, now)
        if report.gpus or (report.gpus is not None and not report.omits_free):
            self._parts.take_gpus(node, report, report.gpus, now)
        for name, values in report.job_signals.items():
            job = self.job_signals.find(name, now)
            if job and any(gpu in job.gpus for gpu in node.gpus):
                self.job_signals.take(JobReport(name, values, source=f"{source} on {node.key}"), now)
        measured = any(gpu.record.measured for gpu in node.gpus)
        if not measured:
            self.fleet.heard.data[node.row] = now
        # A report with no values needs only the next step, which notices that the node was heard from.
        stands = self.timing.stale_after if report.signals or report.gpus or report.ports or report.job_signals else 0
        self._busy_until = max(self._busy_until, now + stands)
        if self.expects_all and (measured or report.signals or report.ports):
            self.staleness.expect(node, now)

    def _take_notes(self, node: Node, report: Report) -> None:
        """A note lasts until its signal comes with another, or with none."""
        if report.notes == node.notes:
            return
        for name in node.notes.keys() & report.signals.keys():
            del node.notes[name]
        for name, note in report.notes.items():
            if (name in node.notes or len(node.notes) < MAX_NOTES) and self.policy.registry.find(Scope.NODE, name):
                node.notes[name] = note

    def _take_versions(self, node: Node, versions: dict[str, str], source: str, now: float) -> None:
        known, driver = node.record.versions, versions.get("driver")
        # Sources may spell one version differently, so each is compared with what it said itself.
        if driver and driver != node.drivers.get(source):
            before = node.drivers.get(source) if node.drivers else known.get("driver")
            node.drivers = dict(list((node.drivers | {shared(source): shared(driver)}).items())[-MAX_SOURCES:])
            if before and before != driver:
                self.fleet.give_grace(node, now + self.timing.boot_grace)
        if versions.items() <= known.items():
            return
        node.record.versions = {
            shared(name): shared(one) for name, one in list((known | versions).items())[:MAX_VERSIONS]
        }
        if node.record.versions != known:
            self.fleet.version_counts.changed.add(node)
            self.fleet.unsaved.add(node.key)

    def _flush(self) -> None:
        for table in self.fleet.tables.values():
            table.flush()
        self._queued.clear()

    def _turn(self, now: float) -> None:
        step = self.timing.step(now)
        if self._turned is None or step > self._turned:
            self._flush()
            missed = 0 if self._turned is None else (step - self._turned - 1) * self.timing.interval
            self._turned = step
            for conditions in self.fleet.conditions.values():
                conditions.turn(step)
                if self._busy and missed >= self.timing.stale_after:
                    # Every value went stale while nobody was judging.
                    conditions.interrupt()

    @property
    def has_news(self) -> bool:
        """Whether reports have come that `advance` has yet to judge."""
        return bool(self._queued) or self._framed or self.job_signals.has_news

    def advance(self, now: float) -> None:
        self._turn(now)
        self.attribution.advance(now)
        self.advanced = now
        step = self.timing.step(now)
        whole = self._sampled is None or step > self._sampled
        if not whole and not self.has_news:
            return
        self.for_state.advance(now)
        tables = self.fleet.tables
        written = {scope: table.take_written() for scope, table in tables.items()}
        self._queued.clear()
        self._framed = False
        jobs = self.job_signals.write(now, whole)
        written[Scope.JOB] = jobs if whole else np.union1d(written[Scope.JOB], jobs)
        for scope in self.fleet.parts:
            self._baselines.derive(scope, written[scope], now)
        gpus = written[Scope.GPU]
        np.maximum.at(self.fleet.heard.data, self.fleet.node_row.data[gpus], tables[Scope.GPU].heard.data[gpus])
        for scope, conditions in self.fleet.conditions.items():
            rows: Rows = tables[scope].everything if whole else written[scope]
            if not tables[scope].size or not (whole or len(written[scope])):
                continue
            if scope is Scope.NODE:
                self.staleness.update(rows, now)
            if whole:
                conditions.sample(step, now)
            for change in list(conditions.run(rows, now)):
                self._enact(change, now)
        if whole:
            self._sampled, self._judged = step, now
            self._wear.sample(now)
            self.clearer.advance(now)

    def _enact(self, change: DueChange, now: float) -> None:
        subject = self.fleet.subjects[change.rule.scope][change.row]
        if any(node.in_maintenance for node in nodes_of(subject)):
            return
        if change.values is not None:
            self.findings.enter(self.draft(change, now), change.rule, subject)
        elif active := self.findings.get(change.rule.name, subject):
            self.findings.close(active, now, CONDITION_ENDED)

    def draft(self, change: DueChange, now: float) -> Finding:
        rule, values = change.rule, change.values or {}
        subject = self.fleet.subjects[rule.scope][change.row]
        what = change.summary or explain(rule, values)
        return self.findings.draft(rule, subject, now, what, Evidence(rule.when_text, values))

    def next_deadline(self) -> float:
        """The earliest time at which `advance` could change anything, if no report comes."""
        if self._sampled is None:
            return -math.inf
        interval, conditions = self.timing.interval, self.fleet.conditions
        next_step = (self._sampled + 1) * interval
        if self._busy or any(w.signal.name == SIGNAL for w in conditions[Scope.NODE].windows):
            return next_step
        due = min(
            self.clearer.next_deadline(),
            self.staleness.next_deadline(self._judged),
            *(one.next_deadline() for one in conditions.values() if one.table.size),
        )
        return max(next_step, math.ceil((due - EPSILON) / interval) * interval) if due < math.inf else due


def _left_out(rule: Rule, active: ActiveFinding) -> bool:
    """Whether a rule is known not to cover a finding's subject."""
    selectors = [selector for selector in (rule.match, rule.exclude) if selector]
    facts, placed = facts_of(active.subject), all(node.facts for node in active.nodes)
    unknown = any(s.team or (s.model and not facts.models) or (s.needs_scheduler and not placed) for s in selectors)
    return bool(facts.node) and not unknown and not rule.covers(facts)
