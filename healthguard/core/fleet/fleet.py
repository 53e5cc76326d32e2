"""The fleet: every known node, GPU, port and job, and the only code that changes a node's record."""

import itertools
import math
import re
import zlib
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import TypeVar, Unpack

import msgspec
import numpy as np

from healthguard.core.changes import ChangeSet
from healthguard.core.fleet.boots import Boots
from healthguard.core.fleet.dedup import SeenEventIds
from healthguard.core.fleet.interning import share
from healthguard.core.fleet.offers import GpuOffer
from healthguard.core.fleet.records import (
    Baseline,
    CountFields,
    DeviceFields,
    GpuRecord,
    NodeFields,
    NodeRecord,
    PortRecord,
)
from healthguard.core.fleet.subjects import (
    SUBJECT_TYPES,
    Device,
    GpuSubject,
    JobSubject,
    Node,
    PortSubject,
    ReportTimes,
    Subject,
)
from healthguard.core.fleet.table import SignalTable
from healthguard.core.fleet.versions import VersionCounts
from healthguard.core.undo import UndoDict, UndoSet
from healthguard.model.hosts import normal, same_host, short
from healthguard.model.identifiers import boot_key, gpu_uuid, same_boot
from healthguard.model.records import RecordKind
from healthguard.model.report import Event, Job
from healthguard.model.selector import Facts
from healthguard.model.signals import DERIVED, Registry, Scope
from healthguard.model.timing import TimingOptions

MAX_BOOTS_WITH_EVENTS = 3
WITHOUT_BASELINE = frozenset({"missing", "falls"})
"""The derived signals of devices that are not measured against the best that the device has had."""

S = TypeVar("S", bound=Subject)
D = TypeVar("D", GpuSubject, PortSubject)
_NO_BASELINE = Baseline()
_AMD_MODEL = re.compile(r"\bAMD\b|instinct|radeon|\bMI\d{2,3}", re.IGNORECASE)


class DeviceColumns:
    """A copy of the records of all GPUs, or of all ports, as the columns that `DerivedSignals` needs."""

    def __init__(self, table: SignalTable) -> None:
        names = DERIVED[table.scope] - WITHOUT_BASELINE
        self.best = {name: table.column(keep_on_wipe=True) for name in names}
        self.accepted = {name: table.column(False, np.bool_, keep_on_wipe=True) for name in names}
        self.absent = table.column(False, np.bool_, keep_on_wipe=True)
        self.expected_up = table.column(False, np.bool_, keep_on_wipe=True)
        """For a port: whether it should be up, even if it never was. `ExpectedHardware` sets this."""
        self.partitioned = table.column(False, np.bool_, keep_on_wipe=True)
        self.is_amd = table.column(False, np.bool_, keep_on_wipe=True)
        self.family = table.column(-1, np.int64, keep_on_wipe=True)
        """Equal for siblings, which are the devices of one model on one node.

        The high 32 bits are the node's row, and the low 32 bits are a checksum of the model.
        """

    def load(self, device: Device) -> None:
        share(device.record)
        row = device.row
        for name, column in self.best.items():
            baseline = device.record.baselines.get(name, _NO_BASELINE)
            column.data[row] = np.nan if baseline.best is None else baseline.best
            self.accepted[name].data[row] = baseline.accepted
        self.absent.data[row] = device.record.missing is not None
        if isinstance(device, GpuSubject):
            self.partitioned.data[row] = device.record.slices is not None
            self.is_amd.data[row] = _is_amd(device.record.identity.model)
            model: object = device.record.identity.model
        else:
            model = (device.record.model, device.record.link_layer) if device.record.model else row
        self.family.data[row] = device.node.row << 32 | _checksum(model)


@lru_cache(1024)
def _is_amd(model: str | None) -> bool:
    return _AMD_MODEL.search(model or "") is not None


@lru_cache(1024)
def _checksum(model: object) -> int:
    return zlib.crc32(ascii(model).encode())


