"""An incident's open findings, with running totals, so that one more costs no pass over the rest."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from healthguard.core.fleet.subjects import ActiveFinding, JobSlot
from healthguard.model.findings import Finding, Severity


def member_of(active: ActiveFinding) -> str:
    return f"job {active.subject.name}" if isinstance(active.subject, JobSlot) else active.subject.node.key


def fault_of(finding: Finding) -> str:
    """The same for a finding that clears and opens again."""
    return f"{finding.rule} {finding.node or ''} {finding.subject}"


def urgency(active: ActiveFinding) -> tuple[int, int, float, str]:
    """Sorts the finding that matters most first."""
    finding = active.finding
    return -finding.severity.rank, -finding.action.rank, finding.opened, finding.node or finding.subject


@dataclass(slots=True)
class IncidentFinding:
    active: ActiveFinding
    level: Severity
    """What it counts as: a new policy changes a finding's severity in place, and a page may be handed over."""
    audience: dict[str, list[str]] | None = None
    """The narrow channels that cover it, each with the nodes that it covers. None until that is known for sure."""


def highest(levels: Iterable[Severity]) -> Severity:
    return max(levels, key=lambda severity: severity.rank, default=Severity.INFO)


class IncidentFindings:
    def __init__(self, members: Iterable[str]) -> None:
        self.cleared: dict[str, Finding] = {}
        self._open: dict[str, IncidentFinding] = {}
        self._severities: Counter[Severity] = Counter()
        self._members: Counter[str] = Counter()
        self._paging: Counter[str] = Counter()
        self._over_limit: set[str] = set()
        self._departed = set(members)

    @property
    def entries(self) -> Collection[IncidentFinding]:
        return self._open.values()

    @property
    def level(self) -> Severity:
        return highest(+self._severities)

    @property
    def limited(self) -> bool:
        return bool(self._over_limit)

    def level_of(self, finding: Finding) -> Severity | None:
        return self._open[finding.id].level if finding.id in self._open else None

    def pages_for(self, member: str) -> bool:
        return self._paging[member] > 0

    def add(self, active: ActiveFinding, level: Severity, over_limit: bool) -> None:
        finding = active.finding
        self.remove(finding)
        self._open[finding.id] = IncidentFinding(active, level)
        self._count(active, level, 1)
        self.cleared.pop(finding.id, None)
        if over_limit:
            self._over_limit.add(finding.id)

    def remove(self, finding: Finding) -> Severity | None:
        """Returns what it counted as, if it was here."""
        if not (entry := self._open.pop(finding.id, None)):
            return None
        self._count(entry.active, entry.level, -1)
        self._departed.add(member_of(entry.active))
        self._over_limit.discard(finding.id)
        return entry.level

    def _count(self, active: ActiveFinding, level: Severity, step: int) -> None:
        self._severities[level] += step
        self._members[member_of(active)] += step
        self._paging[member_of(active)] += step * (level is Severity.PAGE)

    def take_departed(self) -> list[str]:
        """The members that have lost their last finding since the last call."""
        departed, self._departed = self._departed, set()
        return [member for member in departed if not self._members[member]]
