"""A failing store, and bugs in the core and the adapters."""

import asyncio

import pytest

from healthguard.adapters.store.store import StoreError
from healthguard.controller import committer, self_alerts
from healthguard.controller.controller import BROKEN_AFTER
from healthguard.core.options import Mode
from healthguard.model.report import Event, Report
from tests.controller.rig import Scheduler, running, until
from tests.end_to_end.running import xid


def fatal(node):
    return Report(node, events=[Event("xid", code=79, index=0)])


def sabotage(monkeypatch, owner, name, when=lambda *_: True, error=None):
    """Makes a method raise. Returns the list of the calls that did."""
    real, failed = getattr(owner, name), []

    def broken(*arguments, **options):
        if when(*arguments):
            failed.append(arguments)
            raise error or RuntimeError("a bug")
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, broken)
    return failed


@pytest.mark.parametrize("error", [StoreError("the disk is full"), RuntimeError("a bug")])
async def test_while_the_store_fails_nothing_is_acted_on_and_on_call_is_paged(rig, monkeypatch, error):
    pager = rig.pagers[0]
    sabotage(monkeypatch, rig.store, "commit", error=error)
    assert await rig.post(xid("gpu1")) == 503
    await until(lambda: pager.messages)
    assert await rig.post(xid("gpu1")) == 503
    assert (await rig.status_of("/readyz"), await rig.status_of("/healthz")) == (503, 200)
    assert [message.key for message in pager.messages] == ["train-store"] and rig.scheduler.calls == []
    assert rig.controller.committer.error in pager.messages[0].summary

    monkeypatch.undo()
    await until(lambda: len(pager.messages) == 3 and rig.scheduler.out())
    assert pager.told("train-store") == ["firing", "resolved"]
    assert await rig.post(xid("gpu1")) == await rig.status_of("/readyz") == 200
    assert [finding.count for finding in (await rig.store.load()).findings] == [1]


async def test_a_store_that_hangs_is_paged_about_too(rig, monkeypatch):
    commit, freed = rig.store.commit, asyncio.Event()

    async def hang(changes):
        await freed.wait()
        await commit(changes)

    monkeypatch.setattr(committer, "HUNG_AFTER", 0.01)
    monkeypatch.setattr(rig.store, "commit", hang)
    assert await rig.post(xid("gpu1")) == 503
    await until(lambda: rig.pagers[0].told("train-store"))
    assert rig.scheduler.calls == []
    monkeypatch.undo()
    freed.set()
    await until(lambda: rig.scheduler.out() and rig.pagers[0].told("train-store")[-1] == "resolved")


async def test_a_pager_that_was_down_still_hears_that_the_store_is_back(rig, monkeypatch):
    first, second = rig.pagers
    monkeypatch.setattr(self_alerts, "TRY_AGAIN_AFTER", 0.01)
    with monkeypatch.context() as patch:
        sabotage(patch, rig.store, "commit", error=StoreError("the disk is full"))
        await rig.post({"node": "gpu1", "events": [{"code": 13}]})
        await until(lambda: first.messages and second.messages)
        second.down = True
        tries = sabotage(monkeypatch, second, "send", when=lambda _: second.down)
    await until(lambda: len(tries) > 3)
    assert first.told("train-store") == ["firing", "resolved"]
    second.down = False
    await until(lambda: second.told("train-store") == ["firing", "resolved"])


async def test_observing_pages_nobody_even_about_the_store(tmp_path, monkeypatch):
    async with running(tmp_path, mode=Mode.OBSERVE) as rig:
        failed = sabotage(monkeypatch, rig.store, "commit", error=StoreError("the disk is full"))
        assert await rig.post(xid("gpu1")) == 503
        await until(lambda: len(failed) > committer.ALARM_AFTER)
        assert rig.pagers[0].messages == []


async def test_a_report_that_makes_the_core_raise_costs_only_that_report(rig, monkeypatch):
    sabotage(monkeypatch, rig.controller.core._engine, "ingest", when=lambda report, _: report.node == "gpu1")
    assert await rig.post(xid("gpu1")) == 500
    for name in ("gpu1", "gpu2"):
        rig.controller.report(fatal(name))
    assert await until(rig.scheduler.out) == ["gpu2"]
    assert 'healthguard_internal_errors_total{cluster="train"} 2.0' in await rig.get("/metrics")


