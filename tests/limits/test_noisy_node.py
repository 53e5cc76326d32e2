"""One node floods a controller. The clock stands still unless a test moves it, so all here is counted."""

import asyncio
import gc
import types
from collections import Counter

import msgspec
import pytest

from healthguard.adapters.formats.reports import TooLarge
from healthguard.agent.client import ControllerReply
from healthguard.agent.event_aggregation import EventAggregator
from healthguard.agent.sender import BATCH, POST_GAP, ReportSender
from healthguard.agent.spool import Spool
from healthguard.controller.http import report_limits
from healthguard.controller.http.body_reader import MAX_BODY, WASTE_PER_SECOND
from healthguard.controller.http.rate_limiter import BURST_SECONDS
from healthguard.model.report import Event, Gpu, Report
from healthguard.vendors.base import MAX_TEXT
from tests.controller.rig import running, until
from tests.end_to_end.running import xid
from tests.limits.support import padded, post, rack, xids

WORK = report_limits.WORK_PER_SECOND * BURST_SECONDS


@pytest.fixture
async def rig(tmp_path):
    async with running(tmp_path, per_second=5) as rig:
        yield rig
        assert rig.controller.supervisor.caught == 0


@pytest.mark.parametrize(
    ("body", "posts", "most_taken"),
    [
        ({"node": "gpu1"}, 100, 5 * BURST_SECONDS + 1),
        (padded("gpu1", MAX_BODY), 24, WORK // (MAX_BODY // 1024) + 1),
        ({"node": "gpu1", "events": xids(report_limits.MAX_EVENTS)}, 16, WORK // report_limits.MAX_EVENTS + 1),
    ],
    ids=["posts", "maximal bodies", "events"],
)
async def test_a_flood_gets_its_share_and_another_node_is_heard(rig, body, posts, most_taken):
    async def flood():
        return [(await post(rig, body))[0] for _ in range(posts // 4)]

    floods = asyncio.gather(*(flood() for _ in range(4)))
    await until(lambda: rig.controller.reports)
    assert await post(rig, xid("gpu2")) == (200, "")
    statuses = Counter(status for one in await floods for status in one)
    assert statuses.keys() == {200, 429} and statuses[200] <= most_taken
    assert await post(rig, xid("gpu3")) == (200, "")
    await until(lambda: rig.scheduler.out() == ["gpu2", "gpu3"])
    rig.clock.now += 60
    assert await post(rig, body) == (200, "")


async def test_a_runaway_script_keeps_back_no_xid_of_its_own_node(rig):
    noise = {"node": "gpu1", "source": "script", "events": [{"kind": "noise"}]}
    statuses = [(await post(rig, noise))[0] for _ in range(70)]
    assert statuses.count(200) <= (5 + report_limits.RESERVE_PER_SECOND) * BURST_SECONDS + 2 and statuses[-1] == 429
    assert (await post(rig, {"node": "gpu1", "source": "agent"}))[0] == 429
    assert await post(rig, xid("gpu1", source="agent")) == (200, "")
    await until(lambda: rig.scheduler.out() == ["gpu1"])


async def test_large_bodies_that_are_no_reports_soon_go_unread(rig):
    statuses = [(await post(rig, b"x" * MAX_BODY))[0] for _ in range(8)]
    assert statuses.count(400) == WASTE_PER_SECOND * BURST_SECONDS // MAX_BODY + 1 and statuses[-1] == 429
    assert await post(rig, xid("gpu2")) == (200, "")


def objects_in(root):
    seen, left = set(), [root]
    while left:
        if id(one := left.pop()) not in seen and not isinstance(one, type | types.ModuleType) and not callable(one):
            seen.add(id(one))
            left += gc.get_referents(one)
    return len(seen)


def all_new(n):
    gpus = [
        {"uuid": f"GPU-{n}-{i}", "index": i, "signals": {f"s{n}": 1, "util": 1}, "jobs": [{"id": f"{n}-{i}"}]}
        for i in range(4)
    ]
    events = [{"id": f"{n}-{i}x", "code": 1000 + 16 * n + i, "pci": f"{n:x}:{i:x}:00"} for i in range(16)]
    signals, ports = {f"check.{n}-{i}": 0 for i in range(16)}, [{"name": f"{n}-{i}"} for i in range(8)]
    return {"node": "gpu1", "source": f"s{n}", "gpus": gpus, "events": events, "signals": signals, "ports": ports}


async def test_endless_new_names_do_not_grow_a_node(rig):
    sizes, core = [], rig.controller.core
    for n in range(80):
        rig.clock.now += 10
        assert await post(rig, all_new(n)) == (200, "")
        if n in (55, 79):
            rig.controller.decide()
            sizes.append((objects_in(core._engine), len(msgspec.json.encode(core._engine.fleet.find("gpu1").record))))
    assert all(later < 1.05 * earlier for earlier, later in zip(*sizes, strict=True)), sizes
    await post(rig, {"node": "gpu2", "signals": {"check.own": 0}})
    assert (await rig.get("/v1/nodes/gpu2"))["signals"]["check.own"] == 0


async def test_endless_new_gpus_that_fail_do_not_flood_the_history(tmp_path, monkeypatch):
    monkeypatch.setattr(report_limits, "CLOSINGS_PER_HOUR", 6)
    async with running(tmp_path) as rig:
        for n in range(16):
            rig.clock.now += 1
            gpus = [{"uuid": f"GPU-{n}-{i}", "index": i, "jobs": [{"id": f"{n}"}]} for i in range(8)]
            events = [{"code": 79, "index": i} for i in range(8)]
            await post(rig, {"node": "gpu1", "gpus": [{"uuid": "GPU-kept", "index": 9}], "boot_id": f"{n}"})
            last = await post(rig, {"node": "gpu1", "gpus": gpus, "events": events, "boot_id": f"{n}"})
        assert await post(rig, xid("gpu2")) == (200, "")
        stored = len(await rig.store.history("gpu1", 1000))
        assert 0 < stored <= 6 + 8 and "flood the history" in last[1]


async def test_the_largest_agent_in_a_storm_is_never_refused(tmp_path):
    async with running(tmp_path) as rig:
        report = rack("gpu1")
        for n in range(8):
            report["events"] = [event | {"text": "x" * MAX_TEXT} for event in xids(BATCH, first=n * BATCH)]
            assert await post(rig, report) == (200, "")
            rig.clock.now += POST_GAP


def test_an_agent_whose_readings_are_too_large_still_delivers_its_events(tmp_path):
    spool, taken = Spool(tmp_path, "boot"), []
    spool.add(EventAggregator(Event(id=n, code=n) for n in range(600)))

    def controller(body):
        try:
            report_limits.work_of(report := msgspec.json.decode(body, type=Report))
        except TooLarge as error:
            return ControllerReply(413, error=str(error))
        taken.extend(event.id for event in report.events)
        return ControllerReply(200)

    def compose(whole):
        return Report("n1", gpus=[Gpu(index=n) for n in range(300)] if whole else None)

    sender = ReportSender(spool, controller, compose, lambda *_: None, clock=iter(range(1000)).__next__)
    for _ in range(10):
        sender.step()
    assert taken == list(range(600)) and not spool
