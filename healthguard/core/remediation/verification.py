"""The conditions and actions that verify a repaired node: first the soak, and then its agent's active checks."""

from healthguard.core.remediation import repair
from healthguard.core.remediation.context import CALLED_OFF, LEFT_ASLEEP, PAUSED, NodeContext, Wait, rebooted_since
from healthguard.core.remediation.drains import NOT_CLOSED, describe_work
from healthguard.core.remediation.soak import STAYED_HEALTHY, Watch
from healthguard.core.rules.clearing import RESET_GRACE
from healthguard.core.rules.proof import GapKind, worst
from healthguard.core.rules.system_rules import SCHEDULED_CHECK
from healthguard.model.findings import Action
from healthguard.model.remediation import Step
from healthguard.model.repairs import Purpose
from healthguard.model.text import format_duration
from healthguard.model.timing import EPSILON

MAX_DOUBLINGS = 6
"""Each relapse doubles the soak, up to this many times."""
TELEMETRY = "fresh, healthy telemetry from every GPU"
REBOOTED = "the node rebooted under it"
UNPROVEN = "no proof"
"""The cause of the ticket for a repair whose proof is missing."""
BROKEN_FOR = 180.0
"""A device must be absent for this long, or for `boot_grace` if that is less. That outlasts a partial scrape."""


def is_repaired(context: NodeContext) -> bool:
    return bool(context.faults) and not context.unrepaired and not context.hold


def is_newly_repaired(context: NodeContext) -> bool:
    """Whether there is a repair that the present verification, if any, began too early to cover."""
    record = context.record
    return is_repaired(context) and (
        record.step is not Step.VERIFYING or any((one.finding.repaired or 0) > record.since for one in context.faults)
    )


def begin(context: NodeContext) -> Wait:
    context.edit().repairs_stopped = False
    start_over(context)
    return Wait(TELEMETRY)


def start_over(context: NodeContext) -> None:
    """From now on, neither the soak so far nor the earlier checks count."""
    if context.record.running:
        context.finish_attempt(False, CALLED_OFF)
    context.close_ticket()
    context.drains.stop_asking(context.node.key)
    record = context.edit()
    record.since = record.timeout_from = context.now
    record.checks_from = len(record.attempts)
    for active in context.faults:
        context.soak.restart(active, context.now)


def verify(context: NodeContext) -> Wait | None:
    """If the node passes, its faults clear and the planner returns it. If it fails, they need another repair."""
    record, faults, now = context.record, context.faults, context.now
    note_interrupted_check(context)
    doublings = min(record.relapses, len(context.store.past_faults(context.node, now)), MAX_DOUBLINGS)
    soak = context.engine.timing.soak * 2**doublings
    timeout = soak + context.options.verifying_timeout
    # A check loads the GPUs, and can delay their telemetry.
    if not record.running and (wait := _follow_gap(context, timeout)):
        return wait
    healthy_since = [since for active in faults if (since := context.soak.healthy_since(active)) is not None]
    all_healthy = len(healthy_since) == len(faults)
    # Once the checks have begun, the soak is not repeated.
    if record.checks or (all_healthy and now >= max(healthy_since) + soak - EPSILON):
        reason = run_checks(context)
    else:
        reason = f"{format_duration(soak)} of healthy telemetry" if all_healthy else TELEMETRY
    if record.failed_check:
        for active in faults:
            context.engine.clearer.relapse(active, now)
    elif reason or not all_healthy:
        return Wait(reason or TELEMETRY, timeout)
    elif gap := worst(context.soak.gap(active, now) for active in faults):
        return Wait(f"proof of its repair: {gap.text}", timeout)
    else:
        context.store.add_past_fault(context.node, faults, now)
        for active in faults:
            context.engine.findings.close(active, now, STAYED_HEALTHY)
    return None


