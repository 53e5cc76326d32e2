import json
import socket
import subprocess
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from healthguard.controller.http.access.tokens import Role, Tokens
from tests.cli.support import COMMAND, FINDING_KEYS

SECRET = "0123456789abcdef"


def token(role):
    return Tokens(SECRET.encode()).issue(role, "gpu[1-3]")


@pytest.fixture(scope="module")
def controller(tmp_path_factory):
    """A real `healthguard run`, which has heard of one healthy node and two sick ones."""
    folder = tmp_path_factory.mktemp("controller")
    (folder / "secret").write_text(SECRET)
    (folder / "c.yaml").write_text("cluster: train\nstate: state\nlisten: 127.0.0.1:0\nsecret_file: secret\n")
    command = [*COMMAND, "run", "--config", folder / "c.yaml", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            port = next(entry["port"] for entry in map(json.loads, process.stdout) if "port" in entry)
            url = f"http://127.0.0.1:{port}"
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            for node, codes in {"gpu1": [], "gpu2": [79], "gpu3": [79]}.items():
                gpus = [{"index": 0, "signals": {"util": 1}}]
                body = json.dumps({"node": node, "gpus": gpus, "events": [{"code": c, "index": 0} for c in codes]})
                headers = {"Authorization": f"Bearer {token(Role.NODE)}"}
                opener.open(urllib.request.Request(f"{url}/v1/reports", body.encode(), headers)).close()
            yield url
        finally:
            process.terminate()
            process.communicate()
    assert process.returncode == 0


def test_json_has_each_node_with_its_state_and_findings(cli, write, controller):
    result = cli("status", "--controller", controller, "--token-file", write("t", token(Role.VIEWER)), "--json")
    nodes = result.json["nodes"]
    assert result.code == 0
    assert [node["state"] for node in nodes] == ["healthy", "unhealthy", "unhealthy"]
    assert nodes[1]["findings"][0].keys() >= FINDING_KEYS


def test_text_shows_the_sick_and_the_limit(cli, write, controller, monkeypatch):
    monkeypatch.setenv("HEALTHGUARD_TOKEN_FILE", write("t", f"\ufeff{token(Role.OPERATOR)}\r\n"))
    out = cli("status", "--controller", controller.removeprefix("http://") + "/").out
    for text in ("Cluster train", "1 would be out, of at most 1", "limit is reached", "Xid 79", "Healthy: gpu1"):
        assert text in out
    assert "\ngpu1 " not in out
    assert "\ngpu1 " in cli("status", "--controller", controller, "--all").out


@pytest.mark.parametrize(
    ("held", "cause"),
    [(None, "--token-file"), ("forged", "answered 401"), (token(Role.NODE), "answered 403"), ("a b", "one token")],
    ids=["none", "forged", "node", "two words"],
)
def test_a_refusal_names_its_cause(cli, write, controller, held, cause):
    result = cli("status", "--controller", controller, *(["--token-file", write("t", held)] if held else []))
    assert (result.code, result.out) == (1, "")
    assert cause in result.err


def test_a_password_in_the_url_is_not_shown(cli, controller):
    result = cli("status", "--controller", controller.replace("//", "//ada:hunter2@"))
    assert result.code == 1
    assert "hunter2" not in result.err


def test_no_controller(cli):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        result = cli("status", "--controller", f"127.0.0.1:{held.getsockname()[1]}")
    assert result.code == 1
    assert "cannot reach the controller" in result.err


@pytest.mark.parametrize("body", [b"<html>", b'{"status": "ok"}'])
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_another_service_is_not_taken_for_a_controller(cli, body, options):
    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + body)

    with HTTPServer(("127.0.0.1", 0), Other) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        result = cli("status", "--controller", f"127.0.0.1:{server.server_port}", *options)
    assert (result.code, result.out) == (1, "")
    assert "not a healthguard controller's" in result.err
