"""Values that come outside reports: the results of a configured query, and a job's own metrics.

They are only values. Unlike a report, they do not say which nodes, GPUs, ports or jobs exist.
"""

from collections.abc import Callable, Iterable
from enum import StrEnum
from statistics import fmean

from msgspec import Struct, field

from healthguard.model.report import Signals
from healthguard.model.signals import Signal, Unit


class Combine(StrEnum):
    """How several values of one signal for one subject become one."""

    MAX = "max"
    MIN = "min"
    SUM = "sum"
    AVG = "avg"

    def of(self, values: Iterable[float]) -> float:
        return _FUNCTIONS[self](values)


_FUNCTIONS: dict[str, Callable[[Iterable[float]], float]] = {"max": max, "min": min, "sum": sum, "avg": fmean}


class Sample(Struct, frozen=True, gc=False):
    value: float = field(name="value")
    node: str | None = field(default=None, name="node")
    """It can be left out if `uuid` is given."""
    uuid: str | None = field(default=None, name="uuid")
    index: int | None = field(default=None, name="index")
    port: str | None = field(default=None, name="port")


class Samples(Struct, frozen=True):
    """One result of one query."""

    signal: Signal
    values: list[Sample]
    combine: Combine = Combine.MAX
    source: str = ""


class JobReport(Struct, frozen=True):
    """A job's own metrics, as a source reads them."""

    id: str = field(name="id")
    """The job's id, or `namespace/name` of one of its pods."""
    signals: Signals = field(name="signals")
    ranks: dict[str, dict[str, float]] = field(default_factory=dict, name="ranks")
    """For a signal that is measured for each rank, its value by rank."""
    source: str = field(default="", name="source")
    """Tells apart several senders that use one id. The values of each are kept separately."""
    combine: Combine | None = field(default=None, name="combine")
    """How the job's senders are combined. Default: `usual_combine`."""


def least_is_slowest(signal: Signal) -> bool:
    return signal.unit is Unit.COUNTER or signal.name == "tokens_per_second"


def usual_combine(signal: Signal, ranked: bool) -> Combine:
    """Never the sum, because each pod usually reports the whole job. A checkpoint by any pod counts for the job."""
    return Combine.MIN if signal.name == "checkpoint_age" or (ranked and least_is_slowest(signal)) else Combine.MAX
