"""Asks Slurm to reboot a node that is drained and empty, or to power up one that is drained.

The order is a plain `scontrol reboot`, because that is the only form that keeps DRAIN after the boot. Any next state,
even DOWN, clears the flag. A reboot lifts a DOWN, so a node that someone else has set DOWN is not rebooted.
"""

import asyncio
import time
from collections.abc import Collection

import structlog
from msgspec.structs import replace

from healthguard.adapters.schedulers.slurm.nodes import (
    CannotRebootError,
    NoAnswerError,
    NodeUpdate,
    SlurmError,
    SlurmNode,
    Transport,
)
from healthguard.adapters.schedulers.slurm.own_drain import read_one
from healthguard.adapters.schedulers.slurm.reservations import covering
from healthguard.adapters.schedulers.slurm.updates import update_for_reboot
from healthguard.adapters.schedulers.slurm.views import REBOOTING, owner_of, powered_down, reservation_of
from healthguard.model.repairs import NotNow
from healthguard.model.scheduling import Owner
from healthguard.model.text import one_line

FLAGS_FOLLOW_WITHIN = 6.0
"""How long Slurm takes to show on a node that a reservation has begun."""
_POWER = frozenset({"POWER_DOWN", "POWERING_DOWN", "POWERED_DOWN", "POWERING_UP", "FUTURE"})

log = structlog.get_logger(scheduler="slurm")


async def reboot(slurm: Transport, name: str, despite: Collection[str] = ()) -> str | None:
    """Returns an error only if no reboot was ordered, and none is under way. It is a `NotNow` if it may pass."""
    try:
        await read_one(slurm, name)
        jobs = await slurm.jobs([name])
        reservation = None if "reservation" in despite else await _reservation(slurm, name)
        # The node is read again, to keep the time between the read and the write short.
        node = await read_one(slurm, name)
    except SlurmError as error:
        return NotNow(error)
    if node.state & REBOOTING:
        return None
    if obstacle := f"job {jobs[0].name} is still on the node" if jobs else _obstacle(node, despite):
        return NotNow(obstacle)
    if reservation:
        return NotNow(f"the node is in {reservation}")
    if update := update_for_reboot(node):
        await slurm.write({name: update})
    try:
        await slurm.reboot(name)
    except NoAnswerError as error:
        log.warning("a reboot may have been ordered", node=name, cause=str(error))
    except CannotRebootError as error:
        return str(error)
    except SlurmError as error:
        return NotNow(error)
    return None


async def wake(slurm: Transport, name: str, despite: Collection[str] = ()) -> str | None:
    """Returns an error unless the node is up, or has been ordered to power up. POWER_UP leaves DRAIN as it is."""
    reservation = None if "reservation" in despite else await _reservation(slurm, name)
    try:
        node = await read_one(slurm, name)
    except SlurmError as error:
        return str(error)
    if node.readable and (not powered_down(node) or node.state & {"POWER_UP", "POWERING_UP"}):
        return None
    if obstacle := _not_ours(node, despite):
        return obstacle
    if reservation:
        return f"the node is in {reservation}"
    if "FUTURE" in node.state:
        return "Slurm does not power up a node that is FUTURE"
    if "POWERED_DOWN" not in node.state or node.state & {"POWER_DOWN", "POWERING_DOWN"}:
        return "the node is still powering down, and Slurm does not power it up before SuspendTimeout has passed"
    note = update_for_reboot(node) if owner_of(node) is Owner.US else None
    return (await slurm.write({name: replace(note or NodeUpdate(), state="POWER_UP")})).get(name)


async def _reservation(slurm: Transport, name: str) -> str | None:
    """If Slurm does not list its reservations, this waits until the node's own flags would show one."""
    try:
        return covering(await slurm.reservations(), name, time.time())
    except SlurmError as error:
        log.warning("cannot list the reservations", node=name, cause=str(error))
    await asyncio.sleep(FLAGS_FOLLOW_WITHIN)
    return None


def _not_ours(node: SlurmNode, despite: Collection[str]) -> str | None:
    """Says why the node is not ours to boot."""
    if not node.readable:
        return "the node's state cannot be read"
    if "DRAIN" not in node.state:
        return "the node is not drained"
    if "DOWN" in node.state and owner_of(node) is not Owner.US:
        return "the node is DOWN for someone else's reason, which a reboot would lift"
    if owner_of(node) is not Owner.US and "drain" not in despite:
        return f"someone else has drained the node: {one_line(node.reason, 200) or 'no reason is given'}"
    reservation = None if "reservation" in despite else reservation_of(node)
    return reservation and f"the node is in {reservation}"


def _obstacle(node: SlurmNode, despite: Collection[str]) -> str | None:
    state = "+".join(sorted(node.state))
    if obstacle := _not_ours(node, despite):
        return obstacle
    if node.state & _POWER:
        return f"Slurm does not reboot a node that is {state}"
    if "COMPLETING" in node.state or not node.state & {"IDLE", "DOWN"}:
        return f"the node is {state}, which is not empty"
    return None
