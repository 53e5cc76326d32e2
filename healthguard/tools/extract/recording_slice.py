"""A stretch of a recording, as the engine saw it.

The real engine takes the recording in, and its tables are read at each step. So several sources, queries, schedulers'
jobs and exporters' Xid gauges come out as one value for each signal, one list of jobs for each GPU, and plain events.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from healthguard.catalogue import kind_of
from healthguard.core.core import Core
from healthguard.core.fleet.fleet import subjects_in
from healthguard.core.fleet.subjects import GpuSubject, Node, PortSubject, Subject
from healthguard.core.options import CoreOptions
from healthguard.core.playback import play
from healthguard.core.rules.ingest.identity import identity_of
from healthguard.model import recording as lines
from healthguard.model.errors import UserError
from healthguard.model.events import Effect
from healthguard.model.findings import Finding
from healthguard.model.hosts import HostSet
from healthguard.model.report import Event, Job, Report
from healthguard.model.samples import is_measured
from healthguard.model.signals import DERIVED_FROM, Scope
from healthguard.model.text import iso_time
from healthguard.model.timing import TimingOptions
from healthguard.policy.expressions import Window
from healthguard.policy.rules import Policy, Rule

MAX_STEPS = 90_000
MAX_SAMPLES = 3_000_000
MAX_NODES = 64
MAX_EVENTS = 20_000
MARGIN = 120.0
PRESENT = "<present>"
"""Among a subject's series: whether a node reports, or a part is listed."""
_REPAIRS = (Effect.GPU_RESET, Effect.DRIVER_RELOAD)


def leads(rules: Iterable[Rule], timing: TimingOptions) -> tuple[dict[tuple[Scope, str], float], float]:
    """How long before a moment each signal, and how long events, can bear on what these rules find then."""
    signals: dict[tuple[Scope, str], float] = {}
    events = timing.boot_grace + MARGIN
    for rule in rules:
        within = (rule.events.within or 0) if rule.events else 0
        events = max(events, within + MARGIN)
        for read in rule.reads:
            signal = read.signal
            lead = rule.for_duration + within + (read.seconds if isinstance(read, Window) else 0) + MARGIN
            events = max(events, lead + (timing.stale_after if signal.name == "silent" else 0))
            for name in (signal.name,) if is_measured(signal) else DERIVED_FROM.get((signal.scope, signal.name), ()):
                signals[signal.scope, name] = max(lead, signals.get((signal.scope, name), 0))
    return signals, events


@dataclass
class RecordedEvent:
    time: float
    node: Node
    event: Event
    gpu: GpuSubject | None = None
    versions: dict[str, str] = field(default_factory=dict)


