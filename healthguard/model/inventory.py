"""What `inventory` and `GET /v1/inventory` say of a node's hardware."""

from msgspec import Struct

from healthguard.model.hardware import GpuEntry, PortEntry, Replacement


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
