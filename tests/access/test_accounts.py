"""ServiceAccount tokens: against the real API server, and the budget for reviews on a virtual clock."""

import asyncio
import time

import jwt
import pytest

from healthguard.adapters.schedulers.kubernetes.identity import TokenIdentity
from healthguard.adapters.schedulers.kubernetes.probe import probe_reviews
from healthguard.adapters.schedulers.kubernetes.settings import KubernetesSettings
from healthguard.config.sections import ServiceAccountsSection
from healthguard.controller.http.access import accounts
from healthguard.controller.http.access.accounts import ReviewUnavailableError, ServiceAccounts, TokenRejectedError
from healthguard.controller.http.access.credentials import ServerCredentials
from healthguard.controller.http.access.tokens import Role
from healthguard.model.errors import UserError
from tests.access.support import TOKENS, looks, open_keys, reports
from tests.clusters.kubernetes import PODS
from tests.controller.rig import Clock, running

ACCOUNTS = "/api/v1/namespaces/default/serviceaccounts"
USER = "system:serviceaccount:default:gpu-agent"
SETTINGS = {"agents": ["default/gpu-agent"]}


def token_of(cluster, account, pod=None, node=None, audiences=("healthguard",)):
    cluster.send("POST", ACCOUNTS, {"metadata": {"name": account}})
    spec = {"audiences": audiences}
    if pod:
        runs = {"serviceAccountName": account, "nodeName": node, "containers": [{"name": "a", "image": "a"}]}
        cluster.send("POST", PODS, {"metadata": {"name": pod}, "spec": runs})
        spec["boundObjectRef"] = {"apiVersion": "v1", "kind": "Pod", "name": pod}
    return cluster.request("POST", f"{ACCOUNTS}/{account}/token", {"spec": spec})["status"]["token"]


def keys_for(folder, kubeconfig, **more):
    schedulers = [{"type": "kubernetes", "kubeconfig": str(kubeconfig)}]
    return open_keys(folder, service_accounts=SETTINGS, schedulers=schedulers, **more)


@pytest.mark.servers
@pytest.mark.parametrize("secret", [{}, {"secret_file": "secret"}])
async def test_a_pods_token_proves_its_node_and_nothing_else(kubernetes, tmp_path, secret):
    kubernetes.add_node("gpu1")
    token = token_of(kubernetes, "gpu-agent", "agent-1", "gpu1")
    claims = jwt.decode(token, options={"verify_signature": False})
    claims["kubernetes.io"]["node"]["name"] = "gpu2"
    others = [
        token_of(kubernetes, "gpu-agent"),
        token_of(kubernetes, "gpu-agent", "agent-1", "gpu1", audiences=()),
        token_of(kubernetes, "tenant", "work", "gpu1"),
        jwt.encode(claims, b"k" * 32),
        None,
    ]
    keys = keys_for(tmp_path, kubernetes.kubeconfig, **secret)
    async with running(tmp_path / "state", tokens=keys) as rig:
        assert [await reports(rig, token, node) for node in ("gpu1", "gpu2")] == [200, 403]
        assert [await reports(rig, other, "gpu1") for other in others] == [401] * len(others)
        assert await looks(rig, token) == 403
        assert await reports(rig, TOKENS.issue(Role.NODE, "gpu3"), "gpu3") == (200 if secret else 401)
    await keys.close()


@pytest.mark.servers
async def test_a_deleted_pods_token_ends_and_a_missing_right_is_no_401(kubernetes, tmp_path, monkeypatch):
    monkeypatch.setattr(accounts, "RECHECK_AFTER", 0)
    kubernetes.add_node("gpu1")
    token = token_of(kubernetes, "gpu-agent", "agent-1", "gpu1")
    weak = kubernetes.write_kubeconfig(tmp_path / "weak", {"token": token_of(kubernetes, "weak", audiences=())})
    keys = keys_for(tmp_path, weak)
    async with running(tmp_path / "state", tokens=keys) as rig:
        assert await reports(rig, token, "gpu1") == 503
        assert "'create' on 'tokenreviews'" in keys.accounts.error
    await keys.close()
    (trouble,) = await probe_reviews(KubernetesSettings(type="kubernetes", kubeconfig=weak))
    assert "tokenreviews" in trouble.fix
    assert await probe_reviews(KubernetesSettings(type="kubernetes", kubeconfig=kubernetes.kubeconfig)) == []

    keys = keys_for(tmp_path, kubernetes.kubeconfig)
    async with running(tmp_path / "state", tokens=keys) as rig, asyncio.timeout(60):
        assert await reports(rig, token, "gpu1") == 200
        kubernetes.request("DELETE", f"{PODS}/agent-1", {"gracePeriodSeconds": 0})
        # The API server remembers a good token for ten seconds.
        while await reports(rig, token, "gpu1") != 401:
            await asyncio.sleep(0.25)
    await keys.close()