class RecordingSlice:
    def __init__(
        self,
        policy: Policy,
        rules: Sequence[Rule],
        options: CoreOptions,
        span: tuple[float, float],
        nodes: HostSet | None,
    ) -> None:
        self.policy, self.rules, self.timing, self._hosts = policy, rules, options.timing, nodes
        self._leads, lead = leads(rules, options.timing)
        self.start, self.end = span
        self.wanted_from = self.start - min(lead, MAX_STEPS * self.timing.interval / 2)
        self.every = max(1, round(60 / self.timing.interval))
        """Steps to a minute, roughly. Time 0 is a multiple of that many."""
        self.origin = math.inf
        self.steps = 0
        self.series: dict[Subject, dict[str, dict[int, float]]] = {}
        self.jobs: dict[GpuSubject, list[tuple[int, Sequence[Job] | None]]] = {}
        """Each change, with its step."""
        self.events: list[RecordedEvent] = []
        self.findings: dict[str, Finding] = {}
        self.left_out: set[str] = set()
        """What happened, and a test cannot say."""
        self.first_versions: dict[Node, dict[str, str]] = {}
        self._core = Core(policy, CoreOptions(options.timing._replace(offline=True)), 0.0)
        self._core.engine.watch_faults(self._fault)
        self._known: dict[Node, tuple[float | None, str | None]] = {}
        self._repairs: set[tuple[Node, str | None, str | int]] = set()
        self._samples = 0

    def take(self, entries: Iterable[lines.Entry]) -> None:
        """Raises UserError."""
        first = last = None
        for entry in entries:
            assert entry.time is not None
            first, last = entry.time if first is None else first, entry.time
            if entry.time > self.end:
                break
            if self._wants(entry):
                self._feed(entry, entry.time)
        if first is None or last is None:
            raise UserError("the recording is empty")
        if last < self.start or self.origin == math.inf:
            reach = f"; it ends at {iso_time(last)}" if last < self.start else ""
            reach += f"; it starts at {iso_time(first)}" if first > self.end else ""
            raise UserError(f"the recording has no report of those nodes at that time{reach}")
        self.start, self.end = max(self.start, self.origin), min(self.end, last)
        self._run_until(self.end + self.timing.interval)

    def _wants(self, entry: lines.Entry) -> bool:
        if isinstance(entry, lines.Listed | lines.Unlisted):
            return self._hosts is None or entry.name in self._hosts
        if isinstance(entry, lines.Header | lines.Held | lines.JobsUnread):
            return True
        mine = not isinstance(entry, Report) or self._hosts is None or entry.node in self._hosts
        return mine and (entry.time or 0) >= self.wanted_from

    def _feed(self, entry: lines.Entry, now: float) -> None:
        engine = self._core.engine
        if isinstance(entry, Report) and self.origin == math.inf:
            self.origin = now - now % (self.every * self.timing.interval)
        self._run_until(now)
        if isinstance(entry, Report):
            node = engine.ingest(entry, now)
            self._notice(node, now)
            self._take_repairs(node, entry, now)
        else:
            play(self._core, entry, now)
            if isinstance(entry, lines.Listed) and (listed := engine.fleet.find(entry.name)):
                self._notice(listed, now)
            elif isinstance(entry, lines.Gap):
                self.left_out.add("a gap in the recording")
            elif isinstance(entry, lines.Released | lines.Maintained) and any(map(engine.fleet.find, entry.nodes)):
                self.left_out.add("a release" if isinstance(entry, lines.Released) else "maintenance")
        if len(engine.fleet.nodes) > MAX_NODES:
            raise UserError(f"a test is made of up to {MAX_NODES} nodes; choose them with --nodes")

    def _notice(self, node: Node, now: float) -> None:
        """A reboot or a new driver. It goes before the faults of the report that showed it."""
        versions = dict(node.record.versions)
        if versions:
            self.first_versions.setdefault(node, versions)
        rebooted, driver = self._known.get(node, (None, None))
        self._known[node] = node.rebooted, versions.get("driver")
        changed = driver not in (None, versions.get("driver"))
        if (node.rebooted != rebooted or changed) and now >= self.origin:
            place = len(self.events)
            while place and self.events[place - 1].time == now:
                place -= 1
            kind = "reboot" if node.rebooted != rebooted else "versions"
            self.events.insert(place, RecordedEvent(now, node, Event(kind), versions=versions if changed else {}))

    def _take_repairs(self, node: Node, report: Report, now: float) -> None:
        for event in report.events:
            effect = kind_of(event.kind).effect
            if effect not in _REPAIRS or event.boot_id not in (None, report.boot_id):
                continue
            if event.id is not None:
                if (node, report.boot_id, event.id) in self._repairs:
                    continue
                self._repairs.add((node, report.boot_id, event.id))
            gpu = self._core.engine.identities.named(node, identity_of(event.uuid, event.index, event.pci), now)
            if gpu or effect is not Effect.GPU_RESET:
                self._fault(node, gpu, event, 1, now)

    def _fault(self, node: Node, gpu: GpuSubject | None, event: Event, new: int, now: float) -> None:
        if len(self.events) >= MAX_EVENTS:
            raise UserError(f"that stretch has over {MAX_EVENTS:,} events; choose fewer nodes or a shorter time")
        if new > 0:
            self.events.append(
                RecordedEvent(now, node, Event(event.kind, code=event.code, text=event.text, count=new), gpu)
            )

    def _run_until(self, time: float) -> None:
        while (now := self.origin + self.steps * self.timing.interval) < time:
            if time - self.origin > MAX_STEPS * self.timing.interval:
                raise UserError("that is too long for one test; choose a shorter time with --from and --to")
            if self._samples >= MAX_SAMPLES:
                raise UserError("that is too much for one test; choose fewer nodes, a shorter time, or a --rule")
            self.findings |= {finding.id: finding for finding in self._core.step(now).findings}
            self._sample(now)
            self.steps += 1

    def _sample(self, now: float) -> None:
        fleet, since = self._core.engine.fleet, now - self.timing.interval
        subjects = [*(part for node in fleet.nodes.values() for part in subjects_in(node)), *fleet.jobs.values()]
        names = [key for key, lead in self._leads.items() if now >= self.start - lead]
        for subject in subjects:
            table, kept = fleet.tables[subject.scope], self.series.setdefault(subject, {})
            for scope, name in names:
                series = table.series.get(name) if scope is subject.scope else None
                if series and series.stamp.data[subject.row] > since:
                    kept.setdefault(name, {})[self.steps] = float(series.value.data[subject.row])
                    self._samples += 1
            if isinstance(subject, Node) and (subject.reported or 0) > since:
                kept.setdefault(PRESENT, {})[self.steps] = 1
            elif isinstance(subject, GpuSubject | PortSubject) and subject.record.missing is None:
                kept.setdefault(PRESENT, {})[self.steps] = 1
                self._samples += 1
            if isinstance(subject, GpuSubject):
                changes = self.jobs.setdefault(subject, [(0, None)])
                if changes[-1][1] != subject.jobs:
                    changes.append((self.steps, subject.jobs))
