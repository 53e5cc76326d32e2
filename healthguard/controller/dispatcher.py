"""Takes messages from the outbox to their notifiers.

Each channel has a task of its own, so one that is down or hung delays no other. A message leaves the outbox only
after its service has answered, so a crash in between sends it again. A channel delivers in order, with one exception:
other incidents may pass a message that keeps failing. One incident's messages never pass each other.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

import structlog
from msgspec import Struct
from tenacity import (
    AsyncRetrying,
    RetryCallState,
    retry_if_exception_type,
    stop_after_attempt,
    wait_exponential,
    wait_random,
)

from healthguard.adapters import fencing
from healthguard.adapters.notifiers.base import Notifier, Refused, Resender, Retry, send
from healthguard.adapters.notifiers.tickets import Tickets
from healthguard.adapters.store.outbox import DeliveryResult, OutboxEntry
from healthguard.adapters.store.store import Backlog, Store, StoreError
from healthguard.controller.supervisor import Supervisor
from healthguard.model.messages import Message

log = structlog.get_logger()

Sleep = Callable[[float], Awaitable[None]]

BACKOFF = wait_exponential(multiplier=0.2, max=27) + wait_random(0, 0.2)
LONGEST_RETRY_AFTER = 300.0
SHORTEST_REST = 1.0
"""New messages cut a longer back-off short, but not below this."""
PATIENCE = 3
"""Failures of one message before others may pass it."""
PATIENCE_WHEN_THROTTLED = 10
"""A service that asks for a pause is rarely objecting to the message."""
DIRECT_TRIES = 3
LONGEST_DIRECT_RETRY_AFTER = 5.0


class ChannelStatus(Struct, kw_only=True):
    channel: str
    pending: int
    delivered: int
    """This and `refused` count the outbox's rows, so they survive a restart and fall when history is pruned."""
    refused: int
    last_error: str | None
    """What holds the channel up now, or else its last refusal."""
    configured: bool = True


class Dispatcher:
    def __init__(self, store: Store, notifiers: Mapping[str, Notifier], sleep: Sleep = asyncio.sleep) -> None:
        self._store = store
        self._lanes = {
            channel: _NotifierQueue(channel, notifier, store, sleep) for channel, notifier in notifiers.items()
        }
        self._closing = asyncio.Event()
        self._running = asyncio.Lock()

    async def run(self) -> None:
        """Delivers until it is closed or cancelled, starting with what the last controller left."""
        for status in self.status():
            if not status.configured:
                log.warning("messages wait for a notifier that is gone", channel=status.channel, pending=status.pending)
        async with self._running, asyncio.TaskGroup() as group:
            tasks = [group.create_task(lane.run(), name=f"courier {name}") for name, lane in self._lanes.items()]
            await self._closing.wait()
            for task in tasks:
                task.cancel()

    def wake(self) -> None:
        """Call it after a commit with deliveries."""
        for lane in self._lanes.values():
            lane.wake()

    async def send_now(self, channel: str, message: Message) -> bool:
        """A few quick tries, past the queue and without the store. Returns whether the service took the message."""
        return channel in self._lanes and await self._lanes[channel].send_now(message)

    @property
    def busy(self) -> bool:
        """Whether messages wait on a channel that is not known to be failing."""
        return any(lane.backlog().pending and not lane.trouble for lane in self._lanes.values())

    def status(self) -> list[ChannelStatus]:
        """Every configured channel, then any other for which messages still wait. It does no I/O."""
        backlogs = self._store.backlogs
        gone = sorted(name for name, backlog in backlogs.items() if backlog.pending and name not in self._lanes)
        statuses = []
        for channel in [*self._lanes, *gone]:
            backlog, lane = backlogs.get(channel, Backlog()), self._lanes.get(channel)
            error = (lane.trouble or backlog.last_refusal) if lane else "no notifier of this name is configured"
            statuses.append(
                ChannelStatus(
                    channel=channel,
                    pending=backlog.pending,
                    delivered=backlog.delivered,
                    refused=backlog.refused,
                    last_error=error,
                    configured=lane is not None,
                )
            )
        return statuses

    async def close(self) -> None:
        """Ends `run`. A message on its way stays in the outbox for the next start."""
        self._closing.set()
        async with self._running:
            return


