"""The operators' commands, from the command line to a real controller and store."""

import asyncio
import getpass
import json

import pytest
from structlog.testing import capture_logs

from healthguard.adapters.store.store import StoreError
from healthguard.cli.main import invoke
from healthguard.controller.http.access.tokens import Role, Tokens
from tests.controller.rig import running, until


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.delenv("HEALTHGUARD_TOKEN_FILE", raising=False)

    async def run(rig, *arguments):
        capsys.readouterr()
        with capture_logs():  # The controller in this process logs to the same stream.
            code = await asyncio.to_thread(invoke, [*arguments, "--controller", str(rig.client.make_url(""))])
        return code, "".join(capsys.readouterr())

    return run


async def test_commands_take_effect_show_in_status_and_outlast_a_restart(tmp_path, command):
    async with running(tmp_path) as rig:
        assert "gpu[1-2]: held; ordered out" in (await command(rig, "hold", "gpu[1-2]", "--reason", "cables"))[1]
        await until(lambda: rig.scheduler.out() == ["gpu1", "gpu2"])
        assert "gpu2: released" in (await command(rig, "release", "gpu2"))[1]
        assert "gpu2: silenced until 2027" in (await command(rig, "silence", "gpu2", "--for", "2h"))[1]
        assert "gpu3: in maintenance until" in (await command(rig, "maintenance", "gpu3", "--for", "1d"))[1]
        assert "Paused" in (await command(rig, "pause", "--reason", "storm"))[1]
        await until(lambda: rig.scheduler.out() == ["gpu1"])
    async with running(tmp_path, rig.scheduler) as rig:
        status, user = await rig.get("/v1/nodes"), getpass.getuser()
        assert status["nodes"][0]["hold"] == {"who": user, "why": "cables", "since": rig.clock(), "until": None}
        assert status["controller"]["pause"]["why"] == "storm"
        text = (await command(rig, "status"))[1]
        assert all(part in text for part in ("PAUSED since", "Silenced until", f"UTC: gpu3, by {user}"))
        assert "gpu3: not in maintenance" in (await command(rig, "maintenance", "gpu3", "--end"))[1]
        assert '"command": "unpause"' in (await command(rig, "unpause", "--json"))[1]
        assert [entry["id"] for entry in (await rig.get("/v1/audit"))["entries"]] == [7, 6, 5, 4, 3, 2, 1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["hold", "gpu[1-4]"], "no node is called gpu4"),
        (["silence", "gpu1"], "either --for"),
        (["maintenance", "gpu1", "--for", "2"], "has no unit"),
        (["adopt", "--reason-prefix", ""], "prefix is empty"),
    ],
)
async def test_a_mistake_exits_1_and_changes_nothing(rig, command, arguments, cause):
    code, text = await command(rig, *arguments)
    assert code == 1 and cause in text
    assert await rig.get("/v1/audit") == {"entries": []}


async def test_only_an_operator_may_and_is_recorded_by_the_tokens_name(tmp_path):
    tokens = Tokens(b"0123456789")
    async with running(tmp_path, tokens=tokens) as rig:
        for role, status in ((None, 401), (Role.VIEWER, 403), (Role.NODE, 403), (Role.OPERATOR, 200)):
            headers = {"Authorization": f"Bearer {tokens.issue(role, 'ana')}"} if role else {}
            async with rig.client.post("/v1/pause", json={"user": "root"}, headers=headers) as reply:
                assert (reply.status, rig.controller.core._planner.paused) == (status, status == 200)
        assert [entry.who for entry in rig.controller.core._commands.log] == ["ana"]


@pytest.mark.parametrize("body", ["{", "[]", json.dumps({"node": "gpu1"}), json.dumps({"nodes": 1})])
async def test_a_malformed_body_is_refused(rig, body):
    async with rig.client.post("/v1/hold", data=body) as reply:
        assert reply.status == 400 and "cannot be read" in (await reply.json())["error"]


async def test_there_is_no_success_until_it_is_stored(rig, command, monkeypatch):
    async def fail(changes):
        raise StoreError("the disk is full")

    monkeypatch.setattr(rig.store, "commit", fail)
    code, text = await command(rig, "hold", "gpu1")
    assert (code, rig.scheduler.out()) == (1, []) and "the disk is full" in text
