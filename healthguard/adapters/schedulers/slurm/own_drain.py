"""Lets a node drain itself within the disruption budget, with no controller to coordinate the nodes.

The node counts our drains, drains itself, counts again, and undoes its drain if the count is over the limit. Of the
nodes that keep their drain, the last to count has seen all the others, so a race never exceeds the limit. All the
nodes in a race may undo their drains, so each tries again after a random wait.
"""

import asyncio
import random
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from healthguard.adapters.schedulers.slurm.nodes import NodeUpdate, SlurmError, SlurmNode, Transport
from healthguard.adapters.schedulers.slurm.notes import read_note
from healthguard.adapters.schedulers.slurm.updates import UnsafeUpdateError, changed_fields, update_for
from healthguard.adapters.schedulers.slurm.views import owner_of
from healthguard.model.directive import BY_NODE, Cause
from healthguard.model.findings import Action
from healthguard.model.scheduling import MARK_VERSION, Intent, Mark, Owner

TRIES = 3
MAX_PAUSE = 0.5
MAX_MARKED = 16


def mark_on(node: SlurmNode) -> Mark | None:
    note = read_note(node)
    return note.mark if note else None


def intent_for(name: str, cluster: str, boot_id: str, causes: Sequence[Cause]) -> Intent:
    more = f" (and {len(causes) - 1} more)" if len(causes) > 1 else ""
    findings = tuple(cause.finding for cause in causes[:MAX_MARKED])
    mark = Mark(MARK_VERSION, cluster, findings, {BY_NODE: boot_id})
    return Intent(node=name, action=Action.CORDON, reason=causes[0].reason + more, mark=mark)


async def read_one(slurm: Transport, name: str) -> SlurmNode:
    return _pick(await slurm.read([name]), name)


async def write(slurm: Transport, node: SlurmNode, intent: Intent) -> None:
    try:
        update = update_for(node, intent)
    except UnsafeUpdateError as error:
        raise SlurmError(f"{node.name} cannot be changed: {error}") from None
    if update and (errors := await slurm.write({node.name: update})):
        raise SlurmError(errors[node.name])


async def drain(slurm: Transport, intent: Intent, limit: int | None) -> bool:
    """Returns whether the node is drained now, by anyone. With no limit, nothing is counted. Raises SlurmError."""
    for attempt in range(TRIES):
        await asyncio.sleep(random.uniform(0, MAX_PAUSE * attempt))
        full = limit is not None and _count(await slurm.read()) >= limit
        # Counting can be slow, so the node is read again. This keeps the time between the read and the write short.
        before = await read_one(slurm, intent.node)
        if full or owner_of(before) is not Owner.NOBODY:
            return "DRAIN" in before.state
        try:
            await write(slurm, before, intent)
            nodes = await slurm.read([intent.node] if limit is None else None)
        except SlurmError:
            if await _undo_drain(slurm, before, intent):
                return True
            raise
        if limit is None or _count(nodes) <= limit:
            return "DRAIN" in _pick(nodes, intent.node).state
        if await _undo_drain(slurm, before, intent):
            return True
    return False


async def _undo_drain(slurm: Transport, before: SlurmNode, intent: Intent) -> bool:
    """Restores the node. Returns whether it is still drained, as when someone else has taken over the drain."""
    node = await read_one(slurm, intent.node)
    if owner_of(node) is not Owner.US or mark_on(node) != intent.mark:
        return "DRAIN" in node.state
    try:
        undo = update_for(node, Intent(node=node.name, action=Action.NONE)) or NodeUpdate()
    except UnsafeUpdateError:
        return True
    restored = changed_fields(node, before.weight, before.comment, before.extra)
    undo = replace(restored, state=undo.state, reason=undo.reason)
    return bool(await slurm.write({node.name: undo})) and "DRAIN" in (await read_one(slurm, node.name)).state


def _count(nodes: Mapping[str, SlurmNode]) -> int:
    return sum(owner_of(node) is Owner.US for node in nodes.values())


def _pick(nodes: Mapping[str, SlurmNode], name: str) -> SlurmNode:
    if name not in nodes:
        raise SlurmError(f"Slurm has no node called '{name}'")
    return nodes[name]
