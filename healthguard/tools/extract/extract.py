"""Turns a slice of a recording into a policy test.

The expectations come from running the test that is written, so it passes as it is. The test has the lowest resolution
that still gives the same findings as the recording.
"""

import io
import math
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct, field
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from healthguard.core.options import CoreOptions
from healthguard.model.errors import UserError
from healthguard.model.findings import SYSTEM_RULES, Action, Finding
from healthguard.model.hosts import fold
from healthguard.model.signals import Registry, Scope
from healthguard.model.text import format_exact_duration, one_line
from healthguard.tools.extract.recording_slice import RecordingSlice
from healthguard.tools.extract.writer import PolicyTestWriter, Resolution, Section, given
from healthguard.tools.policy_test.fixture import Fixture
from healthguard.tools.policy_test.runner import PolicyTestRunner, options_for
from healthguard.tools.policy_test.sections import SuiteSection
from healthguard.yamlconf.loader import load_document

WIDTH = 116


class Extract(Struct):
    yaml: str
    start: float = field(name="from")
    to: float
    lead_in_seconds: float
    step_seconds: float
    findings: int
    warnings: list[str]


def extract(recording: RecordingSlice, name: str, policies: Sequence[str] = ()) -> Extract:
    """Call `recording.take` first. `policies` becomes the test file's key of that name. Raises UserError."""
    recorded = _opened(recording.findings.values(), recording)
    for resolution in dict.fromkeys([Resolution(recording.every, 3), Resolution(1, 4), Resolution(1, 17)]):
        suite, case = _draft(recording, resolution, name, policies)
        runner = _runner_for(suite, recording)
        runner.run_to(runner.fixture.end)
        if (played := _opened(runner.findings.values(), recording)) == recorded:
            break
    warnings = [f"a test cannot hold {what}, which this stretch has" for what in sorted(recording.left_out)]
    warnings += [f"the recording has {one}, and the test does not" for one in sorted(recorded - played)]
    warnings += [f"the test has {one}, and the recording does not" for one in sorted(played - recorded)]
    if not played:
        warnings.append(
            "nothing is found in this stretch, so the test only shows that the policy stays quiet; "
            "a finding that compares nodes needs the others in --nodes too"
        )
    case["expect"] = [{"at": format_exact_duration(time), "findings": []} for time in _moments(runner, recording)]
    # Rules that stayed quiet are listed only if the user chose the rules, or if no rule fired at all.
    fired = {finding.rule for finding in runner.findings.values()}
    quiet = [rule.name for rule in recording.rules if rule.name not in fired] if "rules" in case or not fired else []
    case["expect"] = _expectations(_runner_for(suite, recording, quiet), recording, quiet)
    lead_in, step = recording.start - recording.origin, runner.fixture.case.step
    head = "# Made by `healthguard policy extract`.\n"
    head += (
        f"# The first {format_exact_duration(round(lead_in))} only fill windows and timers.\n" if lead_in >= 1 else ""
    )
    return Extract(head + _dump(suite), recording.start, recording.end, lead_in, step, len(played), warnings)


def _draft(
    recording: RecordingSlice, resolution: Resolution, name: str, policies: Sequence[str]
) -> tuple[Section, Section]:
    timing, writer, builtin = recording.timing, PolicyTestWriter(recording, resolution), Registry()
    settings = {
        key: format_exact_duration(getattr(timing, key) or 0)
        for key in ("interval", "boot_grace", "stale_after", "soak")
    }
    own = [
        {"name": signal.name, "scope": str(scope), "unit": str(signal.unit)}
        for scope in Scope
        for signal in recording.policy.registry.of(scope)
        if not builtin.find(scope, signal.name)
    ]
    some = len(recording.rules) < len(recording.policy.rules)
    end = math.ceil((recording.end - recording.origin) / writer.step) * writer.step
    case = given(
        name=one_line(name, 500),
        start=round(recording.origin) if recording.origin.is_integer() else recording.origin,
        step=format_exact_duration(writer.step),
        rules=[rule.name for rule in recording.rules] if some else None,
        **writer.sections(),
        expect=[{"at": format_exact_duration(end), "findings": []}],
    )
    # The limit is a share of a fleet that the test does not have.
    suite = given(version=1, policies=list(policies), signals=own, settings=settings | {"max_out": "100%"})
    return suite | {"tests": [case]}, case


