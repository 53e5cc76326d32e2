"""Notices when what the messages have said about a node is no longer true.

Many things can change that: a scheduler, a write, a pause, an eviction, a repair. So none of them has to tell the
incidents. The nodes that have a plan or an incident are looked at in turn, and compared with what was last said.
"""

import math
import zlib
from collections.abc import Collection

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import Node
from healthguard.core.incidents.incident import Member
from healthguard.core.planner.outcome import Outcome, outcome_of
from healthguard.core.planner.planner import Planner
from healthguard.core.undo import Undoable, UndoDict, UndoLog

LOOK_EVERY = 1.0
NODES_AT_ONCE = 500
OVERDUE_AFTER = 10.0
"""How long a write may take before messages say that the scheduler does not show it."""


class OutcomeWatch(Undoable):
    """A part of `IncidentManager`. What was last said of a node is stored in its `Member`."""

    def __init__(self, planner: Planner, fleet: Fleet, repairing_timeout: float, undo: UndoLog) -> None:
        super().__init__(undo)
        self._planner, self._fleet, self._repairing_timeout = planner, fleet, repairing_timeout
        self._looked = -math.inf
        self._queue: tuple[str, ...] = ()
        self._awaited = UndoDict[str, tuple[float, str | None]](undo)
        """By node key: since when a write has been on its way, and the `news` that it will bring."""

    def due(self, members: Collection[str], now: float) -> tuple[str, ...]:
        """The members and planned nodes to look at in this step."""
        planner = self._planner
        if not planner.options.schedulers or now - self._looked < LOOK_EVERY:
            return ()
        queue = self._queue or tuple(sorted({*members, *planner.plans, *self._awaited}))
        if queue:
            self._looked, self._queue = now, queue[NODES_AT_ONCE:]
        return queue[:NODES_AT_ONCE]

    def nodes_of(self, key: str, member: Member | None = None) -> list[Node]:
        """A member is a node, or a job with several nodes."""
        if node := self._fleet.nodes.get(key):
            return [node]
        self._forget(key)
        return [node for name in (member.nodes if member else ()) if (node := self._fleet.find(name))]

    def look(self, node: Node, now: float) -> Outcome:
        """The node's outcome. A write that has been on its way for too long is marked as overdue."""
        overdue, key = self._planner.write_status.overdue, node.key
        overdue.discard(key)
        outcome = outcome_of(self._planner, node)
        if not outcome.awaited:
            self._forget(key)
        elif key not in self._awaited or self._awaited[key][1] != outcome.news:
            self._awaited[key] = now, outcome.news
        elif now - self._awaited[key][0] >= OVERDUE_AFTER:
            overdue.add(key)
            return outcome_of(self._planner, node)
        return outcome

    def _forget(self, key: str) -> None:
        if key in self._awaited:
            del self._awaited[key]
            self._planner.write_status.overdue.discard(key)

    def is_out(self, key: str) -> bool:
        """Whether we have this node out, or a scheduler may still show that. A new plan is not counted yet."""
        plan, node = self._planner.plans.get(key), self._fleet.nodes.get(key)
        return bool(plan and node and (plan.out_written or (plan.action.out and not self._planner.passive(node))))

    def is_not_back(self, key: str, now: float) -> bool:
        """For a node whose findings have cleared: whether a scheduler may still show our mark.

        A node that its scheduler drops during our repair is not back either. It may return with the same fault.
        """
        node = self._fleet.nodes.get(key)
        if node and node.record.removed is not None and key in self._planner.write_status.in_repair:
            return now - node.record.removed < self._repairing_timeout
        # Where nothing may be written, the mark is never lifted, so there is nothing to wait for.
        plan = self._planner.plans.get(key)
        return bool(node and plan and plan.out_written and not plan.action.out and not self._planner.passive(node))


def digest_of(outcomes: list[Outcome]) -> str | None:
    """A short form of their `news`, to store. None if any of it is unknown."""
    news = [one.news for one in outcomes if one.news is not None]
    return f"{zlib.crc32(repr(news).encode()):08x}" if len(news) == len(outcomes) else None
