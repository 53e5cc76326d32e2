import asyncio
import sqlite3
from contextlib import closing
from itertools import pairwise
from unittest.mock import ANY

import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from healthguard.adapters.notifiers.base import Refused, Retry
from healthguard.adapters.notifiers.pagerduty import PagerDutySettings
from healthguard.adapters.notifiers.webhook import WebhookSettings
from healthguard.adapters.store.sqlite import FILE_NAME
from healthguard.adapters.store.store import Store, StoreError
from healthguard.controller.dispatcher import FAILURES_TO_PASS, LONGEST_RETRY_AFTER, ChannelStatus, Dispatcher
from healthguard.model.findings import Severity
from tests.standins.pagerduty import PagerDuty
from tests.standins.webhook import Webhook
from tests.store.samples import NOW, message, queued, sending

TRIGGER, RESOLVE = message("a"), message("a", "resolved")


class Service:
    """A notifier. `fault` gives the error for a message, or None."""

    def __init__(self, fault=lambda message: None):
        self.fault = fault
        self.tried, self.got = [], []
        self.answering = asyncio.Event()
        self.answering.set()

    async def send(self, message):
        self.tried.append(message)
        await self.answering.wait()
        if error := self.fault(message):
            raise error
        self.got.append(message)


def failing(*errors):
    left = list(errors)
    return Service(lambda _: left.pop(0) if left else None)


class Rig:
    """A store and a dispatcher whose sleeps are noted. They take no time unless longer than `endless_from`."""

    def __init__(self, store):
        self.store = store
        self.sleeps = []
        self.endless_from = float("inf")
        self.dispatcher = self.task = None

    async def sleep(self, seconds):
        self.sleeps.append(seconds)
        await (asyncio.Future() if seconds > self.endless_from else asyncio.sleep(0))

    def start(self, **notifiers):
        self.dispatcher = Dispatcher(self.store, notifiers, sleep=self.sleep)
        self.task = asyncio.create_task(self.dispatcher.run())

    async def post(self, *messages, channel="pager"):
        await self.store.commit(sending(*messages, channel=channel))
        if self.dispatcher:
            self.dispatcher.wake()

    async def until(self, check):
        async with asyncio.timeout(30):
            while not check():
                assert not self.task.done(), self.task.exception()
                await asyncio.sleep(0.001)

    async def drained(self):
        await self.until(lambda: not any(status.pending or status.last_error for status in self.dispatcher.status()))

    async def stop(self):
        if self.dispatcher:
            await self.cancel()
        await self.store.close()

    async def cancel(self):
        self.task.cancel()
        await asyncio.wait([self.task])
        assert self.task.cancelled(), self.task.exception()


@pytest.fixture
async def rig(tmp_path):
    made = Rig(await Store.open(tmp_path))
    yield made
    await made.stop()


@pytest.fixture
def pagerduty(monkeypatch):
    with PagerDuty() as service:
        monkeypatch.setenv("PAGER_KEY", service.routing_key)
        yield service


def pager_for(service):
    return PagerDutySettings(type="pagerduty", routing_key_env="PAGER_KEY", url=service.url).build()


async def test_it_delivers_what_was_left_and_what_comes_in_order(rig):
    pager = Service()
    await rig.post(TRIGGER, RESOLVE, message("b"))
    rig.start(pager=pager)
    await rig.drained()
    await rig.post(message("c"))
    await rig.drained()
    assert pager.got == [TRIGGER, RESOLVE, message("b"), message("c")]
    assert rig.dispatcher.status() == [
        ChannelStatus(channel="pager", pending=0, delivered=4, refused=0, last_error=None)
    ]
    assert rig.sleeps == []


async def test_an_idle_channel_asks_the_store_nothing(rig, monkeypatch):
    asked, waiting = [], rig.store.waiting
    monkeypatch.setattr(rig.store, "waiting", lambda channel: asked.append(channel) or waiting(channel))
    rig.start(pager=Service(), idle=Service())
    for key in "abcde":
        await rig.post(message(key))
        await rig.drained()
    assert asked.count("idle") == 1


async def test_pruning_hides_no_new_message(rig):
    pager = Service()
    rig.start(pager=pager)
    for key in "abc":
        await rig.post(message(key))
        await rig.drained()
        await rig.store.prune(NOW + 1)
    assert [each.key for each in pager.got] == list("abc")


async def test_back_off_starts_quickly_and_levels_off_near_30_seconds(rig):
    times = []
    pager = Service(lambda _: times.append(sum(rig.sleeps)) or (Retry("down") if len(times) < 15 else None))
    await rig.post(TRIGGER)
    rig.start(pager=pager)
    await rig.drained()
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert 0.1 < gaps[0] < 0.5
    assert all(25 < gap < 30 for gap in gaps[-5:])
    assert len(set(gaps[-5:])) > 1


