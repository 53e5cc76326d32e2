"""Tells a core that has no schedulers what a recording says beside its reports."""

import math
from contextlib import suppress

from healthguard.core.core import Core
from healthguard.core.fleet.subjects import Node
from healthguard.core.rules import restore
from healthguard.core.rules.for_state import ForStateStore
from healthguard.model import recording as lines
from healthguard.model.commands import Command, CommandRequest
from healthguard.model.errors import UserError
from healthguard.model.hosts import normal
from healthguard.model.samples import Samples
from healthguard.model.selector import Facts


def play(core: Core, note: lines.Note, now: float) -> None:
    engine = core.engine
    match note:
        case lines.Header():
            engine.expects_all = not note.schedulers
        case lines.Gap():
            _pass_gap(core, note)
        case lines.Listed():
            _list(core, note, now)
        case lines.Unlisted():
            _unlist(core, note, now)
        case lines.Held():
            engine.attribution.holdings(note.scheduler, note.nodes, note.complete, now)
        case lines.JobsUnread():
            engine.attribution.failed(note.scheduler, now)
        case lines.JobValues():
            core.ingest_job(note.job, now)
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


def bound(core: Core, scheduler: str, name: str) -> Node | None:
    """The node that a scheduler lists under this name."""
    return next((node for node in core.engine.fleet.alike(name) if node.record.schedulers.get(scheduler) == name), None)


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


def _list(core: Core, note: lines.Listed, now: float) -> None:
    engine, fleet = core.engine, core.engine.fleet
    node = bound(core, note.scheduler, note.name) or _bind(core, note, now)
    if note.maintenance:
        core.node_sync.set_scheduler_maintenance(note.scheduler, node, note.maintenance, now)
    facts = Facts(node.name, note.labels, note.partitions, note.features, switches=note.switches)
    if facts != node.facts:
        node.facts = facts
        fleet.cover_node(node)
    if note.powered_down:
        engine.staleness.stop_expecting(node)
    else:
        engine.staleness.expect(node, now)
    if note.boot_id:
        engine.clearer.see_boot(node, note.scheduler, note.boot_id, now)
    if note.booted_at:
        engine.clearer.see_boot_time(node, note.booted_at, now)
    if not note.maintenance:
        core.node_sync.set_scheduler_maintenance(note.scheduler, node, None, now)


def _bind(core: Core, note: lines.Listed, now: float) -> Node:
    fleet = core.engine.fleet
    free = [node for node in fleet.alike(note.name) if note.scheduler not in node.record.schedulers]
    exact = [node for node in free if normal(node.name) == normal(note.name)]
    node = exact[0] if exact else free[0] if len(free) == 1 else fleet.add_node(note.name)
    if not node.record.schedulers:
        node.record.name = note.name
    node.record.schedulers[note.scheduler] = note.name
    if node.record.removed is not None:
        restore.revive(core.engine, node, note.boot_id, now)
    return node


def _unlist(core: Core, note: lines.Unlisted, now: float) -> None:
    if node := bound(core, note.scheduler, note.name):
        del node.record.schedulers[note.scheduler]
        core.node_sync.set_scheduler_maintenance(note.scheduler, node, None, now)
        if not node.record.schedulers:
            core.engine.staleness.stop_expecting(node)
            restore.retire(core.engine, node, now)


def _operate(core: Core, command: Command, names: tuple[str, ...], seconds: float | None, now: float) -> None:
    for name in names:
        # The part of the recording that told of the node may have been pruned.
        with suppress(UserError):
            core.commands.perform(command, CommandRequest(nodes=name, seconds=seconds), "an operator", now)
