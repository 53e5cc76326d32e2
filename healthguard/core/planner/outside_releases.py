"""Decides whether someone who removes our cordon or drain has released the node."""

from healthguard.core.fleet.subjects import ActiveFinding, Node
from healthguard.core.planner.planner import Planner
from healthguard.core.planner.self_drains import SelfDrainAdopter
from healthguard.core.planner.stale_writes import StaleWriteDetector
from healthguard.core.planner.writes import MAX_MARKED
from healthguard.model.findings import HOLD
from healthguard.model.scheduling import NodeView, Owner


class OutsideReleases:
    """`NodeSync` gives it each node view."""

    def __init__(self, planner: Planner, self_drains: SelfDrainAdopter, stale_writes: StaleWriteDetector) -> None:
        self._planner, self._self_drains, self._stale_writes = planner, self_drains, stale_writes

    def take(self, scheduler: str, node: Node, view: NodeView, now: float) -> None:
        """Releases the node if a person has removed our cordon or drain, or a drain that we were adopting."""
        if (plan := self._planner.edit(node.key)) is None:
            return
        prefix = plan.adopting.get(scheduler)
        if prefix and not (view.stopped_by is Owner.OTHERS and (view.reason or "").startswith(prefix)):
            del plan.adopting[scheduler]
            if view.stopped_by is Owner.NOBODY and not node.in_maintenance:
                self._planner.invalidate_writes(node.key)
                self._self_drains.release(node, now, [one for one in node.findings.values() if one.rule.name != HOLD])
        if scheduler in plan.confirmed and view.stopped_by is not Owner.US:
            confirmed = plan.confirmed.pop(scheduler)
            self._planner.invalidate_writes(node.key)
            lifted = view.stopped_by is Owner.NOBODY and confirmed.same_boot(view, node)
            if lifted and not self._stale_writes.lifted_late(scheduler, node.key, view, now):
                self._self_drains.release(node, now, _not_in_mark(node, view))


def _not_in_mark(node: Node, view: NodeView) -> list[ActiveFinding]:
    """The findings that want the node out and are not in its mark. They may have opened after the person acted."""
    if view.mark is None or len(view.mark.findings) >= MAX_MARKED:
        return []
    marked = {(finding.rule, finding.opened) for finding in view.mark.findings}
    wanting_out = (active for active in node.findings.values() if active.finding.action.out)
    return [active for active in wanting_out if (active.finding.rule, active.finding.opened) not in marked]
