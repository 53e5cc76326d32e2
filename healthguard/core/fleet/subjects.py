"""What rules judge (nodes, GPUs, ports and jobs) and what is remembered of each across restarts."""

from __future__ import annotations

import marshal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from healthguard.core.fleet.boots import Boots
from healthguard.core.fleet.dedup import SeenEventIds
from healthguard.core.fleet.table import Indexes, SignalTable
from healthguard.model.commands import Override
from healthguard.model.findings import Finding, GpuIdentity, Tally
from healthguard.model.hardware import GpuPast, Replacement
from healthguard.model.repairs import Offers
from healthguard.model.report import Job, MigSlice, Process
from healthguard.model.selector import Facts
from healthguard.model.signals import Scope
from healthguard.model.timing import Timestamp
from healthguard.policy.rules import Rule

Counting = Mapping[str, list[tuple[Timestamp, int]]]
"""For each rule, the times and counts of events that may yet add up to its `count`."""


class Baseline(Struct, omit_defaults=True, frozen=True, gc=False):
    best: float | None = None
    accepted: bool = False
    """A person has accepted that it has less than its siblings."""


class DeviceRecord(Struct, omit_defaults=True, kw_only=True, gc=False):
    sources: Sequence[str] = []
    """The sources that are expected to list it."""
    missing: Timestamp | None = None
    """Since when."""
    baselines: Mapping[str, Baseline] = {}
    """By the name of the derived signal."""


class PortRecord(DeviceRecord, omit_defaults=True, gc=False):
    name: str
    model: str | None = None
    link_layer: str | None = None
    firmware: str | None = None

    @property
    def was_up(self) -> bool:
        return bool(self.baselines.get("down", Baseline()).best)


class GpuRecord(DeviceRecord, omit_defaults=True, gc=False):
    identity: GpuIdentity
    listed: bool = False
    """A report has listed it, rather than only an event naming its address."""
    measured: bool = False
    last_xid: int = 0
    xid_counts: Mapping[int, int] = {}
    log_lead: Mapping[int, int] = {}
    """For each Xid, how many more the kernel log has told of than an exporter has. Negative when it lags."""
    counting: Counting = {}
    sightings: Mapping[str, list[tuple[Timestamp, str, str]]] = {}
    """For each `distinct: jobs` rule: when each job first had each kind of event here."""
    minor: int | None = None
    vbios: str | None = None
    slices: int | None = None
    """How many MIG slices it has. None unless MIG is on."""
    nvlink_peers: Sequence[str] | None = None
    nic: str | None = None


class NodeRecord(Struct, omit_defaults=True):
    name: str
    boots: Boots
    gpus: list[GpuRecord] = []
    versions: dict[str, str] = {}
    seen_events: dict[str, SeenEventIds] = msgspec.field(default_factory=dict, name="ledgers")
    """By boot id, for the last few boots."""
    recent: list[Tally] = []
    counting: Counting = {}
    names_jobs: bool = False
    schedulers: dict[str, str] = {}
    """Its name in each scheduler that manages it."""
    removed: Timestamp | None = None
    retired: list[Finding] = []
    """Its findings when it was removed, in case it is created again."""
    ports: list[PortRecord] = []
    replacements: list[Replacement] = []
    pasts: dict[str, GpuPast] = {}
    """By UUID: the GPUs that have had memory errors, or were replaced."""
    offers: Offers = Offers()
    hold: Override | None = None
    """Who held it last. It is in force only while the finding `hold` is open."""
    silence: Override | None = None
    maintenance: Override | None = None
    scheduler_maintenance: dict[str, Override] = msgspec.field(default_factory=dict, name="upkeep")
    """The maintenance that each scheduler tells of by itself."""
    released: list[tuple[str, Timestamp]] = []
    """The rule and opening time of the findings that the latest `release` was for."""
    groups: list[tuple[str, str]] = []
    """Those that have a limit of their own."""
    quiet: Timestamp | None = None
    """Since when a node that no scheduler has is known to have sent nothing."""


@dataclass(slots=True)
class DeviceList:
    """The GPUs, or the ports, in a source's latest report."""

    rows: list[int]
    time: float
    settled: bool
    """Whether the same rows again would change nothing."""


class ReportTimes:
    """When each node last reported, and through which source. In columns, so that a frame sets them all at once."""

    def __init__(self, nodes: SignalTable) -> None:
        self.time = nodes.column(lasting=True)
        self.source = nodes.column(None, object, lasting=True)

    def note(self, rows: int | Indexes, source: str | None, now: float) -> None:
        self.time.data[rows], self.source.data[rows] = now, source


@dataclass(slots=True)
class ReportedJobs:
    """What one source last said of a GPU's jobs."""

    jobs: list[Job]
    time: float


@dataclass(slots=True)
class CachedMatch:
    """What a report's GPUs came to, for as long as the same ones would come to the same."""

    digest: int
    revision: int
    time: float
    slots: list[GpuSubject]
    named: list[bool]
    words: list[ReportedJobs]
    detailed: bool
    """Its source is the one that tells of their processes."""


@dataclass(slots=True)
class XidSource:
    """The source whose Xid gauge and counts a GPU follows."""

    source: str
    shown: float
    """When it last had either."""
    gauge_absent: float | None = None
    counts_absent: float | None = None


@dataclass(eq=False, slots=True)
class ActiveFinding:
    """An open finding, with what the engine needs to follow it."""

    finding: Finding
    subject: Subject
    rule: Rule
    nodes: list[Node]
    healthy_since: float | None = None

    @property
    def silenced(self) -> bool:
        return bool(self.nodes) and all(node.record.silence for node in self.nodes)


