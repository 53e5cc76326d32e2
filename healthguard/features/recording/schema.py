"""The lines of a recording other than reports. Each has the key `record`, which a report does not have.

This is a released format: add lines and fields, and never change one. docs/recording.md describes it.
"""

from enum import StrEnum

from msgspec import Struct

from healthguard.model.allocations import Allocation
from healthguard.model.report import Report
from healthguard.model.samples import Combine, JobReport, Sample
from healthguard.model.signals import Scope

VERSION = 2


class FileReason(StrEnum):
    """Why a file was begun."""

    START = "start"
    ROTATION = "rotation"
    LOSS = "loss"


class RecordingLine(Struct, tag_field="record", omit_defaults=True, frozen=True):
    time: float


class HeaderLine(RecordingLine, tag="header", frozen=True):
    """The first line of each file. The schedulers' current lines follow it, so that a file can be read alone."""

    version: int
    cluster: str
    began: FileReason
    schedulers: tuple[str, ...] = ()
    interval: float | None = None
    """The controller's `interval`. It is given if the file has the controller's steps, which format 1 does not."""
    stopped: float | None = None
    """When the controller before this one was last known to run, as the database said."""


class TickLine(RecordingLine, tag="tick", frozen=True):
    """The controller was running, and had nothing to record."""


class StepLine(RecordingLine, tag="step", frozen=True):
    """The controller called `Core.step` with these arguments. Steps that changed nothing are left out."""

    judge: bool = True
    final: bool = False


class GapLine(RecordingLine, tag="gap", frozen=True):
    """Nothing is known from `time` to `until`. This line is never written: the reader puts it between two files."""

    until: float
    restart: bool = False


class StalledLine(RecordingLine, tag="stalled", frozen=True):
    """The controller's process did not run for a long time before this line."""


class ClockLine(RecordingLine, tag="clock", frozen=True):
    """The machine's clock was set, and is now this far ahead of the controller's."""

    seconds: float


class ListedLine(RecordingLine, tag="listed", frozen=True):
    """A scheduler's view of a managed node, without our marks.

    In format 1, the labels, partitions, features, switches and power state are merged from all of its schedulers.
    """

    scheduler: str
    name: str
    boot_id: str | None = None
    booted_at: float | None = None
    labels: dict[str, str] = {}
    partitions: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    switches: tuple[str, ...] = ()
    powered_down: bool = False
    maintenance: str | None = None


VIEW_FIELDS = ListedLine.__struct_fields__[2:]
"""The fields that a `ListedLine` shares with a `NodeView`."""


class UnlistedLine(RecordingLine, tag="unlisted", frozen=True):
    scheduler: str
    name: str


class NodesReadLine(RecordingLine, tag="nodes-read", frozen=True):
    """The scheduler gave a complete list. Its nodes are those that are listed, and not unlisted, in this run so far."""

    scheduler: str


class NodesUnreadLine(RecordingLine, tag="nodes-unread", frozen=True):
    """The scheduler's nodes cannot be read, or have not been read yet."""

    scheduler: str


class JobsLine(RecordingLine, tag="jobs", frozen=True):
    scheduler: str
    nodes: dict[str, tuple[Allocation, ...]]
    complete: bool = False
    """Whether the nodes that are not named have no jobs. Otherwise they are unchanged."""


class JobsUnreadLine(RecordingLine, tag="jobs-unread", frozen=True):
    scheduler: str


class JobValuesLine(RecordingLine, tag="job", frozen=True):
    job: JobReport


class QueryLine(RecordingLine, tag="query", frozen=True):
    scope: Scope
    signal: str
    values: list[Sample]
    combine: Combine = Combine.MAX
    source: str = ""


class ReleasedLine(RecordingLine, tag="released", frozen=True):
    nodes: tuple[str, ...]
    command: bool = False
    """Whether it was done with `healthguard release`. Otherwise a person removed our cordon or drain."""
    kept: tuple[tuple[str, str], ...] = ()
    """The rule and subject of each finding that stayed open, because the person could not have known of it."""


class MaintenanceLine(RecordingLine, tag="maintenance", frozen=True):
    nodes: tuple[str, ...]
    seconds: float


AnyLine = (
    HeaderLine
    | TickLine
    | StepLine
    | GapLine
    | StalledLine
    | ClockLine
    | ListedLine
    | UnlistedLine
    | NodesReadLine
    | NodesUnreadLine
    | JobsLine
    | JobsUnreadLine
    | JobValuesLine
    | QueryLine
    | ReleasedLine
    | MaintenanceLine
)
RecordingEntry = Report | AnyLine
