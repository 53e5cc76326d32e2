"""Decides what each node should bear, from all of its open findings and within the limits.

Only nodes that were touched are looked at again. The outcome is an intent for each of a node's schedulers, which the
caller may hand over once the placements are stored.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from healthguard.core.fleet.subjects import Node, facts_of
from healthguard.core.planner.budget import DisruptionBudget
from healthguard.core.planner.groups import GroupLimit, Groups
from healthguard.core.planner.intents import in_words
from healthguard.core.planner.limits import Group, Quota, SlotQueue, admit
from healthguard.core.planner.node_plan import Mode, NodePlan, noteworthy
from healthguard.core.planner.writes import NodeWrite, orders_for, read_back
from healthguard.core.rules.engine import RuleEngine
from healthguard.model.findings import Action, Severity, strongest
from healthguard.model.scheduling import Intent, NodeView
from healthguard.model.selector import Selector


@dataclass(frozen=True)
class PlannerOptions:
    cluster: str = "default"
    mode: Mode = Mode.ENFORCE
    max_out: Quota = field(default_factory=lambda: Quota.parse("10%"))
    enforce_on: Selector | None = None
    schedulers: dict[str, Selector | None] = field(default_factory=dict)
    """Each scheduler's `match`. With no scheduler, every node counts as managed and nothing is written."""
    per_group: tuple[GroupLimit, ...] = ()


class ActionChange(NamedTuple):
    """A node's action, or whether it is over the limit, has changed."""

    key: str
    node: str
    action: Action
    over_limit: bool


