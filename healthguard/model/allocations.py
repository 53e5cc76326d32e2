"""What a scheduler reports about its jobs: which job has which GPU, and how many GPUs pending jobs ask for."""

from msgspec import Struct, field

from healthguard.model.report import Job


class Allocation(Struct, frozen=True, kw_only=True):
    """The GPUs of one job or pod on one node. `indexes` and `devices` are empty if the scheduler does not know them."""

    node: str = field(name="node")
    """As the scheduler spells it."""
    job: Job = field(name="job")
    count: int = field(name="count")
    indexes: tuple[int, ...] = field(default=(), name="indexes")
    """Slurm's GRES indexes, which count the node's GPUs in the order of their minor numbers."""
    devices: tuple[str, ...] = field(default=(), name="devices")
    """UUIDs of GPUs or MIG slices, or PCI addresses."""
    aliases: tuple[str, ...] = field(default=(), name="aliases")
    """Other names that telemetry may use for the job, besides its id and its pod."""


class PendingJob(Struct, frozen=True):
    """The GPUs that one team's pending jobs ask for."""

    team: str | None
    gpus: int
    jobs: int
