"""Checks the names in a test's expectations, and matches the expectations with what happened."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

from healthguard.model import hosts
from healthguard.model.errors import did_you_mean
from healthguard.model.findings import SYSTEM_RULES, Finding
from healthguard.model.messages import Message
from healthguard.model.signals import Scope
from healthguard.policy.rules import Policy
from healthguard.tools.policy_test.fixture import Fixture, gpu_names, names_gpu
from healthguard.tools.policy_test.sections import FindingSection, NotificationSection
from healthguard.yamlconf.coercion import KeyPath

W = TypeVar("W")
A = TypeVar("A")


def check_names(fixture: Fixture, policy: Policy, builtin_rules: Callable[[], Collection[str]]) -> None:
    """Adds an error to the fixture for each rule, node, GPU, port or job that does not exist."""
    case, rules = fixture.case, {rule.name: rule for rule in policy.rules}

    def check_rule(name: str, path: KeyPath, own: Collection[str] = SYSTEM_RULES) -> None:
        if name not in rules and name not in own:
            hint = did_you_mean(name, rules)
            if name in builtin_rules():
                hint = "; it is a built-in rule that these files remove or do not include (see 'policies')"
            fixture.errors.append((path, f"the policy has no rule '{name}'{hint}"))

    expects_something = any(one.findings or one.quiet or one.notifications for one in case.expect)
    if not (expects_something or fixture.has_input):
        fixture.errors.append(((), "the test gives no series, job or event, so it would pass with any policy"))
    for name in case.rules or ():
        check_rule(name, ("rules",))
    for number, expectation in enumerate(case.expect):
        path: KeyPath = ("expect", number)
        if number and expectation.at < case.expect[number - 1].at:
            fixture.errors.append(((*path, "at"), "this is earlier than the expectation before it; put them in order"))
        for name in expectation.quiet or ():
            check_rule(name, (*path, "quiet"), ())
        named = [
            node for hostlist in expectation.actions or () for node in fixture.nodes_in(hostlist, (*path, "actions"))
        ]
        if len(set(named)) < len(named):
            fixture.errors.append(((*path, "actions"), "a node is named twice"))
        for place, finding in enumerate(expectation.findings or ()):
            check_rule(finding.rule, (*path, "findings", place, "rule"))
            if case.rules and finding.rule not in case.rules:
                fixture.errors.append(((*path, "findings", place), f"'{finding.rule}' is not in the test's 'rules'"))
            _check_subject(fixture, finding, (*path, "findings", place))
        for place, message in enumerate(expectation.notifications or ()):
            fixture.nodes_in(message.nodes, (*path, "notifications", place, "nodes"))
            if message.rule:
                check_rule(message.rule, (*path, "notifications", place, "rule"))


def _check_subject(fixture: Fixture, finding: FindingSection, path: KeyPath) -> None:
    nodes = fixture.nodes_in(finding.node, (*path, "node"))
    gpus = [gpu for node in nodes for gpu in (*(track.identity for track in node.gpus), *node.addressed)]
    for name in gpu_names(finding.gpu) if finding.gpu and nodes else ():
        if not any(names_gpu(name, gpu) for gpu in gpus):
            fixture.unknown((*path, "gpu"), "GPU", name, [gpu.subject for gpu in gpus])
    ports = [port for node in nodes for port in node.ports]
    if finding.port and nodes and finding.port not in ports:
        fixture.unknown((*path, "port"), "port", finding.port, ports)
    if finding.job and finding.job not in fixture.jobs:
        fixture.unknown((*path, "job"), "job", finding.job, fixture.jobs)


def each_finding(section: FindingSection, of_job: bool) -> Iterator[FindingSection]:
    """Splits an expected finding into one for each node and GPU. A job's finding keeps all of its nodes."""
    for node in hosts.expand(section.node) if section.node and not of_job else [section.node]:
        for gpu in gpu_names(section.gpu) if section.gpu else [section.gpu]:
            yield section.model_copy(update={"node": node, "gpu": gpu})


def is_subject(wanted: FindingSection, finding: Finding) -> bool:
    gpu = finding.evidence.gpu
    jobs = [finding.subject] if finding.scope is Scope.JOB else [job.id for job in finding.evidence.jobs]
    return (
        wanted.rule == finding.rule
        and (wanted.node is None or _same_nodes(wanted.node, [finding.node] if finding.node else finding.nodes))
        and (wanted.gpu is None or (gpu is not None and names_gpu(wanted.gpu, gpu)))
        and (wanted.port is None or (finding.scope is Scope.PORT and wanted.port == finding.subject))
        and (wanted.job is None or wanted.job in jobs)
    )


def is_finding(wanted: FindingSection, finding: Finding, start: float) -> bool:
    return (
        is_subject(wanted, finding)
        and wanted.severity in (None, finding.severity)
        and wanted.action in (None, finding.action)
        and wanted.count in (None, finding.count)
        and wanted.dry_run in (None, finding.dry_run)
        and (wanted.opened is None or abs(start + wanted.opened - finding.opened) < 0.01)
        and (wanted.summary or "") in finding.summary
    )


def is_notification(wanted: NotificationSection, message: Message) -> bool:
    return (
        (wanted.severity, wanted.status) == (message.severity, message.status)
        and (wanted.rule is None or any(finding.rule == wanted.rule for finding in message.findings))
        and (wanted.nodes is None or _same_nodes(wanted.nodes, message.nodes))
        and (wanted.summary or "") in message.summary
    )


def _same_nodes(hostlist: str, names: list[str]) -> bool:
    return set(hosts.expand(hostlist) if "[" in hostlist or "," in hostlist else [hostlist]) == set(names)


def unmatched(wanted: Sequence[W], actual: Sequence[A], fits: Callable[[W, A], bool]) -> tuple[list[W], list[A]]:
    """What is left over on each side after the largest possible one-to-one matching.

    With a greedy matching, a vague expectation could take the only finding that fits a precise one.
    """
    options = [[place for place, one in enumerate(actual) if fits(want, one)] for want in wanted]
    owners: dict[int, int] = {}
    matched: dict[int, int] = {}
    for first in range(len(wanted)):
        reached_from: dict[int, int] = {}
        queue, free = [first], None
        for want in queue:
            new = [place for place in options[want] if place not in reached_from]
            reached_from |= dict.fromkeys(new, want)
            if (free := next((place for place in new if place not in owners), None)) is not None:
                break
            queue += [owners[place] for place in new]
        while free is not None:
            want = owners[free] = reached_from[free]
            matched[want], free = free, matched.get(want)
    missing = [want for place, want in enumerate(wanted) if place not in matched]
    return missing, [one for place, one in enumerate(actual) if place not in owners]
