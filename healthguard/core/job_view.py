"""One job, put together for showing, with what stands out in it.

It compares the latest readings, so an outlier is a lead and not a verdict: rules, with their windows, give those.
"""

import re
from collections.abc import Iterator, Mapping
from statistics import median, median_high, median_low

import numpy as np

from healthguard.core.accounting.mfu import mfu
from healthguard.core.core import Core
from healthguard.core.explain import closest
from healthguard.core.fleet.subjects import GpuSlot, JobSlot, Node, Part, Subject, nodes_of
from healthguard.core.queries.status import gpu_status, listed_ports, rack_and_switch, standing_signals
from healthguard.model.errors import UserError
from healthguard.model.findings import Finding, Severity, state_of, weight
from healthguard.model.job_view import JobView, Outlier
from healthguard.model.report import Signals
from healthguard.model.signals import Scope
from healthguard.model.status import JobNode
from healthguard.model.text import one_line

SLOW_CLOCK, SLOW_ACTIVITY, SLOW_RANK = 0.9, 0.7, 1.25
"""Times the median."""
BUSY = 0.1
_MEDIANS = ("util", "sm_active", "tensor_active", "sm_clock", "power", "temperature", "memory_used")
_RANK_TIMES = ("step_time", "collective_latency")
_THROTTLES = {
    "throttle_thermal": "heat",
    "throttle_power_brake": "the power brake",
    "throttle_hardware": "a hardware slowdown",
    "throttle_power_cap": "the power cap",
}
_BROKEN = {
    Scope.GPU: ("lost", "missing", "reset_required", "remap_failed", "fabric_unhealthy", "nvlinks_down", "pcie_narrow"),
    Scope.PORT: ("down", "missing", "slow"),
}
_GPU_ERRORS = re.compile(r"\b(ecc_|remap|retired_|sram_|pcie_|nvlink_errors|nvlinks_|vendor_|reboot_required)")


def find_job(core: Core, wanted: str) -> JobSlot:
    """By its id, or else by a pod's or its own name, with or without the namespace. Raises UserError."""
    jobs = core.engine.fleet.jobs
    if wanted in jobs:
        return jobs[wanted]
    names: dict[str, set[str]] = {}
    for slot in jobs.values():
        pods = (job.pod for gpu in slot.gpus for job in gpu.jobs or () if job.id == slot.name)
        for name in filter(None, {slot.name, slot.job.name, *pods}):
            for spelling in (name, name.rpartition("/")[2]):
                names.setdefault(spelling, set()).add(slot.name)
    found, shown = sorted(names.get(wanted, ())), one_line(wanted, 100)
    if len(found) == 1:
        return jobs[found[0]]
    if found:
        raise UserError(f"'{shown}' fits {len(found)} jobs: {one_line(', '.join(found), 300)}")
    near = list(dict.fromkeys(job for name in closest(wanted, names) for job in sorted(names[name])))[:3]
    hint = f"; did you mean {one_line(' or '.join(near), 300)}?" if near else ""
    raise UserError(f"no job that holds a GPU is called '{shown}'{hint}")


def job_view(core: Core, slot: JobSlot, now: float) -> JobView:
    engine, job = core.engine, slot.job
    gpus = sorted(slot.gpus, key=lambda gpu: (gpu.node.key, gpu.record.identity.index or 0))
    nodes = sorted(nodes_of(slot), key=lambda node: node.key)
    ports = [port for node in nodes for port in node.ports.values()]
    values = standing_signals(engine, Scope.GPU, [gpu.row for gpu in gpus], now)
    port_values = standing_signals(engine, Scope.PORT, [port.row for port in ports], now)
    signals = standing_signals(engine, Scope.JOB, [slot.row], now)[slot.row]
    fresh = engine.staleness.fresh(np.array([node.row for node in nodes], np.intp), now)
    shown: dict[Node, JobNode] = {}
    for node, heard in zip(nodes, fresh, strict=True):
        state = state_of((case.finding for case in node.findings.values()), heard)
        listed = listed_ports(node, port_values)
        shown[node] = JobNode(
            node=node.name, state=state, **rack_and_switch(core.options.incidents, node), gpus=[], ports=listed
        )
    for gpu in gpus:
        shown[gpu.node].gpus.append(gpu_status(gpu, values[gpu.row]))
    readings = {gpu: _numbers(values[gpu.row]) for gpu in gpus}
    slow, compared = _slow_gpus(readings)
    erring = [_erring(core, gpu, values[gpu.row]) for gpu in gpus]
    erring += [_erring(core, port, port_values[port.row]) for port in ports]
    subjects: list[Subject] = [slot, *nodes, *gpus, *ports]
    findings = [case.finding for subject in subjects for case in engine.findings.of(subject)]
    columns = {name: [one[name] for one in readings.values() if name in one] for name in _MEDIANS}
    models, peaks = [gpu.record.identity.model for gpu in gpus], core.options.usage.peak_tflops
    ranks = {name: slot.ranks[name] for name in _RANK_TIMES if slot.ranks.get(name)}
    return JobView(
        id=job.id,
        name=job.name,
        user=job.user,
        team=job.team,
        time=now,
        age=signals.get("age") if job.started is None else max(0.0, now - job.started),
        signals=signals | {"gpus": len(gpus), "nodes": len(nodes)},
        mfu=mfu(signals.get("parameters"), signals.get("tokens_per_second"), models, peaks),
        ranks=ranks,
        medians={name: median(column) for name, column in columns.items() if column},
        compared=compared,
        outliers=[*slow, *_slow_ranks(ranks), *filter(None, erring)],
        findings=sorted(findings, key=weight, reverse=True),
        nodes=list(shown.values()),
    )


