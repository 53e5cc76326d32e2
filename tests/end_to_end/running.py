"""The real `healthguard run` as a process, with its own folder, port, pager and ticket desk on loopback."""

import http.client
import json
import shutil
import sys
from pathlib import Path

from tests.clusters.processes import Process, free_port, wait_for
from tests.standins.pagerduty import PagerDuty
from tests.standins.webhook import Webhook

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 60
QUICK = {"interval": "250ms", "boot_grace": "0s", "soak": "500ms", "resolve_after": "0s"}


def xid(node, code=79, id=1, **more):
    """A report of one event."""
    event = {"id": str(id), "kind": "xid", "code": code, "pci": "0000:3b:00"}
    return {"node": node, "gpus": [{"uuid": f"GPU-{node}", "index": 0, "pci": "0000:3b:00"}], "events": [event], **more}


def on_kubernetes(cluster):
    return {"type": "kubernetes", "kubeconfig": str(cluster.kubeconfig)}


def on_slurm(cluster):
    return {"type": "slurm", "conf": str(cluster.conf)}


def scraping(exporter):
    return {"type": "exporter", "targets": exporter.urls}


class Healthguard:
    """Pages go to `pager`, and tickets to `desk`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.config_file, self.state = self.folder / "healthguard.yaml", self.folder / "state"
        self.pager, self.desk = PagerDuty(), Webhook()
        self.process = None
        self.prefix = []
        """A command that runs the controller, such as `prlimit`."""
        self._starts = 0
        (self.folder / "pd.key").write_text(self.pager.routing_key)
        (self.folder / "site").mkdir()
        self.config = {
            "version": 1,
            "cluster": "train",
            "listen": f"127.0.0.1:{self.port}",
            "state": str(self.state),
            "policies": ["builtin", "site"],
            "limits": {"max_out": "100%"},
            "notify": [
                {"type": "pagerduty", "severity": ["page"], "routing_key_file": "pd.key", "url": self.pager.url},
                {"type": "webhook", "severity": ["ticket"], "url": self.desk.url},
            ],
            **QUICK,
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process:
            self.kill()
            print(self.log())
        self.pager.close()
        self.desk.close()

    def write_rules(self, *rules):
        """Lays these over the built-in policy."""
        (self.folder / "site/rules.yaml").write_text(json.dumps({"version": 1, "rules": rules}, indent=1))

    def launch(self, *flags, **config):
        """Keys of the configuration last over restarts. Flags do not."""
        assert self.process is None or self.process.popen.poll() is not None, "it is running already"
        self.config |= config
        self.config_file.write_text(json.dumps(self.config, indent=1))
        self._starts += 1
        argv = [*self.prefix, sys.executable, "-m", "healthguard", "run", "--config", self.config_file, *flags]
        self.process = Process(argv, self.folder / f"run-{self._starts}.log", cwd=ROOT)

    def start(self, *flags, synced=True, **config):
        """Returns once it is ready and, with `synced`, has read each scheduler."""
        self.launch(*flags, **config)
        self.wait(self._ready, "the controller to be ready")
        if synced and self.config.get("schedulers"):
            self.wait(lambda: not any(one["error"] for one in self.status()["schedulers"]), "the schedulers to be read")
        return self

    def kill(self):
        self.process.kill()

    def stop(self):
        """SIGTERM. Returns the exit code."""
        return self.process.stop(PATIENCE)

    def exit_code(self):
        return self.process.popen.wait(PATIENCE)

    def restart(self, *flags, lose_state=False, **config):
        self.kill()
        if lose_state:
            shutil.rmtree(self.state)
        return self.start(*flags, **config)

    def log(self):
        return self.process.output()

    def wait(self, check, what):
        """Returns the first true result of `check`, and fails at once if the controller ends."""

        def checked():
            assert self.process.popen.poll() is None, f"the controller ended:\n{self.log()}"
            return check()

        return wait_for(checked, what, PATIENCE, every=0.1)

    def request(self, method, path, body=None, token=None):
        """Returns the status and the raw body."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def post(self, report):
        self._json("POST", "/v1/reports", report)

    def node(self, name):
        return self._json("GET", f"/v1/nodes/{name}")

    def nodes(self):
        return {node["node"]: node for node in self._json("GET", "/v1/nodes")["nodes"]}

    def wait_for_gpus(self, *names):
        """An Xid in a busy GPU's first scrape has no time, and takes no node out. So set it after this."""
        self.wait(lambda: all(self.nodes().get(name, {}).get("gpus") for name in names), "the first scrapes")

    def rules(self, name):
        """The rules of a node's open findings."""
        return [finding["rule"] for finding in self.node(name)["findings"]]

    def status(self):
        return self._json("GET", "/v1/nodes?signals=false")["controller"]

    def settle(self):
        """Waits until every write and message decided so far has gone out. It makes a node called `barrier`."""

        def idle():
            # A report with an event is answered only once all earlier decisions are stored and handed on.
            self.post({"node": "barrier", "events": [{"kind": "barrier"}]})
            status = self.status()
            return not any(one["pending"] for one in status["schedulers"] + status["notifiers"])

        self.wait(idle, "writes and messages to go out")

    def _json(self, method, path, body=None):
        status, data = self.request(method, path, body)
        assert status == 200, f"{method} {path}: {status} {data.decode()}"
        return json.loads(data)

    def _ready(self):
        try:
            return self.request("GET", "/readyz")[0] == 200
        except OSError:
            return False
