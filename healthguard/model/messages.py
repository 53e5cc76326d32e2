"""What a notifier is asked to deliver."""

from typing import Literal

from msgspec import Struct

from healthguard.model.findings import Finding, Severity

TEST = "[TEST]"


class Message(Struct, kw_only=True):
    """The state of one incident. As JSON, it is the webhook's body."""

    key: str
    """The same for the life of the incident."""
    cluster: str
    status: Literal["firing", "resolved"]
    severity: Severity
    summary: str
    nodes: list[str]
    findings: list[Finding]
    """The most important come first. In a large incident, only the first 50 are listed."""
    actions: dict[str, str] = {}
    """By node name: what healthguard did about each node of those findings, in words."""
    link: str | None = None
    """The address of its node in the web UI, or of the fleet if it has several nodes."""
    test: bool = False
    """True for a drill, in which nothing is really wrong. The summary then begins with "[TEST]"."""
    time: float

    def __post_init__(self) -> None:
        if self.test and not self.summary.startswith((TEST, "TEST")):
            self.summary = f"{TEST} {self.summary}"


class Delivery(Struct, frozen=True):
    """A message on its way to one configured notifier."""

    channel: str
    """The notifier's name."""
    message: Message
