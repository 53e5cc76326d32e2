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
CALM = 1.0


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


def add_nodes(cluster, names):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(cluster.add_node, names))


def bare_patches(cluster, names):
    """No controller is running."""

    def work(bare):
        for name in left:
            bare.patch(name, CORDON)

    left, connections = iter(names), [Bare(cluster) for _ in range(AT_ONCE)]
    with contextlib.closing(NodeWatch(cluster)) as watch, ThreadPoolExecutor(AT_ONCE) as pool:
        time.sleep(CALM)
        began = time.perf_counter()
        pool.map(work, connections)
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
        for number in range(arguments.rounds):
            add_nodes(cluster, names)
            bare.append(bare_patches(cluster, names))
            cluster.request("DELETE", NODES)
            add_nodes(cluster, names)
            ours.append(faults(folder / f"guard-{number}", cluster, names))
            cluster.request("DELETE", NODES)
    rows = [Row(f"Round {number}", *pair, unit="s") for number, pair in enumerate(zip(ours, bare, strict=True), 1)]
    ours, bare = statistics.median(ours), statistics.median(bare)
    measure = f"{len(names):,} nodes fail at once, to the last cordon, median"
    show([*rows, Row(measure, ours, bare, "at most 2x", ours <= 2 * bare, "s")])


if __name__ == "__main__":
    main()
