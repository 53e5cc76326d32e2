"""The real controller over real Kubernetes and Slurm, each behind a proxy, with agents that resend until answered."""

import http.client
import itertools
import json
import ssl
import time
from contextlib import ExitStack
from dataclasses import dataclass
from urllib.parse import urlsplit

from tests.end_to_end.running import xid
from tests.faults.invariants import check
from tests.faults.proxy import Proxy
from tests.faults.witness import Witness, put_foreign_marks

IN_KUBERNETES = [f"gpu{number}" for number in range(1, 7)]
LIMIT = 3


@dataclass
class Fault:
    report: dict
    acknowledged: bool = False
    finding: str | None = None
    incident: str | None = None
    """This and `finding` are as first seen, and must not change."""


class Fleet:
    def __init__(self, guard, kubernetes, slurm, database=None):
        """`database` is a PostgreSQL URL."""
        self.guard, self.kubernetes, self.slurm, self.limit = guard, kubernetes, slurm, LIMIT
        self.names = [*IN_KUBERNETES, *slurm.names]
        self.faults = {}
        """By node, until it is rebooted."""
        self.incidents = set()
        self.steps, self.began = 0, time.monotonic()
        self._boots, self._ids = dict.fromkeys(self.names, 1), itertools.count(1)
        self._soaking = set()
        for name in IN_KUBERNETES:
            kubernetes.add_node(name)
        put_foreign_marks(kubernetes, slurm)
        self._held = ExitStack()
        self.proxies = {}
        self._route(database)
        self.witness = Witness(kubernetes, slurm, LIMIT)
        self._held.callback(self.witness.close)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.guard.process:
            self.guard.kill()
        self._held.close()

    def strike(self, *names):
        """Xid 79 on each, sent once."""
        for name in names:
            assert name not in self.faults
            self.steps += 1
            self.faults[name] = Fault(xid(name, id=next(self._ids), boot_id=f"boot-{self._boots[name]}"))
            self._send(self.faults[name])

    def mend(self, *names):
        """Reboots each."""
        for name in names:
            assert self.faults.pop(name).finding, "only a fault that `check` has seen can be mended"
            self.steps += 1
            self._boots[name] += 1
            self._soaking.add(name)
            if name in IN_KUBERNETES:
                self.kubernetes.set_boot_id(name, f"boot-{self._boots[name]}")
            self._post(self._telemetry(name))

    def report(self):
        """What the agents do all the time. Returns whether every fault has been acknowledged."""
        for name in self._soaking - self.faults.keys():
            self._post(self._telemetry(name))
        return all([self._send(fault) for fault in self.faults.values() if not fault.acknowledged])  # noqa: C419

    def check(self):
        check(self)
        self._soaking.clear()

    def requests(self, name, more):
        """Waits until a server's proxy has had so many more requests."""
        proxy = self.proxies[name]
        goal = proxy.requests + more
        self.guard.wait(lambda: proxy.requests >= goal, f"requests to {name}")

    def _telemetry(self, name):
        gpu = xid(name)["gpus"][0] | {"signals": {"temperature": 40}}
        return {"node": name, "boot_id": f"boot-{self._boots[name]}", "gpus": [gpu]}

    def _send(self, fault):
        fault.acknowledged = self._post(fault.report)
        return fault.acknowledged

    def _post(self, report):
        try:
            status, body = self.guard.request("POST", "/v1/reports", report)
        except (OSError, http.client.HTTPException):
            return False
        assert status in (200, 429, 503), body
        return status == 200

    def _proxy(self, name, port, tls=None):
        self.proxies[name] = Proxy(port, tls)
        self._held.callback(self.proxies[name].close)
        return self.proxies[name].port

    def _route(self, database):
        guard, kubernetes, slurm = self.guard, self.kubernetes, self.slurm
        port = self._proxy("api-server", kubernetes.port, ssl.create_default_context(cafile=kubernetes.ca_file))
        kubeconfig = json.loads(kubernetes.kubeconfig.read_text())
        kubeconfig["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{port}"}
        (guard.folder / "kubeconfig").write_text(json.dumps(kubeconfig))

        conf = slurm.conf.read_text()
        line = next(line for line in conf.splitlines() if line.startswith("SlurmctldPort="))
        port = self._proxy("slurmctld", int(line.partition("=")[2]))
        (guard.folder / "slurm.conf").write_text(conf.replace(line, f"SlurmctldPort={port}"))

        port = self._proxy("pager", guard.pager.port)
        guard.config["notify"][0]["url"] = f"http://127.0.0.1:{port}{guard.pager.PATH}"
        if database:
            real = urlsplit(database).port
            guard.config["state"] = database.replace(f":{real}/", f":{self._proxy('database', real)}/")
        guard.config |= {
            "schedulers": [{"type": "kubernetes", "kubeconfig": "kubeconfig"}, {"type": "slurm", "conf": "slurm.conf"}],
            "limits": {"max_out": LIMIT},
            "interval": "500ms",
            "stale_after": "24h",
            # The same few nodes fail again and again, and would rightly be held for a person.
            "relapses": {"hold_after": 0},
        }
