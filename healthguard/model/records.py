"""What one decision changed, in the form that the store keeps."""

from enum import StrEnum

from msgspec import Struct

from healthguard.model.findings import Finding
from healthguard.model.messages import Delivery


class RecordKind(StrEnum):
    """The kinds of keyed state. Each is a JSON document whose shape its owner defines."""

    NODE = "node"
    PLACEMENT = "placement"
    INCIDENT = "incident"
    JOURNEY = "journey"
    OPERATION = "operation"
    DRILL = "drill"
    ENDING = "ending"
    USAGE = "usage"
    ACCESS = "access"
    TIMER = "timer"


class Changes(Struct):
    """Stored in one transaction. Nothing in it is changed after it is handed over."""

    records: dict[tuple[RecordKind, str], bytes | None] = {}
    """None deletes."""
    findings: dict[str, Finding] = {}
    """Opened, changed or cleared, by id."""
    deliveries: list[Delivery] = []

    def __bool__(self) -> bool:
        return bool(self.records or self.findings or self.deliveries)

    def absorb(self, later: "Changes") -> None:
        self.records.update(later.records)
        self.findings.update(later.findings)
        self.deliveries.extend(later.deliveries)


class Snapshot(Struct):
    """All that a controller needs to go on where the last one stopped."""

    records: dict[RecordKind, dict[str, bytes]] = {}
    findings: list[Finding] = []
    """The open ones."""
