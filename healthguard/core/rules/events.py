"""Judges each event as it arrives, for its node alone unless a rule counts the nodes of a job."""

from dataclasses import replace

from healthguard.catalogue import code_of, describe, first_repair, is_recovery, is_recovery_code, kind_of
from healthguard.core.changes import ChangeSet
from healthguard.core.decision import JudgedEvent
from healthguard.core.fleet import xid_gauge
from healthguard.core.fleet.dedup import SeenEventIds
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import ActiveFinding, GpuSubject, Node, Subject, facts_of, nodes_of
from healthguard.core.rules.clearing import FindingClearer
from healthguard.core.rules.distinct import DistinctCounter, job_behind
from healthguard.core.rules.findings import FindingSet
from healthguard.core.rules.ingest.attribution import JobAttribution
from healthguard.core.rules.ingest.identity import GpuResolver, identity_of
from healthguard.model.durations import format_duration
from healthguard.model.events import DeviceType, Effect
from healthguard.model.findings import Evidence, Finding, Tally
from healthguard.model.report import Event, Report, normal_pci
from healthguard.model.signals import Scope
from healthguard.model.text import one_line
from healthguard.model.timing import TimingOptions
from healthguard.policy.rules import Policy, Rule

MAX_TALLIES = 32
MAX_LEDGERS = 3


class EventJudge:
    def __init__(
        self,
        fleet: Fleet,
        book: FindingSet,
        repairs: FindingClearer,
        identities: GpuResolver,
        attribution: JobAttribution,
        timing: TimingOptions,
        changes: ChangeSet,
    ) -> None:
        self._fleet, self._findings, self._clearer, self._identities = fleet, book, repairs, identities
        self._attribution, self._timing = attribution, timing
        self.distinct = DistinctCounter(fleet, book)
        self.policy = Policy(())
        self._judged = changes.events

    def take(self, node: Node, report: Report, now: float) -> None:
        """A report's events. Repeats change nothing, and an earlier boot's are only recorded."""
        record = node.record
        current = report.boot_id or self._fleet.boot_of(node)
        for event in report.events:
            boot_id = event.boot_id or report.boot_id
            if event.id is not None and not _ledger(node, boot_id or "", report.boot_id or "").add(event.id):
                continue
            self._fleet.unsaved.add(node.key)
            if boot_id in record.boots.past or (boot_id and boot_id != current):
                _tally(record.recent, event, boot_id, now)
                continue
            kind, address = kind_of(event.kind), identity_of(event.uuid, event.index, event.pci)
            gpu = self._identities.named(node, address, now) if kind.device is DeviceType.GPU else None
            self._attribution.settle(node, now)
            new = event.count
            if gpu and kind.has_gauge and event.code:
                new = xid_gauge.note_logged(gpu.record, event.code, event.count)
            self.judge(node, gpu, event, new, now)

    def judge(self, node: Node, gpu: GpuSubject | None, event: Event, new: int, now: float) -> None:
        """`new` is the part of the event's count that no other source has told of."""
        _tally(node.record.recent, event, self._fleet.boot_of(node), now)
        if self._timing.offline:
            identity, row = (gpu.record.identity, gpu.row) if gpu else (None, None)
            self._judged.append(JudgedEvent(now, node.key, identity, row, event, new, node.rebooted))
        effect = kind_of(event.kind).effect
        if effect is Effect.DRIVER_RELOAD:
            self._fleet.give_grace(node, now + self._timing.boot_grace)
        elif effect is Effect.GPU_RESET and gpu:
            self._clearer.reset_gpu(gpu, now, "the GPU was reset")
        elif effect is Effect.FAULT:
            if gpu and is_recovery(event):
                self._recovered(gpu, now)
            event_class, code = self.policy.classify(event), code_of(event)
            distinct = []
            for rule in self.policy.rules:
                match = rule.events
                if match and (event_class in match.classes or (code in match.codes and not is_recovery(event))):
                    if match.distinct:
                        distinct.append(rule)
                    else:
                        self._apply(rule, gpu if gpu and rule.scope is Scope.GPU else node, event, new, now)
            if gpu and new > 0 and not node.in_maintenance:
                # The job's rules go first: the event that blames a job must not count against its GPU.
                for rule in sorted(distinct, key=lambda rule: rule.scope is not Scope.JOB):
                    self._apply_distinct(rule, gpu, event, new, now)

    def _recovered(self, gpu: GpuSubject, now: float) -> None:
        """The driver withdraws its call for a recovery. That answers the findings which hold the call."""
        for active in self._findings.of(gpu):
            if any(is_recovery_code(tally.kind, tally.code) for tally in active.finding.evidence.events):
                self._clearer.repair(active, now, "the driver recovered the GPU")

    def _apply(self, rule: Rule, subject: Node | GpuSubject, event: Event, count: int, now: float) -> None:
        assert rule.events
        values: dict[str, float | None] = {}
        if rule.when:
            if subject.scope is not rule.scope:
                return
            verdict, values = self._fleet.conditions[rule.scope].look(rule.when, subject.row, now)
            if not verdict.true[0]:
                return
        active = self._open_case(rule, subject, event)
        if active is None:
            if subject.node.in_maintenance or ((rule.match or rule.exclude) and not rule.covers(facts_of(subject))):
                return
            what = describe(event)
            if rule.events.count > 1:
                count = _add_up(rule, subject, count, now)
                if count < rule.events.count:
                    return
                what += f" ({count} times within {format_duration(rule.events.within or 0)})"
            active = self._findings.enter(self._draft(rule, subject, what, values, now), rule, subject)
        self._note(active, event, count, now)

    def _apply_distinct(self, rule: Rule, gpu: GpuSubject, event: Event, count: int, now: float) -> None:
        assert rule.events
        job = job_behind(gpu, now)
        if job is None:
            return
        subject: Subject | None = self._fleet.jobs.get(job.id) if rule.scope is Scope.JOB else gpu
        active, values = subject and self._findings.get(rule.name, subject), dict[str, float | None]()
        if rule.when:
            if subject is None:
                return
            verdict, values = self._fleet.conditions[rule.scope].look(rule.when, subject.row, now)
            if not verdict.true[0]:
                return
        if not active and (rule.match or rule.exclude):
            facts = replace(facts_of(gpu), teams=(job.team,) if job.team else ())
            if not rule.covers(facts):
                return
        if rule.scope is Scope.JOB:
            nodes = self.distinct.nodes(rule, job, gpu, event, now)
            found, where = len(nodes), "on {} nodes"
        else:
            nodes = [gpu.node]
            found, where = self.distinct.jobs(rule, self.policy.rules, job, gpu, event, now), "from {} jobs"
        if not active and found >= rule.events.count:
            subject = subject or self.distinct.slot(job)
            what = f"{describe(event)} ({where.format(found)} within {format_duration(rule.events.within or 0)})"
            finding = self._draft(rule, subject, what, values, now)
            nodes = list(dict.fromkeys([*nodes_of(subject), *nodes]))
            finding.nodes = [node.name for node in nodes] if rule.scope is Scope.JOB else []
            active, count = self._findings.enter(finding, rule, subject, nodes), found
        if active and found:
            self._note(active, event, count, now)

    def _draft(self, rule: Rule, subject: Subject, what: str, values: dict[str, float | None], now: float) -> Finding:
        """The event says what happened. The summary goes before it if it adds values, or says who is to blame."""
        assert rule.events
        lead = rule.summary if rule.events.distinct else None
        if rule.template and subject.scope is rule.scope:
            lead = self._fleet.conditions[rule.scope].summary(rule, subject.row, now)
        evidence = Evidence(condition=rule.when_text or None, values=values)
        return self._findings.draft(rule, subject, now, f"{lead}: {what}" if lead else what, evidence)

    def _note(self, active: ActiveFinding, event: Event, count: int, now: float) -> None:
        active.finding.count = max(1, active.finding.count + count)
        _tally(active.finding.evidence.events, event, None, now)
        self._clearer.relapse(active, now)

    def _open_case(self, rule: Rule, subject: Node | GpuSubject, event: Event) -> ActiveFinding | None:
        if active := self._findings.get(rule.name, subject):
            return active
        if isinstance(subject, Node):
            # A line without an address usually follows one that had it.
            for active in subject.findings.values():
                if active.rule.name == rule.name and any(t.kind == event.kind for t in active.finding.evidence.events):
                    return active
        return None


