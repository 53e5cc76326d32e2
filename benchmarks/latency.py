"""From an Xid line in a log to the node being out: `python -m benchmarks.latency [kubernetes|slurm|prometheus]`.

Real agents follow pipes of kmsg records. Our samples and the baseline's take turns, each after the same rest.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import time

from benchmarks import do_it_yourself
from benchmarks.rig import CORDON, UNCORDON, Bare, Guarded, NodeWatch, scratch
from benchmarks.table import Row, show
from healthguard.adapters.sources.kernel_log_file import Inotify
from tests.clusters.kubernetes import NODES, Kubernetes
from tests.clusters.processes import wait_for
from tests.clusters.slurm import Slurm
from tests.end_to_end.agent import Agent, xid_text
from tests.end_to_end.running import on_kubernetes, on_slurm
from tests.standins.nvml import FakeNvml

AGENTS = 6
THEIRS_AT_ONCE = 8
REST = 0.05
SAME_NODE_AFTER = 0.6
"""An agent holds back the same Xid for half a second."""


class Fleet:
    """A controller, and an agent for each node."""

    def __init__(self, stack, folder, scheduler, names):
        self.names, self._records = names, 0
        self.guard = stack.enter_context(Guarded(folder / "guard", scheduler)).start()
        self._logs = {}
        for name in names:
            nvml = FakeNvml(folder / f"nvml-{name}", gpus=8)
            agent = stack.enter_context(Agent(folder / name, self.guard.url, name, nvml.env, kmsg=True))
            (agent.folder / "token").write_text(self.guard.token_of(name))
            agent.start(interval="10s", token_file="token")
            self._logs[name] = stack.enter_context(open(agent.kernel_log, "wb", buffering=0))  # noqa: SIM115
        self.guard.wait(lambda: all(self.guard.node(name)["gpus"] for name in names), "the first readings")

    def fail(self, name):
        """Returns when the line was written."""
        self._records += 1
        record = f"4,{self._records},1000,-;{xid_text(79, '0000:18:00')}\n".encode()
        began = time.perf_counter()
        self._logs[name].write(record)
        return began

    def rest(self):
        """So that neither side's sample meets what is left of the controller's work for the last one."""
        wait_for(lambda: not self.guard.status()["schedulers"][0]["pending"], "the writes to end", every=0.01)
        time.sleep(REST)

    def rounds(self, samples):
        """Gives a node to fail, again and again. Each fault is the only one, and so has a page of its own."""
        pager, used = self.guard.pager, dict.fromkeys(self.names, 0.0)
        for name in itertools.islice(itertools.cycle(self.names), samples):
            time.sleep(max(0.0, used[name] + SAME_NODE_AFTER - time.monotonic()))
            self.rest()
            pages, used[name] = len(pager.pages), time.monotonic()
            yield name
            wait_for(lambda pages=pages: len(pager.pages) > pages, "the page", every=0.005)
            self.guard.release([name])
            wait_for(lambda: not pager.open_alerts, "the page to be resolved", every=0.005)


def percentile(seconds, rank):
    return 1000 * statistics.quantiles(seconds, n=100, method="inclusive")[rank - 1]


def median_row(measure, ours, bare):
    ours, bare = percentile(ours, 50), percentile(bare, 50)
    return Row(f"{measure}, p50", ours, bare, "at most 4x", ours <= 4 * bare, "ms")


def kubernetes_fleet(stack, folder, others):
    """The other nodes have no GPUs, so the controller leaves them to the baseline."""
    cluster = stack.enter_context(Kubernetes(folder / "kubernetes"))
    names = [f"gpu{number}" for number in range(AGENTS)]
    for name in names + others:
        cluster.add_node(name, gpus=8 if name in names else None)
    fleet = Fleet(stack, folder, on_kubernetes(cluster), names)
    return cluster, fleet, stack.enter_context(contextlib.closing(NodeWatch(cluster)))


def cordon(fleet, watch, name):
    began = fleet.fail(name)
    return watch.until([name])[name] - began


def on_a_watch(stack, folder, samples):
    cluster, fleet, watch = kubernetes_fleet(stack, folder, ["bare"])
    plain, ours, bare = Bare(cluster), [], []
    for name in fleet.rounds(samples):
        ours.append(cordon(fleet, watch, name))
        fleet.rest()
        began = time.perf_counter()
        plain.send("PATCH", f"{NODES}/bare", CORDON)
        bare.append(watch.until(["bare"])["bare"] - began)
        plain.reply().read()
        plain.patch("bare", UNCORDON)
        watch.until(["bare"], cordoned=False)
    measure, slow = f"Xid line to cordon, {len(ours)} times", percentile(ours, 99)
    return [
        median_row(measure, ours, bare),
        Row(f"{measure}, p99", slow, percentile(bare, 99), "under 250 ms", slow < 250, "ms"),
    ]


def against_prometheus(stack, folder, samples):
    rounds = max(2, samples // 64)
    others = [f"other{number}" for number in range((rounds + 1) * THEIRS_AT_ONCE)]
    cluster, fleet, watch = kubernetes_fleet(stack, folder, others)
    theirs = stack.enter_context(do_it_yourself.running(folder / "stack", cluster, others))
    theirs.fail(
        [others.pop() for _ in range(THEIRS_AT_ONCE)], watch
    )  # Until now it may not have found its Alertmanager.
    ours, baseline = [], []
    for name in fleet.rounds(rounds * THEIRS_AT_ONCE):
        ours.append(cordon(fleet, watch, name))
        if len(ours) % THEIRS_AT_ONCE == 0:
            baseline += theirs.fail([others.pop() for _ in range(THEIRS_AT_ONCE)], watch)
    measure, ours, baseline = f"Against Prometheus, {len(ours)} times", percentile(ours, 50), percentile(baseline, 50)
    return [Row(f"{measure}, p50: {baseline / ours:.0f}x sooner", ours, baseline, "30x", baseline >= 30 * ours, "ms")]


class DrainWatch:
    """Follows slurmctld's log, since to poll it would slow it. It logs a drain before it lets a job be placed."""

    def __init__(self, stack, path):
        self._file = stack.enter_context(open(path, "rb", buffering=0))  # noqa: SIM115
        self._growth = stack.enter_context(contextlib.closing(Inotify()))
        self._growth.watch(path, [self._file.fileno()])

    def until(self, name):
        text = b""
        while f"node {name} state set to DRAIN".encode() not in (text := text + self._file.read()):
            self._growth.wait()
        return time.perf_counter()