class DirectSender:
    """Sends directly, for a controller that has no store at all."""

    def __init__(self, notifiers: Mapping[str, Notifier]) -> None:
        self._notifiers = notifiers

    async def send_now(self, channel: str, message: Message) -> bool:
        return await _send_now(channel, self._notifiers[channel], message, asyncio.sleep)


async def resend_incidents(
    notifiers: Mapping[str, Notifier],
    firing: Callable[[str], Iterable[tuple[Message, float]]],
    errors: dict[str, str | None],
    supervisor: Supervisor,
) -> None:
    """Runs each Resender until cancelled. `firing` gives a channel's open incidents, and `errors` is kept current."""

    async def resend(channel: str, notifier: Resender) -> None:
        while True:  # A term that has expired goes on if its lease can be renewed.
            with suppress(fencing.NotLeaderError):
                await fencing.fenced(lambda: notifier.resend(firing(channel), partial(errors.__setitem__, channel)))
            await asyncio.sleep(SHORTEST_REST)

    async with asyncio.TaskGroup() as group:
        for channel, notifier in notifiers.items():
            if isinstance(notifier, Resender):
                group.create_task(supervisor.keep_running("repeating alerts", partial(resend, channel, notifier)))


class _TicketStateStore:
    """A ticket notifier's memory, in the store."""

    def __init__(self, channel: str, store: Store) -> None:
        self.direct: set[str] = set()
        """Incidents that are sent past the store. Their tickets must be made even when it has failed."""
        self._channel, self._store = channel, store
        self._unsaved: dict[str, bytes] = {}

    async def read(self, key: str, incident: str) -> bytes | None:
        try:
            return self._unsaved.get(key) or await self._store.ticket(self._channel, key)
        except StoreError as error:
            self._excuse(incident, error)
            return None

    async def write(self, key: str, incident: str, body: bytes, finished: float | None) -> None:
        self._unsaved[key] = body
        try:
            await self._store.note_ticket(self._channel, key, body, finished)
        except StoreError as error:
            self._excuse(incident, error)
        else:
            del self._unsaved[key]

    def _excuse(self, incident: str, error: StoreError) -> None:
        if incident not in self.direct:
            raise Retry(f"tickets wait until they can be recorded: {error}") from None


