"""The open findings: opening, changing and clearing them, and noting what changed."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any

from healthguard.core.changes import ChangeSet
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import ActiveFinding, GpuSubject, JobSubject, Node, Subject, jobs_of, nodes_of
from healthguard.core.fleet.versions import versions_of
from healthguard.core.undo import UndoDict
from healthguard.model.findings import Evidence, Finding
from healthguard.model.text import format_duration, format_number, one_line
from healthguard.policy.expressions import inputs
from healthguard.policy.rules import DEFAULT_CLEAR, Rule

MAX_JOBS = 16
READINGS = (
    "temperature",
    "memory_temperature",
    "sm_clock",
    "sm_clock_max",
    "power",
    "power_limit",
    "memory_used",
    "memory_total",
    "util",
)


class FindingSet:
    def __init__(self, fleet: Fleet, changes: ChangeSet) -> None:
        self._fleet = fleet
        self.by_id: dict[str, ActiveFinding] = {}
        self._by_subject: dict[Subject, dict[str, ActiveFinding]] = {}
        self.unsaved = changes.findings
        self.changed = UndoDict[str, ActiveFinding](changes.undo)
        """Findings that opened, cleared, or changed in a way that matters to a scheduler or a person."""
        self.timed: dict[str, ActiveFinding] = {}
        """Findings that wait for a time: a quiet spell, a soak or the end of a rest."""

    def get(self, rule: str, subject: Subject) -> ActiveFinding | None:
        return self._by_subject.get(subject, {}).get(rule)

    def of(self, subject: Subject) -> list[ActiveFinding]:
        return list(self._by_subject.get(subject, {}).values())

    def __iter__(self) -> Iterator[ActiveFinding]:
        return iter(list(self.by_id.values()))

    def draft(self, rule: Rule, subject: Subject, now: float, what: str, evidence: Evidence) -> Finding:
        """A finding that is not in the book yet."""
        nodes = nodes_of(subject)
        is_job = isinstance(subject, JobSubject)
        evidence.gpu = subject.record.identity if isinstance(subject, GpuSubject) else None
        evidence.jobs = jobs_of(subject)[:MAX_JOBS]
        evidence.versions = versions_of(subject)
        if isinstance(subject, GpuSubject):
            evidence.readings = self._readings(subject, now)
        if evidence.gpu:
            what = f"{evidence.gpu.label}: {what}"
        elif not isinstance(subject, Node):
            what = f"{subject.scope} {subject.name}: {what}"
        elif rule.when and subject.notes:
            names = dict.fromkeys(part.signal.name for part in inputs(rule.when))
            evidence.notes = {name: note for name in names if (note := one_line(subject.notes.get(name, "")))}
            what += f": {'; '.join(evidence.notes.values())}" if evidence.notes else ""
        seed = f"{'' if is_job else nodes[0].key} {rule.name} {subject.name} {now!r}"
        while (finding_id := hashlib.sha256(seed.encode()).hexdigest()[:16]) in self.by_id or (
            finding_id in self.unsaved
        ):
            seed += "+"
        return Finding(
            id=finding_id,
            rule=rule.name,
            scope=subject.scope,
            subject=subject.name,
            node=None if is_job else nodes[0].name,
            nodes=[node.name for node in nodes] if is_job else [],
            severity=rule.severity,
            action=rule.action,
            opened=now,
            summary=one_line(what),
            evidence=evidence,
            last_seen=now,
            runbook=rule.runbook,
            clears=_clears(rule),
            dry_run=rule.dry_run,
            boot_id=None if is_job else self._fleet.boot_of(nodes[0]),
        )

    def _readings(self, gpu: GpuSubject, now: float) -> dict[str, float]:
        table = self._fleet.tables[gpu.scope]
        table.flush()
        columns = ((name, table.series[name]) for name in READINGS if name in table.series)
        fresh = now - table.stale_after
        values = {name: float(one.value.data[gpu.row]) for name, one in columns if one.stamp.at(gpu.row) > fresh}
        return {name: value for name, value in values.items() if math.isfinite(value)}

    def enter(self, finding: Finding, rule: Rule, subject: Subject, nodes: list[Node] | None = None) -> ActiveFinding:
        active = self.by_id[finding.id] = ActiveFinding(
            finding, subject, rule, nodes_of(subject) if nodes is None else nodes
        )
        self._by_subject.setdefault(subject, {})[rule.name] = active
        for node in active.nodes:
            node.findings[finding.id] = active
        self.follow(active, rule)
        self._arm(active, opening=True)
        return active

    def follow(self, active: ActiveFinding, rule: Rule) -> None:
        """Gives a finding the present terms of its rule."""
        finding, active.rule = active.finding, rule
        finding.severity, finding.action, finding.dry_run = rule.severity, rule.action, rule.dry_run
        finding.runbook, finding.clears = rule.runbook, _clears(rule)
        if rule.clear != "repair":
            finding.repaired = active.healthy_since = None
        self.update(active)

    def take_changed(self) -> list[ActiveFinding]:
        changed = list(self.changed.values())
        if changed:
            self.changed.clear()
        return changed

    def update(self, active: ActiveFinding, **fields: Any) -> None:
        """Sets fields of an open finding."""
        finding = active.finding
        for name, value in fields.items():
            setattr(finding, name, value)
        if not isinstance(active.subject, JobSubject):
            finding.node = active.subject.node.name
        if not isinstance(active.subject, GpuSubject):
            finding.subject = active.subject.name
        elif finding.repaired is None:
            # After a repair another GPU may fill the slot, and the fault was not that one's.
            finding.subject, finding.evidence.gpu = active.subject.name, active.subject.record.identity
        self.unsaved[finding.id], self.changed[finding.id] = finding, active
        quiet = active.rule.events and not isinstance(active.rule.clear, str)
        if quiet or finding.repaired is not None or finding.rests_until is not None:
            self.timed[finding.id] = active
        else:
            self.timed.pop(finding.id, None)
        self._arm(active)

    def _arm(self, active: ActiveFinding, opening: bool = False) -> None:
        timers = self._fleet.conditions[active.subject.scope].timers.get(active.rule.name)
        if not timers:
            return
        if active.finding.cleared is not None:
            clear_after = math.nan
        elif not isinstance(active.rule.clear, str):
            clear_after = active.rule.clear
        else:
            # Once a person has put the node back to work, a condition that stays false is proof enough.
            clear_after = math.inf if active.finding.rests_until is None else DEFAULT_CLEAR
        timers.clear_after.data[active.subject.row] = clear_after
        if opening or active.finding.cleared is not None:
            timers.false_since.data[active.subject.row] = math.nan

    def spread(self, active: ActiveFinding, node: Node) -> None:
        """A job's finding comes to cover another of its nodes."""
        if active.finding.id not in node.findings:
            node.findings[active.finding.id] = active
            active.nodes.append(node)
            active.finding.nodes.append(node.name)
            self.update(active)

    def move(self, active: ActiveFinding, subject: Subject) -> None:
        """Hands a finding over to another subject of the same node."""
        timers = self._fleet.conditions[active.subject.scope].timers.get(active.rule.name)
        if timers:
            timers.clear_after.data[active.subject.row] = math.nan
        self._unlist(active)
        active.subject = subject
        self._by_subject.setdefault(subject, {})[active.rule.name] = active
        self.update(active)

    def close(self, active: ActiveFinding, now: float, because: str) -> None:
        finding = active.finding
        finding.cleared, finding.cleared_because = now, because
        self._arm(active)
        self._unlist(active)
        del self.by_id[finding.id]
        self.timed.pop(finding.id, None)
        for node in active.nodes:
            node.findings.pop(finding.id, None)
        self.unsaved[finding.id], self.changed[finding.id] = finding, active

    def _unlist(self, active: ActiveFinding) -> None:
        of_subject = self._by_subject[active.subject]
        del of_subject[active.rule.name]
        if not of_subject:
            del self._by_subject[active.subject]


def _clears(rule: Rule) -> str:
    if rule.clear == "repair":
        return "after a reboot, GPU reset or replacement, or when a person returns the node"
    if rule.clear == "manual":
        return "when a person returns the node"
    wait = format_duration(rule.clear)
    return (
        f"after {wait} without another such event" if rule.events else f"once the condition has been false for {wait}"
    )


def explain(rule: Rule, values: dict[str, float | None]) -> str:
    """A `when` finding in one line, with the values that it was judged on."""
    shown = ", ".join(f"{name} = {format_number(value)}" for name, value in values.items() if value is not None)
    return f"{rule.summary or rule.when_text} ({shown})"
