"""No page is lost to its size, or to a refusal."""

import asyncio

import msgspec
import pytest
from msgspec.structs import replace

from healthguard.adapters.notifiers import pagerduty, slack
from healthguard.adapters.notifiers.base import Refused
from healthguard.adapters.notifiers.sizes import MAX_BYTES, SMALLER, each_size, fit
from healthguard.adapters.store.store import Store
from healthguard.model.findings import Evidence
from healthguard.model.report import Job
from tests.controller.rig import running, until
from tests.controller.test_dispatcher import RESOLVE, TRIGGER, Rig, Service
from tests.store.samples import message

WIDE = "\U0001f600\x01" * 250


def size(one):
    return len(msgspec.json.encode(one))


def huge(nodes):
    jobs, first = [Job(WIDE, WIDE, WIDE, WIDE, WIDE)] * 16, TRIGGER.findings[0]
    noisy = [replace(first, id=str(n), node="noisy", evidence=Evidence(jobs=jobs)) for n in range(49)]
    names = ["noisy", *(f"{'n' * 200}{number}" for number in range(nodes)), "quiet"]
    return replace(TRIGGER, nodes=names, findings=[*noisy, replace(first, node="quiet")], summary=WIDE * 2)


@pytest.mark.parametrize("nodes", [0, 3000])
def test_each_size_fits_keeps_the_other_node_and_says_what_it_lacks(nodes):
    whole = huge(nodes)
    for limit in (MAX_BYTES, SMALLER[0]):
        fitted = fit(whole, limit)
        assert size(fitted) <= limit and fitted.summary == whole.summary and fitted.omitted
        assert "quiet" in fitted.nodes and fitted.findings[-1].node == "quiet"
        assert size(pagerduty.event(fitted)) < 512_000 and "Not shown" in str(slack.payload(fitted))
    *_, bare = each_size(whole)
    assert bare.summary.isascii() and size(bare) < SMALLER[1] and "quiet" in bare.nodes


def test_a_small_message_is_left_as_it_is():
    assert fit(TRIGGER) is TRIGGER


@pytest.mark.parametrize("cap", [2**20, 10_000])
async def test_one_nodes_job_texts_do_not_cost_another_nodes_page(tmp_path, cap):
    async with running(tmp_path) as rig:
        taken = []

        async def send(one):
            if size(one) > cap:
                raise Refused("HTTP 413")
            taken.append(one)

        rig.pagers[0].send = send
        text = "\U0001f600" * 500
        jobs = [{"id": f"{number}{text}", "team": text, "user": text, "name": text} for number in range(16)]
        for index in range(10):
            event = {"kind": "xid", "code": 79, "index": index}
            assert await rig.post({"node": "gpu1", "gpus": [{"index": index, "jobs": jobs}], "events": [event]}) == 200
        assert await rig.post({"node": "gpu2", "events": [{"kind": "xid", "code": 79, "index": 0}]}) == 200
        rig.clock.now += 60
        await until(lambda: taken and "gpu2" in taken[-1].nodes)
        assert any(finding.node == "gpu2" for finding in taken[-1].findings) and taken[-1].omitted


async def test_the_core_hears_of_a_refused_page_and_status_shows_it(tmp_path):
    async def refuse(one):
        raise Refused("HTTP 400")

    async with running(tmp_path) as rig:
        rig.pagers[0].send = refuse
        await rig.post({"node": "gpu1", "events": [{"kind": "xid", "code": 79, "index": 0}]})
        await until(lambda: any(one.refused_by for one in rig.controller.core._incidents.incidents.values()))
        first = (await rig.get("/v1/nodes"))["controller"]["notifiers"][0]
        assert (first["refused"], first["error"]) == (1, "it refuses a page: HTTP 400")


@pytest.fixture
async def rig(tmp_path):
    made = Rig(await Store.open(tmp_path))
    yield made
    await made.stop()


async def test_a_refused_page_is_tried_again_later(rig):
    pager = Service(lambda _: Refused("HTTP 400") if sum(rig.sleeps) < 100 else None)
    await rig.post(TRIGGER)
    rig.start(pager=pager)
    await rig.drained()
    assert [one.key for one in pager.got] == ["a"] and rig.sleeps == [5, 10, 30, 60]


@pytest.mark.parametrize("later", [replace(TRIGGER, summary="news"), RESOLVE], ids=["update", "resolve"])
async def test_a_refused_page_holds_back_nothing(rig, later):
    rig.endless_from, stuck = 1, replace(TRIGGER, summary="bad")
    pager = Service(lambda one: Refused("HTTP 400") if one.summary == "bad" else None)
    await rig.post(stuck, message("b"))
    rig.start(pager=pager)
    await rig.until(lambda: pager.got)
    tried = len(pager.tried)
    await asyncio.sleep(0.05)
    assert len(pager.tried) == tried
    await rig.post(later)
    await rig.until(lambda: not rig.dispatcher.status()[0].pending)
    assert pager.got == [message("b"), later]
