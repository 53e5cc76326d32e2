"""Describes a failed expectation: what was expected, what happened, and the values that caused it."""

import math
from collections.abc import Iterator

from healthguard.catalogue import is_message
from healthguard.core.queries.values import SubjectInfo
from healthguard.features.explain.rules import idle_rules, label
from healthguard.model import hosts
from healthguard.model.findings import Finding
from healthguard.model.messages import Message
from healthguard.model.signals import Scope
from healthguard.model.text import format_exact_duration, format_number
from healthguard.policy.expressions import Arithmetic, Comparison
from healthguard.policy.rules import Rule
from healthguard.tools.policy_test.expectations import is_subject
from healthguard.tools.policy_test.fixture import names_gpu
from healthguard.tools.policy_test.runner import PolicyTestRunner, leaves
from healthguard.tools.policy_test.sections import FindingSection, NotificationSection

MAX_SUBJECTS = 3
MAX_COUNTERS = 16
MAX_EVENTS = 5


def as_written(section: FindingSection | NotificationSection) -> str:
    given = [
        (key, format_exact_duration(value) if key == "opened" else value) for key, value in section if value is not None
    ]
    return "{" + ", ".join(f"{key}: {str(v).lower() if isinstance(v, bool) else v}" for key, v in given) + "}"


def finding_in_words(finding: Finding, start: float) -> str:
    keys: dict[str, object] = {"rule": finding.rule, "node": finding.node or hosts.fold(finding.nodes)}
    if gpu := finding.evidence.gpu:
        keys["gpu"] = gpu.subject if gpu.index is None else gpu.index
    elif finding.scope in (Scope.PORT, Scope.JOB):
        keys[finding.scope] = finding.subject
    keys |= {
        "severity": finding.severity,
        "action": finding.action,
        "opened": format_exact_duration(finding.opened - start),
    }
    keys |= ({"count": finding.count} if finding.count else {}) | ({"dry_run": "true"} if finding.dry_run else {})
    return "{" + ", ".join(f"{key}: {value}" for key, value in keys.items()) + "}"


def notification_in_words(message: Message, start: float) -> str:
    rules = ", ".join(dict.fromkeys(finding.rule for finding in message.findings))
    keys = f"severity: {message.severity}, status: {message.status}, nodes: {hosts.fold(message.nodes)}"
    return f"{{{keys}}} at {format_exact_duration(message.time - start)}{rules and ' for ' + rules}: {message.summary}"


def why_open(finding: Finding, runner: PolicyTestRunner) -> list[str]:
    evidence = finding.evidence
    lines = [f"{finding.rule} opened at {format_exact_duration(finding.opened - runner.start)}: {finding.summary}"]
    if evidence.condition:
        lines.append(f"  when: {evidence.condition}")
        lines += [f"  then: {name} = {_shown(value)}" for name, value in evidence.values.items()]
    if finding.cleared is not None:
        lines.append(
            f"  it cleared at {format_exact_duration(finding.cleared - runner.start)}: {finding.cleared_because}"
        )
    elif finding.repaired is not None:
        repaired = format_exact_duration(finding.repaired - runner.start)
        lines.append(f"  repaired at {repaired}; it needs healthy telemetry for the soak")
    else:
        lines.append(f"  it clears: {finding.clears}")
    return lines


def why_not(wanted: FindingSection, runner: PolicyTestRunner) -> list[str]:
    """Why no open finding is the wanted one."""
    alike = [finding for finding in runner.findings.values() if is_subject(wanted, finding)]
    if still := [finding for finding in alike if finding.cleared is None]:
        return [f"{wanted.rule} is open, but not as expected, or not as many times", *why_open(still[0], runner)]
    lines = why_open(alike[-1], runner) if alike else []
    rule = next((one for one in runner.queries.policy.rules if one.name == wanted.rule), None)
    return lines + (rule_state(rule, wanted, runner) if rule else [])


