"""What a node's findings and its journey mean to the life cycle."""

from healthguard.core.fleet.subjects import ActiveFinding, Node
from healthguard.model.remediation import Attempt, Remediation


def keeps_out(case: ActiveFinding) -> bool:
    finding = case.finding
    return finding.action.out and not finding.dry_run and finding.rests_until is None


def reasons_of(node: Node) -> list[ActiveFinding]:
    return [case for case in node.cases.values() if keeps_out(case)]


def faults_of(node: Node) -> list[ActiveFinding]:
    """The findings that keep a node out until it is repaired."""
    return [case for case in reasons_of(node) if case.rule.clear == "repair" and case.finding.node]


def swapped_since(node: Node, time: float) -> bool:
    return any(swap.time > time for swap in node.record.replacements)


def running(journey: Remediation) -> Attempt | None:
    return journey.attempts[-1] if journey.attempts and journey.attempts[-1].ok is None else None


def rebooted_under(node: Node, attempt: Attempt) -> bool:
    boots = node.record.boots
    return attempt.boot_id in boots.past or max(node.rebooted or 0, boots.began or boots.started or 0) > attempt.started
