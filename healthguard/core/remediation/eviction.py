"""The conditions and actions that end a node's work, for the findings whose action is `evict`."""

from healthguard.core.fleet.subjects import ActiveFinding, GpuSubject
from healthguard.core.remediation import verification
from healthguard.core.remediation.context import NodeContext, Wait
from healthguard.core.remediation.drains import describe_work
from healthguard.model.drains import DrainStatus, SickGpu
from healthguard.model.findings import Action
from healthguard.model.text import format_duration

MAX_EVICTIONS = 3
"""For the same findings. Without a bound, work that ignores our marks would be evicted again and again."""


def evicting_findings(context: NodeContext) -> list[ActiveFinding]:
    return [one for one in context.reasons if one.finding.action is Action.EVICT and one.finding.repaired is None]


def _is_wanted(context: NodeContext) -> bool:
    return bool(evicting_findings(context) and context.node.record.schedulers) and not context.hold


def _has_new_finding(context: NodeContext) -> bool:
    return any(active.finding.id not in context.record.evicted_for for active in evicting_findings(context))


def _new_work(context: NodeContext) -> tuple[DrainStatus, tuple[str, ...]]:
    """The schedulers' answer, and the work in it that has arrived since the last eviction."""
    status = context.drains.ask(context.node, context.now)
    return status, tuple(name for name in status.work if name not in context.record.spared_work)


def is_due(context: NodeContext) -> bool:
    """Whether an eviction is running, or a new finding or new work calls for another."""
    if not _is_wanted(context):
        return False
    if context.record.evicting_since is not None or _has_new_finding(context):
        return True
    return context.record.evictions < MAX_EVICTIONS and bool(_new_work(context)[1])


def evict(context: NodeContext) -> Wait:
    verification.cancel_checks(context)
    if context.record.evicting_since is None:
        if obstacle := context.obstacle():
            context.wait_for_others("empty")
            return Wait(obstacle, context.options.emptying_timeout)
        context.edit().evicting_since = context.now
        context.log("eviction ordered")
    status = _ask_to_evict(context)
    return Wait(describe_work(status, status.to_end), context.options.emptying_timeout)


def note_progress(context: NodeContext) -> None:
    """Ends an eviction that is done, overdue or no longer allowed. Opens a ticket if work keeps coming back."""
    record = context.record
    if not _is_wanted(context):
        stop(context)
        return
    if record.running_repair:
        return
    has_new_finding = _has_new_finding(context)
    if has_new_finding and record.evictions:
        context.edit().evictions = 0
    if record.evicting_since is not None:
        if context.drains.is_closed(context.node) and not context.claim():
            _finish_if_over(context, record.evicting_since)
        else:
            stop(context)
    elif record.evictions >= MAX_EVICTIONS:
        status, new_work = _new_work(context)
        if new_work:
            context.open_ticket("returning work", f"work keeps landing on it: {describe_work(status, new_work)}")


def _finish_if_over(context: NodeContext, since: float) -> None:
    status, deadline = _ask_to_evict(context), context.options.evict_deadline
    if not status.to_end and not status.error:
        context.log("eviction done")
    elif context.store.is_overdue(since, deadline, context.now):
        left = describe_work(status, status.to_end)
        text = f"the eviction gave up after {format_duration(deadline)}, waiting for {left}"
        context.close_ticket()
        context.open_ticket("blocked eviction" if status.blocked else "slow eviction", text)
    else:
        return
    record = context.edit()
    record.evicted_for = [active.finding.id for active in evicting_findings(context)]
    record.spared_work = list(status.work)
    record.evictions += 1
    stop(context)


def stop(context: NodeContext) -> None:
    if context.record.evicting_since is not None:
        context.edit().evicting_since = None
        context.drains.stop_asking(context.node.key)


def _ask_to_evict(context: NodeContext) -> DrainStatus:
    """Only the work on the sick GPUs is ended if every evicting finding has `target: gpu`. Otherwise all work is."""
    findings = evicting_findings(context)
    gpus = [one.subject for one in findings if one.rule.gpu_only and isinstance(one.subject, GpuSubject)]
    only = tuple(map(_sick_gpu, dict.fromkeys(gpus))) if len(gpus) == len(findings) else ()
    return context.drains.ask(context.node, context.now, evict=True, only=only)


def _sick_gpu(gpu: GpuSubject) -> SickGpu:
    """It names only the jobs that telemetry shows on the GPU.

    The scheduler knows its own allocations. Our copy of them may rest on a guessed GPU index, which is not safe enough
    for ending a job.
    """
    jobs = None if gpu.jobs is None else gpu.reported_jobs
    names = None if jobs is None else tuple(dict.fromkeys(job.pod or job.id for job in jobs))
    return SickGpu(gpu.record.identity, gpu.record.minor, names)
