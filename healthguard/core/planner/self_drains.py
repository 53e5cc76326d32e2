"""Takes over the drains that a node's own Slurm hook wrote while the controller could not be reached.

The node's agent still holds the events behind such a drain, and sends them later. If a person has resumed the node in
between, those events must not take it out again, so their findings are suppressed. This is kept in memory only. The
node's mark stays until the agent has caught up, so a restarted controller learns it again.
"""

import math
from typing import NamedTuple

from healthguard.core.fleet.subjects import ActiveFinding, Node, Subject
from healthguard.core.options import OutsideRelease
from healthguard.core.planner.planner import Planner
from healthguard.core.rules import restore
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.undo import UndoDict, UndoLog
from healthguard.model.directive import BY_NODE
from healthguard.model.report import Report
from healthguard.model.scheduling import Mark, NodeView, Owner

AGENT = "agent"
RELEASED = "a person released the node"
CATCH_UP = 5.0
"""For this long after an agent's first report, its events count as old ones that it had held back."""
SAME_ACTION = 5.0
"""Two changes to a node may be one action if they are seen within this time and one polling interval."""


class LiftedDrain(NamedTuple):
    """A drain was removed from a node that bears its hook's mark. `OutsideReleases` judges that."""

    seen: tuple[ActiveFinding, ...]
    """The findings that the drain was for."""
    rebooted: bool
    was_released: bool = False
    """Whether this removal is known already, and was a release."""


class _Backlog(NamedTuple):
    """The faults of one node whose events its agent may still hold."""

    boot_id: str | None
    awaited: frozenset[str] = frozenset()
    """The ids of the findings that are known from the mark alone."""
    suppressed: frozenset[tuple[str, Subject]] = frozenset()
    """The rule and subject of the findings that a person has released."""
    marked_in: str | None = None
    """The scheduler in which the node's own mark is still to be removed."""
    until: float = math.inf


class SelfDrainAdopter:
    """Owns what is known of each node's backlog. `NodeSync` gives it the node views, and `Core` the reports."""

    def __init__(self, engine: RuleEngine, planner: Planner, undo: UndoLog) -> None:
        self._engine, self._planner = engine, planner
        self._taken = UndoDict[str, tuple[Mark, bool]](undo)
        """By node key: the last mark that was taken over, and whether its drain had been lifted."""
        self._backlogs = UndoDict[str, _Backlog](undo)
        self._lifted = UndoDict[str, LiftedDrain](undo)

    def take(self, scheduler: str, node: Node, view: NodeView, now: float) -> bool:
        """Returns whether the node wrote the view's mark itself."""
        mark, lifted = view.mark, view.stopped_by is Owner.NOBODY
        if mark is None or BY_NODE not in mark.boots:
            self._taken.pop(node.key, None)
            return False
        if self._taken.get(node.key) == (mark, lifted):
            return True
        self._taken[node.key] = mark, lifted
        boot_id, known = mark.boots[BY_NODE] or None, set(node.findings)
        marked = restore.adopt(self._engine, node, mark, view.reason, now)
        booted_since = any((view.booted_at or 0) > one.opened for one in mark.findings)
        rebooted = booted_since or node.record.boots.is_over(boot_id)
        backlog = self._backlog(node, boot_id)
        self._backlogs[node.key] = backlog._replace(
            awaited=backlog.awaited | {active.finding.id for active in marked if not active.finding.evidence.events},
            suppressed=backlog.suppressed - {(active.rule.name, active.subject) for active in marked},
        )
        if lifted:
            was_released = all((one.rule, one.opened) in node.record.released for one in mark.findings)
            self._lifted[node.key] = LiftedDrain(tuple(marked), rebooted, was_released)
            return True
        for active in marked:
            # A hook that could not ask the controller may drain for a finding that a person has already released.
            finding = active.finding
            was_released = (active.rule.name, finding.opened) in node.record.released and not finding.rests_until
            if was_released and finding.id not in known:
                self._engine.findings.close(active, now, RELEASED)
        self._notice_second_drain(scheduler, node, view, now)
        self._planner.found_mark(node.key, scheduler, view.action, now, within_limit=True)
        return True

    def _notice_second_drain(self, scheduler: str, node: Node, view: NodeView, now: float) -> None:
        """The hook's drain has taken the place of ours. So ours was removed, and a job came before we saw that."""
        plan = self._planner.plans.get(node.key)
        confirmed = plan.confirmed.get(scheduler) if plan and view.stopped_by is Owner.US else None
        if confirmed is None or self._planner.options.outside_release is OutsideRelease.FIRST:
            return
        # The hook and the controller can also drain a node at the same moment, for the same new fault.
        if now - confirmed.since > self._engine.timing.interval + SAME_ACTION:
            seen = tuple(active for active in node.findings.values() if active.finding.opened <= confirmed.since)
            self._lifted[node.key] = LiftedDrain(seen, rebooted=not confirmed.same_boot(view, node))

    def take_lifted(self, node: Node) -> LiftedDrain | None:
        """The removal that `take` has just found, if any."""
        lifted: LiftedDrain | None = self._lifted.pop(node.key, None)
        return lifted

    def remove_mark_later(self, scheduler: str, node: Node) -> None:
        """The node was released. Its own mark stays until its agent has caught up."""
        if backlog := self._backlogs.get(node.key):
            self._backlogs[node.key] = backlog._replace(marked_in=scheduler)
        self._planner.invalidate_writes(node.key)

    def release(self, node: Node, now: float, unseen: list[ActiveFinding], because: str = RELEASED) -> None:
        """A person returned the node to service.

        That does not clear the `unseen` findings, which they did not know of.
        """
        for active in node.findings.values():
            if active.rule.events and active not in unseen:
                backlog = self._backlogs.get(node.key)
                if node.reported is None or (backlog and active.finding.id in backlog.awaited):
                    backlog = backlog or _Backlog(active.finding.boot_id)
                    suppressed = backlog.suppressed | {(active.rule.name, active.subject)}
                    self._backlogs[node.key] = backlog._replace(suppressed=suppressed)
        seen = (active.finding for active in node.findings.values() if active not in unseen)
        if released := [(finding.rule, finding.opened) for finding in seen if finding.action.out]:
            self._engine.fleet.update(node, released=released)
        self._engine.clearer.release(node, now, unseen, because)

    def reported(self, node: Node, report: Report, now: float) -> None:
        """Call it after the rule engine has taken the report, and before the next step."""
        if report.events:
            restore.confirm(self._engine, node)
        backlog, findings = self._backlogs.get(node.key), self._engine.findings
        if backlog is None or report.source != AGENT:
            return
        backlog = self._backlogs[node.key] = backlog._replace(until=min(backlog.until, now + CATCH_UP))
        if report.events and report.boot_id == backlog.boot_id and now <= backlog.until:
            for rule, subject in backlog.suppressed:
                if (active := findings.get(rule, subject)) and active.finding.id in findings.changed:
                    findings.close(active, now, RELEASED)
            return
        del self._backlogs[node.key]
        if backlog.marked_in and (view := self._planner.views.get(node.key, {}).get(backlog.marked_in)):
            self._planner.plan_for(node.key, now).written.setdefault(backlog.marked_in, view.action)
            self._planner.replan(node.key)

    def forget(self, node: Node) -> None:
        self._taken.pop(node.key, None)
        self._backlogs.pop(node.key, None)

    def _backlog(self, node: Node, boot_id: str | None) -> _Backlog:
        backlog = self._backlogs.get(node.key)
        return backlog if backlog and backlog.boot_id == boot_id else _Backlog(boot_id)