def _numbers(signals: Signals) -> dict[str, float]:
    return {name: value for name, value in signals.items() if value is not None}


def _slow_gpus(readings: Mapping[GpuSlot, dict[str, float]]) -> tuple[list[Outlier], bool]:
    """A GPU is compared with those of its model. A low clock comes first: the others wait for that GPU."""
    models: dict[str | None, list[GpuSlot]] = {}
    for gpu in readings:
        models.setdefault(gpu.record.identity.model, []).append(gpu)
    slow: dict[GpuSlot, tuple[int, float, str]] = {}
    compared = False
    for peers in models.values():
        use = [readings[gpu]["util"] for gpu in peers if "util" in readings[gpu]]
        for order, (name, share) in enumerate((("sm_clock", SLOW_CLOCK), ("sm_active", SLOW_ACTIVITY))):
            known = {gpu: readings[gpu][name] for gpu in peers if name in readings[gpu]}
            if len(known) < 2:
                continue
            compared, usual = True, median_high(known.values())
            # The clocks of idle GPUs wander.
            if usual < BUSY or (use and median_high(use) < BUSY):
                continue
            for gpu, value in known.items():
                if value < share * usual:
                    slow.setdefault(gpu, (order, value / usual, _lag(name, usual, readings[gpu])))
    ranked = sorted(slow, key=lambda gpu: slow[gpu][:2])
    return [
        Outlier(kind="slow_gpu", node=gpu.node.name, subject=gpu.name, text=f"{_label(gpu)}: {slow[gpu][2]}")
        for gpu in ranked
    ], compared


def _lag(name: str, usual: float, values: dict[str, float]) -> str:
    if name == "sm_clock":
        lag = f"clock {values[name]:.0f} MHz against the job's median of {usual:.0f} MHz"
    else:
        lag = f"SM activity {values[name]:.0%} against the job's median of {usual:.0%}"
    if reasons := [words for flag, words in _THROTTLES.items() if values.get(flag)]:
        return f"{lag}, throttled by {' and '.join(reasons)}"
    return f"{lag}, and idle" if values.get("util", 1) < BUSY else f"{lag}, with no throttle reason reported"


def _slow_ranks(ranks: Mapping[str, Mapping[str, float]]) -> Iterator[Outlier]:
    """Of a large job, the engine keeps only the slowest ranks."""
    for name, times in ranks.items():
        usual = median_low(times.values())
        against = f"against a median of {usual:.3g} s among the {len(times)} slowest"
        for rank, time in times.items():
            if time > SLOW_RANK * usual:
                text = f"rank {one_line(rank, 80)}: {name} {time:.3g} s {against}"
                yield Outlier(kind="slow_rank", node=None, subject=rank, text=text)


def _label(part: Part) -> str:
    return f"{part.node.name} {part.record.identity.label if isinstance(part, GpuSlot) else f'port {part.name}'}"


def _is_error(finding: Finding) -> bool:
    """Heat and waste are findings too, but no errors."""
    if finding.evidence.events:
        return True
    about_errors = finding.scope is Scope.PORT or _GPU_ERRORS.search(finding.evidence.condition or "")
    return bool(about_errors) and finding.severity is not Severity.INFO


def _erring(core: Core, part: Part, signals: Signals) -> Outlier | None:
    found = sorted((case.finding for case in core.engine.findings.of(part)), key=weight, reverse=True)
    causes = [finding.summary.partition(": ")[2] for finding in found if _is_error(finding)]
    causes = causes or [name.replace("_", " ") for name in _BROKEN[part.scope] if signals.get(name)]
    if not causes:
        return None
    return Outlier(
        kind="erring_gpu" if isinstance(part, GpuSlot) else "erring_port",
        node=part.node.name,
        subject=part.name,
        text=one_line(f"{_label(part)}: {'; '.join(causes)}"),
    )
