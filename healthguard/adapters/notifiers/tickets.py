"""One ticket for one incident, in any ticket system.

None of them has an idempotency key. So a create is noted before it is sent, and every ticket and comment is looked for
before it is made. A ticket can still be doubled if it stays out of the service's search for longer than `search_lag`.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from typing import Protocol

import msgspec
import structlog
from msgspec import Struct

from healthguard.adapters.notifiers.base import Refused, Retry
from healthguard.adapters.notifiers.ticket_text import Note, write_note
from healthguard.model.messages import Message

log = structlog.get_logger()

Clock = Callable[[], float]
Sleep = Callable[[float], Awaitable[None]]

_MARKS_KEPT = 20


class NotTaken(Retry):
    """The service is known not to have carried the request out."""


class Ticket(Struct, frozen=True):
    id: str
    name: str
    """What people call it."""


class Tracker(Protocol):
    """A ticket system. A tag is letters, digits and dashes. Each call can raise Retry, and a write Refused."""

    async def find(self, tag: str) -> Ticket | None:
        """An open ticket with this tag. None only after a search that could have seen one."""

    async def is_open(self, ticket: Ticket) -> bool | None:
        """As of now, whatever the search says. None if it has been deleted, or cannot be seen."""

    async def mentions(self, ticket: Ticket, mark: str) -> bool:
        """Whether its description or a recent comment holds this word."""

    async def create(self, tag: str, note: Note) -> Ticket: ...

    async def comment(self, ticket: Ticket, note: Note) -> None: ...

    async def close(self, ticket: Ticket) -> None: ...


class Notebook(Protocol):
    """Where records outlast the process. Both calls can raise Retry."""

    async def read(self, key: str, incident: str) -> bytes | None: ...

    async def write(self, key: str, incident: str, body: bytes, finished: float | None) -> None:
        """A record with a `finished` time may be pruned."""


class _Scratchpad:
    """The notebook of a notifier that has no courier."""

    def __init__(self) -> None:
        self._pages: dict[str, bytes] = {}

    async def read(self, key: str, incident: str) -> bytes | None:
        return self._pages.get(key)

    async def write(self, key: str, incident: str, body: bytes, finished: float | None) -> None:
        self._pages[key] = body


class _Record(Struct):
    place: str = ""
    """A named channel can be pointed elsewhere, where the same id is someone else's ticket."""
    ticket: Ticket | None = None
    """The latest, open or not."""
    creating: float | None = None
    """When a create was sent whose outcome is unknown."""
    said: list[str] = []
    """The marks of the last messages that were dealt with."""


def digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:24]


def tag_of(message: Message) -> str:
    """All of an incident that ever reaches a query. A drill's differs, so it cannot touch a real ticket."""
    return f"healthguard-{digest(message.cluster, message.key, message.test)}"


class Tickets:
    def __init__(self, tracker: Tracker, place: str, closes: bool, settle: float, clock: Clock) -> None:
        """`settle` is how long after a create was sent its ticket is sure to be found, if it was made."""
        self.notebook: Notebook = _Scratchpad()
        self._tracker, self._place, self._closes, self._settle, self._clock = tracker, place, closes, settle, clock
        self._started = clock()
        self._turn = asyncio.Lock()

    async def send(self, message: Message) -> None:
        # A time is a float once it has been stored, and the mark must be the same before and after.
        mark = digest(tag_of(message), message.status, float(message.time), message.summary, message.severity)
        async with self._turn:
            record = await self._recall(message)
            try:
                if mark not in record.said:
                    await self._deliver(message, record, mark)
                    record.said = [*record.said, mark][-_MARKS_KEPT:]
            except Refused:
                await self._save(message, record, done=True)
                raise
            await self._save(message, record, done=True)

    async def _recall(self, message: Message) -> _Record:
        body = await self.notebook.read(tag_of(message), message.key)
        try:
            record = msgspec.json.decode(body, type=_Record) if body else None
        except msgspec.DecodeError:
            record = None
        if record and record.place == self._place:
            return record
        # News of a fault that is older than this process, yet has no record: the database may have been lost, a
        # moment after the last controller made a ticket.
        inherited = any(finding.opened < self._started <= message.time for finding in message.findings)
        return _Record(self._place, creating=self._started if inherited and not message.test else None)

    async def _save(self, message: Message, record: _Record, done: bool = False) -> None:
        finished = self._clock() if done and message.status == "resolved" else None
        await self.notebook.write(tag_of(message), message.key, msgspec.json.encode(record), finished)

    async def _deliver(self, message: Message, record: _Record, mark: str) -> None:
        ticket = await self._open_ticket(message, record)
        if ticket is None:
            if message.status == "firing":
                await self._create(message, record, mark)
            return
        try:
            if not await self._tracker.mentions(ticket, mark):
                await self._tracker.comment(ticket, write_note(message, mark, first=False))
        except Refused:
            # A ticket that takes no more comments can still be closed.
            await self._close_if_over(ticket, message)
            raise
        await self._close_if_over(ticket, message)

    async def _open_ticket(self, message: Message, record: _Record) -> Ticket | None:
        if record.ticket and await self._tracker.is_open(record.ticket):
            return record.ticket
        asked = self._clock()
        if found := await self._tracker.find(tag_of(message)):
            record.ticket, record.creating = found, None
            await self._save(message, record)
            return found
        if record.creating is not None and asked < record.creating + self._settle:
            if record.creating > asked:
                record.creating = asked  # The clock was set back.
                await self._save(message, record)
            raise Retry("a ticket may have been made already; waiting for the service's search to show it")
        record.creating = None
        return None

    async def _create(self, message: Message, record: _Record, mark: str) -> None:
        note = write_note(message, mark, first=True, follows=record.ticket.name if record.ticket else None)
        record.creating = self._clock()
        await self._save(message, record)
        try:
            record.ticket = await self._tracker.create(tag_of(message), note)
        except (NotTaken, Refused):
            record.creating = None
            await self._save(message, record)
            raise
        record.creating = None
        log.info("ticket opened", key=message.key, ticket=record.ticket.name)

    async def _close_if_over(self, ticket: Ticket, message: Message) -> None:
        if message.status != "resolved" or not (self._closes or message.test):
            return
        try:
            await self._tracker.close(ticket)
        except Refused as error:
            if await self._tracker.is_open(ticket):
                raise Refused(f"{ticket.name} could not be closed: {error.cause}") from None
