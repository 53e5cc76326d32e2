"""The agent's memory and CPU, with its children: `python -m benchmarks.agent`.

The real agent reads 8 GPUs of the fake NVML library every 10 s, and reports to the real controller with a token.
"""

import argparse
import ctypes
import os
import tempfile
import time
from pathlib import Path

from benchmarks.secured import Secured, quietly, reporting_agent
from benchmarks.table import Row, show
from tests.end_to_end.agent import xid_text

FLOOD_RATE = 600
MEGABYTES, STEADY_SHARE, FLOOD_SHARE = 60, 0.5, 10


def family(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [pid, *(one for path in lists for child in path.read_text().split() for one in family(int(child)))]


def cpu_seconds(pid):
    """Its own, to the nanosecond, and that of the children that it has reaped."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    reaped = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[13:15]
    return time.clock_gettime(clock.value) + sum(map(int, reaped)) / os.sysconf("SC_CLK_TCK")


def megabytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def measure(name, agent, guard, seconds, xids_a_second=0):
    pid, xids = agent.process.popen.pid, int(seconds * xids_a_second)
    posts = guard.total("healthguard_reports_total")
    cpu, started = sum(map(cpu_seconds, family(pid))), time.monotonic()
    for number in range(xids):
        time.sleep(max(0, started + number / xids_a_second - time.monotonic()))
        agent.write(xid_text(119, "0000:18:00", f"pid={number}, name=train, Timeout waiting for RPC from GSP"))
    time.sleep(max(0, started + seconds - time.monotonic()))
    share = 100 * (sum(map(cpu_seconds, family(pid))) - cpu) / (time.monotonic() - started)
    sizes = list(map(megabytes, family(pid)))
    assert guard.total("healthguard_reports_total") - posts >= seconds // 10 - 1, "the agent stopped reporting"
    agent.wait(lambda: sum(event.get("count", 1) for event in guard.node("gpu1")["events"]) == xids, "every Xid")
    memory = f"{sum(sizes):.1f} MB ({' + '.join(f'{size:.1f}' for size in sizes)})"
    budget = FLOOD_SHARE if xids else STEADY_SHARE
    return [
        Row(f"Agent, {name}: memory", memory, None, f"under {MEGABYTES} MB", sum(sizes) < MEGABYTES),
        Row(f"Agent, {name}: CPU", share, None, f"under {budget} %", share < budget, "% of a core"),
    ]


def run(seconds, steady=None, flood=None, kmsg=True, tls=False):
    """`steady` and `flood` name the phases to measure."""
    with (
        tempfile.TemporaryDirectory() as folder,
        quietly(),
        Secured(Path(folder) / "guard", tls) as guard,
        reporting_agent(Path(folder), guard.start(), kmsg) as agent,
    ):
        time.sleep(1)
        rows = measure(steady, agent, guard, seconds) if steady else []
        return rows + (measure(flood, agent, guard, seconds / 3, FLOOD_RATE) if flood else [])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="of steady running; each flood takes a third")
    seconds = parser.parse_args().seconds
    show(
        run(seconds, "8 GPUs", f"{FLOOD_RATE} Xids a second")
        + run(seconds, "8 GPUs, TLS", tls=True)
        + run(seconds, flood=f"{FLOOD_RATE} Xids a second in a plain file", kmsg=False)
    )


if __name__ == "__main__":
    main()
