"""Deletes old history, by age and by count."""

from collections.abc import Collection

import structlog

from healthguard.adapters.store.store import Store

log = structlog.get_logger()

MAX_CLEARED = 200_000
"""The most cleared findings to keep. A rule that flaps across a fleet could fill a disk within `keep_history`."""
DOUBT_CLOCK_FOR = 86_400.0
"""For this long after a start, the downtime before it does not age the history, because the clock may be wrong."""


async def prune(store: Store, before: float, channels: Collection[str], most: int = MAX_CLEARED) -> None:
    """Raises StoreError."""
    crowded = await store.crowded_before(most)
    if crowded is not None and crowded > before:
        log.warning("history is cut short of keep_history; look for a rule that flaps", cleared_findings=most)
    await store.prune(before if crowded is None else max(before, crowded))
    if dropped := await store.drop_undelivered(before, channels):
        log.warning("messages that could not be delivered within keep_history were dropped", count=dropped)
