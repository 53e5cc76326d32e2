"""The controller's durable state: keyed records, findings, tickets and the outbox.

All database work is done on one thread, in the order that it was asked for, so a slow disk never holds up the event
loop. The store reads no clock, and does not look inside a record.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, Delete, Executable, Row, bindparam, case, delete, func, or_, select, tuple_

from healthguard.adapters.store import keys, outbox, postgres, sqlite
from healthguard.adapters.store.errors import StoreError
from healthguard.adapters.store.lease import Term
from healthguard.adapters.store.outbox import Counts, DeliveryResult, DeliveryState, OutboxEntry
from healthguard.adapters.store.prepared import PreparedWrite, upsert
from healthguard.adapters.store.tables import findings, records, tickets
from healthguard.model.findings import Finding
from healthguard.model.messages import Delivery
from healthguard.model.records import Changes, RecordKind, Snapshot

__all__ = ["Backlog", "Store", "StoreError"]

T = TypeVar("T")

PRUNE_BATCH = 500
READ_BATCH = 2000
HISTORY_BATCH = 200
CLOSE_TIMEOUT = 1.0

_DELETE_RECORD = PreparedWrite(
    delete(records).where(records.c.kind == bindparam("kind"), records.c.key == bindparam("key"))
)
_FINDING = msgspec.json.Decoder(Finding)


class Backlog(Struct, frozen=True):
    """One channel's rows in the outbox. Finished ones count until they are pruned."""

    pending: int = 0
    delivered: int = 0
    refused: int = 0
    last_refusal: str | None = None

    @property
    def total(self) -> int:
        return self.pending + self.delivered + self.refused