class _NotifierQueue:
    """One channel's deliveries, in rounds: each goes through the queue from its oldest message."""

    def __init__(self, channel: str, notifier: Notifier, store: Store, sleep: Sleep) -> None:
        self.trouble: str | None = None
        self._channel = channel
        self._notifier = notifier
        self._store = store
        self._sleep = sleep
        self._news = asyncio.Event()
        self._failures: Counter[str] = Counter()
        self._results: dict[tuple[int, int], DeliveryResult] = {}
        """Answered but not yet recorded, by row and revision, so that a failing store makes no repeats."""
        self._rows_seen: int | None = None
        """The channel's rows when the round began. None between rounds that went well."""
        self._notebook = _TicketStateStore(channel, store)
        if isinstance(notifier, Tickets):
            notifier.notebook = self._notebook

    def wake(self) -> None:
        backlog = self.backlog()
        if backlog.pending and backlog.total != self._rows_seen:
            self._news.set()

    async def run(self) -> None:
        while True:
            retrying = AsyncRetrying(
                sleep=self._rest,
                wait=BACKOFF,
                retry=retry_if_exception_type((Retry, StoreError)),
                before_sleep=self._report,
            )
            had_work: bool = await retrying(self._round)
            self.trouble = self._rows_seen = None
            if not had_work:
                await self._news.wait()

    async def send_now(self, message: Message) -> bool:
        self._notebook.direct.add(message.key)
        return await _send_now(self._channel, self._notifier, message, self._sleep)

    def backlog(self) -> Backlog:
        return self._store.backlogs.get(self._channel, Backlog())

    async def _round(self) -> bool:
        """Returns whether any message waited, and raises if any still does.

        Two failures in a row end it, so a service that is down gets two requests a round however long its queue is.
        """
        self._news.clear()
        self._rows_seen = self.backlog().total
        queue = deque(await self._store.waiting(self._channel))
        had_work, failing = bool(queue), False
        setback: Retry | None = None
        while queue:
            row_id, key = queue.popleft()
            try:
                await self._deliver(row_id)
            except Retry as error:
                setback, self.trouble = error, error.cause
                self._failures[key] += 1
                if error.after:
                    await self._sleep(min(error.after, LONGEST_RETRY_AFTER))
                if failing or self._failures[key] < (PATIENCE if error.after is None else PATIENCE_WHEN_THROTTLED):
                    break
                # Those that have failed least go first, so that several bad messages cannot hide a good one.
                queue = deque(sorted((row for row in queue if row[1] != key), key=lambda row: self._failures[row[1]]))
                failing = True
            else:
                del self._failures[key]
                failing = False
        await self._record()
        if setback:
            raise setback
        return had_work

    async def _deliver(self, row_id: int) -> None:
        entry = await self._store.entry(row_id)
        if entry is None or (entry.id, entry.revision) in self._results:
            return
        try:
            await send(self._notifier, _read(entry))
        except Refused as error:
            log.error("message refused", channel=self._channel, key=entry.key, status=entry.status, cause=error.cause)
            result = DeliveryResult(entry, error.cause)
        else:
            log.info("message delivered", channel=self._channel, key=entry.key, status=entry.status)
            result = DeliveryResult(entry)
        self._results[entry.id, entry.revision] = result
        # A full disk must not keep back the pages that are already stored. The round's end tries again.
        with suppress(StoreError):
            await self._record()

    async def _record(self) -> None:
        """All at once: were a resolve recorded without its trigger, a restart would open the alert for good."""
        if self._results:
            await self._store.finish(list(self._results.values()))
            self._results.clear()

    def _report(self, state: RetryCallState) -> None:
        self.trouble = str(_failure(state))
        log.warning("delivery failed", channel=self._channel, cause=self.trouble, pending=self.backlog().pending)

    async def _rest(self, seconds: float) -> None:
        """A new page should not sit out a back-off that another message earned."""
        await self._sleep(min(seconds, SHORTEST_REST))
        if seconds <= SHORTEST_REST or self._news.is_set():
            return
        alarm = asyncio.ensure_future(self._sleep(seconds - SHORTEST_REST))
        alarm.add_done_callback(lambda done: None if done.cancelled() else self._news.set())
        try:
            await self._news.wait()
        finally:
            alarm.cancel()


async def _send_now(channel: str, notifier: Notifier, message: Message, sleep: Sleep) -> bool:
    retrying = AsyncRetrying(
        sleep=sleep,
        wait=_direct_wait,
        stop=stop_after_attempt(DIRECT_TRIES),
        retry=retry_if_exception_type(Retry),
        reraise=True,
    )
    try:
        await retrying(send, notifier, message)
    except (Retry, Refused) as error:
        log.error("direct message not delivered", channel=channel, key=message.key, cause=error.cause)
        return False
    return True


def _read(entry: OutboxEntry) -> Message:
    try:
        return entry.message()
    except ValueError as error:
        raise Refused(f"the stored message cannot be read: {error}") from None


def _failure(state: RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _direct_wait(state: RetryCallState) -> float:
    error = _failure(state)
    asked = error.after if isinstance(error, Retry) else None
    return min(asked or 0.0, LONGEST_DIRECT_RETRY_AFTER) + BACKOFF(state)