def _ledger(node: Node, boot_id: str, reporting: str) -> SeenEventIds:
    """The ledger of the boot that is reporting is never the one to make room."""
    seen_events = node.record.seen_events
    ledger = seen_events[boot_id] = seen_events.pop(boot_id, SeenEventIds())
    if len(seen_events) > MAX_LEDGERS:
        live = reporting, node.record.boots.current()
        del seen_events[next(other for other in seen_events if other not in live)]
    return ledger


def _tally(tallies: list[Tally], event: Event, boot_id: str | None, now: float) -> None:
    pci = normal_pci(event.pci) if event.pci else None
    text = one_line(event.text) if event.text else None
    for tally in tallies:
        alike = (tally.kind, tally.code, tally.pci, tally.boot_id) == (event.kind, event.code, pci, boot_id)
        if alike and _asks_the_same(tally, text):
            tally.count, tally.last = tally.count + event.count, now
            return
    if len(tallies) >= MAX_TALLIES:
        tallies.remove(min(tallies[1:], key=lambda tally: tally.last))
    tallies.append(Tally(event.kind, event.count, now, now, event.code, pci, text, boot_id))


def _asks_the_same(tally: Tally, text: str | None) -> bool:
    """Only its text says which repair an Xid 154 calls for, so each repair gets an entry."""
    if not is_recovery_code(tally.kind, tally.code) or text is None:
        return True
    new, known = (first_repair(Event(tally.kind, code=tally.code, text=one)) for one in (text, tally.text))
    return new is known


def _add_up(rule: Rule, subject: Node | GpuSubject, count: int, now: float) -> int:
    """The events within the rule's span, this one included. Those of one 1,000th of the span share an entry."""
    assert rule.events and rule.events.within
    within, counting = rule.events.within, dict(subject.record.counting)
    subject.record.counting = counting
    entries = [entry for entry in counting.pop(rule.name, ()) if now - entry[0] <= within]
    if entries and now - entries[-1][0] < within / 1000:
        entries[-1] = (entries[-1][0], entries[-1][1] + count)
    else:
        entries.append((now, count))
    total = sum(count for _, count in entries)
    if total < rule.events.count:
        counting[rule.name] = entries
    return total