class Store:
    """Owns the database and its thread. The committer writes decisions to it, and the dispatcher empties its outbox.

    Make one with `open`. Every coroutine but `close` can raise StoreError, and can be tried again after it.
    """

    def __init__(self, state: Path | Term) -> None:
        self._state = state
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="store")
        self._closed = False
        self._database: sqlite.SqliteDatabase | postgres.PostgresDatabase | None = None
        self._stored: dict[int, object] = {}
        """By `id`, the deliveries and results of commits that seemed to fail but did not. Callers will retry them."""
        self._counts: Counts = Counter()
        self._refusals: dict[str, str] = {}
        self.backlogs: dict[str, Backlog] = {}
        """By channel, as of the last transaction. It is replaced whole, so reading it needs no lock."""

    @classmethod
    async def open(cls, state: Path | Term) -> Self:
        """Checks the database and migrates it. A folder is created if need be, and locked."""
        store = cls(state)
        try:
            await store._on_thread(store._open)
        except BaseException:
            await store.close()
            raise
        return store

    async def load(self) -> Snapshot:
        """Reads every record and the open findings, oldest first. Every kind of record has an entry."""
        return await self._transact(self._load)

    async def commit(self, changes: Changes) -> None:
        """Stores the changes in one transaction. They are on disk when this returns."""
        if changes:

            def write(connection: Connection, deliveries: Sequence[Delivery]) -> Counts:
                self._write(connection, changes)
                return outbox.add(connection, deliveries, self._counts)

            await self._change_outbox(write, changes.deliveries)

    async def probe(self, write: bool) -> None:
        """Checks that the database can be read, and with `write` that it can be written. It changes nothing."""

        def touch(connection: Connection) -> None:
            row = {"kind": "probe", "key": "", "body": b""}
            connection.execute(select(records.c.key).limit(1)).all()
            if write:
                self._upsert_record.run(connection, [row])
                _DELETE_RECORD.run(connection, [row])

        await self._transact(touch)

    async def history(self, node: str | None, limit: int) -> list[Finding]:
        """Cleared findings, the last to clear first. A node's history includes the findings of its jobs."""
        return await self._transact(lambda connection: self._history(connection, node, max(limit, 0)))

    async def findings_since(self, since: float) -> tuple[list[bytes], float | None]:
        """The JSON of each finding that is open or has cleared since then, and the earliest clearing on record.

        It works in small transactions, as `prune` does, and leaves the decoding to the caller.
        """
        wanted = or_(findings.c.cleared.is_(None), findings.c.cleared >= since)
        page = (
            select(findings.c.id, case((wanted, findings.c.body)).label("body"))
            .order_by(findings.c.id)
            .limit(READ_BATCH)
        )
        bodies, after = list[bytes](), ""
        while rows := await self._rows(page.where(findings.c.id > after)):
            bodies += [row.body for row in rows if row.body is not None]
            after = rows[-1].id
        oldest = await self._rows(select(func.min(findings.c.cleared)))
        return bodies, oldest[0][0]

    async def prune(self, before: float) -> None:
        """Forgets the findings that cleared, and the messages and tickets that were finished, before that time.

        It works in small transactions, so that a commit never waits for more than one of them.
        """
        old = select(findings.c.id).where(findings.c.cleared < before).limit(PRUNE_BATCH)
        await self._delete_all(delete(findings).where(findings.c.id.in_(old)))
        over = select(tickets.c.channel, tickets.c.key).where(tickets.c.finished < before).limit(PRUNE_BATCH)
        await self._delete_all(delete(tickets).where(tuple_(tickets.c.channel, tickets.c.key).in_(over)))
        while await self._change_outbox(lambda connection, _: outbox.prune(connection, before, PRUNE_BATCH), []):
            pass

    async def crowded_before(self, most: int) -> float | None:
        """The time before which history must be pruned to keep `most` cleared findings. None if there are fewer."""
        cleared = select(findings.c.cleared).where(findings.c.cleared.is_not(None))
        rows = await self._rows(cleared.order_by(findings.c.cleared.desc()).offset(most - 1).limit(1))
        return rows[0][0] if rows else None

    async def drop_undelivered(self, before: float, channels: Collection[str]) -> int:
        """Runs `outbox.drop_undelivered` in small transactions. Returns how many messages were dropped."""
        dropped = 0
        while gone := await self._change_outbox(
            lambda connection, _: outbox.drop_undelivered(connection, before, channels, PRUNE_BATCH), []
        ):
            dropped -= gone.total()
        return dropped

    async def waiting(self, channel: str) -> list[tuple[int, str]]:
        """The row id and incident key of each message that a channel has yet to deliver, in order."""
        return await self._transact(lambda connection: outbox.waiting(connection, channel))

    async def entry(self, row_id: int) -> OutboxEntry | None:
        """What a waiting row holds now. None if the row no longer waits."""
        return await self._transact(lambda connection: outbox.entry(connection, row_id))

    async def finish(self, results: Sequence[DeliveryResult]) -> None:
        """Records which messages were delivered or refused. A row that was overwritten meanwhile goes on waiting."""

        def record(connection: Connection, results: Sequence[DeliveryResult]) -> Counts:
            self._refusals |= {each.entry.channel: each.error for each in results if each.error is not None}
            return outbox.finish(connection, results)

        await self._change_outbox(record, results)

    async def ticket(self, channel: str, key: str) -> bytes | None:
        """What a channel has noted about one incident's ticket."""
        query = select(tickets.c.body).where(tickets.c.channel == channel, tickets.c.key == bindparam("wanted"))
        return await self._transact(
            lambda connection: connection.execute(query, {"wanted": keys.stored_key(connection, key)}).scalar()
        )

    async def note_ticket(self, channel: str, key: str, body: bytes, finished: float | None) -> None:
        """Stores a ticket's state. It is pruned only once it has a `finished` time."""

        def note(connection: Connection) -> None:
            row = {"channel": channel, "key": keys.stored_key(connection, key), "body": body, "finished": finished}
            connection.execute(self._upsert_ticket, [row])

        await self._transact(note)

    async def close(self) -> None:
        """Finishes the queued work, and unlocks the folder. It waits for PostgreSQL for at most CLOSE_TIMEOUT."""
        if not self._closed:
            self._closed = True
            if isinstance(self._database, postgres.PostgresDatabase):
                asyncio.get_running_loop().call_later(CLOSE_TIMEOUT, self._database.abort)
            closing = self._thread.submit(self._close)
            self._thread.shutdown(wait=False)
            await asyncio.shield(asyncio.wrap_future(closing))

    async def _on_thread(self, work: Callable[[], T]) -> T:
        if self._closed:
            where = self._state.address if isinstance(self._state, Term) else self._state
            raise StoreError(f"the store in {where} is closed")
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def _transact(self, work: Callable[[Connection], T]) -> T:
        return await self._on_thread(lambda: self._in_transaction(work))

    async def _rows(self, query: Executable) -> Sequence[Row[Any]]:
        return await self._transact(lambda connection: connection.execute(query).all())

    async def _delete_all(self, batch: Delete) -> None:
        while await self._transact(lambda connection: connection.execute(batch).rowcount):
            pass

    async def _change_outbox(self, work: Callable[[Connection, Sequence[T]], Counts], items: Sequence[T]) -> Counts:
        """Runs `work` with the items that are not stored yet. Anything else that it does must be safe to repeat."""
        items = list(items)

        def once(connection: Connection) -> Counts:
            fresh = [item for item in items if id(item) not in self._stored]
            change = work(connection, fresh)
            if change or fresh:
                self._remember_if_stored(connection, change, fresh)
            return change

        def counted() -> Counts:
            change = self._count(self._in_transaction(once))
            for item in items:
                self._stored.pop(id(item), None)
            return change

        # The counting is done on the thread, so that the counts stay true when the caller is cancelled.
        return await self._on_thread(counted)

    # The rest runs on the store's thread.

    def _open(self) -> None:
        if isinstance(self._state, Term):
            self._database = postgres.PostgresDatabase(self._state)
            self._database.migrate()
        else:
            self._database = sqlite.SqliteDatabase(self._state)
        dialect = "postgresql" if isinstance(self._state, Term) else "sqlite"
        self._upsert_record = PreparedWrite(upsert(records, dialect))
        self._upsert_finding = PreparedWrite(upsert(findings, dialect))
        self._upsert_ticket = upsert(tickets, dialect)
        self._refusals = self._in_transaction(outbox.last_refusals)
        self._count(self._in_transaction(outbox.count))

    def _close(self) -> None:
        if self._database:
            self._database.close()

    def _in_transaction(self, work: Callable[[Connection], T]) -> T:
        assert self._database
        with self._database.transaction() as connection:
            return work(connection)

    def _remember_if_stored(self, connection: Connection, change: Counts, items: Sequence[object]) -> None:
        def on_stored() -> None:
            self._count(change)
            self._stored |= {id(item): item for item in items}

        if isinstance(self._database, postgres.PostgresDatabase):
            self._database.if_commit_seems_to_fail(connection, on_stored)

    def _count(self, change: Counts) -> Counts:
        if change:
            self._counts.update(change)
            self.backlogs = {channel: self._backlog(channel) for channel, _ in +self._counts}
        return change

    def _backlog(self, channel: str) -> Backlog:
        pending, delivered, refused = (self._counts[channel, outcome] for outcome in DeliveryState)
        return Backlog(pending, delivered, refused, self._refusals.get(channel) if refused else None)

    def _write(self, connection: Connection, changes: Changes) -> None:
        rows = [
            {"kind": kind.value, **keys.pack_record(connection, key, body)}
            for (kind, key), body in changes.records.items()
        ]
        finding_rows = [
            {"id": finding.id, "node": finding.node, "cleared": finding.cleared, "body": msgspec.json.encode(finding)}
            for finding in changes.findings.values()
        ]
        self._upsert_record.run(connection, [row for row in rows if row["body"] is not None])
        _DELETE_RECORD.run(connection, [row for row in rows if row["body"] is None])
        self._upsert_finding.run(connection, finding_rows)

    def _load(self, connection: Connection) -> Snapshot:
        snapshot = Snapshot()
        for kind in RecordKind:
            rows = connection.execute(select(records.c.key, records.c.body).where(records.c.kind == kind.value))
            snapshot.records[kind] = dict(keys.unpack_record(connection, row.key, row.body) for row in rows)
        still_open = select(findings.c.id, findings.c.body).where(findings.c.cleared.is_(None))
        snapshot.findings = [self._finding(row.id, row.body) for row in connection.execute(still_open).all()]
        snapshot.findings.sort(key=lambda finding: (finding.opened, finding.id))
        return snapshot

    def _history(self, connection: Connection, node: str | None, limit: int) -> list[Finding]:
        query = select(findings.c.id, findings.c.body).where(findings.c.cleared.is_not(None))
        if node is not None:
            query = query.where(or_(findings.c.node == node, findings.c.node.is_(None)))
        query = query.order_by(findings.c.cleared.desc()).execution_options(yield_per=HISTORY_BATCH)
        with connection.execute(query) as rows:
            cleared = (self._finding(row.id, row.body) for row in rows)
            return list(islice((each for each in cleared if node in (None, each.node, *each.nodes)), limit))

    def _finding(self, finding_id: str, body: bytes) -> Finding:
        assert self._database
        try:
            return _FINDING.decode(body)
        except ValueError as error:
            raise self._database.damaged(f"the finding {finding_id} cannot be read: {error}") from None
