"""A slice of a recording, as the core saw it.

A real core takes the recording in, and its values are read at each interval. So several sources, queries, schedulers'
jobs and exporters' Xid gauges come out as one value for each signal, one list of jobs for each GPU, and plain events.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from healthguard.catalogue import kind_of
from healthguard.core import inputs
from healthguard.core.core import Core
from healthguard.core.decision import JudgedEvent
from healthguard.core.options import CoreOptions
from healthguard.core.queries.offline import SubjectCopy
from healthguard.features.recording import schema as lines
from healthguard.features.recording.playback import Played, apply_recorded, play_back
from healthguard.model.commands import Command
from healthguard.model.errors import UserError
from healthguard.model.events import Effect
from healthguard.model.findings import Finding
from healthguard.model.hosts import HostSet
from healthguard.model.report import Event, Job, Report
from healthguard.model.selector import Facts
from healthguard.model.signals import DERIVED_FROM, Scope, is_measured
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
"""The name of the series that says whether a node reports, or whether a GPU or port is listed."""
_STATE_LINES = (lines.HeaderLine, lines.NodesReadLine, lines.NodesUnreadLine, lines.JobsLine, lines.JobsUnreadLine)
"""These stay true until they change, so they are played from before the slice too."""


def lead_times(rules: Iterable[Rule], timing: TimingOptions) -> tuple[dict[tuple[Scope, str], float], float]:
    """How far back these rules look: for each signal, and for events."""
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


@dataclass(eq=False)
class SubjectHistory:
    subject: SubjectCopy
    """As it was when it was last seen."""
    series: dict[str, dict[int, float]] = field(default_factory=dict)
    """By signal and step."""
    jobs: list[tuple[int, Sequence[Job] | None]] = field(default_factory=lambda: [(0, None)])
    """For a GPU: each change of its jobs, with its step."""


@dataclass
class RecordedEvent:
    time: float
    node: str
    """The node's key."""
    event: Event
    gpu: SubjectHistory | None = None
    versions: dict[str, str] = field(default_factory=dict)


