import asyncio
from datetime import UTC

import pytest

from healthguard.adapters.notifiers.base import Refused, Retry
from healthguard.adapters.store.store import StoreError
from healthguard.controller.http.access.tokens import Role, Tokens
from healthguard.core.options import IncidentOptions, Mode
from healthguard.features.drill.plan import conclude, plan
from healthguard.features.drill.schema import DEFAULT_GAP, DrillOutcome, DrillRequest
from healthguard.model.findings import Severity
from healthguard.model.hosts import HostSet
from healthguard.model.records import RecordKind
from healthguard.model.routes import Hours, Route
from healthguard.model.selector import Selector
from tests.controller.rig import running, until
from tests.core.world import World
from tests.end_to_end.running import xid

FATAL = {"rules": ["fatal-xid"]}


class Naps:
    """The drill's pauses take no time. Those of `blocked` seconds last until `wake` is set."""

    def __init__(self, blocked=None):
        self.taken, self.blocked, self.wake = [], blocked, asyncio.Event()

    async def __call__(self, seconds):
        self.taken.append(seconds)
        await (self.wake.wait() if seconds == self.blocked else asyncio.sleep(0.001))

    def install(self, controller):
        controller.features["drill"].runner.sleep = self


async def begin(rig, **body):
    async with rig.client.post("/v1/drill", json=body, raise_for_status=True) as reply:
        return (await reply.json())["id"]


async def ended(rig, drill_id):
    await until(lambda: rig.controller.features["drill"].runner.records[drill_id].finished)
    return await rig.get(f"/v1/drill/{drill_id}")


def fail_first(pager, *errors):
    send, left = pager.send, list(errors)

    async def failing(message):
        if left:
            raise left.pop(0)
        await send(message)

    pager.send = failing


async def test_every_page_is_fired_and_resolved_beside_a_real_one(tmp_path):
    naps = Naps()
    async with running(tmp_path, prepare=naps.install) as rig:
        await rig.post(xid("gpu1"))
        (real,) = await until(lambda: list(rig.pagers[0].messages))
        record = await ended(rig, await begin(rig, node="gpu1", user="ana", reason="weekly"))
        rules = rig.controller.core._engine.rules.values()
        assert {one["rule"]: one["verdict"] for one in record["rules"]} == {
            rule.name: "dry_run"
            if rule.dry_run
            else {"page": "routed", "ticket": "no_route", "info": "info"}[rule.severity]
            for rule in rules
        }
        assert not record["ok"], "no notifier takes tickets"
        keys = [one["key"] for one in record["rules"] if one["trials"]]
        for pager in rig.pagers:
            assert [pager.told(key) for key in keys] == [["firing", "resolved"]] * len(keys)
            assert pager.told(real.key) == ["firing"]
            assert all(one.test and one.summary.startswith("TEST") for one in pager.messages if one.key != real.key)
        assert naps.taken.count(DEFAULT_GAP) == 2 * (2 * len(keys) - 1)
        assert (len(rig.controller.core._engine.findings.by_id), rig.scheduler.out()) == (1, ["gpu1"])
        assert (await rig.store.load()).records[RecordKind.DRILL] == {}
        (entry,) = (await rig.get("/v1/audit"))["entries"]
        assert (entry["command"], entry["who"], entry["why"]) == ("drill", "ana", "weekly (every rule on gpu1)")


async def test_a_refusal_and_a_retry_after(tmp_path):
    naps = Naps()
    async with running(tmp_path, prepare=naps.install) as rig:
        fail_first(rig.pagers[0], Refused("HTTP 404"))
        fail_first(rig.pagers[1], Retry("HTTP 429", 47))
        record = await ended(rig, await begin(rig, **FATAL))
        trials = [(one["outcome"], one["cause"], one["resolved"]) for one in record["rules"][0]["trials"]]
        assert trials == [("refused", "HTTP 404", False), ("delivered", "", True)]
        assert (record["ok"], rig.pagers[0].messages) == (False, [])
        assert 47 in naps.taken


async def test_a_test_that_may_have_arrived_is_resolved_when_the_service_is_back(tmp_path):
    async with running(tmp_path, prepare=Naps().install) as rig:
        rig.pagers[0].down = True
        record = await ended(rig, await begin(rig))
        first, *others = [one for one in record["rules"] if one["trials"]]
        assert [one["outcome"] for one in first["trials"]] == ["failed", "delivered"]
        assert {one["trials"][0]["cause"] for one in others} == {"not tried after: it is down"}
        rig.pagers[0].down = False
        await until(lambda: rig.pagers[0].told(first["key"]) == ["resolved"])


async def test_a_real_page_passes_a_test_that_hangs(tmp_path):
    async with running(tmp_path, prepare=Naps().install) as rig:
        pager, hung, go = rig.pagers[0], asyncio.Event(), asyncio.Event()
        send = pager.send

        async def slow(message):
            if message.test:
                hung.set()
                await go.wait()
            await send(message)

        pager.send = slow
        drill_id = await begin(rig, **FATAL)
        await until(hung.is_set)
        await rig.post(xid("gpu1"))
        await until(lambda: pager.messages)
        async with rig.client.post("/v1/drill", json={}) as reply:
            assert "still running" in (await reply.json())["error"]
        go.set()
        assert (await ended(rig, drill_id))["ok"]
        assert [one.test for one in pager.messages] == [False, True, True]


