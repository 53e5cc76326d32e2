"""Makes a node view from a Slurm node. No I/O."""

import re
from functools import lru_cache

from healthguard.adapters.schedulers.slurm.nodes import SlurmNode
from healthguard.adapters.schedulers.slurm.notes import read_note
from healthguard.model.findings import Action
from healthguard.model.scheduling import NodeView, Owner
from healthguard.model.text import one_line

PREFIX = "healthguard:"
_STOPPED = frozenset({"DRAIN", "DOWN", "FAIL"})
_OFF = frozenset({"POWERED_DOWN", "POWERING_DOWN", "POWERING_UP", "FUTURE"})
_SOCKETS = re.compile(r"\([^)]*\)")


def timed_out(node: SlurmNode) -> bool:
    """Whether it is DOWN because a reboot took longer than ResumeTimeout."""
    return "DOWN" in node.state and node.reason.endswith("reboot timed out")


def lost_drain(node: SlurmNode) -> bool:
    """Whether Slurm has removed the drain because our reboot timed out, as version 22.05 does."""
    if not timed_out(node) or "DRAIN" in node.state:
        return False
    note = read_note(node)
    return node.reason.startswith(PREFIX) or bool(note and note.rebooted)


def owner_of(node: SlurmNode) -> Owner:
    """Says who has stopped the node. An unreadable node counts as someone else's, so that we never change it.

    Our reason counts only together with the state, because some versions keep the reason after a resume.
    """
    if not node.readable:
        return Owner.OTHERS
    if node.reason.startswith(PREFIX) and ("DRAIN" in node.state or timed_out(node)):
        return Owner.US
    return Owner.NOBODY if node.state.isdisjoint(_STOPPED) else Owner.OTHERS


def view_of(node: SlurmNode) -> NodeView:
    owner = owner_of(node)
    note = read_note(node)
    mark = note.mark if note else None
    if owner is Owner.US:
        action = Action.CORDON
    elif note and note.weight and note.weight.ours == node.weight:
        action = Action.AVOID
    else:
        action = Action.NONE
    return NodeView(
        name=node.name,
        booted_at=node.boot_time,
        gpus=count_gpus(node.gres),
        partitions=node.partitions,
        features=node.features,
        powered_down=not node.state.isdisjoint(_OFF),
        action=action,
        stopped_by=owner,
        reason=None if owner is Owner.NOBODY else one_line(node.reason) or None,
        mark=mark,
        unreadable=mark is None and (note is not None or owner is Owner.US),
        drift=f"weight={node.weight}" if note and note.weight else "drain lost" if lost_drain(node) else "",
    )


@lru_cache(maxsize=1024)
def count_gpus(gres: str) -> int | None:
    """Counts the GPUs in a Gres such as `gpu:a100:4(S:0,1),gpu:1g.5gb:7,shard:32`. None when it names no GPU."""
    entries = [entry.split(":") for entry in _SOCKETS.sub("", gres).split(",")]
    counts = [int(words[-1]) if words[-1].isdecimal() else 1 for words in entries if words[0] == "gpu"]
    return sum(counts) if counts else None
