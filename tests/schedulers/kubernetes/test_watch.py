"""Reading nodes: from a real API server, and from a stand-in for the breaks that a real one will not make on demand."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from healthguard.adapters.schedulers.kubernetes import api, reflector
from tests.schedulers.kubernetes.support import intent, node_json, until


@pytest.mark.servers
async def test_every_node_is_listed_in_pages_and_followed(kubernetes, start, monkeypatch):
    monkeypatch.setattr(api, "PAGE_SIZE", 2)
    created = [kubernetes.add_node(f"gpu{number}", labels={"pool": "train"}) for number in range(4)]
    kubernetes.add_node("cpu", gpus=None)
    seen = (await start(kubernetes.kubeconfig)).seen
    assert seen.calls == [("synced", ["cpu", "gpu0", "gpu1", "gpu2", "gpu3"])]
    view = seen.views["gpu0"]
    assert (view.gpus, view.boot_id, view.labels["pool"], seen.views["cpu"].gpus) == (8, "boot-1", "train", None)

    kubernetes.heartbeat("gpu1")
    kubernetes.patch_node("gpu1", {"metadata": {"annotations": {"large": "x" * 250_000}}})
    kubernetes.set_boot_id("gpu1", "boot-2")
    kubernetes.add_node("gpu4")
    kubernetes.delete_node("gpu2")
    await until(lambda: seen.heard("removed") == ["gpu2"])
    assert [(view.name, view.boot_id) for view in seen.heard("changed")] == [("gpu1", "boot-2"), ("gpu4", "boot-1")]
    assert kubernetes.node("gpu0") == created[0]

    assert view.withheld_gpus == 0
    kubernetes.patch_status("gpu3", {"allocatable": {"nvidia.com/gpu": "7"}})
    await until(lambda: (seen.views["gpu3"].gpus, seen.views["gpu3"].withheld_gpus) == (8, 1))


@pytest.mark.servers
async def test_a_watch_that_the_server_ends_goes_on_without_a_new_list(kubernetes, start, monkeypatch):
    monkeypatch.setattr(api, "WATCH_SECONDS", 1)
    watches, watch_nodes = [], api.KubernetesApi.watch_nodes
    monkeypatch.setattr(
        api.KubernetesApi, "watch_nodes", lambda self, after: watches.append(after) or watch_nodes(self, after)
    )
    seen = (await start(kubernetes.kubeconfig)).seen
    await until(lambda: len(watches) > 1)
    kubernetes.add_node("gpu1")
    await until(lambda: seen.views)
    assert [kind for kind, _ in seen.calls] == ["synced", "changed"]


@pytest.mark.servers
async def test_a_restart_of_the_api_server(kubernetes, start, monkeypatch):
    forgotten = int(kubernetes.add_node("gpu1")["metadata"]["resourceVersion"])
    kubernetes.heartbeat("gpu1")
    guard = await start(kubernetes.kubeconfig)
    kubernetes.stop_api_server()
    await until(lambda: any("cannot reach" in cause for cause in guard.seen.heard("failed")))
    assert "cannot reach" in (await guard.scheduler.apply([intent("cordon")]))["gpu1"]

    # The first watch after the restart starts from a version that the new server cannot serve.
    stale, watch_nodes = [forgotten], api.KubernetesApi.watch_nodes
    monkeypatch.setattr(
        api.KubernetesApi, "watch_nodes", lambda self, after: watch_nodes(self, stale.pop() if stale else after)
    )
    kubernetes.start_api_server()
    await until(lambda: any("(410)" in cause for cause in guard.seen.heard("failed")))
    await until(lambda: guard.seen.calls[-1][0] == "synced")
    await guard.apply(intent("cordon"))
    kubernetes.set_boot_id("gpu1", "boot-2")
    await until(lambda: guard.seen.views["gpu1"].boot_id == "boot-2")
    assert kubernetes.is_cordoned("gpu1")


class StandIn:
    """Lists one node, and gives every other request to `answer`."""

    def __init__(self):
        self.watches = []
        self.answer = None
        self.kubeconfig = None

    async def handle(self, request):
        if "watch" in request.query:
            self.watches.append(request.query["resourceVersion"])
        elif request.path == "/api/v1/nodes":
            return web.json_response({"metadata": {"resourceVersion": "7"}, "items": [node_json()]})
        return await self.answer(request)

    def replies(self, body, status=200):
        async def answer(_):
            return web.Response(status=status, text=(body if isinstance(body, str) else json.dumps(body)) + "\n")

        self.answer = answer


@pytest.fixture
async def stand_in(tmp_path):
    stand_in, application = StandIn(), web.Application()
    application.router.add_route("*", "/{path:.*}", stand_in.handle)
    async with TestServer(application, host="127.0.0.1") as server:
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "clusters": [{"name": "c", "cluster": {"server": str(server.make_url(""))}}],
        }
        stand_in.kubeconfig = tmp_path / "kubeconfig"
        stand_in.kubeconfig.write_text(json.dumps(config))
        yield stand_in


async def test_a_bookmark_moves_the_next_watch(stand_in, start, monkeypatch):
    monkeypatch.setattr(reflector, "SHORTEST_WATCH", 0.01)
    stand_in.replies({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "90"}}})
    await start(stand_in.kubeconfig)
    await until(lambda: len(stand_in.watches) > 1)
    assert stand_in.watches[:2] == ["7", "90"]


async def test_a_steady_watch_that_expires_is_no_failure(stand_in, start, monkeypatch):
    monkeypatch.setattr(reflector, "STEADY_AFTER", 0)
    stand_in.replies({"type": "ERROR", "object": {"code": 410, "reason": "Expired"}})
    seen = (await start(stand_in.kubeconfig)).seen
    await until(lambda: len(seen.calls) > 1)
    assert {kind for kind, _ in seen.calls} == {"synced"}


async def test_a_silent_connection_is_a_failure(stand_in, start, monkeypatch):
    monkeypatch.setattr(api, "WATCH_TIMEOUT", aiohttp.ClientTimeout(sock_read=0.05))

    async def silence(request):
        if "watch" not in request.query:
            return web.json_response({"code": 404}, status=404)
        await web.StreamResponse().prepare(request)
        return await asyncio.Event().wait()

    stand_in.answer = silence
    seen = (await start(stand_in.kubeconfig)).seen
    await until(lambda: len(seen.calls) > 2)
    assert [kind for kind, _ in seen.calls[:3]] == ["synced", "failed", "synced"]
    assert "did not answer in time" in seen.heard("failed")[0]


async def test_pauses_grow_while_only_the_watch_fails(stand_in, start, monkeypatch):
    pauses = []

    async def note(_, seconds):
        pauses.append(seconds)

    monkeypatch.setattr(reflector.Reflector, "_back_off", note)
    stand_in.replies("<html>")
    seen = (await start(stand_in.kubeconfig)).seen
    await until(lambda: len(pauses) > 4)
    assert 0 < pauses[0] < 1 <= pauses[4] < 2
    assert "cannot read the reply" in seen.heard("failed")[0]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("no such route", 404, "HTTP 404: no such route"),
        ({"code": 403, "message": "admission webhook denied it"}, 403, "refused to patch nodes (403): admission"),
        (node_json(version=8), 200, "the node does not show it"),
    ],
)
async def test_a_patch_that_did_not_take_is_a_failure(monkeypatch, stand_in, start, body, status, cause):
    monkeypatch.setattr("healthguard.adapters.schedulers.kubernetes.scheduler.FLUSH_SECONDS", 0)
    stand_in.replies(body, status)
    guard = await start(stand_in.kubeconfig)
    assert cause in (await guard.scheduler.apply([intent("cordon")]))["gpu1"]
