"""Remembers the few things about a node that Slurm forgets between two reads. No I/O.

This is kept in memory only. Without it, each node is judged by what Slurm shows now, which errs on the side of leaving
things as they are.
"""

from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from healthguard.adapters.schedulers.slurm.nodes import NodeUpdate, SlurmNode
from healthguard.adapters.schedulers.slurm.notes import NodeNote, WeightChange, read_note
from healthguard.adapters.schedulers.slurm.views import PREFIX, REBOOTING, STOPPED
from healthguard.model.directive import BY_NODE


class _Memory(NamedTuple):
    weight: WeightChange | None = None
    """Our change of Weight, for as long as the node has that Weight."""
    rebooting: bool = False
    slurmd_started: float | None = None
    """As it was when Slurm last showed the boot time."""
    stale_reason: str = ""
    """Our reason, if it was seen on the node after the drain had ended."""


class NodeHistory:
    """Owns a memory for each node that has something of ours on it. The scheduler passes each read through it."""

    def __init__(self) -> None:
        self._memories: dict[str, _Memory] = {}

    def recall(self, node: SlurmNode) -> SlurmNode:
        """The node, with what is known from earlier reads. Each node's reads must come in order."""
        before = self._memories.get(node.name)
        if not node.readable or not (before or "healthguard" in node.reason + node.comment + node.extra):
            return node
        before, note = before or _Memory(), read_note(node)
        weight = (note and note.weight) or before.weight
        weight = weight if weight and weight.ours == node.weight else None
        in_service = node.state.isdisjoint(STOPPED)
        # A resume makes Slurm forget the boot time until the node registers again, which can take minutes.
        restarted = node.boot_time is None and before.slurmd_started not in (None, node.slurmd_started)
        rebooting = bool(note) and in_service and (before.rebooting or restarted)
        stale = node.reason.startswith(PREFIX) and (
            in_service or (node.reason == before.stale_reason and not _drained_itself(note))
        )
        if note or weight or stale:
            self._memories[node.name] = _Memory(
                weight,
                rebooting or not node.state.isdisjoint(REBOOTING),
                before.slurmd_started if node.boot_time is None else node.slurmd_started,
                node.reason if stale else "",
            )
        else:
            self._memories.pop(node.name, None)
        return replace(node, prior_weight=weight.prior if weight else None, rebooting=rebooting, stale_reason=stale)

    def will_write(self, name: str, update: NodeUpdate) -> None:
        """A reason that we write is not stale, even if it has the same words as the stale one."""
        if update.reason and (memory := self._memories.get(name)):
            self._memories[name] = memory._replace(stale_reason="")

    def keep_only(self, names: Collection[str]) -> None:
        self._memories = {name: memory for name, memory in self._memories.items() if name in names}


def _drained_itself(note: NodeNote | None) -> bool:
    return bool(note and note.mark and BY_NODE in note.mark.boots)
