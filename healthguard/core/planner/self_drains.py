"""Takes over the drains that nodes wrote themselves, and squares them with the events that arrive later.

A person may have resumed such a node before its agent could tell of the fault. The events that the agent then delivers
are old news. Which faults are pardoned is kept in memory; the node's mark stays until the agent has caught up, so a
restart learns it again.
"""

import math
from dataclasses import dataclass, field

from healthguard.core.fleet.subjects import ActiveFinding, Node, Subject
from healthguard.core.planner.planner import Planner
from healthguard.core.rules import restore
from healthguard.core.rules.engine import RuleEngine
from healthguard.model.directive import BY_NODE
from healthguard.model.report import Report
from healthguard.model.scheduling import Mark, NodeView, Owner

AGENT = "agent"
CATCH_UP = 5.0
"""From an agent's first report, how long its events can still be a backlog."""


@dataclass
class Backlog:
    """Faults whose events the node's agent may still hold."""

    boot_id: str | None
    awaited: set[str] = field(default_factory=set)
    """Finding ids."""
    suppressed: list[tuple[str, Subject]] = field(default_factory=list)
    untidy: str | None = None
    """The scheduler in which the node still bears its own mark."""
    until: float = math.inf


class SelfDrainAdopter:
    def __init__(self, engine: RuleEngine, planner: Planner) -> None:
        self._engine, self._planner = engine, planner
        self._taken: dict[str, tuple[Mark, bool]] = {}
        self._backlogs: dict[str, Backlog] = {}

    def take(self, scheduler: str, node: Node, view: NodeView, now: float) -> bool:
        """Returns whether the view's mark is the node's own."""
        mark, lifted = view.mark, view.stopped_by is Owner.NOBODY
        if mark is None or BY_NODE not in mark.boots:
            self._taken.pop(node.key, None)
            return False
        if self._taken.get(node.key) == (mark, lifted):
            return True
        self._taken[node.key] = mark, lifted
        boot_id = mark.boots[BY_NODE] or None
        known = set(node.findings)
        cases = restore.adopt(self._engine, node, mark, view.reason, now)
        backlog = self._backlog(node, boot_id)
        backlog.awaited |= {active.finding.id for active in cases if not active.finding.evidence.events}
        faults = [(active.rule.name, active.subject) for active in cases]
        backlog.suppressed = [fault for fault in backlog.suppressed if fault not in faults]
        rebooted = boot_id in node.record.boots.past or any(
            (view.booted_at or 0) > finding.opened for finding in mark.findings
        )
        for active in cases:
            # A hook that could not ask the controller has drained for what a person has since released.
            stale = (active.rule.name, active.finding.opened) in node.record.released and not active.finding.rests_until
            if stale and active.finding.id not in known:
                self._engine.findings.close(active, now, "a person released the node")
        if lifted and not rebooted and not node.in_maintenance:
            backlog.untidy = scheduler
            self._planner.invalidate_writes(node.key)
            self.release(node, now, [active for active in node.findings.values() if active not in cases])
        else:
            self._planner.found(node.key, scheduler, view.action, now, within_limit=True)
        return True

    def release(self, node: Node, now: float, unseen: list[ActiveFinding]) -> None:
        """A person put the node back to work."""
        for active in node.findings.values():
            if active.rule.events and active not in unseen:
                backlog = self._backlogs.get(node.key)
                if node.reported is None or (backlog and active.finding.id in backlog.awaited):
                    backlog = backlog or self._backlog(node, active.finding.boot_id)
                    backlog.suppressed.append((active.rule.name, active.subject))
        self._engine.clearer.release(node, now, unseen)

    def reported(self, node: Node, report: Report, now: float) -> None:
        """Call once the engine has taken a node's own report, and before the next decision."""
        if report.events:
            restore.confirm(self._engine, node)
        backlog = self._backlogs.get(node.key)
        if backlog is None or report.source != AGENT:
            return
        backlog.until = min(backlog.until, now + CATCH_UP)
        if report.events and report.boot_id == backlog.boot_id and now <= backlog.until:
            for rule, subject in backlog.suppressed:
                if (
                    active := self._engine.findings.get(rule, subject)
                ) and active.finding.id in self._engine.findings.changed:
                    self._engine.findings.close(active, now, "a person released the node")
            return
        del self._backlogs[node.key]
        if backlog.untidy and (view := self._planner.views.get(node.key, {}).get(backlog.untidy)):
            plan = self._planner.plan_for(node.key, now)
            plan.written.setdefault(backlog.untidy, view.action)
            self._planner.touched.add(node.key)

    def forget(self, node: Node) -> None:
        self._taken.pop(node.key, None)
        self._backlogs.pop(node.key, None)

    def _backlog(self, node: Node, boot_id: str | None) -> Backlog:
        backlog = self._backlogs.get(node.key)
        if backlog is None or backlog.boot_id != boot_id:
            backlog = self._backlogs[node.key] = Backlog(boot_id)
        return backlog
