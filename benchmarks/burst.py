"""From 1,000 nodes failing at once to the last cordon, with the limit lifted: `python -m benchmarks.burst`.

So many agents do not fit on one machine. Each node has a connection and a token, and posts what its agent would.
"""

import argparse
import contextlib
import http.client
import json
import resource
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.rig import CORDON, Bare, Guarded, NodeWatch, healthy_report, scratch
from benchmarks.table import Row, show
from tests.clusters.kubernetes import NODES, Kubernetes
from tests.end_to_end.agent import xid_text
from tests.end_to_end.running import PATIENCE, on_kubernetes

AT_ONCE = 16
CALM = 0.5
UNMARKED = {"metadata": {"annotations": None}, "spec": {"unschedulable": None, "taints": None}}
READY = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}


def post_of(report, token):
    body = json.dumps(report)
    head = f"POST /v1/reports HTTP/1.1\r\nHost: healthguard\r\nAuthorization: Bearer {token}\r\n"
    return f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def fault_of(node):
    event = {"id": "1", "kind": "xid", "code": 79, "pci": "0000:18:00", "text": xid_text(79, "0000:18:00")}
    return {"node": node, "boot_id": "boot-1", "source": "agent", "events": [event]}


def read_reply(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        assert response.status == 200, response.read()
        response.read()


def for_each(pool, cluster, names, call):
    """Returns when the calls began, and their results. Each thread has a connection that is open by then."""

    def work(bare):
        with contextlib.closing(bare.connection):
            for name in left:
                call(bare, name)

    left, connections = iter(names), [Bare(cluster) for _ in range(AT_ONCE)]
    time.sleep(CALM)
    return time.perf_counter(), pool.map(work, connections)


def add_nodes(cluster, names):
    model = cluster.add_node("model")
    cluster.delete_node("model")

    def add(bare, name):
        node = {"metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}}, "status": model["status"]}
        bare.send("POST", NODES, json.dumps(node).encode())
        bare.reply().read()

    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(for_each(pool, cluster, names, add)[1])


def wipe(cluster, names):
    """Makes the nodes as they were when new."""

    def unmark(bare, name):
        node = bare.patch(name, json.dumps(UNMARKED).encode())
        if b"GpuHealthy" in node:
            bare.patch(f"{name}/status", json.dumps(READY).encode())

    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(for_each(pool, cluster, names, unmark)[1])


def bare_patches(cluster, names):
    """No controller is running."""
    with contextlib.closing(NodeWatch(cluster)) as watch, ThreadPoolExecutor(AT_ONCE) as pool:
        began, _ = for_each(pool, cluster, names, lambda bare, name: bare.patch(name, CORDON))
        return max(watch.until(names).values()) - began


def faults(folder, cluster, names):
    with contextlib.ExitStack() as stack:
        guard = stack.enter_context(Guarded(folder, on_kubernetes(cluster))).start()
        posts = {}
        for name in names:
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", guard.port), PATIENCE))
            token = guard.token_of(name)
            connection.sendall(post_of(healthy_report(name), token))
            posts[connection] = post_of(fault_of(name), token)
        for connection in posts:
            read_reply(connection)
        watch = stack.enter_context(contextlib.closing(NodeWatch(cluster)))
        time.sleep(CALM)
        began = time.perf_counter()
        for connection, post in posts.items():
            connection.sendall(post)
        took = max(watch.until(names).values()) - began
        for connection in posts:
            read_reply(connection)
        guard.wait(lambda: guard.pager.pages, "the page")
        return took


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, ours, bare = parser.parse_args(), [], []
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    names = [f"gpu{number}" for number in range(arguments.nodes)]
    with scratch() as folder, Kubernetes(folder / "kubernetes") as cluster:
        add_nodes(cluster, names)
        for number in range(arguments.rounds):
            if number:
                wipe(cluster, names)
            bare.append(bare_patches(cluster, names))
            wipe(cluster, names)
            ours.append(faults(folder / f"guard-{number}", cluster, names))
    rows = [Row(f"Round {number}", *pair, unit="s") for number, pair in enumerate(zip(ours, bare, strict=True), 1)]
    ours, bare = statistics.median(ours), statistics.median(bare)
    measure = f"{len(names):,} nodes fail at once, to the last cordon, median"
    show([*rows, Row(measure, ours, bare, "at most 2x", ours <= 2 * bare, "s")])


if __name__ == "__main__":
    main()
