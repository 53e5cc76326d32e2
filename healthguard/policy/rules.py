"""A compiled policy, which is what the rule engine runs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from healthguard.catalogue import classify
from healthguard.model.events import EventClass
from healthguard.model.findings import Action, Severity
from healthguard.model.report import Event
from healthguard.model.selector import Facts, Selector
from healthguard.model.signals import Registry, Scope
from healthguard.policy.expressions import Condition, Read, Window, inputs
from healthguard.policy.summaries import Template

DEFAULT_CLEAR = 600.0

Clear = float | Literal["repair", "manual"]


@dataclass(frozen=True)
class EventMatch:
    classes: frozenset[EventClass] = frozenset()
    codes: frozenset[tuple[str, int]] = frozenset()
    """Pairs of an event's kind (`xid` or `sxid`) and its code."""
    count: int = 1
    within: float | None = None
    """It is set whenever `count` is above 1."""
    distinct: Literal["nodes", "jobs"] | None = None
    """What `count` counts. None means events."""


@dataclass(frozen=True, kw_only=True)
class Rule:
    """A rule has `events`, `when` or both. With both, an event counts only while `when` is true."""

    name: str
    scope: Scope = Scope.GPU
    events: EventMatch | None = None
    when: Condition | None = None
    when_text: str = ""
    for_duration: float = 0.0
    """The policy's `for`."""
    clear: Clear = DEFAULT_CLEAR
    severity: Severity
    action: Action = Action.NONE
    gpu_only: bool = False
    """The policy's `target: gpu`."""
    repair: tuple[str, ...] = ()
    end_job: float | None = None
    """How long after the warning the job is ended."""
    match: Selector | None = None
    exclude: Selector | None = None
    dry_run: bool = False
    summary: str = ""
    """What a finding means, in a few words. Its placeholders are replaced by general words, such as "some time"."""
    template: Template | None = None
    """The summary with its placeholders, if it has any."""
    runbook: str = ""
    rationale: str = ""
    """Why the threshold is what it is."""

    @property
    def reads(self) -> Iterator[Read | Window]:
        """All the signals and windows that its condition and its summary read, in any scope."""
        if self.when:
            yield from inputs(self.when)
        for value in self.template.values if self.template else ():
            yield from inputs(value)

    def covers(self, facts: Facts) -> bool:
        return (self.match is None or self.match.covers(facts)) and not (self.exclude and self.exclude.covers(facts))


@dataclass(frozen=True)
class Policy:
    rules: tuple[Rule, ...]
    moved: Mapping[tuple[str, int], EventClass] = field(default_factory=dict)
    """The policy's `xid_classes`, by event kind and code."""
    registry: Registry = field(default_factory=Registry, compare=False)

    def classify(self, event: Event) -> EventClass:
        return classify(event, self.moved)
