"""Judges kept events again: under a new policy, at the end of maintenance, and when more is known of their node.

Judging again changes nothing unless one of those has changed. Rules with `distinct` judge only new events.
"""

import math
from collections.abc import Mapping
from dataclasses import replace as replace_facts

from msgspec.structs import replace

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.records import KeptEvent
from healthguard.core.fleet.subjects import ActiveFinding, Device, GpuSubject, Node, Subject, facts_of
from healthguard.core.rules.clearing import FindingClearer
from healthguard.core.rules.events import EventJudge, guard_key
from healthguard.core.rules.findings import FindingSet
from healthguard.core.rules.kept_events import event_of, judged_as, subject_of
from healthguard.core.undo import UndoDict
from healthguard.model.events import EventClass
from healthguard.model.text import format_duration
from healthguard.model.timing import EPSILON, TimingOptions
from healthguard.policy.rules import Rule

SILENT_INTERVALS = 2
AWAITED_INTERVALS = 6
"""If a node's GPUs are silent when maintenance ends, news of a driver reload is awaited for this many intervals."""
RECENT = 120.0
"""The present jobs and readings are evidence only for an event that is at most this old."""

_Times = list[tuple[float, int]]


class LateJudge:
    """Owns the sets of nodes whose kept events need another look. Only `RuleEngine` calls it."""

    def __init__(
        self, fleet: Fleet, findings: FindingSet, clearer: FindingClearer, events: EventJudge, timing: TimingOptions
    ) -> None:
        self._fleet, self._findings, self._clearer, self._events = fleet, findings, clearer, events
        self._kept, self._timing = findings.kept, timing
        self._watched = events.watched
        self._awaited = UndoDict[Node, float](fleet.undo)
        """The nodes that may yet report a driver reload from their maintenance, and until when."""

    def judge_all(self, now: float) -> None:
        for node in [node for node in self._fleet.nodes.values() if node.record.kept]:
            self.judge(node, now)

    def await_reload(self, node: Node, now: float) -> None:
        """Call it when maintenance has ended, before the node's values are forgotten.

        An upgrade stops the exporter along with the driver. Its next scrape may show that the events were only noise.
        """
        timing = self._timing
        silent = now - self._fleet.measured_at.data[node.row] > SILENT_INTERVALS * timing.interval
        if silent and "driver" in node.record.versions and any(one.in_maintenance for one in node.record.kept):
            self._awaited[node] = now + min(timing.boot_grace, AWAITED_INTERVALS * timing.interval)

    def advance(self, now: float) -> None:
        for node, until in list(self._awaited.items()):
            if now >= until - EPSILON or self._fleet.measured_at.data[node.row] > -math.inf:
                del self._awaited[node]
                self.judge(node, now)
        for node in self._changed():
            self.judge(node, now)

    def next_deadline(self) -> float:
        return -math.inf if self._changed() else min(self._awaited.values(), default=math.inf)

    def _changed(self) -> list[Node]:
        return [node for node, seen in self._watched.items() if seen is None or seen != self._state(node, seen[0])]

    def _state(self, node: Node, needs_values: bool) -> tuple[bool, int, int, float | None]:
        """It changes whenever something that a selector or a guard reads may have changed."""
        revision, stale = int(self._fleet.revision.data[node.row]), len(self._fleet.stale_schedulers)
        return needs_values, revision, stale, node.reported if needs_values else None

    def judge(self, node: Node, now: float) -> None:
        self._watched.pop(node, None)
        if not node.record.kept or self._fleet.nodes.get(node.key) is not node:
            return
        self._kept.change(node, lambda one: self._updated(node, one, now))
        found: dict[tuple[str, Node | Device], tuple[Rule, list[KeptEvent]]] = {}
        needs_values = selective = False
        for one in self._kept.of(node):
            for rule in self._kept.policy.rules_for(event_of(one)):
                if not (subject := judged_as(rule, subject_of(node, one))):
                    continue
                verdict = one.guards.get(guard_key(rule)) if rule.when else True
                selective |= bool(rule.match or rule.exclude)
                needs_values |= (verdict is None or (rule.needs_team and not one.teams)) and self._may_learn(one, now)
                if verdict and not one.in_maintenance and self._applies(rule, subject, one):
                    found.setdefault((rule.name, subject), (rule, []))[1].append(one)
        if node.present and not node.in_maintenance:
            # Devices go first, because an event without an address joins the finding of one that had it.
            for (_, subject), (rule, events) in sorted(found.items(), key=lambda item: item[0][1] is node):
                self._apply(rule, subject, events, now)
        if needs_values or selective or not node.present:
            self._watched[node] = self._state(node, needs_values or not node.present)

    def _updated(self, node: Node, one: KeptEvent, now: float) -> KeptEvent:
        if one.in_maintenance and not node.in_maintenance and node not in self._awaited:
            has_rebooted, gpu = one not in self._kept.of(node), subject_of(node, one)
            one = replace(one, in_maintenance=False)
            if has_rebooted and isinstance(gpu, GpuSubject) and gpu.record.missing is not None:
                # The reboot was no repair, because the GPU has not come back.
                one = replace(one, boot_id=self._fleet.boot_of(node), last=now)
        subject = subject_of(node, one)
        return self._events.with_circumstances(one, subject, now) if subject and self._may_learn(one, now) else one

    def _may_learn(self, one: KeptEvent, now: float) -> bool:
        """Whether the present values and jobs can stand for those at the event. Doubt goes against a fatal event."""
        is_fatal = self._kept.policy.classify(event_of(one)) is EventClass.FATAL
        return is_fatal or now - one.last <= self._timing.stale_after

    def _applies(self, rule: Rule, subject: Node | Device, one: KeptEvent) -> bool:
        is_open = self._findings.get(rule.name, subject) is not None
        return is_open or bool(covers(self._fleet, rule, subject, one.teams.get(subject.scope, ())))

    def _apply(self, rule: Rule, subject: Node | Device, events: list[KeptEvent], now: float) -> None:
        assert rule.events
        events = sorted(events, key=lambda one: one.last)
        if active := self._events.finding_for(rule, subject, event_of(events[0])):
            self._add_missed(active, events)
            return
        times = sorted(at for one in events for at in one.times if at[0] > one.timed_out.get(rule.name, -math.inf))
        is_open, counted = self._replayed(rule, times, now)
        if is_open:
            self._open(rule, subject, events, now)
        elif _total(counted) > _total(_within(subject.record.counting.get(rule.name, []), rule, now)):
            self._fleet.update_counts(subject, counting={**subject.record.counting, rule.name: counted})

    def _add_missed(self, active: ActiveFinding, events: list[KeptEvent]) -> None:
        """Adds the events that came while the finding's rule was away, or did not match them."""
        seen, repaired = active.finding.last_seen, active.finding.repaired
        for one in events:
            if one.last > seen if repaired is None else one.last >= repaired:
                count = _total([at for at in one.times if at[0] > seen])
                self._events.add_to_finding(active, replace(event_of(one), count=max(1, count)), count, one.last)

    def _replayed(self, rule: Rule, times: _Times, now: float) -> tuple[bool, _Times]:
        """Whether the rule would have an open finding if it had seen these events, and else what it would count."""
        assert rule.events
        clears_at, counted = -math.inf, list[tuple[float, int]]()
        for time, count in times:
            if time >= clears_at:
                counted = [*_within(counted, rule, time), (time, count)]
                if rule.events.count > 1 and _total(counted) < rule.events.count:
                    continue
            counted, clears_at = [], math.inf if isinstance(rule.clear, str) else time + rule.clear
        if math.isfinite(clears_at):
            clears_at += self._clearer.downtime_since(times[-1][0])
        return now < clears_at - EPSILON, _within(counted, rule, now)

    def _open(self, rule: Rule, subject: Node | Device, events: list[KeptEvent], now: float) -> None:
        assert rule.events
        first, age = min(events, key=lambda one: one.times[0][0]), now - events[-1].last
        what = self._kept.policy.describe(event_of(first))
        if rule.events.count > 1:
            what += f" ({rule.events.count} times within {format_duration(rule.events.within or 0)})"
        if age >= 1:
            what += f", logged {format_duration(round(age))} before it could be judged"
        finding = self._events.draft(rule, subject, what, {}, now)
        if age > RECENT:
            jobs = [job for job in finding.evidence.jobs if job.started and job.started <= events[-1].last]
            finding = replace(finding, evidence=replace(finding.evidence, jobs=jobs, readings={}))
        active = self._events.open(finding, rule, subject)
        for one in events:
            self._events.add_to_finding(active, event_of(one), one.count, one.last)
        counting: Mapping[str, _Times] = subject.record.counting
        if rule.name in counting:
            self._fleet.update_counts(subject, counting={k: v for k, v in counting.items() if k != rule.name})


def covers(fleet: Fleet, rule: Rule, subject: Subject, teams: tuple[str, ...]) -> bool | None:
    """Whether the rule's selectors cover the subject, with these teams. None until its schedulers have been read."""
    if not rule.match and not rule.exclude:
        return True
    covered = rule.covers(replace_facts(facts_of(subject), teams=teams))
    # More facts can only make a selector cover more. So only one of the two can change the answer.
    doubtful = rule.exclude if covered else rule.match
    if doubtful and doubtful.needs_scheduler and not all(_is_read(fleet, one) for one in subject.related_nodes()):
        return None
    return covered


def _is_read(fleet: Fleet, node: Node) -> bool:
    if not node.record.schedulers:
        return not fleet.stale_schedulers
    return node.facts is not None and fleet.stale_schedulers.isdisjoint(node.record.schedulers)


def _within(times: _Times, rule: Rule, now: float) -> _Times:
    within = rule.events.within if rule.events else None
    return [at for at in times if within and now - at[0] <= within]


def _total(times: _Times) -> int:
    return sum(count for _, count in times)
