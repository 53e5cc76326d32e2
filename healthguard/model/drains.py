"""A request to a scheduler to list or evict the work on a node, and the status that it returns."""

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
    """Every job or pod that keeps the node from being empty, including those that are ending."""
    to_end: tuple[str, ...] = ()
    """The part of `work` that the request asks to end, even if that is blocked."""
    blocked: str | None = None
    """Why `to_end` cannot be ended now."""
    ending: tuple[str, ...] = ()
    """With `blocked`: the part of `to_end` that is being ended all the same. Without it, all of `to_end` is."""
    error: str | None = None
    """Why the node's work is unknown. Such a node is not empty. People may see it after the words "It waits for"."""

    @property
    def empty(self) -> bool:
        return not self.work and not self.error