def in_slurm(stack, folder, samples):
    slurm = stack.enter_context(Slurm(folder / "slurm", nodes=AGENTS, ghosts=1))
    fleet, watch = Fleet(stack, folder, on_slurm(slurm), slurm.names), DrainWatch(stack, slurm.folder / "slurmctld.log")
    update, env = [slurm.program("scontrol"), "update", "nodename=g1"], os.environ | slurm.env
    ours, bare = [], []
    for name in fleet.rounds(samples // 2):
        began = fleet.fail(name)
        ours.append(watch.until(name) - began)
        fleet.rest()
        began = time.perf_counter()
        with subprocess.Popen([*update, "state=drain", "reason=Xid 79"], env=env):
            bare.append(watch.until("g1") - began)
        nodes = slurm.nodes()
        assert nodes[name].drained and nodes["g1"].drained
        subprocess.run([*update, "state=undrain"], env=env, check=True)
    measure = f"Xid line to DRAIN, {len(ours)} times"
    return [
        median_row(measure, ours, bare),
        Row(f"{measure}, p99", percentile(ours, 99), percentile(bare, 99), unit="ms"),
    ]


PARTS = {"kubernetes": on_a_watch, "slurm": in_slurm, "prometheus": against_prometheus}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS)
    parser.add_argument("--samples", type=int, default=200, help="on the watch; the other parts take fewer")
    arguments, rows = parser.parse_args(), []
    for part in [arguments.part] if arguments.part else PARTS:
        with scratch() as folder, contextlib.ExitStack() as stack:
            rows += PARTS[part](stack, folder, arguments.samples)
    show(rows)


if __name__ == "__main__":
    main()
