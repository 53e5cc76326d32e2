"""What the benchmarks of the event path share: a controller with tokens, bare calls to Kubernetes, and a watch."""

import contextlib
import http.client
import io
import json
import secrets
import ssl
import tempfile
import time
from pathlib import Path

import msgspec

from healthguard.controller.http.access.tokens import Role, Tokens
from tests.clusters.kubernetes import MERGE, NODES
from tests.end_to_end.running import PATIENCE, Healthguard

CORDON = json.dumps({"spec": {"unschedulable": True}}).encode()
UNCORDON = json.dumps({"spec": {"unschedulable": None}}).encode()
READINGS = {"util": 0.95, "temperature": 60, "power": 600, "ecc_uncorrectable": 0, "remap_pending": 0}


@contextlib.contextmanager
def scratch():
    """A folder. The logs that the servers print as they stop are shown only after a failure."""
    logs = io.StringIO()
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(logs):
            yield Path(folder)
    except Exception:
        print(logs.getvalue()[-5000:])
        raise


def healthy_report(node):
    gpus = [
        {"uuid": f"GPU-{node}-{index}", "index": index, "pci": f"0000:{0x18 + index:02x}:00", "signals": READINGS}
        for index in range(8)
    ]
    return {"node": node, "boot_id": "boot-1", "source": "agent", "gpus": gpus}


class Guarded(Healthguard):
    """With tokens and the default timers, but that a page is resolved at once, so that each new fault pages."""

    def __init__(self, folder, *schedulers):
        super().__init__(folder)
        for key in ("interval", "boot_grace", "soak"):
            del self.config[key]
        (self.folder / "secret").write_text(secrets.token_hex(32))
        self.config |= {"secret_file": "secret", "schedulers": schedulers}
        self._tokens = Tokens.from_file(self.folder / "secret")
        self._operator = self._tokens.issue(Role.OPERATOR, "benchmark")

    def token_of(self, node):
        return self._tokens.issue(Role.NODE, node)

    def request(self, method, path, body=None, token=None):
        if path == "/v1/reports":
            token = self.token_of(body["node"])
        return super().request(method, path, body, token or self._operator)

    def release(self, nodes):
        self._json("POST", "/v1/release", {"nodes": ",".join(nodes), "reason": "benchmark"})


class Bare:
    """One kept-alive connection to the API server."""

    def __init__(self, cluster):
        tls = ssl.create_default_context(cafile=cluster.ca_file)
        self.connection = http.client.HTTPSConnection("127.0.0.1", cluster.port, context=tls, timeout=PATIENCE)
        self.connection.connect()
        self._authorization = f"Bearer {cluster.token}"

    def send(self, method, path, body=None):
        kind = MERGE if method == "PATCH" else "application/json"
        self.connection.request(method, path, body, {"Authorization": self._authorization, "Content-Type": kind})

    def reply(self):
        response = self.connection.getresponse()
        assert response.status < 300, response.read()
        return response

    def patch(self, node, body):
        self.send("PATCH", f"{NODES}/{node}", body)
        return self.reply().read()


class _Spec(msgspec.Struct):
    unschedulable: bool = False


class _Metadata(msgspec.Struct):
    name: str


class _Node(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec


class _Change(msgspec.Struct):
    object: _Node


class NodeWatch:
    """Sees the nodes as kube-scheduler does, from now on."""

    def __init__(self, cluster):
        version = cluster.request("GET", f"{NODES}?limit=1")["metadata"]["resourceVersion"]
        self._bare = Bare(cluster)
        self._bare.send("GET", f"{NODES}?watch=true&resourceVersion={version}")
        self._lines, self._decode = self._bare.reply(), msgspec.json.Decoder(_Change).decode

    def until(self, names, cordoned=True):
        """Returns when each of the nodes was seen so, by `time.perf_counter`."""
        waiting, seen = set(names), {}
        while waiting:
            node = self._decode(self._lines.readline()).object
            if node.spec.unschedulable is cordoned and node.metadata.name in waiting:
                waiting.remove(node.metadata.name)
                seen[node.metadata.name] = time.perf_counter()
        return seen

    def close(self):
        self._bare.connection.close()
