import asyncio
import gzip
import io
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from healthguard.controller.http.access.tokens import Role, Tokens
from healthguard.controller.http.server import MAX_BODY
from healthguard.model.errors import InputError
from tests.controller.rig import running, until
from tests.end_to_end.running import xid

TOKENS = Tokens(b"a secret of some length")


def bearer(role, name, tokens=TOKENS):
    return {"Authorization": f"Bearer {tokens.issue(role, name)}"}


@pytest.fixture
async def guarded(tmp_path):
    async with running(tmp_path, tokens=TOKENS) as rig:
        yield rig


async def refusal(rig, body, **headers):
    async with rig.client.post("/v1/reports", data=io.BytesIO(body), headers=headers) as reply:
        return reply.status, (await reply.json())["error"]


async def test_every_v1_route_needs_a_valid_token_and_the_probes_need_none(guarded):
    invalid = [{"Authorization": text} for text in ("Bearer", "Bearer a.b.c", "Bearer é", "Basic dXNlcg==")]
    for headers in [{}, bearer(Role.NODE, "gpu1", Tokens(b"another secret")), *invalid]:
        assert await guarded.post(xid("gpu1"), headers=headers) == 401
        assert await guarded.status_of("/v1/nodes", headers=headers) == 401
        assert await guarded.status_of("/v1/nodes/gpu1", headers=headers) == 401
    assert [await guarded.status_of(path) for path in ("/healthz", "/readyz", "/metrics")] == [200, 200, 200]
    assert guarded.controller.reports == 0


@pytest.mark.parametrize(
    ("role", "posting", "looking"), [(Role.NODE, 200, 403), (Role.OPERATOR, 403, 200), (Role.VIEWER, 403, 200)]
)
async def test_a_token_does_only_what_its_role_may(guarded, role, posting, looking):
    headers = bearer(role, "gpu1")
    assert await guarded.post(xid("gpu1"), headers=headers) == posting
    assert await guarded.status_of("/v1/nodes", headers=headers) == looking
    assert await guarded.status_of("/v1/nodes/gpu1", headers=headers) == looking


async def test_a_node_token_covers_its_hostlist_in_any_spelling_and_no_more(guarded):
    headers = bearer(Role.NODE, "gpu[1-2]")
    names = ["GPU2.example.com", "gpu3", "gpu3.example.com", "gpu10"]
    assert [await guarded.post(xid(name), headers=headers) for name in names] == [200, 403, 403, 403]
    assert await until(guarded.scheduler.out) == ["gpu2"]


def test_a_short_secret_is_refused(tmp_path):
    (tmp_path / "secret").write_text("short\n")
    with pytest.raises(InputError, match="too short"):
        Tokens.from_file(tmp_path / "secret")


async def test_without_tokens_a_page_from_another_site_cannot_post(rig):
    for origin in ("http://elsewhere.example", "null", "http://["):
        assert await rig.post(xid("gpu1"), headers={"Origin": origin}) == 403
    assert await rig.post(xid("gpu1"), headers={"Origin": str(rig.client.make_url("/").origin())}) == 200


async def test_a_malformed_report_is_refused_with_its_cause(rig):
    causes = {
        b"": "not valid JSON",
        b'{"node": "gpu1"': "not valid JSON",
        b'{"node": "\xff"}': "not valid JSON",
        b'{"node": "gpu1", "x": ' + b"[" * 100_000: "not valid JSON",
        b"[]": "not a report",
        b"{}": "node",
        b'{"node": "gpu 1"}': "host name",
        b'{"node": "gpu1", "gpus": [{}]}': "a GPU needs one of",
        b'{"node": "gpu1", "signals": {"util": "high"}}': "signals",
    }
    for body, cause in causes.items():
        status, error = await refusal(rig, body)
        assert status == 400 and cause in error
    assert rig.controller.reports == 0


async def test_a_report_may_be_compressed_but_not_too_large_either_way(rig):
    zipped = {"Content-Encoding": "gzip"}
    padded = b'{"node": "gpu1"' + b" " * MAX_BODY + b"}"
    assert (await refusal(rig, padded))[0] == 413
    assert (await refusal(rig, gzip.compress(padded * 16, 1), **zipped))[0] == 413
    assert await rig.post({"node": "gpu1", "gpus": [{"index": index} for index in range(5000)]}) == 413
    assert rig.controller.reports == 0
    async with rig.client.post("/v1/reports", data=gzip.compress(json.dumps(xid("gpu1")).encode()), headers=zipped):
        assert await until(rig.scheduler.out) == ["gpu1"]


