"""The one door through which a controller's writes leave. It shuts when the leader's term has expired.

A term's tasks inherit its door through a context variable. Where none was fitted, as with SQLite or in `doctor`, it is
always open. Whatever sends a write calls `check` last of all, with no wait between that and the sending.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import aiohttp

CAUSE = "this controller's term as the leader has expired"

_IS_OPEN: ContextVar[Callable[[], bool]] = ContextVar("door", default=lambda: True)


class NotLeaderError(ConnectionAbortedError):
    """Nothing was sent. It is an OSError, so an adapter takes it for one more attempt that failed."""


@contextmanager
def leader_scope(is_open: Callable[[], bool]) -> Iterator[None]:
    """For the block, and for each task that is started within it."""
    token = _IS_OPEN.set(is_open)
    try:
        yield
    finally:
        _IS_OPEN.reset(token)


def is_open() -> bool:
    return _IS_OPEN.get()()


def check() -> None:
    if not is_open():
        raise NotLeaderError(0, CAUSE)


def for_http(reads_too: bool = False) -> list["aiohttp.TraceConfig"]:
    """A session's `trace_configs`. They check after any wait for a connection, just before the bytes are written."""
    import aiohttp

    async def before_writing(_session: object, _context: object, request: Any) -> None:
        if reads_too or request.method != "GET":
            check()

    trace = aiohttp.TraceConfig()
    trace.on_request_headers_sent.append(before_writing)
    trace.on_request_chunk_sent.append(before_writing)
    return [trace]
