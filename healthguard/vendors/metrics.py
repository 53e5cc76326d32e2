"""The types and conversions with which a vendor says which exporter metric gives which signal.

When several rows give a signal, the first row with a reading is used. When a scrape has several of the names in one
row, the highest reading is used.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

UNKNOWN = -math.inf
"""A reading that is present but blank. It is lower than every real reading, and any sum with it is UNKNOWN too."""

LAST_XID = "last_xid"
"""It is read like a signal, and then moved to `Gpu.last_xid`."""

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
    clock: str | None = None
    """Only series with this `clock_type` count."""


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