def _runner_for(suite: Section, recording: RecordingSlice, watched: Sequence[str] = ()) -> PolicyTestRunner:
    section = load_document(_dump(suite), "the extracted test", SuiteSection)
    fixture = Fixture(section.tests[0], recording.policy.registry)
    if fixture.errors:
        raise UserError(f"this stretch makes no test: {fixture.errors[0][1]}")
    return PolicyTestRunner(fixture, recording.policy, options_for(CoreOptions(), section.settings), watched)


def _opened(findings: Iterable[Finding], recording: RecordingSlice) -> set[str]:
    """Describes each finding that was open at some time in the slice."""
    names, words = {rule.name for rule in recording.rules}, set()
    for finding in findings:
        if finding.rule in names and (finding.cleared is None or finding.cleared >= recording.start):
            words.add(
                " ".join(f"{value}" if key == "rule" else f"{key} {value}" for key, value in _named(finding).items())
            )
    return words


def _named(finding: Finding) -> Section:
    keys: Section = {"rule": finding.rule, "node": finding.node or fold(finding.nodes)}
    if gpu := finding.evidence.gpu:
        keys["gpu"] = gpu.subject if gpu.index is None else gpu.index
    elif finding.scope in (Scope.PORT, Scope.JOB):
        keys[str(finding.scope)] = finding.subject
    return given(**keys)


def _moments(runner: PolicyTestRunner, recording: RecordingSlice) -> list[float]:
    """Each change and the step before it, so that a rule which fires sooner or later fails the test."""
    names, findings = {rule.name for rule in recording.rules}, runner.findings.values()
    interval, end, first = recording.timing.interval, runner.fixture.end, recording.start - recording.origin
    changes = [time for one in findings if one.rule in names for time in (one.opened, one.cleared) if time is not None]
    steps = {math.ceil(round((time - runner.start) / interval, 4)) - back for time in changes for back in (0, 1)}
    return sorted({round(end, 3), *(round(n * interval, 3) for n in steps if first <= n * interval < end)})


def _expectations(runner: PolicyTestRunner, recording: RecordingSlice, quiet: list[str]) -> list[Section]:
    whole = len(recording.rules) == len(recording.policy.rules)
    names = {rule.name for rule in recording.rules} | (SYSTEM_RULES if whole else frozenset())
    expected = []
    for time in (one.at for one in runner.fixture.case.expect):
        runner.run_to(time)
        expected.append(_expectation(runner, names, time, whole))
    expected[-1] |= given(quiet=[name for name in quiet if name not in runner.unjudged])
    return expected


def _expectation(runner: PolicyTestRunner, names: Iterable[str], time: float, with_actions: bool) -> Section:
    findings = [
        _named(one) | {"severity": str(one.severity), "action": str(one.action)} | given(dry_run=one.dry_run or None)
        for one in runner.open
        if one.rule in names
    ]
    actions = {
        name: str(action) for name in runner.fixture.nodes if (action := runner.action_on(name)) is not Action.NONE
    }
    return {"at": format_exact_duration(time), "findings": findings} | ({"actions": actions} if with_actions else {})


def _styled(value: Any) -> Any:
    """A list or mapping that holds no mapping is written on one line, unless it is long."""
    styled: CommentedMap | CommentedSeq
    if isinstance(value, dict):
        styled, parts = CommentedMap({name: _styled(one) for name, one in value.items()}), list(value.values())
    elif isinstance(value, list):
        styled, parts = CommentedSeq(map(_styled, value)), value
    else:
        return value
    flat = not any(isinstance(one, dict) for one in parts) and "findings" not in value
    if flat and (len(str(value)) < 100 or isinstance(value, list) or "rule" in value):
        styled.fa.set_flow_style()
    return styled


def _dump(suite: Section) -> str:
    writer, text = YAML(), io.StringIO()
    writer.width = WIDTH
    writer.indent(mapping=2, sequence=4, offset=2)
    writer.dump(_styled(suite), text)
    return "".join(f"{line.rstrip()}\n" for line in text.getvalue().splitlines())
