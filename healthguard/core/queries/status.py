"""Builds the values that `Queries` returns from the core's live nodes, devices and jobs."""

import math
from collections import Counter
from copy import copy
from typing import Any

import numpy as np

from healthguard.core.fleet.subjects import SUBJECT_TYPES, ActiveFinding, GpuSubject, JobSubject, Node, Subject
from healthguard.core.options import IncidentOptions
from healthguard.core.queries.values import JobInfo, OpenFinding, SubjectInfo, copy_of
from healthguard.core.rules.engine import RuleEngine
from healthguard.model.findings import Finding, State, state_of, weight
from healthguard.model.hardware import GpuEntry, Hardware, PortEntry
from healthguard.model.report import Port, Signals
from healthguard.model.selector import Facts
from healthguard.model.signals import DERIVED, Scope, is_measured
from healthguard.model.status import GpuStatus, JobNode
from healthguard.model.text import one_line


def freshness(engine: RuleEngine, nodes: list[Node], now: float) -> list[bool]:
    return engine.staleness.fresh(np.array([node.row for node in nodes], np.intp), now)


def subject_info(subject: Subject) -> SubjectInfo:
    gpu = subject.record if isinstance(subject, GpuSubject) else None
    return SubjectInfo(
        scope=subject.scope,
        name=subject.name,
        label=gpu.identity.label if gpu else subject.name,
        node=subject.node.name if subject.node else None,
        row=subject.row,
        listed=gpu.listed if gpu else True,
    )


def open_finding(active: ActiveFinding, healthy_since: float | None = None) -> OpenFinding:
    finding, subject = copy_of(active.finding), subject_info(active.subject)
    return OpenFinding(finding=finding, rule=active.rule, subject=subject, healthy_since=healthy_since)


def standing_signals(
    engine: RuleEngine, scope: Scope, rows: list[int], now: float, wanted: bool = True
) -> dict[int, Signals]:
    found = engine.fleet.tables[scope].current(rows, now) if wanted else [{} for _ in rows]
    for signals in found if wanted else ():
        # A derived signal that is 0 is left out, so that nobody takes it for a measured value.
        for name in DERIVED[scope]:
            if signals.get(name) == 0:
                del signals[name]
    return dict(zip(rows, found, strict=True))


def listed_gpus(node: Node) -> list[GpuSubject]:
    listed = [gpu for gpu in node.gpus if gpu.record.listed]
    return sorted(listed, key=lambda gpu: math.inf if (index := gpu.record.identity.index) is None else index)


def listed_ports(node: Node, signals: dict[int, Signals]) -> list[Port]:
    return [
        Port(port.name, signals[port.row], port.record.model, port.record.link_layer, port.record.firmware)
        for port in node.ports.values()
    ]


def gpu_status(gpu: GpuSubject, signals: Signals, detail: bool = False, fresh: bool = False) -> GpuStatus:
    record, known = gpu.record, gpu.record.identity
    return GpuStatus(
        uuid=known.uuid,
        index=known.index,
        pci=known.pci,
        model=known.model,
        serial=known.serial,
        signals=signals,
        jobs=None if gpu.jobs is None else list(gpu.jobs),
        minor=record.minor,
        vbios=record.vbios,
        mig=list(gpu.mig) if detail and gpu.mig is not None else None,
        processes=gpu.processes if detail and fresh and record.missing is None else None,
        nvlink_peers=None if record.nvlink_peers is None else list(record.nvlink_peers),
        nic=record.nic,
    )


def rack_of(options: IncidentOptions, node: Node) -> str | None:
    """The first of its racks, if it is in several."""
    return next(iter(options.racks.of(node.facts or Facts(node.name))), None)


def rack_and_switch(options: IncidentOptions, node: Node) -> dict[str, Any]:
    switches = options.switches.of(node.facts or Facts(node.name))
    return {"rack": rack_of(options, node), "switch": ",".join(switches) or None}


def _pending(engine: RuleEngine, nodes: list[Node], now: float) -> dict[str, list[Finding]]:
    """By node key. The finding of a subject that spans nodes is listed under each of them."""
    pending: dict[str, list[Finding]] = {}
    for scope, kind in SUBJECT_TYPES.items():
        rows = dict.fromkeys(subject.row for node in nodes for subject in kind.on_node(engine.fleet, node))
        for change in engine.conditions[scope].pending(np.array(list(rows), np.intp), now):
            finding = copy_of(engine.draft(change, now))
            for node in engine.fleet.subjects[scope][change.row].related_nodes():
                pending.setdefault(node.key, []).append(finding)
    return pending


def _shown(signals: Signals, computed: set[str]) -> Signals:
    """What the core computes for every node is no reading. The GPU counts are shown when the node is short of GPUs."""
    if (signals.get("gpu_count") or 0) < (signals.get("gpu_count_expected") or 0):
        computed = computed - {"gpu_count", "gpu_count_expected"}
    return {name: value for name, value in signals.items() if name not in computed}


