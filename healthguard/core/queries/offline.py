"""The queries that only the recorder and the offline tools need: replay, extract, policy tests and doctor."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from healthguard.core.fleet.subjects import GpuSubject, Node, PortSubject, Subject
from healthguard.core.fleet.table import Floats
from healthguard.core.incidents.findings import fault_of
from healthguard.core.incidents.incident import LIMIT
from healthguard.core.planner.found_marks import ENDED_SINCE
from healthguard.core.planner.node_plan import acting_findings
from healthguard.core.planner.node_sync import NodeSync
from healthguard.core.planner.planner import Planner
from healthguard.core.queries.status import subject_info
from healthguard.core.queries.values import SubjectInfo
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.rules.logic import Reader, estimate
from healthguard.core.rules.windows import ValueRange
from healthguard.model.findings import Finding, GpuIdentity
from healthguard.model.report import Job
from healthguard.model.signals import Scope, Signal
from healthguard.policy.expressions import Condition, Term, Value

__all__ = ["LIMIT", "FleetCopy", "OfflineQueries", "SubjectCopy", "Verdict", "constant_value", "fault_of"]


@dataclass(eq=False, slots=True)
class SubjectCopy:
    """A node, GPU, port or job in a `FleetCopy`. Fields that do not apply to its scope keep their defaults."""

    info: SubjectInfo
    signals: dict[str, float]
    key: str = ""
    """The key of its node. It is empty for a job."""
    related: "dict[Scope, list[SubjectCopy]]" = field(default_factory=dict)
    """Its nodes, GPUs and jobs. A subject is among its own, and a port has those of its node."""
    schedulers: tuple[str, ...] = ()
    reported: float | None = None
    identity: GpuIdentity = field(default_factory=GpuIdentity)
    model: str | None = None
    link_layer: str | None = None
    sliced: bool = False
    missing: bool = False
    jobs: tuple[Job, ...] | None = None
    """The jobs that hold a GPU. None if that is unknown."""

    @property
    def scope(self) -> Scope:
        return self.info.scope

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def node(self) -> "SubjectCopy":
        return self.related[Scope.NODE][0]

    @property
    def gpus(self) -> "list[SubjectCopy]":
        return self.related[Scope.GPU]


FleetCopy = dict[Scope, list[SubjectCopy]]


class Verdict(NamedTuple):
    holds: bool | None
    """None if it is unknown."""
    values: dict[str, float | None]


class OfflineQueries:
    """These are `Queries.offline`. Only those for the recorder are cheap enough for a live controller."""

    def __init__(self, engine: RuleEngine, planner: Planner, node_sync: NodeSync) -> None:
        self._engine, self._fleet, self._planner, self._node_sync = engine, engine.fleet, planner, node_sync

    # For the recorder.

    def judging_is_due(self, now: float) -> bool:
        """Whether a step that judges signals could change anything now."""
        engine, interval_of = self._engine, self._engine.timing.step
        if engine.has_unjudged or engine.advanced_at == -math.inf or engine.attribution.has_expired(now):
            return True
        return interval_of(now) > interval_of(engine.advanced_at)

    def managed_node(self, scheduler: str, name: str) -> str | None:
        """The key of the managed node that a scheduler lists under this name."""
        node = self._node_sync.node_of(scheduler, name)
        return node.key if node else None

    def released_at(self, now: float, keys: Container[str | None]) -> dict[str, tuple[tuple[str, str], ...]]:
        """The names of those of these nodes that a person released just now, since the last step.

        Each has the rule and subject of the findings that the release left open.
        """
        released = (one for one in self._engine.findings.changed.values() if one.finding.released == now)
        return {
            node.name: tuple(
                (one.rule.name, one.finding.subject) for one in node.findings.values() if one.finding.released != now
            )
            for active in released
            for node in active.nodes
            if node.key in keys
        }

    def ended_by_marks(self, now: float) -> list[Finding]:
        """The findings that cleared just now because their nodes' marks showed that they had ended."""
        changed = (active.finding for active in self._engine.findings.changed.values())
        return [one for one in changed if one.cleared == now and one.cleared_because == ENDED_SINCE]

    # Subjects and their values.

    def subjects(self, scope: Scope) -> list[SubjectInfo]:
        return [subject_info(subject) for subject in self._fleet.subjects[scope].values()]

    def gpu_identity(self, gpu: SubjectInfo) -> GpuIdentity:
        subject = self._fleet.subjects[Scope.GPU][gpu.row]
        assert isinstance(subject, GpuSubject)
        return subject.record.identity

    def first_node(self, subject: SubjectInfo) -> str | None:
        """The key of the subject's node, or of a job's first node."""
        return next((node.key for node in self._fleet.subjects[subject.scope][subject.row].related_nodes()), None)

    def count_alike(self, name: str) -> int:
        """How many nodes this host name could mean."""
        return len(self._fleet.alike(name))

    def fleet(self, since: float, names: Mapping[Scope, Iterable[str]] | None = None) -> FleetCopy:
        """All subjects, with the values that were written after `since`. `names` limits those to some signals."""
        copies: dict[Subject, SubjectCopy] = {}
        for scope, subjects in self._fleet.subjects.items():
            table, by_row = self._fleet.tables[scope], {row: _copy(one) for row, one in subjects.items()}
            table.flush()
            for name in table.series if names is None else names.get(scope, ()):
                if (series := table.series.get(name)) and series.stamp.used:
                    rows = np.flatnonzero(series.stamp.data[table.everything] > since)
                    for row, value in zip(rows.tolist(), series.value.data[rows].tolist(), strict=True):
                        if row in by_row and not math.isnan(value):
                            by_row[row].signals[name] = value
            copies |= zip(subjects.values(), by_row.values(), strict=True)
        for subject, copy in copies.items():
            jobs = filter(None, (self._fleet.jobs.get(job.id) for job in subject.related_jobs()))
            copy.related[Scope.NODE] = [copies[node] for node in subject.related_nodes()]
            copy.related[Scope.GPU] = [copies[gpu] for gpu in subject.related_gpus()]
            copy.related[Scope.JOB] = [copies[job] for job in jobs]
        return {scope: [copies[one] for one in subjects.values()] for scope, subjects in self._fleet.subjects.items()}

    def has_values(self, signal: Signal) -> bool:
        """Whether any subject has a value of the signal, even a stale one."""
        stamps = self._fleet.tables[signal.scope].series[signal.name].stamp
        return stamps.used and bool(stamps.data.max() > -math.inf)

    # Conditions.

    def verdict(self, condition: Condition, subject: SubjectInfo, now: float) -> Verdict:
        """Judges a rule's condition, or a part of it, for one subject of the rule's scope."""
        truth, values = self._engine.conditions[subject.scope].judge_row(condition, subject.row, now)
        return Verdict(True if truth.true[0] else False if truth.false[0] else None, dict(values))

    def value(self, value: Value, subject: SubjectInfo, now: float) -> float:
        """Works out a part of a rule's condition from the data that there is. NaN if there is none."""
        return float(estimate(value, self._engine.conditions[subject.scope].reader(np.array([subject.row]), now))[0])

    def fleet_values(self, wanted: Iterable[tuple[str, Scope, Value]], now: float) -> Iterator[Floats]:
        """For each rule's name, scope and value: that value for all subjects of the scope that the rule covers."""
        readers: dict[Scope, Reader] = {}
        for rule, scope, value in wanted:
            conditions = self._engine.conditions[scope]
            rows, timers = conditions.table.everything, conditions.timers.get(rule)
            if not conditions.table.size:
                yield np.empty(0)
                continue
            if scope not in readers:
                readers[scope] = conditions.reader(rows, now)
            values = estimate(value, readers[scope])
            yield values[timers.covered.data[rows]] if timers else values.copy()

    # What a replay reports.

    def reboot_and_versions(self, key: str) -> tuple[float | None, dict[str, str]]:
        """When the node's latest reboot was noticed, and its versions."""
        node = self._fleet.nodes[key]
        return node.rebooted, dict(node.record.versions)

    def last_seen(self, finding_id: str) -> float | None:
        """When an open finding's fault last showed. None if the finding is not open."""
        active = self._engine.findings.by_id.get(finding_id)
        return active.finding.last_seen if active else None

    @property
    def max_out(self) -> int:
        return self._planner.limit

    def rules_wanting_out(self, key: str) -> set[str]:
        return {finding.rule for finding in acting_findings(self._fleet.nodes[key]) if finding.action.out}

    def gpu_count(self, key: str) -> int:
        """For a node whose reports list no GPUs, this counts those that its events name."""
        gpus = self._fleet.nodes[key].gpus
        return sum(gpu.record.listed for gpu in gpus) or len(gpus)

    def total_gpus(self) -> int:
        """The sum of `gpu_count` over all nodes, including those that have left."""
        return sum(map(self.gpu_count, self._fleet.nodes))

    def has_xid_gauge(self) -> bool:
        """Whether any GPU has an exporter's Xid gauge."""
        gpus = (gpu for node in self._fleet.nodes.values() for gpu in node.gpus)
        return any(gpu.xid_source and gpu.xid_source.gauge_absent is None for gpu in gpus)

    def has_scheduler_facts(self) -> bool:
        """Whether a scheduler has given the labels, partitions and features of any node."""
        return any(node.facts for node in self._fleet.nodes.values())


def constant_value(value: Value) -> float:
    """Works out a value that reads no signal."""

    def read(term: Term) -> ValueRange:
        raise AssertionError("a constant reads nothing")

    return float(estimate(value, read)[0])


def _copy(subject: Subject) -> SubjectCopy:
    copy = SubjectCopy(subject_info(subject), {})
    if isinstance(subject, Node):
        copy.key, copy.schedulers, copy.reported = subject.key, tuple(subject.record.schedulers), subject.reported
    elif isinstance(subject, GpuSubject):
        record = subject.record
        copy.key, copy.missing, copy.sliced = subject.node.key, record.missing is not None, record.slices is not None
        copy.identity, copy.model = record.identity, record.identity.model
        copy.jobs = None if subject.jobs is None else tuple(subject.jobs)
    elif isinstance(subject, PortSubject):
        port = subject.record
        copy.key, copy.missing = subject.node.key, port.missing is not None
        copy.model, copy.link_layer = port.model, port.link_layer
    return copy
