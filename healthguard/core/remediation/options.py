"""The life cycle's settings."""

from dataclasses import dataclass

DAY = 86_400.0
PAUSE = "the end of the pause"


@dataclass(frozen=True)
class RemediationOptions:
    max_disrupting: int = 2
    out_timeout: float = 7 * DAY
    emptying_timeout: float = DAY
    evict_deadline: float = 1800.0
    repairing_timeout: float = 1800.0
    verifying_timeout: float = 3600.0
    """Beyond the soak."""
    probation: float = DAY
    remember: float = 30 * DAY
    hold_after: int = 3
    """Relapses within `remember` before a node is held. 0 never holds."""
    check_every: float | None = None
