"""The contract between the controller and a scheduler."""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

from healthguard.model.allocations import Allocation, PendingJob
from healthguard.model.drains import DrainRequest, DrainStatus
from healthguard.model.report import Job
from healthguard.model.scheduling import Intent, NodeView


class Observer(Protocol):
    """Hears about every node, with or without GPUs. Called on the event loop.

    A node's views come in order: never one from before a write after one from after it.
    """

    def synced(self, views: Sequence[NodeView]) -> None:
        """The whole list: at the start, and again after any failure."""

    def changed(self, view: NodeView) -> None:
        """A new node, or one whose view differs from the last."""

    def removed(self, name: str) -> None: ...

    def failed(self, cause: str) -> None:
        """The scheduler cannot be read. Views are stale until the next `synced`."""


class Scheduler(Protocol):
    async def watch(self, observer: Observer) -> None:
        """Reads until cancelled, backing off after failures. Writes nothing."""

    async def apply(self, intents: Sequence[Intent]) -> dict[str, str]:
        """One attempt to make nodes match their intents.

        It changes nothing of anyone else's, and writes nothing to a node that already matches. The observer hears
        the view that was read back before this returns. Calls may overlap, but never for the same node.
        Returns the cause for each node that failed; the caller tries those again.
        """

    async def empty(self, requests: Sequence[DrainRequest]) -> dict[str, DrainStatus]:
        """What runs on each node now. For a request that says to evict, it also takes the next step towards that.

        It is called again every few seconds, never while a call is under way, and does not wait for work to end.
        A failure is an `error` in the node's answer.
        """

    async def close(self) -> None: ...


@runtime_checkable
class Rebooter(Protocol):
    """A scheduler that reboots its own nodes."""

    async def reboot(self, node: str) -> str | None:
        """Orders one reboot, after which the node stays out. Returns the cause only if it certainly was not ordered."""


class JobObserver(Protocol):
    """Hears who holds which GPU, and who waits for some. Called on the event loop."""

    def holdings(self, by_node: Mapping[str, Sequence[Allocation]], complete: bool) -> None:
        """All the holdings of each named node, by the scheduler's name for it.

        With `complete`, nodes that are not named hold nothing; without, only the named nodes have changed. The first
        call is complete, as is the first after a failure. What was said stands until then: it need not be repeated.
        """

    def demand(self, pending: Sequence[PendingJob]) -> None:
        """All that waits for GPUs now."""

    def jobs_failed(self, cause: str) -> None:
        """The jobs cannot be read. Holdings go stale unless a complete list follows."""


@runtime_checkable
class JobSource(Protocol):
    """A scheduler that knows its jobs."""

    async def watch_jobs(self, observer: JobObserver) -> None:
        """Reads until cancelled, backing off after failures. Writes nothing."""

    async def end_job(self, job: Job) -> str | None:
        """One attempt to end a job, given as one of its holdings gave it. Returns the cause of a failure.

        A job that is gone already is no failure.
        """
