"""How each rule has fared in the stored history."""

from msgspec import Struct, field

from healthguard.model.findings import Action, Severity


class RuleReview(Struct, kw_only=True):
    """Each count is of the findings that opened in the period."""

    rule: str
    severity: Severity
    action: Action
    dry_run: bool = False
    in_policy: bool = True
    fired: int = 0
    nodes: int = 0
    open: int = 0
    overridden: int = 0
    """A person put the node back to work with no repair."""
    rested: int = 0
    """The overridden findings that stayed open."""
    silenced: int = 0
    fatal: int = 0
    """Findings that were a fatal fault themselves. Nothing is counted as following them."""
    followed: int = 0
    """Findings that a fatal fault on the same node followed within the horizon."""
    followed_on_gpu: int = 0
    """The followed findings whose fault was on the same GPU."""
    undecided: int = 0
    """Not followed so far, but the horizon has yet to pass."""
    lead_seconds: float | None = None
    """The median time from the finding to the fault."""
    shortest_lead_seconds: float | None = None
    last_fired: float | None = None


class Review(Struct, kw_only=True):
    start: float = field(name="from")
    end: float = field(name="to")
    horizon_seconds: float
    history_from: float | None
    """When the earliest stored finding opened."""
    keep_history_seconds: float
    fatal_faults: int
    warned_of: int
    """Fatal faults that followed a page, ticket or action on their node. Findings of dry runs count too."""
    rules: list[RuleReview]
