"""Runs drills, one at a time, whether or not the client stays.

A test's resolve is stored before the test is sent, and forgotten once the service has answered it. So a restart ends a
drill, but still resolves its tests. The record of a drill is kept in memory only.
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
from healthguard.core.queries.values import NodeInfo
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
        self._lines = {
            channel: DrillSender(notifier, partial(self._status, channel), lambda seconds: self.sleep(seconds))
            for channel, notifier in notifiers.items()
        }
        self._asked: asyncio.Queue[tuple[Drill, dict[str, Message], DrillRequest]] = asyncio.Queue()
        self._owed: dict[str, dict[str, Message]] = {channel: {} for channel in notifiers}
        """By channel and key: the resolves that no running drill will send."""
        self._owing = {channel: asyncio.Event() for channel in notifiers}
        for record in records.values():
            with suppress(msgspec.DecodeError):
                delivery = msgspec.json.decode(record, type=Delivery)
                self._owe(delivery.channel, delivery.message)

    def start(self, request: DrillRequest, node: NodeInfo | None, who: str) -> tuple[Drill, CommandRequest]:
        """Raises UserError, having changed nothing."""
        if running := next((one for one in self.records.values() if one.finished is None), None):
            raise UserError(f"a drill by {running.who} is still running; wait for it to end")
        now = self._clock()
        drill, messages = plan(self._core, request, node, secrets.token_hex(4), who, now)
        scope = (", ".join(request.rules) or "every rule") + (f" on {node.name}" if node else "")
        why = f"{request.reason} ({scope})" if request.reason else scope
        self.records = dict([*self.records.items(), (drill.id, drill)][-KEPT:])
        self._asked.put_nowait((drill, messages, request))
        return drill, CommandRequest(reason=why)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for channel in self._lines:
                group.create_task(self._settle_debts(channel))
            while True:
                await self._conduct(*await self._asked.get())

    async def _conduct(self, drill: Drill, messages: dict[str, Message], request: DrillRequest) -> None:
        tests: dict[str, list[tuple[DrillTest, Message]]] = {}
        for record in drill.rules:
            for trial in record.trials:
                if trial.outcome is DrillOutcome.PENDING:
                    tests.setdefault(trial.channel, []).append((trial, messages[record.key]))
        try:
            async with asyncio.TaskGroup() as group:
                for channel, its_tests in tests.items():
                    group.create_task(self._try_channel(channel, its_tests, request))
        finally:
            conclude(drill, self._clock())
        log.info("drill ended", id=drill.id, ok=drill.ok, failed=[one.rule for one in drill.rules if not one.ok])

    async def _try_channel(self, channel: str, tests: list[tuple[DrillTest, Message]], request: DrillRequest) -> None:
        """Once a service fails, it is spared the other tests."""
        line, failure = self._lines[channel], None
        for trial, message in tests:
            if failure:
                trial.outcome, trial.cause = DrillOutcome.FAILED, f"not tried after: {failure}"
                continue
            try:
                await self._keep(channel, message.key, Delivery(channel, message))
                await line.send(replace(message, time=self._clock()), request.gap)
                trial.outcome = DrillOutcome.DELIVERED
            except Refused as error:
                trial.outcome, trial.cause = DrillOutcome.REFUSED, str(error)
            except (Retry, StoreError) as error:
                trial.outcome = DrillOutcome.FAILED
                trial.cause = failure = str(error) if isinstance(error, Retry) else f"the store fails: {error}"
            if message.key not in line.doubtful:
                await self._forget(channel, message.key)
        if any(trial.outcome is DrillOutcome.DELIVERED for trial, _ in tests):
            await self.sleep(request.seconds)
        for trial, message in tests:
            if message.key not in line.doubtful:
                continue
            if failure is None:
                try:
                    trial.resolve_error = await self._resolve(channel, message, request.gap)
                    trial.resolved = trial.resolve_error is None
                    continue
                except Retry as error:
                    failure = str(error)
            trial.resolve_error = f"{failure}; the controller keeps trying"
            self._owe(channel, message)

    async def _resolve(self, channel: str, message: Message, gap: float) -> str | None:
        """Returns the cause of a refusal. Raises Retry."""
        now, refusal = self._clock(), None
        findings = [replace(one, cleared=now, cleared_because="the drill is over") for one in message.findings]
        try:
            await self._lines[channel].send(replace(message, status="resolved", findings=findings, time=now), gap)
        except Refused as error:
            refusal = str(error)
            log.warning("a drill's test must be resolved by hand", channel=channel, key=message.key, cause=refusal)
        self._lines[channel].doubtful.discard(message.key)
        await self._forget(channel, message.key)
        return refusal

    def _owe(self, channel: str, message: Message) -> None:
        if channel in self._owed:
            self._owed[channel][message.key] = message
            self._owing[channel].set()

    async def _settle_debts(self, channel: str) -> None:
        owed, line = self._owed[channel], self._lines[channel]
        while await self._owing[channel].wait():
            for key, message in list(owed.items()):
                try:
                    await self._resolve(channel, message, DEFAULT_GAP)
                    del owed[key]
                except Retry as error:
                    log.warning("a drill's test is not resolved yet", channel=channel, key=key, cause=str(error))
                    pause = max(RESOLVE_AGAIN_AFTER, line.rest)
                    await self.sleep(pause)
                    line.rested(pause)
            if not owed:
                self._owing[channel].clear()

    async def _keep(self, channel: str, key: str, delivery: Delivery | None) -> None:
        record = msgspec.json.encode(delivery) if delivery else None
        await self._store.commit(Changes({(RecordKind.DRILL, f"{channel} {key}"): record}))

    async def _forget(self, channel: str, key: str) -> None:
        # At worst, the next start resolves it once more.
        with suppress(StoreError):
            await self._keep(channel, key, None)

    def _status(self, channel: str) -> ChannelStatus:
        return next(status for status in self._dispatcher.status() if status.channel == channel)
