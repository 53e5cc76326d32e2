"""The state of nodes, put together for showing."""

from typing import TYPE_CHECKING, Any

import numpy as np

from healthguard.core.fleet.subjects import GpuSlot, Node, nodes_of
from healthguard.core.planner.outcome import describe
from healthguard.core.rules.engine import RuleEngine
from healthguard.model.findings import HOLD, Action, Finding, state_of, weight
from healthguard.model.report import Port, Signals
from healthguard.model.selector import Facts
from healthguard.model.signals import DERIVED, Scope
from healthguard.model.status import GpuStatus, InScheduler, PlacedNode
from healthguard.model.text import one_line

if TYPE_CHECKING:  # `check` needs only the engine.
    from healthguard.core.core import Core


def standing_signals(
    engine: RuleEngine, scope: Scope, rows: list[int], now: float, wanted: bool = True
) -> dict[int, Signals]:
    found = engine.fleet.tables[scope].standing(rows, now) if wanted else [{} for _ in rows]
    for signals in found if wanted else ():
        # A derived signal shows only while it is set, so that it never passes for a reading.
        for name in DERIVED[scope]:
            if signals.get(name) == 0:
                del signals[name]
    return dict(zip(rows, found, strict=True))


def listed_gpus(node: Node) -> list[GpuSlot]:
    listed = (gpu for gpu in node.gpus if gpu.record.listed)
    return sorted(listed, key=lambda gpu: (gpu.record.identity.index is None, gpu.record.identity.index or 0))


def listed_ports(node: Node, signals: dict[int, Signals]) -> list[Port]:
    return [
        Port(port.name, signals[port.row], port.record.model, port.record.link_layer, port.record.firmware)
        for port in node.ports.values()
    ]


def gpu_status(gpu: GpuSlot, signals: Signals, detail: bool = False, fresh: bool = False) -> GpuStatus:
    record, known = gpu.record, gpu.record.identity
    return GpuStatus(
        uuid=known.uuid,
        index=known.index,
        pci=known.pci,
        model=known.model,
        serial=known.serial,
        signals=signals,
        jobs=gpu.jobs,
        minor=record.minor,
        vbios=record.vbios,
        mig=gpu.mig if detail else None,
        processes=gpu.processes if detail and fresh and record.missing is None else None,
        nvlink_peers=None if record.nvlink_peers is None else list(record.nvlink_peers),
        nic=record.nic,
    )


def place_of(core: "Core", node: Node) -> dict[str, Any]:
    """The fields `rack` and `switch`."""
    terms, facts = core.options.incidents, node.facts or Facts(node.name)
    return {"rack": next(iter(terms.racks.of(facts)), None), "switch": ",".join(terms.switches.of(facts)) or None}


def _add_pending_of_jobs(engine: RuleEngine, nodes: list[Node], pending: dict[str, list[Finding]], now: float) -> None:
    """A job's pending finding shows on each of its nodes."""
    rows = {engine.fleet.jobs[job.id].row for node in nodes for gpu in node.gpus for job in gpu.jobs or ()}
    for change in engine.fleet.conditions[Scope.JOB].pending(np.array(sorted(rows), np.intp), now):
        finding = engine.draft(change, now)
        for node in nodes_of(engine.fleet.subjects[Scope.JOB][change.row]):
            pending.setdefault(node.key, []).append(finding)


def node_fields(engine: RuleEngine, nodes: list[Node], now: float, detail: bool) -> list[dict[str, Any]]:
    """The fields of a `NodeStatus` for each node. Without `detail`, signals and pending findings are left out."""
    rows = {
        Scope.NODE: [node.row for node in nodes],
        Scope.GPU: [gpu.row for node in nodes for gpu in node.gpus],
        Scope.PORT: [port.row for node in nodes for port in node.ports.values()],
    }
    signals = {scope: standing_signals(engine, scope, rows[scope], now, detail) for scope in rows}
    pending: dict[str, list[Finding]] = {}
    for scope in rows if detail else ():
        for change in engine.fleet.conditions[scope].pending(np.array(rows[scope], np.intp), now):
            node = nodes_of(engine.fleet.subjects[scope][change.row])[0]
            pending.setdefault(node.key, []).append(engine.draft(change, now))
    if detail:
        _add_pending_of_jobs(engine, nodes, pending, now)
    fields = []
    for node, fresh in zip(nodes, engine.staleness.fresh(np.array(rows[Scope.NODE], np.intp), now), strict=True):
        findings = sorted((case.finding for case in node.findings.values()), key=weight, reverse=True)
        fields.append(
            {
                "node": node.name,
                "state": state_of(findings, fresh),
                "boot_id": node.record.boots.current(),
                "time": node.reported,
                "source": node.source,
                "versions": node.record.versions,
                "signals": {name: value for name, value in signals[Scope.NODE][node.row].items() if name != "silent"},
                "notes": {one_line(name): one_line(note) for name, note in node.notes.items()},
                "ports": listed_ports(node, signals[Scope.PORT]),
                "gpus": [gpu_status(gpu, signals[Scope.GPU][gpu.row], detail, fresh) for gpu in listed_gpus(node)],
                "events": node.record.recent,
                "findings": findings,
                "pending": pending.get(node.key, []),
            }
        )
    return fields


def visible(core: "Core") -> list[Node]:
    return [node for _, node in sorted(core.engine.fleet.nodes.items()) if node.present]


def placed(core: "Core", nodes: list[Node], now: float, detail: bool) -> list[PlacedNode]:
    planner, result = core.planner, []
    for node, fields in zip(nodes, node_fields(core.engine, nodes, now, detail), strict=True):
        plan = planner.plans.get(node.key)
        views = planner.views.get(node.key, {})
        result.append(
            PlacedNode(
                **fields,
                **place_of(core, node),
                managed=bool(node.record.schedulers),
                action=plan.action if plan else Action.NONE,
                since=plan.since if plan else None,
                over_limit=bool(plan and plan.over_limit),
                outcome=describe(planner, node),
                lifecycle=core.remediation.progress(node, now),
                hold=node.record.hold if core.engine.findings.get(HOLD, node) else None,
                silence=node.record.silence,
                maintenance=node.record.maintenance or next(iter(node.record.scheduler_maintenance.values()), None),
                schedulers={
                    scheduler: InScheduler(view.name, view.action, view.stopped_by, view.reason)
                    for scheduler, view in views.items()
                },
            )
        )
    return result
