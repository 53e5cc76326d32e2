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
from healthguard.model.scheduling import NodeView, Owner
from healthguard.model.text import one_line

PAUSED = "the end of the pause"
CLAIMED = "someone else's"
"""The cause of the ticket for a node that waits for the end of someone else's cordon, drain or reservation."""
CALLED_OFF = "it was called off"
LEFT_ASLEEP = ". It is powered down; power it up once it is repaired"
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

    @property
    def was_never_repaired(self) -> bool:
        """During verification: whether a reboot has turned out to be none. The fault has then not shown again."""
        return any(active.finding.last_seen < self.record.since for active in self.unrepaired)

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
            self.edit().ticket_cause = cause
            self.store.open_ticket(self.node, system_rules.STALLED, cause, text, self.now)

    @property
    def ticket_cause(self) -> str | None:
        """The cause of the node's open ticket. It is empty for a ticket that an earlier version opened."""
        return self.record.ticket_cause if self.engine.findings.get(system_rules.STALLED, self.node) else None

    def tell(self, cause: str, text: str) -> None:
        """Makes the node's ticket say this. A ticket with another cause gives way."""
        if self.ticket_cause != cause:
            self.close_ticket()
        self.open_ticket(cause, text)
        ticket = self.engine.findings.get(system_rules.STALLED, self.node)
        if ticket and ticket.finding.summary != one_line(text):
            self.engine.findings.update(ticket, summary=one_line(text))

    def withdraw(self, cause: str) -> None:
        """The cause is over. The step's timeout starts again, so that another ticket does not follow at once."""
        if self.ticket_cause == cause:
            self.close_ticket()
            self.edit().timeout_from = self.now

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

    def claim(self) -> str | None:
        """Someone else's cordon, drain, taint or reservation, in words, unless `repair_despite` allows it."""
        allowed = self.options.repair_despite
        for scheduler, view in sorted(self.planner.views.get(self.node.key, {}).items()):
            if view.stopped_by is Owner.OTHERS:
                # Only a drain has a reason of its owner's. Beside someone else's cordon, the reason is ours.
                is_drain = scheduler in self.planner.options.schedulers_that(lambda can: can.has_drain_reasons)
                if (stop := "drain" if is_drain else "cordon") not in allowed:
                    reason = f" ({one_line(view.reason, 150)})" if is_drain and view.reason else ""
                    return f"someone else's {stop} in {scheduler}{reason}"
            if view.reservation and "reservation" not in allowed:
                return f"{one_line(view.reservation, 150)} in {scheduler}"
            for taint in view.taints if "taint" not in allowed else ():
                if not self._marks_a_pool(scheduler, view, taint):
                    return f"someone else's taint {taint} in {scheduler}"
        return None

    def _marks_a_pool(self, scheduler: str, view: NodeView, taint: str) -> bool:
        """Whether another node has it too.

        A taint that was added later counts as a pool's only if all nodes have it.
        """
        others = (
            views[scheduler] for key, views in self.planner.views.items() if key != self.node.key and scheduler in views
        )
        shares = (taint in other.taints for other in others)
        return (next(shares, False) and all(shares)) if taint in view.later_taints else any(shares)

    def wait_for_others(self, action: str) -> str | None:
        """If `claim` holds back an action such as "repair", this opens a ticket and returns what the node waits for."""
        if not (claim := self.claim()):
            return None
        text = f"healthguard does not {action} it until the end of {claim}; the setting repair_despite can allow that"
        self.tell(CLAIMED, text)
        return f"the end of {claim}"

    def powered_down_in(self) -> str | None:
        """The scheduler that has powered the node down, if it can also wake it."""
        views = self.planner.views.get(self.node.key, {})
        if not (down := [scheduler for scheduler, view in views.items() if view.powered_down]):
            return None
        can_wake = self.planner.options.schedulers_that(lambda can: can.wakes_nodes)
        return next((scheduler for scheduler in down if scheduler in can_wake), None)

    def obstacle(self, work: str | None = None) -> str | None:
        """What an eviction or a repair must wait for before it starts. `work` is what still runs on the node."""
        key, disrupting = self.node.key, self.store.disrupting
        if self.planner.paused:
            return PAUSED
        if not self.drains.is_closed(self.node):
            return NOT_CLOSED
        if claim := self.claim():
            return f"the end of {claim}"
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
