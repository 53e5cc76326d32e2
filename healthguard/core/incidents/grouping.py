"""Chooses the incident that a finding belongs to.

The first of these that exists is chosen:

1. an incident of the same node that is at least as severe;
2. for a port's ticket: a ticket with a failing port under the same leaf switch;
3. a recent incident of the same severity with the same switch, rule, job or rack;
4. in a storm, which is `MAX_PAGES` recent pages: the latest page;
5. the node's own ticket, which then becomes a page;
6. a new incident.

A ticket's title never changes. So a finding that takes its node out does not join a ticket of other nodes that was
opened for a fault which leaves them in service.

A node that is out keeps its incident, whatever happens to it. Once it is back, a fault that returns after a repair
never joins its old page. The person who has acknowledged that page would not be alerted again.
"""

from collections.abc import Callable
from itertools import chain

from healthguard.core.changes import ChangeSet
from healthguard.core.fleet.subjects import ActiveFinding
from healthguard.core.incidents.correlation import switches_of
from healthguard.core.incidents.findings import IncidentFindings, fault_of, highest, member_of, needs_person
from healthguard.core.incidents.incident import LIMIT, Incident, Member
from healthguard.core.incidents.summary import removal_of, why_cleared
from healthguard.core.options import CoreOptions
from healthguard.core.rules.restore import REMOVED, is_rebuilt
from healthguard.core.undo import UndoDict
from healthguard.model.findings import SYSTEM_RULES, Finding, Severity
from healthguard.model.records import RecordKind
from healthguard.model.selector import Facts

JOIN_WITHIN = 600.0
"""For this long after an incident has opened, findings of other nodes may join it."""
MAX_PAGES = 3
"""How many open pages may have begun within `JOIN_WITHIN`."""


