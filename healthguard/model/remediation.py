"""A node's way out of service and back, as it is stored and shown."""

from enum import StrEnum

from msgspec import Struct, field

from healthguard.model.repairs import Purpose
from healthguard.model.timing import Timestamp


class Step(StrEnum):
    """Where a node is on that way. core/remediation/transitions.py has the table that moves it."""

    OUT = "out"
    EMPTYING = "emptying"
    REPAIRING = "repairing"
    VERIFYING = "verifying"
    BACK = "back"
    HELD = "held"


class Attempt(Struct, omit_defaults=True):
    """One run of a repair step or an active check. It is stored before it starts, and is never started twice."""

    id: str = field(name="id")
    purpose: Purpose = field(name="purpose")
    name: str = field(name="name")
    started: Timestamp = field(name="started")
    gpus: tuple[str, ...] = field(default=(), name="gpus")
    boot_id: str | None = field(default=None, name="boot_id")
    scheduler: str | None = field(default=None, name="scheduler")
    """The scheduler that runs it. None means the node's agent."""
    ok: bool | None = field(default=None, name="ok")
    """None until it has ended."""
    note: str = field(default="", name="note")
    held_back: bool = field(default=False, name="held_back")
    """For a step that a scheduler runs: it has certainly not been ordered yet, as during a pause."""


class RemediationLogEntry(Struct, frozen=True):
    time: Timestamp = field(name="time")
    text: str = field(name="text")


class PastFault(Struct, omit_defaults=True):
    """A fault after which the node was repaired and returned to service."""

    time: Timestamp = field(name="time")
    rules: list[str] = field(name="rules")
    gpus: list[str] = field(default_factory=list, name="gpus")
    """The UUIDs of the GPUs that failed. It is empty for a fault of the whole node."""
    cured_by: str | None = field(default=None, name="cured_by")
    """The repair step. None if a person made the repair."""


class EvictedWork(Struct, frozen=True, omit_defaults=True):
    """What the evictions in one scheduler have done to a node's jobs or pods."""

    ended: list[str] = field(default_factory=list, name="ended")
    ending: list[str] = field(default_factory=list, name="ending")
    """They were told to end, and the scheduler still listed them."""
    refused: list[str] = field(default_factory=list, name="refused")
    """They should have been ended, and could not be."""
    why: str = field(default="", name="why")
    spared: bool = field(default=False, name="spared")
    """Whether other work was on the node, which the eviction was not for."""
    error: str = field(default="", name="error")
    """Why the scheduler's last answer did not list the work."""
    gone: bool = field(default=False, name="gone")
    """Whether work that could not be ended has since ended in another way."""


class Refusal(Struct, frozen=True):
    """A scheduler has not ordered a repair step that it was asked for."""

    step: str = field(name="step")
    since: Timestamp = field(name="since")
    """The first of the refusals in a row."""
    retry_at: Timestamp = field(name="retry_at")
    """No repair step starts before this."""
    waits_for: str = field(name="waits_for")


class Remediation(Struct, omit_defaults=True):
    """One node's record. It is kept after the node has returned, because it holds the node's history."""

    step: Step | None = field(default=None, name="step")
    """None for a node that is in service and not on probation."""
    since: Timestamp = field(default=0.0, name="since")
    waits_for: str = field(default="", name="waits_for")
    """As it was when the step began. `RemediationManager.progress` has the present text."""
    timeout_from: Timestamp = field(default=0.0, name="timed_from")
    """When the step's timeout began to run. A pause or maintenance starts it again."""
    relapses: int = field(default=0, name="relapses")
    """How many past faults counted against the node when it went out."""

    ticket_cause: str = field(default="", name="ticket_cause")
    """Why the node's latest `stalled` ticket was opened. Nodes with the same cause share a ticket."""
    gpus_offered: int = field(default=0, name="gpus_offered")
    """How many GPUs its schedulers offered when it went out."""
    whole_gpus: int = field(default=0, name="whole_gpus")
    """How many whole GPUs they showed then. 0 if none of them could tell."""
    waking_since: Timestamp | None = field(default=None, name="waking")
    """None unless it is powered down, and its scheduler is being asked to wake it."""
    wakes: int = field(default=0, name="wakes")
    """How often it has been woken since it went out, or since its last repair step."""

    evicting_since: Timestamp | None = field(default=None, name="evicting")
    """None unless an eviction is running."""
    evicted_for: list[str] = field(default_factory=list, name="evicted_for")
    """The ids of the findings that the last eviction was for, whether or not it emptied the node."""
    spared_work: list[str] = field(default_factory=list, name="spared")
    """The jobs or pods that the last eviction left running."""
    evictions: int = field(default=0, name="evictions")
    """How many there have been for those findings."""
    evicted_work: dict[str, EvictedWork] = field(default_factory=dict, name="evicted_work")
    """By scheduler, since the node went out."""

    faults: list[str] = field(default_factory=list, name="faults")
    """The ids of the findings that have needed a repair since the node went out."""
    repairs_stopped: bool = field(default=False, name="given_up")
    """A repair gave no outcome, and may still be running. No other is tried until a repair has been noticed."""
    refusal: Refusal | None = field(default=None, name="refusal")
    """The latest, until that step is accepted or another one starts."""
    attempts_unknown: bool = field(default=False, name="forgotten")
    """The node was out before this record began, as after a lost database. No repair is tried, so none is repeated."""
    checks_from: int = field(default=0, name="checks_from")
    """The index in `attempts` at which the present verification begins."""
    checks_only: bool = field(default=False, name="routine")
    """This time, the node has been out only for scheduled checks."""
    probation_since: Timestamp | None = field(default=None, name="returned")
    step_to_skip: str | None = field(default=None, name="skip_through")
    """The repair step after which the node failed again on probation. It and the steps before it are skipped."""
    attempts: list[Attempt] = field(default_factory=list, name="attempts")
    """Those since the node went out."""
    attempt_count: int = field(default=0, name="ordered")
    """How many attempts there have ever been. It goes into each id, so that no two ids are the same."""

    earlier_attempts: list[Attempt] = field(default_factory=list, name="earlier")
    past_faults: list[PastFault] = field(default_factory=list, name="offences")
    checked_at: Timestamp | None = field(default=None, name="checked")
    """When active checks last ran. Before the first, when `check_every` began to count for this node."""
    log: list[RemediationLogEntry] = field(default_factory=list, name="log")

    @property
    def running(self) -> Attempt | None:
        """The attempt that has been ordered and has not ended. Only the last one can be."""
        return self.attempts[-1] if self.attempts and self.attempts[-1].ok is None else None

    @property
    def running_repair(self) -> Attempt | None:
        attempt = self.running
        return attempt if attempt and attempt.purpose is Purpose.REPAIR else None

    @property
    def checks(self) -> list[Attempt]:
        """The checks of the present verification."""
        return self.attempts[self.checks_from :]

    @property
    def failed_check(self) -> Attempt | None:
        return next((attempt for attempt in self.checks if attempt.ok is False), None)


class Progress(Struct):
    """A node's step, as `status` and `explain` show it."""

    step: Step
    since: float
    waits_for: str
    relapses: int
