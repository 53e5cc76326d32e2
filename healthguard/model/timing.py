"""Times: the type of a stored time, and the options that say how long things take."""

from typing import Annotated, NamedTuple

from msgspec import Meta

Timestamp = Annotated[float, Meta(extra={"timestamp": True})]
"""Epoch seconds by the controller's clock. Stored fields of this type are moved when that clock was set back."""

EPSILON = 1e-4
"""Slack for comparing differences of epoch seconds."""


class TimingOptions(NamedTuple):
    interval: float = 10.0
    boot_grace: float = 300.0
    stale_after: float = 300.0
    soak: float = 600.0
    release_rest: float = 3600.0
    """After a person releases a node, a `when` finding that is still true leaves the node alone for this long."""
    offline: bool = False
    """Whether no real fleet is behind the core, as in a replay, a policy test or `check`.

    Then no remediation runs, a repair clears its findings at once, and no node is forgotten.
    """

    def step(self, now: float) -> int:
        """The number of the interval that a time is in."""
        return int((now + EPSILON) // self.interval)
