"""Works out the one update that makes a node match an intent. No I/O.

The update changes only what is ours. It sends RESUME only to a node that our own reboot has left DOWN. If someone else
has stopped the node, it sets a state or a reason in only two cases: to adopt their drain, and to restore a drain that
Slurm removed during our reboot. Slurm itself counts as someone else.
"""

import unicodedata

from msgspec.structs import replace

from healthguard.adapters.schedulers.slurm.nodes import NodeUpdate, SlurmNode
from healthguard.adapters.schedulers.slurm.notes import NodeNote, WeightChange, place_note, read_note
from healthguard.adapters.schedulers.slurm.views import PREFIX, lost_drain, owner_of, timed_out
from healthguard.model.findings import Action
from healthguard.model.scheduling import Intent, Owner
from healthguard.model.text import one_line

AVOID_WEIGHT = 1_000_000_000
"""It is added to a node's Weight, so avoided nodes keep their order. It is above the weights that sites use."""
MAX_WEIGHT = 0xFFFFFFF0
MAX_REASON = 200
RELEASED = "released by healthguard"
"""Replaces our reason. Some versions keep a reason after the drain, and the next drain would then look like ours."""

REBOOTING = frozenset({"REBOOT_REQUESTED", "REBOOT_ISSUED"})

_APPENDED = " : "
"""What Slurm puts between a reason and its own additions, such as `reboot issued`."""


class UnsafeUpdateError(Exception):
    """The node cannot be changed safely in its present state. The text says why."""


def reason_for(text: str) -> str:
    """Our reason as Slurm will hold it: one short ASCII line without double quotes, which scontrol would interpret."""
    letters = unicodedata.normalize("NFKD", one_line(text).replace("°", ""))
    plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    words = plain.encode("ascii", "replace").decode().replace('"', "'").split()
    return one_line(" ".join([PREFIX, *words]).replace(" :", ":"), MAX_REASON)


def changed_fields(node: SlurmNode, weight: int, comment: str, extra: str) -> NodeUpdate:
    """An update with those of the values that the node does not have yet."""
    return NodeUpdate(
        weight=None if weight == node.weight else weight,
        comment=None if comment == node.comment else comment,
        extra=None if extra == node.extra else extra,
    )


def update_for_reboot(node: SlurmNode) -> NodeUpdate | None:
    """Adds to our note that the reboot to come is ours. None when there is nothing to write."""
    note = read_note(node)
    if not note or not note.mark or note.rebooted:
        return None
    comment, extra = place_note(node, replace(note, rebooted=True))
    return changed_fields(node, node.weight, comment, extra)


def update_for(node: SlurmNode, intent: Intent) -> NodeUpdate | None:
    """None when there is nothing to write. Raises UnsafeUpdateError."""
    if not node.readable:
        raise UnsafeUpdateError("its state cannot be read")
    owner = owner_of(node)
    if intent.confirmed and owner is not Owner.US and intent.action is not Action.NONE:
        return None

    found = read_note(node)
    weights, rebooted = (found.weight, found.rebooted) if found else (None, False)
    prior = weights.prior if weights and weights.ours == node.weight else node.weight
    if intent.action is Action.AVOID:
        weight = max(prior, min(prior + AVOID_WEIGHT, MAX_WEIGHT))
        note: NodeNote | None = NodeNote(intent.mark, WeightChange(prior, weight))
    else:
        weight = prior
        note = NodeNote(intent.mark, rebooted=rebooted) if intent.action.out and intent.mark else None
    comment, extra = (node.comment, node.extra) if note == found else place_note(node, note)

    if lost_drain(node) and (intent.action.out or owner is Owner.OTHERS):
        stop = NodeUpdate(state="DRAIN", reason=node.reason)
    elif intent.action.out and owner is Owner.OTHERS and _may_adopt(node, intent.adopt):
        stop = NodeUpdate(reason=reason_for(intent.reason))
    elif intent.action.out:
        stop = _drain(node, owner, reason_for(intent.reason))
    elif owner is Owner.US:
        stop = _undrain(node, rebooted)
    elif owner is Owner.NOBODY and found and node.reason.startswith(PREFIX):
        stop = NodeUpdate(reason=RELEASED)
    else:
        stop = NodeUpdate()

    update = replace(changed_fields(node, weight, comment, extra), state=stop.state, reason=stop.reason)
    return None if update == NodeUpdate() else update


def _may_adopt(node: SlurmNode, prefix: str | None) -> bool:
    """The reason is compared as the view shows it. An empty prefix would match every drain, and so matches none."""
    return bool(prefix and "DRAIN" in node.state and one_line(node.reason).startswith(prefix))


def _drain(node: SlurmNode, owner: Owner, reason: str) -> NodeUpdate:
    if owner is Owner.OTHERS:
        return NodeUpdate()
    if owner is Owner.US:
        ours, separator, appended = node.reason.partition(_APPENDED)
        return NodeUpdate() if ours == reason else NodeUpdate(reason=reason + separator + appended)
    if node.state & {"ALLOCATED", "MIXED"} and node.state & {"POWERING_UP", "POWERED_DOWN"}:
        raise UnsafeUpdateError("it is powering up for a job, which a drain would end")
    return NodeUpdate(state="DRAIN", reason=reason)


def _undrain(node: SlurmNode, rebooted: bool) -> NodeUpdate:
    if node.state & REBOOTING:
        raise UnsafeUpdateError("it waits for a reboot, which may depend on the drain")
    if "INVALID_REG" in node.state:
        raise UnsafeUpdateError("Slurm refuses to undrain it until its slurmd registers with valid resources")
    if "DOWN" not in node.state:
        return NodeUpdate(state="UNDRAIN", reason=RELEASED)
    if rebooted and timed_out(node) and "NOT_RESPONDING" not in node.state:
        return NodeUpdate(state="RESUME", reason=RELEASED)
    # Slurm itself has set the node DOWN: a person would have replaced our reason, and Slurm keeps an existing one.
    # The node gets the reason that Slurm would have given it, because ReturnToService=1 looks for those words.
    appended = node.reason.partition(_APPENDED)[2]
    usual = "Not responding" if "NOT_RESPONDING" in node.state else "Node unexpectedly rebooted"
    return NodeUpdate(state="UNDRAIN", reason=usual if appended in ("", "reboot issued") else appended)
