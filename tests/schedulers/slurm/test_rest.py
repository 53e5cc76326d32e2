"""slurmrestd's failures, from a server that answers as it is told. Its successes are in test_real_slurm.py."""

import asyncio
import json
import ssl

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from healthguard.adapters.schedulers.slurm.nodes import NoAnswerError, NodeUpdate, SlurmError, SlurmJob, SlurmNode
from healthguard.adapters.schedulers.slurm.rest import PARALLEL_WRITES, Slurmrestd
from healthguard.adapters.schedulers.slurm.rest_replies import errors_in, jobs_in, nodes_in, version_in
from healthguard.adapters.schedulers.slurm.settings import SlurmSettings
from healthguard.model.errors import UserError
from tests.clusters.kubernetes import write_certificate
from tests.schedulers.slurm.support import until

TOKEN = "eyJh.c2VjcmV0.c2ln"
JOB = SlurmJob(id="7", state="RUNNING", nodes=frozenset({"n1"}))
NODE = {"name": "n1", "state": ["IDLE"], "weight": 1, "reason": "", "comment": "", "extra": ""}


def spec(*versions):
    return json.dumps({"paths": {f"/slurm/v0.0.{version}/nodes/": {} for version in versions}}).encode()


def listed(**fields):
    job = {"job_id": 7, "job_state": ["RUNNING"], "nodes": "n1", "batch_flag": True, "requeue": True, "restart_cnt": 0}
    return jobs_in(json.dumps({"jobs": [job | fields]}).encode(), {"n1"})


class Server:
    def __init__(self):
        self.version = 42
        self.status, self.body = 200, json.dumps({"nodes": [NODE], "jobs": []})
        self.requests = []
        self.open = asyncio.Event()
        self.open.set()

    async def start(self, tls=None):
        self.runner = web.ServerRunner(web.Server(self.answer))
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0, ssl_context=tls).start()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.runner.addresses[0][1]}"
        return self

    async def answer(self, request):
        if request.path == "/openapi/v3":
            return web.Response(body=spec(self.version))
        if f"/v0.0.{self.version}/" not in request.path:
            return web.Response(status=404, text="no such path")
        self.requests.append(request)
        await self.open.wait()
        return web.Response(status=self.status, text=self.body, headers={"Location": "/openapi/v3"})


@pytest.fixture
async def server():
    server = await Server().start()
    yield server
    server.open.set()
    await server.runner.cleanup()


@pytest.fixture
async def connect(server, monkeypatch):
    monkeypatch.setenv("SLURM_JWT", TOKEN)
    made = []

    def connect(url=server.url, token_file=None, user=None, ca_file=None, timeout=30, scontrol=None):
        made.append(Slurmrestd(url, token_file, user, ca_file, timeout, scontrol))
        return made[-1]

    yield connect
    for rest in made:
        await rest.close()


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (200, '{"jobs":[],"nodes":[],"errors":[{"description":"Unable to query"}]}', "HTTP 200: Unable to query"),
        (200, '{"jobs":[],"nodes":[],"errors":[{}]}', "an error"),
        (200, '{"errors":[]}', "missing required field"),
        (200, '{"jobs":[],"nodes":[', "not whole JSON"),
        (200, "<html>Sign in</html>", "not whole JSON"),
        (500, '{"jobs":[],"nodes":[]}', "HTTP 500"),
        (302, "", "redirects are not followed"),
        (401, f"bad token {TOKEN}", "check the token"),
        (511, json.dumps({"errors": [{"error": f"{'x' * 190}{TOKEN}"}]}), "check the token"),
    ],
)
async def test_a_reply_that_is_not_clean_is_never_an_empty_node(server, connect, status, body, cause):
    server.status, server.body = status, body
    rest = connect()
    for call in (rest.read, lambda: rest.read(["n1"]), lambda: rest.jobs(["n1"])):
        with pytest.raises(SlurmError, match=cause) as raised:
            await call()
        assert TOKEN[:4] not in str(raised.value)


async def test_an_order_that_fails_in_its_status_is_a_failure(server, connect):
    server.body = '{"errors":[],"status":[{"error":{"code":2017,"message":"Invalid job id specified"}}]}'
    with pytest.raises(SlurmError, match="Invalid job id"):
        await connect().signal(JOB, "USR1")


@pytest.mark.parametrize(("served", "taken"), [((40, 41, 42), 42), ((39, 40), 40), ((44, 45, 46), 45), ((47, 48), 47)])
def test_the_version_is_the_closest_to_the_newest_tried(served, taken):
    assert version_in(spec(*served)) == f"v0.0.{taken}"


async def test_an_old_api_is_refused_and_an_upgrade_is_followed(server, connect):
    rest, server.version = connect(), 38
    with pytest.raises(SlurmError, match=r"up to v0\.0\.38.*via: scontrol"):
        await rest.read()
    server.version = 40
    assert list(await rest.read()) == ["n1"]
    server.version = 44
    with pytest.raises(SlurmError, match="404"):
        await rest.read()
    assert list(await rest.read()) == ["n1"]


async def test_the_token_is_read_for_each_request(server, connect, tmp_path):
    file = tmp_path / "token"
    rest = connect(token_file=file, user="slurm")
    with pytest.raises(SlurmError, match="cannot read the token_file"):
        await rest.read()
    for text in ("one\n", "SLURM_JWT=two\r\n"):
        file.write_text(text)
        await rest.read()
    sent = [(seen.headers["X-SLURM-USER-NAME"], seen.headers["X-SLURM-USER-TOKEN"]) for seen in server.requests]
    assert sent == [("slurm", "one"), ("slurm", "two")]
    file.write_text(f"{TOKEN}\n{TOKEN}")
    with pytest.raises(SlurmError, match=r"one token for slurmrestd, on one line$"):
        await rest.read()


