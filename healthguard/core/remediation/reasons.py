"""What a node's findings and its journey mean to the life cycle."""

from healthguard.core.fleet.subjects import ActiveFinding, Node
from healthguard.model.remediation import Attempt, Remediation

PAUSE = "the end of the pause"


def keeps_out(active: ActiveFinding) -> bool:
    finding = active.finding
    return finding.action.out and not finding.dry_run and finding.rests_until is None


def reasons_of(node: Node) -> list[ActiveFinding]:
    return [active for active in node.findings.values() if keeps_out(active)]


def faults_of(node: Node) -> list[ActiveFinding]:
    """The findings that keep a node out until it is repaired."""
    return [active for active in reasons_of(node) if active.rule.clear == "repair" and active.finding.node]


def swapped_since(node: Node, time: float) -> bool:
    return any(swap.time > time for swap in node.record.replacements)


def running(remediation: Remediation) -> Attempt | None:
    return remediation.attempts[-1] if remediation.attempts and remediation.attempts[-1].ok is None else None


def rebooted_under(node: Node, attempt: Attempt) -> bool:
    boots = node.record.boots
    return attempt.boot_id in boots.past or max(node.rebooted or 0, boots.began or boots.started or 0) > attempt.started
