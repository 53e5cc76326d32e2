"""What a scheduler says of its jobs: who holds which GPU, and who waits for some."""

from msgspec import Struct

from healthguard.model.report import Job


class Allocation(Struct, frozen=True, kw_only=True):
    """One job's, or one pod's, GPUs on one node. The scheduler names them as far as it can."""

    node: str
    """As the scheduler spells it."""
    job: Job
    count: int
    indexes: tuple[int, ...] = ()
    """Slurm's GRES indexes, which count the node's GPUs in the order of their minor numbers."""
    devices: tuple[str, ...] = ()
    """UUIDs of GPUs or MIG slices, or PCI addresses."""
    aliases: tuple[str, ...] = ()
    """What telemetry may call the job, beside its id or its pod."""


class PendingJob(Struct, frozen=True):
    """The GPUs that one team's pending jobs ask for."""

    team: str | None
    gpus: int
    jobs: int
