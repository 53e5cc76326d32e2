"""A healthy, noisy fleet of mixed work, to show that a policy stays quiet. The same seed gives the same telemetry.

The shapes follow how such work is known to behave. They are not fitted to recordings of real GPUs.
"""

import math
import random
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from healthguard.model.report import Event, Gpu, Job, MigSlice, Port, Report, Signals
from healthguard.model.samples import JobReport
from healthguard.tools.demo.simulation import TEAMS, address

GIB = 2**30
MINUTE, HOUR = 60, 3600
GPUS = 4
SLICES = 3
RESERVED = 0.6 * GIB
"""What the driver keeps on a free GPU."""


class Model(NamedTuple):
    name: str
    memory: float
    clock: float
    idle_power: float
    power_limit: float
    steady: Signals
    """What every GPU of this model reports, whatever it does."""
    heat: float = 45
    """How much warmer it is under full load."""
    reserved: float = RESERVED


_CLEAN: Signals = dict.fromkeys(("repair_pending", "memory_unrepairable", "fabric_unhealthy", "fabric_degraded"), 0)
MODELS = (
    Model("Simulated H100", 80 * GIB, 1980, 75, 700, _CLEAN | {"temperature_limit": 89, "remapped_rows": 12}),
    Model("Simulated V100", 32 * GIB, 1530, 45, 300, {"retired_pages": 31}),
    Model(
        "Simulated GB200",
        186 * GIB,
        2060,
        140,
        1200,
        _CLEAN | {"memory_is_numa": 1, "nvlink_recoveries": 3, "nvlink_recovery_failures": 1},
        reserved=5 * GIB,
    ),
    Model("Simulated AMD MI300X", 192 * GIB, 2100, 130, 750, {}, heat=75),
)


class Kind(StrEnum):
    TRAINING = "training"
    CHATTY = "chatty"
    """Training that spends most of its time in collectives."""
    STARVED = "starved"
    INFERENCE = "inference"
    QUIET_SERVER = "quiet server"
    """It keeps its model loaded all day, and gets no request for 14 hours."""
    MIG = "mig"
    STANDBY = "standby"


class Load(NamedTuple):
    util: float
    sm_active: float
    tensor_active: float = 0.0


IDLE, SPINNING = Load(0, 0), Load(1, 0.02)
_WORKING = {
    Kind.TRAINING: Load(0.97, 0.85, 0.5),
    Kind.CHATTY: Load(0.97, 0.2, 0.08),
    Kind.STARVED: Load(0.2, 0.12, 0.05),
    Kind.INFERENCE: Load(0.7, 0.5, 0.25),
    Kind.QUIET_SERVER: Load(0.1, 0.05, 0.02),
    Kind.MIG: Load(0.6, 0.4, 0.15),
    Kind.STANDBY: IDLE,
}
_TRAINS = (Kind.TRAINING, Kind.CHATTY, Kind.STARVED)


@dataclass
class Workload:
    """One job: it loads, then works, and if it trains, stops now and then for a checkpoint. Times are seconds."""

    job: Job
    kind: Kind
    start: float
    end: float
    loading: float
    period: float
    saving: float
    steps: float = 0.0

    def since_checkpoint(self, now: float) -> float:
        return max(0.0, now - self.start - self.loading) % self.period

    def is_saving(self, now: float) -> bool:
        return self.kind in _TRAINS and self.since_checkpoint(now) > self.period - self.saving

    def load(self, now: float, first_rank: bool) -> Load:
        if now < self.start + self.loading or now >= self.end:
            return IDLE
        if self.is_saving(now):
            return IDLE if first_rank else SPINNING
        if self.kind is Kind.QUIET_SERVER and 3 * HOUR < now - self.start < 17 * HOUR:
            return IDLE
        if self.kind is Kind.INFERENCE:
            traffic = 0.7 + 0.6 * math.sin(now / (4 * HOUR))
            return Load(*(traffic * part for part in _WORKING[self.kind]))
        return _WORKING[self.kind]

    def memory_share(self, now: float) -> float:
        """A server takes its memory at once. A training job's allocator levels off."""
        if self.kind not in _TRAINS:
            return 0.92
        working = now - self.start - self.loading
        return 0.1 if working < 0 else 0.85 - 0.25 * math.exp(-working / (8 * MINUTE))


@dataclass
class _Node:
    name: str
    model: Model
    quality: list[float]
    """For each GPU, the share of the top clock that it keeps at the power cap."""
    work: Workload | None = None
    first: bool = False
    free_at: float = 0.0
    silent_until: float = 0.0
    corrected: int = 0
    link_errors: int = 0
    replays: int = 0
    link_downs: int = 0
    port_down_until: float = 0.0
    blip: bool = False
    """For one report, the vendor's check fails every GPU, and the fabric registers again."""
    events: list[Event] = field(default_factory=list)


