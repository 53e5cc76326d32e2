"""The conditions and actions that repair a node, and the choice of the next repair step.

A rule's `repair` lists step names, in the order in which to try them. `available_steps` says which names can be run on
a node, and by whom. `start` stores an `Attempt`. `RemediationManager` offers that as a `RepairRequest`, and its result
comes back to `take_outcome`.
"""

from collections.abc import Collection

from healthguard.catalogue import first_repair
from healthguard.core.fleet.subjects import ActiveFinding, GpuSubject
from healthguard.core.remediation import eviction, refusals
from healthguard.core.remediation.context import CALLED_OFF, LEFT_ASLEEP, PAUSED, NodeContext, Wait, rebooted_since
from healthguard.core.remediation.drains import describe_work
from healthguard.core.rules.system_rules import STALLED
from healthguard.model.events import FirstRepair
from healthguard.model.findings import weight
from healthguard.model.remediation import Attempt, Step
from healthguard.model.repairs import REBOOT, RESET, Purpose, TaskOutcome
from healthguard.model.report import Event
from healthguard.model.signals import Scope
from healthguard.model.text import format_duration

ENDS_WITH_NEW_BOOT = frozenset({REBOOT, "power-cycle"})
"""The success of these repair steps says only that they were accepted. They end when a new boot is seen."""
MAX_TICKET = 500
"""The length at which a summary is cut."""

# Choosing a repair step.


def available_steps(context: NodeContext) -> dict[str, str | None]:
    """The names of the repair steps that can be run on this node, each with its scheduler, or None for the agent.

    Add a new repair step here. If the controller is to run it, also carry it out in `RemediationRunner._repair`.
    A step that the agent runs needs no code at all: the agent offers the names in its own configuration.
    """
    node = context.node.record
    steps: dict[str, str | None] = dict.fromkeys(node.offers.repairs)
    can_reboot = context.planner.options.schedulers_that(lambda can: can.reboots_nodes)
    if scheduler := next((name for name in node.schedulers if name in can_reboot), None):
        steps[REBOOT] = scheduler
    return steps


def _repairable(context: NodeContext) -> list[ActiveFinding]:
    """The unrepaired faults whose rules allow healthguard to repair them."""
    return [active for active in context.unrepaired if active.rule.repair]


def _sick_gpus(faults: Collection[ActiveFinding]) -> tuple[str, ...]:
    return tuple(sorted({active.subject.name for active in faults if isinstance(active.subject, GpuSubject)}))


def has_step_for(context: NodeContext, faults: list[ActiveFinding]) -> bool:
    """Whether there would be a next step if these repaired faults needed another repair."""
    return _next_step(context, [active for active in faults if active.rule.repair]) is not None


def _next_step(context: NodeContext, faults: list[ActiveFinding]) -> str | None:
    """The first step of the most important fault's rule that has not been tried, can be run, and can help."""
    record = context.record
    if not faults or record.repairs_stopped or record.attempts_unknown or not context.node.record.schedulers:
        return None
    steps, available = max(faults, key=lambda active: weight(active.finding)).rule.repair, available_steps(context)
    tried = {attempt.name for attempt in record.attempts if attempt.purpose is Purpose.REPAIR}
    if record.step_to_skip in steps[:-1]:
        tried.add(record.step_to_skip)
    first = max((steps.index(name) + 1 for name in tried if name in steps), default=0)
    for name in steps[first:]:
        # If a reset is the last step, it is worth trying even where it is not expected to help.
        last_chance = name == steps[-1] and _sick_gpus(faults)
        if name in available and (name != RESET or last_chance or _reset_can_help(context, faults)):
            return name
    return None


def _reset_can_help(context: NodeContext, faults: list[ActiveFinding]) -> bool:
    node = context.node
    if any(not isinstance(active.subject, GpuSubject) for active in faults):
        return False
    if any(map(_needs_reboot, node.findings.values())):
        return False
    signals = context.engine.fleet.tables[Scope.GPU].current([gpu.row for gpu in node.gpus], context.now)
    return not any(of_gpu.get("reboot_required") for of_gpu in signals)


def _needs_reboot(active: ActiveFinding) -> bool:
    finding = active.finding
    if finding.repaired is not None or finding.dry_run:
        return False
    events = (Event(tally.kind, code=tally.code, text=tally.text) for tally in finding.evidence.events)
    return any(first_repair(one) is FirstRepair.REBOOT for one in events)


# When no repair step is left.


def has_no_step(context: NodeContext) -> bool:
    return _next_step(context, _repairable(context)) is None


def wait_for_person(context: NodeContext) -> Wait:
    """There is a ticket only if a repair was allowed or was made. Otherwise the finding's own message is enough."""
    relapsed = context.record.step is Step.VERIFYING and context.unrepaired and not context.was_never_repaired
    if relapsed or _repairable(context):
        context.open_ticket("no repair", f"it needs a person: {_why_no_step(context)}")
    if context.ticket_cause == "no repair" and (ticket := context.engine.findings.get(STALLED, context.node)):
        text = ticket.finding.summary.removesuffix(LEFT_ASLEEP)[: MAX_TICKET - len(LEFT_ASLEEP)]
        context.tell("no repair", text + LEFT_ASLEEP if context.powered_down_in() else text)
    if not eviction.evicting_findings(context):
        context.drains.stop_asking(context.node.key)
    return Wait("a person to repair it" if context.unrepaired else "its findings to clear", context.options.out_timeout)