class Fleet:
    """Owns the subjects, their signal tables and the node records. The rules, the planner and the commands call it.

    Each method that changes a record also stores it, and is undone after an exception. Measured values are not undone.
    """

    def __init__(self, registry: Registry, timing: TimingOptions, changes: ChangeSet) -> None:
        self._changes, self.undo = changes, (undo := changes.undo)
        self.tables = tables = {scope: SignalTable(scope, registry, timing.stale_after, undo) for scope in Scope}
        self.subjects = {scope: UndoDict[int, Subject](undo) for scope in Scope}
        """By scope, then by row."""
        self.nodes = UndoDict[str, Node](undo)
        """By key."""
        self.jobs = UndoDict[str, JobSubject](undo)
        self._by_short_name = UndoDict[str, tuple[Node, ...]](undo)
        self.stale_schedulers = UndoSet[str](undo)
        """The schedulers that cannot be read, so that their boot ids may be out of date."""
        self.skew = 0.0
        """How far the machine's clock, which schedulers go by, is ahead of the controller's."""
        self.version_counts = VersionCounts()

        self.device_columns = {scope: DeviceColumns(tables[scope]) for scope in (Scope.GPU, Scope.PORT)}
        self.node_row = tables[Scope.GPU].column(0, np.intp, keep_on_wipe=True)
        self.job_row = tables[Scope.GPU].column(-1, np.int64, keep_on_wipe=True)
        """For each GPU: the row of the job that holds it. It is -1 unless exactly one job does."""
        self.job_size = tables[Scope.JOB].column(0, np.int64, keep_on_wipe=True)
        """How many GPUs each job holds, shared ones included."""
        self.measured_at = tables[Scope.NODE].column(-np.inf)
        """When each node last gave a usable value of a GPU. If none of its GPUs has had one, any report counts."""
        self.listed_at = {scope: tables[Scope.NODE].column(-np.inf) for scope in self.device_columns}
        """For each node: when a report last said which GPUs it has, and which ports."""
        self.report_times = ReportTimes(tables[Scope.NODE])
        self.revision = tables[Scope.NODE].column(0, np.int64, keep_on_wipe=True)
        """For each node: a number that changes whenever its last report, if it came again, might have a new effect."""
        self._revisions = itertools.count(1)

        # These list what the users of the fleet must work out again. Listing too much does no harm.
        self.changed_facts: dict[Scope, set[int]] = {scope: set() for scope in Scope}
        """The rows whose facts may have changed, so that other rules may cover them now. `Conditions` empties it."""
        self.grown_jobs: set[JobSubject] = set()
        """The jobs that may have gained a GPU or a pod. `JobSignals` empties it, and `shrunk_jobs` too."""
        self.shrunk_jobs: set[JobSubject] = set()
        """The jobs that may have lost a GPU, or ended."""
        self.reassigned = tables[Scope.GPU].column(True, np.bool_, keep_on_wipe=True)
        """The GPUs that are new, or whose jobs or MIG slices may have changed. Usage accounting resets it."""

        for key, record in changes.stored.records.get(RecordKind.NODE, {}).items():
            self.restore_node(key, msgspec.json.decode(record, type=NodeRecord))

    # Finding nodes.

    def alike(self, name: str) -> list[Node]:
        """The nodes that a name could mean."""
        name = normal(name)
        return [node for node in self._by_short_name.get(short(name), ()) if same_host(normal(node.name), name)]

    def find(self, name: str) -> Node | None:
        """A node that a scheduler lists is preferred to one that only reports name. An ambiguous name gives None."""
        namesakes = self._by_short_name.get(name.partition(".")[0], ())
        if len(namesakes) == 1 and namesakes[0].record.name == name:
            return namesakes[0]
        alike = self.alike(name)
        if len(alike) == 1:
            return alike[0]
        exact = [node for node in alike if normal(node.name) == normal(name)]
        if len(exact) == 1 and exact[0].record.removed is None and any(n.record.removed for n in alike):
            # The name has fitted several nodes. It stays ambiguous while one of them is away.
            return exact[0]
        for choice in ([n for n in exact if n.record.schedulers], [n for n in alike if n.record.schedulers], exact):
            if len(choice) == 1:
                return choice[0]
        return exact[0] if exact else None

    def find_exactly(self, name: str) -> Node | None:
        """For a stored name, which is one node's own. It must not go to another node that it also fits."""
        exact = [node for node in self.alike(name) if node.name == name]
        return exact[0] if len(exact) == 1 else self.find(name)

    def boot_of(self, node: Node) -> str | None:
        return node.record.boots.current(self.stale_schedulers)

    # Changing records.

    def update(self, node: Node, **fields: Unpack[NodeFields]) -> None:
        self._store(node, node.record, fields)
        if "versions" in fields:
            self.version_counts.changed.add(node)
        if "baselines" in fields:
            self.touch(node)

    def update_device(self, device: Device, **fields: Unpack[DeviceFields]) -> None:
        self.undo.add(self._device_changed, device)
        self._store(device.node, device.record, fields)
        self._device_changed(device)

    def update_counts(self, subject: Node | Device, **fields: Unpack[CountFields]) -> None:
        """Sets what is counted of a subject's events. Nothing is derived from that, so this is cheap."""
        self._store(subject.node, subject.record, fields)

    def mark_measured(self, gpu: GpuSubject) -> None:
        self._store(gpu.node, gpu.record, {"measured": True})
        self.touch(gpu.node)

    def see_event(self, node: Node, event: Event, boot_id: str, reporting_boot: str) -> bool:
        """Remembers an event's id, and returns whether it is new. The ids of the present boot are never dropped."""
        by_boot = node.record.seen_events
        self.undo.save(by_boot)
        boot_id = next((other for other in by_boot if same_boot(boot_id, other)), boot_id)
        seen = by_boot[boot_id] = by_boot.pop(boot_id, SeenEventIds())
        if len(by_boot) > MAX_BOOTS_WITH_EVENTS:
            present = {boot_key(one) for one in (reporting_boot, node.record.boots.current()) if one is not None}
            del by_boot[next(other for other in by_boot if boot_key(other) not in present)]
        self.undo.save(seen.stems)
        if is_new := seen.add_event(event, node.record.recent):
            self._changes.put(RecordKind.NODE, node.key, node.record)
        return is_new

    def _store(self, node: Node, record: object, fields: Mapping[str, object]) -> None:
        """`record` is the node's record, or that of one of its devices."""
        self.undo.add(self.touch, node)
        self.undo.set_attributes(record, fields)
        self._changes.put(RecordKind.NODE, node.key, node.record)

    def _device_changed(self, device: Device) -> None:
        self.device_columns[device.scope].load(device)
        self.touch(device.node)
        device.node.jobs_outdated = True
        self.version_counts.changed.add(device.node)

    def touch(self, node: Node) -> None:
        """Makes the node's next report take the full path, even if it is the same as the last one."""
        self.revision.data[node.row] = next(self._revisions)

    # Adding and removing subjects.

    def add_node(self, name: str) -> Node:
        key = normal(name)
        while key in self.nodes:
            key += "+"
        node = self.restore_node(key, NodeRecord(name, Boots()))
        self._changes.put(RecordKind.NODE, key, node.record)
        return node

    def restore_node(self, key: str, record: NodeRecord) -> Node:
        node = self.nodes[key] = self._add(Node(key, self.tables[Scope.NODE].add_row(), record, self.report_times))
        name = short(normal(record.name))
        self._by_short_name[name] = (*self._by_short_name.get(name, ()), node)
        self.undo.add(self.version_counts.forget, node)
        self.touch(node)
        self.version_counts.changed.add(node)
        for gpu in record.gpus:
            self._add_gpu(node, gpu)
        for port in record.ports:
            self._add_port(node, port)
        return node

    def add_gpu(self, node: Node, record: GpuRecord) -> GpuSubject:
        self._store(node, node.record, {"gpus": [*node.record.gpus, record]})
        self.facts_changed(node)
        return self._add_gpu(node, record)

    def _add_gpu(self, node: Node, record: GpuRecord) -> GpuSubject:
        gpu = GpuSubject(node, self.tables[Scope.GPU].add_row(), record)
        self.undo.save(node.gpus)
        node.gpus.append(gpu)
        self.touch(node)
        node.jobs_outdated = True
        if uuid := gpu_uuid(record.identity.uuid):
            self.add_uuid(gpu, uuid)
        self.node_row.data[gpu.row] = node.row
        return self._add_device(gpu, node)

    def add_uuid(self, gpu: GpuSubject, uuid: str) -> None:
        """Sources spell UUIDs in different ways, so one GPU can have several."""
        self.undo.save(gpu.node.by_uuid)
        gpu.node.by_uuid[uuid] = gpu

    def forget_uuids(self, gpu: GpuSubject) -> None:
        kept = {uuid: other for uuid, other in gpu.node.by_uuid.items() if other is not gpu}
        self.undo.set_attributes(gpu.node, {"by_uuid": kept})

    def port(self, node: Node, name: str) -> PortSubject:
        """Finds the port, or adds it."""
        if name not in node.ports:
            self._store(node, node.record, {"ports": [*node.record.ports, PortRecord(name)]})
            self._add_port(node, node.record.ports[-1])
        return node.ports[name]

    def _add_port(self, node: Node, record: PortRecord) -> None:
        port = self._add_device(PortSubject(node, self.tables[Scope.PORT].add_row(), record), node)
        self.undo.save(node.ports)
        node.ports[record.name] = port

    def job(self, job: Job) -> JobSubject:
        """Finds the job, or adds it."""
        if (subject := self.jobs.get(job.id)) is None:
            subject = self.jobs[job.id] = self._add(JobSubject(self.tables[Scope.JOB].add_row(), job))
            self.undo.add(self.shrunk_jobs.add, subject)
            self.grown_jobs.add(subject)
        return subject

    def _add_device(self, device: D, node: Node) -> D:
        self.device_columns[device.scope].load(device)
        self.tables[device.scope].grace.data[device.row] = self.tables[Scope.NODE].grace.data[node.row]
        return self._add(device)

    def _add(self, subject: S) -> S:
        self.subjects[subject.scope][subject.row] = subject
        self.changed_facts[subject.scope].add(subject.row)
        return subject

    def remove(self, subject: Subject) -> None:
        """The caller must first close the subject's findings. For a node, it must also remove the devices."""
        del self.subjects[subject.scope][subject.row]
        self.tables[subject.scope].free_row(subject.row)
        if isinstance(subject, JobSubject):
            del self.jobs[subject.name]
            self.shrunk_jobs.add(subject)
            self.undo.add(self.grown_jobs.add, subject)
        elif isinstance(subject, Node):
            self._remove_node(subject)
        else:
            self._remove_device(subject)

    def _remove_node(self, node: Node) -> None:
        del self.nodes[node.key]
        self._changes.put(RecordKind.NODE, node.key, None)
        self.undo.add(self.version_counts.changed.add, node)
        self.version_counts.forget(node)
        name = short(normal(node.name))
        if others := tuple(other for other in self._by_short_name.pop(name) if other is not node):
            self._by_short_name[name] = others

    def _remove_device(self, device: Device) -> None:
        node, undo = device.node, self.undo
        self.touch(node)
        self.version_counts.changed.add(node)
        for listed in (one for (scope, _), one in node.device_lists.items() if scope is device.scope):
            undo.set_attributes(listed, {"rows": [row for row in listed.rows if row != device.row], "settled": False})
        if isinstance(device, GpuSubject):
            undo.save(node.gpus)
            node.gpus.remove(device)
            node.jobs_outdated = True
            self.forget_uuids(device)
            self._store(node, node.record, {"gpus": [gpu.record for gpu in node.gpus]})
        else:
            undo.save(node.ports)
            del node.ports[device.name]
            self._store(node, node.record, {"ports": [port.record for port in node.ports.values()]})

    # Changing what is not stored.

    def set_jobs(self, gpu: GpuSubject, jobs: list[Job] | None, now: float) -> list[JobSubject]:
        """Sets which jobs hold a GPU. Returns the jobs that hold no GPU any more, which the caller must remove."""
        undo, before = self.undo, gpu.jobs or []
        if before and not jobs:
            undo.set_attributes(gpu, {"former_jobs": before, "freed": now})
        affected = tuple(dict.fromkeys(map(self.job, [*before, *(jobs or ())])))
        # A scheduler's first list of jobs sets every GPU in one transaction, so each gets only one undo entry.
        undo.add(self._link_jobs, gpu, gpu.jobs, affected)
        self._link_jobs(gpu, jobs, affected)
        for job in jobs or ():
            subject = self.jobs[job.id]
            if len(subject.gpus) == 1 or _has_more_details(job, subject.job):
                undo.set_attributes(subject, {"job": job})
                self.facts_changed(subject)
        return [subject for subject in affected if not subject.gpus]

    def _link_jobs(self, gpu: GpuSubject, jobs: list[Job] | None, affected: tuple[JobSubject, ...]) -> None:
        gpu.jobs, holders = jobs, {job.id for job in jobs or ()}
        for subject in affected:
            if subject.job.id in holders:
                subject.gpus[gpu] = None
                self.grown_jobs.add(subject)
            else:
                subject.gpus.pop(gpu, None)
            self.job_size.data[subject.row] = len(subject.gpus)
            self.shrunk_jobs.add(subject)
        self.job_row.data[gpu.row] = self.jobs[min(holders)].row if len(holders) == 1 else -1
        self.reassigned.data[gpu.row] = True
        self.changed_facts[Scope.GPU].add(gpu.row)

    def set_facts(self, node: Node, facts: Facts) -> None:
        if facts != node.facts:
            self.undo.set_attributes(node, {"facts": facts})
            self.touch(node)
            for table, rows in self._rows_of(node):
                self.changed_facts[table.scope].update(rows)

    def set_offer(self, node: Node, offer: GpuOffer | None) -> None:
        if offer != node.offer:
            self.undo.set_attributes(node, {"offer": offer})
            self.touch(node)

    def facts_changed(self, subject: Subject) -> None:
        changed = self.changed_facts[subject.scope]
        changed.add(subject.row)
        self.undo.add(changed.add, subject.row)

    def set_scheduler_stale(self, scheduler: str, stale: bool) -> None:
        self.stale_schedulers.put(scheduler, stale)

    def set_skew(self, seconds: float) -> None:
        self.undo.set_attributes(self, {"skew": seconds})

    def wipe(self, node: Node) -> None:
        """Forgets all that was measured of a node and its devices."""
        node.notes.clear()
        self.touch(node)
        for table, rows in self._rows_of(node):
            table.wipe(rows)

    def give_grace(self, node: Node, until: float) -> None:
        """Until then, `when` rules open no finding on the node or its devices, and no baseline is learnt."""
        if until < math.inf:
            self.undo.set_attributes(node, {"grace_until": max(node.grace_until, until)})
        for table, rows in self._rows_of(node):
            table.grace.set(indexes := np.array(rows, np.intp), np.maximum(table.grace.data[indexes], until))

    def set_grace(self, node: Node, until: float) -> None:
        """As `give_grace`, but this can also shorten a grace period."""
        for table, rows in self._rows_of(node):
            table.grace.set(np.array(rows, np.intp), until)

    def _rows_of(self, node: Node) -> Iterator[tuple[SignalTable, list[int]]]:
        """The rows of the node itself, and of its devices."""
        for scope, kind in SUBJECT_TYPES.items():
            if not scope.spans_nodes and (rows := [subject.row for subject in kind.on_node(self, node)]):
                yield self.tables[scope], rows


def subjects_in(node: Node) -> list[Subject]:
    return [node, *node.gpus, *node.ports.values()]


def _has_more_details(job: Job, known: Job) -> bool:
    new, old = ((one.team, one.user, one.name, one.standby) for one in (job, known))
    return new != old and new.count(None) <= old.count(None)