@pytest.mark.parametrize(("asked", "waited"), [(45.0, 45.0), (1e9, LONGEST_RETRY_AFTER)])
async def test_retry_after_holds_even_when_new_messages_come(rig, asked, waited):
    rig.endless_from = 30
    pager, desk = failing(Retry("HTTP 429", asked)), Service()
    rig.start(pager=pager, desk=desk)
    await rig.post(TRIGGER)
    await rig.until(lambda: rig.sleeps)
    await rig.post(message("b"))
    await rig.post(message("b"), channel="desk")
    await rig.until(lambda: rig.dispatcher.status()[1].delivered)
    assert (rig.sleeps, pager.tried) == ([waited], [TRIGGER])
    assert rig.dispatcher.status()[0].last_error == "HTTP 429"


async def test_an_outage_costs_two_requests_a_round_and_is_made_up_in_order(rig):
    rig.endless_from = 1
    story = [TRIGGER, message("b"), RESOLVE, *(message(f"k{n}") for n in range(30))]
    pager = Service(lambda _: Retry("down"))
    await rig.post(*story)
    rig.start(pager=pager)
    await rig.until(lambda: any(seconds > 1 for seconds in rig.sleeps))
    assert len(pager.tried) <= 2 * pager.tried.count(TRIGGER) < 12
    assert rig.dispatcher.status() == [
        ChannelStatus(channel="pager", pending=33, delivered=0, refused=0, last_error="down")
    ]

    pager.fault = lambda _: None
    await rig.post(message("z"))
    await rig.drained()
    assert pager.got == [*story, message("z")]


async def test_a_passing_failure_changes_no_order(rig):
    pager = failing(*[Retry("down")] * (FAILURES_TO_PASS - 1), None, *[Retry("HTTP 429", 1)] * 6)
    await rig.post(*map(message, "abc"))
    rig.start(pager=pager)
    await rig.drained()
    assert [each.key for each in pager.got] == list("abc")


@pytest.mark.parametrize("after", [None, 5])
async def test_messages_that_keep_failing_hold_back_only_their_own_incidents(rig, after):
    pager = Service(lambda each: Retry("HTTP 500", after) if each.key in "abc" and each.status == "firing" else None)
    await rig.post(TRIGGER, message("b"), message("c"), RESOLVE, message("d"), message("d", "resolved"))
    rig.start(pager=pager)
    await rig.until(lambda: len(pager.got) == 2)
    assert pager.got == [message("d"), message("d", "resolved")]

    pager.fault = lambda _: None
    await rig.drained()
    assert [each for each in pager.got if each.key == "a"] == [TRIGGER, RESOLVE]


async def test_a_new_page_does_not_wait_out_another_messages_back_off(rig):
    rig.endless_from = 1
    pager = Service(lambda each: Retry("HTTP 500") if each.key == "a" else None)
    await rig.post(TRIGGER)
    rig.start(pager=pager)
    await rig.until(lambda: any(seconds > 1 for seconds in rig.sleeps))
    await rig.post(message("b"))
    await rig.until(lambda: pager.got)
    assert pager.got == [message("b")]


async def test_a_hung_channel_delays_no_other_and_does_not_hold_up_a_stop(rig):
    hung, desk = Service(), Service()
    hung.answering.clear()
    rig.start(pager=hung, desk=desk)
    await rig.post(TRIGGER)
    await rig.until(lambda: hung.tried)
    await rig.post(TRIGGER, RESOLVE, channel="desk")
    await rig.until(lambda: len(desk.got) == 2)
    await rig.cancel()
    assert await queued(rig.store) == [TRIGGER]


async def test_an_update_to_a_message_in_flight_follows_it(rig):
    pager = Service()
    pager.answering.clear()
    rig.start(pager=pager)
    await rig.post(TRIGGER)
    await rig.until(lambda: pager.tried)
    await rig.post(message("a", summary="worse"), RESOLVE)
    pager.answering.set()
    await rig.drained()
    assert pager.got == [TRIGGER, message("a", summary="worse"), RESOLVE]


async def test_a_ticket_that_is_refused_in_each_size_is_given_up_and_stays_in_the_status(rig):
    pager, ticket = failing(*[Refused("HTTP 400")] * 2), replace(TRIGGER, severity=Severity.TICKET)
    await rig.post(ticket, message("b"))
    rig.start(pager=pager)
    expected = ChannelStatus(channel="pager", pending=0, delivered=1, refused=1, last_error="HTTP 400")
    await rig.until(lambda: rig.dispatcher.status() == [expected])
    assert pager.tried == [ticket, replace(ticket, findings=[], actions={}, omitted=ANY), message("b")]


