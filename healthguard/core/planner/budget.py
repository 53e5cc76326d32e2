"""Counts the slots of the disruption budget that are in use."""

from functools import cache

from healthguard.core.fleet.subjects import Node
from healthguard.core.planner.groups import Groups, title_of
from healthguard.core.planner.node_plan import NodePlan, acting_findings
from healthguard.core.planner.slots import Group, Headroom
from healthguard.core.rules.system_rules import HOLDS
from healthguard.core.undo import UndoDict, UndoLog, UndoSet
from healthguard.model.findings import HOLD, SCHEDULED_CHECK, Severity
from healthguard.model.hosts import fold
from healthguard.model.text import one_line

FLEET_LIMIT = "max_out"


class DisruptionBudget:
    """Sorts node keys by their use of a slot.

    It decides nothing: the planner calls `count` after each change of plan.
    """

    def __init__(self, groups: Groups, undo: UndoLog) -> None:
        self._groups = groups
        self.out = UndoSet[str](undo)
        self.in_slots = UndoSet[str](undo)
        """The nodes that are out and use a slot."""
        self._holds_in_slots = UndoDict[str, str](undo)
        """The names of the held nodes among them."""
        self.returning = UndoSet[str](undo)
        """The nodes whose plan is to be in service, but that a scheduler may still show as out."""
        self.refused = UndoSet[str](undo)
        """The nodes that are over a limit."""
        self.preemptible = UndoSet[str](undo)
        """The nodes that may lose their slot to one that pages."""
        self._refused_sick = UndoSet[str](undo)
        self._full_limits = UndoDict[bool, tuple[bool, set[Group]]](undo)
        """A cache for `exceeded`, by its argument `sick_only`."""

    def headroom(self, limit: int) -> Headroom:
        return Headroom(limit, len(self.in_slots), len(self.in_slots) + len(self.returning))

    def count(self, key: str, node: Node | None, plan: NodePlan) -> None:
        out, was_preemptible = plan.action.out and not plan.slotless, key in self.preemptible
        self.out.put(key, plan.action.out)
        self.in_slots.put(key, out)
        if out and node and is_held(node):
            self._holds_in_slots[key] = node.name
        elif key in self._holds_in_slots:
            del self._holds_in_slots[key]
        self.returning.put(key, not out and plan.out_written and not plan.slotless)
        self.refused.put(key, plan.over_limit)
        self._refused_sick.put(key, plan.over_limit and node is not None and is_sick(node))
        self.preemptible.put(key, out and node is not None and _is_preemptible(node))
        self._groups.count(key, out, key in self.returning)
        if not was_preemptible and key in self.preemptible:
            self._groups.mark_changed(key)
        self.clear_cache()

    def clear_cache(self) -> None:
        """Call it when a group's members have changed."""
        if self._full_limits:
            self._full_limits.clear()

    def exceeded(self, key: str, limit: int, sick_only: bool) -> str | None:
        """The name of a limit that applies to this node, and that keeps some node in service."""
        if sick_only not in self._full_limits:
            self._full_limits[sick_only] = self._limits_behind(self._refused_sick if sick_only else self.refused)
        by_fleet, by_groups = self._full_limits[sick_only]
        if by_fleet and self.headroom(limit).occupied >= limit:
            return FLEET_LIMIT
        group = next((group for group in self._groups.of(key) if group in by_groups), None)
        return group and f"the limit for {title_of(group)}"

    def holds_in_the_way(self, key: str) -> str:
        if key not in self.refused:
            return ""
        groups, holds = self._groups.full_groups(key), self._holds_in_slots
        keys = holds.keys() & set().union(*map(self._groups.out, groups)) if groups else holds.keys()
        names = one_line(fold(holds[one] for one in keys), 80)
        way_out = "release a held node, or set limits.count_holds to false"
        return f"holds use {len(keys)} of its places ({names}): {way_out}" if keys else ""

    def _limits_behind(self, refused: set[str]) -> tuple[bool, set[Group]]:
        """Whether only the fleet's limit refuses any of these nodes, and which of their groups are full."""
        headroom, by_fleet, by_groups = cache(self._groups.headroom), False, set[Group]()
        for groups in set(map(self._groups.of, refused)):
            by_fleet |= all(headroom(group).assigned < headroom(group).limit for group in groups)
            by_groups.update(group for group in groups if headroom(group).occupied >= headroom(group).limit)
        return by_fleet, by_groups


def is_sick(node: Node) -> bool:
    """Whether something other than a person's hold or a scheduled check wants the node out."""
    return any(one.action.out and one.rule not in (HOLD, SCHEDULED_CHECK) for one in acting_findings(node))


def is_held(node: Node) -> bool:
    """Whether a person holds the node, or has adopted its drain. healthguard's own holds always need a slot."""
    return any(active.rule.name == HOLD for active in node.findings.values())


def _is_preemptible(node: Node) -> bool:
    """Whether the node is out for tickets only, and is neither held nor repaired."""
    return not any(
        finding.severity is Severity.PAGE or finding.rule in HOLDS or finding.repaired is not None
        for finding in acting_findings(node)
    )
