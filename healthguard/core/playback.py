"""Tells a core that has no schedulers what a recording says beside its reports."""

import math
from contextlib import suppress

from healthguard.core.core import Core
from healthguard.core.inputs import NodeChanged, NodeRemoved, RunCommand
from healthguard.core.rules.for_state import ForStateStore
from healthguard.model import recording as lines
from healthguard.model.commands import Command, CommandRequest
from healthguard.model.errors import UserError
from healthguard.model.samples import Samples
from healthguard.model.scheduling import NodeView


def play(core: Core, note: lines.Note, now: float) -> None:
    engine = core.engine
    match note:
        case lines.Header():
            engine.expects_all = not note.schedulers
        case lines.Gap():
            _pass_gap(core, note)
        case lines.Listed():
            fields = {name: getattr(note, name) for name in note.__struct_fields__[2:]}
            core.apply(NodeChanged(note.scheduler, NodeView(**fields)), now)
        case lines.Unlisted():
            core.apply(NodeRemoved(note.scheduler, note.name), now)
        case lines.Held():
            engine.attribution.holdings(note.scheduler, note.nodes, note.complete, now)
        case lines.JobsUnread():
            engine.attribution.failed(note.scheduler, now)
        case lines.JobValues():
            core.apply(note.job, now)
        case lines.Queried():
            if signal := engine.policy.registry.find(note.scope, note.signal):
                engine.ingest_samples(Samples(signal, note.values, note.combine, note.source), now)
        case lines.Released(command=False):
            for node in filter(None, map(engine.fleet.find, note.nodes)):
                engine.clearer.release(node, now)
        case lines.Released():
            _operate(core, Command.RELEASE, note.nodes, None, now)
        case lines.Maintained():
            _operate(core, Command.MAINTENANCE, note.nodes, note.seconds, now)


def _pass_gap(core: Core, gap: lines.Gap) -> None:
    """Time in which nobody listened is not silence, and a controller starts without values or windows."""
    fleet = core.engine.fleet
    core.engine.advance(gap.time)
    core.engine.staleness.restart(gap.until)
    if gap.restart:
        stored = ForStateStore(fleet, core.engine.timing).take_unsaved(gap.time, math.inf)
        for scope, table in fleet.tables.items():
            table.wipe(list(fleet.subjects[scope]))
        core.engine.resume({key: record for key, record in stored.items() if record}, gap.time, gap.until)
        core.engine.clearer.outages.append((gap.time, gap.until))
    for node in fleet.nodes.values():
        if node.in_maintenance:
            fleet.set_grace(node, float("inf"))


def _operate(core: Core, command: Command, names: tuple[str, ...], seconds: float | None, now: float) -> None:
    for name in names:
        # The part of the recording that told of the node may have been pruned.
        with suppress(UserError):
            core.apply(RunCommand(command, CommandRequest(nodes=name, seconds=seconds), "an operator"), now)
