"""The probe and the cleaner of a scheduler that has none of its own. They use only `watch` and `apply`."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from healthguard.adapters.schedulers.base import JobSource, MarkCleaner, MarkedNode, Scheduler
from healthguard.model.checkup import DoctorProblem, Level, Needs
from healthguard.model.errors import UserError
from healthguard.model.findings import Action
from healthguard.model.scheduling import Intent, NodeView

INTERVAL = 1.0
LIST_TIMEOUT = 60.0


class _FirstList:
    """An observer that keeps only the first list of nodes, or the first error."""

    def __init__(self) -> None:
        self.result: asyncio.Future[Sequence[NodeView] | str] = asyncio.get_running_loop().create_future()

    def synced(self, views: Sequence[NodeView]) -> None:
        if not self.result.done():
            self.result.set_result(views)

    def failed(self, error: str) -> None:
        if not self.result.done():
            self.result.set_result(error)

    def changed(self, view: NodeView) -> None: ...

    def removed(self, name: str) -> None: ...


@asynccontextmanager
async def watching(scheduler: Scheduler, timeout: float | None = LIST_TIMEOUT) -> AsyncIterator[Sequence[NodeView]]:
    """Runs `watch` until the block ends, and gives its first list of nodes. Raises UserError if there is none."""
    observer = _FirstList()
    watch = asyncio.create_task(scheduler.watch(observer))
    try:
        await asyncio.wait((watch, observer.result), timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if watch.done() and (error := watch.exception()):
            raise UserError(str(error) or type(error).__name__) from error
        result = observer.result.result() if observer.result.done() else "it gave no list of nodes"
        if isinstance(result, str):
            raise UserError(result)
        yield result
    finally:
        watch.cancel()
        await asyncio.gather(watch, return_exceptions=True)


async def probe(build: Callable[[float], Scheduler], name: str, needs: Needs) -> list[DoctorProblem]:
    """Reads the nodes once, and names what the policy needs that the scheduler does not implement."""
    scheduler = await asyncio.to_thread(build, INTERVAL)
    try:
        async with watching(scheduler):
            pass
    finally:
        await scheduler.close()
    problems = []
    if needs.writes:
        summary = f"{name}: its nodes can be read, but the right to change them was not checked"
        problems.append(DoctorProblem(Level.NOTE, "scheduler.unchecked", summary, "try `healthguard hold` on one node"))
    if needs.evicts and type(scheduler).empty is Scheduler.empty:
        summary = f"{name}: the policy evicts work, which this scheduler cannot do"
        problems.append(DoctorProblem(Level.ERROR, "scheduler.unable", summary, "use `action: cordon` for its nodes"))
    if needs.ends_jobs and not isinstance(scheduler, JobSource):
        summary = f"{name}: the policy ends jobs, which this scheduler cannot do"
        problems.append(DoctorProblem(Level.ERROR, "scheduler.unable", summary, "use no `end_job` for its nodes"))
    return problems


class GenericMarkCleaner(MarkCleaner):
    """Applies the action `none` to each node whose view shows something of ours, as a release would."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    async def find(self) -> list[MarkedNode]:
        async with watching(self._scheduler) as views:
            return [
                MarkedNode(view.name, ("mark",), view.mark.cluster if view.mark else None)
                for view in views
                if view.marked or view.drift
            ]

    async def lift(self, nodes: Sequence[str]) -> dict[str, str]:
        async with watching(self._scheduler):
            return await self._scheduler.apply([Intent(node=name, action=Action.NONE) for name in nodes])

    async def close(self) -> None:
        await self._scheduler.close()
