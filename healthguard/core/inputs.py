"""All that the core can be told. Give each to `Core.apply`."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from healthguard.core.decision import DrainQuery, EndJobRequest, NodeWrite, RepairRequest, Request
from healthguard.model.allocations import Allocation
from healthguard.model.commands import Command, CommandRequest
from healthguard.model.drains import DrainStatus
from healthguard.model.frames import Frame
from healthguard.model.report import Report
from healthguard.model.samples import JobReport, Samples
from healthguard.model.scheduling import NodeView
from healthguard.policy.rules import Policy

# From agents and sources.

Telemetry = Report | Frame | JobReport | Samples


class IssueDirective(Struct, frozen=True):
    """A node's agent waits for the reply to its report. `apply` returns the `Directive`."""

    node: str


# From schedulers.


class NodesListed(Struct, frozen=True):
    scheduler: str
    views: Sequence[NodeView]
    complete: bool = True
    """Whether the nodes that are not named are gone."""
    unchanged: frozenset[str] = frozenset()
    """The names of further nodes, whose views were given before."""


class NodeChanged(Struct, frozen=True):
    scheduler: str
    view: NodeView


class NodeRemoved(Struct, frozen=True):
    scheduler: str
    name: str


class SchedulerFailed(Struct, frozen=True):
    """The scheduler cannot be read. Its node views are stale until the next `NodesListed`."""

    scheduler: str
    error: str


class JobsListed(Struct, frozen=True):
    scheduler: str
    by_node: Mapping[str, Sequence[Allocation]]
    complete: bool
    """Whether the nodes that are not named have no jobs. Otherwise they are unchanged."""


class JobsFailed(Struct, frozen=True):
    """The scheduler's jobs cannot be read, or have not been read yet."""

    scheduler: str


# What came of a decision. `WriteQueue` applies the first three.


class WriteSucceeded(Struct, frozen=True):
    """Apply the node's view from after the write first."""

    write: NodeWrite


class WriteFailed(Struct, frozen=True):
    write: NodeWrite
    error: str
    attempts: int


class WriteDropped(Struct, frozen=True):
    """A write that had failed is out of date, and will not be tried again."""

    write: NodeWrite


class StartRequest(Struct, frozen=True):
    """The request is stored, and about to be carried out. `apply` returns False if it must not be, for now."""

    request: Request


class DrainAnswered(Struct, frozen=True):
    query: DrainQuery
    status: DrainStatus
    asked: float
    """When the scheduler was asked."""


class RepairAnswered(Struct, frozen=True):
    """A repair step that the controller ran has ended. A reboot without an error still waits for the new boot."""

    request: RepairRequest
    error: str | None


class EndJobAnswered(Struct, frozen=True):
    request: EndJobRequest
    error: str | None


class NotifiersFailing(Struct, frozen=True):
    """The notifiers whose messages do not get through just now. A warning that was sent to them does not count."""

    channels: frozenset[str]


class PageRefused(Struct, frozen=True):
    """A notifier has refused an incident's page in every size, or has now taken it after all."""

    channel: str
    key: str
    refused: bool = True


# From operators.


class RunCommand(Struct, frozen=True):
    """`apply` returns a `CommandDone`, or raises UserError and changes nothing."""

    command: Command
    request: CommandRequest
    who: str
    token: str | None = None
    address: str | None = None


class PolicyChanged(Struct, frozen=True):
    policy: Policy


# About the controller itself.


class TookOver(Struct, frozen=True):
    """This controller follows another leader, whose last writes may still arrive. Apply it before any node view."""


class ControllerStalled(Struct, frozen=True):
    """The controller did not run for a long time, so the telemetry that is missing says nothing about the nodes."""


class ClockSkewed(Struct, frozen=True):
    seconds: float
    """How far the machine's clock, which schedulers go by, is now ahead of the controller's."""


# From a replay, in place of what a recording or a history does not show.


class RecordingStarted(Struct, frozen=True):
    """A controller with these schedulers made the recording. If it had any, only their nodes can be stale."""

    schedulers: tuple[str, ...]


class RecordingGap(Struct, frozen=True):
    """Nothing is known about the time from now until `until`."""

    until: float
    restart: bool
    """Whether the controller restarted. This only imitates a restart; to be exact, make a new `Core` instead."""


class NodeReleased(Struct, frozen=True):
    """A person removed our cordon or drain. A live core sees that in the node's view, but a recording has no marks."""

    node: str
    kept: tuple[tuple[str, str], ...] = ()
    """The rule and subject of each finding that stays open."""


class FindingEnded(Struct, frozen=True):
    """A live core saw in a node's marks that this finding had ended, but a recording has no marks."""

    node: str
    rule: str
    subject: str


class RepairAssumed(Struct, frozen=True):
    """Clears an open finding as repaired, unless its condition is still true."""

    finding: str
    because: str
    needs_false: bool
    """Whether it also stays open while its condition is unknown."""


Input = (
    Telemetry
    | IssueDirective
    | NodesListed
    | NodeChanged
    | NodeRemoved
    | SchedulerFailed
    | JobsListed
    | JobsFailed
    | WriteSucceeded
    | WriteFailed
    | WriteDropped
    | StartRequest
    | DrainAnswered
    | RepairAnswered
    | EndJobAnswered
    | NotifiersFailing
    | PageRefused
    | RunCommand
    | PolicyChanged
    | TookOver
    | ControllerStalled
    | ClockSkewed
    | RecordingStarted
    | RecordingGap
    | NodeReleased
    | FindingEnded
    | RepairAssumed
)
