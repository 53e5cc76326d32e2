"""Runs drills, one at a time, whether or not the client stays.

Each test is stored before it is sent, and deleted once the service has accepted its resolve. So a restart ends a drill,
but its tests are still resolved. A drill's results are kept only in memory.
"""

import asyncio
import secrets
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import msgspec
import structlog
from msgspec.structs import replace

from healthguard.adapters.notifiers.base import Refused, Retry
from healthguard.adapters.store.store import StoreError
from healthguard.controller.controller import Controller
from healthguard.controller.dispatcher import ChannelStatus, Sleep
from healthguard.core.queries.values import NodeSnapshot
from healthguard.features.drill.plan import conclude, plan
from healthguard.features.drill.schema import DEFAULT_GAP, Drill, DrillOutcome, DrillRequest, DrillTest
from healthguard.features.drill.sender import DrillSender
from healthguard.model.commands import CommandRequest
from healthguard.model.errors import UserError
from healthguard.model.messages import Delivery, Message
from healthguard.model.records import Changes, RecordKind

log = structlog.get_logger()

RESOLVE_AGAIN_AFTER = 30.0
KEPT = 10


class DrillRunner:
    """Owns the drills and the records of the kind `drill`. `DrillFeature` starts drills, and runs `run` as a task."""

    def __init__(self, controller: Controller, records: Mapping[str, bytes]) -> None:
        self._core, self._store, self._clock = controller.core, controller.store, controller.clock
        self._dispatcher, notifiers = controller.dispatcher, controller.notifiers
        self.sleep: Sleep = asyncio.sleep
        self.records: dict[str, Drill] = {}
        self._senders = {
            channel: DrillSender(notifier, partial(self._status, channel), lambda seconds: self.sleep(seconds))
            for channel, notifier in notifiers.items()
        }
        self._queue: asyncio.Queue[tuple[Drill, dict[str, Message], DrillRequest]] = asyncio.Queue()
        self._to_resolve: dict[str, dict[str, Message]] = {channel: {} for channel in notifiers}
        """The tests that must be resolved and that no running drill will resolve, by notifier and key."""
        self._has_work = {channel: asyncio.Event() for channel in notifiers}
        for record in records.values():
            with suppress(msgspec.DecodeError):
                delivery = msgspec.json.decode(record, type=Delivery)
                self._resolve_later(delivery.channel, delivery.message)

    def start(self, request: DrillRequest, node: NodeSnapshot | None, who: str) -> tuple[Drill, CommandRequest]:
        """Returns the drill, and the request to put in the audit log. Raises UserError, having changed nothing."""
        if running := next((one for one in self.records.values() if one.finished is None), None):
            raise UserError(f"a drill by {running.who} is still running; wait for it to end")
        now = self._clock()
        drill, messages = plan(self._core, request, node, secrets.token_hex(4), who, now)
        scope = (", ".join(request.rules) or "every rule") + (f" on {node.name}" if node else "")
        why = f"{request.reason} ({scope})" if request.reason else scope
        self.records = dict([*self.records.items(), (drill.id, drill)][-KEPT:])
        self._queue.put_nowait((drill, messages, request))
        return drill, CommandRequest(reason=why, user=who)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for channel in self._senders:
                group.create_task(self._keep_resolving(channel))
            while True:
                await self._run_drill(*await self._queue.get())

    async def _run_drill(self, drill: Drill, messages: dict[str, Message], request: DrillRequest) -> None:
        tests: dict[str, list[tuple[DrillTest, Message]]] = {}
        for record in drill.rules:
            for test in record.tests:
                if test.outcome is DrillOutcome.PENDING:
                    tests.setdefault(test.channel, []).append((test, messages[record.key]))
        try:
            async with asyncio.TaskGroup() as group:
                for channel, its_tests in tests.items():
                    group.create_task(self._test_notifier(channel, its_tests, request))
        finally:
            conclude(drill, self._clock())
        log.info("drill ended", id=drill.id, ok=drill.ok, failed=[one.rule for one in drill.rules if not one.ok])

    async def _test_notifier(self, channel: str, tests: list[tuple[DrillTest, Message]], request: DrillRequest) -> None:
        """After a notifier has failed, its other tests are not sent."""
        sender, failure = self._senders[channel], None
        for test, message in tests:
            if failure:
                test.outcome, test.error = DrillOutcome.FAILED, f"not tried after: {failure}"
                continue
            try:
                await self._store_test(channel, message.key, Delivery(channel, message))
                await sender.send(replace(message, time=self._clock()), request.gap)
                test.outcome = DrillOutcome.DELIVERED
            except Refused as error:
                test.outcome, test.error = DrillOutcome.REFUSED, str(error)
            except (Retry, StoreError) as error:
                test.outcome = DrillOutcome.FAILED
                test.error = failure = str(error) if isinstance(error, Retry) else f"the store fails: {error}"
            if message.key not in sender.unresolved:
                await self._delete_test(channel, message.key)
        if any(test.outcome is DrillOutcome.DELIVERED for test, _ in tests):
            await self.sleep(request.seconds)
        for test, message in tests:
            if message.key not in sender.unresolved:
                continue
            if failure is None:
                try:
                    test.resolve_error = await self._resolve(channel, message, request.gap)
                    test.resolved = test.resolve_error is None
                    continue
                except Retry as error:
                    failure = str(error)
            test.resolve_error = f"{failure}; the controller keeps trying"
            self._resolve_later(channel, message)

    async def _resolve(self, channel: str, message: Message, gap: float) -> str | None:
        """Returns the error if the notifier refuses it. Raises Retry."""
        now, refused = self._clock(), None
        findings = [replace(one, cleared=now, cleared_because="the drill is over") for one in message.findings]
        try:
            await self._senders[channel].send(replace(message, status="resolved", findings=findings, time=now), gap)
        except Refused as error:
            refused = str(error)
            log.warning("a drill's test must be resolved by hand", channel=channel, key=message.key, cause=refused)
        self._senders[channel].unresolved.discard(message.key)
        await self._delete_test(channel, message.key)
        return refused

    def _resolve_later(self, channel: str, message: Message) -> None:
        if channel in self._to_resolve:
            self._to_resolve[channel][message.key] = message
            self._has_work[channel].set()

    async def _keep_resolving(self, channel: str) -> None:
        to_resolve, sender = self._to_resolve[channel], self._senders[channel]
        while await self._has_work[channel].wait():
            for key, message in list(to_resolve.items()):
                try:
                    await self._resolve(channel, message, DEFAULT_GAP)
                    del to_resolve[key]
                except Retry as error:
                    log.warning("a drill's test is not resolved yet", channel=channel, key=key, cause=str(error))
                    pause = max(RESOLVE_AGAIN_AFTER, sender.delay)
                    await self.sleep(pause)
                    sender.note_waited(pause)
            if not to_resolve:
                self._has_work[channel].clear()

    async def _store_test(self, channel: str, key: str, delivery: Delivery | None) -> None:
        record = msgspec.json.encode(delivery) if delivery else None
        await self._store.commit(Changes({(RecordKind.DRILL, f"{channel} {key}"): record}))

    async def _delete_test(self, channel: str, key: str) -> None:
        # If the record stays, the next start only resolves the test once more.
        with suppress(StoreError):
            await self._store_test(channel, key, None)

    def _status(self, channel: str) -> ChannelStatus:
        return next(status for status in self._dispatcher.status() if status.channel == channel)
