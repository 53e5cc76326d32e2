"""A node's way out of service and back, as it is stored and shown."""

from enum import StrEnum

from msgspec import Struct, field

from healthguard.model.repairs import Purpose
from healthguard.model.timing import Timestamp


class Step(StrEnum):
    OUT = "out"
    EMPTYING = "emptying"
    REPAIRING = "repairing"
    VERIFYING = "verifying"
    BACK = "back"
    HELD = "held"


class Attempt(Struct, omit_defaults=True):
    """One repair step or active check. It is stored before it starts, and never started twice."""

    id: str
    purpose: Purpose
    name: str
    started: Timestamp
    gpus: tuple[str, ...] = ()
    boot_id: str | None = None
    scheduler: str | None = None
    """The scheduler that carries it out, if the agent does not."""
    ok: bool | None = None
    note: str = ""


class LogEntry(Struct, frozen=True):
    time: Timestamp
    text: str


class PastFault(Struct, omit_defaults=True):
    """A fault from which the node came back after a repair."""

    time: Timestamp
    rules: list[str]
    gpus: list[str] = []
    """The UUIDs at fault. None of them, for a fault of the whole node."""
    cured_by: str | None = None


class Remediation(Struct, omit_defaults=True):
    """It outlives the node's return, for the sake of its history."""

    step: Step | None = None
    """None for a node in service and past its probation."""
    since: Timestamp = 0.0
    waits_for: str = ""
    timed_from: Timestamp = 0.0
    """When the step's time-out began to run. A pause or maintenance starts it again."""
    relapses: int = 0
    evicting: Timestamp | None = None
    """Since when it has held a place under `max_disrupting` for an eviction."""
    evicted_for: list[str] = []
    """The findings that the last eviction was for, whether or not it emptied the node."""
    spared: list[str] = []
    """The work that it left."""
    evictions: int = 0
    faults: list[str] = []
    """The findings that have asked for a repair since the node went out."""
    given_up: bool = False
    """No further repair is tried until a person has made one."""
    forgotten: bool = False
    """It was out before this record began. What was tried then is unknown, so nothing is tried."""
    checks_from: int = 0
    """Where in `attempts` the present verification begins."""
    routine: bool = False
    """Nothing but scheduled checks has had it out this time."""
    returned: Timestamp | None = None
    """When its latest probation began."""
    skip_through: str | None = None
    """The repair step that did not last, last time."""
    attempts: list[Attempt] = []
    """Those since the node went out."""
    ordered: int = 0
    """How many attempts there have ever been, so that no two share an id."""
    earlier: list[Attempt] = []
    past_faults: list[PastFault] = field(default_factory=list, name="offences")
    checked: Timestamp | None = None
    """When active checks last ran, or were first due to be counted from."""
    log: list[LogEntry] = []


class Progress(Struct):
    """Where a node stands in its life cycle."""

    step: Step
    since: float
    waits_for: str
    relapses: int
