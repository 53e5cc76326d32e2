"""An event loop that takes a backlog of connections a few at a time.

After a stall, asyncio would read every waiting body before it handles the first, and a large fleet's take hundreds of
megabytes. This way they wait in the kernel, and timers and finished commits are seen to between batches.
"""

import asyncio
import selectors
from collections import deque
from collections.abc import Coroutine
from typing import Any

AT_ONCE = 64


class _Rationed(selectors.DefaultSelector):
    def __init__(self) -> None:
        super().__init__()
        self._backlog: deque[tuple[selectors.SelectorKey, int]] = deque()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if not self._backlog:
            if len(ready := super().select(timeout)) <= AT_ONCE:
                return ready
            self._backlog.extend(ready)
        batch, keys = [self._backlog.popleft() for _ in range(min(AT_ONCE, len(self._backlog)))], self.get_map()
        # One that was closed or changed meanwhile shows again in the next poll, if it is still ready.
        return [(key, events) for key, events in batch if keys.get(key.fd) is key]


def run(work: Coroutine[Any, Any, None]) -> None:
    """As `asyncio.run`."""
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(_Rationed())) as runner:
        runner.run(work)
