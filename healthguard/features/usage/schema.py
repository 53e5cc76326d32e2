"""What `usage` and `GET /v1/usage` give."""

from msgspec import Struct, field


class TeamUsage(Struct, kw_only=True):
    team: str | None
    """None stands for jobs that name no team, and for losses that hit no job."""
    owned: float | None
    allocated: float
    """GPUs, on average over the covered time."""
    effective: float | None
    """The sum of `sm_active`, also on average. None if none of the allocation had that signal."""
    measured: float | None
    """The share of the allocation that had it."""
    allocated_gpu_hours: float
    effective_gpu_hours: float | None
    stranded_gpu_hours: float
    lost_gpu_hours: float
    mfu: float | None
    """The mean MFU of its jobs that state their size, weighted by GPU-hours."""
    allocated_now: float
    pending: int
    """The GPUs that its waiting jobs ask for now."""
    at_quota: bool


class JobUsage(Struct, frozen=True):
    id: str
    team: str | None
    gpus: int
    mfu: float


class Usage(Struct, kw_only=True):
    start: float = field(name="from")
    end: float = field(name="to")
    covered_seconds: float
    """How much of the period the controller was counting."""
    teams: list[TeamUsage]
    jobs: list[JobUsage]
    """The largest running jobs that have an MFU."""
