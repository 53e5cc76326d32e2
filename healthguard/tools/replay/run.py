"""Drives the core through a history. The fleet is the nodes seen so far, and nothing is in a scheduler's way."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from healthguard.core.core import Core
from healthguard.core.options import CoreOptions, PlannerOptions
from healthguard.core.playback import play as play_note
from healthguard.model.errors import InputError, Problem
from healthguard.model.frames import Frame, Moment
from healthguard.model.recording import Entry
from healthguard.model.report import Report
from healthguard.policy.rules import Policy
from healthguard.tools.replay.assumed_repairs import AssumedRepairs
from healthguard.tools.replay.caveats import assumptions
from healthguard.tools.replay.coverage import Coverage
from healthguard.tools.replay.distributions import Distributions
from healthguard.tools.replay.early_warnings import EarlyWarnings
from healthguard.tools.replay.options import ReplayOptions
from healthguard.tools.replay.result import Result
from healthguard.tools.replay.scores import Scores, gpu_count

JUDGE_EVERY = 1.0
"""Reports closer together than this have their signals judged together. Events never wait."""
LATEST = 1e11
DEFAULT_TERMS = ReplayOptions()


class Replay:
    def __init__(
        self, policy: Policy, options: CoreOptions, start: float, terms: ReplayOptions = DEFAULT_TERMS
    ) -> None:
        self._options, self._terms = options, terms
        limits = PlannerOptions(options.planner.cluster, max_out=options.planner.max_out)
        timing = options.timing._replace(offline=True)
        self._core = Core(
            policy, CoreOptions(timing, limits, options.resolve_after, incidents=options.incidents), start
        )
        engine = self._core.engine
        engine.expect_frames()
        self._start = self.now = start
        self._judged = -math.inf
        self._reports = self._samples = 0
        self._scores = Scores(self._core, terms.night, start)
        self._foresight = EarlyWarnings(engine, self._scores)
        self._repairs = AssumedRepairs(engine, terms.repair_after)
        self._coverage = Coverage(engine)
        self._distributions = Distributions(engine, start) if terms.distributions else None

    def feed(self, moment: Moment | Entry, time: float) -> None:
        self._run_until(time)
        if isinstance(moment, Frame):
            self._core.engine.ingest_frame(moment, time)
            self._samples += moment.values.size
        elif isinstance(moment, Report):
            self._core.engine.ingest(moment, time)
            self._reports += 1
        else:
            play_note(self._core, moment, time)

    def _run_until(self, time: float) -> None:
        if time <= self.now:
            return
        self._decide(self.now, judge=self.now - self._judged >= JUDGE_EVERY)
        if self._core.engine.has_news and time - self._judged >= JUDGE_EVERY:
            self._decide(self.now)
        while (deadline := min(self._core.next_deadline(), self._repairs.next_deadline())) < time:
            self._decide(max(deadline, self.now))
        self.now = time

    def _decide(self, now: float, judge: bool = True) -> None:
        self._repairs.advance(now)
        decision = self._core.step(now, judge)
        self._scores.take(decision, now)
        if decision.findings:
            self._foresight.take(decision.findings)
            self._repairs.take(decision.findings)
        if judge:
            self._judged = now
            sampling = self._distributions if self._distributions and now >= self._distributions.due else None
            if sampling or now >= self._coverage.due:
                self._coverage.look(now)
            if sampling:
                sampling.sample(self._coverage.unseen, now)

    def finish(self) -> Result:
        self._decide(self.now)
        self._coverage.look(self.now)
        engine, scores = self._core.engine, self._scores
        scores.findings |= {one.finding.id: one.finding for one in engine.findings if one.finding.id in scores.findings}
        totals, limit = scores.finish(self.now)
        for rule in engine.policy.rules:
            self._coverage.grade(rule, scores.rules[rule.name])
        nodes = engine.fleet.nodes.values()
        saw_xids = self._foresight.saw_events or any(
            gpu.xid_feed and gpu.xid_feed.gauge_absent is None for node in nodes for gpu in node.gpus
        )
        return Result(
            findings=sorted(scores.findings.values(), key=lambda finding: finding.opened),
            out=scores.spells,
            totals=totals,
            nodes=len(nodes),
            reports=self._reports,
            start=self._start,
            to=self.now,
            gpus=sum(map(gpu_count, nodes)),
            samples=self._samples,
            rules=list(scores.rules.values()),
            limit=limit,
            fatal_xids=self._foresight.xids,
            assumptions=assumptions(
                engine.policy, self._options, self._terms, saw_xids, any(node.facts for node in nodes)
            ),
            thresholds=self._distributions.finish() if self._distributions else [],
            omitted=dict(scores.omitted),
        )


def in_order(recording: Iterable[tuple[int, Entry]], file: str) -> Iterator[Entry]:
    """`recording` has each report with its line number. Raises InputError."""
    latest = None
    for line, report in recording:
        if report.time is None:
            raise InputError(Problem(file, line, "a recorded report needs `time`, in seconds since the epoch"))
        if not 0 <= report.time < LATEST:
            raise InputError(Problem(file, line, f"`time` is {report.time:.0f}; give it in seconds since the epoch"))
        if latest is not None and report.time < latest:
            cause = f"`time` goes back from {latest} to {report.time}; sort the recording by time"
            raise InputError(Problem(file, line, cause))
        latest = report.time
        yield report
    if latest is None:
        raise InputError(Problem(file, None, "the recording holds no reports"))


def play(
    moments: Iterable[Moment | Entry],
    policies: Sequence[Policy],
    options: CoreOptions,
    terms: ReplayOptions = DEFAULT_TERMS,
) -> list[Result]:
    """One pass over a history, with a result for each policy, or none if it is empty.

    Only the first policy's thresholds are sampled.
    """
    runs: list[Replay] = []
    plain = replace(terms, distributions=False)
    for moment in moments:
        assert moment.time is not None
        if not runs:
            runs = [Replay(one, options, moment.time, plain if n else terms) for n, one in enumerate(policies)]
        for run in runs:
            run.feed(moment, moment.time)
    return [run.finish() for run in runs]


def replay(
    recording: Iterable[tuple[int, Entry]],
    file: str,
    policy: Policy,
    options: CoreOptions,
    terms: ReplayOptions = DEFAULT_TERMS,
) -> Result:
    """`recording` has each report with its line number. Raises InputError."""
    return play(in_order(recording, file), [policy], options, terms)[0]