def _why_no_step(context: NodeContext) -> str:
    record = context.record
    # A check that passed, or was called off, says nothing about why the fault is still there.
    telling = [one for one in record.attempts if one.purpose is Purpose.REPAIR or one.ok is False]
    if last := next((one for one in reversed(telling) if one.note != CALLED_OFF), None):
        outcome = "did not cure it" if last.ok else f"failed ({last.note})" if last.note else "failed"
        return f"the {last.purpose} '{last.name}' {outcome}, and no repair is left to try"
    if record.step is Step.VERIFYING and not context.was_never_repaired:
        return "its repair did not hold"
    if record.attempts_unknown:
        return "the record of what was tried is lost, so no repair is repeated"
    if not context.node.record.schedulers:
        return "no scheduler can show that it is empty"
    return "its agent has no repair step for this fault"


# Running one.


def is_blocked(context: NodeContext) -> bool:
    status = context.drains.ask(context.node, context.now)
    work = None if status.empty else describe_work(status, status.work)
    context.repair_obstacle = context.obstacle(refusals.waits_for(context) or work) or ""
    return bool(context.repair_obstacle)


def wait_to_start(context: NodeContext) -> Wait:
    context.wait_for_others("repair")
    timeout = None if context.repair_obstacle == refusals.waits_for(context) else context.options.emptying_timeout
    return Wait(context.repair_obstacle, timeout)


def start(context: NodeContext) -> Wait:
    name = _next_step(context, _repairable(context))
    assert name
    gpus, scheduler = _sick_gpus(_repairable(context)), available_steps(context)[name]
    context.store.add_attempt(context.node, Purpose.REPAIR, name, context.now, gpus, scheduler)
    if not context.record.refusal or context.record.refusal.step != name:
        refusals.forget(context)
    # The ticket for a step that is refused again and again stays open until the step is accepted.
    if context.ticket_cause != refusals.REFUSED:
        context.close_ticket()
    record = context.edit()
    record.timeout_from, record.wakes = context.now, 0
    return Wait(f"the repair '{name}'")


def is_running(context: NodeContext) -> bool:
    """Only its outcome, a new boot or its timeout ends a repair. A hold or a new finding does not."""
    return context.record.running_repair is not None


def wait_for_outcome(context: NodeContext) -> Wait:
    # The repair may not have started yet. It starts only while a fresh answer shows that the node is empty.
    context.drains.ask(context.node, context.now)
    if context.planner.paused:
        return Wait(PAUSED)
    others = context.wait_for_others("repair") if context.node.key in context.store.unstarted else None
    return Wait(others or f"the repair '{context.record.attempts[-1].name}'")


def note_end(context: NodeContext) -> None:
    """Ends the running repair if the node has rebooted, or if no outcome has come in time."""
    if not (attempt := context.record.running_repair):
        return
    if rebooted_since(context.node, attempt):
        context.finish_attempt(True, "the node rebooted")
        refusals.forget(context)
    elif context.has_timed_out(timeout := context.options.repairing_timeout):
        note = f"no outcome within {format_duration(timeout)}"
        context.finish_attempt(False, note)
        refusals.forget(context)
        context.open_ticket("silent repair", f"the repair '{attempt.name}' gave {note}")
        # It may still be running, so no other repair is started.
        context.edit().repairs_stopped = True
    else:
        return
    context.drains.stop_asking(context.node.key)


def take_outcome(context: NodeContext, outcome: TaskOutcome) -> bool:
    """Takes the result of the running repair or check. Returns False if the result does not end it."""
    attempt = context.record.running
    if not attempt or attempt.id != outcome.id:
        return False
    if attempt.scheduler and not outcome.ok:
        refusals.take(context, attempt, outcome.note)
        return True
    if attempt.scheduler:
        refusals.forget(context)
    repaired = outcome.ok and attempt.purpose is Purpose.REPAIR
    if repaired and attempt.name in ENDS_WITH_NEW_BOOT:
        return False
    began = context.store.handed_at.get(context.node.key, attempt.started)
    context.finish_attempt(outcome.ok, outcome.note)
    if repaired:
        _note_success(context, attempt, began)
    return True


def _note_success(context: NodeContext, attempt: Attempt, began: float) -> None:
    """A step repairs only the faults that it is meant for, and that have not shown since the agent was given it."""
    clearer, now, because = context.engine.clearer, context.now, f"the repair '{attempt.name}' was done"
    meant = [active for active in context.unrepaired if attempt.name in active.rule.repair]
    for gpu in context.node.gpus:
        if gpu.name in attempt.gpus and (attempt.name == RESET or gpu.name in _sick_gpus(meant)):
            clearer.reset_gpu(gpu, now, because, began)
    for active in meant if attempt.name != RESET else ():
        if active.finding.last_seen <= began:
            clearer.repair_by_step(active, now, because)
    for active in context.node.findings.values():
        if active.finding.repaired == now:
            context.soak.distrust_report(active, now)
