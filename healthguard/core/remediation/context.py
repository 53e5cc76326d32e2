"""What the conditions and actions of the transition table are given: one node, at one moment."""

from dataclasses import dataclass, field
from typing import NamedTuple

from healthguard.core.fleet.subjects import ActiveFinding, Node
from healthguard.core.options import RemediationOptions
from healthguard.core.planner.planner import Planner
from healthguard.core.remediation.drains import NOT_CLOSED, DrainTracker
from healthguard.core.remediation.soak import Soak
from healthguard.core.remediation.store import RemediationStore
from healthguard.core.rules import system_rules
from healthguard.core.rules.engine import RuleEngine
from healthguard.model.remediation import Attempt, Remediation

PAUSED = "the end of the pause"
_NO_RECORD = Remediation()


class Wait(NamedTuple):
    reason: str
    """People read it after the words "waits for"."""
    timeout: float | None = None
    """If the node stays in its step for this long, a ticket is opened."""


@dataclass(slots=True)
class NodeContext:
    """`RemediationManager` makes one for each visit to a node. It is not kept."""

    engine: RuleEngine
    planner: Planner
    store: RemediationStore
    drains: DrainTracker
    soak: Soak
    options: RemediationOptions
    node: Node
    now: float
    record: Remediation = field(init=False)
    """To read. A change is stored and undone only if it is made through `edit`."""
    reasons: list[ActiveFinding] = field(init=False)
    """The findings that keep the node out."""
    faults: list[ActiveFinding] = field(init=False)
    """The reasons that clear only after a repair."""
    unrepaired: list[ActiveFinding] = field(init=False)
    """The faults that have had no repair since they last showed."""
    hold: ActiveFinding | None = field(init=False)
    is_out: bool = field(init=False)
    """Whether the node has a reason to be out, has a slot, and may be written to."""
    repair_obstacle: str = ""
    """What `repair.is_blocked` has found, so that its action need not work it out again."""

    def __post_init__(self) -> None:
        self.record = self.store.records.get(self.node.key, _NO_RECORD)
        self.read_findings()

    def read_findings(self) -> None:
        """An action that opens, repairs or clears a finding must call this, if more rows can follow it."""
        self.reasons, self.faults, self.unrepaired, self.hold = reasons_of(self.node), [], [], None
        for active in self.reasons:
            if active.rule.clear == "repair" and active.finding.node:
                self.faults.append(active)
                if active.finding.repaired is None:
                    self.unrepaired.append(active)
            elif active.rule.name in system_rules.HOLDS:
                self.hold = self.hold or active
        self.is_out = bool(self.reasons) and self.node.key in self.planner.out and not self.planner.passive(self.node)

    def edit(self) -> Remediation:
        """The node's record, to change. Call it only for a real change, because the record is then encoded again."""
        self.record = self.store.edit(self.node.key)
        return self.record

    def log(self, text: str) -> None:
        self.store.log(self.node, text, self.now)

    def finish_attempt(self, ok: bool, note: str) -> None:
        self.store.finish_attempt(self.node, ok, note, self.now)

    def open_ticket(self, cause: str, text: str) -> None:
        """Tells people that the node is stuck, unless it already has such a ticket."""
        if not self.engine.findings.get(system_rules.STALLED, self.node):
            self.store.open_ticket(self.node, system_rules.STALLED, cause, text, self.now)

    def close_ticket(self) -> None:
        self.close_finding(system_rules.STALLED, "the node moved on")

    def close_finding(self, system_rule: str, because: str) -> None:
        if active := self.engine.findings.get(system_rule, self.node):
            self.engine.findings.close(active, self.now, because)
            self.read_findings()

    def has_timed_out(self, timeout: float) -> bool:
        """Whether the node has been in its step for this long, since its last pause or maintenance."""
        since = max(self.record.timeout_from, self.store.suspended_at.get(self.node.key, 0.0))
        return self.store.is_overdue(since, timeout, self.now)

    def obstacle(self, work: str | None = None) -> str | None:
        """What an eviction or a repair must wait for before it starts. `work` is what still runs on the node."""
        key, disrupting = self.node.key, self.store.disrupting
        if self.planner.paused:
            return PAUSED
        if not self.drains.is_closed(self.node):
            return NOT_CLOSED
        if work:
            return work
        if limit := self.planner.exceeded(key):
            return f"fewer nodes to want out than {limit} allows"
        if len(disrupting) - (key in disrupting) >= self.options.max_disrupting:
            return "a place under max_disrupting"
        return None


def keeps_out(active: ActiveFinding) -> bool:
    finding = active.finding
    return finding.action.out and not finding.dry_run and finding.rests_until is None


def reasons_of(node: Node) -> list[ActiveFinding]:
    return [active for active in node.findings.values() if keeps_out(active)]


def rebooted_since(node: Node, attempt: Attempt) -> bool:
    boots = node.record.boots
    return (
        boots.is_over(attempt.boot_id) or max(node.rebooted or 0, boots.began or boots.started or 0) > attempt.started
    )
