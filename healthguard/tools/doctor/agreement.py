"""Values on which two sources disagree.

Sources read a GPU at different moments, up to a minute or more apart. So a value that moves counts only when most of
the GPUs that both sources show differ widely in one direction, as a wrong unit or a stuck exporter makes them.
A temperature also counts on one GPU, if it is further apart than a change of load explains.
"""

import math
from collections import Counter
from itertools import combinations
from typing import NamedTuple

from healthguard.model.checkup import DoctorProblem, Level
from healthguard.model.signals import Scope, Signal, Unit
from healthguard.tools.doctor.names import gpus_by_source, same_gpus
from healthguard.tools.doctor.snapshot import FleetSnapshot


class _Tolerance(NamedTuple):
    """Two values differ when they are further apart than both of these."""

    amount: float
    share: float = 0.0
    moves: bool = False
    severity: Level = Level.WARNING
    sure: float = math.inf
    """A value that moves does not move this far between two readings, so one GPU is enough."""


_BY_NAME = {
    **dict.fromkeys(("memory_total", "power_limit", "sm_clock_max"), _Tolerance(0, 0.05)),
    **dict.fromkeys(("pcie_width_max", "remapped_rows", "retired_pages", "ecc_uncorrectable"), _Tolerance(0)),
    **dict.fromkeys(
        ("remap_pending", "remap_failed", "sram_threshold_exceeded", "reset_required", "reboot_required"), _Tolerance(0)
    ),
}
_BY_NAME |= dict.fromkeys(("lost", "vendor_unhealthy", "fabric_unhealthy", "throttle_power_brake"), _Tolerance(0))
_BY_NAME |= dict.fromkeys(("repair_pending", "memory_unrepairable"), _Tolerance(0))
_BY_UNIT = {
    Unit.COUNTER: _Tolerance(1000, 0.5),
    Unit.CELSIUS: _Tolerance(20, moves=True, sure=30),
    # A training job's GPUs all pause together, so even a wide difference in these can be innocent.
    Unit.RATIO: _Tolerance(0.5, moves=True, severity=Level.NOTE),
    Unit.FLAG: _Tolerance(0, moves=True, severity=Level.NOTE),
}
_OTHERWISE = _Tolerance(0, 0.9, moves=True, severity=Level.NOTE)


def _tolerance(signal: Signal) -> _Tolerance:
    return _BY_NAME.get(signal.name) or _BY_UNIT.get(signal.unit, _OTHERWISE)


def check_agreement(snapshot: FleetSnapshot) -> list[DoctorProblem]:
    signals = {signal.name: (signal, _tolerance(signal)) for signal in snapshot.policy.registry.of(Scope.GPU)}
    compared = Counter[tuple[str, str, str]]()
    apart: dict[tuple[str, str, str], list[tuple[str, bool, str]]] = {}
    sure: set[tuple[str, str, str]] = set()
    for node, heard in snapshot.heard.items():
        for (one, ours), (other, theirs) in combinations(gpus_by_source(heard).items(), 2):
            for gpu, twin in same_gpus(ours, theirs):
                for name in gpu.signals.keys() & twin.signals.keys() & signals.keys():
                    (signal, tolerance), first, second = signals[name], gpu.signals[name], twin.signals[name]
                    if first is None or second is None or not (signal.accepts(first) and signal.accepts(second)):
                        continue
                    # An exporter works these out from the slices, which need not fill the GPU.
                    if signal.unit in (Unit.BYTES, Unit.RATIO) and (gpu.mig is not None or twin.mig is not None):
                        continue
                    compared[name, one, other] += 1
                    if abs(first - second) > max(tolerance.amount, tolerance.share * max(first, second)):
                        label = gpu.index if gpu.index is not None else gpu.uuid or gpu.pci
                        detail = f"{node.name} GPU {label}: {first:.12g} against {second:.12g}"
                        apart.setdefault((name, one, other), []).append((node.name, first > second, detail))
                        if abs(first - second) > tolerance.sure:
                            sure.add((name, one, other))
    problems = []
    for (name, one, other), cases in sorted(apart.items()):
        tolerance, total = signals[name][1], compared[name, one, other]
        one_way = max(Counter(higher for _, higher, _ in cases).values())
        if not tolerance.moves or (name, one, other) in sure or (one_way > 1 and 2 * one_way > total):
            summary = f"{one} and {other} disagree on {name} for {len(cases)} of {total} GPUs"
            fix = "if a second run agrees, compare with nvidia-smi there: an exporter may be stuck, or in another unit"
            nodes, details = tuple(sorted({case[0] for case in cases})), tuple(sorted(case[2] for case in cases))
            problems.append(DoctorProblem(tolerance.severity, "values.disagree", summary, fix, nodes, details=details))
    return problems
