import asyncio

import pytest

from healthguard.adapters.schedulers.kubernetes import work_queue
from healthguard.adapters.schedulers.kubernetes.api import ApiError
from healthguard.adapters.schedulers.kubernetes.work_queue import PrioritySemaphore, Urgency, WorkQueue
from tests.schedulers.kubernetes.support import until


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(work_queue, "FIRST_PAUSE", 0.001)


def writing(written, value, failures=0, after=None):
    async def write():
        written.append(value)
        if after:
            await after.wait()
        if written.count(value) <= failures:
            raise ApiError("refused")

    return write


async def test_a_free_slot_goes_to_the_most_urgent_and_survives_cancellations():
    slots, order = PrioritySemaphore(1), []

    async def use(urgency):
        async with slots.take(urgency):
            order.append(urgency)

    async with slots.take(Urgency.FOLLOW_UP):
        gives_up, too_late = (asyncio.create_task(use(Urgency.TAKING_OUT)) for _ in range(2))
        waiting = [asyncio.create_task(use(urgency)) for urgency in reversed(Urgency)]
        await asyncio.sleep(0)
        gives_up.cancel()
    too_late.cancel()
    await asyncio.gather(*waiting)
    assert order == list(Urgency)


async def test_only_the_latest_follows_a_write_in_flight():
    queue, written, go = WorkQueue("things", PrioritySemaphore(8)), [], asyncio.Event()
    queue.put("node", writing(written, "first", after=go))
    await until(lambda: written)
    queue.put("node", writing(written, "second"))
    queue.put("node", writing(written, "third"))
    go.set()
    await queue.close(timeout=30)
    assert written == ["first", "third"]


async def test_failures_are_retried_up_to_the_attempts_and_extra_keys_are_dropped():
    queue, written = WorkQueue("things", PrioritySemaphore(1), limit=2, attempts=4), []
    for key, failures in {"flaky": 2, "hopeless": 100, "extra": 0}.items():
        queue.put(key, writing(written, key, failures))
    await queue.close(timeout=30)
    assert sorted(written) == ["flaky"] * 3 + ["hopeless"] * 4


async def test_closing_gives_up_on_a_hung_write():
    queue, written = WorkQueue("things", PrioritySemaphore(1)), []
    queue.put("node", writing(written, "hung", after=asyncio.Event()))
    await until(lambda: written)
    await queue.close(timeout=0)
    assert "node" not in queue
