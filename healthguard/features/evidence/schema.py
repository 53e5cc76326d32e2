"""What `evidence` and `GET /v1/nodes/NAME/evidence` say of a node: what a vendor asks for in an RMA."""

from msgspec import Struct, field

from healthguard.model.findings import Finding, Tally
from healthguard.model.hardware import Replacement
from healthguard.model.remediation import Attempt, PastFault, Progress, RemediationLogEntry


class MemoryEntry(Struct):
    time: float
    node: str
    values: dict[str, int]


class GpuEvidence(Struct, kw_only=True):
    index: int | None
    uuid: str | None
    pci: str | None
    model: str | None
    serial: str | None
    vbios: str | None
    state: str
    """`present`, `missing` or `replaced`."""
    since: float | None
    other_nodes: list[str]
    memory: dict[str, int]
    """The values now, if they are fresh."""
    memory_history: list[MemoryEntry]


class LoggedEvent(Tally, kw_only=True):
    meaning: str
    uuid: str | None
    """The GPU that was at the event's address at the time, if that is certain."""


class NodeEvidence(Struct, kw_only=True):
    node: str
    cluster: str
    time: float
    versions: dict[str, str]
    lifecycle: Progress | None
    gpus: list[GpuEvidence]
    events: list[LoggedEvent]
    findings: list[Finding]
    """The oldest first, with those of its GPUs in other nodes."""
    replacements: list[Replacement]
    attempts: list[Attempt]
    past_faults: list[PastFault] = field(name="offences")
    log: list[RemediationLogEntry]
