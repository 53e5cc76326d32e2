"""What a step of the core costs with the built-in policy: `python -m benchmarks.core history|fleet`.

`history` is a week of 1,000 busy GPUs as frames a minute apart. `fleet` is 131,072 busy GPUs that send reports.
"""

import argparse
import json
import resource
import statistics
import time
from collections.abc import Iterator

import msgspec
import numpy as np
from numpy.typing import NDArray

from benchmarks.insides import engine_of
from healthguard.config.policies import load_policy
from healthguard.core.core import Core
from healthguard.core.options import CoreOptions
from healthguard.model.frames import Frame, FrameIndex
from healthguard.model.report import Gpu, Job, Report
from healthguard.model.signals import Scope
from healthguard.model.timing import TimingOptions

START = 1_800_000_000.0
FILLING = (*range(20, 21 * 60, 20), *range(21 * 60, 24 * 60 + 1))
"""The minutes with a step. The built-in policy's longest window is a day, and most are at most three hours."""
NOISY = {
    "util": (0.9, 1.0),
    "sm_active": (0.6, 0.8),
    "tensor_active": (0.3, 0.5),
    "dram_active": (0.2, 0.4),
    "temperature": (55, 70),
    "memory_temperature": (60, 75),
    "power": (500, 690),
    "sm_clock": (1900, 1980),
    "memory_used": (60e9, 60.1e9),
}
STEADY = {"memory_total": 80e9, "power_limit": 700, "sm_clock_max": 1980, "pcie_width": 16, "pcie_width_max": 16}
STEADY |= {"temperature_limit": 92, "memory_temperature_limit": 95}
ZERO = (
    *("ecc_correctable", "ecc_uncorrectable", "pcie_replays", "nvlink_errors", "remapped_rows", "remap_pending"),
    *("remap_failed", "throttle_thermal", "throttle_power_brake", "throttle_hardware", "throttle_power_cap"),
    *("repair_pending", "memory_unrepairable", "memory_is_numa", "nvlink_recoveries", "nvlink_recovery_failures"),
    *("fabric_unhealthy", "fabric_waiting", "fabric_degraded"),
)
NAMES = [*NOISY, *STEADY, *ZERO]
RANGES = np.array([*NOISY.values(), *((one, one) for one in STEADY.values()), *[(0, 0)] * len(ZERO)], np.float64)
GRAIN = np.array([[2**20 if "memory_used" in name else 1e-6 if name in list(NOISY)[:4] else 1] for name in NAMES])
DECODER = msgspec.json.Decoder(Report)
CHANCE = np.random.default_rng(0)


def values(gpus: int) -> NDArray[np.float64]:
    """As an exporter gives them: whole degrees, megahertz and mebibytes."""
    drawn = RANGES[:, :1] + CHANCE.random((len(NAMES), gpus)) * (RANGES[:, 1:] - RANGES[:, :1])
    return np.asarray(np.round(drawn / GRAIN) * GRAIN).round(6)


def report(node: int, job: str) -> Report:
    signals = [dict(zip(NAMES, column, strict=True)) for column in values(8).T.tolist()]
    gpus = [
        Gpu(f"GPU-{node:032x}-{at}", at, f"0000:{at + 16:02x}:00", "NVIDIA H100", None, signals[at], [Job(job)])
        for at in range(8)
    ]
    return Report(f"node{node}", source="dcgm", gpus=gpus, omits_free=True)


def history(steps: int) -> Iterator[float]:
    """Each job has 8 nodes for 4 hours. A step's time includes taking its reports and its frame."""
    core = Core(load_policy([]), CoreOptions(TimingOptions(interval=60, offline=True), takes_frames=True), START)
    index = FrameIndex(Scope.GPU, "dcgm", [(f"node{node}", at) for node in range(125) for at in range(8)])
    for step in range(steps):
        now, ages = START + 60 * step, [step + 15 * (node // 8) for node in range(125)]
        news = [report(n, f"{n // 8}-{age // 240}") for n, age in enumerate(ages) if not step or not age % 240]
        frame, began = Frame(now, index, NAMES, values(1000)), time.process_time()
        for one in news:
            core.apply(one, now)
        core.apply(frame, now)
        core.step(now)
        yield time.process_time() - began
    assert not core.queries.findings()


def fleet(steps: int, count: int) -> Iterator[float]:
    """Each job has 8 nodes, and each node reports every 3 minutes. Only the steps are timed, with full windows."""
    core = Core(load_policy([]), CoreOptions(), START)

    def send(nodes: range, now: float) -> None:
        for number, node in enumerate(nodes):
            now += 1e-5
            core.apply(DECODER.decode(msgspec.json.encode(report(node, str(node // 8)))), now)
            if number % 256 == 255:
                core.step(now)
        core.step(now + 1)

    send(range(count), START)
    table = engine_of(core).fleet.tables[Scope.GPU]
    for minute in FILLING:
        # A day of reports would take hours, so the table is written directly.
        now = START + 60 * minute
        parts = np.array_split(np.arange(table.size), 64)
        for rows in parts[minute % 2 :: 2] if minute > 21 * 60 else parts:
            now += 0.123456
            table.take(rows, NAMES, values(len(rows)), now, "dcgm")
        core.step(now)
    for step in range(steps):
        now = START + 60 * FILLING[-1] + 10 * (step + 1)
        began = time.process_time()
        core.step(now)
        yield time.process_time() - began
        send(range(step % 18, count, 18), now + 0.123456)
    assert not core.queries.findings()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("load", choices=["history", "fleet"])
    parser.add_argument("--steps", type=int, help="a week of history, or 6 minutes of the fleet, by default")
    parser.add_argument("--nodes", type=int, default=16_384, help="in the fleet")
    options = parser.parse_args()
    steps = options.steps
    times = list(history(steps or 10_080) if options.load == "history" else fleet(steps or 36, options.nodes))
    figures = {
        "cpu_seconds": round(sum(times), 1),
        "median_step_ms": round(1000 * statistics.median(times), 1),
        "slowest_step_ms": round(1000 * max(times), 1),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
