"""An incident: findings that share a cause and a time, and who has been told of them."""

from msgspec import Struct, field

from healthguard.model.findings import Severity
from healthguard.model.timing import Timestamp

LIMIT = "limits.max_out"
"""Stands for the rule, and the one member, of the limit's own incident."""


class Member(Struct, omit_defaults=True):
    """A node, or a job, in an incident."""

    nodes: list[str]
    rules: list[str] = []
    left: Timestamp | None = None
    """When its last finding cleared."""
    calm: Timestamp | None = None
    """When its last paging finding cleared, or was handed over."""
    boot_id: str | None = None
    """The boot in which it paged."""
    repaired: dict[str, Timestamp] = {}
    """When each of its paging findings was repaired, by id."""
    handed: dict[str, Timestamp | None] = {}
    """Its paging faults that count as tickets now, each with when it cleared."""


class RouteState(Struct, omit_defaults=True):
    """What a channel with a narrow route has heard of an incident."""

    faults: set[str] = set()
    nodes: set[str] = set()
    summary: str = ""
    digest: str = ""
    """Of its latest message, so that news of other nodes sends it nothing."""
    downgrade_since: Timestamp | None = field(default=None, name="eased")


class LastSent(Struct, omit_defaults=True):
    revision: int
    severity: Severity
    part: RouteState | None = None


class Incident(Struct, omit_defaults=True):
    key: str
    rule: str
    """The rule that opened it, or last made it worse."""
    opened: Timestamp
    """When it opened, or last became a page."""
    severity: Severity = Severity.INFO
    members: dict[str, Member] = {}
    causes: set[str] = set()
    """The rules, switches, racks and jobs by which other nodes join."""
    summary: str = ""
    limited: bool = False
    """One of its nodes is over the limit."""
    carries_limit: bool = False
    """It tells of the limit for other nodes, because there were pages enough."""
    downgrade_since: Timestamp | None = field(default=None, name="eased")
    """Since when its open findings have been of less than its severity."""
    revision: int = 0
    """Counts the changes that are worth a message."""
    sent: Timestamp | None = None
    updates: int = 0
    told: dict[str, LastSent] = {}
    """By channel."""
