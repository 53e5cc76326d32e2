"""What a plan asks of the schedulers, and what a placement learns once an order has been carried out."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from healthguard.core.fleet.subjects import Node
from healthguard.core.planner.intents import intent_for
from healthguard.core.planner.node_plan import ConfirmedCordon, NodePlan, acting_findings
from healthguard.model.findings import UNREADABLE_MARK, Action, State, strongest
from healthguard.model.scheduling import Intent, NodeView, Owner


class NodeWrite(NamedTuple):
    scheduler: str
    key: str
    intent: Intent
    round: int = 0
    """The plan that gave it."""


def orders_for(
    node: Node, plan: NodePlan, views: Mapping[str, NodeView], cluster: str, plan_round: int
) -> Iterator[NodeWrite]:
    """Notes in the placement what may be written, so that it is stored before the write."""
    rules = {finding.rule for finding in acting_findings(node)}
    for scheduler, view in views.items():
        written = plan.written.get(scheduler, Action.NONE)
        # A hold leaves the node as it was found, unless we have since written more for another finding.
        as_found = rules == {UNREADABLE_MARK} and view.mark is None and written.rank <= plan.action.rank
        if (rules or scheduler in plan.written) and not as_found:
            plan.written[scheduler] = strongest((written, plan.action))
            intent = intent_for(node, view.name, plan, cluster, plan.adopting.get(scheduler))
            yield NodeWrite(scheduler, node.key, intent, plan_round)


def read_back(write: NodeWrite, node: Node, plan: NodePlan, view: NodeView, now: float) -> bool:
    """`view` is from after the order was carried out. Returns whether the placement changed."""
    scheduler, intent = write.scheduler, write.intent
    before = dict(plan.written), dict(plan.standing)
    written = plan.written[scheduler] = strongest((view.action, intent.action, plan.action))
    if written is Action.NONE and intent.state is State.HEALTHY and not view.marked and not acting_findings(node):
        del plan.written[scheduler]
    ours = view.stopped_by is Owner.US and not node.in_maintenance
    if ours and intent.action.out and intent.action is plan.action:
        standing = plan.standing.get(scheduler)
        # A removal after a reboot is no release, unless the fault has shown again since.
        relapsed = node.rebooted and any(
            finding.repaired is None and finding.last_seen >= node.rebooted for finding in acting_findings(node)
        )
        if standing is None or (relapsed and not standing.same_boot(view, node)):
            boot_id = node.record.boots.current()
            plan.standing[scheduler] = ConfirmedCordon(now, view.uid, view.boot_id, view.booted_at, boot_id)
    return before != (plan.written, plan.standing)
