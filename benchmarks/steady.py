"""What a healthy fleet costs its schedulers: `python -m benchmarks.steady`.

One controller manages nodes in both, from its start. Writes are counted by the API server's own metrics, and by a
script that notes each call of scontrol. The baseline is a hundredth of the nodes.
"""

import argparse
import re
import time

from benchmarks.burst import add_nodes
from benchmarks.rig import Guarded, healthy_report, scratch
from benchmarks.table import Row, show
from tests.clusters.kubernetes import NODES, Kubernetes
from tests.clusters.slurm import Slurm
from tests.end_to_end.running import on_kubernetes, on_slurm

INTERVAL = 2
"""Shorter than the default, so that a short run has many polls."""
REQUESTS = re.compile(r'^apiserver_request_total\{.*resource="(\w+)".*verb="(\w+)".*\} (\S+)$', re.MULTILINE)


def writes_to(cluster):
    """Of any kind of object that healthguard writes. Other programs only keep their leases and such."""
    counts = REQUESTS.findall(cluster.send("GET", "/metrics")[1].decode())
    ours = [(verb, count) for kind, verb, count in counts if kind in ("nodes", "events", "pods", "devicetaintrules")]
    return sum(int(float(count)) for verb, count in ours if verb not in ("GET", "LIST", "WATCH"))


def run(folder, cluster, size, intervals):
    """Returns the writes to Kubernetes, the calls of scontrol, and how many of those an interval has."""

    def noted():
        return (folder / "scontrol.calls").read_text().splitlines()

    names = [f"gpu{number}" for number in range(size)]
    add_nodes(cluster, names[len(cluster.request("GET", NODES)["items"]) :])
    with Slurm(folder / "slurm", nodes=0, ghosts=size) as slurm:
        noting = folder / "scontrol"
        noting.write_text(f'#!/bin/sh\necho "$*" >> "$0.calls"\nexec {slurm.program("scontrol")} "$@"\n')
        noting.chmod(0o755)
        through = on_slurm(slurm) | {"via": "scontrol", "scontrol": str(noting), "match": {"partition": "gpu"}}
        before = writes_to(cluster)
        assert before >= size, "the metrics do not count the nodes' creation"
        with Guarded(folder / "guard", on_kubernetes(cluster), through) as guard:
            guard.start(interval=f"{INTERVAL}s")
            began, at_start = time.monotonic(), len(noted())
            for number in range(1, intervals + 1):
                for name in names + slurm.ghosts:
                    guard.post(healthy_report(name))
                time.sleep(max(0.0, began + number * INTERVAL - time.monotonic()))
            took, calls = time.monotonic() - began, noted()
            states = [node["state"] for node in guard.nodes().values() if node["schedulers"]]
            assert states == ["healthy"] * 2 * size, set(states)
        return writes_to(cluster) - before, calls, (len(calls) - at_start) * INTERVAL / took


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000, help="in each scheduler")
    parser.add_argument("--intervals", type=int, default=8)
    arguments = parser.parse_args()
    size, few = arguments.nodes, max(1, arguments.nodes // 100)
    with scratch() as folder, Kubernetes(folder / "kubernetes") as cluster:
        *_, base = run(folder / "small", cluster, few, arguments.intervals)
        writes, calls, rate = run(folder / "large", cluster, size, arguments.intervals)
    updates = sum("show" not in call.split() for call in calls)
    named = sum(bool(re.search(r"\bg\d+\b", call)) for call in calls)
    show(
        [
            Row(f"Writes to Kubernetes, {size:,} healthy nodes", writes, None, "none", not writes),
            Row(f"Writes to Slurm, {size:,} healthy nodes", updates, None, "none", not updates),
            Row("Calls of scontrol that name a node", named, None, "none", not named),
            Row(f"Calls of scontrol in an interval, against {few} nodes", rate, base),
        ]
    )


if __name__ == "__main__":
    main()
