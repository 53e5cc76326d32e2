import asyncio

import pytest

from healthguard.controller import reconciler
from healthguard.model.findings import Action
from tests.controller.rig import Scheduler, running, until
from tests.end_to_end.running import xid


@pytest.fixture
def pauses(monkeypatch):
    """The pauses that the link asks for. Each is cut to a moment."""
    asked, backoff = [], reconciler.BACKOFF

    def note(state):
        asked.append(backoff(state))
        return 0.001

    monkeypatch.setattr(reconciler, "BACKOFF", note)
    return asked


async def test_failed_writes_are_tried_again_together_after_growing_pauses(pauses, rig):
    rig.scheduler.refused = {"gpu1", "gpu2"}
    for name in ("gpu1", "gpu2"):
        await rig.post(xid(name))
    await until(lambda: len(pauses) >= 10)
    calls, paused = len(rig.scheduler.calls), len(pauses)
    await until(lambda: len(pauses) >= paused + 10)
    assert len(rig.scheduler.calls) - calls <= len(pauses) - paused + 1
    assert {intent.node for intent in rig.scheduler.calls[-1]} == {"gpu1", "gpu2"}
    assert pauses[0] < 1 and 5 <= pauses[-1] < 6

    await rig.post(xid("gpu3"))
    assert await until(rig.scheduler.out) == ["gpu3"]
    assert "NOT yet changed in fake: forbidden" in (await rig.get("/v1/nodes/gpu1"))["outcome"]
    assert (await rig.get("/v1/nodes"))["controller"]["schedulers"][0]["write_error"] == "forbidden"

    rig.scheduler.refused.clear()
    await until(lambda: not rig.controller.reconcilers["fake"].pending)
    assert len(rig.scheduler.out()) == 3 and rig.controller.reconcilers["fake"].write_error is None
    assert "NOT" not in (await rig.get("/v1/nodes/gpu1"))["outcome"]


async def test_a_node_has_one_write_in_flight_and_the_latest_order_follows_it(rig):
    rig.scheduler.gate.clear()
    await rig.post({"node": "gpu1", "gpus": [{"uuid": "GPU-gpu1", "signals": {"remap_pending": 1}}]})
    await until(lambda: rig.scheduler.calls)
    for name in ("gpu1", "gpu2"):
        await rig.post(xid(name))
    await until(lambda: len(rig.scheduler.calls) >= 2)
    sent = [(intent.node, intent.action) for call in rig.scheduler.calls for intent in call]
    assert sent == [("gpu1", Action.AVOID), ("gpu2", Action.CORDON)]
    rig.scheduler.gate.set()
    await until(lambda: not rig.controller.reconcilers["fake"].pending)
    assert rig.scheduler.out() == ["gpu1", "gpu2"]


async def test_a_write_for_a_node_that_has_gone_is_given_up(pauses, rig):
    rig.scheduler.refused = {"gpu1"}
    await rig.post(xid("gpu1"))
    await until(lambda: pauses)
    fake = rig.controller.reconcilers["fake"]
    fake.removed("gpu1")
    await until(lambda: not fake.pending)
    assert fake.write_error is None and not rig.controller.core._planner.out


async def test_a_node_that_matches_is_left_in_peace(rig):
    await rig.post(xid("gpu1"))
    await until(rig.scheduler.out)

    async def calls_after_some_steps():
        for _ in range(5):
            rig.clock.now += 10
            rig.controller.decide()
            await rig.controller.stored()
            await until(lambda: not rig.controller.reconcilers["fake"].pending)
        return len(rig.scheduler.calls)

    assert await calls_after_some_steps() == await calls_after_some_steps()


async def test_finishing_waits_for_a_write_on_its_way_but_not_for_one_that_fails(rig):
    rig.scheduler.gate.clear()
    await rig.post(xid("gpu1"))
    finishing = asyncio.create_task(rig.controller.finish())
    await until(lambda: rig.scheduler.calls and rig.pagers[0].messages)
    await rig.controller.stored()
    assert not finishing.done()
    rig.scheduler.gate.set()
    await finishing
    assert rig.scheduler.out() == ["gpu1"]

    rig.scheduler.refused, rig.pagers[0].down = {"gpu2"}, True
    await rig.post(xid("gpu2"))
    await until(asyncio.create_task(rig.controller.finish()).done)
    assert rig.controller.reconcilers["fake"].pending


async def test_on_call_hears_that_a_node_is_still_in_when_its_scheduler_was_never_read(tmp_path):
    back = asyncio.Event()

    class Down(Scheduler):
        async def watch(self, observer):
            observer.failed("no route to it")
            await back.wait()
            await super().watch(observer)

    async def hear(words):
        rig.clock.now += 60
        rig.controller.decide()
        await until(lambda: rig.pagers[0].messages and words in rig.pagers[0].messages[-1].actions["gpu1"])

    async with running(tmp_path) as rig:
        await rig.controller.stored()
    async with running(tmp_path, Down()) as rig:
        await rig.post(xid("gpu1"))
        await hear("NOT yet changed in fake: no route to it")
        back.set()
        assert await until(rig.scheduler.out) == ["gpu1"]
        await hear("out of service")


async def test_only_a_node_that_is_not_being_written_wakes_the_controller(rig):
    fake, woken = rig.controller.reconcilers["fake"], []
    rig.scheduler.gate.clear()
    await rig.post(xid("gpu1"))
    await until(lambda: rig.scheduler.calls)
    rig.controller.wake = lambda: woken.append(True)
    fake.changed(rig.scheduler.views["gpu1"])
    assert not woken
    fake.changed(rig.scheduler.views["gpu2"])
    assert len(woken) == 1
    rig.scheduler.gate.set()
    await until(lambda: not fake.pending)
    assert len(woken) > 1


async def test_the_write_starts_before_the_reply_and_a_hung_one_holds_back_no_page(rig):
    rig.scheduler.gate.clear()
    assert await rig.post(xid("gpu1")) == 200
    assert rig.scheduler.calls
    await until(lambda: all(pager.messages for pager in rig.pagers))
    assert not rig.scheduler.out()
