"""What follows when a scheduler does not order the repair step that it was asked for.

The scheduler has just read the node, and so knows more than our view. No step starts until the view has had time to
follow, and the scheduler has said again that the node is empty.
"""

from healthguard.core.remediation.context import NodeContext
from healthguard.model.remediation import Attempt, Refusal
from healthguard.model.repairs import NotNow
from healthguard.model.text import one_line

FIRST_WAIT = 3
"""In intervals. Each further wait is as long as all the earlier ones together."""
MAX_WAIT = 300.0
TICKET_AFTER = 300.0
REFUSED = "refused repair"


def take(context: NodeContext, attempt: Attempt, error: str) -> None:
    """After a `NotNow`, the attempt does not count. After another error, it has failed."""
    now, before, why = context.now, context.record.refusal, one_line(error, 300)
    in_a_row = before and before.step == attempt.name and now - before.retry_at < MAX_WAIT
    since = before.since if before and in_a_row else now
    wait = FIRST_WAIT * context.engine.timing.interval
    if isinstance(error, NotNow):
        context.store.forget_attempt(context.node, f"was refused, and will be tried again: {why}", now)
        wait, waits_for = max(wait, min(now - since, MAX_WAIT)), f"another try of the repair '{attempt.name}': {why}"
        if now - since >= TICKET_AFTER:
            text = f"the repair '{attempt.name}' cannot be ordered in {attempt.scheduler} ({why}); it is tried again"
            context.tell(REFUSED, text)
    else:
        context.finish_attempt(False, error)
        context.withdraw(REFUSED)
        waits_for = f"a new view from {attempt.scheduler}, after the repair '{attempt.name}' failed"
    context.edit().refusal = Refusal(attempt.name, since, now + wait, waits_for)
    context.drains.stop_asking(context.node.key)


def waits_for(context: NodeContext) -> str | None:
    refusal = context.record.refusal
    return refusal.waits_for if refusal and context.now < refusal.retry_at else None


def forget(context: NodeContext) -> None:
    if context.record.refusal:
        context.edit().refusal = None
        context.withdraw(REFUSED)
