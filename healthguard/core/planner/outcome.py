"""Says in words what healthguard does about a node, for messages, logs and `status`."""

from healthguard.core.fleet.subjects import Node
from healthguard.core.planner.node_plan import acting_findings
from healthguard.core.planner.planner import Planner
from healthguard.model.findings import Action

_OUTCOMES = {
    Action.NONE: "left in service",
    Action.AVOID: "left in service, as the last choice for new work",
    Action.TAINT: "ordered out of service; running work goes on",
    Action.CORDON: "ordered out of service; running work goes on",
    Action.EVICT: "ordered out of service; running work goes on",
}


def describe(planner: Planner, node: Node) -> str:
    if not planner.options.schedulers:
        return "not touched: no scheduler is configured"
    plan, passive = planner.plans.get(node.key), planner.passive(node)
    if maintenance := planner.halted(node):
        return f"left as it is until the end of {maintenance}"
    if planner.kept_in_by_pause(node.key):
        return "still in service: healthguard is paused"
    if (awaited := planner.awaited(node.key)) and not passive:
        return f"still in service: until {awaited} can be read, it is not known how many nodes are out"
    for scheduler in node.record.schedulers:
        if error := planner.write_status.stuck.get((scheduler, node.key)):
            return f"NOT yet changed in {scheduler}: {error}"
    if any(active.finding.rests_until for active in node.findings.values()) and not acting_findings(node):
        return "left in service: a person released it"
    if not planner.is_managed(node.key):
        return "not touched: no scheduler has a managed node of this name"
    if plan and passive and plan.out_written and not plan.action.out:
        return f"not touched ({passive}); it still bears our marks, which would be lifted"
    if plan is None or plan.wanted is Action.NONE:
        return _OUTCOMES[Action.NONE]
    if plan.over_limit:
        full = planner.groups.full(node.key)
        return "still in service: the limit on nodes out is reached" + (f" for {full}" if full else "")
    if passive:
        return f"not touched ({passive}); would get {plan.wanted}"
    return _OUTCOMES[plan.wanted]
