"""The controller's CPU while it scrapes 1,000 exporters every 30 s: `python -m benchmarks.scrapes`.

The controller has the built-in policy, tokens, a state folder, and the same nodes in a real kube-apiserver. The
baseline runs beside it on the same schedule: aiohttp fetches each exporter over a kept connection, and drops the reply.
"""

import argparse
import asyncio
import contextlib
import json
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp

from benchmarks.agent import cpu_seconds, megabytes
from benchmarks.exporters import allow_many_files, node_name
from benchmarks.secured import Secured, quietly
from benchmarks.table import Row, show
from tests.clusters.kubernetes import Kubernetes
from tests.clusters.processes import Process, wait_for
from tests.end_to_end.running import ROOT, on_kubernetes

INTERVAL, TARGET = 30, 4


async def discard(urls):
    """The baseline."""
    loop = asyncio.get_running_loop()
    start = loop.time()

    async def follow(session, url, turn):
        while True:
            async with session.get(url) as reply:
                await reply.read()
            await asyncio.sleep(turn - loop.time())
            turn += INTERVAL

    connector = aiohttp.TCPConnector(keepalive_timeout=2 * INTERVAL)
    async with aiohttp.ClientSession(connector=connector, headers={"Accept-Encoding": "identity"}) as session:
        await asyncio.gather(*(follow(session, url, start + INTERVAL * n / len(urls)) for n, url in enumerate(urls, 1)))


@contextlib.contextmanager
def running(folder, module, *arguments):
    process = Process([sys.executable, "-m", module, *arguments], folder / f"{module}.log", cwd=ROOT)
    try:
        yield process
    finally:
        process.kill()
        print(process.output())


def served(port):
    """How many scrapes the exporters have answered, by path."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/served") as reply:
        return json.load(reply)


def run(folder, cluster, count, rounds):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(cluster.add_node, map(node_name, range(count))))
    ports_file = folder / "ports.json"
    with running(folder, "benchmarks.exporters", count, ports_file), Secured(folder / "guard") as guard:
        wait_for(ports_file.exists, "the exporters")
        ports = json.loads(ports_file.read_text())
        source = {"type": "exporter", "targets": [f"http://127.0.0.1:{port}/metrics" for port in ports]}
        guard.start(
            mode="enforce", schedulers=[on_kubernetes(cluster)], sources=[source | {"interval": f"{INTERVAL}s"}]
        )
        with running(folder, "benchmarks.scrapes", "--discard", ports_file) as plain:
            guard.wait(lambda: min(served(ports[0]).values()) >= count, "the first scrapes")
            guard.wait(lambda: all(node["gpus"] for node in guard.nodes().values()), "every node's GPUs")
            guard.wait(lambda: not any(one["pending"] for one in guard.status()["schedulers"]), "the first writes")
            time.sleep(3)
            pids = guard.process.popen.pid, plain.popen.pid
            reports, scrapes = guard.total("healthguard_reports_total"), served(ports[0])
            before = list(map(cpu_seconds, pids))
            time.sleep(rounds * INTERVAL)
            ours, baseline = (1000 * (cpu_seconds(pid) - cpu) / rounds for pid, cpu in zip(pids, before, strict=True))
            done = [now - scrapes[path] for path, now in served(ports[0]).items()]
            assert guard.total("healthguard_reports_total") - reports >= 0.98 * done[0], "scrapes were not taken in"
        assert all(abs(one - rounds * count) <= 2 + rounds * count / 50 for one in done), f"off schedule: {done}"
        memory, nodes = megabytes(pids[0]), guard.nodes().values()
        assert [node["state"] for node in nodes] == ["healthy"] * count
        assert all(len(node["gpus"]) == 8 and len(node["gpus"][7]["signals"]) >= 15 for node in nodes)
    name = f"{count:,} exporters every {INTERVAL} s"
    return [
        Row(f"{name}: CPU for a round", ours, baseline, f"at most {TARGET}x", ours <= TARGET * baseline, "ms"),
        Row(f"{name}: memory", memory, unit="MB"),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exporters", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=2, help=f"of {INTERVAL} s")
    parser.add_argument("--discard", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    allow_many_files()
    if options.discard:
        asyncio.run(discard([f"http://127.0.0.1:{port}/discarded" for port in json.loads(options.discard.read_text())]))
    with tempfile.TemporaryDirectory() as folder, quietly(), Kubernetes(Path(folder) / "kubernetes") as cluster:
        rows = run(Path(folder), cluster, options.exporters, options.rounds)
    show(rows)


if __name__ == "__main__":
    main()