class MixedFleet:
    """Jobs come and go on nodes of four models. The last node never gets one."""

    def __init__(self, size: int, seed: int) -> None:
        self._random = random.Random(seed)
        self._nodes = [
            _Node(
                f"gpu{number + 1:02d}",
                MODELS[len(MODELS) * number // size],
                [self._random.uniform(0.86, 0.95) for _ in range(GPUS)],
            )
            for number in range(size)
        ]
        self.history: list[Workload] = []

    def step(self, now: float, elapsed: float) -> tuple[list[Report], list[JobReport]]:
        self._schedule(now)
        reports = []
        for node in self._nodes:
            if self._random.random() < elapsed / (8 * HOUR):
                node.silent_until = now + self._random.uniform(1, 8) * MINUTE
            node.corrected += self._random.random() < elapsed / HOUR
            node.link_errors += self._random.random() < elapsed / (10 * MINUTE)
            node.replays += 300 * (self._random.random() < elapsed / (12 * HOUR)) + (self._random.random() < 0.5)
            node.blip = not node.blip and self._random.random() < elapsed / (6 * HOUR)
            if now % (9 * HOUR) < elapsed:
                # The switch reboots.
                node.link_downs, node.port_down_until = node.link_downs + 1, now + 4 * MINUTE
            if now >= node.silent_until:
                gpus = [self._gpu(node, index, now) for index in range(GPUS)]
                events, node.events = node.events, []
                counts = dict.fromkeys(("link_downs", "link_recoveries"), node.link_downs)
                ports = [Port("mlx5_0/1", signals={"up": now >= node.port_down_until, **counts})]
                reports.append(Report(node.name, "boot-1", now, "simulation", gpus=gpus, ports=ports, events=events))
        training = [work for work in self.history if work.kind in _TRAINS and now < work.end]
        return reports, [self._metrics(work, now, elapsed) for work in training]

    def _schedule(self, now: float) -> None:
        for node in self._nodes:
            if node.work and now >= node.free_at:
                node.work = None
        free = [node for node in self._nodes[:-1] if now >= node.free_at + 5 * MINUTE or not node.free_at]
        if free:
            kinds = [*Kind, Kind.TRAINING, Kind.TRAINING]
            self._start(kinds[len(self.history) % len(kinds)], free, now)

    def _start(self, kind: Kind, free: list[_Node], now: float) -> None:
        between, number = self._random.uniform, len(self.history)
        # A number is a Slurm job. The server is a pod whose name does not say what it is.
        job_id = f"ml/model-{number}" if kind is Kind.QUIET_SERVER else str(5000 + number)
        job = Job(job_id, TEAMS[number % len(TEAMS)], standby=kind is Kind.STANDBY)
        loading, period, saving = (between(*span) * MINUTE for span in ((2, 25), (40, 120), (2, 15)))
        hours = 24 if kind is Kind.QUIET_SERVER else between(0.5, 9)
        work = Workload(job, kind, now, now + hours * HOUR, loading, period, saving)
        self.history.append(work)
        for place, node in enumerate(free[: self._random.randint(3, 4) if kind in _TRAINS else 1]):
            # Its memory outlasts it by a few minutes.
            node.work, node.first, node.free_at = work, place == 0, work.end + between(0, 4) * MINUTE
            if number % 7 == 0:
                node.events += [
                    Event(code=31, pci=address(0), count=5),
                    *(Event(code=45, pci=address(index), count=500) for index in range(GPUS)),
                ]

    def _metrics(self, work: Workload, now: float, elapsed: float) -> JobReport:
        working = now - work.start - work.loading
        if working < 0:
            return JobReport(work.job.id, {"steps": 0})
        step_time = self._random.uniform(1.8, 2.2) * (1 + math.exp(-working / (5 * MINUTE)))
        if not work.is_saving(now):
            work.steps += elapsed / step_time
        age = work.since_checkpoint(now)
        if working > work.period and age < elapsed:
            step_time += work.saving
        return JobReport(work.job.id, {"steps": int(work.steps), "step_time": step_time, "checkpoint_age": age})

    def _gpu(self, node: _Node, index: int, now: float) -> Gpu:
        work, model, between = node.work, node.model, self._random.uniform
        load = work.load(now, node.first and index == 0) if work else IDLE
        util, active, tensor = (min(1.0, part * between(0.92, 1.08)) for part in load)
        capped = active > 0.8
        memory = work.memory_share(now) * model.memory + between(0, 0.2) * GIB if work else model.reserved
        signals: Signals = {
            "util": util,
            "sm_active": active,
            "tensor_active": tensor,
            "memory_used": round(memory),
            "memory_total": model.memory,
            "temperature": min(99, round(33 + model.heat * active + between(-2, 2))),
            "power": min(model.power_limit, model.idle_power + 40 * util + model.power_limit * active),
            "power_limit": model.power_limit,
            "sm_clock": round(model.clock * (node.quality[index] if capped else 1)) if util else 345,
            "sm_clock_max": model.clock,
            "ecc_correctable": node.corrected,
            "ecc_uncorrectable": 0,
            "throttle_power_cap": capped,
            "pcie_replays": node.replays,
            "nvlink_errors": node.link_errors,
            "vendor_unhealthy": node.blip,
            **model.steady,
        }
        if "AMD" not in model.name:
            signals["throttle_thermal"] = signals["throttle_hardware"] = capped and self._random.random() < 0.02
            signals["fabric_waiting"] = signals["vendor_warning"] = node.blip
        jobs = [work.job] if work and now < work.end else []
        gpu = Gpu(f"GPU-{node.name}-{index}", index, address(index), model.name, signals=signals, jobs=jobs)
        if work and work.kind is Kind.MIG:
            # The driver gives no utilisation under MIG. The last slice stays free.
            del signals["util"]
            gpu.mig = [MigSlice(instance) for instance in range(SLICES)]
            gpu.jobs = [
                Job(f"{job.id}-{index}-{instance}", job.team, instance=instance)
                for job in jobs
                for instance in range(SLICES - 1)
            ]
        return gpu
