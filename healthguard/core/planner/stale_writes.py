"""Tells a former leader's late write from what a person, or a lost database, would explain.

A write that was in flight when its controller froze can land at any time after the take-over.
"""

from healthguard.core.planner.planner import Planner
from healthguard.model.findings import Action
from healthguard.model.scheduling import NodeView

LATE_RELEASE_WITHIN = 3600.0


class StaleWriteDetector:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._placed: set[str] = set()
        """The nodes that the former leader may have been writing to. It stored a placement before each write."""
        self._unconfirmed: set[tuple[str, str]] = set()
        """By scheduler and node key, where that write may have been one that lifts our marks."""
        self._until = 0.0

    def begin(self, now: float) -> None:
        """Call it on taking over, before any scheduler is read."""
        plans = self._planner.plans
        self._placed, self._until = set(plans), now + LATE_RELEASE_WITHIN
        self._unconfirmed = {
            (scheduler, key) for key, one in plans.items() for scheduler in one.written.keys() - one.standing
        }
        self._planner.unfenced = {
            (scheduler, key) for scheduler, key in self._unconfirmed if plans[key].written[scheduler].out
        }

    def marked_late(self, key: str, view: NodeView) -> bool:
        """Asked of marks that no placement accounts for. The database knows this node, so it has lost nothing."""
        return key in self._placed and view.mark is not None

    def lifted_late(self, scheduler: str, key: str, view: NodeView, now: float) -> bool:
        """Asked when our cordon or drain has gone. `uncordon` and `resume` leave our note of the findings behind."""
        if (scheduler, key) not in self._unconfirmed or now > self._until:
            return False
        noted_out = view.mark is not None and any(one.action.out for one in view.mark.findings)
        # A node that is over the limit has such a note too, and is avoided.
        if noted_out and view.action is not Action.AVOID:
            return False
        self._unconfirmed.discard((scheduler, key))
        return True
