"""Collects the evidence against a node's hardware. A GPU is followed by its UUID, also into other nodes."""

from collections.abc import Iterable

from msgspec.structs import asdict, replace

from healthguard.catalogue import describe
from healthguard.core.core import Core
from healthguard.core.queries import Queries
from healthguard.features.evidence.schema import GpuEvidence, LoggedEvent, MemoryEntry, NodeEvidence
from healthguard.model.findings import SCHEDULED_CHECK, Finding, GpuIdentity, Tally
from healthguard.model.hardware import MEMORY_SIGNALS, GpuPast, Hardware
from healthguard.model.report import Event
from healthguard.model.signals import Scope


def _uuids(hardware: Hardware) -> set[str]:
    """The UUIDs of the GPUs that are in the node, or were until they were replaced."""
    return set(filter(None, [gpu.uuid for gpu in hardware.gpus] + [one.old.uuid for one in hardware.replacements]))


def other_nodes(queries: Queries, key: str) -> list[str]:
    """The keys of the other nodes that have, or had, one of this node's GPUs."""
    return [other for other in queries.nodes_with_gpus(_uuids(queries.hardware(key, unlisted=True))) if other != key]


def gather_evidence(core: Core, key: str, cleared: Iterable[Finding], now: float) -> NodeEvidence:
    """`cleared` may hold any findings. Only those about the node or its GPUs are used, and without their jobs."""
    queries = core.queries
    keys = [key, *other_nodes(queries, key)]
    nodes = [(queries.hardware(one, unlisted=True), queries.history(one)) for one in keys]
    hardware, history = nodes[0]
    uuids = _uuids(hardware)

    def was_elsewhere(named: Iterable[str | None], time: float) -> bool:
        """What another node says of a GPU while that is in this node is no evidence."""
        return any(uuid in uuids and not queries.reports.had_gpu(key, uuid, time) for uuid in named)

    known = [*(one.finding for other in keys for one in queries.findings(other)), *history.retired, *cleared]
    findings = [
        replace(finding, evidence=replace(finding.evidence, jobs=[]))
        for finding in {finding.id: finding for finding in known}.values()
        if finding.rule != SCHEDULED_CHECK
        and (finding.node == hardware.node or was_elsewhere([_uuid_of(finding)], finding.opened))
    ]
    signals = {one.name: queries.signals(one, now) for one in queries.subjects(key) if one.scope is Scope.GPU}

    def gpu_evidence(gpu: GpuIdentity, vbios: str | None, state: str, since: float | None) -> GpuEvidence:
        hosts = [nodes[0], *(node for node in nodes[1:] if gpu.uuid in _uuids(node[0]))]
        points = [
            MemoryEntry(point.time, host.node, point.values)
            for host, past in hosts
            for point in past.gpus.get(gpu.subject, GpuPast()).points
            if host is hardware or was_elsewhere([gpu.uuid], point.time)
        ]
        names = {host.node for host, _ in hosts}
        names |= {one.node for one in findings if gpu.uuid and _uuid_of(one) == gpu.uuid and one.node}
        values = {} if state == "replaced" else signals[gpu.subject]
        return GpuEvidence(
            **asdict(gpu),
            vbios=vbios or history.gpus.get(gpu.subject, GpuPast()).vbios,
            state=state,
            since=since,
            other_nodes=sorted(names - {hardware.node}),
            memory={name: int(value) for name in MEMORY_SIGNALS if (value := values.get(name)) is not None},
            memory_history=sorted(points, key=lambda point: point.time),
        )

    gpus = [
        gpu_evidence(one.identity, one.vbios, "present" if one.missing_since is None else "missing", one.missing_since)
        for one in hardware.gpus
    ]
    current = {gpu.uuid for gpu in hardware.gpus if gpu.uuid}
    replaced = {one.old.subject: one for one in hardware.replacements if one.old.uuid not in current}
    gpus += [gpu_evidence(one.old, None, "replaced", one.time) for one in replaced.values()]
    remediation = queries.remediation(key)
    elsewhere = [one for other, one in queries.remediations_of_gpus(uuids).items() if other != key]
    attempts = [
        one
        for other in elsewhere
        for one in other.earlier_attempts + other.attempts
        if was_elsewhere(one.gpus, one.started)
    ]
    past_faults = [one for other in elsewhere for one in other.past_faults if was_elsewhere(one.gpus, one.time)]
    return NodeEvidence(
        node=hardware.node,
        cluster=core.options.planner.cluster,
        time=now,
        versions=hardware.versions,
        lifecycle=queries.progress(key, now),
        gpus=gpus,
        events=[_event(hardware, tally) for tally in sorted(history.events, key=lambda tally: tally.first)],
        findings=sorted(findings, key=lambda finding: finding.opened),
        replacements=hardware.replacements,
        attempts=sorted(
            attempts + remediation.earlier_attempts + remediation.attempts, key=lambda attempt: attempt.started
        ),
        past_faults=sorted(past_faults + remediation.past_faults, key=lambda past_fault: past_fault.time),
        log=remediation.log,
    )


def _uuid_of(finding: Finding) -> str | None:
    return finding.evidence.gpu.uuid if finding.evidence.gpu else None


def _event(hardware: Hardware, tally: Tally) -> LoggedEvent:
    """Names the GPU that was at the events' address. It names none if the GPU was replaced between two of them."""
    later = [one for one in hardware.replacements if one.old.pci == tally.pci and one.time > tally.first]
    if later:
        uuid = later[0].old.uuid if later[0].time > tally.last else None
    else:
        uuid = next((gpu.uuid for gpu in hardware.gpus if gpu.pci == tally.pci), None)
    meaning = describe(Event(tally.kind, code=tally.code, text=tally.text))
    return LoggedEvent(**asdict(tally), meaning=meaning, uuid=uuid if tally.pci else None)