async def test_no_test_is_sent_while_a_real_page_waits(tmp_path):
    async with running(tmp_path, prepare=Naps().install) as rig:
        rig.pagers[0].down = True
        await rig.post(xid("gpu1"))
        trial = (await ended(rig, await begin(rig, **FATAL)))["rules"][0]["trials"][0]
        assert (trial["outcome"], trial["cause"]) == ("failed", "real messages go first, and 1 wait: it is down")


async def test_a_restart_resolves_the_open_tests(tmp_path):
    async with running(tmp_path, prepare=Naps(blocked=600).install) as rig:
        drill_id = await begin(rig, seconds=600, **FATAL)
        await until(lambda: all(pager.messages for pager in rig.pagers))
        key = rig.pagers[0].messages[0].key
    async with running(tmp_path, prepare=Naps().install) as rig:
        await until(lambda: all(pager.told(key) == ["resolved"] for pager in rig.pagers))
        assert await rig.status_of(f"/v1/drill/{drill_id}") == 404


@pytest.mark.parametrize(
    ("mode", "body", "cause"),
    [
        (Mode.OBSERVE, {}, "mode observe"),
        (Mode.NOTIFY, {"rules": ["fatal-xd"]}, "did you mean 'fatal-xid'"),
        (Mode.NOTIFY, {"node": "gpu-2"}, "did you mean gpu2"),
        (Mode.NOTIFY, {"rule": "fatal-xid"}, "unknown field"),
        (Mode.NOTIFY, {"gap": -1}, "gap"),
    ],
)
async def test_a_refused_drill_changes_nothing(tmp_path, mode, body, cause):
    async with running(tmp_path, mode=mode) as rig:
        async with rig.client.post("/v1/drill", json=body) as reply:
            assert reply.status == 400
            assert cause in (await reply.json())["error"]
        assert (await rig.get("/v1/audit"))["entries"] == rig.pagers[0].messages == []


async def test_a_viewer_may_explain_but_not_drill(tmp_path):
    (tmp_path / "secret").write_text("a secret for this test alone")
    tokens = Tokens.from_file(tmp_path / "secret")
    viewer = {"Authorization": f"Bearer {tokens.issue(Role.VIEWER, 'vic')}"}
    async with running(tmp_path / "state", tokens=tokens) as rig:
        async with rig.client.post("/v1/drill", json={}, headers=viewer) as reply:
            assert reply.status == 403
        assert await rig.status_of("/v1/drill/1") == await rig.status_of("/v1/nodes/gpu1/explain") == 401
        assert await rig.status_of("/v1/nodes/gpu1/explain", headers=viewer) == 200


async def test_explain_answers_without_the_history(rig, monkeypatch):
    async def broken(*_):
        raise StoreError("disk I/O error")

    await rig.post(xid("gpu1"))
    await until(rig.scheduler.out)
    monkeypatch.setattr(rig.store, "history", broken)
    found = await rig.get("/v1/nodes/gpu1/explain")
    assert (found["out"], found["history_error"]) == (True, "disk I/O error")


@pytest.mark.parametrize(("node", "page"), [(None, "/"), ("gpu1", "/#/node/gpu1")])
def test_a_test_links_to_the_web_page(node, page):
    world = World(incidents=IncidentOptions(external_url="https://guard.example"))
    _, messages = plan(
        world.core, DrillRequest(), node and world.core.queries.find_node(node, world.now), "1", "ana", world.now
    )
    assert {message.link for message in messages.values()} == {f"https://guard.example{page}"}


def test_node_groups_and_hours():
    never_now = Hours(UTC, start=20 * 60, end=21 * 60)
    world = World(
        channels={
            "rack": Route(frozenset({Severity.PAGE}), match=Selector(nodes=HostSet("gpu1"))),
            "late": Route(frozenset({Severity.PAGE, Severity.TICKET}), rules=("fatal", "worn"), hours=never_now),
        }
    )

    def run(node):
        request = DrillRequest(rules=["fatal", "worn", "hot"])
        drill, _ = plan(
            world.core, request, node and world.core.queries.find_node(node, world.now), "1", "ana", world.now
        )
        for trial in (trial for rule in drill.rules for trial in rule.tests if trial.outcome is DrillOutcome.PENDING):
            trial.outcome = DrillOutcome.DELIVERED
        conclude(drill, world.now)
        return [(rule.ok, [trial.outcome for trial in rule.tests]) for rule in drill.rules]

    waits, sent = "outside_hours", "delivered"
    assert run(None) == run("gpu1") == [(True, [waits, sent]), (True, [waits]), (True, [sent])]
    assert run("gpu2") == [(False, [waits]), (True, [waits]), (False, [])]