class Planner:
    def __init__(self, engine: RuleEngine, terms: PlannerOptions) -> None:
        self.terms = terms
        self._nodes = engine.fleet.nodes
        self.placements: dict[str, NodePlan] = {}
        self.views: dict[str, dict[str, NodeView]] = {}
        """By node key, then by scheduler. Only managed nodes have them."""
        self.managed: set[str] = set()
        self.touched: set[str] = set()
        self.unsaved: set[str] = set()
        self.stuck: dict[tuple[str, str], str] = {}
        """Why a write keeps failing, by scheduler and node key."""
        self.groups = Groups(terms.per_group)
        self._places = DisruptionBudget(self.groups)
        self.out = self._places.out
        self._waiting = SlotQueue()
        self._hopeful: set[str] = set()
        """The waiting nodes that have not been refused: newcomers, and those that were promised a place."""
        self._pinned: set[str] = set()
        self.paused = False
        self.unknown: set[str] = set()
        """Schedulers that have not been read, and of which the database knows no node."""
        self.lost_database = False
        """Whether marks have been found that the database did not explain."""
        self.unfenced: set[tuple[str, str]] = set()
        """By scheduler and node key: where a former leader's write may land, until an order has been carried out."""
        self._round = 0
        self._valid_since: dict[str, dict[str, int]] = {}
        """By node key, then by scheduler: the first round whose orders may still be carried out."""
        self._before: dict[str, tuple[Action, bool]] = {}
        self._shared_under = 0
        self._reshare = False

    @property
    def fleet_size(self) -> int:
        return len(self.managed if self.terms.schedulers else self._nodes)

    @property
    def limit(self) -> int:
        return self.terms.max_out.of(self.fleet_size)

    @property
    def round(self) -> int:
        """Counts the plans that had something to look at."""
        return self._round

    @property
    def over_limit(self) -> int:
        """How many nodes any limit keeps in service."""
        return len(self._places.refused)

    def exceeded(self, key: str, sick_only: bool = True) -> str | None:
        """The name of the fleet's limit, or that of one of this node's groups, if it keeps some node in service."""
        return self._places.exceeded(key, self.limit, sick_only)

    def is_managed(self, key: str) -> bool:
        return key in (self.managed if self.terms.schedulers else self._nodes)

    def restore(self, key: str, placement: NodePlan) -> None:
        for known in (placement.written, placement.standing):
            for scheduler in known.keys() - self.terms.schedulers.keys():
                del known[scheduler]
        if placement.action.out and not placement.bears_out and self.terms.schedulers:
            # It was out on paper only, so it queues for a place like any other.
            placement.action = Action.NONE
        self.placements[key] = placement
        self.touched.add(key)

    def regroup(self, key: str, groups: Iterable[Group]) -> bool:
        """Returns whether the node's groups changed."""
        if not self.groups.assign(key, groups):
            return False
        self._places.forget_refusals()
        if placement := self.placements.get(key):
            if placement.action.out and not placement.bears_out:
                # It got its place before these limits were known to apply.
                self._give(key, Action.NONE, placement.since)
            self._count(key)
            self.touched.add(key)
        self._reshare = True
        return True

    def set_paused(self, paused: bool) -> list[str]:
        """Returns the nodes that the pause keeps, or kept, in service."""
        if paused == self.paused:
            return []
        self.paused = paused
        kept_in = []
        for key, placement in self.placements.items():
            views = self.views.get(key, {}).values()
            shown = any(view.action.out for view in views) if views else placement.bears_out
            withheld = paused and placement.action.out and not shown and not placement.adopting
            if withheld or placement.withheld or (placement.wanted.out and not placement.action.out):
                kept_in.append(key)
                placement.withheld = withheld
                self.overtake(key)
        return kept_in

    @property
    def unread(self) -> set[str]:
        """Schedulers that likely bear marks which nothing here counts. Until they are read, no node gets a place.

        Without a sign of a lost database this is a first start, at which one dead scheduler must not hold up another.
        """
        return self.unknown if self.lost_database else set()

    def note_read(self, scheduler: str) -> None:
        if scheduler in self.unread:
            self.touched.update(self.placements)
        self.unknown.discard(scheduler)

    def awaited(self, key: str) -> str | None:
        """The unread schedulers that keep a node in service, if any do."""
        placement = self.placements.get(key)
        kept_in = placement and placement.wanted.out and not placement.action.out
        return " and ".join(sorted(self.unread)) if kept_in and self.unread else None

    def kept_in_by_pause(self, key: str) -> bool:
        placement = self.placements.get(key)
        if not self.paused or placement is None or not placement.wanted.out:
            return False
        shown = any(view.action.out for view in self.views.get(key, {}).values())
        return not placement.action.out or (placement.withheld and not shown)

    def note_maintenance(self, key: str) -> None:
        """It began or ended. Whatever happens to our marks in between is no release."""
        if placement := self.placements.get(key):
            placement.standing.clear()
        self.groups.stir(key)
        self.overtake(key)

    def adopt(self, key: str, scheduler: str, prefix: str, now: float) -> None:
        """The node is out already, so it has a place whatever the limits say."""
        placement = self.placement(key, now)
        placement.adopting[scheduler], placement.withheld = prefix, False
        self.found(key, scheduler, Action.CORDON, now)

    def placement(self, key: str, now: float) -> NodePlan:
        if key not in self.placements:
            self.placements[key] = NodePlan(now)
        return self.placements[key]

    def found(self, key: str, scheduler: str, action: Action, now: float, within_limit: bool = False) -> None:
        """A node bears marks that no placement accounts for. If they have it out, it has a place.

        With `within_limit` it has to queue when there is none: a hook drains first, and counts afterwards.
        """
        placement = self.placement(key, now)
        placement.written[scheduler] = action
        if action.out and not placement.action.out:
            full = within_limit and (len(self.out) >= self.limit or self.groups.spare(key) == 0)
            self._give(key, Action.AVOID if full else action, now, over_limit=full)
        self.overtake(key)

    def set_stuck(self, order: NodeWrite, cause: str | None) -> bool:
        """Returns whether the node's writes have begun or ceased to be stuck."""
        before = self.stuck.pop((order.scheduler, order.key), None)
        if cause:
            self.stuck[order.scheduler, order.key] = cause
        if changed := bool(cause) != bool(before):
            self._reshare = True
            self.groups.stir(order.key)
        return changed

    def overtake(self, key: str) -> None:
        """Something has happened that makes the intents already given for a node wrong."""
        self._valid_since.pop(key, None)
        self.touched.add(key)

    def _in_rollout(self, node: Node) -> bool:
        rollout = self.terms.enforce_on
        if rollout and rollout.needs_scheduler and node.facts is None:
            # Until its scheduler has been read, a node stays on the side where it was.
            placement = self.placements.get(node.key)
            return placement is not None and (placement.action.out or placement.over_limit)
        return rollout is None or rollout.covers(facts_of(node))

    def passive(self, node: Node) -> str | None:
        """Why nothing may be written about a node, if that is so."""
        if self.terms.mode is not Mode.ENFORCE:
            return f"mode {self.terms.mode}"
        return None if self._in_rollout(node) else "outside enforce_on"

    def halted(self, node: Node) -> str | None:
        """What keeps a node from being emptied, repaired or verified just now, if anything does."""
        if node.record.maintenance:
            return "maintenance"
        return next((f"maintenance ({spell.why})" for spell in node.record.upkeep.values()), None)

    def pin(self, key: str, pinned: bool) -> None:
        """A node that is being evicted or repaired keeps its place, whoever else wants one."""
        if pinned != (key in self._pinned):
            (self._pinned.add if pinned else self._pinned.discard)(key)
            self.groups.stir(key)
            self._reshare = True

    def describe(self, node: Node) -> str:
        if not self.terms.schedulers:
            return "not touched: no scheduler is configured"
        placement = self.placements.get(node.key)
        if halted := self.halted(node):
            return f"left as it is until the end of {halted}"
        if self.kept_in_by_pause(node.key):
            return "still in service: healthguard is paused"
        if (awaited := self.awaited(node.key)) and not self.passive(node):
            return f"still in service: until {awaited} can be read, it is not known how many nodes are out"
        for scheduler in node.record.schedulers:
            if cause := self.stuck.get((scheduler, node.key)):
                return f"NOT yet changed in {scheduler}: {cause}"
        if any(case.finding.rests_until for case in node.cases.values()) and not noteworthy(node):
            return "left in service: a person released it"
        return in_words(placement, self.is_managed(node.key), self.passive(node), self.groups.full(node.key))

    def plan(self, now: float) -> tuple[list[NodeWrite], list[ActionChange]]:
        if not self.touched and not self._reshare and self._shared_under == self.limit:
            return [], []
        self._shared_under, self._reshare = self.limit, False
        self._round += 1
        touched, self.touched = self.touched, set()
        for key in touched:
            self._want(key, now)
        self._share_places(now)
        before, self._before = self._before, {}
        orders: list[NodeWrite] = []
        moves = []
        for key in sorted(touched | before.keys()):
            placement, node = self.placements.get(key), self._nodes.get(key)
            valid = self._valid_since.pop(key, {})
            if placement is None:
                continue
            if given := list(self._orders(node, placement)) if node else []:
                orders += given
                self._valid_since[key] = {one.scheduler: valid.get(one.scheduler, one.round) for one in given}
            if key in before and before[key] != (placement.action, placement.over_limit):
                moves.append(ActionChange(key, node.name if node else key, placement.action, placement.over_limit))
            self.unsaved.add(key)
            self._drop_if_idle(key)
        orders.sort(key=lambda order: not order.intent.action.out)
        return orders, moves

    def _want(self, key: str, now: float) -> None:
        node = self._nodes.get(key)
        findings = noteworthy(node) if node and self.is_managed(key) else []
        if not findings and key not in self.placements:
            return
        placement = self.placement(key, now)
        self._waiting.discard(key)
        self._hopeful.discard(key)
        self.groups.unpark(key)
        # A node that waits for something else is not over the limit, unless it has yet to give up a place.
        ousted = placement.over_limit and placement.bears_out
        if node and node.in_maintenance and self.is_managed(key):
            self._give(key, placement.action, now, over_limit=ousted)
            return
        wanted = placement.wanted = strongest(finding.action for finding in findings)
        if not wanted.out:
            placement.adopting, placement.withheld = {}, False
        has_place = placement.action.out or (placement.bears_out and not placement.over_limit)
        if not wanted.out or has_place:
            self._give(key, wanted, now)
        elif node and not self._in_rollout(node):
            self._give(key, Action.NONE, now)
        elif self.paused or self.unread:
            self._give(key, Action.AVOID, now, over_limit=ousted)
        else:
            asking = [finding for finding in findings if finding.action.out]
            pages = any(finding.severity is Severity.PAGE for finding in asking)
            self._waiting.add(key, pages, min(finding.opened for finding in asking))
            self._hopeful.add(key)
            self._count(key)

    def _share_places(self, now: float) -> None:
        """Looks only at the head of the queue and at the hopeful, so a long queue costs nothing."""
        while True:
            for key in list(self.groups.take_stirred()):
                self._want(key, now)
            fleet, leaving = self._places.room(self.limit), self._places.leaving
            admission = admit(self._waiting, self._victims, leaving, fleet, self.groups.of, self.groups.room)
            for key in admission.parked:
                self._waiting.discard(key)
                self.groups.park(key)
            for key in admission.granted:
                self._waiting.discard(key)
                self._give(key, self.placements[key].wanted, now)
            self._hopeful.difference_update(admission.granted)
            if not admission.displaced:
                break
            for key in admission.displaced:
                self._give(key, Action.AVOID, now, over_limit=True)
                self._want(key, now)
        # A place is as good as free only if the node in it can be written to.
        freeing = sum(map(self._can_leave, self._places.leaving)) if admission.promised else 0
        hopeful, self._hopeful = self._hopeful, set(admission.promised[:freeing])
        for key in hopeful | self._hopeful:
            refused = key not in self._hopeful or self.placements[key].over_limit
            self._give(key, Action.AVOID, now, over_limit=refused)

    def _victims(self, groups: list[Group]) -> Iterator[str]:
        """The latest to go out first."""
        keys = self._places.yielding.intersection(*map(self.groups.out, groups)) - self._pinned
        yield from filter(self._can_leave, sorted(keys, key=lambda key: (-self.placements[key].since, key)))

    def _can_leave(self, key: str) -> bool:
        if self._nodes[key].in_maintenance:
            return False
        marked_in = [scheduler for scheduler, action in self.placements[key].written.items() if action.out]
        return not marked_in or not (
            self.passive(self._nodes[key]) or any((scheduler, key) in self.stuck for scheduler in marked_in)
        )

    def _give(self, key: str, action: Action, now: float, over_limit: bool = False) -> None:
        placement = self.placements[key]
        if (action, over_limit) != (placement.action, placement.over_limit):
            self._before.setdefault(key, (placement.action, placement.over_limit))
            if action.rank < placement.action.rank:
                placement.standing.clear()
            if action is not placement.action:
                placement.since = now
                self._valid_since.pop(key, None)
            placement.action, placement.over_limit = action, over_limit
        self._count(key)

    def _count(self, key: str) -> None:
        self._places.count(key, self._nodes.get(key), self.placements[key])

    def _orders(self, node: Node, placement: NodePlan) -> Iterator[NodeWrite]:
        if self.passive(node) or node.in_maintenance or (placement.withheld and self.kept_in_by_pause(node.key)):
            return
        yield from orders_for(node, placement, self.views.get(node.key, {}), self.terms.cluster, self._round)

    def prepare(self, order: NodeWrite) -> Intent | None:
        """The intent to send just now, or None if the order has been overtaken."""
        placement, since = self.placements.get(order.key), self._valid_since.get(order.key, {}).get(order.scheduler)
        if placement is None or since is None or order.round < since:
            return None
        fence = (order.scheduler, order.key) in self.unfenced
        return replace(order.intent, standing=order.scheduler in placement.standing, fence=fence)

    def applied(self, order: NodeWrite, now: float) -> None:
        """The scheduler has carried an order out, and its view of the node is from after that."""
        key = order.key
        self.unfenced.discard((order.scheduler, key))
        placement, view = self.placements.get(key), self.views.get(key, {}).get(order.scheduler)
        if placement and view and read_back(order, self._nodes[key], placement, view, now):
            self.unsaved.add(key)
            if key in self._places.leaving and not placement.bears_out:
                self._reshare = True
                if self.paused and placement.over_limit:
                    self.touched.add(key)
            self._count(key)
            self._drop_if_idle(key)

    def _drop_if_idle(self, key: str) -> None:
        placement = self.placements[key]
        if placement.wanted is Action.NONE and not placement.written:
            del self.placements[key]
            self._valid_since.pop(key, None)
