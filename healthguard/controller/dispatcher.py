"""Takes messages from the outbox to their notifiers. A notifier's name in the outbox is called its channel.

Each notifier has a task of its own, so one that is down or hung delays no other. A message leaves the outbox only
after its service has answered, so a crash in between sends it again. A notifier gets its messages in order, with one
exception: other incidents may pass a message that keeps failing. One incident's messages never pass each other.

A refused message is tried in smaller forms. If a page is refused in all of them, it stays in the outbox and is tried
again later, until a newer message of its incident takes its place. The core is told, and sends it by another route.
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
from healthguard.adapters.notifiers.base import Notifier, Refused, Resender, Retry, StatefulNotifier, send_any_size
from healthguard.adapters.store.outbox import DeliveryResult, OutboxEntry
from healthguard.adapters.store.store import Backlog, Store, StoreError
from healthguard.controller.supervisor import Supervisor
from healthguard.model.findings import Severity
from healthguard.model.messages import Message

log = structlog.get_logger()

Sleep = Callable[[float], Awaitable[None]]
OnRefusal = Callable[[str, str, bool], None]
"""It is given a channel, an incident's key, and whether the channel has refused that page or taken it."""

BACKOFF = wait_exponential(multiplier=0.2, max=27) + wait_random(0, 0.2)
LONGEST_RETRY_AFTER = 300.0
SHORTEST_BACKOFF = 1.0
"""A new message ends a longer back-off early, but not before this many seconds."""
FAILURES_TO_PASS = 3
"""How often one message must fail before others may pass it."""
THROTTLES_TO_PASS = 10
"""The same, if the service asks for a pause. That is rarely the fault of the message."""
REFUSED_WAITS = (5.0, 10.0, 30.0, 60.0, 120.0, *[600.0] * 144)
"""The waits before a refused page is tried again. After the last, about a day later, it is given up."""
DIRECT_TRIES = 3
LONGEST_DIRECT_RETRY_AFTER = 5.0


class ChannelStatus(Struct, kw_only=True):
    channel: str
    pending: int
    delivered: int
    """This and `refused` count the outbox's rows, so they survive a restart and fall when history is pruned."""
    refused: int
    """It includes the refused pages that wait to be tried again."""
    last_error: str | None
    """Why delivery is failing now, or else why the last refused message was refused."""
    configured: bool = True


class Dispatcher:
    """Owns the delivery of the outbox. The controller runs it, and wakes it after each commit that has messages.

    Self-alerts use `send_now`. `healthguard status`, the metrics and drills read `status`.
    """

    def __init__(
        self,
        store: Store,
        notifiers: Mapping[str, Notifier],
        sleep: Sleep = asyncio.sleep,
        on_refusal: OnRefusal = lambda channel, key, refused: None,
    ) -> None:
        self._store = store
        self._queues = {
            channel: _NotifierQueue(channel, notifier, store, sleep, on_refusal)
            for channel, notifier in notifiers.items()
        }

    async def run(self) -> None:
        """Delivers until it is cancelled. A message in flight then stays in the outbox for the next start."""
        for status in self.status():
            if not status.configured:
                log.warning("messages wait for a notifier that is gone", channel=status.channel, pending=status.pending)
        async with asyncio.TaskGroup() as group:
            for name, queue in self._queues.items():
                group.create_task(queue.run(), name=f"dispatcher {name}")

    def wake(self) -> None:
        """Call it after a commit with deliveries."""
        for queue in self._queues.values():
            queue.wake()

    async def send_now(self, channel: str, message: Message) -> bool:
        """Makes a few quick attempts, bypassing the outbox. Returns whether the service took the message."""
        return channel in self._queues and await self._queues[channel].send_now(message)

    @property
    def busy(self) -> bool:
        """Whether messages wait on a channel that is not known to be failing."""
        return any(queue.backlog().pending and not queue.error for queue in self._queues.values())

    def status(self) -> list[ChannelStatus]:
        """Every configured channel, then any other for which messages still wait. It does no I/O."""
        backlogs = self._store.backlogs
        gone = sorted(name for name, backlog in backlogs.items() if backlog.pending and name not in self._queues)
        statuses = []
        for channel in [*self._queues, *gone]:
            backlog, queue = backlogs.get(channel, Backlog()), self._queues.get(channel)
            error = (queue.error or backlog.last_refusal) if queue else "no notifier of this name is configured"
            statuses.append(
                ChannelStatus(
                    channel=channel,
                    pending=backlog.pending,
                    delivered=backlog.delivered,
                    refused=backlog.refused + (queue.refused_pages if queue else 0),
                    last_error=error,
                    configured=queue is not None,
                )
            )
        return statuses


