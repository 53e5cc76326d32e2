"""Chooses the incident that a finding belongs to.

In this order: its node's; for a port's ticket, the one with a failing port under the same leaf switch; a recent one of
its severity with the same switch, rule, job or rack; in a storm, the latest page; its node's own ticket, which worsens;
a new one. A relapse never joins the page that it had before, since whoever has acknowledged that would not hear of it.
"""

from healthguard.core.fleet.subjects import ActiveFinding, jobs_of
from healthguard.core.incidents.correlation import switches_of
from healthguard.core.incidents.findings import IncidentFindings, fault_of, highest, member_of
from healthguard.core.incidents.incident import LIMIT, Incident, Member
from healthguard.core.options import IncidentOptions
from healthguard.model.findings import SYSTEM_RULES, Finding, Severity
from healthguard.model.selector import Facts

JOIN_WITHIN = 600.0
MAX_PAGES = 3
"""How many open pages may have begun within `JOIN_WITHIN`."""


class Grouping:
    def __init__(self, cluster: str, options: IncidentOptions, resolve_after: float) -> None:
        self._cluster, self._racks, self._resolve_after = cluster, options.racks, resolve_after
        self._switches = options.switches
        self.incidents: dict[str, Incident] = {}
        self.rosters: dict[str, IncidentFindings] = {}
        self.by_member: dict[str, list[Incident]] = {}
        self._by_cause: dict[tuple[Severity, str], Incident] = {}
        self._pages: dict[str, Incident] = {}

    def add(self, incident: Incident) -> Incident:
        self.incidents[incident.key] = incident
        self.rosters[incident.key] = IncidentFindings(incident.members)
        for member in incident.members:
            self.by_member.setdefault(member, []).append(incident)
        if incident.severity is Severity.PAGE or incident.rule == LIMIT:
            self._pages[incident.key] = incident
        self._index(incident, incident.severity, [f"rule {incident.rule}", *incident.causes])
        return incident

    def drop(self, incident: Incident) -> None:
        del self.incidents[incident.key], self.rosters[incident.key]
        self._pages.pop(incident.key, None)
        self._by_cause = {cause: other for cause, other in self._by_cause.items() if other is not incident}
        for member in incident.members:
            self.by_member[member] = [other for other in self.by_member[member] if other is not incident]
            if not self.by_member[member]:
                del self.by_member[member]

    def storm(self, now: float) -> list[Incident]:
        """Once there are pages enough, those that more may join, the latest first."""
        self._pages = {key: one for key, one in self._pages.items() if now - one.opened <= JOIN_WITHIN}
        pages = [one for one in self._pages.values() if one.rule == LIMIT or self._gravity(one) is Severity.PAGE]
        if len(pages) < MAX_PAGES:
            return []
        return [one for one in sorted(pages, key=lambda one: one.opened)[::-1] if one.rule != LIMIT]

    def place(self, active: ActiveFinding, counted: Severity | None, now: float) -> tuple[Incident, Severity]:
        """Makes an open finding a member of an incident. Returns that, and what the finding counts as there.

        `counted` is what it has counted as so far.
        """
        finding, name = active.finding, member_of(active)
        if finding.incident and finding.incident not in self.incidents:
            # It was rebuilt from a mark. Someone was told of it under this key, and only this key can resolve that.
            incident = self.add(Incident(finding.incident, finding.rule, finding.opened))
        else:
            incident = self._choose(active, counted, now)
        if name not in incident.members:
            incident.members[name] = Member([])
            self.by_member.setdefault(name, []).append(incident)
        member = incident.members[name]
        level = Severity.TICKET if self._is_handed(member, finding, now) else finding.severity
        if level.rank > self._gravity(incident).rank:
            self._worsen(incident, active, level, now)
        if level.rank >= self._gravity(incident).rank:
            self._share_causes(incident, active, level, now)
        if level is Severity.PAGE:
            member.calm, member.boot_id = None, member.boot_id or finding.boot_id
            member.handed.pop(fault_of(finding), None)
        elif finding.severity is Severity.PAGE:
            member.handed[fault_of(finding)] = None
        finding.incident, member.nodes, member.left = incident.key, [node.name for node in active.nodes], None
        if finding.rule not in member.rules:
            member.rules.append(finding.rule)
            incident.revision += 1
        return incident, level

    def note(self, active: ActiveFinding, counted: Severity, now: float) -> None:
        """Remembers what will tell a relapse from flapping. The finding has just been taken off its roster."""
        finding, name = active.finding, member_of(active)
        assert finding.incident
        member = self.incidents[finding.incident].members[name]
        if finding.severity is Severity.PAGE and finding.repaired is not None:
            member.repaired[finding.id] = finding.repaired
        if finding.cleared is not None and fault_of(finding) in member.handed:
            member.handed[fault_of(finding)] = now
        ends = finding.cleared is not None or finding.severity is not Severity.PAGE
        if counted is Severity.PAGE and ends and not self.rosters[finding.incident].pages_for(name):
            member.calm = now

    def _choose(self, active: ActiveFinding, counted: Severity | None, now: float) -> Incident:
        finding, name = active.finding, member_of(active)
        own = [one for one in self.by_member.get(name, ()) if self._is_recent(one.members[name].left, now)]
        for one in own:
            if finding.incident in (None, one.key) and self._is_handed(one.members[name], finding, now):
                return one
        if finding.incident:
            present = self.incidents[finding.incident]
            unchanged = counted is finding.severity or self._gravity(present).rank >= finding.severity.rank
            if unchanged and not self._is_spent(present, active, now):
                return present
        own = [one for one in own if not self._is_spent(one, active, now)]
        gravest = max(own, key=lambda one: self._gravity(one).rank, default=None)
        if gravest and self._gravity(gravest).rank >= finding.severity.rank:
            return gravest
        if finding.severity is Severity.TICKET and (shared := self._ticket_of_switch(active)):
            return shared
        kin = [found for cause in self._causes(active) if (found := self._by_cause.get((finding.severity, cause)))]
        for one in [*kin, *(self.storm(now) if finding.severity is Severity.PAGE else ())]:
            fits = now - one.opened <= JOIN_WITHIN and self._gravity(one) is finding.severity
            if fits and not self._is_spent(one, active, now):
                return one
        # A node's own ticket worsens, but a page must not hide among the tickets of other nodes.
        worsening = next((one for one in own if len(one.members) == 1 or one.key == finding.incident), None)
        return worsening or self.add(Incident(self._new_key(finding, now), finding.rule, now))

    def _ticket_of_switch(self, active: ActiveFinding) -> Incident | None:
        """A switch may fail port by port over hours, so its ticket takes more nodes for as long as one is failing."""
        for cause in self._switch_causes(active):
            found = self._by_cause.get((Severity.TICKET, cause))
            if found and self._gravity(found) is Severity.TICKET:
                entries = self.rosters[found.key].entries
                if any(cause in self._switch_causes(entry.active) for entry in entries):
                    return found
        return None

    def _switch_causes(self, active: ActiveFinding) -> list[str]:
        return [f"switch {switch}" for switch in switches_of(active, self._switches)]

    def _new_key(self, finding: Finding, now: float) -> str:
        key = f"{self._cluster}-{finding.id}" + (f"-{now:.0f}" if finding.incident else "")
        while key in self.incidents:
            key += "0"
        return key

    def _gravity(self, incident: Incident) -> Severity:
        """Its severity, counting findings that have joined since it was last announced."""
        return highest([incident.severity, self.rosters[incident.key].level])

    def _is_recent(self, ended: float | None, now: float) -> bool:
        return ended is None or now - ended < self._resolve_after

    def _is_handed(self, member: Member, finding: Finding, now: float) -> bool:
        fault = fault_of(finding)
        handed = fault in member.handed and self._is_recent(member.handed[fault], now)
        return handed and finding.severity is Severity.PAGE and not _relapsed(member, finding)

    def _is_spent(self, incident: Incident, active: ActiveFinding, now: float) -> bool:
        """Whether the incident is a page that was over for this node, which now needs another."""
        finding, member = active.finding, incident.members.get(member_of(active))
        if not member or finding.severity is not Severity.PAGE or incident.severity is not Severity.PAGE:
            return False
        handed_over = bool(member.handed) and member.calm is not None
        over = finding.incident != incident.key and (handed_over or not self._is_recent(member.calm, now))
        return over or _relapsed(member, finding)

    def _worsen(self, incident: Incident, active: ActiveFinding, level: Severity, now: float) -> None:
        member = incident.members[member_of(active)]
        if member.rules:
            incident.rule, incident.opened, incident.causes = active.finding.rule, now, set()
        if level is Severity.PAGE:
            member.boot_id, member.repaired = None, {}
            self._pages[incident.key] = incident

    def _causes(self, active: ActiveFinding) -> list[str]:
        finding = active.finding
        if finding.rule in SYSTEM_RULES:
            return [f"rule {finding.rule}"]
        jobs = [f"job {job.id}" for job in finding.evidence.jobs or jobs_of(active.subject)]
        racks = [f"rack {rack}" for node in active.nodes for rack in self._racks.of(node.facts or Facts(node.name))]
        return [*self._switch_causes(active), f"rule {finding.rule}", *jobs, *racks]

    def _share_causes(self, incident: Incident, active: ActiveFinding, level: Severity, now: float) -> None:
        if level is active.finding.severity:
            causes = self._causes(active) if now - incident.opened <= JOIN_WITHIN else self._switch_causes(active)
            incident.causes.update(causes)
            self._index(incident, level, causes)

    def _index(self, incident: Incident, level: Severity, causes: list[str]) -> None:
        for cause in causes:
            latest = self._by_cause.get((level, cause))
            if latest is None or latest.opened <= incident.opened or self._gravity(latest) is not level:
                self._by_cause[level, cause] = incident


def _relapsed(member: Member, finding: Finding) -> bool:
    """Whether the fault has shown since a repair. A reboot and the fault may come in one report."""
    if finding.repaired is not None:
        return False
    if member.boot_id and finding.boot_id and finding.boot_id != member.boot_id:
        return True
    if finding.incident is None:
        return bool(member.repaired)
    return finding.id in member.repaired and finding.last_seen >= member.repaired[finding.id]