class Grouping:
    """Keeps the table of incidents and the indexes into it. It is a part of `IncidentManager`, its only caller."""

    def __init__(self, options: CoreOptions, changes: ChangeSet, is_out: Callable[[str], bool]) -> None:
        """`is_out` says whether the node with this key was out before the findings of this step."""
        self._is_out = is_out
        self._cluster, self._resolve_after = options.planner.cluster, options.resolve_after
        self._racks, self._switches = options.incidents.racks, options.incidents.switches
        self._undo = undo = changes.undo
        self.table = changes.table(RecordKind.INCIDENT, Incident)
        """Take an incident from here to change it. To read it, use `incidents`."""
        self.incidents = self.table.view
        self.findings = UndoDict[str, IncidentFindings](undo)
        """By incident key."""
        self.by_member = UndoDict[str, tuple[str, ...]](undo)
        self._by_cause = UndoDict[tuple[Severity, str], str](undo)
        """The key of the latest incident that has each severity and cause."""
        self._recent_pages = UndoDict[str, None](undo)
        """Incident keys, in the order in which they became pages."""
        for incident in self.incidents.values():
            self._index(incident)

    def add(self, incident: Incident) -> str:
        self.table[incident.key] = incident
        self._index(incident)
        return incident.key

    def _index(self, incident: Incident) -> None:
        key = incident.key
        self.findings[key] = IncidentFindings(incident.members, self._undo)
        for member in incident.members:
            self.by_member[member] = (*self.by_member.get(member, ()), key)
        if incident.severity is Severity.PAGE or incident.rule == LIMIT:
            self._recent_pages[key] = None
        self._index_causes(incident, incident.severity, [f"rule {incident.rule}", *incident.causes])

    def _index_causes(self, incident: Incident, level: Severity, causes: list[str]) -> None:
        for cause in causes:
            latest = self._latest(level, cause)
            if latest is None or latest.opened <= incident.opened or self._severity(latest) is not level:
                self._by_cause[level, cause] = incident.key

    def _latest(self, level: Severity, cause: str) -> Incident | None:
        return self.incidents[key] if (key := self._by_cause.get((level, cause))) else None

    def delete(self, incident: Incident) -> None:
        key = incident.key
        del self.table[key], self.findings[key]
        self._recent_pages.pop(key, None)
        for cause in [cause for cause, other in self._by_cause.items() if other == key]:
            del self._by_cause[cause]
        for member in incident.members:
            self.by_member[member] = tuple(other for other in self.by_member[member] if other != key)
            if not self.by_member[member]:
                del self.by_member[member]

    def storm_pages(self, now: float) -> list[Incident]:
        """In a storm, the pages that any paging finding may join, the latest first. Otherwise none."""
        for key in [key for key in self._recent_pages if now - self.incidents[key].opened > JOIN_WITHIN]:
            del self._recent_pages[key]
        recent = (self.incidents[key] for key in self._recent_pages)
        pages = [one for one in recent if one.rule == LIMIT or self._severity(one) is Severity.PAGE]
        if len(pages) < MAX_PAGES:
            return []
        return [one for one in sorted(pages, key=lambda one: one.opened)[::-1] if one.rule != LIMIT]

    def join(self, active: ActiveFinding, level_before: Severity | None, now: float) -> tuple[str, Severity]:
        """Makes an open finding's node or job a member of an incident.

        Returns the incident's key, and the level that the finding has there.
        """
        finding, name = active.finding, member_of(active)
        if home := self._incident_to_stay_in(active):
            key = home
        elif finding.incident and finding.incident not in self.incidents:
            # The finding came with its key: it was rebuilt from a mark, or it wants an incident of its own. A notifier
            # may already have an alert under that key, and only the same key can resolve it.
            key = self.add(Incident(finding.incident, finding.rule, finding.opened))
        else:
            chosen = self._choose(active, level_before, now)
            key = chosen.key if chosen else self.add(Incident(self._new_key(finding, now), finding.rule, now))
        incident = self.table[key]
        if name not in incident.members:
            incident.members[name] = Member([])
            self.by_member[name] = (*self.by_member.get(name, ()), key)
        member = incident.members[name]
        level = Severity.TICKET if self._is_handed_over(incident, active, now) else finding.severity
        if finding.severity is Severity.PAGE and self._is_out(name) and _relapsed(member, finding):
            seen_again = finding.incident == key and finding.last_seen > (incident.sent or 0)
            if member.repaired.pop(finding.id, None) is not None or seen_again:
                member.relapsed = True
                incident.revision += 1
            member.boot_id = finding.boot_id
        if finding.incident is None and level.rank >= incident.severity.rank:
            member.ended = ""
        if needs_person(finding) and not level_before and finding.opened >= (incident.sent or 0):
            incident.revision += 1
            # A node's own ticket must say this at once. A ticket that many nodes join keeps its pace.
            incident.sent = None if home and len(incident.members) == 1 else incident.sent
        if level.rank > self._severity(incident).rank:
            self._escalate(incident, active, level, now)
        if level.rank >= self._severity(incident).rank and level is finding.severity:
            causes = self._causes(active) if now - incident.opened <= JOIN_WITHIN else self._switch_causes(active)
            incident.causes.update(causes)
            self._index_causes(incident, level, causes)
        if level is Severity.PAGE:
            member.page_ended, member.boot_id = None, member.boot_id or finding.boot_id
            member.handed_over.pop(fault_of(finding), None)
        elif finding.severity is Severity.PAGE:
            member.handed_over[fault_of(finding)] = None
        member.nodes, member.left = [node.name for node in active.nodes], None
        if finding.rule not in member.rules:
            member.rules.append(finding.rule)
            incident.revision += 1
        return key, level

    def leave(self, key: str, active: ActiveFinding, now: float) -> Severity | None:
        """Takes a changed finding out of its incident. Returns the level that it had, or None if it was not in it.

        The member remembers repairs and ends, so that a later fault can be told apart from flapping.
        """
        finding, name = active.finding, member_of(active)
        if not (level := self.findings[key].remove(finding)):
            return None
        member = self.table[key].members[name]
        if finding.cleared is not None and not (
            needs_person(finding) and (member.ended or self.findings[key].has(name))
        ):
            member.ended = why_cleared(finding, needs_repair=active.rule.clear == "repair")
        if finding.cleared_because == REMOVED and not needs_person(finding):
            _tell_of_removal(self.table[key], finding)
        if finding.cleared is not None and needs_person(finding):
            self.table[key].revision += 1
        if finding.severity is Severity.PAGE and finding.repaired is not None:
            member.repaired[finding.id] = finding.repaired
        if finding.cleared is not None and fault_of(finding) in member.handed_over:
            member.handed_over[fault_of(finding)] = now
        stops_paging = finding.cleared is not None or finding.severity is not Severity.PAGE
        if level is Severity.PAGE and stops_paging and not self.findings[key].pages_for(name):
            member.page_ended = now
        return level

    def _incident_to_stay_in(self, active: ActiveFinding) -> str | None:
        """For a finding that says that a node needs a person: the incident of the fault that the node is out for.

        Such a finding comes with a key, which is used only if the node has no such incident.
        """
        finding, name = active.finding, member_of(active)
        if not needs_person(finding) or is_rebuilt(finding):
            return None
        present = self.incidents.get(finding.incident or "")
        if present and name in present.members and finding.opened < (present.sent or 0):
            return None
        others = (one.finding for node in active.nodes for one in node.findings.values() if one is not active)
        keys = [one.incident for one in others if one.action.out and one.incident in self.by_member.get(name, ())]
        return max(filter(None, keys), key=lambda key: self._severity(self.incidents[key]).rank, default=None)

    def _choose(self, active: ActiveFinding, level_before: Severity | None, now: float) -> Incident | None:
        """None means that the finding needs a new incident."""
        finding, name = active.finding, member_of(active)
        own = [self.incidents[key] for key in self.by_member.get(name, ())]
        own = [
            one for one in own if self._is_recent(one.members[name].left, now) or (self._is_out(name) and one.still_out)
        ]
        for one in own:
            if finding.incident in (None, one.key) and self._is_handed_over(one, active, now):
                return one
        if finding.incident:
            present = self.incidents[finding.incident]
            if needs_person(finding) and name not in present.members and present.rule not in SYSTEM_RULES:
                return None  # Nodes that stall alike share a ticket, but not the incident of another node's fault.
            still_fits = level_before is finding.severity or self._severity(present).rank >= finding.severity.rank
            if still_fits and not self._needs_new_page(present, active, now):
                return present
        own = [one for one in own if not self._needs_new_page(one, active, now) and not self._would_hide(one, active)]
        worst = max(own, key=lambda one: self._severity(one).rank, default=None)
        if worst and self._severity(worst).rank >= finding.severity.rank:
            return worst
        if finding.severity is Severity.TICKET and (shared := self._ticket_of_switch(active)):
            return shared
        related = [found for cause in self._causes(active) if (found := self._latest(finding.severity, cause))]
        for one in [*related, *(self.storm_pages(now) if finding.severity is Severity.PAGE else ())]:
            fits = now - one.opened <= JOIN_WITHIN and self._severity(one) is finding.severity
            if fits and not self._needs_new_page(one, active, now) and not self._would_hide(one, active):
                return one
        # A ticket about this node alone may become a page. A ticket about many nodes would hide which one has paged.
        return next((one for one in own if len(one.members) == 1 or one.key == finding.incident), None)

    def _would_hide(self, incident: Incident, active: ActiveFinding) -> bool:
        """Whether the finding takes its node out, and this is a ticket of other nodes with a milder fault as title."""
        finding, name, findings = active.finding, member_of(active), self.findings[incident.key]
        if not finding.action.out or Severity.PAGE in (finding.severity, self._severity(incident)):
            return False
        if name in incident.members and (len(incident.members) == 1 or self._is_out(name)):
            return False
        known = chain((entry.active.finding for entry in findings.entries), findings.cleared.values())
        first = next((one for one in known if one.rule == incident.rule), None)
        return first is not None and not first.action.out and not needs_person(first)

    def _ticket_of_switch(self, active: ActiveFinding) -> Incident | None:
        """A switch may fail port by port over hours, so more nodes can join its ticket while any port is failing."""
        for cause in self._switch_causes(active):
            found = self._latest(Severity.TICKET, cause)
            if found and self._severity(found) is Severity.TICKET:
                entries = self.findings[found.key].entries
                if any(cause in self._switch_causes(entry.active) for entry in entries):
                    return found
        return None

    def _new_key(self, finding: Finding, now: float) -> str:
        key = f"{self._cluster}-{finding.id}" + (f"-{now:.0f}" if finding.incident else "")
        while key in self.incidents:
            key += "0"
        return key

    def _severity(self, incident: Incident) -> Severity:
        """The incident's severity, including the findings that have joined during this step."""
        return highest([incident.severity, self.findings[incident.key].level])

    def _is_recent(self, ended: float | None, now: float) -> bool:
        """Whether something has not ended, or ended less than `resolve_after` ago."""
        return ended is None or now - ended < self._resolve_after

    def _is_handed_over(self, incident: Incident, active: ActiveFinding, now: float) -> bool:
        finding, name = active.finding, member_of(active)
        member, fault = incident.members[name], fault_of(finding)
        handed_over = fault in member.handed_over and self._is_recent(member.handed_over[fault], now)
        return (
            handed_over and finding.severity is Severity.PAGE and (self._is_out(name) or not _relapsed(member, finding))
        )

    def _needs_new_page(self, incident: Incident, active: ActiveFinding, now: float) -> bool:
        """Whether this paging finding must not join this page, because the page has already ended for its node."""
        finding, member = active.finding, incident.members.get(member_of(active))
        if not member or finding.severity is not Severity.PAGE or incident.severity is not Severity.PAGE:
            return False
        handed_over = bool(member.handed_over) and member.page_ended is not None
        if self._is_out(member_of(active)) and not handed_over:
            return False
        ended = finding.incident != incident.key and (handed_over or not self._is_recent(member.page_ended, now))
        # A finding that comes back with its deleted Node has not relapsed: it is older than what was last sent.
        is_known = finding.incident == incident.key and finding.last_seen < (incident.sent or 0)
        return ended or (_relapsed(member, finding) and not is_known and not self._is_out(member_of(active)))

    def _escalate(self, incident: Incident, active: ActiveFinding, level: Severity, now: float) -> None:
        member = incident.members[member_of(active)]
        if member.rules:
            incident.rule, incident.opened, incident.causes = active.finding.rule, now, set()
        if level is Severity.PAGE:
            member.boot_id, member.repaired = None, {}
            self._recent_pages[incident.key] = None

    def _causes(self, active: ActiveFinding) -> list[str]:
        finding = active.finding
        if finding.rule in SYSTEM_RULES:
            return [f"rule {finding.rule}"]
        jobs = [f"job {job.id}" for job in finding.evidence.jobs or active.subject.related_jobs()]
        racks = [f"rack {rack}" for node in active.nodes for rack in self._racks.of(node.facts or Facts(node.name))]
        return [*self._switch_causes(active), f"rule {finding.rule}", *jobs, *racks]

    def _switch_causes(self, active: ActiveFinding) -> list[str]:
        return [f"switch {switch}" for switch in switches_of(active, self._switches)]


def _relapsed(member: Member, finding: Finding) -> bool:
    """Whether the fault has come back after a repair.

    One report can show both the reboot and the new fault. The finding is then never seen as repaired, so the boot ids
    are compared too.
    """
    if finding.repaired is not None:
        return False
    if member.boot_id and finding.boot_id and finding.boot_id != member.boot_id:
        return True
    if finding.incident is None:
        return bool(member.repaired)
    return finding.id in member.repaired and finding.last_seen >= member.repaired[finding.id]


def _tell_of_removal(incident: Incident, finding: Finding) -> None:
    """The update that waits may be the first to name this node, and it lists only open findings."""
    is_waiting = any(last.revision != incident.revision for last in incident.last_sent.values())
    if is_waiting and finding.node and finding.severity is incident.severity:
        incident.released.setdefault(finding.node, removal_of(finding))
