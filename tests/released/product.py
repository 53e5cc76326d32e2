"""Runs healthguard from the outside, as a user does. `make.py` and the tests both use it."""

import http.client
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

from tests.clusters.processes import Process, free_port, wait_for
from tests.standins.jira import Jira
from tests.standins.pagerduty import PagerDuty
from tests.standins.service import Answer, Request, Service
from tests.standins.webhook import Webhook

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PATIENCE = 90


def read_json(path):
    return json.loads(path.read_text())


class Notifiers(Service):
    """An HTTP proxy in front of the stand-ins for a pager, a webhook and a ticket system.

    The name of a stored queue is a digest of its notifier's URL. Behind a proxy, the URLs are the same in each run.
    """

    def __init__(self):
        self.pager, self.desk, self.jira = PagerDuty("0" * 32), Webhook(), Jira(time.time, cloud=False)
        super().__init__()

    def accept(self, request):
        url = urlsplit(request.path)
        service = {"pager.invalid": self.pager, "desk.invalid": self.desk, "jira.invalid": self.jira}.get(url.hostname)
        if service is None:
            return Answer(502)
        return service._answer(
            Request(request.path.partition(url.netloc)[2], request.headers, request.body, request.method)
        )

    def close(self):
        for service in (self.pager, self.desk, self.jira, super()):
            service.close()


class Product:
    """One installation. `folder` holds its `site.json` (the configuration), policy, secrets and tokens."""

    def __init__(self, folder, python=sys.executable, code=ROOT):
        self.folder, self.python, self.code = folder, python, code
        self.port, self.notifiers, self.processes = free_port(), Notifiers(), []
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = {
            "PYTHONPATH": os.pathsep.join([str(HERE / "clock"), str(code)]),
            "CLOCK_OFFSET": "0",
            "HEALTHGUARD_CONTROLLER": self.url,
            "HEALTHGUARD_TOKEN_FILE": str(folder / "operator.token"),
            **dict.fromkeys(["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "https_proxy"], self.notifiers.url),
            **dict.fromkeys(["NO_PROXY", "no_proxy"], "127.0.0.1"),
        }

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for process in self.processes:
            process.kill()
        self.notifiers.close()
        logs = "".join(process.output() for process in self.processes)
        print(logs if failure or "pytest" in sys.modules else "", end="")
        assert "Traceback" not in logs and "internal error" not in logs, logs

    def set_clock(self, now):
        """Processes that start from here on believe that it is `now`."""
        self.env["CLOCK_OFFSET"] = str(now - time.time())

    def run(self, *words):
        argv = [self.python, "-m", "healthguard", *map(str, words)]
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": PATIENCE}
        return subprocess.run(argv, cwd=self.folder, env=os.environ | self.env, **options)

    def output(self, *words):
        done = self.run(*words)
        assert done.returncode == 0, f"{words}: {done.stdout}{done.stderr}"
        return done.stdout

    def spawn(self, *words, **env):
        log = self.folder / f"process-{len(self.processes)}.log"
        self.processes.append(Process([self.python, "-m", "healthguard", *words], log, self.env | env, self.folder))
        return self.processes[-1]

    def configure(self, state, **keys):
        """Writes `healthguard.yaml`: `site.json`, with what differs from run to run."""
        config = read_json(self.folder / "site.json") | {"state": str(state), "listen": f"127.0.0.1:{self.port}"}
        (self.folder / "healthguard.yaml").write_text(json.dumps(config | keys, indent=1))

    def start(self, state, **keys):
        self.configure(state, **keys)
        self.controller = self.spawn("run", "--config", "healthguard.yaml")
        self.wait(self._ready, "the controller to be ready")
        return self

    def stop(self):
        assert self.controller.stop(PATIENCE) == 0, self.controller.output()

    def _ready(self):
        try:
            return self.request("GET", "/readyz")[0] == 200
        except OSError:
            return False

    def wait(self, check, what):
        def checked():
            assert self.controller.popen.poll() is None, f"the controller ended:\n{self.controller.output()}"
            return check()

        return wait_for(checked, what, PATIENCE, every=0.1)

    def request(self, method, path, body=None, token="operator"):
        """Returns the status and the raw body. `token` names a file in the folder."""
        headers = {"Authorization": f"Bearer {(self.folder / f'{token}.token').read_text().strip()}"} if token else {}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        try:
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def ask(self, path, body=None, token="operator"):
        """A GET, or with a body a POST."""
        status, data = self.request("GET" if body is None else "POST", path, body, token)
        assert status == 200, f"{path}: {status} {data.decode()}"
        return json.loads(data)

    def report(self, node, **keys):
        return self.ask("/v1/reports", {"node": node, **keys}, "node")

    def nodes(self):
        return {node["node"]: node for node in self.ask("/v1/nodes")["nodes"]}

    def settle(self, *parts):
        """Waits until the `notifiers` or `schedulers` have nothing left to send."""

        def idle():
            # A report with an event is answered only when all earlier decisions are stored.
            self.report("barrier", events=[{"kind": "barrier"}])
            status = self.ask("/v1/nodes?signals=false")["controller"]
            return not any(one["pending"] for part in parts for one in status[part])

        self.wait(idle, f"the {' and '.join(parts)} to be idle")
