"""Who has a place under the limits, who is giving one up, and who was refused. The planner decides; this counts."""

from functools import cache

from healthguard.core.fleet.subjects import Node
from healthguard.core.planner.groups import Groups, title_of
from healthguard.core.planner.limits import Group, Headroom
from healthguard.core.planner.node_plan import NodePlan, acting_findings
from healthguard.core.rules.system_rules import HOLDS
from healthguard.model.findings import HOLD, SCHEDULED_CHECK, Severity

FLEET = "max_out"


class DisruptionBudget:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self.out: set[str] = set()
        self.leaving: set[str] = set()
        self.refused: set[str] = set()
        self.yielding: set[str] = set()
        """The nodes whose place a paging one may take."""
        self._refused_sick: set[str] = set()
        self._refusals: dict[bool, tuple[bool, set[Group]]] = {}

    def room(self, limit: int) -> Headroom:
        return Headroom(limit, len(self.out), len(self.out) + len(self.leaving))

    def count(self, key: str, node: Node | None, plan: NodePlan) -> None:
        out, yielded = plan.action.out, key in self.yielding
        for members, belongs in (
            (self.out, out),
            (self.leaving, plan.out_written and not out),
            (self.refused, plan.over_limit),
            (self._refused_sick, plan.over_limit and node and is_sick(node)),
            (self.yielding, out and node and _may_yield(node)),
        ):
            (members.add if belongs else members.discard)(key)
        self._groups.count(key, out, key in self.leaving)
        if not yielded and key in self.yielding:
            self._groups.mark_changed(key)
        self.forget_refusals()

    def forget_refusals(self) -> None:
        """Call when a group's members have changed."""
        self._refusals.clear()

    def exceeded(self, key: str, limit: int, sick_only: bool) -> str | None:
        """The name of a limit over this node that keeps some node in service."""
        if sick_only not in self._refusals:
            self._refusals[sick_only] = self._blame(self._refused_sick if sick_only else self.refused)
        by_fleet, by_groups = self._refusals[sick_only]
        if by_fleet and self.room(limit).occupied >= limit:
            return FLEET
        group = next((group for group in self._groups.of(key) if group in by_groups), None)
        return group and f"the limit for {title_of(group)}"

    def _blame(self, refused: set[str]) -> tuple[bool, set[Group]]:
        """Whether any of these nodes has room in all of its groups, and the full groups among theirs."""
        room, by_fleet, by_groups = cache(self._groups.room), False, set[Group]()
        for groups in set(map(self._groups.of, refused)):
            by_fleet |= all(room(group).spoken_for < room(group).limit for group in groups)
            by_groups.update(group for group in groups if room(group).occupied >= room(group).limit)
        return by_fleet, by_groups


def is_sick(node: Node) -> bool:
    """Whether more than a person's hold or a scheduled check wants a node out."""
    return any(one.action.out and one.rule not in (HOLD, SCHEDULED_CHECK) for one in acting_findings(node))


def _may_yield(node: Node) -> bool:
    """Whether a node is out for a ticket alone, and neither held nor in repair."""
    return not any(
        finding.severity is Severity.PAGE or finding.rule in HOLDS or finding.repaired is not None
        for finding in acting_findings(node)
    )