async def test_writes_go_side_by_side(server, connect):
    server.open.clear()
    writing = asyncio.create_task(
        connect().write({f"n{n}": NodeUpdate(weight=2) for n in range(20)} | {"ALL": NodeUpdate()})
    )
    await until(lambda: len(server.requests) == PARALLEL_WRITES)
    server.open.set()
    assert list(await writing) == ["ALL"] and len(server.requests) == 20


async def test_a_silent_server_ends_a_batch_after_one_timeout(server, connect):
    server.open.clear()
    rest = connect(timeout=0.2)
    complaints = await rest.write({f"n{n}": NodeUpdate(weight=2) for n in range(100)})
    assert len(complaints) == 100 and len(server.requests) <= PARALLEL_WRITES
    with pytest.raises(NoAnswerError, match="no answer within"):
        await rest.cancel(JOB)


async def test_a_private_authority_needs_the_ca_file(connect, tmp_path):
    write_certificate(tmp_path / "ca.pem", tmp_path / "key.pem", "slurmrestd")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    server = await Server().start(tls)
    try:
        assert list(await connect(server.url, ca_file=tmp_path / "ca.pem").read()) == ["n1"]
        with pytest.raises(SlurmError, match="not trusted"):
            await connect(server.url).read()
    finally:
        await server.runner.cleanup()
    with pytest.raises(SlurmError, match="cannot connect"):
        await connect(server.url).read()
    with pytest.raises(UserError, match="no PEM certificate"):
        connect(ca_file=tmp_path / "key.pem")


class Beside:
    """The scontrol of the same machine."""

    def __init__(self, node):
        self.node, self.rebooted = node, []

    async def read(self, names):
        return {"n1": self.node}

    async def jobs(self, nodes):
        return []

    async def reboot(self, node):
        self.rebooted.append(node)

    async def close(self):
        pass


async def test_reboot_and_requeue_need_an_scontrol_of_the_same_cluster(connect):
    same, other = Beside(SlurmNode("n1")), Beside(SlurmNode("n1", boot_time=5.0))
    await connect(scontrol=same).reboot("n1")
    for scontrol, cause in ((None, "client commands"), (other, "'conf'")):
        with pytest.raises(SlurmError, match=cause):
            await connect(scontrol=scontrol).reboot("n1")
        with pytest.raises(SlurmError, match=cause):
            await connect(scontrol=scontrol).requeue(JOB)
    assert (same.rebooted, other.rebooted) == (["n1"], [])


@pytest.mark.parametrize(
    ("state", "shown"),
    [
        (["CANCELLED", "COMPLETING"], ["COMPLETING"]),
        (["PENDING", "COMPLETING", "REQUEUED"], ["COMPLETING"]),
        (["SUSPENDED"], ["SUSPENDED"]),
        (["NEWFANGLED"], ["NEWFANGLED"]),
        (["COMPLETED"], []),
    ],
)
def test_a_job_holds_its_node_until_it_has_quite_ended(state, shown):
    assert [job.state for job in listed(job_state=state)] == shown


def test_gpus_follow_the_allocations_order_and_are_unknown_without_one():
    wide = {"nodes": "n[2,1]", "gres_detail": ["gpu:1(IDX:3)", "gpu:a100:2(IDX:0-1)"]}
    allocation = {"nodes": {"allocation": [{"name": "n2"}, {"name": "n1"}]}}
    assert listed(**wide, job_resources=allocation)[0].gpus == {"n2": {3}, "n1": {0, 1}}
    assert listed(**wide, job_resources={"nodes": "n[2,1]"})[0].gpus == {}


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.sampled_from([*NODE, "boot_time"]), st.none() | st.integers() | st.text() | st.lists(st.text()), st.binary())
def test_any_reply_is_read_or_refused(key, value, noise):
    for body in (json.dumps({"nodes": [NODE | {key: value}]}).encode(), noise):
        try:
            assert errors_in(body) == "" and len(nodes_in(body)) <= 1
        except SlurmError as error:
            assert "slurmrestd's reply" in str(error)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"via": "rest"}, "needs 'url'"),
        ({"url": "http://127.0.0.1:1"}, "'url' needs 'via: rest'"),
        ({"via": "rest", "url": "127.0.0.1:1"}, "write it as"),
        ({"via": "rest", "url": "http://127.0.0.1:99999"}, "write it as"),
        ({"via": "rest", "url": "http://a:hunter2@127.0.0.1:1"}, "no password"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, cause):
    with pytest.raises(ValidationError, match=cause) as raised:
        SlurmSettings(type="slurm", **keys)
    assert "hunter2" not in str(raised.value)


def test_rest_needs_a_token_but_no_scontrol(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("SLURM_JWT", raising=False)
    entry = SlurmSettings(type="slurm", via="rest", url="http://127.0.0.1:1")
    with pytest.raises(UserError, match="needs a token"):
        entry.transport()
    monkeypatch.setenv("SLURM_JWT", TOKEN)
    assert isinstance(entry.transport(), Slurmrestd)


def test_text_that_is_not_utf8_is_kept_exactly():
    body = json.dumps({"nodes": [NODE | {"comment": "?"}]}).encode().replace(b"?", b"\xff")
    assert nodes_in(body)["n1"].comment == "\udcff"
