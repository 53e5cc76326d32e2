"""Adds what only the controller knows to a node's explanation: the store's history, and its adapters' troubles."""

import asyncio

from healthguard.adapters.store.store import StoreError
from healthguard.controller.controller import Controller
from healthguard.controller.dispatcher import ChannelStatus
from healthguard.core.explain import Troubles, explain, nearest
from healthguard.core.explain_timeline import MAX_MOMENTS
from healthguard.core.fleet.subjects import Node
from healthguard.model.errors import UserError
from healthguard.model.explanation import Explanation
from healthguard.model.findings import Finding
from healthguard.model.text import one_line, plural

HISTORY_TIMEOUT = 5.0


def find_node(controller: Controller, name: str) -> Node:
    """Raises UserError, with the nearest names."""
    fleet = controller.core.engine.fleet
    if (node := fleet.find(name)) and node.present:
        return node
    if node:
        raise UserError(f"'{node.name}' has left its scheduler; `healthguard evidence` still has its history")
    near = nearest(name, (one for one in fleet.nodes.values() if one.present))
    raise UserError(
        f"no node is called '{one_line(name, 100)}'" + (f"; did you mean {' or '.join(near)}?" if near else "")
    )


async def explain_node(controller: Controller, name: str) -> Explanation:
    """It answers while the store fails or hangs, which is when it is needed most. Raises UserError."""
    controller.decide()
    node, history_error = find_node(controller, name), None
    cleared: list[Finding] = []
    try:
        async with asyncio.timeout(HISTORY_TIMEOUT):
            await controller.stored()
            cleared = await controller.history(node.name, MAX_MOMENTS + 1)
    except (StoreError, TimeoutError) as error:
        history_error = one_line(str(error)) or "the store does not answer"
    troubles = Troubles(
        schedulers={scheduler: link.error for scheduler, link in controller.reconcilers.items() if link.error},
        channels={one.channel: _trouble(one) for one in controller.dispatcher.status() if one.last_error},
        store=controller.committer.error,
        history=history_error,
    )
    return explain(controller.core, find_node(controller, name), cleared, troubles, controller.clock())


def _trouble(channel: ChannelStatus) -> str:
    """A refusal is shown until history is pruned, so it can be far older than the incident."""
    if channel.pending or not channel.refused:
        return f"{channel.pending} waiting: {channel.last_error}"
    return f"it has refused {plural(channel.refused, 'message')}, perhaps of another incident: {channel.last_error}"
