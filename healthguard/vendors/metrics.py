"""The types and conversions with which a vendor says which exporter metric gives which signal.

When several rows give a signal, the first row with a reading is used. When a scrape has several of the names in one
row, the highest reading is used.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

UNKNOWN = -math.inf
"""A reading that is present but blank. It is lower than every real reading, and any sum with it is UNKNOWN too."""

LAST_XID = "last_xid"
"""It is read like a signal, and then moved to `Gpu.last_xid`."""
INDEX = "gpu index"
"""It is read like a signal, and then moved to `Gpu.index`, for an exporter whose labels lack that."""

FAULT_SIGNALS = (
    *("ecc_uncorrectable", "reset_required", "recovery_action", "lost", "remap_pending", "remap_failed"),
    *("repair_pending", "memory_unrepairable", "sram_threshold_exceeded", "fabric_unhealthy", "vendor_unhealthy"),
)
XID_EVIDENCE = ("util", *FAULT_SIGNALS)
"""The signals by which the core judges an Xid that comes in the same scrape."""

Convert = Callable[[float], float]


class Split(Enum):
    """How a GPU that is cut into MIG instances or AMD partitions gets one reading."""

    HIGHEST = auto()
    INSTANCES = auto()
    """The whole GPU's reading if there is one, else the sum over its MIG instances."""
    PARTITIONS = auto()
    """The sum over all partitions."""
    FIRST = auto()
    """Partition 0 alone has the sensor."""
    NEVER = auto()
    """The metric means nothing on such a GPU."""


@dataclass(frozen=True)
class MetricRow:
    signal: str
    names: tuple[str, ...]
    convert: Convert = float
    split: Split = Split.HIGHEST
    term_of: str | None = None
    """The name of a sum. Rows with the same name are added up, and the sum is one more way to get the signal."""
    needed: bool = False
    """Without this term, the sum is unknown."""
    variants: Mapping[str | None, Convert] | None = None
    """For a metric whose labels say what it means, such as which clock: a conversion for each variant that counts."""

    def convert_for(self, variant: str | None) -> Convert | None:
        return self.convert if self.variants is None else self.variants.get(variant)


@dataclass(frozen=True)
class Exporter:
    """One vendor's Prometheus exporter."""

    rows: tuple[MetricRow, ...]
    index_label: str
    """The label that holds a GPU's index. It tells this exporter's series from those of other vendors."""
    prefixed: bool = False
    """A site can put a prefix of its own before each metric's name."""
    lists_partitions: bool = False
    """It lists each partition of a GPU as if it were another GPU."""


def from_percent(raw: float) -> float:
    return raw / 100


def from_mebibytes(raw: float) -> float:
    return raw * 2**20


def from_hertz(raw: float) -> float:
    return raw / 1e6


def inverted(raw: float) -> float:
    return 1 - raw


def nonzero(raw: float) -> float:
    """For a sensor that reads 0 where it is not fitted."""
    return raw or UNKNOWN


ARITHMETIC: frozenset[Convert] = frozenset({from_percent, from_mebibytes, from_hertz, inverted})
"""The conversions that take a whole array as well as a number."""
