"""Messages that wait for their notifier, and what became of them. Each function runs in its caller's transaction.

A `firing` message is the whole state of its incident, so a newer one overwrites one that still waits, and keeps its
place in the queue. The row's revision tells the two apart if the older one was being sent at that moment.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import Any

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, Executable, bindparam, delete, exists, func, insert, or_, select, update

from healthguard.adapters.store.prepared import PreparedWrite
from healthguard.adapters.store.tables import outbox
from healthguard.model.messages import Delivery, Message


class DeliveryState(StrEnum):
    PENDING = "pending"
    DELIVERED = "delivered"
    REFUSED = "refused"


Counts = Counter[tuple[str, DeliveryState]]
"""Rows, or the change in rows, by channel and outcome."""


class OutboxEntry(Struct, frozen=True):
    """One revision of one row."""

    id: int
    revision: int
    channel: str
    key: str
    status: str
    time: float
    body: bytes

    def message(self) -> Message:
        """Raises ValueError if the row is damaged."""
        return msgspec.json.decode(self.body, type=Message)


class DeliveryResult(Struct, frozen=True):
    entry: OutboxEntry
    error: str | None = None
    """Why the service refused the message. None if it was delivered."""


_KEYS_PER_QUERY = 500
_PENDING = outbox.c.outcome == DeliveryState.PENDING.value
_WAITING_FOR_KEYS = (
    select(outbox.c.channel, outbox.c.key, outbox.c.id, outbox.c.status)
    .where(_PENDING, outbox.c.channel.in_(bindparam("channels")), outbox.c.key.in_(bindparam("keys")))
    .order_by(outbox.c.id)
)
_ROWS = select(outbox.c.id, outbox.c.channel, outbox.c.outcome)
_INSERT = insert(outbox)
_ADD = PreparedWrite(_INSERT)
_OVERWRITE = update(outbox).where(outbox.c.id == bindparam("row")).values(revision=outbox.c.revision + 1)
_FINISH = update(outbox).where(outbox.c.id == bindparam("row"), outbox.c.revision == bindparam("sent"))


def add(connection: Connection, deliveries: Sequence[Delivery], counts: Counts) -> Counts:
    """Queues the messages. `counts` saves a search for rows to overwrite in a channel where none is waiting."""
    added: list[dict[str, Any]] = []
    overwritten: list[dict[str, Any]] = []
    # For each channel and key whose last message is `firing`, the parameters that will write its row.
    firing: dict[tuple[str, str], dict[str, Any]] = {}
    stored = _last_firing(connection, [one for one in deliveries if counts[one.channel, DeliveryState.PENDING]])
    for delivery in deliveries:
        message = delivery.message
        slot = delivery.channel, message.key
        content = {"time": message.time, "body": msgspec.json.encode(message)}
        row_id, row = stored.pop(slot, None), firing.pop(slot, None)
        if message.status != "firing" or (row is None and row_id is None):
            row = {"channel": delivery.channel, "key": message.key, "status": message.status}
            row |= {"revision": 0, "outcome": DeliveryState.PENDING.value}
            added.append(row)
        elif row is None:
            row = {"row": row_id}
            overwritten.append(row)
        row.update(content)
        if message.status == "firing":
            firing[slot] = row
    if overwritten:
        connection.execute(_OVERWRITE, overwritten)
    _ADD.run(connection, added)
    return Counter((row["channel"], DeliveryState.PENDING) for row in added)


def _last_firing(connection: Connection, deliveries: Sequence[Delivery]) -> dict[tuple[str, str], int]:
    """The rows that these deliveries may overwrite."""
    channels = list({delivery.channel for delivery in deliveries})
    keys = list({delivery.message.key for delivery in deliveries})
    last = {}
    for start in range(0, len(keys), _KEYS_PER_QUERY):
        wanted = {"channels": channels, "keys": keys[start : start + _KEYS_PER_QUERY]}
        for channel, key, row_id, status in connection.execute(_WAITING_FOR_KEYS, wanted):
            last[channel, key] = row_id, status
    return {slot: row_id for slot, (row_id, status) in last.items() if status == "firing"}


def waiting(connection: Connection, channel: str) -> list[tuple[int, str]]:
    query = select(outbox.c.id, outbox.c.key).where(_PENDING, outbox.c.channel == channel).order_by(outbox.c.id)
    return [(row_id, key) for row_id, key in connection.execute(query)]


def entry(connection: Connection, row_id: int) -> OutboxEntry | None:
    query = select(*(outbox.c[name] for name in OutboxEntry.__struct_fields__)).where(_PENDING, outbox.c.id == row_id)
    row = connection.execute(query).first()
    return OutboxEntry(*row) if row else None


def finish(connection: Connection, results: Sequence[DeliveryResult]) -> Counts:
    change: Counts = Counter()
    for result in results:
        sent, refused = result.entry, result.error is not None
        outcome = DeliveryState.REFUSED if refused else DeliveryState.DELIVERED
        columns = {"outcome": outcome.value, "cause": result.error, "body": sent.body if refused else None}
        if connection.execute(_FINISH, {"row": sent.id, "sent": sent.revision} | columns).rowcount:
            change[sent.channel, DeliveryState.PENDING] -= 1
        else:
            # The row now holds a newer message, which must still be sent. The older one gets a row of its own.
            copy = {name: getattr(sent, name) for name in ("channel", "key", "status", "revision", "time")}
            connection.execute(_INSERT, copy | columns)
        change[sent.channel, outcome] += 1
    return change


def prune(connection: Connection, before: float, limit: int) -> Counts:
    finished = outbox.c.outcome.in_([DeliveryState.DELIVERED.value, DeliveryState.REFUSED.value])
    return _delete(connection, _ROWS.where(finished, outbox.c.time < before).limit(limit))


def _delete(connection: Connection, query: Executable) -> Counts:
    rows = connection.execute(query).all()
    connection.execute(delete(outbox).where(outbox.c.id.in_([row.id for row in rows])))
    change: Counts = Counter()
    change.subtract((row.channel, DeliveryState(row.outcome)) for row in rows)
    return change


def count(connection: Connection) -> Counts:
    query = select(outbox.c.channel, outbox.c.outcome, func.count()).group_by(outbox.c.outcome, outbox.c.channel)
    return Counter({(channel, DeliveryState(outcome)): rows for channel, outcome, rows in connection.execute(query)})


def last_refusals(connection: Connection) -> dict[str, str]:
    query = select(outbox.c.channel, outbox.c.cause).where(outbox.c.outcome == DeliveryState.REFUSED.value)
    return {row.channel: row.cause for row in connection.execute(query.order_by(outbox.c.id))}


def drop_undelivered(connection: Connection, before: float, channels: Collection[str], limit: int) -> Counts:
    """Drops the waiting messages of incidents that were resolved before that time, and old ones that have no notifier.

    They are dropped oldest first, so a `firing` message is never left behind without its resolve.
    """
    later = outbox.alias("later")
    over = exists().where(
        later.c.outcome == DeliveryState.PENDING.value,
        later.c.channel == outbox.c.channel,
        later.c.key == outbox.c.key,
        later.c.id >= outbox.c.id,
        later.c.status == "resolved",
        later.c.time < before,
    )
    old = _ROWS.where(_PENDING, outbox.c.time < before, or_(outbox.c.channel.not_in(channels), over))
    return _delete(connection, old.order_by(outbox.c.id).limit(limit))
