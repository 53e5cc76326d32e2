"""What a notifier is asked to deliver."""

from collections import Counter
from typing import Literal

from msgspec import Struct, field

from healthguard.model.findings import Finding, Severity

TEST = "[TEST]"
MAX_FINDINGS = 50


class Message(Struct, kw_only=True):
    """The state of one incident. As JSON, it is the webhook's body."""

    key: str = field(name="key")
    """The same for the life of the incident."""
    cluster: str = field(name="cluster")
    status: Literal["firing", "resolved"] = field(name="status")
    severity: Severity = field(name="severity")
    summary: str = field(name="summary")
    nodes: list[str] = field(name="nodes")
    findings: list[Finding] = field(name="findings")
    """The most important come first. In a large incident, only the first 50 are listed."""
    actions: dict[str, str] = field(default_factory=dict, name="actions")
    """By node name: what healthguard did about each node of those findings, in words."""
    link: str | None = field(default=None, name="link")
    """The address of its node in the web UI, or of the fleet if it has several nodes."""
    test: bool = field(default=False, name="test")
    """True for a drill, in which nothing is really wrong. The summary then begins with "[TEST]"."""
    goes_on: bool = field(default=False, name="goes_on")
    """True in a page's resolve if the incident is not over, but goes on as a ticket."""
    omitted: str = field(default="", name="omitted")
    """What was left out to keep the message small, in words."""
    time: float = field(name="time")

    def __post_init__(self) -> None:
        if self.test and not self.summary.startswith((TEST, "TEST")):
            self.summary = f"{TEST} {self.summary}"


def most_important(findings: list[Finding], count: int) -> list[Finding]:
    """At most `count` of them, in their order. Each node gets one before any node gets a second."""
    if len(findings) <= count:
        return findings
    seen, turns = Counter[str](), []
    for position, finding in enumerate(findings):
        seen[finding.node or finding.subject] += 1
        turns.append((-finding.severity.rank, seen[finding.node or finding.subject], position))
    return [findings[position] for position in sorted(turn[-1] for turn in sorted(turns)[:count])]


class Delivery(Struct, frozen=True):
    """A message on its way to one configured notifier."""

    channel: str = field(name="channel")
    """The notifier's name."""
    message: Message = field(name="message")
