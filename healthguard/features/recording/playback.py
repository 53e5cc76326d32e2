"""Turns the lines of a recording back into the inputs that the controller gave its core."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from healthguard.core import inputs
from healthguard.core.core import Core
from healthguard.features.recording import schema as lines
from healthguard.model.commands import Command, CommandRequest
from healthguard.model.errors import UserError
from healthguard.model.frames import Frame
from healthguard.model.samples import Samples
from healthguard.model.scheduling import NodeView
from healthguard.model.signals import Registry

Played = inputs.Input | lines.HeaderLine | lines.StepLine | lines.TickLine
"""An input for `apply_recorded`, or a line that says when the controller started, stepped or was running."""


def play_back(entries: Iterable[lines.RecordingEntry | Frame], registry: Registry) -> Iterator[tuple[float, Played]]:
    """Each input with its time. Every entry must have a time, and gives at least one item."""
    views: dict[str, dict[str, NodeView]] = {}
    """By scheduler and name: the views that this run of the controller has given so far."""
    # The `listed` lines of one scheduler and one time were one input. NodeSync needs them together to match names.
    batch: list[NodeView] = []
    batch_of, has_steps = (0.0, ""), False
    for entry in entries:
        now = entry.time
        assert now is not None
        if batch and not (isinstance(entry, _IN_A_BATCH) and (now, entry.scheduler) == batch_of):
            yield batch_of[0], inputs.NodesListed(batch_of[1], batch, complete=False)
            batch = []
        if not isinstance(entry, lines.RecordingLine):
            yield now, entry
            continue
        match entry:
            case lines.ListedLine():
                view = NodeView(**{name: getattr(entry, name) for name in lines.VIEW_FIELDS})
                known = views.setdefault(entry.scheduler, {})
                # Each file repeats the views, which the controller's core did not get again.
                if has_steps and known.get(view.name) == view:
                    yield now, lines.TickLine(now)
                else:
                    known[view.name], batch_of = view, (now, entry.scheduler)
                    batch.append(view)
            case lines.NodesReadLine():
                yield now, inputs.NodesListed(entry.scheduler, list(views.get(entry.scheduler, {}).values()))
                batch = []
            case lines.UnlistedLine():
                views.get(entry.scheduler, {}).pop(entry.name, None)
                yield now, inputs.NodeRemoved(entry.scheduler, entry.name)
            case lines.HeaderLine():
                has_steps = entry.interval is not None
                if entry.began is lines.FileReason.START:
                    views.clear()
                yield now, entry
            case _:
                yield from ((now, one) for one in _inputs_of(entry, registry) or [lines.TickLine(now)])
    if batch:
        yield batch_of[0], inputs.NodesListed(batch_of[1], batch, complete=False)


_IN_A_BATCH = (lines.ListedLine, lines.NodesReadLine)


def _inputs_of(line: lines.AnyLine, registry: Registry) -> list[Played]:
    match line:
        case lines.StepLine():
            return [line]
        case lines.GapLine():
            return [inputs.RecordingGap(line.until, line.restart)]
        case lines.StalledLine():
            return [inputs.ControllerStalled()]
        case lines.ClockLine():
            return [inputs.ClockSkewed(line.seconds)]
        case lines.NodesUnreadLine():
            return [inputs.SchedulerFailed(line.scheduler, "the recording says that it could not be read")]
        case lines.JobsLine():
            return [inputs.JobsListed(line.scheduler, line.nodes, line.complete)]
        case lines.JobsUnreadLine():
            return [inputs.JobsFailed(line.scheduler)]
        case lines.JobValuesLine():
            return [line.job]
        case lines.QueryLine() if signal := registry.find(line.scope, line.signal):
            return [Samples(signal, line.values, line.combine, line.source)]
        case lines.ReleasedLine(command=False):
            return [inputs.NodeReleased(name, line.kept) for name in line.nodes]
        case lines.ReleasedLine():
            return _commands(Command.RELEASE, line.nodes, None)
        case lines.EndedLine():
            return [inputs.FindingEnded(line.node, line.rule, line.subject)]
        case lines.MaintenanceLine():
            return _commands(Command.MAINTENANCE, line.nodes, line.seconds)
    return []


def _commands(command: Command, names: Iterable[str], seconds: float | None) -> list[Played]:
    """One command for each node, so that a node which the replay does not know stops no other."""
    return [inputs.RunCommand(command, CommandRequest(nodes=name, seconds=seconds), "an operator") for name in names]


def apply_recorded(core: Core, played: Played, now: float) -> None:
    """Gives the core an item of `play_back`. The caller decides when to step."""
    if isinstance(played, lines.HeaderLine):
        core.apply(inputs.RecordingStarted(played.schedulers), now)
    elif isinstance(played, inputs.RunCommand):
        # The files in which the node appeared may have been deleted.
        with suppress(UserError):
            core.apply(played, now)
    elif not isinstance(played, lines.RecordingLine):
        core.apply(played, now)
