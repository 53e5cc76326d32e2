"""What recording costs at 1,600 reports a second: 16,384 nodes of 8 GPUs, each every 10 s."""

import random
import tempfile
import time
from pathlib import Path

from healthguard.core.core import Core
from healthguard.core.options import CoreOptions
from healthguard.features.recording.files import RotatingFiles
from healthguard.features.recording.reader import read_recording
from healthguard.features.recording.recorder import InputRecorder
from healthguard.features.recording.writer import RecordingWriter
from healthguard.model.report import Gpu, Report
from healthguard.policy.rules import Policy

RATE, SECONDS = 1600, 10
STEADY = ("ecc_correctable", "ecc_uncorrectable", "pcie_replays", "throttle_thermal", "remap_pending", "remap_failed")


def report(node: int, dice: random.Random) -> Report:
    gpus = []
    for index in range(8):
        signals: dict[str, float | bool | None] = dict.fromkeys(STEADY, 0.0)
        signals |= {name: round(dice.random(), 2) for name in ("util", "sm_active", "tensor_active", "dram_active")}
        signals |= {name: dice.randrange(50, 80) for name in ("temperature", "memory_temperature")}
        signals |= {"power": round(dice.uniform(100, 700), 1), "memory_used": dice.randrange(80_000) * 2**20}
        uuid = f"GPU-{dice.randbytes(16).hex()}"
        gpus.append(Gpu(uuid, index, f"0000:{index:02x}:00", "NVIDIA H100 80GB HBM3", signals=signals))
    return Report(f"gpu{node:05}", dice.randbytes(16).hex(), source="agent", gpus=gpus)


def main() -> None:
    dice, loop, thread = random.Random(1), 0.0, 0.0
    with tempfile.TemporaryDirectory() as folder:
        recorder = RecordingWriter(RotatingFiles(Path(folder), 2**34, 86_400), "bench")
        input_recorder = InputRecorder(Core(Policy(()), CoreOptions(), 0), recorder)
        for second in range(SECONDS):
            reports = [report(second * RATE + node, dice) for node in range(RATE)]
            began = time.process_time()
            for one in reports:
                input_recorder.applied(one, 1_800_000_000 + second)
            queued = time.process_time()
            recorder.flush()
            loop, thread = loop + queued - began, thread + time.process_time() - queued
        began = time.process_time()
        count = sum(isinstance(entry, Report) for _, entry in read_recording(folder))
        reading = time.process_time() - began
    print(f"event loop {loop / SECONDS:.1%} of a core, writing thread {thread / SECONDS:.1%}")
    print(f"{recorder.files.size / count:.0f} bytes a report; read back at {count / reading:.0f} reports a second")


if __name__ == "__main__":
    main()
