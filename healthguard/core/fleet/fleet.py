"""The nodes that the engine knows, by any spelling of their names, and the table rows of all that is in them."""

import itertools
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from healthguard.core.changes import ChangeSet
from healthguard.core.fleet.boots import Boots
from healthguard.core.fleet.interning import share
from healthguard.core.fleet.subjects import (
    Baseline,
    Device,
    GpuRecord,
    GpuSubject,
    JobSubject,
    Node,
    NodeRecord,
    PortRecord,
    PortSubject,
    ReportTimes,
    Subject,
    facts_of,
)
from healthguard.core.fleet.table import SignalTable
from healthguard.core.fleet.versions import VersionCounts
from healthguard.core.rules.conditions import Conditions
from healthguard.core.rules.peers import PeerGroups
from healthguard.model.hosts import normal, same_host, short
from healthguard.model.report import Job
from healthguard.model.selector import Facts
from healthguard.model.signals import DERIVED, Registry, Scope
from healthguard.model.timing import TimingOptions

S = TypeVar("S", bound=Subject)
P = TypeVar("P", GpuSubject, PortSubject)
_NO_BASELINE = Baseline()


class DeviceColumns:
    """What the records of GPUs or of ports say, in the form that the derived signals are worked out from."""

    def __init__(self, table: SignalTable) -> None:
        names = DERIVED[table.scope] - {"missing"}
        self.best = {name: table.column(lasting=True) for name in names}
        self.accepted = {name: table.column(False, np.bool_, lasting=True) for name in names}
        self.absent = table.column(False, np.bool_, lasting=True)
        self.partitioned = table.column(False, np.bool_, lasting=True)
        self.family = table.column(-1, np.int64, lasting=True)
        """The same for siblings: the parts of one node that are of one model."""

    def load(self, part: Device) -> None:
        share(part.record)
        row = part.row
        for name, column in self.best.items():
            baseline = part.record.baselines.get(name, _NO_BASELINE)
            column.data[row] = np.nan if baseline.best is None else baseline.best
            self.accepted[name].data[row] = baseline.accepted
        self.absent.data[row] = part.record.missing is not None
        if isinstance(part, GpuSubject):
            self.partitioned.data[row] = part.record.slices is not None
            kind: object = part.record.identity.model
        else:
            kind = (part.record.model, part.record.link_layer) if part.record.model else row
        self.family.data[row] = part.node.row << 32 | _checksum(kind)


@lru_cache(1024)
def _checksum(kind: object) -> int:
    return zlib.crc32(ascii(kind).encode())