def rule_state(rule: Rule, wanted: FindingSection, runner: PolicyTestRunner) -> list[str]:
    """Describes the state of a rule now, for the subjects that are nearest to having a finding."""
    queries = runner.queries
    nodes = hosts.expand(wanted.node) if wanted.node else None
    subjects = [one for one in queries.offline.subjects(rule.scope) if _is_meant(one, wanted, nodes, runner)]
    lines = _events(rule, nodes, runner) if rule.events else []
    if rule.when:
        duration = f", for {format_exact_duration(rule.for_duration)}" if rule.for_duration else ""
        lines.append(f"{rule.name} needs: {rule.when_text}{duration}")
    if not subjects and (rule.when or rule.scope is Scope.JOB):
        lines.append(f"  there is no such {rule.scope} in the reports at this time")
    parts = {subject: list(_parts(rule, subject, runner)) for subject in subjects}
    subjects.sort(key=lambda subject: -sum(holds is True for holds, _ in parts[subject]))
    alike: dict[tuple[str, ...], list[SubjectInfo]] = {}
    for subject in subjects:
        alike.setdefault(tuple(words for _, words in parts[subject]), []).append(subject)
    groups = list(alike.items())[:MAX_SUBJECTS] if rule.when else [((), [one]) for one in subjects[:MAX_COUNTERS]]
    for values, (subject, *others) in groups:
        key = queries.offline.first_node(subject)
        idle = idle_rules(queries, key, runner.now) if key else []
        text = next((one.text for one in idle if one.rule == rule.name and label(subject) in one.subjects), None)
        if text or rule.when:
            where = f"{subject.node}, {label(subject)}" if subject.node else label(subject)
            where += f" (and {len(others)} more)" if others else ""
            lines.append(f"  {where}: {text or ('its guard now' if rule.events else 'the condition is false')}")
            lines += [f"    {words}" for words in values]
    return lines


def _is_meant(subject: SubjectInfo, wanted: FindingSection, nodes: list[str] | None, runner: PolicyTestRunner) -> bool:
    if subject.scope is Scope.JOB:
        return wanted.job in (None, subject.name)
    identity = runner.queries.offline.gpu_identity(subject) if subject.scope is Scope.GPU else None
    if identity and wanted.gpu and not names_gpu(wanted.gpu, identity):
        return False
    if subject.scope is Scope.PORT and wanted.port not in (None, subject.name):
        return False
    return nodes is None or subject.node in nodes


def _events(rule: Rule, nodes: list[str] | None, runner: PolicyTestRunner) -> list[str]:
    match = rule.events
    assert match
    codes = (f"{kind} {code}" for kind, code in sorted(match.codes) if not is_message(kind))
    needs = ", ".join([*sorted(match.classes), *codes, *(f"kernel message {entry}" for entry in match.kernel)])
    needs += (
        f"; {match.count} {match.distinct or 'events'} within {format_exact_duration(match.within)}"
        if match.within
        else ""
    )
    faults = [fault for fault in runner.faults if nodes is None or fault[1] in nodes]
    lines = [f"{rule.name} needs: {needs}"] + ([] if faults else ["  there has been no fault event there"])
    for time, node, event in faults[-MAX_EVENTS:]:
        kind, times = runner.queries.policy.classify(event), f", {event.count} times" if event.count > 1 else ""
        what = runner.queries.policy.describe(event)
        lines.append(f"  at {format_exact_duration(time - runner.start)} on {node}, class {kind}{times}: {what}")
    return lines


def _parts(rule: Rule, subject: SubjectInfo, runner: PolicyTestRunner) -> Iterator[tuple[bool | None, str]]:
    """Each comparison's verdict, with its values."""
    queries = runner.queries.offline
    for leaf in dict.fromkeys(leaves(rule.when)) if rule.when else ():
        holds, values = queries.verdict(leaf, subject, runner.now)
        for side in (leaf.left, leaf.right) if isinstance(leaf, Comparison) else ():
            if isinstance(side, Arithmetic):
                values[str(side)] = queries.value(side, subject, runner.now)
        word = "unknown" if holds is None else str(holds).lower()
        yield holds, f"{leaf} is {word}: " + ", ".join(f"{name} = {_shown(value)}" for name, value in values.items())


def _shown(value: float | None) -> str:
    return format_number(value, 6) if value is not None and math.isfinite(value) else "no data"