class RecordingSlice:
    """Owns the values, jobs and events of the chosen nodes and time. Call `take`, and then give it to `extract`."""

    def __init__(
        self,
        policy: Policy,
        rules: Sequence[Rule],
        options: CoreOptions,
        span: tuple[float, float],
        nodes: HostSet | None,
    ) -> None:
        self.policy, self.rules, self.timing, self._hosts = policy, rules, options.timing, nodes
        self._lead_times, lead = lead_times(rules, options.timing)
        self.start, self.end = span
        self.wanted_from = self.start - min(lead, MAX_STEPS * self.timing.interval / 2)
        self.every = max(1, round(60 / self.timing.interval))
        """About how many steps make a minute. The test's time 0 is a multiple of that many steps."""
        self.origin = math.inf
        self.steps = 0
        self.histories: dict[tuple[Scope, str, str | int], SubjectHistory] = {}
        """By scope, node key, and the GPU's row or the port's or job's name."""
        self.events: list[RecordedEvent] = []
        self.findings: dict[str, Finding] = {}
        self.left_out: set[str] = set()
        """What happened in the slice that a test cannot express."""
        self.first_versions: dict[str, dict[str, str]] = {}
        """By node key."""
        self._core = Core(policy, CoreOptions(options.timing._replace(offline=True)), 0.0)
        self._boots_and_drivers: dict[str, tuple[float | None, str | None]] = {}
        self._first: float | None = None
        self._last = 0.0
        self._samples = 0

    def take(self, entries: Iterable[lines.RecordingEntry]) -> None:
        """Raises UserError."""
        for time, played in play_back(self._wanted(entries), self.policy.registry):
            self._feed(played, time)
        first, last = self._first, self._last
        if first is None:
            raise UserError("the recording is empty")
        if last < self.start or self.origin == math.inf:
            reach = f"; it ends at {iso_time(last)}" if last < self.start else ""
            reach += f"; it starts at {iso_time(first)}" if first > self.end else ""
            raise UserError(f"the recording has no report of those nodes at that time{reach}")
        self.start, self.end = max(self.start, self.origin), min(self.end, last)
        self._run_until(self.end + self.timing.interval)
        # A reboot or a new driver goes before the faults of the report that showed it.
        self.events.sort(key=lambda one: (one.time, one.event.kind not in ("reboot", "versions")))

    def facts(self, key: str) -> Facts:
        return self._core.queries.node(key, self.end).facts

    def _wanted(self, entries: Iterable[lines.RecordingEntry]) -> Iterator[lines.RecordingEntry]:
        for entry in entries:
            assert entry.time is not None
            self._first, self._last = entry.time if self._first is None else self._first, entry.time
            if entry.time > self.end:
                return
            if self._wants(entry):
                yield entry

    def _wants(self, entry: lines.RecordingEntry) -> bool:
        if isinstance(entry, lines.ListedLine | lines.UnlistedLine):
            return self._hosts is None or entry.name in self._hosts
        if isinstance(entry, _STATE_LINES):
            return True
        mine = not isinstance(entry, Report) or self._hosts is None or entry.node in self._hosts
        return mine and (entry.time or 0) >= self.wanted_from

    def _feed(self, played: Played, now: float) -> None:
        queries = self._core.queries
        if isinstance(played, Report) and self.origin == math.inf:
            self.origin = now - now % (self.every * self.timing.interval)
        self._run_until(now)
        apply_recorded(self._core, played, now)
        match played:
            case Report():
                self._note_reboot_or_driver(played.node, now)
            case inputs.NodesListed():
                for view in played.views:
                    self._note_reboot_or_driver(view.name, now)
            case inputs.RecordingGap():
                self.left_out.add("a gap in the recording")
            case inputs.NodeReleased() if queries.node_key(played.node):
                self.left_out.add("a release")
            case inputs.FindingEnded() if queries.node_key(played.node):
                self.left_out.add("the end of a finding that marks showed")
            case inputs.RunCommand() if queries.node_key(played.request.nodes or ""):
                self.left_out.add("a release" if played.command is Command.RELEASE else "maintenance")
        if queries.node_count > MAX_NODES:
            raise UserError(f"a test is made of up to {MAX_NODES} nodes; choose them with --nodes")

    def _note_reboot_or_driver(self, name: str, now: float) -> None:
        if (key := self._core.queries.node_key(name)) is None:
            return
        rebooted, versions = self._core.queries.offline.reboot_and_versions(key)
        if versions:
            self.first_versions.setdefault(key, versions)
        rebooted_before, driver = self._boots_and_drivers.get(key, (None, None))
        self._boots_and_drivers[key] = rebooted, versions.get("driver")
        new_driver = driver not in (None, versions.get("driver"))
        if (rebooted != rebooted_before or new_driver) and now >= self.origin:
            kind = "reboot" if rebooted != rebooted_before else "versions"
            self.events.append(RecordedEvent(now, key, Event(kind), versions=versions if new_driver else {}))

    def _note_event(self, judged: JudgedEvent) -> None:
        if len(self.events) >= MAX_EVENTS:
            raise UserError(f"that stretch has over {MAX_EVENTS:,} events; choose fewer nodes or a shorter time")
        event, effect = judged.event, kind_of(judged.event.kind).effect
        gpu = None if judged.gpu_row is None else self.histories.get((Scope.GPU, judged.key, judged.gpu_row))
        if judged.new > 0 and (effect in (Effect.FAULT, Effect.DRIVER_RELOAD) or (effect is Effect.GPU_RESET and gpu)):
            count = judged.new if effect is Effect.FAULT else 1
            plain = Event(event.kind, code=event.code, text=event.text, count=count)
            self.events.append(RecordedEvent(judged.time, judged.key, plain, gpu))

    def _run_until(self, time: float) -> None:
        while (now := self.origin + self.steps * self.timing.interval) < time:
            if time - self.origin > MAX_STEPS * self.timing.interval:
                raise UserError("that is too long for one test; choose a shorter time with --from and --to")
            if self._samples >= MAX_SAMPLES:
                raise UserError("that is too much for one test; choose fewer nodes, a shorter time, or a --rule")
            decision = self._core.step(now)
            self.findings |= {finding.id: finding for finding in decision.findings}
            self._sample(now)
            for event in decision.events:
                self._note_event(event)
            self.steps += 1

    def _sample(self, now: float) -> None:
        since, names = now - self.timing.interval, dict[Scope, list[str]]()
        for (scope, name), lead in self._lead_times.items():
            if now >= self.start - lead:
                names.setdefault(scope, []).append(name)
        for scope, subjects in self._core.queries.offline.fleet(since, names).items():
            for subject in subjects:
                place = subject.info.row if scope is Scope.GPU else "" if scope is Scope.NODE else subject.name
                if (history := self.histories.get((scope, subject.key, place))) is None:
                    history = self.histories[scope, subject.key, place] = SubjectHistory(subject)
                history.subject = subject
                for name, value in subject.signals.items():
                    history.series.setdefault(name, {})[self.steps] = value
                is_listed = scope in (Scope.GPU, Scope.PORT) and not subject.missing
                if is_listed or (subject.reported or 0) > since:
                    history.series.setdefault(PRESENT, {})[self.steps] = 1
                self._samples += len(subject.signals) + is_listed
                if history.jobs[-1][1] != subject.jobs:
                    history.jobs.append((self.steps, subject.jobs))
