"""Takes readings from something that may hang, in a thread of its own."""

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Sampler(Generic[T]):
    """One thread loops on `run_once`. Another calls `ask`, then `wait`, then `take`."""

    def __init__(self, read: Callable[[], T], fresh_for: float, late: Callable[[], None]) -> None:
        """`late` is called when a reading arrives after `wait` has given up on it."""
        self._read, self._fresh_for, self._late = read, fresh_for, late
        self._asked, self._done = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        self._latest: tuple[T, float] | None = None
        self._given_up = False

    def run_once(self) -> None:
        self._asked.wait()
        self._asked.clear()
        try:
            value = self._read()
            with self._lock:
                self._latest = value, time.monotonic()
        finally:
            with self._lock:
                self._done.set()
                late, self._given_up = self._given_up, False
        if late:
            self._late()

    def ask(self) -> None:
        self._done.clear()
        self._asked.set()

    def wait(self, deadline: float) -> None:
        """Waits for the reading until the deadline. It does not wait again for a reading that it gave up on."""
        if not self._given_up:
            self._done.wait(deadline - time.monotonic())
        with self._lock:
            self._given_up = not self._done.is_set()

    def take(self) -> T | None:
        """The latest reading, if it is still fresh. Each reading is returned only once."""
        with self._lock:
            latest, self._latest = self._latest, None
        return latest[0] if latest and time.monotonic() - latest[1] <= self._fresh_for else None
