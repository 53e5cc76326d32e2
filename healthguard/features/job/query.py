"""Describes one job, and finds the GPUs, ranks and ports that stand out in it.

It compares only the latest values, so an outlier is a hint and no proof. Rules, which have windows, give the verdicts.
"""

import re
from collections.abc import Iterator, Mapping
from statistics import median, median_high, median_low
from typing import NamedTuple

from healthguard.core.queries import Queries
from healthguard.core.queries.values import JobInfo
from healthguard.features.job.schema import JobView, Outlier
from healthguard.features.lookup import MAX_SUGGESTIONS, similar_names
from healthguard.features.usage.mfu import mfu
from healthguard.model.errors import UserError
from healthguard.model.findings import Finding, GpuIdentity, Severity, weight
from healthguard.model.report import storable_text
from healthguard.model.signals import Scope
from healthguard.model.text import one_line

SLOW_CLOCK, SLOW_ACTIVITY, SLOW_RANK = 0.9, 0.7, 1.25
"""A GPU is slow below, and a rank above, these multiples of the median."""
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


class _Device(NamedTuple):
    node: str
    scope: Scope
    subject: str
    label: str
    model: str | None
    values: dict[str, float]


def job_view(queries: Queries, name: str, now: float, peak_tflops: Mapping[str, float] | None = None) -> JobView:
    """`name` is the job's id, or its own or a pod's name, with or without the namespace. Raises UserError."""
    found = queries.job(name, now) or queries.job(_job_id(queries, name), now)
    assert found
    job, signals = found.job, found.signals
    gpus, ports = _devices(found)
    slow, compared = _slow_gpus(gpus)
    by_subject: dict[tuple[str | None, Scope, str], list[Finding]] = {}
    for one in found.findings:
        by_subject.setdefault((one.subject.node, one.subject.scope, one.subject.name), []).append(one.finding)
    erring = [_erring(one, by_subject.get((one.node, one.scope, one.subject), [])) for one in gpus + ports]
    columns = {name: [gpu.values[name] for gpu in gpus if name in gpu.values] for name in _MEDIANS}
    ranks = {name: found.ranks[name] for name in _RANK_TIMES if found.ranks.get(name)}
    return JobView(
        id=job.id,
        name=job.name,
        user=job.user,
        team=job.team,
        time=now,
        age=signals.get("age") if job.started is None else max(0.0, now - job.started),
        signals=signals | {"gpus": len(gpus), "nodes": len(found.nodes)},
        mfu=mfu(signals.get("parameters"), signals.get("tokens_per_second"), [gpu.model for gpu in gpus], peak_tflops),
        ranks=ranks,
        medians={name: median(column) for name, column in columns.items() if column},
        compared=compared,
        outliers=[*slow, *_slow_ranks(ranks), *filter(None, erring)],
        findings=sorted((one.finding for one in found.findings), key=weight, reverse=True),
        nodes=found.nodes,
    )


def _job_id(queries: Queries, wanted: str) -> str:
    ids: dict[str, set[str]] = {}
    for job_id, names in queries.job_names().items():
        for name in names:
            for spelling in (name, name.rpartition("/")[2]):
                ids.setdefault(spelling, set()).add(job_id)
    found, shown = sorted(ids.get(wanted) or ids.get(storable_text(wanted), set())), one_line(wanted, 100)
    if not found:
        # A second scheduler's name goes before the id, and the two are shortened together.
        prefixes = {job_id.partition(":")[0] for jobs in ids.values() for job_id in jobs if ":" in job_id}
        found = sorted({job for prefix in prefixes for job in ids.get(storable_text(f"{prefix}:{wanted}"), ())})
    if len(found) == 1:
        return found[0]
    if found:
        raise UserError(f"'{shown}' fits {len(found)} jobs: {one_line(', '.join(found), 300)}")
    similar = list(dict.fromkeys(job for name in similar_names(wanted, ids) for job in sorted(ids[name])))
    hint = f"; did you mean {one_line(' or '.join(similar[:MAX_SUGGESTIONS]), 300)}?" if similar else ""
    raise UserError(f"no job that holds a GPU is called '{shown}'{hint}")