class DirectSender:
    """Sends self-alerts for a controller that has no store, and so has no Dispatcher."""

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
            await asyncio.sleep(SHORTEST_BACKOFF)

    async with asyncio.TaskGroup() as group:
        for channel, notifier in notifiers.items():
            if isinstance(notifier, Resender):
                group.create_task(supervisor.keep_running("repeating alerts", partial(resend, channel, notifier)))


class _TicketStateStore:
    """The StateStore of one notifier, in the database."""

    def __init__(self, channel: str, store: Store) -> None:
        self.direct: set[str] = set()
        """The keys of self-alerts. Their tickets must be made even when the store has failed."""
        self._channel, self._store = channel, store
        self._unsaved: dict[str, bytes] = {}
        """The states that the store has failed to take. They are read from here until it does."""

    async def read(self, key: str, incident: str) -> bytes | None:
        try:
            return self._unsaved.get(key) or await self._store.ticket(self._channel, key)
        except StoreError as error:
            self._raise_unless_direct(incident, error)
            return None

    async def write(self, key: str, incident: str, body: bytes, finished: float | None) -> None:
        self._unsaved[key] = body
        try:
            await self._store.note_ticket(self._channel, key, body, finished)
        except StoreError as error:
            self._raise_unless_direct(incident, error)
        else:
            del self._unsaved[key]

    def _raise_unless_direct(self, incident: str, error: StoreError) -> None:
        if incident not in self.direct:
            raise Retry(f"tickets wait until they can be recorded: {error}") from None


class _RefusedPage(Struct):
    entry: OutboxEntry
    error: str
    tries: int
    wait: asyncio.Future[None]


