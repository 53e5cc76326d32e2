"""What `drill` asks of the controller, and the record of which rule reached whom."""

from enum import StrEnum

from msgspec import Struct, field

from healthguard.model.findings import Severity

DEFAULT_GAP = 2.0
"""Half of the rate that Slack allows, a quarter of PagerDuty's, and within GitHub's at two writes a message."""


class DrillRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    rules: list[str] = []
    """If it is empty, every rule of the policy is tested."""
    node: str | None = None
    """Without a node, every route is tested, whichever nodes or teams it is for."""
    seconds: float = 0.0
    """How long the tests stay open before they are resolved."""
    gap: float = DEFAULT_GAP
    """Seconds between two messages to one notifier."""
    reason: str = ""
    user: str = ""


class DrillOutcome(StrEnum):
    PENDING = "pending"
    DELIVERED = "delivered"
    REFUSED = "refused"
    FAILED = "failed"
    OUTSIDE_HOURS = "outside_hours"


class RuleVerdict(StrEnum):
    ROUTED = "routed"
    NO_ROUTE = "no_route"
    INFO = "info"
    DRY_RUN = "dry_run"
    NOT_COVERED = "not_covered"


class DrillTest(Struct, kw_only=True):
    """One rule's test on one notifier."""

    channel: str
    outcome: DrillOutcome
    error: str = field(default="", name="cause")
    some_nodes: bool = False
    """The route is only for some nodes or teams, and no node was named."""
    opens: float | None = None
    """When the route's hours begin."""
    resolved: bool = False
    resolve_error: str | None = None


class DrilledRule(Struct, kw_only=True):
    rule: str
    severity: Severity
    verdict: RuleVerdict
    key: str
    tests: list[DrillTest] = field(default_factory=list, name="trials")
    ok: bool | None = None
    """None until the drill is over."""


class Drill(Struct, kw_only=True):
    id: str
    cluster: str
    who: str
    node: str | None
    started: float
    finished: float | None = None
    ok: bool | None = None
    rules: list[DrilledRule]
