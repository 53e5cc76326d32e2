"""No adapter writes after the leader's term has ended, even if it was called before that or knows nothing of terms."""

import asyncio
import sys
import time
from contextlib import suppress

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from healthguard.adapters import fencing
from healthguard.adapters.http import HttpClient
from healthguard.adapters.notifiers.base import Retry, send
from healthguard.adapters.notifiers.http import NotifierClient
from healthguard.adapters.schedulers.base import JobSource, Rebooter
from healthguard.adapters.schedulers.fenced import FencedScheduler
from healthguard.adapters.schedulers.slurm.nodes import NodeUpdate, SlurmError
from healthguard.adapters.schedulers.slurm.scontrol import Scontrol
from healthguard.api import Action, DrainRequest, DrainStatus, Intent, Job, Scheduler
from healthguard.config.settings import load_config
from healthguard.controller import dispatcher
from healthguard.controller.dispatcher import resend_incidents
from healthguard.controller.service import _Service
from healthguard.controller.supervisor import Supervisor
from tests.controller.rig import until
from tests.standins.webhook import Webhook
from tests.store.samples import message


async def test_a_request_that_queued_for_a_connection_is_not_sent():
    arrived, first, go_on = [], asyncio.Event(), asyncio.Event()

    async def handle(request):
        arrived.append(request.method)
        first.set()
        await go_on.wait()
        return web.Response()

    application = web.Application()
    application.router.add_route("*", "/", handle)
    client = HttpClient(keep_alive=30, max_connections=1)

    async def call(method, body=None):
        return (await client.request(method, server.make_url("/"), data=body)).status

    async with TestServer(application) as server, client:
        with fencing.leader_scope(lambda: not go_on.is_set()):
            tasks = asyncio.gather(
                call("PATCH", b"{}"), call("POST", b"{}"), call("DELETE"), call("GET"), return_exceptions=True
            )
        await first.wait()
        go_on.set()
        results = await tasks
    assert arrived == ["PATCH", "GET"]
    assert [getattr(result, "kind", result) for result in results] == [200, "not_leader", "not_leader", 200]


async def test_a_notifier_that_has_connected_sends_nothing():
    answers = iter([True])
    with Webhook() as desk, fencing.leader_scope(lambda: next(answers, False)):
        with pytest.raises(Retry, match="term as the leader has expired"):
            await NotifierClient(timeout=30).post(desk.url, b"{}")
        assert desk.requests == []


async def test_scontrol_is_run_only_to_read(tmp_path):
    program, runs = tmp_path / "scontrol", tmp_path / "runs"
    program.write_text(f"#!{sys.executable}\nimport sys\nprint(*sys.argv[1:], file=open({str(runs)!r}, 'a'))\n")
    program.chmod(0o755)
    scontrol = Scontrol(str(program), None, 30)
    with fencing.leader_scope(lambda: False):
        complaints = await scontrol.write({"gpu1": NodeUpdate(state="RESUME")})
        with pytest.raises(SlurmError, match="expired"):
            await scontrol.reboot("gpu1")
        await scontrol.config()
    assert "expired" in complaints["gpu1"]
    assert runs.read_text() == "show config\n"


class Careless:
    """A scheduler and a notifier that knows nothing of fencing. Each call waits for `go_on`, and then writes."""

    def __init__(self):
        self.leads, self.calls, self.writes, self.go_on = True, 0, 0, asyncio.Event()

    async def write(self, *_):
        self.calls += 1
        await self.go_on.wait()
        self.writes += 1

    send = resend = reboot = end_job = watch_jobs = write

    async def apply(self, intents):
        await self.write()
        return {}

    async def empty(self, requests):
        await self.write()
        return {request.node: DrainStatus() for request in requests}


async def error_of(method, adapter):
    scheduler = FencedScheduler(adapter)
    match method:
        case "apply":
            return (await scheduler.apply([Intent(node="gpu1", action=Action.CORDON)])).get("gpu1")
        case "evict" | "list":
            return (await scheduler.empty([DrainRequest(node="gpu1", evict=method == "evict")]))["gpu1"].error
        case "reboot":
            return await scheduler.reboot("gpu1")
        case "end_job":
            return await scheduler.end_job(Job("1"))
    try:
        return await send(adapter, message())
    except Retry as error:
        return str(error)


