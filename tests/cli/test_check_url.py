import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from healthguard.tools import scrape_once
from tests.cli.saved_texts import xid
from tests.cli.support import scrape

PAGES = {
    "/metrics": scrape("gpu1"),
    "/sick": scrape("gpu2", ECC_DBE_VOL_TOTAL=1),
    "/nameless": 'DCGM_FI_DEV_GPU_TEMP{gpu="0"} 40\n',
    "/private": scrape("gpu3"),
    "/page": "<html></html>\n",
    "/large": "#\n" * 2**20,
}
ENDED = threading.Event()


class Exporter(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        if path == "/hangs":
            ENDED.wait()
            return
        allowed = path != "/private" or self.headers["Authorization"] in ("Basic b3BzOnMzY3JldA==", "Bearer t0ken")
        body = PAGES.get(path, "").encode()
        self.send_response(404 if not body else 200 if allowed else 401)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def address():
    with ThreadingHTTPServer(("127.0.0.1", 0), Exporter) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        ENDED.set()
        server.shutdown()


def states(result):
    return result.code, {node["node"]: node["state"] for node in result.json["nodes"]}


def test_urls_are_read_like_files(cli, write, address):
    both = cli("check", f"http://{address}", f"http://{address}/sick", "--json")
    assert states(both) == (2, {"gpu1": "healthy", "gpu2": "unhealthy"})
    log = write("log", xid(92, "Jan  2 10:00:00 gpu9 kernel:"))
    assert states(cli("check", f"http://{address}/nameless", log, "--json")) == (1, {"gpu9": "degraded"})


def test_a_url_that_fails_hides_no_fault_and_is_not_healthy(cli, address):
    assert cli("check", f"http://{address}/gone", f"http://{address}/sick").code == 2
    assert cli("check", f"http://{address}/gone", f"http://{address}/metrics").code == 3


def test_the_password_in_a_url_and_a_configured_token_are_sent(cli, write, address):
    assert cli("check", f"http://ops:s3cret@{address}/private").code == 0
    write("token", "t0ken\n")
    write("c.yaml", f"sources: [{{type: exporter, targets: ['http://{address}/private'], token_file: token}}]")
    assert cli("check", f"http://{address}/private", "--config", "c.yaml").code == 0


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://ops:hunter2@{}/private", "/private: HTTP 401"),
        ("http://ops:hunter2@{}/page?key=hunter2", "/page: it has no GPU series"),
        ("http://{}/large?key=hunter2", "larger than 1 MiB"),
        ("https://ops:hunter2@{}/metrics", "does the server speak plain http?"),
        ("ftp://ops:hunter2@{}/metrics", "cannot use the URL"),
        ("http://{}/hunter2@host/metrics", "cannot use the URL"),
    ],
)
def test_a_failure_has_its_cause_and_no_secret(cli, monkeypatch, address, url, cause):
    monkeypatch.setattr(scrape_once, "MAX_BYTES", 2**20)
    result = cli("check", url.format(address))
    assert (result.code, result.out) == (3, "")
    assert cause in result.err
    assert "hunter2" not in result.err


def test_an_exporter_that_hangs_is_given_up(cli, write, address):
    write("c.yaml", f"sources: [{{type: exporter, targets: ['http://{address}/hangs'], timeout: 1s}}]")
    result = cli("check", f"http://{address}/hangs", "--config", "c.yaml")
    assert (result.code, result.err) == (3, f"http://{address}/hangs: no whole reply within 1s\n")