async def test_a_body_that_is_not_what_it_claims_or_stops_short_is_no_internal_error(rig):
    _, writer = await asyncio.open_connection(rig.client.host, rig.client.port)
    writer.write(b"POST /v1/reports HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{")
    await rig.get("/healthz")
    writer.close()
    await writer.wait_closed()
    async with rig.client.post("/v1/reports", data=b"plain text", headers={"Content-Encoding": "gzip"}) as reply:
        assert reply.status == 400
    assert rig.controller.supervisor.caught == 0


async def test_a_node_that_reports_too_often_is_slowed_and_no_other(tmp_path):
    async with running(tmp_path, per_second=0.2) as rig:
        assert [await rig.post({"node": name}) for name in ("gpu1", "GPU1", "gpu1.example")] == [200, 200, 200]
        async with rig.client.post("/v1/reports", json={"node": "gpu1"}) as reply:
            assert reply.status == 429
        assert await rig.post({"node": "gpu2"}) == 200
        rig.clock.now += int(reply.headers["Retry-After"])
        assert await rig.post({"node": "gpu1"}) == 200


async def test_unknown_keys_are_ignored_and_a_resend_changes_nothing(rig):
    report = xid("gpu1", later={"a": 1})
    report["events"][0]["later"] = report["gpus"][0]["later"] = True
    assert [await rig.post(report) for _ in range(3)] == [200, 200, 200]
    (finding,) = (await rig.store.load()).findings
    assert (finding.rule, finding.count) == ("fatal-xid", 1)


async def test_odd_but_well_formed_reports_are_taken_and_shown(rig):
    huge = {"util": 1e308, "temperature": -1e308, "ecc_correctable": 2**63, "lost": None, "no such signal": 1}
    reports = [
        {"gpus": [], "ports": []},
        {"boot_id": "", "time": -1e300, "source": "", "versions": {"": ""}, "signals": {"": 1, "silent": 1}},
        {"gpus": [{"index": 0, "signals": huge}, {"index": 0}, {"uuid": "a", "pci": "nonsense"}, {"uuid": "a"}]},
        {"gpus": [{"index": 1, "jobs": [{"id": ""}, {"id": ""}], "last_xid": -5, "xid_counts": {"-1": 1e300}}]},
        {"gpus": [{"index": 2, "last_xid": 2**70, "xid_counts": {str(2**62): 1}}]},
        {"ports": [{"name": "", "signals": {"up": 7}}, {"name": ""}]},
        {"events": [{}, {"kind": "later"}, {"kind": "sxid"}, {"kind": "amd", "text": "\0\n"}, {"kind": "gpu_reset"}]},
        {"events": [{"id": 2**70, "code": 79, "pci": "", "uuid": ""}, {"id": "9" * 500, "code": 79, "index": 65535}]},
    ]
    for report in reports:
        assert await rig.post({"node": "gpu1", **report}) == 200, report
        rig.clock.now += 10
        assert len((await rig.get("/v1/nodes"))["nodes"]) == 3
    assert rig.controller.supervisor.caught == 0


async def test_a_number_above_64_bits_in_one_nodes_finding_breaks_no_view(rig):
    gpu = {"uuid": "GPU-a", "index": 0, "jobs": [{"id": "1", "instance": 10**30}]}
    assert await rig.post({"node": "gpu1", "gpus": [gpu], "events": [{"kind": "xid", "code": 79, "index": 0}]}) == 200
    (finding,) = (await rig.get("/v1/nodes"))["nodes"][0]["findings"]
    assert finding["evidence"]["jobs"][0]["instance"] == 10**30
    for path in ("/v1/nodes/gpu1/explain", "/v1/nodes/gpu1/evidence", "/v1/nodes/gpu1/trace", "/v1/jobs/1"):
        assert await rig.status_of(path) == 200


async def test_what_does_not_exist_is_refused_in_json(rig):
    for path, status in [("/v1/nodes/gpu9", 404), ("/v2/nodes", 404), ("/v1/reports", 405)]:
        async with rig.client.get(path) as reply:
            assert reply.status == status and (await reply.json())["error"]


async def test_nodes_and_metrics_show_the_fleet(rig):
    await rig.post(xid("gpu1"))
    await rig.post({"node": "gpu2", "gpus": [{"index": 0, "signals": {"util": 0.5}}]})
    fleet = await rig.get("/v1/nodes")
    assert [node["state"] for node in fleet["nodes"]] == ["unhealthy", "healthy", "unknown"]
    assert (await rig.get("/v1/nodes/GPU2.example"))["gpus"][0]["signals"] == {"util": 0.5}
    families = text_string_to_metric_families(await rig.get("/metrics"))
    samples = {(one.name, *sorted(one.labels.values())): one.value for family in families for one in family.samples}
    assert samples["healthguard_nodes", "train", "unhealthy"] == samples["healthguard_nodes_out", "train"] == 1
    assert samples["healthguard_findings", "fatal-xid", "train"] == 1
    assert samples["healthguard_reports_total", "train"] == 2
