"""The lines of a recording that are not reports: all else that the engine learns, and that findings depend on.

Each is told from a report by its `record` key.
"""

from enum import StrEnum

from msgspec import Struct

from healthguard.model.allocations import Allocation
from healthguard.model.jobs import JobReport
from healthguard.model.report import Report
from healthguard.model.samples import Combine, Sample
from healthguard.model.signals import Scope

VERSION = 1


class Began(StrEnum):
    """Why a file was begun."""

    START = "start"
    ROTATION = "rotation"
    LOSS = "loss"


class Line(Struct, tag_field="record", omit_defaults=True, frozen=True):
    time: float


class Header(Line, tag="header", frozen=True):
    """The first line of each file. What schedulers had last said follows it, so that a file can be read alone."""

    version: int
    cluster: str
    began: Began
    schedulers: tuple[str, ...] = ()


class Tick(Line, tag="tick", frozen=True):
    """The controller was listening, and nothing came."""


class Gap(Line, tag="gap", frozen=True):
    """Nothing is known from `time` to `until`. The reader puts it between two files."""

    until: float
    restart: bool = False


class Listed(Line, tag="listed", frozen=True):
    """A scheduler's word on a node that it manages. Labels and the like are those of all of its schedulers."""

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


class Unlisted(Line, tag="unlisted", frozen=True):
    scheduler: str
    name: str


class Held(Line, tag="jobs", frozen=True):
    scheduler: str
    nodes: dict[str, tuple[Allocation, ...]]
    complete: bool = False
    """Nodes that are not named hold nothing. Otherwise they are unchanged."""


class JobsUnread(Line, tag="jobs-unread", frozen=True):
    scheduler: str


class JobValues(Line, tag="job", frozen=True):
    job: JobReport


class Queried(Line, tag="query", frozen=True):
    scope: Scope
    signal: str
    values: list[Sample]
    combine: Combine = Combine.MAX
    source: str = ""


class Released(Line, tag="released", frozen=True):
    nodes: tuple[str, ...]
    command: bool = False
    """By `healthguard release`, and not by removing our mark."""


class Maintained(Line, tag="maintenance", frozen=True):
    nodes: tuple[str, ...]
    seconds: float


Note = Header | Tick | Gap | Listed | Unlisted | Held | JobsUnread | JobValues | Queried | Released | Maintained
Entry = Report | Note
