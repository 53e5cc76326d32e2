"""Asks Slurm to reboot a node that is drained and empty.

The order is a plain `scontrol reboot`, because that is the only form that keeps DRAIN after the boot. Any next state,
even DOWN, clears the flag. A reboot lifts a DOWN, so a node that someone else has set DOWN is not rebooted.
"""

import structlog

from healthguard.adapters.schedulers.slurm.nodes import NoAnswerError, SlurmError, SlurmNode, Transport
from healthguard.adapters.schedulers.slurm.own_drain import read_one
from healthguard.adapters.schedulers.slurm.updates import REBOOTING, update_for_reboot
from healthguard.adapters.schedulers.slurm.views import owner_of
from healthguard.model.scheduling import Owner

_POWER = frozenset({"POWER_DOWN", "POWERING_DOWN", "POWERED_DOWN", "POWERING_UP", "FUTURE"})

log = structlog.get_logger(scheduler="slurm")


async def reboot(slurm: Transport, name: str) -> str | None:
    """Returns an error only if no reboot was ordered, and none is under way."""
    try:
        await read_one(slurm, name)
        jobs = await slurm.jobs([name])
        # The node is read again, to keep the time between the read and the write short.
        node = await read_one(slurm, name)
    except SlurmError as error:
        return str(error)
    if node.state & REBOOTING:
        return None
    if obstacle := f"job {jobs[0].name} is still on the node" if jobs else _obstacle(node):
        return obstacle
    if update := update_for_reboot(node):
        await slurm.write({name: update})
    try:
        await slurm.reboot(name)
    except NoAnswerError as error:
        log.warning("a reboot may have been ordered", node=name, cause=str(error))
    except SlurmError as error:
        return str(error)
    return None


def _obstacle(node: SlurmNode) -> str | None:
    state = "+".join(sorted(node.state))
    if not node.readable:
        return "the node's state cannot be read"
    if "DRAIN" not in node.state:
        return "the node is not drained"
    if "DOWN" in node.state and owner_of(node) is not Owner.US:
        return "the node is DOWN for someone else's reason, which a reboot would lift"
    if node.state & _POWER:
        return f"Slurm does not reboot a node that is {state}"
    if "COMPLETING" in node.state or not node.state & {"IDLE", "DOWN"}:
        return f"the node is {state}, which is not empty"
    return None
