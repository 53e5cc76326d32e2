"""Puts together what is known against a node's hardware. A GPU is followed by its UUID, in this node and in others."""

from collections.abc import Iterable

from msgspec.structs import asdict, replace

from healthguard.catalogue import describe
from healthguard.core.core import Core
from healthguard.core.fleet.subjects import Node
from healthguard.core.queries.status import listed_gpus
from healthguard.model.evidence import GpuEvidence, LoggedEvent, MemoryEntry, NodeEvidence
from healthguard.model.findings import SCHEDULED_CHECK, Finding, GpuIdentity, Tally
from healthguard.model.hardware import MEMORY_SIGNALS, GpuPast
from healthguard.model.remediation import Remediation
from healthguard.model.report import Event, Signals
from healthguard.model.signals import Scope


def _uuids(node: Node) -> set[str]:
    """Of the GPUs that are, or were, in the node."""
    return {*node.by_uuid, *(swap.old.uuid for swap in node.record.replacements if swap.old.uuid)}


def other_homes(core: Core, node: Node) -> list[Node]:
    """The other nodes that have, or had, one of this node's GPUs."""
    uuids = _uuids(node)
    return [one for one in core.engine.fleet.nodes.values() if one is not node and not uuids.isdisjoint(_uuids(one))]


def gather(core: Core, node: Node, cleared: Iterable[Finding], now: float) -> NodeEvidence:
    """`cleared` may hold any findings. Only those about the node or its GPUs are used, and without their jobs."""
    uuids, others, record = _uuids(node), other_homes(core, node), node.record
    known = [*(case.finding for one in (node, *others) for case in one.findings.values()), *record.retired, *cleared]
    findings = [
        replace(finding, evidence=replace(finding.evidence, jobs=[]))
        for finding in {finding.id: finding for finding in known}.values()
        if finding.rule != SCHEDULED_CHECK and (finding.node == node.name or _uuid_of(finding) in uuids)
    ]

    def gpu(identity: GpuIdentity, vbios: str | None, state: str, since: float | None, values: Signals) -> GpuEvidence:
        uuid = identity.uuid
        homes = [one for one in others if uuid in _uuids(one)]
        points = [
            MemoryEntry(point.time, one.name, point.values)
            for one in (node, *homes)
            for point in one.record.pasts.get(identity.subject, GpuPast()).points
        ]
        names = {one.name for one in homes} | {
            one.node for one in findings if uuid and _uuid_of(one) == uuid and one.node
        }
        return GpuEvidence(
            **asdict(identity),
            vbios=vbios or record.pasts.get(identity.subject, GpuPast()).vbios,
            state=state,
            since=since,
            other_nodes=sorted(names - {node.name}),
            memory={name: int(value) for name in MEMORY_SIGNALS if (value := values.get(name)) is not None},
            memory_history=sorted(points, key=lambda point: point.time),
        )

    slots = list(dict.fromkeys([*listed_gpus(node), *node.gpus]))
    standing = core.engine.fleet.tables[Scope.GPU].standing([slot.row for slot in slots], now)
    gpus = [
        gpu(one.identity, one.vbios, "present" if one.missing is None else "missing", one.missing, values)
        for one, values in zip((slot.record for slot in slots), standing, strict=True)
    ]
    gone = {swap.old.subject: swap for swap in record.replacements if swap.old.uuid not in node.by_uuid}
    gpus += [gpu(swap.old, None, "replaced", swap.time, {}) for swap in gone.values()]
    remediations = core.remediation.records.remediations
    remediation = remediations.get(node.key, Remediation())
    elsewhere = [one for key, one in remediations.items() if key != node.key]
    attempts = [one for other in elsewhere for one in other.earlier + other.attempts if not uuids.isdisjoint(one.gpus)]
    past_faults = [one for other in elsewhere for one in other.past_faults if not uuids.isdisjoint(one.gpus)]
    return NodeEvidence(
        node=node.name,
        cluster=core.options.planner.cluster,
        time=now,
        versions=record.versions,
        lifecycle=core.remediation.progress(node, now),
        gpus=gpus,
        events=[_event(node, tally) for tally in sorted(record.recent, key=lambda tally: tally.first)],
        findings=sorted(findings, key=lambda finding: finding.opened),
        replacements=record.replacements,
        attempts=sorted(attempts + remediation.earlier + remediation.attempts, key=lambda attempt: attempt.started),
        past_faults=sorted(past_faults + remediation.past_faults, key=lambda past_fault: past_fault.time),
        log=remediation.log,
    )


def _uuid_of(finding: Finding) -> str | None:
    return finding.evidence.gpu.uuid if finding.evidence.gpu else None


def _event(node: Node, tally: Tally) -> LoggedEvent:
    swaps = [swap for swap in node.record.replacements if swap.old.pci == tally.pci and swap.time > tally.first]
    if swaps:
        uuid = swaps[0].old.uuid if swaps[0].time > tally.last else None
    else:
        uuid = next((gpu.record.identity.uuid for gpu in node.gpus if gpu.record.identity.pci == tally.pci), None)
    meaning = describe(Event(tally.kind, code=tally.code, text=tally.text))
    return LoggedEvent(**asdict(tally), meaning=meaning, uuid=uuid if tally.pci else None)
