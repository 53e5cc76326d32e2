"""A node's GPUs and ports, and what is stored of their past."""

from msgspec import Struct, field

from healthguard.model.findings import GpuIdentity
from healthguard.model.timing import Timestamp

MEMORY_SIGNALS = (
    "ecc_correctable",
    "ecc_uncorrectable",
    "remapped_rows",
    "retired_pages",
    "remap_pending",
    "remap_failed",
)


class MemoryPoint(Struct, frozen=True, gc=False):
    time: Timestamp = field(name="time")
    values: dict[str, int] = field(name="values")
    """The memory signals that were known."""


class GpuPast(Struct, omit_defaults=True):
    """What a node's record keeps about a GPU, also after the GPU is removed."""

    points: list[MemoryPoint] = field(default_factory=list, name="points")
    vbios: str | None = field(default=None, name="vbios")


class Replacement(Struct, frozen=True):
    time: Timestamp = field(name="time")
    old: GpuIdentity = field(name="old")
    new: GpuIdentity = field(name="new")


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

    @property
    def identity(self) -> GpuIdentity:
        return GpuIdentity(self.uuid, self.index, self.pci, self.model, self.serial)


class PortEntry(Struct, kw_only=True):
    name: str
    model: str | None
    link_layer: str | None
    best_speed: float | None
    missing_since: float | None


class Hardware(Struct, kw_only=True):
    node: str
    versions: dict[str, str]
    gpus: list[GpuEntry]
    ports: list[PortEntry]
    replacements: list[Replacement]