class _NotifierQueue:
    """Delivers one channel's messages, in rounds. Each round goes through the queue from its oldest message."""

    def __init__(self, channel: str, notifier: Notifier, store: Store, sleep: Sleep, on_refusal: OnRefusal) -> None:
        self._error: str | None = None
        self._on_refusal = on_refusal
        self._refused: dict[int, _RefusedPage] = {}
        """By row."""
        self._channel, self._notifier, self._store, self._sleep = channel, notifier, store, sleep
        self._woken = asyncio.Event()
        self._failures: Counter[str] = Counter()
        self._results: dict[tuple[int, int], DeliveryResult] = {}
        """Results that are not stored yet, by row and revision. They prevent repeats while the store is failing."""
        self._rows_seen: int | None = None
        """How many rows the channel had when the round began. None after a round that went well."""
        self._states = _TicketStateStore(channel, store)
        if isinstance(notifier, StatefulNotifier):
            notifier.use_state_store(self._states)

    @property
    def refused_pages(self) -> int:
        """How many wait to be tried again."""
        return len(self._refused)

    @property
    def error(self) -> str | None:
        """Why messages wait."""
        return self._error or next((f"it refuses a page: {one.error}" for one in self._refused.values()), None)

    def wake(self) -> None:
        backlog = self.backlog()
        if backlog.pending and backlog.total != self._rows_seen:
            self._woken.set()

    async def run(self) -> None:
        try:
            await self._run()
        finally:
            for page in self._refused.values():
                page.wait.cancel()

    async def _run(self) -> None:
        while True:
            retrying = AsyncRetrying(
                sleep=self._back_off,
                wait=BACKOFF,
                retry=retry_if_exception_type((Retry, StoreError)),
                before_sleep=self._log_failure,
            )
            had_work: bool = await retrying(self._round)
            self._error = self._rows_seen = None
            if not had_work:
                await self._woken.wait()

    async def send_now(self, message: Message) -> bool:
        self._states.direct.add(message.key)
        return await _send_now(self._channel, self._notifier, message, self._sleep)

    def backlog(self) -> Backlog:
        return self._store.backlogs.get(self._channel, Backlog())

    async def _round(self) -> bool:
        """Returns whether any message was tried, and raises if one has failed.

        Two failures in a row end the round, so a service that is down gets few requests, however long its queue is.
        """
        self._woken.clear()
        self._rows_seen = self.backlog().total
        queue = deque(await self._store.waiting(self._channel))
        latest = {key: row_id for row_id, key in queue}
        for row_id in self._refused.keys() - {row_id for row_id, _ in queue}:
            self._refused.pop(row_id).wait.cancel()
        had_work = failing = False
        last_retry: Retry | None = None
        while queue:
            row_id, key = queue.popleft()
            try:
                had_work |= await self._deliver(row_id, is_latest=latest[key] == row_id)
            except Retry as error:
                last_retry, self._error = error, str(error)
                self._failures[key] += 1
                if error.after:
                    await self._sleep(min(error.after, LONGEST_RETRY_AFTER))
                if failing or self._failures[key] < (FAILURES_TO_PASS if error.after is None else THROTTLES_TO_PASS):
                    break
                # Those that have failed least go first, so that several bad messages cannot hide a good one.
                queue = deque(sorted((row for row in queue if row[1] != key), key=lambda row: self._failures[row[1]]))
                failing = True
            else:
                del self._failures[key]
                failing = False
        await self._store_results()
        if last_retry:
            raise last_retry
        return had_work

    async def _deliver(self, row_id: int, is_latest: bool) -> bool:
        """Returns False for a refused page whose wait is not over. A newer message of its incident ends that wait."""
        entry, refused = await self._store.entry(row_id), self._refused.get(row_id)
        if entry is None or (entry.id, entry.revision) in self._results:
            return True
        if refused and is_latest and refused.entry.revision == entry.revision and not refused.wait.done():
            return False
        if refused:
            refused.wait.cancel()
        message = None
        try:
            message = _read(entry)
            await send_any_size(self._notifier, message)
        except Refused as error:
            log.error("message refused", channel=self._channel, key=entry.key, status=entry.status, cause=str(error))
            tries = refused.tries if refused else 0
            if message and self._is_worth_keeping(message) and is_latest and tries < len(REFUSED_WAITS):
                wait = asyncio.ensure_future(self._sleep(REFUSED_WAITS[tries]))
                wait.add_done_callback(lambda done: None if done.cancelled() else self._woken.set())
                self._refused[row_id] = _RefusedPage(entry, str(error), tries + 1, wait)
                if message.status == "firing":
                    self._on_refusal(self._channel, entry.key, True)
                return True
            result = DeliveryResult(entry, str(error))
        else:
            log.info("message delivered", channel=self._channel, key=entry.key, status=entry.status)
            result = DeliveryResult(entry)
            if refused:
                self._on_refusal(self._channel, entry.key, False)
        self._refused.pop(row_id, None)
        self._results[entry.id, entry.revision] = result
        # A full disk must not hold back the pages that are already stored. The end of the round tries again.
        with suppress(StoreError):
            await self._store_results()
        return True

    def _is_worth_keeping(self, message: Message) -> bool:
        """A page, or its resolve. A ticket system refuses a resolve when its workflow does not let us close tickets."""
        closes_ticket = message.status == "resolved" and isinstance(self._notifier, StatefulNotifier)
        return message.severity is Severity.PAGE and not closes_ticket

    async def _store_results(self) -> None:
        """Stores all results at once. If only a resolve were stored, a restart would send its trigger again."""
        if self._results:
            await self._store.finish(list(self._results.values()))
            self._results.clear()

    def _log_failure(self, state: RetryCallState) -> None:
        self._error = str(_failure(state))
        log.warning("delivery failed", channel=self._channel, cause=self.error, pending=self.backlog().pending)

    async def _back_off(self, seconds: float) -> None:
        """Waits between rounds. A new message ends the wait early, so that it does not suffer for an older one."""
        await self._sleep(min(seconds, SHORTEST_BACKOFF))
        if seconds <= SHORTEST_BACKOFF or self._woken.is_set():
            return
        timer = asyncio.ensure_future(self._sleep(seconds - SHORTEST_BACKOFF))
        timer.add_done_callback(lambda done: None if done.cancelled() else self._woken.set())
        try:
            await self._woken.wait()
        finally:
            timer.cancel()


async def _send_now(channel: str, notifier: Notifier, message: Message, sleep: Sleep) -> bool:
    retrying = AsyncRetrying(
        sleep=sleep,
        wait=_direct_wait,
        stop=stop_after_attempt(DIRECT_TRIES),
        retry=retry_if_exception_type(Retry),
        reraise=True,
    )
    try:
        await retrying(send_any_size, notifier, message)
    except (Retry, Refused) as error:
        log.error("direct message not delivered", channel=channel, key=message.key, cause=str(error))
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
