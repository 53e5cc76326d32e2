"""Each node's leaf switches, from `scontrol show topology`.

It is read rarely, in a task of its own, so that it never delays a poll. If it cannot be read, the last result is kept.
The blocks of topology/block are not switches, and are left out.
"""

import asyncio
from collections.abc import Awaitable, Callable

import structlog
from msgspec.structs import replace

from healthguard.adapters.schedulers.slurm.nodes import SlurmError
from healthguard.model.hosts import expand
from healthguard.model.scheduling import NodeView

READ_EVERY = 900.0
RETRY_AFTER = 60.0

log = structlog.get_logger(scheduler="slurm")


def parse_topology(output: bytes) -> dict[str, tuple[str, ...]]:
    """Each node's leaf switches. A higher switch lists all the nodes below it, so only level 0 counts."""
    leaves: dict[str, tuple[str, ...]] = {}
    for line in output.decode(errors="replace").splitlines():
        fields = dict(word.partition("=")[::2] for word in line.split())
        if not (switch := fields.get("SwitchName")) or fields.get("Level") != "0":
            continue
        try:
            nodes = expand(fields.get("Nodes", ""))
        except ValueError:
            continue  # A switch without nodes has "(null)", or nothing.
        for node in nodes:
            leaves[node] = (*leaves.get(node, ()), switch)
    return leaves


class Topology:
    def __init__(self, show: Callable[[], Awaitable[bytes]] | None = None) -> None:
        """Without `show`, no switch is ever known."""
        self._show = show
        self._leaves: dict[str, tuple[str, ...]] = {}

    async def follow(self) -> None:
        failing = False
        while self._show:
            try:
                self._leaves, failing = await asyncio.to_thread(parse_topology, await self._show()), False
            except SlurmError as error:
                if not failing:
                    log.info("cannot read the topology", cause=str(error))
                failing = True
            await asyncio.sleep(RETRY_AFTER if failing else READ_EVERY)

    def add_switches(self, view: NodeView) -> NodeView:
        switches = self._leaves.get(view.name)
        return replace(view, switches=switches) if switches else view
