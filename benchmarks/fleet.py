"""A large fleet on one controller: `python -m benchmarks.fleet`.

Each size gets the real controller, with full windows, and a real kube-apiserver. CPU is measured while the fleet is
healthy, beside a server that discards the same posts. Then Xids come during the same load.
"""

import argparse
import contextlib
import http.client
import io
import json
import os
import random
import resource
import secrets
import ssl
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.fleet_load import BOOT, INTERVAL, Load, body_of, name_of, template
from benchmarks.table import Row, show
from healthguard.controller.http.access.tokens import Role, Tokens
from healthguard.model.report import Event
from tests.clusters.kubernetes import NODES, Kubernetes
from tests.clusters.processes import Process, free_port, wait_for
from tests.end_to_end.running import ROOT, Healthguard, on_kubernetes

SERVERS = [sys.executable, "-m", "benchmarks.fleet_servers"]
TARGET_NODES = 16_384
XIDS_A_SECOND = 4
SCRAPE_EVERY = 15.0
PATIENCE = 900


@dataclass
class Figures:
    nodes: int
    listed: int
    connections: int
    cpu: float
    """Seconds for each report."""
    baseline: float
    rate: float
    megabytes: float
    latencies: list[float]


def cpu_seconds(process):
    times = Path(f"/proc/{process.popen.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, times)) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(process):
    return int(Path(f"/proc/{process.popen.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def say(text):
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)


def connect(cluster):
    context = ssl.create_default_context(cafile=cluster.ca_file)
    return http.client.HTTPSConnection("127.0.0.1", cluster.port, context=context, timeout=PATIENCE)


def create_nodes(cluster, count, at_once=8):
    offers = {"cpu": "64", "memory": "512Gi", "pods": "110", "nvidia.com/gpu": "8"}
    status = {"capacity": offers, "allocatable": offers, "nodeInfo": {"bootID": BOOT}}
    status["conditions"] = [{"type": "Ready", "status": "True"}]
    headers = {"Authorization": f"Bearer {cluster.token}", "Content-Type": "application/json"}

    def create(first):
        with contextlib.closing(connect(cluster)) as connection:
            for name in map(name_of, range(first, count, at_once)):
                node = {"metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}}, "status": status}
                connection.request("POST", NODES, json.dumps(node).encode(), headers)
                reply = connection.getresponse()
                assert reply.read() and reply.status == 201, reply.status

    with ThreadPoolExecutor(at_once) as threads:
        list(threads.map(create, range(at_once)))


def watch_cordons(cluster):
    """When each node was first seen cordoned, filled in by a thread that ends with the API server."""
    version = cluster.request("GET", f"{NODES}?limit=1")["metadata"]["resourceVersion"]
    connection, seen = connect(cluster), {}
    headers = {"Authorization": f"Bearer {cluster.token}"}
    connection.request("GET", f"{NODES}?watch=true&resourceVersion={version}", headers=headers)

    def follow(lines):
        with contextlib.suppress(OSError, ValueError, http.client.HTTPException), contextlib.closing(connection):
            for line in lines:
                if (node := json.loads(line)["object"])["spec"].get("unschedulable"):
                    seen.setdefault(node["metadata"]["name"], time.monotonic())

    threading.Thread(target=follow, args=[connection.getresponse()], daemon=True).start()
    return seen


def metric(guard, name):
    lines = guard.request("GET", "/metrics")[1].decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"healthguard_{name}{{"))


def warm_up(load, nodes):
    """Until every node has connected, shown its token, and begun its second report."""
    wait_for(lambda: load.check() + load.connections > 1.2 * nodes, "the first round", PATIENCE)


def catch_up(guard):
    """A node's first reports cost several times as much, and leave a backlog. An overloaded controller keeps it."""
    deadline = time.monotonic() + 4 * INTERVAL
    while (asked := time.monotonic()) < deadline:
        guard.request("GET", "/healthz")
        if time.monotonic() - asked < 0.1:
            return


def baseline_cpu(folder, tokens, fabric, seconds):
    port, most = free_port(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    server = Process([*SERVERS, "baseline", port], folder / "baseline.log", {"PYTHONUNBUFFERED": "1"}, ROOT)
    try:
        wait_for(lambda: "Running on" in server.output(), "the baseline server")
        with Load(port, tokens, fabric) as load:
            warm_up(load, len(tokens))
            cpu, posts = cpu_seconds(server), load.check()
            time.sleep(seconds)
            return (cpu_seconds(server) - cpu) / (load.check() - posts)
    finally:
        server.kill()


def healthy_cpu(guard, seconds):
    """For each report, and reports a second. /metrics is scraped meanwhile."""
    posts, cpu, start = metric(guard, "reports_total"), cpu_seconds(guard.process), time.monotonic()
    while (left := start + seconds - time.monotonic()) > 0:
        time.sleep(min(left, SCRAPE_EVERY))
        taken = metric(guard, "reports_total") - posts
    return (cpu_seconds(guard.process) - cpu) / taken, taken / (time.monotonic() - start)


def xid_latencies(guard, cluster, tokens, fabric, seconds):
    """Each Xid is another node's, and is posted at a moment drawn beforehand, however late the others are."""
    chance, seen, sent = random.Random(0), watch_cordons(cluster), {}
    numbers = chance.sample(range(len(tokens)), min(round(XIDS_A_SECOND * seconds), len(tokens)))
    event = Event("xid", "1", 79, "0000:18:00", text="GPU has fallen off the bus.")

    def post(number):
        body = body_of(number, template(time.time(), fabric, [event]))
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", guard.port, timeout=PATIENCE)) as connection:
            sent[name_of(number)] = time.monotonic()
            connection.request("POST", "/v1/reports", body, {"Authorization": f"Bearer {tokens[number]}"})
            assert connection.getresponse().status == 200

    start, posts = time.monotonic(), []
    with ThreadPoolExecutor(len(numbers)) as threads:
        for number, moment in zip(numbers, sorted(chance.uniform(0, seconds) for _ in numbers), strict=True):
            time.sleep(max(0, start + moment - time.monotonic()))
            posts.append(threads.submit(post, number))
            if len(posts) % round(XIDS_A_SECOND * SCRAPE_EVERY) == 0:
                threads.submit(metric, guard, "reports_total")
    for one in posts:
        one.result()
    wait_for(lambda: seen.keys() >= sent.keys(), "the cordons", PATIENCE)
    assert seen.keys() == sent.keys(), "a healthy node was cordoned"
    return [seen[name] - at for name, at in sent.items()]


def listening(guard):
    assert guard.process.popen.poll() is None, guard.log()
    return "started" in guard.log()


def measure(folder, nodes, listed, fabric, seconds):
    secret, go = secrets.token_hex(32), folder / "go"
    issuer = Tokens(secret.encode())
    tokens = [issuer.issue(Role.NODE, name_of(number)) for number in range(nodes)]
    (folder / "secret").write_text(secret)
    with Kubernetes(folder / "kubernetes") as cluster, Healthguard(folder / "guard") as guard:
        for key in ("interval", "boot_grace", "soak", "resolve_after"):
            del guard.config[key]
        guard.prefix = [*SERVERS, "controller", nodes, fabric, go]
        guard.launch(mode="enforce", schedulers=[on_kubernetes(cluster)], secret_file=str(folder / "secret"))
        say(f"{nodes:,} nodes: filling the windows of process {guard.process.popen.pid}")
        create_nodes(cluster, listed)
        go.touch()
        say(f"the API server holds {listed:,}")
        wait_for(lambda: listening(guard), "the controller", PATIENCE, every=0.5)
        wait_for(lambda: metric(guard, "nodes_max_out") == listed, "the nodes to be read", PATIENCE, every=0.5)
        say(f"{peak_megabytes(guard.process):.0f} MB; connecting")
        with Load(guard.port, tokens, fabric) as load:
            warm_up(load, nodes)
            warm_up(load, 2 * nodes)
            catch_up(guard)
            say("measuring CPU")
            cpu, rate = healthy_cpu(guard, seconds)
            assert metric(guard, "findings") == 0, "the fleet is not healthy"
            say(f"{cpu * 1e6:.0f} us a report, {rate:.0f} a second, {peak_megabytes(guard.process):.0f} MB; now Xids")
            latencies = xid_latencies(guard, cluster, tokens[:listed], fabric, seconds)
            load.check()
            assert metric(guard, "internal_errors_total") == 0, guard.log()
            megabytes = peak_megabytes(guard.process)
    say("measuring the baseline")
    baseline = baseline_cpu(folder, tokens, fabric, min(seconds, INTERVAL))
    return Figures(nodes, listed, load.connections, cpu, baseline, rate, megabytes, latencies)


def rows_of(one):
    def row(measure, ours, unit, baseline=None, target="", met=None):
        judged = one.nodes == TARGET_NODES
        return Row(f"{one.nodes:,} nodes: {measure}", ours, baseline, target * judged, met if judged else None, unit)

    median, slow, slowest = (1000 * np.percentile(one.latencies, [50, 99, 100])).tolist()
    cpu, baseline, due = 1e6 * one.cpu, 1e6 * one.baseline, one.nodes / INTERVAL
    return [
        row(f"reports taken, on {one.connections:,} connections", one.rate, "/s", due, "all", one.rate > 0.98 * due),
        row("CPU for a report", cpu, "us", baseline, "at most 3x", cpu <= 3 * baseline),
        row("CPU, of one core", 100 * one.cpu * one.rate, "%"),
        row("peak memory", one.megabytes, "MB", None, "under 1,000 MB", one.megabytes < 1000),
        row(f"Xid to cordon among {one.listed:,} Nodes, p50 of {len(one.latencies)}", median, "ms"),
        row("Xid to cordon, p99", slow, "ms", None, "under 500 ms", slow < 500),
        row("Xid to cordon, slowest", slowest, "ms"),
    ]


def growth(small, large):
    most = large.nodes / small.nodes
    for what, unit, ours, baseline in [
        ("CPU", "% of a core", 100 * large.cpu * large.rate, 100 * small.cpu * small.rate),
        ("peak memory", "MB", large.megabytes, small.megabytes),
    ]:
        measure = f"{large.nodes:,} against {small.nodes:,} nodes: {what}"
        yield Row(measure, ours, baseline, f"at most {most:.3g}x", ours <= most * baseline, unit)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1638, TARGET_NODES], help="the sizes, smallest first")
    parser.add_argument("--listed", type=int, default=TARGET_NODES, help="the most that the API server holds")
    parser.add_argument("--seconds", type=float, default=60, help="of healthy load, and again of load with Xids")
    parser.add_argument("--ports", action="store_true", help="each node also has 8 InfiniBand ports")
    options, results = parser.parse_args(), []
    for nodes in options.nodes:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            results.append(measure(Path(folder), nodes, min(nodes, options.listed), options.ports, options.seconds))
    show([row for one in results for row in rows_of(one)] + [r for one in results[1:] for r in growth(results[0], one)])


if __name__ == "__main__":
    main()
