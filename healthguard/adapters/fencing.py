"""Stops a controller from writing after its term as the leader has ended.

The election runs each term inside `leader_scope`, and every task of the term inherits that through a context
variable. Outside any scope, as with SQLite or in `doctor`, writes are always allowed. There are two guards:

- The controller makes each writing call to an adapter through `fenced`, so an adapter need not know about fencing.
- Code that sends bytes calls `check` just before it does, with no `await` in between. HttpClient does that.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

NOT_LEADER = "this controller's term as the leader has expired"
CHECK_EVERY = 0.05
"""Seconds between checks during a call. A term ends at least 100 ms before another controller can begin one."""

_IS_LEADER: ContextVar[Callable[[], bool] | None] = ContextVar("is_leader", default=None)


class NotLeaderError(ConnectionAbortedError):
    """The term has ended. This is an OSError, so an adapter treats it as one more failed attempt."""

    def __init__(self, started: bool = False) -> None:
        super().__init__(0, NOT_LEADER)
        self.started = started
        """Whether the call was cancelled while it ran, so that its write may have been made."""


@contextmanager
def leader_scope(is_leader: Callable[[], bool]) -> Iterator[None]:
    """Fences the block, and each task that is started within it. `is_leader` may become true again."""
    token = _IS_LEADER.set(is_leader)
    try:
        yield
    finally:
        _IS_LEADER.reset(token)


def is_open() -> bool:
    """Whether writes are allowed now."""
    is_leader = _IS_LEADER.get()
    return is_leader is None or is_leader()


def check() -> None:
    if not is_open():
        raise NotLeaderError


async def fenced(call: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    """Makes a call that writes. Raises NotLeaderError if the term has ended, or ends before the call does."""
    is_leader, task = _IS_LEADER.get(), asyncio.current_task()
    if is_leader is None or task is None:
        return await call(*arguments)
    check()
    loop, cancelled, earlier_cancels = asyncio.get_running_loop(), False, task.cancelling()
    timer: asyncio.TimerHandle

    def watch() -> None:
        # The timer cancels the task itself. After the process was frozen, this timer is due together with whatever
        # the call was waiting for, and so the call is cancelled before it can take another step.
        nonlocal timer, cancelled
        if is_leader():
            timer = loop.call_later(CHECK_EVERY, watch)
        else:
            cancelled = task.cancel()

    timer = loop.call_later(CHECK_EVERY, watch)
    try:
        return await call(*arguments)
    except asyncio.CancelledError:
        if cancelled and task.cancelling() == earlier_cancels + 1:  # Nobody else has cancelled the task.
            raise NotLeaderError(started=True) from None
        raise
    finally:
        timer.cancel()
        if cancelled:
            task.uncancel()
