"""Makes a node view from a Slurm node. No I/O."""

import re
from functools import lru_cache

from healthguard.adapters.schedulers.slurm.nodes import SlurmNode
from healthguard.adapters.schedulers.slurm.notes import NodeNote, read_note
from healthguard.model.findings import Action
from healthguard.model.scheduling import NodeView, Owner
from healthguard.model.text import one_line

PREFIX = "healthguard:"
APPENDED = " : "
"""What Slurm puts between a reason and its own additions, such as `reboot issued`."""
NOT_RESPONDING = "Not responding"
WAKE_TIMED_OUT = "ResumeTimeout reached"
OLD_RELEASED = "released by healthguard"
"""Earlier releases left this reason on a node that they returned."""

STOPPED = frozenset({"DRAIN", "DOWN", "FAIL"})
REBOOTING = frozenset({"REBOOT_REQUESTED", "REBOOT_ISSUED"})
BUSY = frozenset({"ALLOCATED", "MIXED", "COMPLETING"})
_OFF = frozenset({"POWERED_DOWN", "POWERING_DOWN", "POWERING_UP", "FUTURE"})
_MAINT = frozenset({"MAINTENANCE", "MAINT"})
MIG_TYPE = re.compile(r"\dg\.\d+gb")
MAX_WHOLE_GPUS = 16
"""A higher count is taken for one of slices, whose type has another name or none."""
_SOCKETS = re.compile(r"\([^)]*\)")


def powered_down(node: SlurmNode) -> bool:
    """Whether it is off, on its way down or up, or about to go down. A node that waits for its jobs to end is on."""
    return not node.state.isdisjoint(_OFF) or ("POWER_DOWN" in node.state and node.state.isdisjoint(BUSY))


def reservation_of(node: SlurmNode) -> str | None:
    maint = not node.state.isdisjoint(_MAINT)
    if not maint and "RESERVED" not in node.state:
        return None
    named = f"the reservation {one_line(node.reservation, 100)}" if node.reservation else "a reservation"
    return f"{named} (MAINT)" if maint else named


def timed_out(node: SlurmNode) -> bool:
    """Whether it is DOWN because a reboot or a power-up took longer than ResumeTimeout."""
    return "DOWN" in node.state and node.reason.endswith(("reboot timed out", WAKE_TIMED_OUT))


def lost_drain(node: SlurmNode) -> bool:
    """Whether Slurm has removed the drain because a boot timed out. After a reboot, only version 22.05 does so."""
    if not timed_out(node) or "DRAIN" in node.state:
        return False
    note = read_note(node)
    return _has_our_reason(node) or bool(note and note.rebooted)


def lost_reason(node: SlurmNode) -> bool:
    """Whether Slurm has erased the reason of our drain.

    Version 22.05 does so when it powers a node up, and every version does when a power-down cancels a reboot.
    """
    if node.reason not in ("", WAKE_TIMED_OUT) or not ("DRAIN" in node.state or timed_out(node)):
        return False
    note = read_note(node)
    return bool(note and note.rebooted)


def _has_our_reason(node: SlurmNode) -> bool:
    return node.reason.startswith(PREFIX) and not node.stale_reason


def owner_of(node: SlurmNode) -> Owner:
    """Says who has stopped the node. An unreadable node counts as someone else's, so that we never change it.

    Our reason counts only together with the state, because some versions keep the reason after a resume.
    """
    if not node.readable:
        return Owner.OTHERS
    if node.state.isdisjoint(STOPPED):
        return Owner.NOBODY
    ours = _has_our_reason(node) and ("DRAIN" in node.state or timed_out(node))
    return Owner.US if ours or lost_reason(node) else Owner.OTHERS


def cleaned_reason(node: SlurmNode) -> str | None:
    """The reason that a node should have in place of one that is left from our drain. None if it has no such reason.

    Without slurmdbd, Slurm 23.11 to 25.11 keep a reason after a resume, and no update can clear it. Slurm replaces such
    a reason with its own only if it is `Not responding`. To any other it appends, or it drops its own.
    """
    left, _, appended = node.reason.partition(APPENDED)
    if not (left.startswith(PREFIX) or left == OLD_RELEASED or left == appended == NOT_RESPONDING):
        return None
    owner = owner_of(node)
    if owner is Owner.US or not node.readable or node.state & REBOOTING:
        return None
    if owner is Owner.NOBODY:
        return NOT_RESPONDING
    if "DOWN" not in node.state:
        return "drained by Slurm; see slurmctld's log for the cause"
    # ReturnToService=1 returns a node only if its whole reason is `Not responding`.
    return appended.rpartition(APPENDED)[2] or usual_down_reason(node)


def usual_down_reason(node: SlurmNode) -> str:
    """The reason that Slurm gives a node which it sets DOWN, if the node has none yet."""
    return NOT_RESPONDING if "NOT_RESPONDING" in node.state else "Node unexpectedly rebooted"


def view_of(node: SlurmNode) -> NodeView:
    owner = owner_of(node)
    note = read_note(node)
    mark = note.mark if note else None
    if owner is Owner.US:
        action = Action.CORDON
    elif node.prior_weight is not None or (note and note.weight and note.weight.ours == node.weight):
        action = Action.AVOID
    else:
        action = Action.NONE
    return NodeView(
        name=node.name,
        machine_id=one_line(node.instance_id) or None,
        booted_at=node.boot_time,
        gpus=count_gpus(node.gres),
        whole_gpus=whole_gpus(node.gres),
        gpus_sliced=MIG_TYPE.search(node.gres) is not None,
        gpus_configured=not any(flag.startswith("DYNAMIC") for flag in node.state),
        partitions=node.partitions,
        features=node.features,
        powered_down=powered_down(node),
        automation="a reboot" if node.rebooting or node.state & REBOOTING else None,
        reservation=reservation_of(node),
        action=action,
        stopped_by=owner,
        reason=None if owner is Owner.NOBODY else one_line(node.reason) or None,
        mark=mark,
        unreadable=mark is None and (note is not None or owner is Owner.US),
        drift=_drift(node, note),
    )


def _drift(node: SlurmNode, note: NodeNote | None) -> str:
    if node.reason and cleaned_reason(node):
        return f"left-over reason, weight={node.weight}"
    return f"weight={node.weight}" if note and note.weight else "drain lost" if lost_drain(node) else ""


@lru_cache(maxsize=1024)
def count_gpus(gres: str) -> int | None:
    """Counts the GPUs in a Gres such as `gpu:a100:4(S:0,1),gpu:1g.5gb:7,shard:32`. None when it names no GPU."""
    entries = [entry.split(":") for entry in _SOCKETS.sub("", gres).split(",")]
    counts = [int(words[-1]) if words[-1].isdecimal() else 1 for words in entries if words[0] == "gpu"]
    return sum(counts) if counts else None


@lru_cache(maxsize=1024)
def whole_gpus(gres: str) -> int | None:
    """Slurm counts shares as `shard` or `mps`. So its `gpu` are whole GPUs, unless they are MIG slices."""
    count = count_gpus(gres)
    return count if count and count <= MAX_WHOLE_GPUS and not MIG_TYPE.search(gres) else None
