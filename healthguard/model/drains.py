"""Questions to a scheduler about the work on a node, and its answers."""

from msgspec import Struct

from healthguard.model.findings import GpuIdentity


class SickGpu(Struct, frozen=True):
    identity: GpuIdentity
    minor: int | None = None
    jobs: tuple[str, ...] | None = None
    """The ids of the jobs that telemetry shows on it: Slurm job ids, or `namespace/pod`. None is unknown."""


class DrainRequest(Struct, frozen=True, kw_only=True):
    node: str
    """As the scheduler spells it."""
    evict: bool = False
    """Whether to end the work. Without this, nothing is written."""
    only: tuple[SickGpu, ...] = ()
    """End only the work on these GPUs. Empty means all of it."""


class DrainStatus(Struct, frozen=True, kw_only=True):
    work: tuple[str, ...] = ()
    """All that keeps the node from being empty, also what is still ending."""
    to_end: tuple[str, ...] = ()
    """The part of it that the request is to end, or that it would if it could."""
    blocked: str | None = None
    """What stands in the way of ending that, in words."""
    error: str | None = None
    """Why the node's work is not known. Such a node is not empty."""

    @property
    def empty(self) -> bool:
        return not self.work and not self.error