async def test_an_unreadable_row_is_refused_and_blocks_nothing(rig, tmp_path):
    await rig.post(TRIGGER, message("b"))
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as connection, connection:
        connection.execute("UPDATE outbox SET body = X'7b' WHERE key = 'a'")
    pager = Service()
    rig.start(pager=pager)
    await rig.until(lambda: pager.got)
    assert "the stored message cannot be read" in rig.dispatcher.status()[0].last_error


async def test_a_notifiers_bug_loses_no_page_and_logs_no_secret(rig):
    pager = failing(KeyError("hunter2"))
    with capture_logs() as logs:
        await rig.post(TRIGGER)
        rig.start(pager=pager)
        await rig.drained()
    assert pager.got == [TRIGGER]
    assert "KeyError" in str(logs)
    assert "hunter2" not in str(logs)


async def broken(*_):
    raise StoreError("the disk is full")


@pytest.mark.parametrize(("method", "meanwhile"), [("waiting", []), ("entry", []), ("finish", [TRIGGER, RESOLVE])])
async def test_a_failing_store_makes_no_repeats_and_is_outlived(rig, monkeypatch, method, meanwhile):
    pager = Service()
    await rig.post(TRIGGER, RESOLVE)
    with monkeypatch.context() as patch:
        patch.setattr(rig.store, method, broken)
        rig.start(pager=pager)
        await rig.until(lambda: len(rig.sleeps) > 5)
        assert pager.got == meanwhile
        assert rig.dispatcher.status()[0].last_error == "the disk is full"
    await rig.drained()
    assert pager.got == [TRIGGER, RESOLVE]


async def test_a_crash_between_send_and_acknowledgement_pages_once(rig, pagerduty, tmp_path, monkeypatch):
    monkeypatch.setattr(rig.store, "finish", lambda _: asyncio.Future())
    await rig.post(TRIGGER)
    rig.start(pager=pager_for(pagerduty))
    await rig.until(lambda: pagerduty.events)
    await rig.stop()

    rig.store = await Store.open(tmp_path)
    rig.start(pager=pager_for(pagerduty))
    await rig.drained()
    assert (len(pagerduty.events), len(pagerduty.pages), list(pagerduty.open_alerts)) == (2, 1, ["a"])


async def test_trigger_and_resolve_reach_both_services_through_every_fault(rig, pagerduty):
    with Webhook() as desk, capture_logs() as logs:
        for service in (pagerduty, desk):
            service.fail(503, times=2)
            service.throttle(3, times=1)
            service.fail(403, times=1)
            service.lose_reply()
        rig.start(pager=pager_for(pagerduty), desk=WebhookSettings(type="webhook", url=desk.url + "/hunter2").build())
        for channel in ("pager", "desk"):
            await rig.post(TRIGGER, RESOLVE, channel=channel)
        await rig.drained()
    assert [each["event_action"] for each in pagerduty.events] == ["trigger", "trigger", "resolve"]
    assert [each["status"] for each in desk.received] == ["firing", "firing", "resolved"]
    assert (len(pagerduty.pages), pagerduty.open_alerts, rig.sleeps.count(3)) == (1, {}, 2)
    assert "HTTP 503" in str(logs)
    assert "hunter2" not in str(logs)
    assert pagerduty.routing_key not in str(logs)


async def test_messages_for_a_channel_that_is_gone_are_kept_and_shown(rig):
    pager = Service()
    await rig.post(message("b"), channel="gone")
    await rig.post(TRIGGER)
    rig.start(pager=pager)
    await rig.until(lambda: pager.got)
    await rig.store.prune(NOW + 1)
    gone = rig.dispatcher.status()[1]
    assert (gone.channel, gone.pending, gone.configured) == ("gone", 1, False)
    assert (pager.got, await queued(rig.store, "gone")) == ([TRIGGER], [message("b")])


@pytest.mark.parametrize(
    ("errors", "sent", "tries"),
    [
        ([], True, 1),
        ([Retry("down"), Retry("HTTP 429", 600)], True, 3),
        ([Retry("down")] * 9, False, 3),
        ([Refused("no")], True, 2),
        ([Refused("no")] * 2, False, 2),
    ],
)
async def test_send_now_tries_briefly_and_needs_no_store(rig, errors, sent, tries):
    await rig.store.close()
    pager = failing(*errors)
    dispatcher = Dispatcher(rig.store, {"pager": pager}, sleep=rig.sleep)
    assert await dispatcher.send_now("pager", TRIGGER) is sent
    assert await dispatcher.send_now("unknown", TRIGGER) is False
    assert len(pager.tried) == tries
    assert sum(rig.sleeps) < 10
