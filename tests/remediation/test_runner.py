"""The remediation runner, between a real core and a scheduler in memory."""

import asyncio
from types import SimpleNamespace

import pytest

from healthguard.adapters.store.store import StoreError
from healthguard.controller import remediation
from healthguard.controller.supervisor import Supervisor
from healthguard.core.decision import EndJobRequest
from healthguard.core.inputs import EndJobAnswered
from healthguard.model.report import Job
from tests.core.world import World
from tests.remediation.rig import OFF_BUS, Site, slurm


class Bench:
    """Plays the controller and the scheduler. Each turn of the loop is a second on the virtual clock."""

    def __init__(self):
        self.site = site = Site(slurm())
        site.settle = lambda judge=True: World.settle(site, judge)
        site.cluster.work = {"gpu1": ["17"]}
        self.refusal, self.answers, self.on_store = None, True, lambda: None
        self.core, self.clock, self.wake = site.core, lambda: site.now, site.settle
        self.supervisor, self.crashes = Supervisor(), set()
        self.runner = remediation.RemediationRunner(self, {"slurm": self})

    def apply(self, given, *_):
        self.site.apply(given)

    async def stored(self):
        self.on_store()
        if self.site.store.down:
            raise StoreError("the disk is full")
        self.site.decide()

    async def empty(self, requests):
        return {request.node: self.site.cluster.empty(request) for request in requests if self.answers}

    async def reboot(self, node):
        if node in self.crashes:
            raise RuntimeError
        await asyncio.sleep(0)
        self.site.cluster.reboots.append(node)
        return self.refusal

    async def run(self, turns=60):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self.runner.ask("slurm")), group.create_task(self.runner.start_repairs())]
            for _ in range(turns):
                self.site.wait(1)
                self.runner.requests = self.site.requests
                await asyncio.sleep(0)
            for task in tasks:
                task.cancel()
        return self.site.cluster.evicted, self.site.cluster.reboots


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(remediation, "POLL_EVERY", 0)
    bench = Bench()
    bench.site.xid(OFF_BUS, "gpu1")
    return bench


async def test_it_evicts_and_then_reboots_once(bench):
    assert await bench.run() == (["17"], ["gpu1"])
    assert await bench.run() == (["17"], ["gpu1"])
    assert bench.site.step() == "repairing"


async def test_a_refused_reboot_leads_to_the_next_step(bench):
    bench.refusal = "no RebootProgram"
    await bench.run()
    attempts = bench.site.core._remediation.records["gpu1"].attempts
    assert [(one.name, one.ok, one.note) for one in attempts] == [
        ("reboot", False, "no RebootProgram"),
        ("power-cycle", None, ""),
    ]


async def test_nothing_is_done_before_it_is_stored(bench):
    bench.site.store.down = True
    assert await bench.run() == ([], [])
    bench.site.store.down = False
    bench.on_store = lambda: setattr(bench.site.store, "down", bench.site.step() == "repairing")
    assert await bench.run() == (["17"], [])
    bench.site.store.down, bench.on_store = False, lambda: None
    assert await bench.run() == (["17"], ["gpu1"])


async def test_a_pause_that_comes_during_the_commit_is_honoured(bench):
    bench.on_store = bench.site.pause
    assert await bench.run() == ([], [])


async def test_a_node_that_the_answer_leaves_out_is_not_empty(bench):
    bench.site.cluster.work, bench.answers = {}, False
    assert await bench.run() == ([], [])
    assert bench.site.progress().waits_for == "slurm to say what runs there"


async def test_a_reboot_that_crashes_is_not_repeated_and_cancels_no_other(bench):
    bench.site.cluster.work, bench.crashes = {}, {"gpu1"}
    bench.site.xid(OFF_BUS, "gpu2")
    assert await bench.run() == ([], ["gpu2"])
    assert (bench.supervisor.caught, bench.site.step("gpu1")) == (1, "repairing")


async def test_a_wake_that_crashes_is_asked_for_again(bench):
    bench.site.cluster.edit("gpu1", powered_down=True)
    woken = []

    async def wake(node):
        woken.append(node)
        raise RuntimeError

    bench.runner = remediation.RemediationRunner(bench, {"slurm": SimpleNamespace(empty=bench.empty, wake=wake)})
    assert await bench.run(80) == ([], [])
    assert (woken, bench.supervisor.caught) == (["gpu1", "gpu1"], 2)


async def test_an_end_of_a_job_that_crashes_is_a_failure_and_stops_no_other(bench, monkeypatch):
    monkeypatch.setattr(remediation, "END_JOBS_EVERY", 0)
    answers = {}

    async def end_job(job):
        if job.id == "17":
            raise RuntimeError

    def apply(given, *_):
        if isinstance(given, EndJobAnswered):
            answers[given.request.job_id] = given.error

    bench.core, bench.apply = SimpleNamespace(apply=lambda *_: True), apply
    bench.runner.requests = [EndJobRequest("slurm", job, Job(job), "idle") for job in ("17", "18")]
    ending = bench.runner.end_jobs("slurm", SimpleNamespace(end_job=end_job), SimpleNamespace(status=list))
    task = asyncio.create_task(ending)
    for _ in range(3):
        await asyncio.sleep(0)
    assert task.cancel()
    assert answers["17"] and answers["18"] is None and bench.supervisor.caught
