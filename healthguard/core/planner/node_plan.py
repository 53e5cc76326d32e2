"""The stored plan for one node: the action that it should have, and what has been written for it so far."""

from msgspec import Struct, field

from healthguard.core.fleet.subjects import Node
from healthguard.core.rules.reboots import BOOT_TIME_JITTER
from healthguard.model.findings import Action, Finding, Severity
from healthguard.model.scheduling import NodeView
from healthguard.model.timing import Timestamp


class ConfirmedCordon(Struct, frozen=True, omit_defaults=True):
    """Our cordon or drain was read back from this node, in this boot.

    If it is removed in that boot, a person did it.
    """

    since: Timestamp = field(name="since")
    uid: str | None = field(default=None, name="uid")
    boot_id: str | None = field(default=None, name="boot_id")
    """As the scheduler shows it."""
    booted_at: float | None = field(default=None, name="booted_at")
    node_boot_id: str | None = field(default=None, name="node_boot_id")
    """As the core knew it, from any source."""

    def same_boot(self, view: NodeView, node: Node) -> bool:
        moved = self.booted_at and view.booted_at and abs(self.booted_at - view.booted_at) > BOOT_TIME_JITTER
        return (
            (self.uid, self.boot_id) == (view.uid, view.boot_id)
            and not moved
            and not node.record.boots.is_over(self.node_boot_id)
        )


class NodePlan(Struct, omit_defaults=True):
    since: Timestamp = field(name="since")
    """When `action` last changed."""
    wanted: Action = field(default=Action.NONE, name="wanted")
    """The strongest action that the node's findings ask for."""
    action: Action = field(default=Action.NONE, name="action")
    """The action that it gets. It is weaker than `wanted` while the node waits for a slot."""
    over_limit: bool = field(default=False, name="over_limit")
    written: dict[str, Action] = field(default_factory=dict, name="written")
    """By scheduler: the strongest mark of ours that may be on the node. It is stored before the write is sent."""
    confirmed: dict[str, ConfirmedCordon] = field(default_factory=dict, name="standing")
    """By scheduler."""
    adopting: dict[str, str] = field(default_factory=dict, name="adopting")
    """By scheduler: the reason prefix of another tool's drain, until that drain has been read back as ours."""
    withheld: bool = field(default=False, name="withheld")
    """It had a slot when a pause began, but no scheduler showed it out yet.

    It stays in service until the pause ends.
    """
    limit_page_suppressed: bool = field(default=False, name="hushed")
    """It is over the limit, and nobody is to be paged for that."""

    @property
    def out_written(self) -> bool:
        """Whether a mark of ours may have the node out in any scheduler."""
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
