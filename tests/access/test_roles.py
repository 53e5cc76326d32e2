"""Who may use which route, and how far a node's token reaches."""

import re

import pytest

from healthguard.controller.http.access.credentials import ServerCredentials
from healthguard.controller.http.access.tokens import Role
from healthguard.model.allocations import Allocation
from healthguard.model.report import Job
from healthguard.model.signals import Scope
from tests.access.support import TOKENS, bearer, open_keys, reports
from tests.controller.rig import running, until
from tests.end_to_end.running import xid

READS = "nodes nodes/{name} nodes/{name}/evidence nodes/{name}/explain nodes/{name}/trace jobs/{id} inventory audit"
READS += " drill/{id} usage review senders session fleet fleet/layout"
COMMANDS = "hold release silence maintenance pause unpause adopt drill"
ALLOWED = {
    ("POST", "/v1/reports"): {Role.NODE},
    **{(method, f"/v1/{path}"): {Role.OPERATOR, Role.VIEWER} for path in READS.split() for method in ("GET", "HEAD")},
    **{("POST", f"/v1/{path}"): {Role.OPERATOR} for path in COMMANDS.split()},
}
PUBLIC = re.compile(r"(GET|HEAD) (/|/healthz|/readyz|/metrics|/web/[\w.]+)")


async def test_every_route_admits_its_roles_and_no_others(rig):
    routes = {(route.method, route.resource.canonical) for route in rig.client.app.router.routes()}
    assert {route for route in routes if not PUBLIC.fullmatch(" ".join(route))} == ALLOWED.keys()
    for (method, path), roles in ALLOWED.items():
        for role in (None, *Role):
            headers = bearer(role and TOKENS.issue(role, "gpu1"))
            body = {"node": "gpu1"} if method == "POST" else None
            async with rig.client.request(method, path.format(name="gpu1", id=1), json=body, headers=headers) as reply:
                refused = reply.status if reply.status in (401, 403) else None
                assert refused == (None if role in roles else 403 if role else 401), (method, path, role)
    assert {entry.command for entry in rig.controller.core._commands.log} <= {"drill"}


async def test_no_spelling_of_a_name_reaches_another_node_or_makes_more_nodes(rig):
    token, fleet = TOKENS.issue(Role.NODE, "gpu1,new,twin.a"), rig.controller.core._engine.fleet
    for name in ("GPU2", "gpu2.", "gpu2.gpu1", "gpu01", "gpu1,gpu2", "gpu[1-2]", "gpu1/../gpu2", "ｇpu1", "twin.b"):
        assert await reports(rig, token, name) == 403, name
    assert [await reports(rig, token, name) for name in ("new.a", "NEW", "new.b")] == [200, 200, 403]
    assert await reports(rig, TOKENS.issue(Role.NODE, "twin.b"), "twin.b") == 200
    assert [await reports(rig, token, name) for name in ("twin", "twin.a", "twin")] == [403, 200, 403]
    assert set(fleet.nodes) == {"gpu1", "gpu2", "gpu3", "new.a", "twin.a", "twin.b"}


async def test_naming_another_nodes_gpu_neither_blames_nor_mends_it(rig):
    one, two = (bearer(TOKENS.issue(Role.NODE, name)) for name in ("gpu1", "gpu2"))
    await rig.post(xid("gpu2", boot_id="a"), headers=two)
    await until(lambda: rig.scheduler.out() == ["gpu2"])
    victim = rig.controller.core._engine.fleet.find("gpu2")
    before = [(case.finding.id, case.finding.count, case.finding.repaired) for case in victim.findings.values()]
    for boot, kind in (("a", "xid"), ("b", "gpu_reset")):
        events = [{"id": "1", "kind": kind, "code": 79, "uuid": "GPU-gpu2"}]
        claim = xid("gpu2") | {"node": "gpu1", "boot_id": boot, "events": events, "outcome": {"id": "1", "ok": True}}
        assert await rig.post(claim, headers=one) == 200
    await rig.controller.finish()
    assert [(case.finding.id, case.finding.count, case.finding.repaired) for case in victim.findings.values()] == before
    assert list(victim.by_uuid) == ["GPU-gpu2"] and "gpu2" in rig.scheduler.out()


async def test_a_node_cannot_join_or_speak_for_a_job_that_the_scheduler_has_elsewhere(rig):
    engine, token = rig.controller.core._engine, TOKENS.issue(Role.NODE, "gpu[1-2]")

    async def claim(node, job, rate):
        gpus = [{"uuid": f"GPU-{node}", "index": 0, "jobs": [job]}]
        signals = {name: {"tokens_per_second": rate} for name in ("7", "ml/rank-0")}
        assert await reports(rig, token, node, gpus=gpus, job_signals=signals) == 200
        rig.controller.decide()

    holding = Allocation(node="gpu2", job=Job("7", team="vision", pod="ml/rank-0"), count=1, devices=("GPU-gpu2",))
    engine.attribution.take_allocations("fake", {"gpu2": [holding]}, True, rig.clock())
    await claim("gpu2", {"id": "7"}, 100)
    job, rates = engine.fleet.jobs["7"], engine.fleet.tables[Scope.JOB].series["tokens_per_second"]
    before = rates.value.data[job.row]
    for forged in ({"id": "7", "team": "other"}, {"id": "ml/rank-0"}, {"id": "8", "pod": "ml/rank-0"}):
        await claim("gpu1", forged, 5000)
        assert list(engine.fleet.jobs) == ["7"] and [gpu.node.name for gpu in job.gpus] == ["gpu2"]
        assert (job.job.team, rates.value.data[job.row]) == ("vision", before)
    await claim("gpu1", {"id": "9"}, 5000)
    assert before >= 100 and set(engine.fleet.jobs) == {"7", "9"}


@pytest.mark.parametrize("path", ["/v1/nodes", "/metrics", "/"])
async def test_without_a_secret_a_foreign_host_name_is_refused(tmp_path, path):
    keys = ServerCredentials()
    keys.own_host = "guard.example"
    async with running(tmp_path, tokens=keys) as rig:
        for host in ("localhost:9470", "LOCALHOST", "127.0.0.1:1", "[::1]:9470", "guard.example"):
            assert await rig.status_of(path, headers={"Host": host}) == 200
        for host in ("other.example:9470", "localhost.other.example", "127.0.0.1.other.example"):
            assert await rig.status_of(path, headers={"Host": host, "Origin": f"http://{host}"}) == 403


async def test_our_page_gets_in_through_a_proxy_that_rewrites_the_host(tmp_path):
    keys = open_keys(tmp_path, external_url="https://Guard.example:443/gpus/")
    async with running(tmp_path / "state", tokens=keys) as rig:
        origins = "https://guard.example", "https://guard.example:8443", "https://other.example"
        assert [await rig.status_of("/v1/session", headers={"Origin": one}) for one in origins] == [200, 403, 403]
