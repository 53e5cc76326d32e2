"""`policy replay` of 1,000 GPUs at one-minute steps: `python -m benchmarks.replay [HOURS] [--real]`.

A stand-in makes the replies from a generated history. With `--real`, a Prometheus is back-filled with that history.
"""

import contextlib
import io
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

from healthguard.cli.main import invoke
from tests.clusters.prometheus import Prometheus, backfill
from tests.standins.exporter_history import HOUR, REASONS, START, XID, History
from tests.standins.history_server import server_of

NODES = 125
FAULT_EVERY = 5 * HOUR


def history_of(hours):
    """With the rule and node of each finding that it should give."""
    history, planted = History(NODES, 8, hours * HOUR), []
    for number, at in enumerate(range(HOUR, history.length - HOUR, FAULT_EVERY)):
        node = history.nodes[number % NODES]
        rule, metric, value = [("fatal-xid", XID, 79), ("sustained-thermal-throttle", REASONS, 0x20)][number % 2]
        history.plant(node, number % 8, metric, at, at + 3 * HOUR, value)
        history.reboot(node, at + 3 * HOUR)
        planted.append((rule, node))
    return history, planted


@contextlib.contextmanager
def stand_in(history):
    with server_of(history) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            process.kill()


@contextlib.contextmanager
def real(history):
    with tempfile.TemporaryDirectory() as folder:
        for since in range(0, history.length, 2 * HOUR):
            backfill(Path(folder), history.series(since, since + 2 * HOUR - 1))
        with Prometheus(Path(folder)) as prometheus:
            yield prometheus.url


def main():
    hours = int(next((word for word in sys.argv[1:] if word.isdecimal()), 7 * 24))
    history, planted = history_of(hours)
    with (real if "--real" in sys.argv else stand_in)(history) as url:
        span = ["--from", str(START), "--to", str(START + history.length)]
        command = ["policy", "replay", "--prometheus", url, *span, "--json"]
        began = time.perf_counter(), time.process_time(), time.thread_time()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert invoke(command) == 0
        wall, both, own = time.perf_counter(), time.process_time(), time.thread_time()
        wall, both, own = wall - began[0], both - began[1], own - began[2]
    found = [(finding["rule"], finding["node"]) for finding in json.loads(output.getvalue())["findings"]]
    assert found == planted, found
    print(f"{hours} hours of {8 * NODES:,} GPUs: exactly the {len(planted)} planted findings, in {wall:.0f} s")
    print(f"CPU, fetching and decoding replies: {both - own:.1f} s")
    print(f"CPU, all the rest: {own:.1f} s")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")


if __name__ == "__main__":
    main()
