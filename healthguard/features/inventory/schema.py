"""What `inventory` and `GET /v1/inventory` say of a node's hardware."""

from msgspec import Struct

from healthguard.model.hardware import GpuEntry, PortEntry, Replacement


class SchedulerGpuCount(Struct):
    """How many GPUs one scheduler offers on the node."""

    gpus: int | None
    expected: int | None
    """What it should count, given MIG and time-slicing. None if that is unknown."""
    differs: bool


class InventoryNode(Struct, kw_only=True):
    node: str
    gpu_count: int | None
    """How many GPUs are present. None if no report has listed any."""
    versions: dict[str, str]
    gpus: list[GpuEntry]
    ports: list[PortEntry]
    replacements: list[Replacement]
    schedulers: dict[str, SchedulerGpuCount]


class Inventory(Struct):
    nodes: list[InventoryNode]
