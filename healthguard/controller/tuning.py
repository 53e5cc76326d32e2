"""Three changes to how Python runs the controller. docs/performance.md says what they are for."""

import asyncio
import gc
import selectors
import sys
from collections import deque
from collections.abc import Coroutine
from typing import Any

# 1. Writes go first. All work runs on one event loop, which has no priorities. So the work that follows a decision with
# writes is put off for a fixed time. A scheduler that hangs therefore delays nothing by more.

REPLY_DELAY = 0.005
"""For the decision's log lines, and the replies to those who wait for it to be stored."""
MESSAGE_DELAY = 0.02
"""For the outbox, whose reading and sending take several milliseconds."""

# 2. A full garbage collection stops a large fleet's controller for most of a second. Python starts one whenever enough
# objects have grown old, and the last request of every open connection does. We start one only when the heap has grown.

HEAP_GROWTH = 1.25
LOOK_AT_HEAP_EVERY = 5.0
_NEVER = 2**30


async def collect_on_growth() -> None:
    """Runs until it is cancelled. Young objects are collected as usual."""
    thresholds, kept = gc.get_threshold(), sys.getallocatedblocks()
    if not kept:
        return  # Another allocator is in use, and it does not count its blocks.
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        while True:
            await asyncio.sleep(LOOK_AT_HEAP_EVERY)
            if (blocks := sys.getallocatedblocks()) > HEAP_GROWTH * kept:
                gc.collect()
                kept = sys.getallocatedblocks()
            else:
                kept = min(kept, blocks)
    finally:
        gc.set_threshold(*thresholds)


# 3. After a stall, asyncio reads every waiting request before it handles the first. For a large fleet that takes
# hundreds of megabytes. We take a few connections at a time, so the rest wait in the kernel, and timers run between the
# batches.

CONNECTIONS_AT_ONCE = 64


class _BatchingSelector(selectors.DefaultSelector):
    def __init__(self) -> None:
        super().__init__()
        self._backlog: deque[tuple[selectors.SelectorKey, int]] = deque()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if not self._backlog:
            if len(ready := super().select(timeout)) <= CONNECTIONS_AT_ONCE:
                return ready
            self._backlog.extend(ready)
        batch = [self._backlog.popleft() for _ in range(min(CONNECTIONS_AT_ONCE, len(self._backlog)))]
        # A connection that was closed or changed meanwhile is skipped. If it is still ready, the next poll shows it.
        keys = self.get_map()
        return [(key, events) for key, events in batch if keys.get(key.fd) is key]


def run(work: Coroutine[Any, Any, None]) -> None:
    """As `asyncio.run`, but it takes connections in batches."""
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(_BatchingSelector())) as runner:
        runner.run(work)