class Fleet:
    def __init__(self, registry: Registry, timing: TimingOptions, changes: ChangeSet) -> None:
        self._changes = changes
        self.tables = {scope: SignalTable(scope, registry, timing.stale_after) for scope in Scope}
        self.subjects: dict[Scope, dict[int, Subject]] = {scope: {} for scope in Scope}
        self.parts = {scope: DeviceColumns(self.tables[scope]) for scope in (Scope.GPU, Scope.PORT)}
        self.groups = PeerGroups(self.tables[Scope.GPU], self.tables[Scope.JOB], self.parts[Scope.GPU].family)
        self.conditions: dict[Scope, Conditions] = {}
        for scope, table in self.tables.items():
            self.conditions[scope] = Conditions(table, timing, self.groups, self.conditions)
        self.nodes: dict[str, Node] = {}
        self.jobs: dict[str, JobSubject] = {}
        self.regrouped: set[JobSubject] = set()
        """The jobs that may have gained a GPU or a pod since they were counted."""
        self.altered: set[JobSubject] = set()
        """The jobs that may have lost a GPU, or ended, since the last step."""
        self.node_row = self.tables[Scope.GPU].column(0, np.intp, lasting=True)
        self.heard = self.tables[Scope.NODE].column(-np.inf)
        """When each node last gave a usable value of a GPU, or any report if no GPU of it has had signals."""
        self.reassigned = self.tables[Scope.GPU].column(True, np.bool_, lasting=True)
        """The GPUs that are new, or whose jobs or slicing may have changed, since the accounts last looked."""
        self.latest = ReportTimes(self.tables[Scope.NODE])
        self.revision = self.tables[Scope.NODE].column(0, np.int64, lasting=True)
        """Differs after any change to a node that a repeat of its last report may have to answer."""
        self._revisions = itertools.count(1)
        self.unsaved: set[str] = set()
        """Keys of the nodes whose record changed."""
        self.stale_schedulers: set[str] = set()
        """Schedulers that cannot be read, whose boot ids may be out of date."""
        self.skew = 0.0
        """How far the machine's clock, which schedulers' times go by, has been set ahead of the controller's."""
        self.version_counts = VersionCounts()
        self._by_short: dict[str, list[Node]] = {}

    def alike(self, name: str) -> list[Node]:
        """The nodes that a name could mean."""
        name = normal(name)
        return [node for node in self._by_short.get(short(name), ()) if same_host(normal(node.name), name)]

    def find(self, name: str) -> Node | None:
        """A scheduler's node goes before one that only reports know. A name that fits two nodes means neither."""
        alike = self._by_short.get(name.partition(".")[0], [])
        if len(alike) != 1 or alike[0].record.name != name:
            alike = self.alike(name)
        if len(alike) == 1:
            return alike[0]
        exact = [node for node in alike if normal(node.name) == normal(name)]
        for choice in ([n for n in exact if n.record.schedulers], [n for n in alike if n.record.schedulers], exact):
            if len(choice) == 1:
                return choice[0]
        return exact[0] if exact else None

    def add_node(self, name: str) -> Node:
        key = normal(name)
        while key in self.nodes:
            key += "+"
        self.unsaved.add(key)
        return self.restore_node(key, NodeRecord(name, Boots()))

    def restore_node(self, key: str, record: NodeRecord) -> Node:
        node = self.nodes[key] = self._enter(Node(key, self.tables[Scope.NODE].add_row(), record, self.latest))
        self._by_short.setdefault(short(normal(record.name)), []).append(node)
        self.version_counts.changed.add(node)
        for gpu in record.gpus:
            self._seat(node, gpu)
        for port in record.ports:
            self._seat_port(node, port)
        return node

    def update(self, node: Node, **fields: Any) -> None:
        """Sets fields of a node's record."""
        self._changes.undo.save(node.record)
        for name, value in fields.items():
            setattr(node.record, name, value)
        self.unsaved.add(node.key)

    def set_facts(self, node: Node, facts: Facts) -> None:
        if facts != node.facts:
            node.facts = facts
            self.cover_node(node)

    def add_gpu(self, node: Node, record: GpuRecord) -> GpuSubject:
        node.record.gpus.append(record)
        self.unsaved.add(node.key)
        return self._seat(node, record)

    def _seat(self, node: Node, record: GpuRecord) -> GpuSubject:
        gpu = GpuSubject(node, self.tables[Scope.GPU].add_row(), record)
        node.gpus.append(gpu)
        self.touch(node)
        node.jobs_outdated = True
        if record.identity.uuid:
            node.by_uuid[record.identity.uuid] = gpu
        self.node_row.data[gpu.row] = node.row
        return self._enter_part(gpu, node)

    def port(self, node: Node, name: str) -> PortSubject:
        if name not in node.ports:
            node.record.ports.append(PortRecord(name))
            self.unsaved.add(node.key)
            self._seat_port(node, node.record.ports[-1])
        return node.ports[name]

    def _seat_port(self, node: Node, record: PortRecord) -> None:
        port = self._enter_part(PortSubject(node, self.tables[Scope.PORT].add_row(), record), node)
        node.ports[record.name] = port

    def touch(self, node: Node) -> None:
        self.revision.data[node.row] = next(self._revisions)

    def changed(self, part: Device) -> None:
        """Call after a change to a part's model, baselines, slices or presence."""
        self.parts[part.scope].load(part)
        self.unsaved.add(part.node.key)
        self.touch(part.node)
        part.node.jobs_outdated = True
        self.version_counts.changed.add(part.node)

    def job(self, job: Job) -> JobSubject:
        if job.id not in self.jobs:
            self.jobs[job.id] = self._enter(JobSubject(self.tables[Scope.JOB].add_row(), job))
        self.regrouped.add(self.jobs[job.id])
        return self.jobs[job.id]

    def regroup(self, gpu: GpuSubject, before: list[Job], now: float) -> None:
        """Call after a change to the jobs that hold a GPU."""
        self.reassigned.data[gpu.row] = True
        holders = {job.id for job in gpu.jobs or ()}
        self.groups.job_row.data[gpu.row] = self.jobs[min(holders)].row if len(holders) == 1 else -1
        for job in filter(None, map(self.jobs.get, holders.union(job.id for job in before))):
            self.groups.job_size.data[job.row] = len(job.gpus)
            self.altered.add(job)
        if before and not holders:
            gpu.former_jobs, gpu.freed = before, now

    def _enter_part(self, part: P, node: Node) -> P:
        self.parts[part.scope].load(part)
        self.tables[part.scope].grace.data[part.row] = self.tables[Scope.NODE].grace.data[node.row]
        return self._enter(part)

    def _enter(self, subject: S) -> S:
        self.subjects[subject.scope][subject.row] = subject
        self.cover(subject)
        return subject

    def leave(self, subject: Subject) -> None:
        """The caller has closed its findings and, for a node, removed its GPUs."""
        del self.subjects[subject.scope][subject.row]
        self.tables[subject.scope].free_row(subject.row)
        if isinstance(subject, JobSubject):
            del self.jobs[subject.name]
            self.altered.add(subject)
            return
        node = subject.node
        self.touch(node)
        self.unsaved.add(node.key)
        self.version_counts.changed.add(node)
        for listing in (one for key, one in node.listings.items() if key[0] is subject.scope):
            listing.rows, listing.settled = [row for row in listing.rows if row != subject.row], False
        if isinstance(subject, GpuSubject):
            node.gpus.remove(subject)
            node.jobs_outdated = True
            node.record.gpus = [gpu.record for gpu in node.gpus]
            node.by_uuid = {uuid: gpu for uuid, gpu in node.by_uuid.items() if gpu is not subject}
        elif isinstance(subject, PortSubject):
            del node.ports[subject.name]
            node.record.ports = [port.record for port in node.ports.values()]
        else:
            del self.nodes[node.key]
            self.version_counts.forget(node)
            name = short(normal(node.name))
            self._by_short[name].remove(node)
            if not self._by_short[name]:
                del self._by_short[name]

    def cover(self, subject: Subject) -> None:
        """Works out afresh which `when` rules apply to a subject."""
        facts = None
        for timers in self.conditions[subject.scope].timers.values():
            if timers.rule.match or timers.rule.exclude:
                facts = facts or facts_of(subject)
                timers.covered.data[subject.row] = timers.rule.covers(facts)
            else:
                timers.covered.data[subject.row] = True

    def cover_node(self, node: Node) -> None:
        self.touch(node)
        for subject in subjects_in(node):
            self.cover(subject)

    def wipe(self, node: Node) -> None:
        """Forgets all that was measured of a node."""
        node.notes.clear()
        self.touch(node)
        self.tables[Scope.NODE].wipe([node.row])
        self.tables[Scope.GPU].wipe([gpu.row for gpu in node.gpus])
        self.tables[Scope.PORT].wipe([port.row for port in node.ports.values()])

    def give_grace(self, node: Node, until: float) -> None:
        node.grace_owed = max(node.grace_owed, until)
        for subject in subjects_in(node):
            grace = self.tables[subject.scope].grace.data
            grace[subject.row] = max(grace[subject.row], until)

    def set_grace(self, node: Node, until: float) -> None:
        for subject in subjects_in(node):
            self.tables[subject.scope].grace.data[subject.row] = until

    def boot_of(self, node: Node) -> str | None:
        return node.record.boots.current(self.stale_schedulers)


def subjects_in(node: Node) -> Iterator[Subject]:
    yield node
    yield from node.gpus
    yield from node.ports.values()
