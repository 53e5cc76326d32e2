"""What `job` and `GET /v1/jobs/ID` say of a job."""

from typing import Literal

from msgspec import Struct

from healthguard.model.findings import Finding
from healthguard.model.report import Signals
from healthguard.model.status import JobNode


class Outlier(Struct, kw_only=True):
    kind: Literal["slow_gpu", "slow_rank", "erring_gpu", "erring_port"]
    node: str | None
    """None for a rank."""
    subject: str
    """The GPU or port as a finding names it, or the rank."""
    text: str


class JobView(Struct, kw_only=True):
    id: str
    name: str | None
    user: str | None
    team: str | None
    time: float
    age: float | None
    signals: Signals
    mfu: float | None = None
    """Model FLOPS utilisation, as a ratio."""
    ranks: dict[str, dict[str, float]] = {}
    """For each time that is measured by rank, the slowest ranks in order."""
    medians: dict[str, float]
    """The median of each signal over the job's GPUs."""
    compared: bool
    """Whether enough GPUs had values to find a slow one."""
    outliers: list[Outlier]
    """Of each kind, the worst first."""
    findings: list[Finding]
    """The job's own, and those of its GPUs, its nodes and their ports."""
    nodes: list[JobNode]