WRITES = ["send", "apply", "evict", "reboot", "end_job"]


@pytest.mark.parametrize("method", WRITES)
async def test_a_careless_adapter_is_called_only_during_the_term(method):
    adapter = Careless()
    adapter.go_on.set()
    with fencing.leader_scope(lambda: adapter.leads):
        assert await error_of(method, adapter) is None
        adapter.leads = False
        assert "term as the leader has expired" in await error_of(method, adapter)
        assert adapter.calls == 1
        assert await error_of("list", adapter) is None


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("method", WRITES)
async def test_its_call_in_flight_is_cancelled_when_the_term_ends(method, frozen):
    adapter = Careless()

    async def call():
        return await error_of(method, adapter), asyncio.current_task().cancelling()

    with fencing.leader_scope(lambda: adapter.leads):
        task = asyncio.create_task(call())
    await until(lambda: adapter.calls)
    adapter.leads = False
    if frozen:
        # What the call waits for is ready before the check is due, and the process wakes up only after both.
        asyncio.get_running_loop().call_later(0.001, adapter.go_on.set)
        time.sleep(2 * fencing.CHECK_EVERY)  # noqa: ASYNC251
    error, cancelling = await task
    assert (adapter.writes, cancelling) == (0, 0)
    # A reboot that was cancelled may have been ordered, so it must not look refused.
    assert error is None if method == "reboot" else "expired" in error


async def test_a_stop_still_cancels_a_fenced_call():
    adapter = Careless()
    with fencing.leader_scope(lambda: True):
        task = asyncio.create_task(error_of("apply", adapter))
    await until(lambda: adapter.calls)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_resending_stops_with_the_term_and_goes_on_when_it_is_renewed(monkeypatch):
    monkeypatch.setattr(dispatcher, "SHORTEST_BACKOFF", 0.01)
    adapter, checks = Careless(), []
    with fencing.leader_scope(lambda: checks.append(adapter.leads) or adapter.leads):
        task = asyncio.create_task(resend_incidents({"chat": adapter}, lambda channel: (), {}, Supervisor()))
    await until(lambda: adapter.calls)
    adapter.leads = False
    await until(lambda: checks.count(False) >= 3)
    adapter.go_on.set()
    await asyncio.sleep(0.02)
    assert (adapter.calls, adapter.writes) == (1, 0)
    adapter.leads = True
    await until(lambda: adapter.writes)
    task.cancel()


def test_a_fenced_scheduler_offers_only_what_the_scheduler_inside_does():
    class Plain(Scheduler):
        """It only watches and applies."""

    assert [isinstance(FencedScheduler(Plain()), extra) for extra in (Rebooter, JobSource)] == [False, False]
    assert [isinstance(FencedScheduler(Careless()), extra) for extra in (Rebooter, JobSource)] == [True, True]


async def test_the_controller_fences_each_scheduler_that_it_builds(tmp_path):
    (tmp_path / "hg.yaml").write_text(f"schedulers: [{{type: slurm, via: scontrol, scontrol: {sys.executable}}}]")
    schedulers = _Service(load_config(tmp_path / "hg.yaml"), False, lambda *_: None)._adapters().schedulers
    assert [type(scheduler) for scheduler in schedulers.values()] == [FencedScheduler]


async def test_a_task_that_survived_a_cancellation_survives_the_end_of_the_term_too():
    """On Python 3.11, a TaskGroup whose child fails leaves its task in this state."""

    async def work():
        asyncio.current_task().cancel()
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0)
        answers = iter([True])
        with fencing.leader_scope(lambda: next(answers, False)):
            return await error_of("apply", Careless())

    (error,) = await asyncio.gather(work(), return_exceptions=True)
    assert error == fencing.NOT_LEADER
