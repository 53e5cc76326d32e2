"""Words for a failure: what was expected, what happened, and the values that made it so."""

from collections.abc import Iterator

import numpy as np

from healthguard.catalogue import describe
from healthguard.core.fleet.subjects import GpuSubject, JobSubject, PortSubject, Subject, nodes_of
from healthguard.core.queries.status import subject_info
from healthguard.core.rules.logic import estimate
from healthguard.features.explain.rules import idle_rules, label
from healthguard.model import hosts
from healthguard.model.findings import Finding
from healthguard.model.messages import Message
from healthguard.model.signals import Scope
from healthguard.policy.expressions import Arithmetic, Comparison
from healthguard.policy.rules import Rule
from healthguard.tools.policy_test.expectations import is_subject
from healthguard.tools.policy_test.fixture import names_gpu
from healthguard.tools.policy_test.runner import PolicyTestRunner, leaves
from healthguard.tools.policy_test.sections import FindingSection, NotificationSection

MAX_SUBJECTS = 3
MAX_COUNTERS = 16
MAX_EVENTS = 5


def clock(seconds: float) -> str:
    """Exact, unlike `format_duration`, so that it can be pasted into a test."""
    minutes, rest = divmod(round(seconds, 3), 60)
    parts = zip((*divmod(minutes, 60), round(rest, 3)), "hms", strict=True)
    return "".join(f"{count:g}{unit}" for count, unit in parts if count) or "0s"


def as_written(section: FindingSection | NotificationSection) -> str:
    given = [(key, clock(value) if key == "opened" else value) for key, value in section if value is not None]
    return "{" + ", ".join(f"{key}: {str(v).lower() if isinstance(v, bool) else v}" for key, v in given) + "}"


def finding_in_words(finding: Finding, start: float) -> str:
    keys: dict[str, object] = {"rule": finding.rule, "node": finding.node or hosts.fold(finding.nodes)}
    if gpu := finding.evidence.gpu:
        keys["gpu"] = gpu.subject if gpu.index is None else gpu.index
    elif finding.scope in (Scope.PORT, Scope.JOB):
        keys[finding.scope] = finding.subject
    keys |= {"severity": finding.severity, "action": finding.action, "opened": clock(finding.opened - start)}
    keys |= ({"count": finding.count} if finding.count else {}) | ({"dry_run": "true"} if finding.dry_run else {})
    return "{" + ", ".join(f"{key}: {value}" for key, value in keys.items()) + "}"


def notice_in_words(message: Message, start: float) -> str:
    rules = ", ".join(dict.fromkeys(finding.rule for finding in message.findings))
    keys = f"severity: {message.severity}, status: {message.status}, nodes: {hosts.fold(message.nodes)}"
    return f"{{{keys}}} at {clock(message.time - start)}{rules and ' for ' + rules}: {message.summary}"


def why_open(finding: Finding, stage: PolicyTestRunner) -> list[str]:
    evidence = finding.evidence
    lines = [f"{finding.rule} opened at {clock(finding.opened - stage.start)}: {finding.summary}"]
    if evidence.condition:
        lines.append(f"  when: {evidence.condition}")
        lines += [f"  then: {name} = {_number(value)}" for name, value in evidence.values.items()]
    if finding.cleared is not None:
        lines.append(f"  it cleared at {clock(finding.cleared - stage.start)}: {finding.cleared_because}")
    elif finding.repaired is not None:
        lines.append(f"  repaired at {clock(finding.repaired - stage.start)}; it needs healthy telemetry for the soak")
    else:
        lines.append(f"  it clears: {finding.clears}")
    return lines


def why_not(wanted: FindingSection, stage: PolicyTestRunner) -> list[str]:
    """Why no open finding is the wanted one."""
    alike = [finding for finding in stage.findings.values() if is_subject(wanted, finding)]
    if still := [finding for finding in alike if finding.cleared is None]:
        return [f"{wanted.rule} is open, but not as expected, or not as many times", *why_open(still[0], stage)]
    lines = why_open(alike[-1], stage) if alike else []
    rule = stage.core.engine.rules.get(wanted.rule)
    return lines + (standing(rule, wanted, stage) if rule else [])


