"""What a policy would have done: the real engine, planner and incidents over a recording, on its clock.

The fleet is the nodes seen so far, nothing is in a scheduler's way, and a new boot id counts at once as a repair.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

from msgspec import Struct, field

from healthguard.core.core import Core, Options
from healthguard.core.playback import play
from healthguard.model.errors import InputError, Problem
from healthguard.model.findings import Finding, Severity
from healthguard.model.recording import Entry
from healthguard.model.report import Report
from healthguard.planner.planner import Terms
from healthguard.policy.rules import Policy

JUDGE_EVERY = 1.0
"""Reports closer together than this have their signals judged together. Events never wait."""
LATEST = 1e11


class Spell(Struct):
    """One node's time out of service."""

    node: str
    start: float = field(name="from")
    to: float | None = None


class Totals(Struct):
    pages: int
    tickets: int
    gpu_hours_out: float
    peak_nodes_out: int


class Result(Struct):
    findings: list[Finding]
    out: list[Spell]
    totals: Totals
    nodes: int
    reports: int
    start: float = field(name="from")
    to: float


class Replay:
    def __init__(self, policy: Policy, options: Options, start: float) -> None:
        terms = Terms(options.terms.cluster, max_out=options.terms.max_out)
        timing = replace(options.timing, soak=None)
        self._core = Core(policy, Options(timing, terms, options.resolve_after, incidents=options.incidents), start)
        self._start = self.now = start
        self._judged = -math.inf
        self._reports = self._peak = 0
        self._findings: dict[str, Finding] = {}
        self._spells: list[tuple[str, Spell]] = []
        self._open: dict[str, Spell] = {}

    def feed(self, report: Entry, time: float) -> None:
        if time > self.now:
            self._decide(self.now, judge=self.now - self._judged >= JUDGE_EVERY)
            if self._core.engine.has_news and time - self._judged >= JUDGE_EVERY:
                self._decide(self.now)
            while (deadline := self._core.next_deadline()) < time:
                self._decide(max(deadline, self.now))
            self.now = time
        if not isinstance(report, Report):
            play(self._core, report, time)
            return
        self._core.engine.ingest(report, time)
        self._reports += 1

    def _decide(self, now: float, judge: bool = True) -> None:
        decision = self._core.decide(now, judge)
        self._core.discard_changes()
        if judge:
            self._judged = now
        self._findings |= {finding.id: finding for finding in decision.findings}
        for move in decision.moves:
            if move.action.out and move.key not in self._open:
                self._open[move.key] = Spell(move.node, now)
                self._spells.append((move.key, self._open[move.key]))
            elif not move.action.out and move.key in self._open:
                self._open.pop(move.key).to = now
        self._peak = max(self._peak, len(self._open))

    def finish(self) -> Result:
        self._decide(self.now)
        nodes, raised = self._core.engine.fleet.nodes, self._core.desk.raised
        seconds = sum(
            ((self.now if spell.to is None else spell.to) - spell.start)
            * (sum(gpu.record.listed for gpu in nodes[key].gpus) or len(nodes[key].gpus))
            for key, spell in self._spells
        )
        return Result(
            sorted(self._findings.values(), key=lambda finding: finding.opened),
            [spell for _, spell in self._spells],
            Totals(raised[Severity.PAGE], raised[Severity.TICKET], round(seconds / 3600, 6), self._peak),
            len(nodes),
            self._reports,
            self._start,
            self.now,
        )


def replay(recording: Iterable[tuple[int, Entry]], file: str, policy: Policy, options: Options) -> Result:
    """`recording` has each report with its line number. Raises InputError."""
    run = None
    for line, report in recording:
        if report.time is None:
            raise InputError(Problem(file, line, "a recorded report needs `time`, in seconds since the epoch"))
        if not 0 <= report.time < LATEST:
            raise InputError(Problem(file, line, f"`time` is {report.time:.0f}; give it in seconds since the epoch"))
        run = run or Replay(policy, options, report.time)
        if report.time < run.now:
            cause = f"`time` goes back from {run.now} to {report.time}; sort the recording by time"
            raise InputError(Problem(file, line, cause))
        run.feed(report, report.time)
    if run is None:
        raise InputError(Problem(file, None, "the recording holds no reports"))
    return run.finish()
