"""The conditions and actions for going out, for maintenance and holds, and for returning to service.

No action takes a node out or returns it. The planner does that, and these actions follow what it has decided.
"""

from healthguard.core.remediation import eviction, repair, verification, waking
from healthguard.core.remediation.context import CLAIMED, NodeContext, Wait, rebooted_since
from healthguard.core.remediation.store import MAX_HISTORY, gpu_replaced_since
from healthguard.core.rules.system_rules import FAILED_CHECK, REPEAT_OFFENDER, SCHEDULED_CHECK
from healthguard.model.directive import BY_NODE
from healthguard.model.repairs import Purpose
from healthguard.model.text import format_duration

MAX_FAULTS = 500


def otherwise(context: NodeContext) -> bool:
    return True


# Going out.


def is_out(context: NodeContext) -> bool:
    return context.is_out


def begin(context: NodeContext) -> Wait:
    """A node that goes out again for the same fault keeps its attempts, so that no repair step is repeated."""
    record = context.edit()
    if not any(active.finding.id in record.faults for active in context.faults):
        worth_keeping = [] if record.checks_only else record.attempts
        record.earlier_attempts = (record.earlier_attempts + worth_keeping)[-MAX_HISTORY:]
        record.attempts, record.faults, record.repairs_stopped, record.checks_only = [], [], False, True
        views = context.planner.views.get(context.node.key, {}).values()
        record.gpus_offered = max((view.gpus or 0 for view in views), default=0)
        record.whole_gpus = max((view.whole_gpus or 0 for view in views), default=0)
        record.attempts_unknown = _was_already_out(context)
    record.evicted_for, record.spared_work, record.evicted_work = [], [], {}
    record.wakes, record.waking_since, record.refusal = 0, None, None
    return Wait("its findings to clear")


def _was_already_out(context: NodeContext) -> bool:
    """Whether a controller's marks have the node out for a fault that its record lacks, as after a lost database."""
    rules = {active.rule.name for active in context.faults}
    views = context.planner.views.get(context.node.key, {}).values()
    marks = [view.mark for view in views if view.mark and view.action.out and BY_NODE not in view.mark.boots]
    return any(one.rule in rules and one.opened > context.record.since for mark in marks for one in mark.findings)


# While it is out.


def observe(context: NodeContext) -> None:
    """Brings the record up to date with all that has happened since the last visit."""
    if context.planner.paused:
        _suspend(context)
    _note_claim(context)
    _note_new_faults(context)
    if context.node.record.replacements:
        _note_replaced_gpus(context)
    waking.note_end(context)
    repair.note_end(context)
    eviction.note_progress(context)


def _note_claim(context: NodeContext) -> None:
    """Under someone else's cordon, drain or reservation, a step that was ordered waits as it does in a pause."""
    attempt = context.record.running
    if not context.claim() or context.hold:
        context.withdraw(CLAIMED)
    elif attempt and (not attempt.scheduler or context.node.key in context.store.unstarted):
        _hold_back(context)


def _note_new_faults(context: NodeContext) -> None:
    """The first fault after the node went out is also compared with its history."""
    record, options = context.record, context.options
    if record.checks_only and any(active.rule.name != SCHEDULED_CHECK for active in context.reasons):
        record = context.edit()
        record.checks_only, record.relapses = False, 0
    if not (new := [active.finding.id for active in context.faults if active.finding.id not in record.faults]):
        return
    record = context.edit()
    is_first, record.faults = not record.faults, (record.faults + new)[-MAX_FAULTS:]
    if not is_first:
        return
    past = context.store.past_faults(context.node, context.now)
    on_probation = bool(past) and context.now - past[-1].time < options.probation
    record.relapses, record.step_to_skip = len(past), past[-1].cured_by if on_probation else None
    if _is_repeat_offender(context):
        text = f"it has failed again after {len(past)} repairs within {format_duration(options.remember)}"
        context.store.open_ticket(context.node, REPEAT_OFFENDER, REPEAT_OFFENDER, text, context.now)
        context.read_findings()


def _is_repeat_offender(context: NodeContext) -> bool:
    return 0 < context.options.hold_after <= len(context.store.past_faults(context.node, context.now))


def _note_replaced_gpus(context: NodeContext) -> None:
    """These two findings are about the whole node, but an old GPU may have caused them."""
    node, findings = context.node, context.engine.findings
    if (failed := findings.get(FAILED_CHECK, node)) and gpu_replaced_since(node, failed.finding.last_seen):
        context.engine.clearer.repair(failed, context.now, "a GPU was replaced")
    hold = findings.get(REPEAT_OFFENDER, node)
    if hold and gpu_replaced_since(node, hold.finding.opened) and not _is_repeat_offender(context):
        findings.close(hold, context.now, "the GPU was replaced")
    context.read_findings()


def is_in_maintenance(context: NodeContext) -> bool:
    return context.is_out and context.node.in_maintenance


def wait_for_maintenance(context: NodeContext) -> Wait:
    _suspend(context)
    context.drains.stop_asking(context.node.key)
    for active in context.faults:
        context.soak.restart(active, context.now)
    return Wait(f"the end of {context.planner.halted(context.node)}")


def _suspend(context: NodeContext) -> None:
    """Called at each visit during a pause or maintenance. The step's timeout starts again when that ends."""
    eviction.stop(context)
    waking.stop(context)
    _hold_back(context)


def _hold_back(context: NodeContext) -> None:
    key, now = context.node.key, context.now
    context.store.suspended_at[key] = now
    if now // 60 != context.record.timeout_from // 60:
        # Storing it once a minute is exact enough for a restart.
        context.edit().timeout_from = now
    context.store.offer_again(key)


def is_held(context: NodeContext) -> bool:
    return context.hold is not None


def wait_for_release(context: NodeContext) -> Wait:
    assert context.hold
    verification.cancel_checks(context)
    context.drains.stop_asking(context.node.key)
    return Wait(f"a person to release it: {context.hold.finding.summary}", context.options.out_timeout)


# Returning.


def returns(context: NodeContext) -> bool:
    return not context.is_out


def returns_on_probation(context: NodeContext) -> bool:
    """A node that is still sick gets no probation. One that was only checked goes on with the probation that it had."""
    if context.is_out or _is_sick(context):
        return False
    since = context.record.probation_since if context.record.checks_only else context.now
    return since is not None and context.now - since < context.options.probation


def _is_sick(context: NodeContext) -> bool:
    return any(active.rule.name != SCHEDULED_CHECK for active in context.reasons)


def end(context: NodeContext) -> Wait:
    record, sick = context.edit(), _is_sick(context)
    if attempt := record.running:
        is_repair = attempt.purpose is Purpose.REPAIR
        rebooted = is_repair and rebooted_since(context.node, attempt)
        context.finish_attempt(rebooted, "" if rebooted else "the node was put back first")
        record.repairs_stopped = is_repair and not rebooted
    verification.cancel_checks(context)
    eviction.stop(context)
    context.drains.stop_asking(context.node.key)
    waking.stop(context)
    context.close_ticket()
    if not sick and not record.checks_only:
        record.probation_since = context.now
    record.since = context.now
    context.log("in service, though its findings are open" if sick else "back in service")
    return Wait("")


def begin_probation(context: NodeContext) -> Wait:
    end(context)
    record = context.edit()
    assert record.probation_since is not None
    record.since = record.probation_since
    return Wait("the end of its probation")


def probation_is_over(context: NodeContext) -> bool:
    return context.store.is_past_probation(context.record, context.now)


def end_probation(context: NodeContext) -> Wait:
    return Wait("")
