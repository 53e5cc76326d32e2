"""What the core gives back from a step. The caller stores `changes` first, and only then acts on the rest."""

from collections.abc import Sequence
from typing import NamedTuple

from healthguard.model.commands import AuditEntry
from healthguard.model.drains import DrainRequest
from healthguard.model.findings import Action, Finding, GpuIdentity, Severity
from healthguard.model.records import Changes
from healthguard.model.report import Event, Job
from healthguard.model.scheduling import Intent


class NodeWrite(NamedTuple):
    """Make one node match an intent, in one scheduler. Send it through a `WriteQueue`."""

    scheduler: str
    key: str
    """The node's key in the core. `intent.node` is its name in the scheduler."""
    intent: Intent
    round: int = 0
    """The planning round that gave this write. A later round can make it out of date."""


class DrainQuery(NamedTuple):
    """Ask a scheduler what runs on a node, and evict that work if `request` says so. Answer with `DrainAnswered`."""

    scheduler: str
    key: str
    request: DrainRequest
    closed: bool
    """Whether the node was closed to new work. An answer from before that does not show that it is empty."""
    serial: int


class RepairRequest(NamedTuple):
    """Start a repair step or an active check. If it has a `scheduler`, run it and answer with `RepairAnswered`."""

    scheduler: str | None
    """The scheduler through which the controller runs it. With None, the agent gets the step in a directive."""
    key: str
    node: str
    """The node's name in that scheduler."""
    attempt: str
    """The attempt's id."""
    step: str
    """The name of the repair step or check."""


class WakeRequest(NamedTuple):
    """Ask a scheduler to power up a node. It needs no answer, because the node's view shows the result."""

    scheduler: str
    key: str
    node: str
    """The node's name in that scheduler."""


class EndJobRequest(NamedTuple):
    """End a job. Answer with `EndJobAnswered`."""

    scheduler: str
    job_id: str
    """The job's id in the core."""
    job: Job
    """As its scheduler gave it."""
    rule: str


Request = DrainQuery | RepairRequest | WakeRequest | EndJobRequest


class CommandDone(NamedTuple):
    """What `apply` returns for a `RunCommand`."""

    entry: AuditEntry
    nodes: list[str]
    """The names of the nodes that it was for."""


class ActionChange(NamedTuple):
    """A node's action has changed, or whether it is over the limit."""

    key: str
    node: str
    action: Action
    over_limit: bool


class Escalation(NamedTuple):
    """An incident has risen to a ticket or to a page."""

    incident: str
    rule: str
    severity: Severity


class JudgedEvent(NamedTuple):
    """An event of a node's current boot that the rules have seen. A repeat of an event is not listed."""

    time: float
    key: str
    """Its node's key."""
    gpu: GpuIdentity | None
    gpu_row: int | None
    """As `SubjectInfo.row`. It tells a node's GPUs apart, even when more of an identity is learnt later."""
    event: Event
    new: int
    """The part of the event's count that no other source has given."""
    rebooted: float | None
    """When the node's latest reboot before the event was noticed."""


class StepError(NamedTuple):
    """A part of the step raised an exception and was undone. The decision was made without it."""

    doing: str
    error: Exception


class Decision(NamedTuple):
    """One step's result. It shares nothing that can change with the core."""

    changes: Changes
    """The records, findings and messages to store, in one transaction."""
    writes: list[NodeWrite]
    requests: list[Request]
    """All requests that are open now, new or not. Apply `StartRequest` just before you carry one out."""

    # The rest only says what happened, for logs and reports.
    findings: list[Finding]
    """The findings that opened, cleared or changed."""
    action_changes: list[ActionChange]
    escalations: list[Escalation]
    remediation_log: list[tuple[str, str]]
    """New lines, each with its node's name."""
    unrouted: list[Finding]
    """Paging findings that have just found no route to a pager."""
    errors: list[StepError]
    events: list[JudgedEvent]
    """Only an offline core lists these."""
    removals: Sequence[AuditEntry] = ()
    """The new audit entries about marks that someone has removed."""
