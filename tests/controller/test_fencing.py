"""No adapter sends a write once the door has shut, though it was open when the adapter was asked."""

import asyncio
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from healthguard.adapters import fencing
from healthguard.adapters.http import HttpClient
from healthguard.adapters.notifiers.base import Retry
from healthguard.adapters.notifiers.http import NotifierClient
from healthguard.adapters.schedulers.slurm.nodes import NodeUpdate, SlurmError
from healthguard.adapters.schedulers.slurm.scontrol import Scontrol
from tests.standins.webhook import Webhook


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

    async def send(method, body=None):
        return (await client.request(method, server.make_url("/"), data=body)).status

    async with TestServer(application) as server, client:
        with fencing.leader_scope(lambda: not go_on.is_set()):
            tasks = asyncio.gather(
                send("PATCH", b"{}"), send("POST", b"{}"), send("DELETE"), send("GET"), return_exceptions=True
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
