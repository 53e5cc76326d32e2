"""A simulated fleet and scheduler, for the demo. The same seed gives the same telemetry."""

import asyncio
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from healthguard.adapters.schedulers.base import Observer
from healthguard.core.options import RACK_LABEL
from healthguard.model.drains import DrainRequest, DrainStatus
from healthguard.model.findings import Action
from healthguard.model.report import Event, Gpu, Job, Report, Signals
from healthguard.model.scheduling import Intent, NodeView, Owner

GPUS = 8
RACK = 8
"""How many nodes a rack has."""
FANLESS = 22.0
THROTTLES_AT = 83
TEAMS = ("vision", "speech", "search")


def address(index: int) -> str:
    return f"0000:{0x18 + 0x20 * index:02x}:00"


@dataclass
class SimulatedNode:
    name: str
    job: Job | None
    boots: int = 1
    forced: dict[int, Signals] = field(default_factory=dict)
    """Values that take the place of a GPU's healthy ones."""
    errors_per_second: dict[int, float] = field(default_factory=dict)
    corrected: dict[int, float] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    heat: dict[int, float] = field(default_factory=dict)
    """For each GPU that has lost its fan, how many degrees it has gained so far."""

    def log_xid(self, index: int, code: int, text: str) -> None:
        line = f"NVRM: Xid (PCI:{address(index)}): {code}, {text}"
        self.events.append(Event("xid", code=code, pci=address(index), text=line))

    def reboot(self) -> None:
        self.boots += 1
        self.job = None
        for state in (self.forced, self.errors_per_second, self.corrected, self.heat):
            state.clear()


class SimulatedFleet:
    def __init__(self, size: int, seed: int = 1) -> None:
        self._random = random.Random(seed)
        self.nodes = {
            f"gpu{number:02d}": SimulatedNode(
                f"gpu{number:02d}", Job(str(4700 + number // 4), TEAMS[number // 4 % len(TEAMS)])
            )
            for number in range(1, size + 1)
        }

    def hang(self, job_id: str) -> None:
        """Makes a job hang: every rank waits in a collective operation, which looks busy."""
        spinning: Signals = {"util": 1, "sm_active": 0.02, "tensor_active": 0, "power": 130, "throttle_power_cap": 0}
        for node in self._holding(job_id):
            node.forced.update(dict.fromkeys(range(GPUS), spinning | {"temperature": 41}))

    def restart(self, job_id: str) -> None:
        for node in self._holding(job_id):
            node.forced.clear()

    def _holding(self, job_id: str) -> list[SimulatedNode]:
        return [node for node in self.nodes.values() if node.job and node.job.id == job_id]

    def reports(self, now: float, elapsed: float) -> list[Report]:
        reports = []
        for node in self.nodes.values():
            gpus = [self._gpu(node, index, elapsed) for index in range(GPUS)]
            events, node.events = node.events, []
            reports.append(Report(node.name, f"boot-{node.boots}", now, "simulation", gpus=gpus, events=events))
        return reports

    def _gpu(self, node: SimulatedNode, index: int, elapsed: float) -> Gpu:
        util = self._random.uniform(0.85, 1.0) if node.job else 0.0
        node.corrected[index] = node.corrected.get(index, 0) + node.errors_per_second.get(index, 0) * elapsed
        if index in node.heat:
            node.heat[index] += (FANLESS - node.heat[index]) * min(1, elapsed / 240)
        temperature = round(32 + 36 * util + self._random.uniform(-1, 1) + node.heat.get(index, 0))
        throttled = temperature >= THROTTLES_AT
        signals: Signals = {
            "util": round(util, 2),
            "sm_active": round(0.85 * util, 2),
            "tensor_active": round(0.5 * util, 2),
            "temperature": temperature,
            "sm_clock": (1230 if throttled else 1980 if node.job else 345) - 15 * self._random.randrange(3),
            "memory_used": (68 if node.job else 0) * 2**30,
            "memory_total": 80 * 2**30,
            "power": round(75 + 600 * util),
            "power_limit": 700,
            "ecc_correctable": int(node.corrected[index]),
            "ecc_uncorrectable": 0,
            "throttle_thermal": throttled,
            "throttle_power_brake": 0,
            "throttle_power_cap": util > 0.95,
        }
        return Gpu(
            f"GPU-{node.name}-{index}",
            index,
            address(index),
            "Simulated GPU",
            f"SIM{node.name[3:]}{index:02d}",
            signals=signals | node.forced.get(index, {}),
            jobs=[node.job] if node.job else [],
        )


class SimulatedScheduler:
    """Keeps our marks on its nodes as a real scheduler does, but runs no work."""

    def __init__(self, names: Sequence[str]) -> None:
        self.views = {
            name: NodeView(name=name, gpus=GPUS, labels={RACK_LABEL: f"rack-{place // RACK + 1}"})
            for place, name in enumerate(names)
        }
        self._observer: Observer | None = None

    async def watch(self, observer: Observer) -> None:
        self._observer = observer
        observer.synced(list(self.views.values()))
        await asyncio.Event().wait()

    async def apply(self, intents: Sequence[Intent]) -> dict[str, str]:
        assert self._observer
        for intent in intents:
            action = Action.CORDON if intent.action.out else intent.action
            view = replace(
                self.views[intent.node],
                action=action,
                stopped_by=Owner.US if action.out else Owner.NOBODY,
                reason=intent.reason if action.out else None,
                mark=intent.mark,
            )
            if view != self.views[intent.node]:
                self.views[intent.node] = view
                self._observer.changed(view)
        return {}

    async def empty(self, requests: Sequence[DrainRequest]) -> dict[str, DrainStatus]:
        return {request.node: DrainStatus() for request in requests}

    async def close(self) -> None:
        self._observer = None