class Server:
    def __init__(self):
        self.genuine, self.reviews, self.down = {}, 0, False

    def issue(self, node, serial=0):
        token = claiming(node, serial)
        self.genuine[token] = node
        return token

    async def review(self, token, audience):
        self.reviews += 1
        await asyncio.sleep(0)
        if self.down:
            raise UserError("it is down")
        return TokenIdentity(USER, self.genuine[token]) if token in self.genuine else TokenIdentity()


def claiming(node, serial):
    bound = {"node": {"name": node}, "pod": {"uid": f"pod-{node}"}}
    claims = {"aud": ["healthguard"], "sub": USER, "exp": time.time() + 600, "jti": str(serial), "kubernetes.io": bound}
    return jwt.encode(claims, b"k" * 32)


@pytest.fixture
def server():
    return Server()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def checker(server, clock):
    return ServiceAccounts(ServiceAccountsSection(**SETTINGS), server, clock)


async def test_a_proven_token_lasts_through_an_outage_until_it_expires(tmp_path, server, clock, checker, monkeypatch):
    proven, new = server.issue("gpu1"), server.issue("gpu2")
    async with running(tmp_path, tokens=ServerCredentials(accounts=checker)) as rig:
        assert await asyncio.gather(*(reports(rig, proven, "gpu1") for _ in range(5))) == [200] * 5
        assert server.reviews == 1
        server.down, clock.now = True, clock.now + 300
        assert [await reports(rig, proven, "gpu1") for _ in range(3)] == [200] * 3
        assert (server.reviews, await reports(rig, new, "gpu2")) == (2, 503)
        server.down = False
        assert await reports(rig, new, "gpu2") == 200
        later = time.time() + 601
        monkeypatch.setattr(time, "time", lambda: later)
        assert await reports(rig, proven, "gpu1") == 401


async def test_junk_neither_floods_the_server_nor_keeps_real_tokens_out(server, checker):
    await checker.principal(server.issue("gpu1"), "noisy")
    junk = [checker.principal(claiming("gpu9", serial), "noisy") for serial in range(500)]
    *failures, principal = await asyncio.gather(
        *junk, checker.principal(server.issue("gpu2"), "b"), return_exceptions=True
    )
    assert {type(failure) for failure in failures} == {
        TokenRejectedError,
        ReviewUnavailableError,
    } and principal.name == "gpu2"
    assert server.reviews < 2 * accounts.AT_ONCE
    assert (await checker.principal(server.issue("gpu1", serial=1), "noisy")).name == "gpu1"


async def test_without_a_secret_people_get_in_from_this_machine_only(tmp_path, checker, monkeypatch):
    keys = ServerCredentials(accounts=checker)
    assert (keys.address(":9470"), ServerCredentials().address(":9470")) == (("0.0.0.0", 9470), ("127.0.0.1", 9470))
    async with running(tmp_path, tokens=keys) as rig:
        assert await looks(rig, None) == 200
        assert await rig.status_of("/v1/session", headers={"X-Forwarded-For": "somewhere"}) == 403
        assert await rig.status_of("/v1/session", headers={"Host": "other.example"}) == 403
        monkeypatch.setattr("aiohttp.web.BaseRequest.remote", "192.0.2.7")
        assert await looks(rig, None) == 403
        async with rig.client.post("/v1/pause") as reply:
            assert reply.status == 403
        assert await rig.status_of("/metrics", headers={"Host": "healthguard.ops.svc"}) == 200
