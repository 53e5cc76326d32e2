"""Puts a replay's findings together by rule, and by the node or the job that they are about."""

from collections import defaultdict
from collections.abc import Iterable

from healthguard.model.findings import Finding, Severity
from healthguard.model.signals import Scope
from healthguard.policy.rules import Policy
from healthguard.tools.replay.result import FindingGroup


def group_findings(findings: Iterable[Finding], policy: Policy) -> list[FindingGroup]:
    """`findings` are in the order in which they opened, and so are the groups."""
    on_allocation = {rule.name for rule in policy.rules if any(one.signal.name == "allocated" for one in rule.reads)}
    members: defaultdict[tuple[str, str | None, str | None], list[Finding]] = defaultdict(list)
    for finding in findings:
        job = _job_of(finding, finding.rule in on_allocation)
        members[finding.rule, job, None if job else finding.node].append(finding)
    return [_group(job, some) for (_, job, _), some in members.items()]


def _job_of(finding: Finding, on_allocation: bool) -> str | None:
    """A fault of the hardware belongs to its node, whichever job was there when it showed."""
    if finding.scope is Scope.JOB:
        return finding.subject
    jobs = {job.id for job in finding.evidence.jobs}
    blames_job = (on_allocation or finding.severity is Severity.INFO) and not finding.action.out
    return jobs.pop() if blames_job and len(jobs) == 1 else None


def _group(job: str | None, findings: list[Finding]) -> FindingGroup:
    ends = [finding.cleared for finding in findings if finding.cleared is not None]
    return FindingGroup(
        rule=findings[0].rule,
        job=job,
        nodes=sorted({node for one in findings for node in ([one.node] if one.node else one.nodes)}),
        findings=[finding.id for finding in findings],
        opened=findings[0].opened,
        cleared=max(ends) if len(ends) == len(findings) else None,
    )
