"""Rate limits by sender."""

from collections.abc import Hashable

BURST_SECONDS = 10.0
_TIDY_FROM = 4096


class RateLimiter:
    """A token bucket for each key, stored as the time when it is full again. One charge may exceed what is left."""

    def __init__(self, per_second: float, burst_seconds: float = BURST_SECONDS) -> None:
        self._cost, self._burst = 1 / per_second, burst_seconds
        self._full_at: dict[Hashable, float] = {}
        self._tidy_at = _TIDY_FROM

    def wait(self, key: Hashable, now: float) -> float:
        """0 if a request may go ahead, or else the seconds until one may."""
        return max(0.0, self._full_at.get(key, now) - now - self._burst)

    def allow(self, key: Hashable, now: float) -> bool:
        """Whether a request may go ahead. If so, it is charged."""
        if allowed := not self.wait(key, now):
            self.charge(key, now)
        return allowed

    def charge(self, key: Hashable, now: float, amount: float = 1) -> None:
        self._full_at[key] = max(self._full_at.get(key, now), now) + amount * self._cost
        if len(self._full_at) > self._tidy_at:
            self._full_at = {key: time for key, time in self._full_at.items() if time > now}
            self._tidy_at = max(_TIDY_FROM, 2 * len(self._full_at))
