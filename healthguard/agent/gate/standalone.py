"""Drains or resumes a node from the result of one `check`, for a site without a controller.

Its only state is the mark on the node.
"""

from collections.abc import Callable, Sequence

from healthguard.adapters.schedulers.slurm import own_drain
from healthguard.adapters.schedulers.slurm.nodes import Transport
from healthguard.adapters.schedulers.slurm.views import count_gpus, owner_of, view_of
from healthguard.catalogue import kind_of
from healthguard.model.directive import BY_NODE, Cause
from healthguard.model.events import Effect
from healthguard.model.findings import Action, State, weight
from healthguard.model.scheduling import Intent, MarkedFinding, NodeView, Owner
from healthguard.model.signals import Scope
from healthguard.model.status import NodeStatus
from healthguard.policy.rules import Policy

CLUSTER = "(healthcheck)"
"""The name that these marks have in the place of a controller's cluster name."""
_DRIVER_FAILED = "driver-failed"
_SERVICES = (_DRIVER_FAILED, "fabric-manager-down")
"""The rules whose present state one look can tell."""


async def act(
    slurm: Transport, verdict: NodeStatus, policy: Policy, boot_id: str, limit_of: Callable[[int], int]
) -> str:
    """`limit_of` gives the limit for a number of GPU nodes. Returns what was done, in words. Raises SlurmError."""
    name = verdict.node
    node = await own_drain.read_one(slurm, name)
    view = view_of(node)
    mark = view.mark
    if view.stopped_by is Owner.OTHERS or view.unreadable or (mark and mark.cluster != CLUSTER):
        return "left alone: someone else has stopped or marked it"
    same_boot = mark is not None and mark.boots.get(BY_NODE) == boot_id
    findings = sorted((one for one in verdict.findings if one.action.out and not one.dry_run), key=weight, reverse=True)
    if not findings:
        if mark is None:
            return "left in service"
        if lacking := _lacking_gpus(view, verdict, mark.findings):
            return f"left as it is: {lacking}"
        if not _is_well(verdict, mark.findings) or not all(
            _is_over(f, verdict, policy, same_boot) for f in mark.findings
        ):
            return "left as it is: it is not known to be healthy"
        await own_drain.write(slurm, node, Intent(node=name, action=Action.NONE))
        return "returned to service"
    causes = [
        Cause(
            MarkedFinding(one.rule, one.scope, one.subject, one.severity, one.action, one.opened, boot_id or None),
            f"{one.rule}: {one.summary}",
        )
        for one in findings[: own_drain.MAX_MARKED]
    ]
    intent = own_drain.intent_for(name, CLUSTER, boot_id, causes)
    marked = {(one.rule, one.subject) for one in mark.findings} if mark and same_boot else set()
    known = all((cause.finding.rule, cause.finding.subject) in marked for cause in causes)
    if owner_of(node) is Owner.US:
        if not known:
            await own_drain.write(slurm, node, intent)
        return "stays drained"
    if known:
        return "left in service: a person released it"
    fleet = sum(count_gpus(other.gres) is not None for other in (await slurm.read()).values())
    drained = await own_drain.drain(slurm, intent, limit_of(fleet))
    return "drained" if drained else "still in service: the limit on nodes out is reached"


def _lacking_gpus(view: NodeView, verdict: NodeStatus, marked: Sequence[MarkedFinding]) -> str | None:
    """A driver that is being installed gives no finding. One that has come back may have left a GPU behind."""
    read = sum(bool(gpu.signals) for gpu in verdict.gpus)
    if view.gpus and not read:
        return "its GPUs cannot be read"
    is_short = read < (view.whole_gpus or 0) and all(gpu.mig is None for gpu in verdict.gpus)
    if is_short and any(finding.rule == _DRIVER_FAILED for finding in marked):
        return f"it has {read} of the {view.whole_gpus} GPUs in its Gres"
    return None


def _is_well(verdict: NodeStatus, marked: Sequence[MarkedFinding]) -> bool:
    """The log keeps a ticket for the whole boot, such as that of a library mismatch. A service can be mended sooner."""
    if all(finding.rule in _SERVICES for finding in marked):
        return verdict.state in (State.HEALTHY, State.DEGRADED) and not any(one.action.out for one in verdict.pending)
    return verdict.state is State.HEALTHY


def _is_over(finding: MarkedFinding, verdict: NodeStatus, policy: Policy, same_boot: bool) -> bool:
    """Whether the fault is known to be over. A lost GPU or an overwritten kernel log only hides a fault."""
    measured = [gpu for gpu in verdict.gpus if gpu.signals]
    if len(measured) < len(verdict.gpus) or (finding.scope is Scope.GPU and not measured):
        return False
    if not same_boot:
        return True
    if finding.scope is Scope.GPU and not any(
        finding.subject in (gpu.uuid, gpu.pci, str(gpu.index)) for gpu in measured
    ):
        return False
    rule = next((rule for rule in policy.rules if rule.name == finding.rule), None)
    if rule is None or not rule.events or not isinstance(rule.clear, str):
        return True
    was_reset = any(kind_of(event.kind).effect is Effect.GPU_RESET for event in verdict.events)
    return rule.clear == "repair" and was_reset and not rule.events.kernel