def _follow_gap(context: NodeContext, timeout: float) -> Wait | None:
    """Acts on proof that stays missing. Returns what the node waits for, or None if no such gap is to be told of.

    A device that is absent or unusable shows that the repair has failed, so the next step runs. What is only unknown
    starts no step. With no step to run, the node stays in this one, and returns if the proof comes after all.
    """
    watches = [watch for active in context.faults if (watch := context.soak.watch(active))]
    watch = max(watches, key=lambda one: (one.gap.kind if one.gap else 0, -one.since), default=None)
    if not watch or not watch.gap or watch.gap.kind <= GapKind.TRUE or context.record.failed_check:
        if len(watches) == len(context.faults):
            context.withdraw(UNPROVEN)
        return None
    gap, release = watch.gap, f"`healthguard release {context.node.name}` returns it as it is"
    release += LEFT_ASLEEP if context.powered_down_in() else ""
    reason = TELEMETRY if gap.kind is GapKind.SILENT else f"proof of its repair: {gap.text}"
    if not _has_lasted(context, watch, timeout):
        return Wait(reason, timeout)
    if gap.kind is GapKind.SILENT:
        context.tell(UNPROVEN, f"its repair is not proven: {gap.text}. It waits for {TELEMETRY}; {release}")
    elif gap.kind is GapKind.UNKNOWN:
        context.tell(UNPROVEN, f"its repair is not proven: {gap.text}. It waits for that value; {release}")
    elif repair.has_step_for(context, context.faults):
        context.log(f"the repair has failed: {gap.text}")
        for active in context.faults:
            context.engine.clearer.relapse(active, context.now)
    else:
        context.tell(UNPROVEN, f"it needs a person: after its repair, {gap.text}. {release}")
    return Wait(reason)


def _has_lasted(context: NodeContext, watch: Watch, timeout: float) -> bool:
    """Whether a gap has outlasted the time in which a driver and its exporter start."""
    assert watch.gap
    timing, least = context.engine.timing, 2 * context.engine.timing.interval
    if watch.gap.kind is GapKind.BROKEN:
        grace = max(context.node.grace_until, watch.repaired + min(RESET_GRACE, timing.boot_grace))
        return watch.gap.seen >= max(grace, watch.since + max(least, min(BROKEN_FOR, timing.boot_grace))) - EPSILON
    silence = 2 * timing.stale_after if watch.gap.kind is GapKind.SILENT else 0.0
    patience = max(least, timing.boot_grace, timing.soak + silence)
    is_old = context.now >= watch.since + patience - EPSILON and context.has_timed_out(patience)
    return is_old or context.has_timed_out(timeout)


def give_up(context: NodeContext) -> None:
    """The node was being verified, but now has another reason to stay out."""
    cancel_checks(context)
    if context.unrepaired:
        context.log("it has not rebooted after all" if context.was_never_repaired else "the repair did not hold")
        context.close_ticket()


# Active checks. Scheduled checks use these too.


def run_checks(context: NodeContext) -> str | None:
    """Starts the next check when it can. Returns what the node waits for, or None once one has failed or all passed."""
    record, running = context.record, context.record.running
    passed = {attempt.name for attempt in record.checks if attempt.ok}
    name = running.name if running else next((name for name in _offered_checks(context) if name not in passed), None)
    if name is None or record.failed_check:
        if passed and (record.checked_at or 0) <= record.checks[-1].started:
            context.edit().checked_at = context.now
        return None
    if context.planner.paused:
        return PAUSED
    status = context.drains.ask(context.node, context.now)
    if not running:
        if not context.drains.is_closed(context.node):
            return NOT_CLOSED
        if others := context.wait_for_others("check"):
            return others
        if not status.empty:
            return describe_work(status, status.work)
        context.store.add_attempt(context.node, Purpose.CHECK, name, context.now)
    return f"the check '{name}'"


def _offered_checks(context: NodeContext) -> tuple[str, ...]:
    """A check needs an empty node. That cannot be had if only a GPU is tainted, or if the node has no scheduler."""
    node = context.node.record
    gpus_only = all(active.rule.gpu_only and active.finding.action is Action.TAINT for active in context.reasons)
    return () if gpus_only or not node.schedulers else node.offers.checks


def note_interrupted_check(context: NodeContext) -> None:
    """The first reboot during a check may be a person's, so verification starts over. A second one fails the check."""
    if not (attempt := context.record.running):
        return
    if rebooted_since(context.node, attempt) and context.node.key not in context.store.handed_at:
        # The agent was never given the check, so the check cannot have caused the reboot.
        context.store.forget_attempt(context.node, "never began, as the node rebooted", context.now)
        start_over(context)
    elif rebooted_since(context.node, attempt):
        is_first = all(other.note != REBOOTED for other in context.record.attempts)
        context.finish_attempt(False, REBOOTED)
        if is_first:
            start_over(context)
    elif context.node.key in context.store.interrupted_checks:
        context.store.forget_attempt(context.node, "was interrupted", context.now)


def cancel_checks(context: NodeContext) -> None:
    attempt = context.record.running
    if attempt and attempt.purpose is Purpose.CHECK:
        context.finish_attempt(False, CALLED_OFF)
        # A check that was called off has not failed. If the verification goes on later, the checks begin again.
        context.edit().checks_from = len(context.record.attempts)
    context.close_finding(SCHEDULED_CHECK, CALLED_OFF)
