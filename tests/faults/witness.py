"""Watches both schedulers directly for all of a scenario, and notes what must not be true at any moment."""

import http.client
import json
import socket
import ssl
import threading
from contextlib import suppress

from tests.clusters.kubernetes import NODES

OURS = "healthguard/unhealthy"
THEIR_TAINT = {"key": "example.com/burn-in", "value": "yes", "effect": "PreferNoSchedule"}
THEIR_REASON, THEIR_COMMENT = "new cables", "rack 7"


def put_foreign_marks(kubernetes, slurm):
    kubernetes.add_taint("gpu1", **THEIR_TAINT)
    kubernetes.cordon("gpu2")
    slurm.scontrol("update", "nodename=n1", "state=drain", f"reason={THEIR_REASON}")
    slurm.scontrol("update", "nodename=n2", f"comment={THEIR_COMMENT}")


def kubernetes_mark(node):
    """`out`, `avoid` or None. Raises if a foreign mark has changed, or a cordon is unexplained."""
    name, spec = node["metadata"]["name"], node["spec"]
    taints = spec.get("taints", [])
    ours = {taint["effect"] for taint in taints if taint["key"] == OURS}
    theirs = [taint for taint in taints if taint["key"] != OURS]
    assert theirs == ([THEIR_TAINT] if name == "gpu1" else []), f"the foreign taints of {name} are {theirs}"
    assert name != "gpu2" or spec.get("unschedulable"), "the foreign cordon was lifted"
    if "NoSchedule" in ours or (spec.get("unschedulable") and name != "gpu2"):
        return "out"
    return "avoid" if ours else None


def slurm_mark(name, node):
    assert name != "n1" or (node.drained and node.reason == THEIR_REASON), f"the foreign drain is now {node}"
    assert name != "n2" or node.comment == THEIR_COMMENT, f"the foreign comment is now {node}"
    # Under a foreign drain only our note tells whether the node has a place: that of `avoid` holds the old Weight.
    if (node.extra and '"prior"' not in node.extra) if name == "n1" else node.drained:
        return "out"
    return "avoid" if node.extra or node.weight > 1 else None


class Witness:
    """It sees every version of every Node. Slurm has no watch, so it is sampled."""

    def __init__(self, kubernetes, slurm, limit):
        self.violations = []
        self.most_out = self.samples = 0
        self._kubernetes, self._slurm, self._limit = kubernetes, slurm, limit
        self._closing = threading.Event()
        listed = kubernetes.request("GET", NODES)
        tls = ssl.create_default_context(cafile=kubernetes.ca_file)
        self._watch = http.client.HTTPSConnection("127.0.0.1", kubernetes.port, context=tls)
        path = f"{NODES}?watch=true&timeoutSeconds=86400&resourceVersion={listed['metadata']['resourceVersion']}"
        self._watch.request("GET", path, headers={"Authorization": f"Bearer {kubernetes.token}"})
        self._threads = [threading.Thread(target=self._keep, args=[one]) for one in (self._follow, self._sample)]
        for thread in self._threads:
            thread.start()

    def marks(self):
        """Ours, by node."""
        return {name: mark for name, mark in (self._in_kubernetes() | self._in_slurm()).items() if mark}

    def close(self):
        self._closing.set()
        with suppress(OSError):
            socket.socket.shutdown(self._watch.sock, socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        self._watch.close()

    def _keep(self, watching):
        try:
            watching()
            raise AssertionError("the witness stopped watching")
        except Exception as error:
            if not self._closing.is_set():
                self.violations.append(repr(error))

    def _follow(self):
        marks = {}
        for line in self._watch.getresponse():
            node = json.loads(line)["object"]
            marks[node["metadata"]["name"]] = kubernetes_mark(node)
            self._count(_out(marks))

    def _sample(self):
        before = self._in_kubernetes()
        while not self._closing.wait(0.05):
            # A Node counts if it was out on both sides of the look at Slurm, and so at the same moment.
            drains, after = self._in_slurm(), self._in_kubernetes()
            self._count(_out(drains) | (_out(before) & _out(after)))
            before, self.samples = after, self.samples + 1

    def _count(self, out):
        self.most_out = max(self.most_out, len(out))
        assert len(out) <= self._limit, f"{sorted(out)} were out at once, and the limit is {self._limit}"

    def _in_kubernetes(self):
        nodes = self._kubernetes.request("GET", NODES)["items"]
        return {node["metadata"]["name"]: kubernetes_mark(node) for node in nodes}

    def _in_slurm(self):
        return {name: slurm_mark(name, node) for name, node in self._slurm.nodes().items()}


def _out(marks):
    return {name for name, mark in marks.items() if mark == "out"}
