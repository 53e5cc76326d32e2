"""The interfaces that a scheduler implements, and the observers that it reports to.

A scheduler must be able to watch its nodes and apply intents to them. Listing and evicting work, rebooting,
waking and watching jobs are optional.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol, runtime_checkable

from msgspec import Struct

from healthguard.model.allocations import Allocation, PendingJob
from healthguard.model.drains import DrainRequest, DrainStatus
from healthguard.model.report import Job
from healthguard.model.scheduling import Intent, NodeView


class Observer(Protocol):
    """Is told about every node of a scheduler, with or without GPUs. Call it only on the event loop.

    A node's views must come in order: after a view that shows a write, never give one from before that write.
    """

    def synced(self, views: Sequence[NodeView]) -> None:
        """Takes the list of all nodes. Call it at the start, and again after any failure."""

    def changed(self, view: NodeView) -> None:
        """Takes a new node, or a node whose view differs from its last one."""

    def removed(self, name: str, /) -> None: ...

    def failed(self, error: str, /) -> None:
        """The scheduler cannot be read. Its views are stale until the next `synced`."""


class Scheduler(Protocol):
    """The connection to one cluster. The controller, `doctor` and `uninstall` call it.

    A subclass must implement `watch` and `apply`. It inherits defaults for the other methods.
    """

    async def watch(self, observer: Observer) -> None:
        """Reads the nodes until it is cancelled, and backs off after failures. It writes nothing.

        It may be called again after it was cancelled or has raised.
        """

    async def apply(self, intents: Sequence[Intent]) -> dict[str, str]:
        """Makes one attempt to make nodes match their intents. It is called while `watch` runs.

        It changes nothing of anyone else's, and writes nothing to a node that already matches. Before it returns, it
        gives the observer the view that it read back. Calls may overlap, but never for the same node.
        Returns the error for each node that failed. The caller tries those again.
        """

    async def empty(self, requests: Sequence[DrainRequest]) -> dict[str, DrainStatus]:
        """Lists the work on each node. If a request says to evict, it also takes the next step of the eviction.

        It is called again every few seconds, never while a call is under way, and it does not wait for work to end.
        A failure is an `error` in the node's status, which is shown after the words "waits for". By default the work
        is unknown, so no node counts as empty, and no repair that needs an empty node starts.
        """
        unknown = DrainStatus(error="a person to empty and repair it, as its scheduler cannot list or evict work")
        return {request.node: unknown for request in requests}

    async def close(self) -> None:
        """Closes its connections."""
        return


@runtime_checkable
class Rebooter(Protocol):
    """A scheduler that reboots its own nodes. Its capabilities must also say `reboots_nodes`."""

    async def reboot(self, node: str) -> str | None:
        """Orders one reboot, after which the node stays out. Returns an error only if it certainly was not ordered.

        If the cause may pass, the error is a `NotNow`. Any other error fails the step, and the next step is tried.
        """


@runtime_checkable
class Waker(Protocol):
    """A scheduler that powers its idle nodes down. Its capabilities must also say `wakes_nodes`."""

    async def wake(self, node: str) -> str | None:
        """Asks once for a powered-down node to be powered up. The node stays out. Returns the error, if it failed.

        It does not wait for the boot. A node that is up, or on its way up, is left alone, and that is not a failure.
        """


@runtime_checkable
class GuardsRepairs(Protocol):
    """A scheduler that refuses to reboot or wake a node under someone else's cordon, drain or reservation."""

    def allow_under_others(self, kinds: Collection[str]) -> None:
        """Ends that refusal for the kinds in `repair_despite`. The controller calls it once, if there are any."""


class JobObserver(Protocol):
    """Is told which job has which GPU, and which jobs wait for GPUs. Call it only on the event loop."""

    def allocations(self, by_node: Mapping[str, Sequence[Allocation]], complete: bool) -> None:
        """Takes all the allocations of each named node. The keys are the scheduler's names for the nodes.

        With `complete`, the other nodes have no allocations. Without it, the other nodes are unchanged. The first call
        must be complete, and so must the first call after a failure. Unchanged allocations need not be repeated.
        """

    def pending_jobs(self, pending: Sequence[PendingJob]) -> None:
        """Takes all the jobs that wait for GPUs now."""

    def jobs_failed(self, error: str, /) -> None:
        """The jobs cannot be read. The allocations become stale unless a complete list follows."""


@runtime_checkable
class JobSource(Protocol):
    """A scheduler that knows its jobs. Without this, only telemetry says which job has a GPU."""

    async def watch_jobs(self, observer: JobObserver) -> None:
        """Reads the jobs until it is cancelled, and backs off after failures. It writes nothing."""

    async def end_job(self, job: Job) -> str | None:
        """Makes one attempt to end the job of an allocation. Returns the error, if it failed.

        A job that has already ended is not a failure.
        """


class MarkedNode(Struct, frozen=True):
    """A node on which `uninstall` has found marks."""

    node: str
    marks: tuple[str, ...]
    """What was found, in words for people, such as `taint`."""
    cluster: str | None
    """The cluster whose controller wrote the marks. None if no readable mark names one."""


class MarkCleaner(Protocol):
    """Finds and lifts all our marks in one scheduler, without any findings or stored state. `uninstall` calls it.

    Its methods raise UserError when the scheduler cannot be read.
    """

    async def controllers(self) -> list[str]:
        """Describes each healthguard controller that the scheduler itself is running. By default there is none."""
        return []

    async def find(self) -> list[MarkedNode]:
        """Looks at all nodes, managed or not."""

    async def lift(self, nodes: Sequence[str]) -> dict[str, str]:
        """Lifts the marks from nodes that the last `find` gave. Returns the error for each node that failed.

        Only another `find` tells which marks are left.
        """

    async def close(self) -> None: ...
