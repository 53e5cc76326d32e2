"""The controller's event loop and garbage collection."""

import asyncio
import gc
import socket
import weakref

from healthguard.controller import tuning


def test_a_backlog_is_read_in_batches_and_a_reader_that_was_replaced_meanwhile_is_not_lost(monkeypatch):
    monkeypatch.setattr(tuning, "CONNECTIONS_AT_ONCE", 4)
    pairs, read = [socket.socketpair() for _ in range(20)], []

    async def work():
        running = asyncio.get_running_loop()
        for ours, theirs in pairs:
            theirs.send(b"x")
            running.add_reader(ours, lambda ours=ours: read.append(ours.recv(1)))
        while not read:
            await asyncio.sleep(0)
        assert len(read) == 4
        last = pairs[-1][0]
        running.remove_reader(last)
        running.add_reader(last, lambda: read.append(last.recv(1).upper()))
        for _ in range(20):
            await asyncio.sleep(0)

    tuning.run(work())
    for end in (end for pair in pairs for end in pair):
        end.close()
    assert sorted(read) == [b"X"] + [b"x"] * 19


async def test_old_cycles_are_collected_once_the_heap_has_grown(monkeypatch):
    class Cycle:
        def __init__(self):
            self.itself = self

    blocks, before, cycle = [1000], gc.get_threshold(), Cycle()
    monkeypatch.setattr(tuning, "LOOK_AT_HEAP_EVERY", 0)
    monkeypatch.setattr(tuning.sys, "getallocatedblocks", lambda: blocks[0])
    task, alive = asyncio.create_task(tuning.collect_on_growth()), weakref.ref(cycle)
    await asyncio.sleep(0)
    gc.collect(1)
    del cycle
    for blocks[0], kept in ((1200, True), (1300, False)):
        for _ in range(3):
            await asyncio.sleep(0)
        assert (alive() is not None) is kept
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    assert gc.get_threshold() == before
