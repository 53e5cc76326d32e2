"""What `inventory` and `GET /v1/inventory` say of a node's hardware."""

from msgspec import Struct

from healthguard.model.findings import GpuIdentity
from healthguard.model.timing import Timestamp


class Replacement(Struct, frozen=True):
    time: Timestamp
    old: GpuIdentity
    new: GpuIdentity


class GpuEntry(Struct, kw_only=True):
    index: int | None
    uuid: str | None
    pci: str | None
    model: str | None
    serial: str | None
    minor: int | None
    vbios: str | None
    mig_slices: int | None
    """None unless MIG is known to be on."""
    missing_since: float | None


class PortEntry(Struct, kw_only=True):
    name: str
    model: str | None
    link_layer: str | None
    best_speed: float | None
    missing_since: float | None


class Offer(Struct):
    """What one scheduler counts."""

    gpus: int | None
    expected: int | None
    """What it should count, given MIG and time-slicing. None where that cannot be told."""
    differs: bool


class NodeEntry(Struct, kw_only=True):
    node: str
    gpu_count: int | None
    """The GPUs that are there. None if no report has listed any."""
    versions: dict[str, str]
    gpus: list[GpuEntry]
    ports: list[PortEntry]
    replacements: list[Replacement]
    schedulers: dict[str, Offer]


class Inventory(Struct):
    nodes: list[NodeEntry]