def _devices(job: JobInfo) -> tuple[list[_Device], list[_Device]]:
    """The job's GPUs, and its nodes' ports."""
    gpus, ports = [], []
    for node in job.nodes:
        for gpu in node.gpus:
            identity = GpuIdentity(gpu.uuid, gpu.index, gpu.pci)
            label = f"{node.node} {identity.label}"
            gpus.append(_Device(node.node, Scope.GPU, identity.subject, label, gpu.model, _known(gpu.signals)))
        for port in node.ports:
            label = f"{node.node} port {port.name}"
            ports.append(_Device(node.node, Scope.PORT, port.name, label, port.model, _known(port.signals)))
    return gpus, ports


def _known(signals: Mapping[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in signals.items() if value is not None}


def _slow_gpus(gpus: list[_Device]) -> tuple[list[Outlier], bool]:
    """Returns the slow GPUs, and whether any could be compared. A GPU is compared with those of its model.

    Those with a low clock come first, because the other GPUs wait for them and so look inactive.
    """
    by_model: dict[str | None, list[_Device]] = {}
    for gpu in gpus:
        by_model.setdefault(gpu.model, []).append(gpu)
    slow: dict[tuple[str, str], tuple[int, float, Outlier]] = {}
    compared = False
    for peers in by_model.values():
        utils = [gpu.values["util"] for gpu in peers if "util" in gpu.values]
        for order, (name, share) in enumerate((("sm_clock", SLOW_CLOCK), ("sm_active", SLOW_ACTIVITY))):
            known = [gpu for gpu in peers if name in gpu.values]
            if len(known) < 2:
                continue
            compared, usual = True, median_high(gpu.values[name] for gpu in known)
            # The clocks of idle GPUs vary, and that is no fault.
            if usual < BUSY or (utils and median_high(utils) < BUSY):
                continue
            for gpu in (gpu for gpu in known if gpu.values[name] < share * usual):
                text = f"{gpu.label}: {_lag(name, usual, gpu.values)}"
                outlier = Outlier(kind="slow_gpu", node=gpu.node, subject=gpu.subject, text=text)
                slow.setdefault((gpu.node, gpu.subject), (order, gpu.values[name] / usual, outlier))
    return [outlier for _, _, outlier in sorted(slow.values(), key=lambda one: one[:2])], compared


def _lag(name: str, usual: float, values: dict[str, float]) -> str:
    if name == "sm_clock":
        lag = f"clock {values[name]:.0f} MHz against the job's median of {usual:.0f} MHz"
    else:
        lag = f"SM activity {values[name]:.0%} against the job's median of {usual:.0%}"
    if reasons := [words for flag, words in _THROTTLES.items() if values.get(flag)]:
        return f"{lag}, throttled by {' and '.join(reasons)}"
    return f"{lag}, and idle" if values.get("util", 1) < BUSY else f"{lag}, with no throttle reason reported"


def _slow_ranks(ranks: Mapping[str, Mapping[str, float]]) -> Iterator[Outlier]:
    """The core keeps only the slowest ranks of a large job, so the median is of those."""
    for name, times in ranks.items():
        usual = median_low(times.values())
        against = f"against a median of {usual:.3g} s among the {len(times)} slowest"
        for rank, time in times.items():
            if time > SLOW_RANK * usual:
                text = f"rank {one_line(rank, 80)}: {name} {time:.3g} s {against}"
                yield Outlier(kind="slow_rank", node=None, subject=rank, text=text)


def _is_error(finding: Finding) -> bool:
    """Findings about heat or idle GPUs do not count as errors."""
    if finding.evidence.events:
        return True
    about_errors = finding.scope is Scope.PORT or _GPU_ERRORS.search(finding.evidence.condition or "")
    return bool(about_errors) and finding.severity is not Severity.INFO


def _erring(device: _Device, findings: list[Finding]) -> Outlier | None:
    errors = [one.summary.partition(": ")[2] for one in sorted(findings, key=weight, reverse=True) if _is_error(one)]
    errors = errors or [name.replace("_", " ") for name in _BROKEN[device.scope] if device.values.get(name)]
    if not errors:
        return None
    return Outlier(
        kind="erring_gpu" if device.scope is Scope.GPU else "erring_port",
        node=device.node,
        subject=device.subject,
        text=one_line(f"{device.label}: {'; '.join(errors)}"),
    )
