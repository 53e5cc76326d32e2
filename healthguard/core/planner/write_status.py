"""What the planner knows of its writes that have not succeeded yet. None of it is stored."""

from collections.abc import Collection, Iterable, Mapping

from healthguard.core.decision import NodeWrite
from healthguard.core.undo import UndoDict, UndoLog, UndoSet


class WriteStatus:
    """Knows which writes are still current, and which are stuck. The planner owns it."""

    def __init__(self, schedulers: Iterable[str], undo: UndoLog) -> None:
        self.stuck = UndoDict[tuple[str, str], str](undo)
        """By scheduler and node key: why a write keeps failing, or cannot be tried."""
        self.errors = UndoDict[tuple[str, str], str](undo)
        """By scheduler and node key: why the last attempt at a write failed, even if it was the first."""
        self.overdue = UndoSet[str](undo)
        """The nodes whose schedulers have taken too long to show a write. `OutcomeWatch` keeps this."""
        self.deeds = UndoDict[str, str](undo)
        """By node key: what remediation has done to its work and to repair it, in words. It is made from records."""
        self.in_repair = UndoSet[str](undo)
        """The nodes with a repair step that has been ordered and has not ended."""
        self.unfenced = UndoSet[tuple[str, str]](undo)
        """By scheduler and node key: where a former leader's write may still arrive, until one of ours has succeeded.
        """
        self.read_errors = UndoDict(undo, dict.fromkeys(schedulers, "not read yet"))
        """Why each stale scheduler cannot be read."""
        self._unwritable = UndoSet[tuple[str, str]](undo)
        """The part of `stuck` that waits for a scheduler to be read."""
        self._first_valid_round = UndoDict[str, Mapping[str, int]](undo)
        """By node key, then by scheduler."""

    def issued(self, key: str, writes: list[NodeWrite]) -> None:
        """These are all of a node's writes in this round. Earlier ones to the same schedulers stay valid."""
        before = self._first_valid_round.pop(key, {})
        if writes:
            self._first_valid_round[key] = {one.scheduler: before.get(one.scheduler, one.round) for one in writes}

    def invalidate(self, key: str) -> None:
        self._first_valid_round.pop(key, None)

    def is_current(self, write: NodeWrite) -> bool:
        first = self._first_valid_round.get(write.key, {}).get(write.scheduler)
        return first is not None and write.round >= first

    def set_stuck(self, scheduler: str, key: str, error: str | None) -> bool:
        """Returns whether the node's writes have become stuck, or have stopped being stuck."""
        before = self.stuck.pop((scheduler, key), None)
        if error:
            self.stuck[scheduler, key] = error
        else:
            self.errors.pop((scheduler, key), None)
        return bool(error) != bool(before)

    def set_deeds(self, key: str, words: str, in_repair: bool) -> None:
        self.in_repair.put(key, in_repair)
        if not words:
            self.deeds.pop(key, None)
        elif words != self.deeds.get(key):
            self.deeds[key] = words

    def set_unwritable(self, key: str, schedulers: Collection[str]) -> bool:
        """The node should be out in these schedulers, which have not shown it yet. Returns as `set_stuck` does."""
        changed = False
        for scheduler, error in self.read_errors.items():
            if scheduler in schedulers or (scheduler, key) in self._unwritable:
                self._unwritable.put((scheduler, key), scheduler in schedulers)
                changed |= self.set_stuck(scheduler, key, error if scheduler in schedulers else None)
        return changed

    def scheduler_read(self, scheduler: str) -> list[str]:
        """Returns the nodes that waited for this."""
        self.read_errors.pop(scheduler, None)
        keys = [key for one, key in self._unwritable if one == scheduler]
        for key in keys:
            self._unwritable.discard((scheduler, key))
            self.set_stuck(scheduler, key, None)
        return keys
