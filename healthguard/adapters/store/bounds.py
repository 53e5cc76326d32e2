"""What keeps the database small where age alone does not. Each function runs in its caller's transaction."""

from collections import Counter
from collections.abc import Collection

from sqlalchemy import Connection, delete, exists, or_, select

from healthguard.adapters.store.outbox import Counts, Outcome
from healthguard.adapters.store.tables import findings, outbox


def crowded_before(connection: Connection, most: int) -> float | None:
    """The time before which history must go, if no more than about `most` cleared findings are to stay."""
    cleared = select(findings.c.cleared).where(findings.c.cleared.is_not(None))
    time: float | None = connection.execute(
        cleared.order_by(findings.c.cleared.desc()).offset(most - 1).limit(1)
    ).scalar()
    return time


def drop_undelivered(connection: Connection, before: float, channels: Collection[str], limit: int) -> Counts:
    """Drops the waiting messages of incidents that were resolved before that time, and old ones that have no notifier.

    They go in order, so a `firing` message never outlasts its resolve.
    """
    later = outbox.alias("later")
    over = exists().where(
        later.c.outcome == Outcome.PENDING.value,
        later.c.channel == outbox.c.channel,
        later.c.key == outbox.c.key,
        later.c.id >= outbox.c.id,
        later.c.status == "resolved",
        later.c.time < before,
    )
    old = select(outbox.c.id, outbox.c.channel).where(
        outbox.c.outcome == Outcome.PENDING.value, outbox.c.time < before, or_(outbox.c.channel.not_in(channels), over)
    )
    rows = connection.execute(old.order_by(outbox.c.id).limit(limit)).all()
    connection.execute(delete(outbox).where(outbox.c.id.in_([row.id for row in rows])))
    change: Counts = Counter()
    change.subtract((row.channel, Outcome.PENDING) for row in rows)
    return change
