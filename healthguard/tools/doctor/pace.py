"""Checks that values arrive often enough for the rules' windows and for `stale_after`."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from healthguard.adapters.sources.base import SourceSettings
from healthguard.model.checkup import DoctorProblem, Level
from healthguard.model.signals import Scope
from healthguard.model.text import format_duration
from healthguard.policy.expressions import Window, inputs
from healthguard.tools.doctor.snapshot import FleetSnapshot

_SAMPLES = 2
"""A window, and `stale_after`, must be long enough for this many samples."""
_JITTER = 0.98


class _Pace(NamedTuple):
    seconds: float
    what: str
    setting: str
    signals: set[tuple[Scope, str]] | None
    """The signals that arrive at this pace. None means all."""
    lag: float = 0.0
    nodes: tuple[str, ...] = ()


def _signals(snapshot: FleetSnapshot, source: str) -> set[tuple[Scope, str]]:
    found: set[tuple[Scope, str]] = set()
    for report in (one.report for one in snapshot.collected.heard if one.source == source):
        groups = {
            Scope.NODE: [report.signals],
            Scope.GPU: [gpu.signals for gpu in report.gpus or ()],
            Scope.PORT: [port.signals for port in report.ports or ()],
            Scope.JOB: list(report.job_signals.values()),
        }
        found.update((scope, name) for scope, group in groups.items() for name in set().union(*group))
    return found


def _paces(snapshot: FleetSnapshot, sources: Mapping[str, SourceSettings]) -> Iterator[_Pace]:
    collected, step = snapshot.collected, snapshot.config.file.interval
    yield _Pace(step, "the controller samples windows", "`interval`", None)
    for name, settings in sources.items():
        signals, poll = _signals(snapshot, name), settings.interval or step
        lag = settings.lag
        for job, seconds in collected.scrapes.get(name, {}).items():
            if seconds > poll:
                yield _Pace(seconds, f"{name} scrapes the job '{job}'", "its scrape_interval", signals or None, lag)
        if poll > step:
            signals = signals | collected.queried.get(name, set())
            yield _Pace(poll, f"{name} is polled", "its `interval`", signals, lag)
    for source in sorted({sender.source for sender in collected.senders}):
        gaps = {one.node: one.gap for one in collected.senders if one.source == source and one.gap and one.gap > step}
        if gaps:
            slowest, name = max(gaps.values()), source or "posted reports"
            nodes = tuple(sorted(node for node, gap in gaps.items() if gap > 0.75 * slowest))
            seconds = round(slowest, 0 if slowest > 10 else 2)
            yield _Pace(seconds, f"{name} reports", "its `--interval`", _signals(snapshot, name) or None, nodes=nodes)


def check_pace(snapshot: FleetSnapshot, sources: Mapping[str, SourceSettings]) -> list[DoctorProblem]:
    problems, stale_after = [], snapshot.config.file.stale_after
    for pace in _paces(snapshot, sources):
        every, least = f"{pace.what} every {format_duration(pace.seconds)}", _SAMPLES * pace.seconds
        if stale_after - pace.lag < _JITTER * least:
            lapses = stale_after - pace.lag <= pace.seconds
            fate = "values expire between two samples, and `for` starts again" if lapses else "one miss expires them"
            summary = f"`stale_after` is {format_duration(stale_after)}, and {every}: {fate}"
            fix = f"set `stale_after` to {format_duration(3 * pace.seconds + pace.lag)}, or shorten {pace.setting}"
            level = Level.ERROR if lapses else Level.WARNING
            problems.append(DoctorProblem(level, "pace.stale_after", summary, fix, pace.nodes))
        short = {
            (rule.name, str(window)): None
            for rule in snapshot.policy.rules
            for window in (inputs(rule.when, optional=True) if rule.when else ())
            if isinstance(window, Window)
            and window.seconds < _JITTER * least
            and (pace.signals is None or (window.signal.scope, window.signal.name) in pace.signals)
        }
        if short:
            summary = f"{every}, so these windows hold fewer than {_SAMPLES} samples"
            fix = f"make them {format_duration(least)} or longer, or shorten {pace.setting}"
            rules, windows = (tuple(dict.fromkeys(column)) for column in zip(*short, strict=True))
            problems.append(DoctorProblem(Level.WARNING, "pace.window", summary, fix, pace.nodes, rules, windows))
    return problems
