"""What a transport carries: nodes and jobs as slurmctld holds them, and changes to them."""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from msgspec import Struct

BASE_STATES = frozenset({"IDLE", "MIXED", "ALLOCATED", "DOWN", "UNKNOWN", "ERROR", "FUTURE"})


class SlurmError(Exception):
    """Slurm could not be read. The text names the cause."""


class NoAnswerError(SlurmError):
    """A request may have reached slurmctld, and may have been carried out."""


class SlurmNode(Struct, frozen=True, gc=False):
    """Text is exact: a byte that is not UTF-8 is kept as a surrogate, so that it can be written back."""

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

    @property
    def readable(self) -> bool:
        return not self.state.isdisjoint(BASE_STATES)


class NodeUpdate(Struct, frozen=True, kw_only=True):
    """None leaves a field as it is. An empty comment or extra clears it."""

    state: Literal["DRAIN", "UNDRAIN", "RESUME"] | None = None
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
        """What to call it in an order. One task of an array has the array's number, which would mean them all."""
        return self.task or self.id


class GpuJob(Struct, frozen=True, kw_only=True):
    """A job, an array's task or its pending rest, or a component of a heterogeneous job."""

    number: str
    id: str
    """What an order calls it: `12_3` for a task, and the first component's number for every component."""
    name: str = ""
    user: str = ""
    account: str = ""
    partition: str = ""
    qos: str = ""
    wckey: str = ""
    started: float | None = None
    suspended: bool = False
    gres: dict[str, frozenset[int] | None] = {}
    """The indexes on each node where it has GPUs. None where they are not told."""
    wants: int = 0
    """GPUs, for each of `waiting` jobs."""
    waiting: int = 0


class Transport(Protocol):
    """One way to reach slurmctld."""

    async def read(self, names: Sequence[str] | None = None) -> dict[str, SlurmNode]:
        """Every node, or those of `names` that exist, by name. Raises SlurmError."""

    async def write(self, updates: Mapping[str, NodeUpdate]) -> dict[str, str]:
        """Sends each node its update. Returns complaints by node, which are only hints: a read tells what happened."""

    async def jobs(self, nodes: Sequence[str], gpus: bool = False) -> list[SlurmJob]:
        """The jobs on any of these nodes, which exist, hidden partitions included; none that is pending or over.

        Without `gpus`, Job.gpus may be left empty. Raises SlurmError.
        """

    async def gpu_jobs(self) -> list[GpuJob]:
        """Every job that holds GPUs or waits for some, in one call. Raises SlurmError."""

    async def signal(self, job: SlurmJob, signal: str) -> None:
        """Sends a signal such as `USR1` to the batch script and every step, as `scancel --full`. Raises SlurmError."""

    async def requeue(self, job: SlurmJob) -> None:
        """Ends the job and queues it again, not held. Raises SlurmError.

        A suspended job has the priority 0, which it keeps as a hold unless it is released.
        """

    async def cancel(self, job: SlurmJob) -> None:
        """Raises SlurmError."""

    async def reboot(self, node: str) -> None:
        """As `scontrol reboot NODE`, sent once: no ASAP, no next state and no reason, so that a drain outlives it.

        Raises NoAnswer if it may have been ordered, and any other SlurmError only if it certainly was not.
        """

    async def close(self) -> None: ...
