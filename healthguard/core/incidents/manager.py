"""Findings in, messages out: the incidents, their severities and their timers.

Nodes over the limit make an incident of their own, which pages, unless a page already tells of the limit. A severity
rises at once, and falls only after `resolve_after`, or when its page is handed over. A silenced node's findings join
nothing, and those that had joined before cause no message but the resolve.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache

from healthguard.core.changes import ChangeSet
from healthguard.core.decision import Escalation
from healthguard.core.fleet.subjects import ActiveFinding, Node
from healthguard.core.fleet.versions import VersionCounts
from healthguard.core.incidents.findings import IncidentFinding, fault_of, member_of, urgency
from healthguard.core.incidents.grouping import Grouping
from healthguard.core.incidents.incident import LIMIT, Incident, Member
from healthguard.core.incidents.notifications import MAX_FINDINGS, Evaluation, NotificationPlanner
from healthguard.core.incidents.routing import Routing
from healthguard.core.options import IncidentOptions
from healthguard.model.findings import Finding, Severity
from healthguard.model.messages import Delivery
from healthguard.model.routes import Route
from healthguard.model.selector import Facts
from healthguard.model.timing import EPSILON


class IncidentManager:
    def __init__(
        self,
        cluster: str,
        routes: Mapping[str, Route],
        resolve_after: float,
        outcome: Callable[[Node], str],
        options: IncidentOptions,
        now: float,
        version_counts: VersionCounts,
        changes: ChangeSet,
    ) -> None:
        """`outcome` says in words what became of a node."""
        self.routes, self._resolve_after = routes, resolve_after
        self._grouping, self._routing = Grouping(cluster, options, resolve_after), Routing(routes, now)
        self.incidents, self._rosters = self._grouping.incidents, self._grouping.rosters
        self.unsaved: set[str] = set()
        self._changes = changes
        self.unrouted: dict[str, list[Finding]] = {}
        """By incident: the paging findings that no pager has heard of, for want of a route that is in its hours."""
        self.newly_unrouted: list[Finding] = []
        """For the caller to log and empty."""
        self._limit_key = f"{cluster}-max-out"
        self._over_limit: dict[str, Node] = {}
        self._limit_pages: set[str] = set()
        """The pages that tell of the limit."""
        self._notifications = NotificationPlanner(
            cluster, self._routing, options, resolve_after, outcome, self._over_limit, version_counts
        )
        self._touched: set[str] = set()
        self._due: dict[str, float] = {}

    @property
    def paused(self) -> bool:
        return self._notifications.paused

    @paused.setter
    def paused(self, paused: bool) -> None:
        self._notifications.paused = paused

    def routes_for(self, finding: Finding, facts: Facts, now: float | None = None) -> list[str]:
        """The channels that would be told of this finding by itself: at that time, or without one, in their hours."""
        return [
            channel
            for channel, route in sorted(self.routes.items())
            if finding.severity in route.severities
            and not finding.dry_run
            and route.covers(finding.rule, facts)
            and (now is None or route.is_open(now))
        ]

    def restore(self, incident: Incident) -> None:
        self._touched.add(self._grouping.add(incident).key)

    def postpone_downgrades(self, seconds: float, now: float) -> None:
        for incident in self.incidents.values():
            if incident.downgrade_since is not None:
                incident.downgrade_since = min(incident.downgrade_since + seconds, now)

    def restore_over_limit(self, node: Node) -> None:
        self._over_limit[node.key] = node

    def knows_over_limit(self, key: str) -> bool:
        return key in self._over_limit

    def assign(self, cases: Iterable[ActiveFinding], now: float) -> None:
        """Gives changed findings their incident, the most severe first."""
        for active in sorted(cases, key=urgency):
            finding, counted = active.finding, None
            if finding.incident in self.incidents and (counted := self._rosters[finding.incident].remove(finding)):
                self._touched.add(finding.incident)
                self._grouping.note(active, counted, now)
                cleared = self._rosters[finding.incident].cleared
                if finding.cleared is not None and len(cleared) < MAX_FINDINGS:
                    cleared[finding.id] = finding
            joined = (
                finding.incident in self.incidents and member_of(active) in self.incidents[finding.incident].members
            )
            if active.silenced and not joined:
                continue
            if finding.cleared is None and not finding.dry_run and finding.severity is not Severity.INFO:
                incident, level = self._grouping.place(active, counted, now)
                self._enrol(active, incident.key, level)

    def _enrol(self, active: ActiveFinding, key: str, level: Severity) -> None:
        over_limit = active.finding.action.out and any(node.key in self._over_limit for node in active.nodes)
        self._rosters[key].add(active, level, over_limit)
        self._touched.add(key)

    def _level_of(self, finding: Finding) -> Severity | None:
        return self._rosters[finding.incident].level_of(finding) if finding.incident in self._rosters else None

    def to_hand_over(self, node: Node) -> list[ActiveFinding]:
        """A node's findings that have paged, and that a ticket could take on."""
        return [
            active
            for active in node.findings.values()
            if active.finding.node
            and self._level_of(active.finding) is Severity.PAGE
            and self.incidents[active.finding.incident or ""].severity is Severity.PAGE
            and not active.silenced
            and (not self.routes or self._routing.takes_ticket(active))
        ]

    def hand_over(self, node: Node, now: float) -> None:
        """The node is out and holds no work, so its pages count as tickets from now on."""
        for active in self.to_hand_over(node):
            incident = self.incidents[active.finding.incident or ""]
            roster, member = self._rosters[incident.key], incident.members[node.key]
            member.handed[fault_of(active.finding)] = None
            self._enrol(active, incident.key, Severity.TICKET)
            if not roster.pages_for(node.key):
                member.calm = now
            if roster.level is Severity.TICKET:
                # Only a node that has just recovered, and may yet flap, keeps the page open any longer.
                calm = [one.calm for one in incident.members.values() if one.calm is not None and not one.handed]
                incident.downgrade_since = max(calm, default=now - self._resolve_after)

    def moved(self, key: str, node: Node | None, over_limit: bool) -> None:
        """What became of a node has changed. `node` is None if it has been forgotten."""
        if over_limit == (key in self._over_limit):
            return
        if node and over_limit:
            self._over_limit[key] = node
        else:
            self._over_limit.pop(key, None)
        if limit := self.incidents.get(self._limit_key):
            limit.revision += 1
        self._touched.add(self._limit_key)
        if not self._over_limit:
            self._touched |= self._limit_pages
        for active in node.findings.values() if node else ():
            if active.finding.incident and (level := self._level_of(active.finding)):
                self._enrol(active, active.finding.incident, level)

    def revise(self, key: str) -> None:
        """What was said of this node is no longer true, so it is worth another message."""
        for incident in self._grouping.by_member.get(key, ()):
            incident.revision += 1
            self._touched.add(incident.key)

    def next_deadline(self) -> float:
        return min(self._due.values(), default=math.inf)

    def announce(self, now: float) -> list[Delivery]:
        keys = self._touched | {key for key, due in self._due.items() if now >= due - EPSILON}
        if not keys:
            return []
        self._touched = set()
        deliveries = []
        for key in sorted(keys - {self._limit_key}, key=lambda key: (self.incidents[key].opened, key)):
            deliveries += self._announce(self.incidents[key], now)
        if self._over_limit and not self._limit_pages and self._limit_key not in self.incidents:
            if carrier := next(filter(self._can_carry, self._grouping.storm(now)), None):
                carrier.carries_limit = True
                carrier.revision += 1
                return deliveries + self._announce(carrier, now)
            self._grouping.add(Incident(self._limit_key, LIMIT, now, members={LIMIT: Member([])}))
            keys.add(self._limit_key)
        if self._limit_key in keys and (limit := self.incidents.get(self._limit_key)):
            level = Severity.PAGE if self._over_limit else Severity.INFO
            deliveries += self._review(limit, level, cache(self._kept_in), now)
        return deliveries

    def _announce(self, incident: Incident, now: float) -> list[Delivery]:
        roster = self._rosters[incident.key]
        for member in roster.take_departed():
            if incident.members[member].left is None:
                incident.members[member].left = now
        before = incident.limited, incident.carries_limit
        incident.limited = roster.limited
        incident.carries_limit &= bool(self._over_limit) and roster.level is Severity.PAGE
        incident.revision += before != (incident.limited, incident.carries_limit)
        deliveries = self._review(incident, roster.level, lambda: roster.entries, now)
        tells_of_limit = (incident.limited or incident.carries_limit) and self._is_heard(incident)
        (self._limit_pages.add if tells_of_limit else self._limit_pages.discard)(incident.key)
        return deliveries

    def _is_heard(self, incident: Incident) -> bool:
        """Whether it is a page that no narrow route keeps from the pagers."""
        lost = self._routing.narrow and incident.key in self.unrouted
        return incident.severity is Severity.PAGE and not lost

    def _can_carry(self, incident: Incident) -> bool:
        """Whether news would reach its pagers: it is not silenced, nor just waiting to be resolved."""
        entries = self._rosters[incident.key].entries
        return self._is_heard(incident) and any(
            one.level is Severity.PAGE and not one.active.silenced for one in entries
        )

    def _kept_in(self) -> list[IncidentFinding]:
        cases = dict.fromkeys(active for node in self._over_limit.values() for active in node.findings.values())
        return [
            IncidentFinding(active, Severity.PAGE)
            for active in cases
            if active.finding.action.out and not active.finding.dry_run
        ]

    def _review(
        self, incident: Incident, level: Severity, entries: Callable[[], Collection[IncidentFinding]], now: float
    ) -> list[Delivery]:
        key = incident.key
        review = Evaluation(incident, self._rosters[key], entries, level, now)
        self._settle(review)
        deliveries = self._notifications.tell(review)
        known = {finding.id for finding in self.unrouted.pop(key, ())}
        if unheard := [entry.active.finding for entry in self._notifications.unheard(review)]:
            self.unrouted[key] = unheard
            self.newly_unrouted += [finding for finding in unheard if finding.id not in known]
        self.unsaved.add(key)
        self._due.pop(key, None)
        if incident.severity is Severity.INFO:
            self._grouping.drop(incident)
        elif review.due < math.inf:
            self._due[key] = review.due
        return deliveries

    def _settle(self, review: Evaluation) -> None:
        """Moves the incident's severity towards its level."""
        incident, level, now = review.incident, review.level, review.now
        if level.rank < incident.severity.rank:
            incident.downgrade_since = now if incident.downgrade_since is None else incident.downgrade_since
            if now < incident.downgrade_since + self._resolve_after - EPSILON:
                review.again_at(incident.downgrade_since + self._resolve_after)
                return
        incident.downgrade_since = None
        if level is not incident.severity:
            if level.rank > incident.severity.rank:
                self._changes.escalations.append(Escalation(incident.key, incident.rule, level))
            incident.severity = level
            incident.revision += 1
