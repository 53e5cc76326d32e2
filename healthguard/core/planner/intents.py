"""A node's placement and findings, put the way a scheduler or a person needs them."""

from healthguard.core.fleet.subjects import GpuSlot, Node
from healthguard.core.planner.node_plan import NodePlan, acting_findings
from healthguard.core.rules.restore import to_mark
from healthguard.model.findings import Action, GpuIdentity, state_of, weight
from healthguard.model.scheduling import MARK_VERSION, Intent, Mark
from healthguard.model.text import one_line

MAX_MARKED = 16
MAX_REASON = 200

_DONE = {
    Action.NONE: "left in service",
    Action.AVOID: "left in service, as the last choice for new work",
    Action.TAINT: "ordered out of service; running work goes on",
    Action.CORDON: "ordered out of service; running work goes on",
    Action.EVICT: "ordered out of service; running work goes on",
}


def intent_for(node: Node, name: str, plan: NodePlan, cluster: str, adopt: str | None = None) -> Intent:
    findings = sorted(acting_findings(node), key=weight, reverse=True)
    if not findings:
        return Intent(node=name, action=Action.NONE)
    lead = findings[0]
    more = f" (and {len(findings) - 1} more)" if len(findings) > 1 else ""
    mark = None
    if plan.action is not Action.NONE:
        marked = [to_mark(finding) for finding in findings if finding.action is not Action.NONE]
        mark = Mark(MARK_VERSION, cluster, tuple(marked[:MAX_MARKED]), dict(node.record.boots.shown))
    return Intent(
        node=name,
        action=plan.action,
        reason=one_line(f"{lead.rule}: {lead.summary}", MAX_REASON - len(more)) + more,
        rule=lead.rule,
        mark=mark,
        devices=_devices(node) if plan.action is Action.TAINT else (),
        state=state_of(findings, fresh=True),
        adopt=adopt if plan.action.out else None,
    )


def _devices(node: Node) -> tuple[GpuIdentity, ...]:
    """The sick GPUs, if every finding that wants the node out would settle for its own."""
    cases = [node.findings[finding.id] for finding in acting_findings(node) if finding.action.out]
    gpus = [
        active.subject.record.identity
        for active in cases
        if active.rule.gpu_only and isinstance(active.subject, GpuSlot)
    ]
    return tuple(dict.fromkeys(gpus)) if len(gpus) == len(cases) else ()


def in_words(plan: NodePlan | None, managed: bool, passive: str | None, full: str | None = None) -> str:
    """What healthguard does about a node. `passive` is why it may not write, if it may not.

    `full` names a group of the node that has no place left.
    """
    if not managed:
        return "not touched: no scheduler has a managed node of this name"
    if plan and passive and plan.out_written and not plan.action.out:
        return f"not touched ({passive}); it still bears our marks, which would be lifted"
    if plan is None or plan.wanted is Action.NONE:
        return _DONE[Action.NONE]
    if plan.over_limit:
        return "still in service: the limit on nodes out is reached" + (f" for {full}" if full else "")
    if passive:
        return f"not touched ({passive}); would get {plan.wanted}"
    return _DONE[plan.wanted]
