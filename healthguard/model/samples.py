"""Values that come outside reports: the results of a configured query, and a job's own metrics.

They are only values. Unlike a report, they do not say which nodes, GPUs, ports or jobs exist.
"""

from collections.abc import Callable, Iterable
from enum import StrEnum
from statistics import fmean

from msgspec import Struct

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
    value: float
    node: str | None = None
    """It can be left out if `uuid` is given."""
    uuid: str | None = None
    index: int | None = None
    port: str | None = None


class Samples(Struct, frozen=True):
    """One result of one query."""

    signal: Signal
    values: list[Sample]
    combine: Combine = Combine.MAX
    source: str = ""


class JobReport(Struct, frozen=True):
    """A job's own metrics, as a source reads them."""

    id: str
    """The job's id, or `namespace/name` of one of its pods."""
    signals: Signals
    ranks: dict[str, dict[str, float]] = {}
    """For a signal that is measured for each rank, its value by rank."""
    source: str = ""
    """Tells apart several senders that use one id. The values of each are kept separately."""
    combine: Combine | None = None
    """How the job's senders are combined. Default: `usual_combine`."""


def least_is_slowest(signal: Signal) -> bool:
    return signal.unit is Unit.COUNTER or signal.name == "tokens_per_second"


def usual_combine(signal: Signal, ranked: bool) -> Combine:
    """Never the sum, because each pod usually reports the whole job. A checkpoint by any pod counts for the job."""
    return Combine.MIN if signal.name == "checkpoint_age" or (ranked and least_is_slowest(signal)) else Combine.MAX