@dataclass(eq=False, slots=True)
class Node:
    scope: ClassVar[Scope] = Scope.NODE
    key: str
    """Never changes, though the name does when a scheduler spells it otherwise."""
    row: int
    record: NodeRecord
    latest: ReportTimes
    gpus: list[GpuSubject] = field(default_factory=list)
    by_uuid: dict[str, GpuSubject] = field(default_factory=dict)
    ports: dict[str, PortSubject] = field(default_factory=dict)
    findings: dict[str, ActiveFinding] = field(default_factory=dict)
    """The open findings of the node and of all that is in it, by id."""
    facts: Facts | None = None
    """From its schedulers."""
    rebooted: float | None = None
    """When its latest reboot was noticed."""
    disputed: tuple[str, float] | None = None
    """A boot taken to be over that is the only one to report, and since when."""
    drivers: dict[str, str] = field(default_factory=dict)
    """The driver version that each source last gave."""
    listings: dict[tuple[Scope, str], DeviceList] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    """As they were sent; cleaned when shown."""
    uptime: float | None = None
    grace_owed: float = 0.0
    """The end of a grace that goes on when its maintenance is over."""
    unplaced: list[Job] = field(default_factory=list)
    """The jobs that hold GPUs here, when it cannot be told which."""
    jobs_outdated: bool = True
    routine: CachedMatch | None = None

    @property
    def reported(self) -> float | None:
        time: float = self.latest.time.data.item(self.row)
        return time if time == time else None

    @property
    def source(self) -> str | None:
        source: str | None = self.latest.source.data[self.row]
        return source

    @property
    def in_maintenance(self) -> bool:
        return self.record.maintenance is not None or bool(self.record.scheduler_maintenance)

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def present(self) -> bool:
        """False once it has left its schedulers and has not been heard from since."""
        return self.record.removed is None or (self.reported or 0) > self.record.removed

    @property
    def node(self) -> Node:
        return self


@dataclass(eq=False, slots=True)
class GpuSubject:
    scope: ClassVar[Scope] = Scope.GPU
    node: Node
    row: int
    record: GpuRecord
    jobs: list[Job] | None = None
    former_jobs: Sequence[Job] = ()
    freed: float = 0.0
    """When `former_jobs` let go of it."""
    xid_feed: XidSource | None = None
    index_told: float = 0.0
    """When it was last found at its index. A lost GPU keeps the index that a neighbour has since moved into."""
    detailed_by: str | None = None
    """The source that tells of its VBIOS, slices and processes."""
    mig: list[MigSlice] | None = None
    _processes: bytes | None = None
    words: dict[str, ReportedJobs] = field(default_factory=dict)
    """By source."""
    vouched: bool = False
    """Its schedulers know who holds it, or that nobody does."""

    @property
    def processes(self) -> list[Process] | None:
        """They are seldom shown, and take a third of the room when packed."""
        return None if self._processes is None else [Process(*one) for one in marshal.loads(self._processes)]

    @processes.setter
    def processes(self, processes: list[Process] | None) -> None:
        self._processes = None if processes is None else marshal.dumps(list(map(astuple, processes)))

    @property
    def reported(self) -> list[Job] | None:
        """The jobs that telemetry shows on it, by telemetry's names. None is unknown."""
        return [job for word in self.words.values() for job in word.jobs] if self.words else None

    @property
    def name(self) -> str:
        return self.record.identity.subject


@dataclass(eq=False, slots=True)
class PortSubject:
    scope: ClassVar[Scope] = Scope.PORT
    node: Node
    row: int
    record: PortRecord

    @property
    def name(self) -> str:
        return self.record.name


@dataclass(eq=False, slots=True)
class JobSubject:
    scope: ClassVar[Scope] = Scope.JOB
    row: int
    job: Job
    gpus: dict[GpuSubject, None] = field(default_factory=dict)
    ranks: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each signal that is measured by rank, the standing values, the slowest rank first."""

    @property
    def name(self) -> str:
        return self.job.id


Device = GpuSubject | PortSubject
Subject = Node | GpuSubject | PortSubject | JobSubject


def nodes_of(subject: Subject) -> list[Node]:
    if isinstance(subject, JobSubject):
        return list(dict.fromkeys(gpu.node for gpu in subject.gpus))
    return [subject.node]


def gpus_of(subject: Subject) -> list[GpuSubject]:
    if isinstance(subject, GpuSubject):
        return [subject]
    return list(subject.gpus if isinstance(subject, JobSubject) else subject.node.gpus)


def jobs_of(subject: Subject) -> list[Job]:
    if isinstance(subject, JobSubject):
        return [subject.job]
    jobs = [job for gpu in gpus_of(subject) for job in gpu.jobs or ()]
    return list({job.id: job for job in jobs + (subject.unplaced if isinstance(subject, Node) else [])}.values())


def facts_of(subject: Subject) -> Facts:
    """A job goes by its first node."""
    node = next(iter(nodes_of(subject)), None)
    known = node.facts if node and node.facts else Facts(node.name if node else "")
    return Facts(
        known.node,
        known.labels,
        known.partitions,
        known.features,
        models=tuple(model for gpu in gpus_of(subject) if (model := gpu.record.identity.model)),
        teams=tuple(job.team for job in jobs_of(subject) if job.team),
    )


GpuSlot = GpuSubject
JobSlot = JobSubject
