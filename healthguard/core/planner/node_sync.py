"""Takes in what schedulers say: which nodes we manage, when they rebooted, and what people did to our marks."""

from collections.abc import Sequence

from msgspec.structs import replace

from healthguard.core.fleet.subjects import ActiveFinding, Node
from healthguard.core.planner.intents import MAX_MARKED
from healthguard.core.planner.planner import Planner
from healthguard.core.planner.self_drains import SelfDrainAdopter
from healthguard.core.planner.stale_writes import StaleWriteDetector
from healthguard.core.rules import maintenance, restore
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.rules.system_rules import open_system_finding, system_rule
from healthguard.model.commands import Override
from healthguard.model.findings import HOLD, UNREADABLE_MARK, Action, strongest
from healthguard.model.hosts import normal, same_host, short
from healthguard.model.scheduling import NodeView, Owner
from healthguard.model.selector import Facts
from healthguard.model.text import one_line

FORGET_AFTER = 86_400.0
"""How long a node that no scheduler has, and that sends nothing, is remembered."""
FORGET_UNSCHEDULED_AFTER = 30 * 86_400.0
"""The same where no scheduler is configured, so that nothing tells a node that is gone from one that is down."""
QUIET_AFTER = 1800.0


class NodeSync:
    def __init__(self, engine: RuleEngine, planner: Planner, now: float) -> None:
        self._engine, self._fleet, self._planner = engine, engine.fleet, planner
        self._matches = planner.options.schedulers
        self._started = now
        self.self_drains = SelfDrainAdopter(engine, planner)
        self.stale_writes = StaleWriteDetector(planner)
        self.matched_late: list[str] = []
        """Keys of the nodes that a scheduler first listed when they already had findings."""
        self._bound: dict[str, dict[str, Node]] = {scheduler: {} for scheduler in self._matches}
        self._fleet.stale_schedulers.update(self._matches)
        engine.expects_all = not self._matches
        for node in self._fleet.nodes.values():
            record = node.record
            for gone in record.schedulers.keys() - self._matches.keys():
                del record.schedulers[gone]
                record.boots.shown.pop(gone, None)
                record.scheduler_maintenance.pop(gone, None)
                self._fleet.unsaved.add(node.key)
            for scheduler, name in record.schedulers.items():
                self._bound[scheduler][name] = node
                planner.managed.add(node.key)
            planner.groups.assign(node.key, record.groups if record.schedulers else ())
            if node.in_maintenance:
                maintenance.begin(engine, node)
            if record.schedulers or (engine.expects_all and any(gpu.measured for gpu in record.gpus)):
                engine.staleness.expect(node, now)
        if not (planner.options.max_out.percent and planner.options.max_out.amount == 100) or planner.options.per_group:
            planner.unknown = {scheduler for scheduler, nodes in self._bound.items() if not nodes}
        planner.lost_database = any(restore.is_rebuilt(active.finding) for active in engine.findings)

    def synced(self, scheduler: str, views: Sequence[NodeView], now: float) -> None:
        self._fleet.stale_schedulers.discard(scheduler)
        self._planner.note_read(scheduler)
        for name in self._bound[scheduler].keys() - {view.name for view in views}:
            self.removed(scheduler, name, now)
        by_short: dict[str, list[str]] = {}
        for view in views:
            by_short.setdefault(short(normal(view.name)), []).append(normal(view.name))
        for view in views:
            self.changed(scheduler, view, now, namesakes=by_short[short(normal(view.name))])

    def failed(self, scheduler: str) -> None:
        self._fleet.stale_schedulers.add(scheduler)

    def changed(self, scheduler: str, view: NodeView, now: float, namesakes: Sequence[str] = ()) -> None:
        """`namesakes` are the names in the scheduler's list that share this one's short form."""
        node = self._bound[scheduler].get(view.name)
        if not self._manages(scheduler, view, node):
            self.removed(scheduler, view.name, now)
            return
        if view.mark and view.mark.cluster != self._planner.options.cluster:
            # Another controller's findings are not ours to judge, so its mark is a hold.
            view = replace(view, mark=None, unreadable=True)
        joined = node is None
        node = node or self._bind(scheduler, view, namesakes, now)
        self._planner.views.setdefault(node.key, {})[scheduler] = view
        if view.maintenance:
            self.set_scheduler_maintenance(scheduler, node, view.maintenance, now)
        self._take_facts(node, now)
        self._take_marks(scheduler, node, view, now)
        if view.boot_id:
            self._engine.clearer.see_boot(node, scheduler, view.boot_id, now)
        if view.booted_at:
            self._engine.clearer.see_boot_time(node, view.booted_at, now)
        self._notice_release(scheduler, node, view, now)
        if not view.maintenance:
            self.set_scheduler_maintenance(scheduler, node, None, now)
        if joined or node.findings or node.key in self._planner.plans:
            self._planner.touched.add(node.key)

    def removed(self, scheduler: str, name: str, now: float) -> None:
        node = self._bound[scheduler].pop(name, None)
        if node is None:
            return
        del node.record.schedulers[scheduler]
        self.self_drains.forget(node)
        self._fleet.unsaved.add(node.key)
        self._planner.views.get(node.key, {}).pop(scheduler, None)
        if plan := self._planner.plans.get(node.key):
            plan.written.pop(scheduler, None)
            plan.standing.pop(scheduler, None)
            plan.adopting.pop(scheduler, None)
        self.set_scheduler_maintenance(scheduler, node, None, now)
        self._planner.invalidate_writes(node.key)
        if not node.record.schedulers:
            self._planner.managed.discard(node.key)
            self._planner.views.pop(node.key, None)
            self._planner.regroup(node.key, ())
            node.record.groups = []
            self._engine.staleness.stop_expecting(node)
            restore.retire(self._engine, node, now)

    def set_maintenance(self, node: Node, override: Override | None, now: float) -> None:
        before, node.record.maintenance = node.in_maintenance, override
        self._follow_maintenance(node, before, now)

    def set_scheduler_maintenance(self, scheduler: str, node: Node, what: str | None, now: float) -> None:
        before, known = node.in_maintenance, node.record.scheduler_maintenance.get(scheduler)
        what = what and one_line(what, 200)
        if (known.why if known else None) == what:
            return
        if what:
            node.record.scheduler_maintenance[scheduler] = Override(scheduler, what, known.since if known else now)
        else:
            node.record.scheduler_maintenance.pop(scheduler, None)
            self._fleet.give_grace(node, now + self._engine.timing.boot_grace)
        self._follow_maintenance(node, before, now)

    def _follow_maintenance(self, node: Node, before: bool, now: float) -> None:
        self._fleet.unsaved.add(node.key)
        if node.in_maintenance == before:
            return
        self._planner.note_maintenance(node.key)
        if node.in_maintenance:
            maintenance.begin(self._engine, node)
        else:
            maintenance.end(self._engine, node, now)
            self._review_unreadable(node, now)

    def sweep(self, now: float) -> None:
        """Forgets the nodes that nobody has heard of for long, however often the controller has restarted since."""
        if self._fleet.stale_schedulers or (not self._matches and self._engine.timing.soak is None):
            return
        kept = self._planner.managed | self._planner.plans.keys() if self._matches else set()
        for key in self._fleet.nodes.keys() - kept:
            node = self._fleet.nodes[key]
            last = max(node.reported or node.record.quiet or self._started, node.record.removed or 0)
            quiet = last if now - last >= QUIET_AFTER else None
            # An outage, which may be a clock set forward, closes no finding until the node has had a day to report.
            outages = self._engine.clearer.outages if node.findings and now - self._started < FORGET_AFTER else ()
            downtime = sum(end - max(start, last) for start, end in outages if end > last)
            if now - last - downtime >= (FORGET_AFTER if self._matches else FORGET_UNSCHEDULED_AFTER):
                restore.forget(self._engine, node, now)
            elif quiet != node.record.quiet:
                node.record.quiet = quiet
                self._fleet.unsaved.add(key)

    def _manages(self, scheduler: str, view: NodeView, node: Node | None) -> bool:
        """A fault can take a node's GPUs or labels away, so neither ends our care of it while it has our marks."""
        if (view.mark and view.mark.cluster == self._planner.options.cluster) or (
            node and node.key in self._planner.plans
        ):
            return True
        if match := self._matches[scheduler]:
            return match.covers(_facts(view.name, [view]))
        return view.gpus is not None or view.unreadable or node is not None

    def _bind(self, scheduler: str, view: NodeView, namesakes: Sequence[str], now: float) -> Node:
        free = [node for node in self._fleet.alike(view.name) if scheduler not in node.record.schedulers]
        exact = [node for node in free if normal(node.name) == normal(view.name)]
        certain = len(free) == 1 and sum(same_host(normal(free[0].name), name) for name in namesakes) <= 1
        node = exact[0] if exact else free[0] if certain else self._fleet.add_node(view.name)
        if not node.record.schedulers:
            node.record.name = view.name
            self.matched_late += [node.key] if node.findings else []
        node.record.schedulers[scheduler], node.record.quiet = view.name, None
        self._bound[scheduler][view.name] = node
        self._planner.managed.add(node.key)
        self._fleet.unsaved.add(node.key)
        if node.record.removed is not None:
            restore.revive(self._engine, node, view.boot_id, now)
        for active in node.findings.values():
            self._engine.findings.update(active)
        return node

    def _take_facts(self, node: Node, now: float) -> None:
        views = list(self._planner.views[node.key].values())
        facts = _facts(node.name, views)
        if facts != node.facts:
            node.facts = facts
            self._fleet.cover_node(node)
        if self._planner.options.per_group:
            unread = len(views) < len(node.record.schedulers)
            groups = self._planner.groups.matching(facts).union(node.record.groups if unread else ())
            if self._planner.regroup(node.key, groups):
                node.record.groups = list(self._planner.groups.of(node.key))
                self._fleet.unsaved.add(node.key)
        if any(view.powered_down for view in views):
            self._engine.staleness.stop_expecting(node)
        else:
            self._engine.staleness.expect(node, now)

    def _take_marks(self, scheduler: str, node: Node, view: NodeView, now: float) -> None:
        """Marks that the database does not explain become findings."""
        if self.self_drains.take(scheduler, node, view, now):
            return
        plan = self._planner.plans.get(node.key)
        written = plan.written.get(scheduler) if plan else None
        if view.marked and (written is None or (view.action.out and not written.out)):
            late = self.stale_writes.marked_late(node.key, view)
            self._planner.found(node.key, scheduler, view.action, now, within_limit=late)
            if late:
                return
            self._planner.lost_database = True
            if view.mark:
                restore.rebuild(self._engine, node, view.mark, now)
            elif hold := self._engine.findings.get(UNREADABLE_MARK, node):
                stronger = system_rule(UNREADABLE_MARK, strongest((hold.finding.action, view.action)))
                self._engine.findings.follow(hold, stronger or hold.rule)
            else:
                open_system_finding(self._engine.findings, UNREADABLE_MARK, node, now, action=view.action)
        elif view.drift and written is None:
            self._planner.plan_for(node.key, now).written[scheduler] = Action.NONE
        self._review_unreadable(node, now)

    def _review_unreadable(self, node: Node, now: float) -> None:
        hold, views = self._engine.findings.get(UNREADABLE_MARK, node), self._planner.views.get(node.key, {}).values()
        if hold and views and len(views) == len(node.record.schedulers) and not node.in_maintenance:
            left = strongest(view.action for view in views)
            if left.rank < min(hold.finding.action.rank, Action.CORDON.rank) or not any(view.marked for view in views):
                self._engine.findings.close(hold, now, "a person released the node")

    def _notice_release(self, scheduler: str, node: Node, view: NodeView, now: float) -> None:
        plan = self._planner.plans.get(node.key)
        prefix = plan.adopting.get(scheduler) if plan else None
        if plan and prefix and not (view.stopped_by is Owner.OTHERS and (view.reason or "").startswith(prefix)):
            del plan.adopting[scheduler]
            if view.stopped_by is Owner.NOBODY and not node.in_maintenance:
                self._planner.invalidate_writes(node.key)
                self.self_drains.release(
                    node, now, [active for active in node.findings.values() if active.rule.name != HOLD]
                )
        if plan and scheduler in plan.standing and view.stopped_by is not Owner.US:
            standing = plan.standing.pop(scheduler)
            self._planner.invalidate_writes(node.key)
            lifted = view.stopped_by is Owner.NOBODY and standing.same_boot(view, node)
            if lifted and not self.stale_writes.lifted_late(scheduler, node.key, view, now):
                self.self_drains.release(node, now, _unseen(node, view))


def _unseen(node: Node, view: NodeView) -> list[ActiveFinding]:
    """The findings that want the node out and never reached it: they may have come after the person acted."""
    if view.mark is None or len(view.mark.findings) >= MAX_MARKED:
        return []
    marked = {(finding.rule, finding.opened) for finding in view.mark.findings}
    asking = (active for active in node.findings.values() if active.finding.action.out)
    return [active for active in asking if (active.finding.rule, active.finding.opened) not in marked]


def _facts(name: str, views: list[NodeView]) -> Facts:
    if len(views) == 1:
        return Facts(name, views[0].labels, views[0].partitions, views[0].features, switches=views[0].switches)
    return Facts(
        name,
        {key: value for view in views for key, value in view.labels.items()},
        tuple(partition for view in views for partition in view.partitions),
        tuple(feature for view in views for feature in view.features),
        switches=tuple(switch for view in views for switch in view.switches),
    )
