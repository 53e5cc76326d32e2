"""What the planner has decided for one node, and what it has seen come true."""

from enum import StrEnum

from msgspec import Struct, field

from healthguard.core.fleet.subjects import Node
from healthguard.core.rules.clearing import BOOT_TIME_JITTER
from healthguard.model.findings import Action, Finding, Severity
from healthguard.model.scheduling import NodeView
from healthguard.model.timing import Timestamp


class Mode(StrEnum):
    OBSERVE = "observe"
    NOTIFY = "notify"
    ENFORCE = "enforce"


class ConfirmedCordon(Struct, frozen=True, omit_defaults=True):
    """The node and boot in which our cordon or drain was read back."""

    since: Timestamp
    uid: str | None = None
    boot_id: str | None = None
    booted_at: float | None = None
    node_boot_id: str | None = None

    def same_boot(self, view: NodeView, node: Node) -> bool:
        moved = self.booted_at and view.booted_at and abs(self.booted_at - view.booted_at) > BOOT_TIME_JITTER
        return (
            (self.uid, self.boot_id) == (view.uid, view.boot_id)
            and not moved
            and self.node_boot_id not in node.record.boots.past
        )


class NodePlan(Struct, omit_defaults=True):
    since: Timestamp
    """When `action` last changed."""
    wanted: Action = Action.NONE
    """What the node's findings ask for."""
    action: Action = Action.NONE
    """What it gets."""
    over_limit: bool = False
    written: dict[str, Action] = {}
    """For each scheduler, the strongest mark of ours that may be on the node. Stored before the write."""
    standing: dict[str, ConfirmedCordon] = {}
    adopting: dict[str, str] = {}
    """For each scheduler, the reason prefix of a drain that is yet to be read back as ours."""
    withheld: bool = False
    """It had a place when the pause began, but no scheduler showed it out yet."""
    limit_page_suppressed: bool = field(default=False, name="hushed")
    """It is over the limit, and nobody is to be paged for that."""

    @property
    def out_written(self) -> bool:
        return any(action.out for action in self.written.values())


def acting_findings(node: Node) -> list[Finding]:
    """The open findings that a scheduler is told about."""
    findings = (active.finding for active in node.findings.values())
    return [
        finding
        for finding in findings
        if not finding.dry_run
        and finding.rests_until is None
        and (finding.action is not Action.NONE or (finding.severity is not Severity.INFO and finding.node))
    ]
