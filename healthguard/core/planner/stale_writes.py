"""Recognises a write that a former leader sent before it froze, and that arrived after the take-over."""

from healthguard.core.planner.planner import Planner
from healthguard.core.undo import Undoable, UndoLog, UndoSet
from healthguard.model.findings import Action
from healthguard.model.scheduling import NodeView

LATE_RELEASE_WITHIN = 3600.0


class StaleWriteDetector(Undoable):
    """`NodeSync` asks it before it takes a change to our marks for a person's release, or for a lost database."""

    def __init__(self, planner: Planner, undo: UndoLog) -> None:
        super().__init__(undo)
        self._planner = planner
        self._had_plans = frozenset[str]()
        """The nodes that the former leader may have been writing to. It stored a plan before each write."""
        self._unconfirmed = UndoSet[tuple[str, str]](undo)
        """By scheduler and node key: where that write may be one that lifts our marks."""
        self._until = 0.0

    def begin(self, now: float) -> None:
        """Call it on taking over, before any scheduler is read."""
        plans = self._planner.plans
        self._had_plans, self._until = frozenset(plans), now + LATE_RELEASE_WITHIN
        for key, plan in plans.items():
            for scheduler in plan.written.keys() - plan.confirmed:
                self._unconfirmed.add((scheduler, key))
                self._planner.write_status.unfenced.put((scheduler, key), plan.written[scheduler].out)

    def marked_late(self, key: str, view: NodeView) -> bool:
        """Whether a mark that no plan explains is such a write. If so, the database has not been lost."""
        return key in self._had_plans and view.mark is not None

    def lifted_late(self, scheduler: str, key: str, view: NodeView, now: float) -> bool:
        """Whether such a write removed our cordon or drain, and not a person."""
        if (scheduler, key) not in self._unconfirmed or now > self._until:
            return False
        # A person's `uncordon` or `resume` leaves our note of the findings on the node. Our own write leaves it only
        # on a node that is over the limit, and that node is avoided.
        noted_out = view.mark is not None and any(one.action.out for one in view.mark.findings)
        if noted_out and view.action is not Action.AVOID:
            return False
        self._unconfirmed.discard((scheduler, key))
        return True
