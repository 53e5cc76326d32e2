"""What an operator asks of the controller, what it answers, and what is kept of it."""

from enum import StrEnum

from msgspec import Struct, field

from healthguard.model.timing import Timestamp


class Command(StrEnum):
    HOLD = "hold"
    RELEASE = "release"
    SILENCE = "silence"
    MAINTENANCE = "maintenance"
    PAUSE = "pause"
    UNPAUSE = "unpause"
    ADOPT = "adopt"
    DRILL = "drill"
    PUT_BACK = "put-back"
    """Only in the audit log: someone removed our mark, and that was no release."""


class CommandRequest(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Unknown keys are refused: a misspelt one would change what is done."""

    nodes: str | None = None
    """A hostlist."""
    reason: str = ""
    seconds: float | None = None
    """How long a silence or maintenance lasts from now. 0 ends it."""
    reason_prefix: str | None = None
    user: str = ""
    """Who asks, where no token says."""


class Override(Struct, frozen=True):
    """A hold, silence, maintenance or pause that is in force."""

    who: str = field(name="who")
    why: str = field(name="why")
    since: Timestamp = field(name="since")
    until: Timestamp | None = field(default=None, name="until")

    @property
    def by(self) -> str:
        return f"by {self.who}: {self.why}" if self.why else f"by {self.who}"


class AuditEntry(Struct, frozen=True, kw_only=True):
    """One line of the audit log."""

    id: int = field(name="id")
    time: Timestamp = field(name="time")
    command: Command = field(name="command")
    who: str = field(name="who")
    why: str = field(name="why")
    nodes: str = field(default="", name="nodes")
    """A hostlist."""
    until: Timestamp | None = field(default=None, name="until")
    reason_prefix: str | None = field(default=None, name="reason_prefix")
    token: str | None = field(default=None, name="token")
    """The id of the token that proved `who`. Without one, `who` is the sender's own word."""
    address: str | None = field(default=None, name="address")


class RefusedRequest(Struct):
    """Like requests that were refused."""

    first: Timestamp = field(name="first")
    time: Timestamp = field(name="time")
    """Of the latest."""
    count: int = field(name="count")
    request: str = field(name="request")
    status: int = field(name="status")
    cause: str = field(name="cause")
    address: str = field(name="address")
    who: str | None = field(default=None, name="who")
    """None unless the token is genuine."""
    role: str | None = field(default=None, name="role")
    token: str | None = field(default=None, name="token")


class CommandEffect(Struct, frozen=True):
    node: str
    out: bool
    """Whether healthguard has it out, or has ordered that."""
    outcome: str


class CommandResult(Struct, frozen=True):
    entry: AuditEntry
    nodes: list[CommandEffect]


class AuditLog(Struct, frozen=True):
    """The latest first."""

    entries: list[AuditEntry]
    refused: list[RefusedRequest] = []
