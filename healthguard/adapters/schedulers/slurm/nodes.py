"""The Transport interface, and the types that it carries: Slurm's nodes and jobs, and updates to nodes."""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from msgspec import Struct

BASE_STATES = frozenset({"IDLE", "MIXED", "ALLOCATED", "DOWN", "UNKNOWN", "ERROR", "FUTURE"})


class SlurmError(Exception):
    """A request to Slurm failed. The text says why."""


class NoAnswerError(SlurmError):
    """A request may have reached slurmctld, and may have been carried out."""


class CannotRebootError(SlurmError):
    """No reboot was ordered, and none can be until a person changes a setting or a permission."""


class SlurmNode(Struct, frozen=True, gc=False):
    """A node as slurmctld has it. A byte that is not UTF-8 is kept as a surrogate, so that it can be written back."""

    name: str
    state: frozenset[str] = frozenset()
    """The base state and its flags, in upper case."""
    weight: int = 1
    gres: str = ""
    partitions: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    boot_time: float | None = None
    reason: str = ""
    comment: str = ""
    extra: str = ""
    slurmd_started: float | None = None
    instance_id: str = ""
    reservation: str = ""
    """The name of the reservation that it is in now. Slurm 22.05 shows only a flag in the state."""
    prior_weight: int | None = None
    """Its Weight before we raised it. This and the fields below come from `NodeHistory`, and not from Slurm."""
    rebooting: bool = False
    """Its drain has gone together with a reboot."""
    stale_reason: bool = False
    """Its reason is ours, but is left from a drain that has ended."""

    @property
    def readable(self) -> bool:
        return not self.state.isdisjoint(BASE_STATES)


class NodeUpdate(Struct, frozen=True, kw_only=True):
    """None leaves a field as it is. An empty comment or extra clears it."""

    state: Literal["DRAIN", "UNDRAIN", "RESUME", "POWER_UP"] | None = None
    reason: str | None = None
    weight: int | None = None
    comment: str | None = None
    extra: str | None = None


class SlurmJob(Struct, frozen=True, kw_only=True):
    """One job, array task or component of a heterogeneous job that holds nodes."""

    id: str
    """Its own number, as in SLURM_JOB_ID."""
    task: str | None = None
    """`12_3` for a task of an array."""
    leader: str | None = None
    """For a component of a heterogeneous job, the number of the first component."""
    state: str
    """As squeue spells it: RUNNING, SUSPENDED, CONFIGURING, COMPLETING, STOPPED and so on."""
    nodes: frozenset[str]
    """Single names. For a job that is completing, those on which it has yet to end."""
    gpus: dict[str, frozenset[int]] = {}
    """The indexes of its `gpu` GRES on each node: empty where it has none. A node that is missing is not known."""
    batch: bool = True
    requeue: bool = True
    """False with --no-requeue."""
    restarts: int = 0

    @property
    def name(self) -> str:
        """The id to give to scontrol or scancel. One task has its array's number, which would name the whole array."""
        return self.task or self.id


class GpuJob(Struct, frozen=True, kw_only=True):
    """A job that has GPUs or waits for them. It may be one array task, all pending tasks, or one job component."""

    number: str
    id: str
    """The id to give to scancel: `12_3` for a task, and the first component's number for any component."""
    name: str = ""
    user: str = ""
    account: str = ""
    partition: str = ""
    qos: str = ""
    wckey: str = ""
    started: float | None = None
    suspended: bool = False
    gres: dict[str, frozenset[int] | None] = {}
    """The indexes on each node where it has GPUs. None where Slurm does not show them."""
    wants: int = 0
    """How many GPUs each pending job asks for."""
    waiting: int = 0
    """How many pending jobs this entry stands for."""


class SlurmReservation(Struct, frozen=True, kw_only=True):
    name: str
    start: float
    end: float
    nodes: str
    """A hostlist. It is empty if only licenses are reserved."""
    maint: bool = False


class Transport(Protocol):
    """One way to reach slurmctld: scontrol, pyslurm or slurmrestd."""

    async def read(self, names: Sequence[str] | None = None) -> dict[str, SlurmNode]:
        """Every node, or those of `names` that exist, by name. Raises SlurmError."""

    async def write(self, updates: Mapping[str, NodeUpdate]) -> dict[str, str]:
        """Sends each node its update. Returns errors by node. They are only hints: a read tells what happened."""

    async def jobs(self, nodes: Sequence[str], gpus: bool = False) -> list[SlurmJob]:
        """The jobs that hold any of these nodes, also in hidden partitions. The nodes must exist.

        Without `gpus`, SlurmJob.gpus may be left empty. Raises SlurmError.
        """

    async def gpu_jobs(self) -> list[GpuJob]:
        """Every job that holds GPUs or waits for some, in one call. Raises SlurmError."""

    async def reservations(self) -> list[SlurmReservation]:
        """Every reservation, also those that have not begun. Raises SlurmError."""

    async def signal(self, job: SlurmJob, signal: str) -> None:
        """Sends a signal such as `USR1` to the batch script and every step, as `scancel --full`. Raises SlurmError."""

    async def requeue(self, job: SlurmJob) -> None:
        """Ends the job and queues it again, not held. Raises SlurmError.

        A suspended job has the priority 0, and so would stay held after a requeue. It must be released as well.
        """

    async def cancel(self, job: SlurmJob) -> None:
        """Raises SlurmError."""

    async def reboot(self, node: str) -> None:
        """Sends `scontrol reboot NODE` once, with no ASAP, next state or reason, so that the node stays drained.

        Raises NoAnswerError if it may have been ordered, and another SlurmError only if it certainly was not.
        That is a CannotRebootError if asking again will not help.
        """

    async def close(self) -> None: ...
