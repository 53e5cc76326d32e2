"""The open findings of one incident, with running totals, so that adding one does not visit the others."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from healthguard.core.fleet.subjects import ActiveFinding
from healthguard.core.undo import UndoDict, UndoLog, UndoSet
from healthguard.model.findings import SYSTEM_RULES, Finding, Severity


def member_of(active: ActiveFinding) -> str:
    """The key of the finding's node or job in `Incident.members`."""
    return active.subject.node.key if active.subject.node else active.subject.label


def fault_of(finding: Finding) -> str:
    """A key that stays the same when a finding clears and opens again, which its id does not."""
    return f"{finding.first_rule or finding.rule} {finding.node or ''} {finding.subject}"


def needs_person(finding: Finding) -> bool:
    """Whether it is one of healthguard's own tickets, which say that a node will not come back by itself."""
    return finding.rule in SYSTEM_RULES and finding.severity is Severity.TICKET


def urgency(active: ActiveFinding) -> tuple[int, int, float, str]:
    """A sort key that puts the most important finding first."""
    finding = active.finding
    return -finding.severity.rank, -finding.action.rank, finding.opened, finding.node or finding.subject


def highest(levels: Iterable[Severity]) -> Severity:
    return max(levels, key=lambda severity: severity.rank, default=Severity.INFO)


@dataclass(slots=True)
class IncidentFinding:
    active: ActiveFinding
    level: Severity
    """The severity that it counts as in the incident.

    This differs from the finding's own after a hand-over, and between a change of policy and the next step.
    """
    audience: dict[str, list[str]] | None = None
    """The cached result of `Routing.audience`."""


class IncidentFindings:
    """None of this is stored. After a restart, the findings are assigned to their incidents again."""

    def __init__(self, members: Iterable[str], undo: UndoLog) -> None:
        self.cleared = UndoDict[str, Finding](undo)
        """By id: the findings that the resolve message lists."""
        self._open = UndoDict[str, IncidentFinding](undo)
        self._per_level = UndoDict(undo, dict.fromkeys(Severity, 0))
        self._per_member = UndoDict[str, int](undo)
        self._pages_per_member = UndoDict[str, int](undo)
        self._over_limit = UndoSet[str](undo)
        self._needing_person = UndoSet[str](undo)
        self._may_have_left = UndoSet(undo, members)

    @property
    def entries(self) -> Collection[IncidentFinding]:
        return self._open.values()

    @property
    def level(self) -> Severity:
        return highest(level for level, count in self._per_level.items() if count)

    @property
    def over_limit(self) -> bool:
        return bool(self._over_limit)

    @property
    def need_person(self) -> bool:
        return bool(self._needing_person)

    def has(self, member: str) -> bool:
        return self._per_member.get(member, 0) > 0

    def level_of(self, finding: Finding) -> Severity | None:
        return self._open[finding.id].level if finding.id in self._open else None

    def pages_for(self, member: str) -> bool:
        return self._pages_per_member.get(member, 0) > 0

    def add(self, active: ActiveFinding, level: Severity, over_limit: bool) -> None:
        finding = active.finding
        self.remove(finding)
        self._open[finding.id] = IncidentFinding(active, level)
        self._count(active, level, 1)
        self.cleared.pop(finding.id, None)
        if needs_person(finding):
            self._needing_person.add(finding.id)
        if over_limit:
            self._over_limit.add(finding.id)

    def remove(self, finding: Finding) -> Severity | None:
        """Returns the level that the finding had, or None if it was not here."""
        if not (entry := self._open.get(finding.id)):
            return None
        del self._open[finding.id]
        self._count(entry.active, entry.level, -1)
        self._may_have_left.add(member_of(entry.active))
        self._over_limit.discard(finding.id)
        self._needing_person.discard(finding.id)
        return entry.level

    def _count(self, active: ActiveFinding, level: Severity, change: int) -> None:
        member = member_of(active)
        self._per_level[level] += change
        self._per_member[member] = self._per_member.get(member, 0) + change
        if level is Severity.PAGE:
            self._pages_per_member[member] = self._pages_per_member.get(member, 0) + change

    def take_departed(self) -> list[str]:
        """The members that have lost their last finding since the last call."""
        return [member for member in self._may_have_left.take() if not self._per_member.get(member)]