def node_fields(engine: RuleEngine, nodes: list[Node], now: float, detail: bool) -> list[dict[str, Any]]:
    """The fields of a `NodeStatus` for each node. Without `detail`, signals and pending findings are left out."""
    rows = {
        Scope.NODE: [node.row for node in nodes],
        Scope.GPU: [gpu.row for node in nodes for gpu in node.gpus],
        Scope.PORT: [port.row for node in nodes for port in node.ports.values()],
    }
    signals = {scope: standing_signals(engine, scope, rows[scope], now, detail) for scope in rows}
    pending = _pending(engine, nodes, now) if detail else {}
    computed = {signal.name for signal in engine.policy.registry.of(Scope.NODE) if not is_measured(signal)}
    computed -= DERIVED[Scope.NODE]
    fields = []
    for node, fresh in zip(nodes, freshness(engine, nodes, now), strict=True):
        findings = sorted((copy_of(active.finding) for active in node.findings.values()), key=weight, reverse=True)
        fields.append(
            {
                "node": node.name,
                "state": state_of(findings, fresh),
                "boot_id": node.record.boots.current(),
                "time": node.reported,
                "source": node.source,
                "versions": dict(node.record.versions),
                "signals": _shown(signals[Scope.NODE][node.row], computed),
                "notes": {one_line(name): one_line(note) for name, note in node.notes.items()},
                "ports": listed_ports(node, signals[Scope.PORT]),
                "gpus": [gpu_status(gpu, signals[Scope.GPU][gpu.row], detail, fresh) for gpu in listed_gpus(node)],
                "events": [copy(tally) for tally in node.record.recent],
                "findings": findings,
                "pending": pending.get(node.key, []),
            }
        )
    return fields


def hardware(node: Node, unlisted: bool) -> Hardware:
    slots = list(dict.fromkeys([*listed_gpus(node), *node.gpus])) if unlisted else listed_gpus(node)
    gpus = [
        GpuEntry(
            index=gpu.identity.index,
            uuid=gpu.identity.uuid,
            pci=gpu.identity.pci,
            model=gpu.identity.model,
            serial=gpu.identity.serial,
            minor=gpu.minor,
            vbios=gpu.vbios,
            mig_slices=gpu.slices,
            missing_since=gpu.missing,
        )
        for gpu in [slot.record for slot in slots]
    ]
    ports = [
        PortEntry(
            name=port.name,
            model=port.model,
            link_layer=port.link_layer,
            best_speed=speed.best if (speed := port.baselines.get("slow")) else None,
            missing_since=port.missing,
        )
        for port in [node.ports[name].record for name in sorted(node.ports)]
    ]
    versions, replacements = dict(node.record.versions), list(node.record.replacements)
    return Hardware(node=node.name, versions=versions, gpus=gpus, ports=ports, replacements=replacements)


def job_info(engine: RuleEngine, options: IncidentOptions, slot: JobSubject, now: float) -> JobInfo:
    gpus = sorted(slot.gpus, key=lambda gpu: (gpu.node.key, gpu.record.identity.index or 0))
    nodes = sorted(slot.related_nodes(), key=lambda node: node.key)
    ports = [port for node in nodes for port in node.ports.values()]
    gpu_signals = standing_signals(engine, Scope.GPU, [gpu.row for gpu in gpus], now)
    port_signals = standing_signals(engine, Scope.PORT, [port.row for port in ports], now)
    shown: dict[Node, JobNode] = {}
    for node, fresh in zip(nodes, freshness(engine, nodes, now), strict=True):
        state = state_of((active.finding for active in node.findings.values()), fresh)
        listed = listed_ports(node, port_signals)
        shown[node] = JobNode(node=node.name, state=state, **rack_and_switch(options, node), gpus=[], ports=listed)
    for gpu in gpus:
        shown[gpu.node].gpus.append(gpu_status(gpu, gpu_signals[gpu.row]))
    subjects: list[Subject] = [slot, *nodes, *gpus, *ports]
    return JobInfo(
        job=slot.job,
        signals=standing_signals(engine, Scope.JOB, [slot.row], now)[slot.row],
        ranks={name: dict(values) for name, values in slot.ranks.items()},
        nodes=list(shown.values()),
        findings=[open_finding(active) for subject in subjects for active in engine.findings.of(subject)],
    )


def count_states(engine: RuleEngine, now: float) -> tuple[Counter[State], Counter[State]]:
    """How many nodes, and how many GPUs, are in each state. A GPU counts as fresh if its node is.

    Every scrape calls this, so it first counts all as healthy or unknown, and then corrects for nodes with findings.
    """
    present = [node for node in engine.fleet.nodes.values() if node.present]
    fresh = freshness(engine, present, now)
    heard, sizes = np.array(fresh, np.bool_), np.array([len(node.gpus) for node in present], np.intp)
    nodes = Counter({State.HEALTHY: int(heard.sum()), State.UNKNOWN: int((~heard).sum())})
    gpus = Counter({State.HEALTHY: int(sizes[heard].sum()), State.UNKNOWN: int(sizes[~heard].sum())})
    for node, is_fresh in zip(present, fresh, strict=True):
        if not node.findings:
            continue
        counted_as = State.HEALTHY if is_fresh else State.UNKNOWN
        nodes[counted_as] -= 1
        nodes[state_of((active.finding for active in node.findings.values()), is_fresh)] += 1
        by_gpu: dict[int, list[Finding]] = {}
        for active in node.findings.values():
            if isinstance(active.subject, GpuSubject):
                by_gpu.setdefault(active.subject.row, []).append(active.finding)
        for findings in by_gpu.values():
            gpus[counted_as] -= 1
            gpus[state_of(findings, is_fresh)] += 1
    return nodes, gpus