def standing(rule: Rule, wanted: FindingSection, stage: PolicyTestRunner) -> list[str]:
    """Where a rule stands now, for the subjects nearest to a finding."""
    engine = stage.core.engine
    nodes = hosts.expand(wanted.node) if wanted.node else None
    subjects = [one for one in engine.fleet.subjects[rule.scope].values() if _is_meant(one, wanted, nodes)]
    lines = _events(rule, nodes, stage) if rule.events else []
    if rule.when:
        lines.append(
            f"{rule.name} needs: {rule.when_text}" + (f", for {clock(rule.for_duration)}" if rule.for_duration else "")
        )
    if not subjects and (rule.when or rule.scope is Scope.JOB):
        lines.append(f"  there is no such {rule.scope} in the reports at this time")
    parts = {subject: list(_parts(rule, subject, stage)) for subject in subjects}
    subjects.sort(key=lambda subject: -sum(holds is True for holds, _ in parts[subject]))
    alike: dict[tuple[str, ...], list[Subject]] = {}
    for subject in subjects:
        alike.setdefault(tuple(words for _, words in parts[subject]), []).append(subject)
    groups = list(alike.items())[:MAX_SUBJECTS] if rule.when else [((), [one]) for one in subjects[:MAX_COUNTERS]]
    for values, (subject, *others) in groups:
        node = next(iter(nodes_of(subject)), None)
        idle = (
            [one for one in idle_rules(stage.core.queries, node.key, stage.now) if one.rule == rule.name]
            if node
            else []
        )
        text = next((one.text for one in idle if label(subject_info(subject)) in one.subjects), None)
        if text or rule.when:
            where = (
                label(subject_info(subject))
                if isinstance(subject, JobSubject)
                else f"{subject.node.name}, {label(subject_info(subject))}"
            )
            where += f" (and {len(others)} more)" if others else ""
            lines.append(f"  {where}: {text or ('its guard now' if rule.events else 'the condition is false')}")
            lines += [f"    {words}" for words in values]
    return lines


def _is_meant(subject: Subject, wanted: FindingSection, nodes: list[str] | None) -> bool:
    if isinstance(subject, JobSubject):
        return wanted.job in (None, subject.name)
    if isinstance(subject, GpuSubject) and wanted.gpu and not names_gpu(wanted.gpu, subject.record.identity):
        return False
    if isinstance(subject, PortSubject) and wanted.port not in (None, subject.name):
        return False
    return nodes is None or subject.node.name in nodes


def _events(rule: Rule, nodes: list[str] | None, stage: PolicyTestRunner) -> list[str]:
    match = rule.events
    assert match
    needs = ", ".join([*sorted(match.classes), *(f"{kind} {code}" for kind, code in sorted(match.codes))])
    needs += f"; {match.count} {match.distinct or 'events'} within {clock(match.within)}" if match.within else ""
    faults = [fault for fault in stage.faults if nodes is None or fault[1] in nodes]
    lines = [f"{rule.name} needs: {needs}"] + ([] if faults else ["  there has been no fault event there"])
    for time, node, event in faults[-MAX_EVENTS:]:
        kind, times = stage.core.engine.policy.classify(event), f", {event.count} times" if event.count > 1 else ""
        lines.append(f"  at {clock(time - stage.start)} on {node}, class {kind}{times}: {describe(event)}")
    return lines


def _parts(rule: Rule, subject: Subject, stage: PolicyTestRunner) -> Iterator[tuple[bool | None, str]]:
    """Each comparison's verdict, with its values."""
    conditions = stage.core.engine.conditions[rule.scope]
    for leaf in dict.fromkeys(leaves(rule.when)) if rule.when else ():
        verdict, values = conditions.look(leaf, subject.row, stage.now)
        for side in (leaf.left, leaf.right) if isinstance(leaf, Comparison) else ():
            if isinstance(side, Arithmetic):
                values[str(side)] = float(estimate(side, conditions.reader(np.array([subject.row]), stage.now))[0])
        holds = True if verdict.true[0] else False if verdict.false[0] else None
        word = "unknown" if holds is None else str(holds).lower()
        yield holds, f"{leaf} is {word}: " + ", ".join(f"{name} = {_number(value)}" for name, value in values.items())


def _number(value: float | None) -> str:
    if value is None or not np.isfinite(value):
        return "no data"
    return f"{value:.0f}" if abs(value) >= 1e5 else f"{value:.6g}"
