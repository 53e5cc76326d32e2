"""When Python looks through all objects for cycles, which stops a large fleet's controller for most of a second.

Python does so once enough objects have grown old, and each kept-alive connection holds its last request until the next.
Here it happens once the heap has grown, so a steady fleet never waits for it, and cycles still cannot pile up.
"""

import asyncio
import gc
import sys

GROWTH = 1.25
LOOK_EVERY = 5.0
_NEVER = 2**30


async def collect_on_growth() -> None:
    """Runs until it is cancelled. Young objects are collected as usual."""
    thresholds, kept = gc.get_threshold(), sys.getallocatedblocks()
    if not kept:
        return  # Another allocator is in use, which does not count.
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        while True:
            await asyncio.sleep(LOOK_EVERY)
            if (blocks := sys.getallocatedblocks()) > GROWTH * kept:
                gc.collect()
                kept = sys.getallocatedblocks()
            else:
                kept = min(kept, blocks)
    finally:
        gc.set_threshold(*thresholds)
