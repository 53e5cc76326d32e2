"""Takes our drains, Weights and notes off Slurm's nodes, with the updates that a release would send."""

from collections.abc import Sequence

from healthguard.adapters.schedulers.base import MarkCleaner, MarkedNode
from healthguard.adapters.schedulers.slurm.nodes import SlurmError, SlurmNode, Transport
from healthguard.adapters.schedulers.slurm.notes import read_note
from healthguard.adapters.schedulers.slurm.scheduler import SlurmScheduler
from healthguard.adapters.schedulers.slurm.views import cleaned_reason, owner_of
from healthguard.model.errors import UserError
from healthguard.model.findings import Action
from healthguard.model.scheduling import Intent, Owner


class SlurmMarkCleaner(MarkCleaner):
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def find(self) -> list[MarkedNode]:
        try:
            nodes = await self._transport.read()
        except SlurmError as error:
            raise UserError(str(error)) from None
        return [marked for marked in map(_marked, nodes.values()) if marked.marks]

    async def lift(self, nodes: Sequence[str]) -> dict[str, str]:
        intents = [Intent(node=name, action=Action.NONE) for name in nodes]
        return await SlurmScheduler(self._transport, interval=1).apply(intents)

    async def close(self) -> None:
        await self._transport.close()


def _marked(node: SlurmNode) -> MarkedNode:
    note = read_note(node)
    marks = ["drain"] if owner_of(node) is Owner.US else []
    if note and note.weight and note.weight.ours == node.weight:
        marks.append("weight")
    if note is not None:
        marks.append("note")
    if "healthguard" in node.reason and cleaned_reason(node):
        marks.append("reason")
    return MarkedNode(node.name, tuple(marks), note.mark.cluster if note and note.mark else None)
