"""Times: the type of a stored time, and the options that say how long things take."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

Timestamp = Annotated[float, Meta(extra={"timestamp": True})]
"""Epoch seconds by the controller's clock. Stored fields of this type are moved when that clock was set back."""

EPSILON = 1e-4
"""Slack for comparing differences of epoch seconds."""


@dataclass(frozen=True)
class TimingOptions:
    interval: float = 10.0
    boot_grace: float = 300.0
    stale_after: float = 300.0
    soak: float | None = 600.0
    """None takes every repair as proven at once, as a replay does."""
    release_rest: float = 3600.0

    def step(self, now: float) -> int:
        return int((now + EPSILON) // self.interval)
