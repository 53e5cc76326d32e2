"""The controller's clock."""

import time


class SteadyClock:
    """Epoch seconds that never jump: a step of the machine's clock must not end a timer or make data stale."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def __call__(self) -> float:
        return self._offset + time.monotonic()

    @property
    def skew(self) -> float:
        """How far the machine's clock has been set forward since the start, in whole seconds."""
        return float(round(time.time() - self()))
