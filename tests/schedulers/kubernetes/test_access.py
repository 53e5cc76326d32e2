"""Settings, credentials and permissions."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from healthguard.adapters.schedulers.kubernetes import credentials
from healthguard.adapters.schedulers.kubernetes.settings import KubernetesSettings
from healthguard.model.errors import UserError
from tests.schedulers.kubernetes.support import intent, until

MANUAL = Path(__file__).resolve().parents[3] / "docs" / "kubernetes-reference.md"
PLUGIN = "import pathlib, sys; print(pathlib.Path(sys.argv[1]).read_text())"


@pytest.fixture(autouse=True)
def no_ambient_cluster(monkeypatch):
    for name in ("KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "KUBECONFIG"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    "key", ["", "a/b/c", "Upper.com/x", "has space", "a/" + "x" * 64, "a/x-", "é", "node.kubernetes.io/unschedulable"]
)
def test_a_bad_taint_key_is_refused(key):
    with pytest.raises(ValidationError, match="healthguard/unhealthy"):
        KubernetesSettings(type="kubernetes", taint_key=key)


def test_settings_load_no_client():
    code = "import sys, healthguard.adapters.schedulers.kubernetes.settings;"
    code += "print({'kubernetes', 'aiohttp'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def config(user, **cluster):
    return json.dumps(
        {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1", **cluster}}],
            "users": [{"name": "u", "user": user}],
        }
    )


@pytest.mark.parametrize(
    ("text", "context", "cause"),
    [
        (None, None, "no such file"),
        ("", None, "empty"),
        ("users:\n  token: 'secret", None, "line 2 is not valid YAML"),
        ("just words", None, "form of a kubeconfig"),
        (config({"token": "secret"}), "other", "other"),
        (config({}), None, "no token and no client certificate"),
        (config({"token": "secret"}, server="127.0.0.1:1"), None, "https://"),
        (config({"token": "secret"}, **{"certificate-authority": "ca.crt"}), None, "ca.crt"),
        (config({"client-certificate-data": "eA==", "client-key-data": "eA=="}), None, "certificate or key"),
    ],
    ids=range(9),
)
def test_unusable_credentials_name_the_cause(tmp_path, text, context, cause):
    path = tmp_path / "kubeconfig"
    if text is not None:
        path.write_text(text)
    with pytest.raises(UserError, match=cause) as raised:
        KubernetesSettings(type="kubernetes", kubeconfig=path, context=context).build(10)
    assert str(path) in str(raised.value)
    assert "secret" not in str(raised.value)


def test_no_credentials_at_all():
    with pytest.raises(UserError, match="set `kubeconfig`"):
        KubernetesSettings(type="kubernetes").build(10)


@pytest.mark.servers
async def test_the_default_is_in_cluster_and_then_the_environment(kubernetes, start, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(kubernetes.write_kubeconfig(tmp_path / "config", {"token": "wrong"})))
    assert "does not accept our credentials" in (await start(None)).seen.heard("failed")[0]

    (tmp_path / "token").write_text(kubernetes.token)
    monkeypatch.setattr("kubernetes.config.incluster_config.SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr("kubernetes.config.incluster_config.SERVICE_CERT_FILENAME", str(kubernetes.ca_file))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(kubernetes.port))
    assert (await start(None)).seen.calls == [("synced", [])]


@pytest.mark.servers
async def test_a_client_certificate_and_a_server_name(kubernetes, start, tmp_path):
    user = {"client-certificate": str(kubernetes.client_certificate), "client-key": str(kubernetes.client_key)}
    right = kubernetes.write_kubeconfig(tmp_path / "right", user, {"tls-server-name": kubernetes.SERVER_NAME})
    wrong = kubernetes.write_kubeconfig(tmp_path / "wrong", user, {"tls-server-name": "another.test"})
    assert (await start(right)).seen.calls == [("synced", [])]
    assert "certificate" in (await start(wrong)).seen.heard("failed")[0]


@pytest.mark.servers
async def test_a_proxy(kubernetes, start, tmp_path, monkeypatch):
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    asked = []

    async def copy(source, sink):
        try:
            while data := await source.read(65536):
                sink.write(data)
        finally:
            sink.close()

    async def tunnel(from_client, to_client):
        asked.append((await from_client.readuntil(b"\r\n\r\n")).split()[0])
        from_server, to_server = await asyncio.open_connection("127.0.0.1", kubernetes.port)
        to_client.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(from_client, to_server), copy(from_server, to_client), return_exceptions=True)

    async with await asyncio.start_server(tunnel, "127.0.0.1", 0) as proxy:
        cluster = {"proxy-url": f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"}
        guard = await start(kubernetes.write_kubeconfig(tmp_path / "config", {"token": kubernetes.token}, cluster))
        await guard.stop()
    assert (guard.seen.calls, asked[0]) == ([("synced", [])], b"CONNECT")


@pytest.mark.servers
async def test_a_rotated_token_file_is_read_when_the_old_token_is_refused(kubernetes, tmp_path):
    kubernetes.add_node("gpu1")
    (tmp_path / "token").write_text("revoked\n")
    path = kubernetes.write_kubeconfig(tmp_path / "config", {"tokenFile": "token"})
    scheduler = KubernetesSettings(type="kubernetes", kubeconfig=path).build(1)
    (tmp_path / "token").write_text(kubernetes.token + "\n")
    failures = await scheduler.apply([intent("cordon")])
    await scheduler.close()
    assert (failures, kubernetes.is_cordoned("gpu1")) == ({}, True)


async def test_an_exec_plugins_token_is_renewed_in_the_background(tmp_path, monkeypatch):
    version, output = "client.authentication.k8s.io/v1", tmp_path / "output"

    def plugin_gives(token, year):
        status = {"token": token, "expirationTimestamp": f"{year}-01-01T00:00:00Z"}
        output.write_text(json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status}))

    plugin = {"apiVersion": version, "command": sys.executable, "args": ["-c", PLUGIN, str(output)]}
    (tmp_path / "config").write_text(config({"exec": plugin}))
    plugin_gives("old", 2000)
    loaded = credentials.Credentials(tmp_path / "config", None)
    assert loaded.current().authorization == "Bearer old"
    plugin_gives("new", 2999)
    monkeypatch.setattr(credentials, "RENEW_EVERY", 0)
    await until(lambda: loaded.current().authorization == "Bearer new")


def account(kubernetes, folder, name, roles):
    """A kubeconfig for a new service account that has these roles."""
    (folder / "roles.yaml").write_text(roles.replace("name: healthguard", f"name: {name}"))
    kubernetes.kubectl("apply", "--validate=false", "-f", folder / "roles.yaml")
    accounts, rbac = "/api/v1/namespaces/default/serviceaccounts", "/apis/rbac.authorization.k8s.io/v1"
    kubernetes.request("POST", accounts, {"metadata": {"name": name}})
    for kind, path in {"ClusterRole": "clusterrolebindings", "Role": "namespaces/default/rolebindings"}.items():
        subject = {"kind": "ServiceAccount", "name": name, "namespace": "default"}
        binding = {"metadata": {"name": name}, "roleRef": {"kind": kind, "name": name}, "subjects": [subject]}
        kubernetes.request("POST", f"{rbac}/{path}", binding)
    token = kubernetes.request("POST", f"{accounts}/{name}/token", {"spec": {}})["status"]["token"]
    return kubernetes.write_kubeconfig(folder / "config", {"token": token})


def documented_roles():
    return re.search(r"## RBAC.*?```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]


@pytest.mark.servers
async def test_the_documented_roles_are_enough(kubernetes, start, tmp_path):
    kubernetes.add_node("gpu1")
    guard = await start(account(kubernetes, tmp_path, "documented", documented_roles()))
    await until(lambda: guard.seen.views)
    kubernetes.set_boot_id("gpu1", "boot-2")
    await guard.apply(intent("cordon"))
    await until(lambda: kubernetes.condition("gpu1") and kubernetes.events("gpu1"))
    kubernetes.add_node("gpu2")
    await until(lambda: guard.seen.calls[-1][0] == "changed" and "gpu2" in guard.seen.views)
    assert kubernetes.is_cordoned("gpu1")


@pytest.mark.servers
async def test_a_refusal_names_the_missing_verb(kubernetes, start, tmp_path):
    kubernetes.add_node("gpu1")
    roles = documented_roles().replace("[get, list, watch, patch]", "[list]")
    guard = await start(account(kubernetes, tmp_path, "lacking", roles))
    await until(lambda: any("the verb 'watch' on 'nodes'" in cause for cause in guard.seen.heard("failed")))
    assert "the verb 'patch' on 'nodes'" in (await guard.scheduler.apply([intent("cordon")]))["gpu1"]
