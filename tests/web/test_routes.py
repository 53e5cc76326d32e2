import signal
import subprocess
import sys
import urllib.request
from base64 import b64decode

import numpy as np

from healthguard.controller.http.access.tokens import Role, Tokens
from healthguard.core.options import Mode
from healthguard.features.webui import route as webui
from healthguard.features.webui.fleet_map import NodeFlag
from tests.controller.rig import running, until
from tests.web.support import fallen, feed, report


async def test_the_shell_is_public_and_its_data_needs_a_persons_token(tmp_path):
    tokens = Tokens(b"a secret for the page")
    async with running(tmp_path, tokens=tokens) as rig:
        async with rig.client.get("/") as reply:
            assert reply.status == 200
            assert "default-src 'none'" in reply.headers["Content-Security-Policy"]
        assert await rig.status_of("/web/main.js") == 200
        assert await rig.status_of("/web/pages.py") == 404
        for path in ("/v1/session", "/v1/fleet", "/v1/fleet/layout", "/v1/nodes/gpu1/trace"):
            assert await rig.status_of(path) == 401
            for role, status in ((Role.NODE, 403), (Role.VIEWER, 200), (Role.OPERATOR, 200)):
                headers = {"Authorization": f"Bearer {tokens.issue(role, 'gpu1')}"}
                assert await rig.status_of(path, headers=headers) == status


async def test_columns_follow_racks_and_then_blocks_in_natural_order(tmp_path):
    async with running(tmp_path) as rig:
        slow = report("gpu2", 2, {0: {"sm_clock": 1400}}, events=fallen(1))
        feed(rig, report("x10", 1), report("x9", 1), slow, report("gpu1", 2))
        await until(rig.scheduler.out)
        layout, fleet = await rig.get("/v1/fleet/layout"), await rig.get("/v1/fleet?signal=sm_clock")
        assert layout["racks"] == [["rack-1", 3], ["x9 – x10", 2]]
        assert (layout["names"], layout["gpus"]) == (["gpu1", "gpu2", "gpu3", "x9", "x10"], [2, 2, 0, 1, 1])
        assert fleet["layout"] == layout["version"]
        assert list(b64decode(fleet["nodes"])) == [0, 3 | NodeFlag.OUT, 1, 0, 0]
        assert list(b64decode(fleet["gpus"])) == [0, 0, 0, 3, 0, 0]
        assert np.frombuffer(b64decode(fleet["values"]), "<f4").tolist() == [1980, 1980, 1400, 1980, 1980, 1980]
        assert [(one["severity"], one["nodes"]) for one in fleet["incidents"]] == [("page", ["gpu2"])]
        assert (await rig.get("/v1/fleet?signal=nonsense"))["values"] is None
        assert await rig.status_of("/v1/nodes/nonsense/trace") == 404


async def test_viewers_share_one_picture(tmp_path, monkeypatch):
    monkeypatch.setattr(webui, "STATE_LASTS", 3600)
    async with running(tmp_path) as rig:
        first = await rig.get("/v1/fleet")
        feed(rig, report("gpu1"), after=1)
        assert await rig.get("/v1/fleet") == first


def test_the_demo_keeps_serving_when_asked_and_ends_cleanly():
    command = [sys.executable, "-m", "healthguard", "demo", "--speed", "1e9", "--serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            url = next(line for line in demo.stdout if "until Ctrl-C" in line).split()[-3]
            assert url.startswith("http://127.0.0.1:")
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}web/site.json") as reply:
                assert reply.read() == b'{"tokens":false,"simulated":true}'
            demo.send_signal(signal.SIGINT)
            assert demo.wait(60) == 0
        finally:
            demo.kill()


async def test_an_incident_that_nobody_is_told_of_still_says_what_happened(tmp_path):
    async with running(tmp_path, mode=Mode.OBSERVE) as rig:
        feed(rig, report("gpu2", events=fallen(1)))
        assert "GPU 1: Xid 79" in (await rig.get("/v1/fleet"))["incidents"][0]["summary"]
