"""What a plan asks of the schedulers, and what a placement learns once an order has been carried out."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from healthguard.core.fleet.subjects import Node
from healthguard.core.planner.intents import intent_for
from healthguard.core.planner.node_plan import ConfirmedCordon, NodePlan, noteworthy
from healthguard.model.findings import UNREADABLE_MARK, Action, State, strongest
from healthguard.model.scheduling import Intent, NodeView, Owner


class NodeWrite(NamedTuple):
    scheduler: str
    key: str
    intent: Intent
    round: int = 0
    """The plan that gave it."""


def orders_for(
    node: Node, placement: NodePlan, views: Mapping[str, NodeView], cluster: str, plan: int
) -> Iterator[NodeWrite]:
    """Notes in the placement what may be written, so that it is stored before the write."""
    rules = {finding.rule for finding in noteworthy(node)}
    for scheduler, view in views.items():
        written = placement.written.get(scheduler, Action.NONE)
        # A hold leaves the node as it was found, unless we have since written more for another finding.
        as_found = rules == {UNREADABLE_MARK} and view.mark is None and written.rank <= placement.action.rank
        if (rules or scheduler in placement.written) and not as_found:
            placement.written[scheduler] = strongest((written, placement.action))
            intent = intent_for(node, view.name, placement, cluster, placement.adopting.get(scheduler))
            yield NodeWrite(scheduler, node.key, intent, plan)


def read_back(order: NodeWrite, node: Node, placement: NodePlan, view: NodeView, now: float) -> bool:
    """`view` is from after the order was carried out. Returns whether the placement changed."""
    scheduler, intent = order.scheduler, order.intent
    before = dict(placement.written), dict(placement.standing)
    written = placement.written[scheduler] = strongest((view.action, intent.action, placement.action))
    if written is Action.NONE and intent.state is State.HEALTHY and not view.marked and not noteworthy(node):
        del placement.written[scheduler]
    ours = view.stopped_by is Owner.US and not node.in_maintenance
    if ours and intent.action.out and intent.action is placement.action:
        standing = placement.standing.get(scheduler)
        # A removal after a reboot is no release, unless the fault has shown again since.
        relapsed = node.rebooted and any(
            finding.repaired is None and finding.last_seen >= node.rebooted for finding in noteworthy(node)
        )
        if standing is None or (relapsed and not standing.same_boot(view, node)):
            boot_id = node.record.boots.current()
            placement.standing[scheduler] = ConfirmedCordon(now, view.uid, view.boot_id, view.booted_at, boot_id)
    return before != (placement.written, placement.standing)
