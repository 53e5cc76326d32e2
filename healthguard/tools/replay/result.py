"""What a replay found. As JSON, it is what `policy replay --json` prints."""

from typing import Literal

from msgspec import Struct, field

from healthguard.model.findings import Action, Finding, Severity


class OutPeriod(Struct):
    """One node's time out of service."""

    node: str
    start: float = field(name="from")
    to: float | None = None


class ReplayTotals(Struct):
    pages: int
    tickets: int
    gpu_hours_out: float
    peak_nodes_out: int


class RuleScore(Struct):
    rule: str
    severity: Severity
    action: Action
    dry_run: bool = False
    findings: int = 0
    pages: int = 0
    """The incidents that it opened or raised to a page. `tickets` counts in the same way."""
    night_pages: int = 0
    tickets: int = 0
    nodes_out: int = 0
    gpu_hours_out: float = 0.0
    """If two rules want a node out, it counts for both."""
    flaps: int = 0
    hours_at_limit: float = 0.0
    """The time with no free slot in the disruption budget, while this rule had a node out or waiting."""
    nodes_kept_in: int = 0
    fatal_xids_warned: int = 0
    data: Literal["full", "partial", "none"] = "full"
    """`none`: without its missing signals it could not have fired."""
    missing_signals: list[str] = []
    set_apart: bool = False
    """The history cannot tell its findings from maintenance, so its pages and tickets count in no total."""


class FindingGroup(Struct):
    """The findings of one rule about one node, or about one job."""

    rule: str
    job: str | None
    nodes: list[str]
    findings: list[str]
    """Their ids, the first to open first."""
    opened: float
    cleared: float | None
    """When the last one cleared. None if one is still open at the end."""


class LimitSample(Struct, gc=False):
    """How many nodes were out, and how many the limit kept in service, from this time on."""

    time: float
    out: int
    kept_in: int
    limit: int


class LimitScore(Struct):
    max_out: int
    """The limit at the end of the history."""
    hours_at_limit: float
    hours_over_limit: float
    """The time in which the limit kept a sick node in service."""
    nodes_kept_in: int
    pages: int
    """The pages about the limit itself. No rule's score includes them."""
    night_pages: int
    timeline: list[LimitSample]


class Forewarning(Struct):
    rule: str
    finding: str
    before: float
    """Seconds from its opening to the Xid."""
    open: bool
    dry_run: bool


class FatalXid(Struct):
    time: float
    node: str
    gpu: str | None
    kind: str
    code: int | None
    summary: str
    count: int
    warned_before: float | None
    """Seconds since another rule's first warning."""
    out_before: float | None
    """Seconds for which another rule had had the node out."""
    warnings: list[Forewarning]


class Assumptions(Struct):
    repair_after: float | None
    repairs: str
    night: str
    unknown: list[str]
    """What the policy or the configuration relies on and this replay could not know."""


class HistogramBin(Struct):
    low: float
    high: float
    share: float
    beyond: float
    """The part of `share` for which the comparison held."""


class Threshold(Struct):
    """One comparison in a rule, and how the fleet's values were spread around its threshold."""

    rule: str
    value: str
    operator: str
    threshold: float
    unit: str
    samples: int
    share_beyond: float
    percentiles: dict[str, float]
    """They have three significant digits, except `min` and `max`."""
    scale: float | None
    """None if the bins are equally wide. Else they are equally wide in asinh(value / scale)."""
    bins: list[HistogramBin]


class ReplayResult(Struct):
    findings: list[Finding]
    groups: list[FindingGroup]
    out: list[OutPeriod]
    totals: ReplayTotals
    nodes: int
    reports: int
    start: float = field(name="from")
    to: float
    gpus: int
    samples: int
    """The values that came in frames, rather than in reports."""
    rules: list[RuleScore]
    limit: LimitScore
    fatal_xids: list[FatalXid]
    assumptions: Assumptions
    thresholds: list[Threshold]
    omitted: dict[str, int]
    """By a list's name: how many entries were left out because it was too long. The counts include them."""

    @property
    def night_pages(self) -> int:
        return self.limit.night_pages + sum(rule.night_pages for rule in self.rules if not rule.set_apart)
