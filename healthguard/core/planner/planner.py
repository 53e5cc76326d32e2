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
from healthguard.core.planner.node_plan import Mode, NodePlan, acting_findings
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
    def __init__(self, engine: RuleEngine, options: PlannerOptions) -> None:
        self.options = options
        self._nodes = engine.fleet.nodes
        self.plans: dict[str, NodePlan] = {}
        self.views: dict[str, dict[str, NodeView]] = {}
        """By node key, then by scheduler. Only managed nodes have them."""
        self.managed: set[str] = set()
        self.touched: set[str] = set()
        self.unsaved: set[str] = set()
        self.stuck: dict[tuple[str, str], str] = {}
        """Why a write keeps failing, by scheduler and node key."""
        self.groups = Groups(options.per_group)
        self._budget = DisruptionBudget(self.groups)
        self.out = self._budget.out
        self._waiting = SlotQueue()
        self._pending: set[str] = set()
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
        return len(self.managed if self.options.schedulers else self._nodes)

    @property
    def limit(self) -> int:
        return self.options.max_out.of(self.fleet_size)

    @property
    def round(self) -> int:
        """Counts the plans that had something to look at."""
        return self._round

    @property
    def over_limit(self) -> int:
        """How many nodes any limit keeps in service."""
        return len(self._budget.refused)

    def exceeded(self, key: str, sick_only: bool = True) -> str | None:
        """The name of the fleet's limit, or that of one of this node's groups, if it keeps some node in service."""
        return self._budget.exceeded(key, self.limit, sick_only)

    def is_managed(self, key: str) -> bool:
        return key in (self.managed if self.options.schedulers else self._nodes)

    def restore(self, key: str, plan: NodePlan) -> None:
        for known in (plan.written, plan.standing):
            for scheduler in known.keys() - self.options.schedulers.keys():
                del known[scheduler]
        if plan.action.out and not plan.out_written and self.options.schedulers:
            # It was out on paper only, so it queues for a place like any other.
            plan.action = Action.NONE
        self.plans[key] = plan
        self.touched.add(key)

    def regroup(self, key: str, groups: Iterable[Group]) -> bool:
        """Returns whether the node's groups changed."""
        if not self.groups.assign(key, groups):
            return False
        self._budget.forget_refusals()
        if plan := self.plans.get(key):
            if plan.action.out and not plan.out_written:
                # It got its place before these limits were known to apply.
                self._give(key, Action.NONE, plan.since)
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
        for key, plan in self.plans.items():
            views = self.views.get(key, {}).values()
            shown = any(view.action.out for view in views) if views else plan.out_written
            withheld = paused and plan.action.out and not shown and not plan.adopting
            if withheld or plan.withheld or (plan.wanted.out and not plan.action.out):
                kept_in.append(key)
                plan.withheld = withheld
                self.invalidate_writes(key)
        return kept_in

    @property
    def unread(self) -> set[str]:
        """Schedulers that likely bear marks which nothing here counts. Until they are read, no node gets a place.

        Without a sign of a lost database this is a first start, at which one dead scheduler must not hold up another.
        """
        return self.unknown if self.lost_database else set()

    def note_read(self, scheduler: str) -> None:
        if scheduler in self.unread:
            self.touched.update(self.plans)
        self.unknown.discard(scheduler)

    def awaited(self, key: str) -> str | None:
        """The unread schedulers that keep a node in service, if any do."""
        plan = self.plans.get(key)
        kept_in = plan and plan.wanted.out and not plan.action.out
        return " and ".join(sorted(self.unread)) if kept_in and self.unread else None

    def kept_in_by_pause(self, key: str) -> bool:
        plan = self.plans.get(key)
        if not self.paused or plan is None or not plan.wanted.out:
            return False
        shown = any(view.action.out for view in self.views.get(key, {}).values())
        return not plan.action.out or (plan.withheld and not shown)

    def note_maintenance(self, key: str) -> None:
        """It began or ended. Whatever happens to our marks in between is no release."""
        if plan := self.plans.get(key):
            plan.standing.clear()
        self.groups.mark_changed(key)
        self.invalidate_writes(key)

    def adopt(self, key: str, scheduler: str, prefix: str, now: float) -> None:
        """The node is out already, so it has a place whatever the limits say."""
        plan = self.plan_for(key, now)
        plan.adopting[scheduler], plan.withheld = prefix, False
        self.found(key, scheduler, Action.CORDON, now)

    def plan_for(self, key: str, now: float) -> NodePlan:
        if key not in self.plans:
            self.plans[key] = NodePlan(now)
        return self.plans[key]

    def found(self, key: str, scheduler: str, action: Action, now: float, within_limit: bool = False) -> None:
        """A node bears marks that no placement accounts for. If they have it out, it has a place.

        With `within_limit` it has to queue when there is none: a hook drains first, and counts afterwards.
        """
        plan = self.plan_for(key, now)
        plan.written[scheduler] = action
        if action.out and not plan.action.out:
            full = within_limit and (len(self.out) >= self.limit or self.groups.spare(key) == 0)
            self._give(key, Action.AVOID if full else action, now, over_limit=full)
        self.invalidate_writes(key)

    def set_stuck(self, write: NodeWrite, cause: str | None) -> bool:
        """Returns whether the node's writes have begun or ceased to be stuck."""
        before = self.stuck.pop((write.scheduler, write.key), None)
        if cause:
            self.stuck[write.scheduler, write.key] = cause
        if changed := bool(cause) != bool(before):
            self._reshare = True
            self.groups.mark_changed(write.key)
        return changed

    def invalidate_writes(self, key: str) -> None:
        """Something has happened that makes the intents already given for a node wrong."""
        self._valid_since.pop(key, None)
        self.touched.add(key)

    def _in_rollout(self, node: Node) -> bool:
        rollout = self.options.enforce_on
        if rollout and rollout.needs_scheduler and node.facts is None:
            # Until its scheduler has been read, a node stays on the side where it was.
            plan = self.plans.get(node.key)
            return plan is not None and (plan.action.out or plan.over_limit)
        return rollout is None or rollout.covers(facts_of(node))

    def passive(self, node: Node) -> str | None:
        """Why nothing may be written about a node, if that is so."""
        if self.options.mode is not Mode.ENFORCE:
            return f"mode {self.options.mode}"
        return None if self._in_rollout(node) else "outside enforce_on"

    def halted(self, node: Node) -> str | None:
        """What keeps a node from being emptied, repaired or verified just now, if anything does."""
        if node.record.maintenance:
            return "maintenance"
        return next((f"maintenance ({override.why})" for override in node.record.scheduler_maintenance.values()), None)

    def pin(self, key: str, pinned: bool) -> None:
        """A node that is being evicted or repaired keeps its place, whoever else wants one."""
        if pinned != (key in self._pinned):
            (self._pinned.add if pinned else self._pinned.discard)(key)
            self.groups.mark_changed(key)
            self._reshare = True

    def describe(self, node: Node) -> str:
        if not self.options.schedulers:
            return "not touched: no scheduler is configured"
        plan = self.plans.get(node.key)
        if halted := self.halted(node):
            return f"left as it is until the end of {halted}"
        if self.kept_in_by_pause(node.key):
            return "still in service: healthguard is paused"
        if (awaited := self.awaited(node.key)) and not self.passive(node):
            return f"still in service: until {awaited} can be read, it is not known how many nodes are out"
        for scheduler in node.record.schedulers:
            if cause := self.stuck.get((scheduler, node.key)):
                return f"NOT yet changed in {scheduler}: {cause}"
        if any(active.finding.rests_until for active in node.findings.values()) and not acting_findings(node):
            return "left in service: a person released it"
        return in_words(plan, self.is_managed(node.key), self.passive(node), self.groups.full(node.key))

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
        writes: list[NodeWrite] = []
        action_changes = []
        for key in sorted(touched | before.keys()):
            plan, node = self.plans.get(key), self._nodes.get(key)
            valid = self._valid_since.pop(key, {})
            if plan is None:
                continue
            if given := list(self._orders(node, plan)) if node else []:
                writes += given
                self._valid_since[key] = {one.scheduler: valid.get(one.scheduler, one.round) for one in given}
            if key in before and before[key] != (plan.action, plan.over_limit):
                action_changes.append(ActionChange(key, node.name if node else key, plan.action, plan.over_limit))
            self.unsaved.add(key)
            self._drop_if_idle(key)
        writes.sort(key=lambda write: not write.intent.action.out)
        return writes, action_changes

    def _want(self, key: str, now: float) -> None:
        node = self._nodes.get(key)
        findings = acting_findings(node) if node and self.is_managed(key) else []
        if not findings and key not in self.plans:
            return
        plan = self.plan_for(key, now)
        self._waiting.discard(key)
        self._pending.discard(key)
        self.groups.unpark(key)
        # A node that waits for something else is not over the limit, unless it has yet to give up a place.
        ousted = plan.over_limit and plan.out_written
        if node and node.in_maintenance and self.is_managed(key):
            self._give(key, plan.action, now, over_limit=ousted)
            return
        wanted = plan.wanted = strongest(finding.action for finding in findings)
        if not wanted.out:
            plan.adopting, plan.withheld = {}, False
        has_place = plan.action.out or (plan.out_written and not plan.over_limit)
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
            self._pending.add(key)
            self._count(key)

    def _share_places(self, now: float) -> None:
        """Looks only at the head of the queue and at the hopeful, so a long queue costs nothing."""
        while True:
            for key in list(self.groups.take_unparked()):
                self._want(key, now)
            fleet, leaving = self._budget.room(self.limit), self._budget.leaving
            admission = admit(self._waiting, self._victims, leaving, fleet, self.groups.of, self.groups.room)
            for key in admission.parked:
                self._waiting.discard(key)
                self.groups.park(key)
            for key in admission.granted:
                self._waiting.discard(key)
                self._give(key, self.plans[key].wanted, now)
            self._pending.difference_update(admission.granted)
            if not admission.displaced:
                break
            for key in admission.displaced:
                self._give(key, Action.AVOID, now, over_limit=True)
                self._want(key, now)
        # A place is as good as free only if the node in it can be written to.
        freeing = sum(map(self._can_leave, self._budget.leaving)) if admission.promised else 0
        hopeful, self._pending = self._pending, set(admission.promised[:freeing])
        for key in hopeful | self._pending:
            refused = key not in self._pending or self.plans[key].over_limit
            self._give(key, Action.AVOID, now, over_limit=refused)

    def _victims(self, groups: list[Group]) -> Iterator[str]:
        """The latest to go out first."""
        keys = self._budget.yielding.intersection(*map(self.groups.out, groups)) - self._pinned
        yield from filter(self._can_leave, sorted(keys, key=lambda key: (-self.plans[key].since, key)))

    def _can_leave(self, key: str) -> bool:
        if self._nodes[key].in_maintenance:
            return False
        marked_in = [scheduler for scheduler, action in self.plans[key].written.items() if action.out]
        return not marked_in or not (
            self.passive(self._nodes[key]) or any((scheduler, key) in self.stuck for scheduler in marked_in)
        )

    def _give(self, key: str, action: Action, now: float, over_limit: bool = False) -> None:
        plan = self.plans[key]
        if (action, over_limit) != (plan.action, plan.over_limit):
            self._before.setdefault(key, (plan.action, plan.over_limit))
            if action.rank < plan.action.rank:
                plan.standing.clear()
            if action is not plan.action:
                plan.since = now
                self._valid_since.pop(key, None)
            plan.action, plan.over_limit = action, over_limit
        self._count(key)

    def _count(self, key: str) -> None:
        self._budget.count(key, self._nodes.get(key), self.plans[key])

    def _orders(self, node: Node, plan: NodePlan) -> Iterator[NodeWrite]:
        if self.passive(node) or node.in_maintenance or (plan.withheld and self.kept_in_by_pause(node.key)):
            return
        yield from orders_for(node, plan, self.views.get(node.key, {}), self.options.cluster, self._round)

    def prepare(self, write: NodeWrite) -> Intent | None:
        """The intent to send just now, or None if the order has been overtaken."""
        plan, since = self.plans.get(write.key), self._valid_since.get(write.key, {}).get(write.scheduler)
        if plan is None or since is None or write.round < since:
            return None
        fence = (write.scheduler, write.key) in self.unfenced
        return replace(write.intent, standing=write.scheduler in plan.standing, fence=fence)

    def applied(self, write: NodeWrite, now: float) -> None:
        """The scheduler has carried an order out, and its view of the node is from after that."""
        key = write.key
        self.unfenced.discard((write.scheduler, key))
        plan, view = self.plans.get(key), self.views.get(key, {}).get(write.scheduler)
        if plan and view and read_back(write, self._nodes[key], plan, view, now):
            self.unsaved.add(key)
            if key in self._budget.leaving and not plan.out_written:
                self._reshare = True
                if self.paused and plan.over_limit:
                    self.touched.add(key)
            self._count(key)
            self._drop_if_idle(key)

    def _drop_if_idle(self, key: str) -> None:
        plan = self.plans[key]
        if plan.wanted is Action.NONE and not plan.written:
            del self.plans[key]
            self._valid_since.pop(key, None)
