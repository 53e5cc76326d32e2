"""The protocol by which a decision's writes reach a scheduler. It does no I/O: the caller sends what it hands out."""

from collections import Counter
from collections.abc import Iterable

from healthguard.core.core import Core
from healthguard.core.decision import NodeWrite
from healthguard.core.inputs import WriteDropped, WriteFailed, WriteSucceeded
from healthguard.model.scheduling import Intent


class WriteQueue:
    """Owns one scheduler's writes until they have succeeded. The controller, the tools and the tests all use it.

    Call `add` once a decision is stored. Then call `start`, send the intent, and call `finish`. A node has at most one
    write in flight, and a newer write replaces one that waits. A write that fails waits for the next `start`. If
    the core raises an exception, the write counts as failed.
    """

    def __init__(self, core: Core, scheduler: str) -> None:
        self._core, self._scheduler = core, scheduler
        self.pending: dict[str, NodeWrite] = {}
        """Each node's latest write, by node key."""
        self.failures: Counter[str] = Counter()
        """By node key: how many attempts in a row have failed."""
        self._in_flight: set[str] = set()

    def add(self, writes: Iterable[NodeWrite]) -> list[str]:
        """Takes the writes that are for this scheduler, and returns their nodes' keys."""
        latest = {write.key: write for write in writes if write.scheduler == self._scheduler}
        self.pending |= latest
        return list(latest)

    def start(self, key: str, now: float) -> tuple[NodeWrite, Intent] | None:
        """The intent to send for this node just now, if there is one. A write that is out of date is dropped."""
        write = self.pending.get(key)
        if write is None or key in self._in_flight:
            return None
        try:
            intent = self._core.intent_for(write)
            if intent is None and key in self.failures:
                self._core.apply(WriteDropped(write), now)
        except Exception:
            self.failures[key] += 1
            raise
        if intent is None:
            self._remove(write)
            return None
        self._in_flight.add(key)
        return write, intent

    def finish(self, write: NodeWrite, error: str | None, now: float) -> None:
        self._in_flight.discard(write.key)
        self.failures[write.key] += 1
        if error:
            self._core.apply(WriteFailed(write, error, self.failures[write.key]), now)
        else:
            self._core.apply(WriteSucceeded(write), now)
            self._remove(write)

    def _remove(self, write: NodeWrite) -> None:
        del self.failures[write.key]
        if self.pending[write.key] is write:
            del self.pending[write.key]
