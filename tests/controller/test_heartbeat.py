import asyncio

import pytest
from pydantic import ValidationError

from healthguard.adapters.notifiers.heartbeat import HeartbeatSettings
from healthguard.adapters.store.store import StoreError
from healthguard.controller.heartbeat import keep_beating
from healthguard.controller.overview import overview
from tests.controller.rig import until
from tests.end_to_end.running import xid
from tests.standins.recorder import Recorder


@pytest.fixture
async def switch(rig, tmp_path):
    with Recorder() as service:
        (tmp_path / "url").write_text(f"{service.url}hunter2\n")
        call = HeartbeatSettings(url_file=tmp_path / "url").build()
        task = asyncio.create_task(keep_beating(rig.controller, call, 0.02))
        await until(lambda: service.received)
        yield service
        task.cancel()
        await asyncio.wait([task])


def error(rig):
    return next(one.error for one in overview(rig.controller).notifiers if one.name == "heartbeat")


async def stays_silent(rig, switch):
    await until(lambda: error(rig))
    before = len(switch.requests)
    for _ in range(3):
        rig.controller.stats.heartbeat.error = None
        await until(lambda: error(rig))
    assert len(switch.requests) == before and error(rig).startswith("withheld: ")


async def test_it_stops_while_the_store_fails(rig, switch, monkeypatch):
    async def full(changes):
        raise StoreError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(rig.store, "commit", full)
        await stays_silent(rig, switch)
        assert "the disk is full" in error(rig)
    await until(lambda: error(rig) is None)


async def test_it_stops_while_signals_cannot_be_judged(rig, switch, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rig.controller.core._engine, "advance", lambda now: 1 / 0)
        rig.clock.now += 11
        await stays_silent(rig, switch)
    await until(lambda: error(rig) is None)


async def test_a_failure_shows_without_the_url(rig, switch):
    switch.fail(404, body=b"no /hunter2 here")
    assert await until(lambda: error(rig)) == "HTTP 404 Not Found"
    assert 'healthguard_heartbeat_ok{cluster="train"} 0.0' in await rig.get("/metrics")
    switch.recover()
    await until(lambda: error(rig) is None)
    assert 'healthguard_heartbeat_ok{cluster="train"} 1.0' in await rig.get("/metrics")


async def test_a_hung_call_delays_no_cordon_and_no_page(rig, switch):
    switch.hang()
    await until(lambda: len(switch.requests) > len(switch.received))
    await rig.post(xid("gpu1"))
    await until(lambda: rig.scheduler.out() and rig.pagers[0].messages)
    assert rig.scheduler.out() == ["gpu1"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "exactly one"),
        ({"url": "http://127.0.0.1:1/", "url_env": "URL"}, "exactly one"),
        ({"url_env": "URL", "interval": "0s"}, "at least 100ms"),
    ],
)
def test_mistakes_are_named(settings, cause):
    with pytest.raises(ValidationError, match=cause):
        HeartbeatSettings(**settings)
