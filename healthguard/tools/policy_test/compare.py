"""Plays one test, and compares each expectation with what has happened by then."""

from collections.abc import Callable, Iterator

from healthguard.core.options import CoreOptions
from healthguard.model import hosts
from healthguard.model.findings import Action
from healthguard.model.signals import Scope
from healthguard.model.text import format_exact_duration, one_line
from healthguard.policy.rules import Policy, Rule
from healthguard.tools.policy_test import expectations as wanted
from healthguard.tools.policy_test import reasons
from healthguard.tools.policy_test.fixture import Fixture
from healthguard.tools.policy_test.results import Failure
from healthguard.tools.policy_test.runner import PolicyTestRunner
from healthguard.tools.policy_test.sections import Expectation, FindingSection
from healthguard.yamlconf.coercion import KeyPath

MAX_EXPLAINED = 5
MAX_LISTED = 40

Difference = tuple[str, list[str], list[str], list[str]]
"""The expectation's key, what was expected, what was found, and the reasons."""


def play(fixture: Fixture, policy: Policy, options: CoreOptions, line: Callable[[KeyPath], int]) -> list[Failure]:
    expectations = fixture.case.expect
    runner = PolicyTestRunner(fixture, policy, options, {name for one in expectations for name in one.quiet or ()})
    failures = []
    for number, expectation in enumerate(expectations):
        runner.run_to(expectation.at)
        for compare in (_findings, _quiet, _actions, _notifications):
            for key, expected, actual, why in compare(expectation, runner):
                place = line(("expect", number, key))
                failures.append(Failure(place, expectation.at, key, _shown(expected), _shown(actual), _shown(why)))
    return failures


def _shown(lines: list[str]) -> list[str]:
    more = [f"and {len(lines) - MAX_LISTED} more"] if len(lines) > MAX_LISTED else []
    return [line[: len(line) - len(line.lstrip(" "))] + one_line(line, 1000) for line in lines[:MAX_LISTED]] + more


def _findings(expectation: Expectation, runner: PolicyTestRunner) -> Iterator[Difference]:
    if expectation.findings is None:
        return
    only = runner.fixture.case.rules
    of_jobs = {rule.name for rule in runner.queries.policy.rules if rule.scope is Scope.JOB}
    expected = [one for entry in expectation.findings for one in wanted.each_finding(entry, entry.rule in of_jobs)]
    actual = [finding for finding in runner.open if only is None or finding.rule in only]
    missing, extra = wanted.unmatched(expected, actual, lambda one, other: wanted.is_finding(one, other, runner.start))
    if missing or extra:
        why = [line for one in missing[:MAX_EXPLAINED] for line in reasons.why_not(one, runner)]
        unexpected = [one for one in extra if not any(wanted.is_subject(want, one) for want in missing[:MAX_EXPLAINED])]
        why += [line for one in unexpected[:MAX_EXPLAINED] for line in reasons.why_open(one, runner)]
        lacking, surplus = set(map(id, missing)), set(map(id, extra))
        yield (
            "findings",
            [reasons.as_written(one) + "  <- missing" * (id(one) in lacking) for one in _first(expected, lacking)],
            [
                reasons.finding_in_words(one, runner.start) + "  <- not expected" * (id(one) in surplus)
                for one in _first(actual, surplus)
            ],
            why,
        )


def _first(entries: list[wanted.A], odd: set[int]) -> list[wanted.A]:
    return sorted(entries, key=lambda entry: id(entry) not in odd)


def _quiet(expectation: Expectation, runner: PolicyTestRunner) -> Iterator[Difference]:
    for name in expectation.quiet or ():
        expected = [f"{name} has judged something, and opened nothing"]
        if opened := [finding for finding in runner.findings.values() if finding.rule == name]:
            actual = [reasons.finding_in_words(finding, runner.start) for finding in opened]
            yield "quiet", expected, actual, reasons.why_open(opened[0], runner)
        elif rule := runner.unjudged.get(name):
            actual = [f"{name} has had nothing to judge, so its silence proves nothing"]
            yield "quiet", expected, actual, reasons.rule_state(rule, FindingSection(rule=name), runner)


def _actions(expectation: Expectation, runner: PolicyTestRunner) -> Iterator[Difference]:
    if expectation.actions is None:
        return
    expected = {name: action for hostlist, action in expectation.actions.items() for name in hosts.expand(hostlist)}
    actual = {name: runner.action_on(name) for name in runner.fixture.nodes}
    if wrong := [name for name, action in actual.items() if action is not expected.get(name, Action.NONE)]:
        why = [line for name in wrong[:MAX_EXPLAINED] for line in _why_action(name, expected.get(name), runner)]
        yield "actions", _by_action(expected), _by_action(actual), why


def _by_action(actions: dict[str, Action]) -> list[str]:
    groups = {action: [name for name in actions if actions[name] is action] for action in Action}
    return [f"{hosts.fold(names)}: {action}" for action, names in groups.items() if names and action is not Action.NONE]


def _why_action(name: str, expected: Action | None, runner: PolicyTestRunner) -> list[str]:
    key = runner.queries.node_key(name)
    if key is None or not (findings := [one.finding for one in runner.queries.findings(key)]):
        rules = [rule for rule in runner.queries.policy.rules if rule.action is expected]
        return [f"{name} has no open finding", *_nearest(rules, name, runner)]
    lines = [f"{name}: {runner.queries.outcome(key)}"]
    for finding in findings:
        first, *rest = reasons.why_open(finding, runner)
        lines += [first, f"  its action is {finding.action}{', as a dry run' * finding.dry_run}", *rest]
    return lines


def _nearest(rules: list[Rule], node: str | None, runner: PolicyTestRunner) -> list[str]:
    """Explains the state of each of these rules that gets any input from the test."""
    fixture = runner.fixture
    tracks = [track for one in fixture.nodes.values() for track in (one, *one.gpus, *one.ports.values())]
    given = {name for track in (*tracks, *fixture.jobs.values()) for name in track.signals}
    fed = [r for r in rules if (runner.faults if r.events else any(part.signal.name in given for part in r.reads))]
    return [
        line
        for rule in fed[:MAX_EXPLAINED]
        for line in reasons.rule_state(rule, FindingSection(rule=rule.name, node=node), runner)
    ]


def _notifications(expectation: Expectation, runner: PolicyTestRunner) -> Iterator[Difference]:
    if expectation.notifications is None:
        return
    sent, runner.messages = runner.messages, []
    missing, extra = wanted.unmatched(expectation.notifications, sent, wanted.is_notification)
    if missing or extra:
        lacking, surplus = set(map(id, missing)), set(map(id, extra))
        why = [f"open: {reasons.finding_in_words(one, runner.start)}" for one in runner.open] or ["no finding is open"]
        if any(one.status == "resolved" for one in missing):
            why.append(f"an incident is resolved {format_exact_duration(runner.resolve_after)} after it is clear")
        elif missing and not runner.open:
            severities = {one.severity for one in missing}
            why += _nearest([r for r in runner.queries.policy.rules if r.severity in severities], None, runner)
        yield (
            "notifications",
            [reasons.as_written(one) + "  <- missing" * (id(one) in lacking) for one in expectation.notifications],
            [
                reasons.notification_in_words(one, runner.start) + "  <- not expected" * (id(one) in surplus)
                for one in sent
            ],
            why,
        )
