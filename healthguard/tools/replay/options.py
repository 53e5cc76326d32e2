"""What a replay is told, beyond the policy and the controller's options."""

from dataclasses import dataclass
from datetime import UTC

from healthguard.model.routes import Hours

NIGHT = Hours(UTC, start=22 * 60, end=7 * 60)


@dataclass(frozen=True)
class ReplayOptions:
    repair_after: float | None = None
    """How long after a fault a repair is assumed. With None, only a repair that the history shows counts."""
    night: Hours = NIGHT
    step: float | None = None
    """The time between samples, if they are a Prometheus's history."""
    distributions: bool = False
    """Whether to sample the values that thresholds are compared with."""
