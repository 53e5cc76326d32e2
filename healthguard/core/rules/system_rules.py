"""The rules of the findings that healthguard opens by itself. A policy cannot change them, or use their names."""

from dataclasses import replace

from healthguard.core.fleet.subjects import ActiveFinding, Node
from healthguard.core.rules.findings import FindingSet
from healthguard.model.findings import (
    FAILED_CHECK,
    HOLD,
    REPEAT_OFFENDER,
    SCHEDULED_CHECK,
    STALLED,
    UNREADABLE_MARK,
    Action,
    Evidence,
    Severity,
)
from healthguard.model.signals import Scope
from healthguard.policy.rules import Clear, Rule

__all__ = ["FAILED_CHECK", "HOLD", "HOLDS", "REPEAT_OFFENDER", "SCHEDULED_CHECK", "STALLED", "UNREADABLE_MARK"]

HOLDS = frozenset({HOLD, REPEAT_OFFENDER, UNREADABLE_MARK})
"""These keep a node out until a person releases it. No repair runs on it."""


def _rule(name: str, severity: Severity, action: Action, summary: str, runbook: str, clear: Clear = "manual") -> Rule:
    return Rule(
        name=name, scope=Scope.NODE, clear=clear, severity=severity, action=action, summary=summary, runbook=runbook
    )


_RULES = {
    rule.name: rule
    for rule in (
        _rule(
            UNREADABLE_MARK,
            Severity.TICKET,
            Action.CORDON,
            "it bears a healthguard mark that cannot be read, so it stays as it is",
            "Find out why the node was marked, from the scheduler's history and the node's kernel log. "
            "If it is healthy, `healthguard release` it.",
        ),
        _rule(HOLD, Severity.INFO, Action.CORDON, "a person holds it", "`healthguard release` returns the node."),
        _rule(
            REPEAT_OFFENDER,
            Severity.TICKET,
            Action.CORDON,
            "it keeps failing after repairs",
            "Treat the GPU as an RMA candidate: `healthguard evidence` has what the vendor asks for. "
            "Once it is mended, `healthguard release` the node.",
        ),
        _rule(
            STALLED,
            Severity.TICKET,
            Action.NONE,
            "its way back into service is stuck",
            "`healthguard status` shows what it waits for. A reboot or a new GPU is noticed and verified; "
            "`healthguard release` returns the node as it is.",
        ),
        _rule(SCHEDULED_CHECK, Severity.INFO, Action.TAINT, "its scheduled checks are running", "Nothing to do."),
        _rule(
            FAILED_CHECK,
            Severity.TICKET,
            Action.CORDON,
            "it failed a scheduled check",
            "Run the check by hand to see all of its output. After a reboot or a replacement it is run again.",
            clear="repair",
        ),
    )
}


def system_rule(name: str, action: Action | None = None) -> Rule | None:
    """`action` is used only for an unreadable mark, whose finding keeps the action that was found on the node."""
    rule = _RULES.get(name)
    return replace(rule, action=action) if rule and action is not None and name == UNREADABLE_MARK else rule


def open_system_finding(
    findings: FindingSet,
    name: str,
    node: Node,
    now: float,
    what: str = "",
    cluster: str = "",
    action: Action | None = None,
) -> ActiveFinding:
    """Opens the finding unless it is open. If `cluster` is given, the finding gets an incident of its own."""
    rule = system_rule(name, action)
    assert rule
    if active := findings.get(name, node):
        return active
    finding = findings.draft(rule, node, now, what or rule.summary, Evidence())
    active = findings.open(finding, rule, node)
    findings.store(active, incident=f"{cluster}-{finding.id}" if cluster else None)
    return active