async def test_a_view_that_makes_the_core_raise_hides_no_other_node(tmp_path, monkeypatch):
    def prepare(controller):
        sabotage(monkeypatch, controller.core._node_sync, "changed", when=lambda _, view, *__: view.name == "gpu1")

    async with running(tmp_path, prepare=prepare) as rig:
        await rig.post(xid("gpu3"))
        assert await until(rig.scheduler.out) == ["gpu3"]


async def test_events_are_acted_on_while_signals_cannot_be_judged(rig, monkeypatch):
    sabotage(monkeypatch, rig.controller.core._engine, "advance")
    rig.controller.report(fatal("gpu1"))
    rig.controller.decide()
    assert await until(rig.scheduler.out) == ["gpu1"]


async def test_decisions_that_keep_failing_page_and_are_made_up_for(rig, monkeypatch):
    sabotage(monkeypatch, rig.controller.core._planner, "_grant_slots")
    assert await rig.post(xid("gpu1")) == 503
    for _ in range(BROKEN_AFTER):
        rig.controller.decide()
    await until(lambda: rig.pagers[0].told("train-controller"))
    assert await rig.status_of("/healthz") == 503

    monkeypatch.undo()
    await until(lambda: rig.scheduler.out() and len(rig.pagers[0].messages) == 3)
    assert rig.pagers[0].told("train-controller") == ["firing", "resolved"]
    assert await rig.status_of("/healthz") == 200


@pytest.mark.parametrize("step", ["intent_for", "apply", "write_succeeded"])
async def test_a_write_that_crashes_is_tried_again(rig, monkeypatch, step):
    failed = sabotage(monkeypatch, rig.scheduler if step == "apply" else rig.controller.core._planner, step)
    await rig.post(xid("gpu1"))
    await until(lambda: failed)
    monkeypatch.undo()
    await until(lambda: not rig.controller.reconcilers["fake"].pending)
    assert rig.scheduler.out() == ["gpu1"] and rig.controller.core._planner.plans["gpu1"].confirmed


async def test_a_source_or_a_watch_that_crashes_is_started_again(tmp_path, monkeypatch):
    class Source:
        async def run(self, sink):
            sink.report(fatal("gpu1"))
            try:
                await asyncio.Event().wait()
            finally:
                raise RuntimeError("even its clean-up fails")

    source, scheduler = Source(), Scheduler()
    polls = sabotage(monkeypatch, source, "run", when=lambda _: not polls)
    watches = sabotage(monkeypatch, scheduler, "watch", when=lambda _: not watches)
    async with running(tmp_path, scheduler, [source]) as rig:
        assert await until(scheduler.out) == ["gpu1"]
        assert rig.controller.supervisor.caught == 2


async def test_an_exception_after_the_messages_were_made_loses_no_page(rig, monkeypatch):
    failed = sabotage(monkeypatch, rig.controller.core._job_terminator, "advance")
    assert await rig.post(xid("gpu1")) == 503
    assert failed and rig.scheduler.calls == [] and rig.pagers[0].messages == []
    monkeypatch.undo()
    assert await rig.post(xid("gpu1")) == 200
    await until(lambda: rig.scheduler.out() and all(pager.messages for pager in rig.pagers))
    assert [[message.nodes for message in pager.messages] for pager in rig.pagers] == [[["gpu1"]], [["gpu1"]]]


async def test_remediation_that_keeps_failing_stops_no_cordon_or_page(rig, monkeypatch):
    sabotage(monkeypatch, rig.controller.core._remediation, "advance")
    assert await rig.post(xid("gpu1")) == 200
    await until(lambda: rig.scheduler.out() and any(one.nodes == ["gpu1"] for one in rig.pagers[0].messages))
    for _ in range(BROKEN_AFTER):
        rig.controller.decide()
    await until(lambda: rig.pagers[0].told("train-controller"))
    assert rig.controller.core.queries.progress("gpu1", rig.clock()) is None

    monkeypatch.undo()
    rig.clock.now += 1
    rig.controller.decide()
    assert rig.controller.core.queries.progress("gpu1", rig.clock()).step == "out"
