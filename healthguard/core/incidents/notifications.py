"""Keeps each channel's picture of an incident true.

A first message and a change of severity go at once, or when the channel's hours begin; lesser news is spaced out. A
resolve never waits. A channel with a narrow route sees its part as if that were the whole incident.
"""

import hashlib
import math
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from healthguard.core.fleet.subjects import Node
from healthguard.core.fleet.versions import VersionCounts
from healthguard.core.incidents.correlation import in_common
from healthguard.core.incidents.findings import IncidentFinding, IncidentFindings, fault_of, highest, member_of, urgency
from healthguard.core.incidents.incident import LIMIT, Incident, LastSent, RouteState
from healthguard.core.incidents.routing import Routing, View
from healthguard.core.incidents.summary import headline, in_the_past, limit_headline
from healthguard.core.options import IncidentOptions
from healthguard.model.findings import Finding, Severity
from healthguard.model.messages import Delivery, Message
from healthguard.model.timing import EPSILON

MAX_UPDATE_GAP = 60.0
MAX_FINDINGS = 50
ROUTE_AGAIN_AFTER = 5.0
"""While a route waits for a scheduler to tell of a node's labels."""


@dataclass
class Evaluation:
    """One look at one incident."""

    incident: Incident
    roster: IncidentFindings
    entries: Callable[[], Collection[IncidentFinding]]
    level: Severity
    """What its open findings amount to now. Its severity follows that down only after a while."""
    now: float
    due: float = math.inf

    def again_at(self, time: float) -> None:
        self.due = min(self.due, time)


class NotificationPlanner:
    def __init__(
        self,
        cluster: str,
        routing: Routing,
        options: IncidentOptions,
        resolve_after: float,
        outcome: Callable[[Node], str],
        over_limit: Container[str],
        version_counts: VersionCounts,
    ) -> None:
        self._cluster, self._routing, self._options, self._resolve_after = cluster, routing, options, resolve_after
        self._outcome, self._over_limit, self._version_counts = outcome, over_limit, version_counts
        self.paused = False

    def tell(self, review: Evaluation) -> list[Delivery]:
        incident, now, views = review.incident, review.now, self._views(review)
        deliveries, behind = [], {}
        for channel in sorted({*self._routing.routes, *incident.told}):
            route, told, view = self._routing.routes.get(channel), incident.told.get(channel), views.get(channel)
            severity = incident.severity if view is None else self._severity(review, view, told)
            if told and all(severity.rank < one.rank for one in (route.severities if route else (told.severity,))):
                deliveries.append(Delivery(channel, self._resolved(review, incident.told.pop(channel))))
                continue
            if not route or review.level is Severity.INFO or view == []:
                continue
            up_to_date = told and (told.revision, told.severity) == (incident.revision, severity)
            if up_to_date or (not told and severity not in route.severities) or _is_silenced(review, view):
                continue
            if (opens := route.next_open(now)) > now:
                review.again_at(opens)
            else:
                behind[channel] = severity
        return deliveries + (self._update(review, behind, views) if behind and self._may_send(review, behind) else [])

    def unheard(self, review: Evaluation) -> list[IncidentFinding]:
        """The paging findings that no pager has been told of, because none covers them or is in its hours."""
        incident, routing = review.incident, self._routing
        told = [incident.told[channel] for channel in routing.pagers if channel in incident.told]
        if not routing.routes or review.level is not Severity.PAGE or any(one.part is None for one in told):
            return []
        if told and incident.rule == LIMIT:
            return []
        on_duty = {channel for channel, route in routing.pagers.items() if route.is_open(review.now)}
        return [
            entry
            for entry in review.entries()
            if entry.level is Severity.PAGE
            and not entry.active.silenced
            and on_duty.isdisjoint(routing.audience(entry))
            and not any(one.part and fault_of(entry.active.finding) in one.part.faults for one in told)
        ]

    def _views(self, review: Evaluation) -> dict[str, View]:
        """For the channels that do not hear all of the incident."""
        incident, routing = review.incident, self._routing
        if not routing.narrow:
            return {}
        entries, told = review.entries(), incident.told
        views = {
            name: routing.view(name, entries, told[name].part if name in told else None) for name in routing.narrow
        }
        if any(entry.audience is None for entry in entries):
            review.again_at(review.now + ROUTE_AGAIN_AFTER)
        if incident.rule != LIMIT:
            return views
        # The limit's page is healthguard's own: rather than nobody, every pager hears of it.
        reached = any(
            name in told or (route.is_open(review.now) and views.get(name) != [])
            for name, route in routing.pagers.items()
        )
        whole = {name for name, one in told.items() if one.part is None} | (set() if reached else set(routing.pagers))
        return {name: view for name, view in views.items() if name not in whole}

    def _severity(self, review: Evaluation, view: View, told: LastSent | None) -> Severity:
        """That of a channel's part."""
        level = highest(entry.level for entry, _ in view)
        if not told:
            inhibited = all(review.roster.pages_for(member_of(entry.active)) for entry, _ in view)
            return Severity.INFO if level is Severity.TICKET and inhibited else level
        part = told.part = told.part or RouteState(summary=review.incident.summary)
        if told.severity is review.incident.severity is Severity.PAGE:
            # No ticket takes over until the whole page is handed over, so until then this part stays a page.
            level = highest(entry.active.finding.severity for entry, _ in view)
        if level.rank >= told.severity.rank:
            part.downgrade_since = None
            return level
        part.downgrade_since = review.now if part.downgrade_since is None else part.downgrade_since
        if (
            review.incident.severity.rank < told.severity.rank
            or review.now >= part.downgrade_since + self._resolve_after - EPSILON
        ):
            return level
        review.again_at(part.downgrade_since + self._resolve_after)
        return told.severity

    def _may_send(self, review: Evaluation, behind: dict[str, Severity]) -> bool:
        incident, told = review.incident, review.incident.told
        if incident.sent is None or any(name not in told or told[name].severity is not behind[name] for name in behind):
            return True
        due = incident.sent + min(2.0 ** min(incident.updates, 10), MAX_UPDATE_GAP)
        if waits := review.now < due - EPSILON:
            review.again_at(due)
        return not waits

    def _update(self, review: Evaluation, behind: dict[str, Severity], views: dict[str, View]) -> list[Delivery]:
        incident, deliveries = review.incident, []
        everything = [(entry, [node.name for node in entry.active.nodes]) for entry in review.entries()]
        whole = self._firing(review, everything, incident.severity)
        incident.sent, incident.updates, incident.summary = review.now, incident.updates + 1, whole.summary
        if incident.rule == LIMIT:
            incident.members[LIMIT].nodes = whole.nodes
        for channel, severity in behind.items():
            before = incident.told.get(channel)
            told = incident.told[channel] = LastSent(incident.revision, severity)
            if channel not in views:
                deliveries.append(Delivery(channel, whole))
                continue
            message = self._firing(review, views[channel], severity)
            part = told.part = (before and before.part) or RouteState()
            faults = sorted(fault_of(entry.active.finding) for entry, _ in views[channel])
            digest = hashlib.sha256(repr((severity.value, faults, message.nodes, message.actions)).encode()).hexdigest()
            if digest != part.digest:
                part.faults.update(faults)
                part.nodes.update(message.nodes)
                part.summary, part.digest = message.summary, digest
                deliveries.append(Delivery(channel, message))
        return deliveries

    def _firing(self, review: Evaluation, view: View, severity: Severity) -> Message:
        incident = review.incident
        view = sorted(view, key=lambda pair: (-pair[0].level.rank, urgency(pair[0].active)))
        names = {name for _, covered in view for name in covered}
        shown = [node for entry, _ in view for node in entry.active.nodes if node.name in names]
        findings = [_cut(entry.active.finding, names) for entry, _ in view]
        leading = (node for entry, _ in view[:MAX_FINDINGS] for node in entry.active.nodes)
        actions = {node.name: self._outcome(node) for node in leading if node.name in names}
        if incident.rule == LIMIT:
            nodes = sorted({node.name for node in shown if node.key in self._over_limit} or names)
            summary = limit_headline(self._cluster, findings[0], nodes)
        else:
            nodes, done = sorted(names), next(iter(actions.values()), "")
            over = len(nodes) > 1 and incident.limited and any(node.key in self._over_limit for node in shown)
            handed = view[0][0].level is not findings[0].severity
            common = in_common([entry.active for entry, _ in view], self._options.switches, self._version_counts)
            summary = headline(
                self._cluster, findings, nodes, done, over or incident.carries_limit, self.paused, handed, common
            )
        return self._message(review, "firing", severity, summary, nodes, findings, actions)

    def _resolved(self, review: Evaluation, told: LastSent) -> Message:
        incident, findings = review.incident, list(review.roster.cleared.values())
        summary, names = incident.summary, {node for member in incident.members.values() for node in member.nodes}
        if part := told.part:
            summary, names = part.summary, part.nodes
            findings = [_cut(finding, names) for finding in findings if fault_of(finding) in part.faults]
        return self._message(review, "resolved", told.severity, in_the_past(summary), sorted(names), findings, {})

    def _message(
        self,
        review: Evaluation,
        status: Literal["firing", "resolved"],
        severity: Severity,
        summary: str,
        nodes: list[str],
        findings: list[Finding],
        actions: dict[str, str],
    ) -> Message:
        return Message(
            key=review.incident.key,
            cluster=self._cluster,
            status=status,
            severity=severity,
            summary=summary,
            nodes=nodes,
            findings=findings[:MAX_FINDINGS],
            actions=actions,
            link=self._options.link([] if review.incident.rule == LIMIT else nodes),
            time=review.now,
        )


def _is_silenced(review: Evaluation, view: View | None) -> bool:
    if review.incident.rule == LIMIT:
        return False
    return all(entry.active.silenced for entry in (review.entries() if view is None else (one for one, _ in view)))


def _cut(finding: Finding, names: set[str]) -> Finding:
    """A job's finding, with only these of its nodes."""
    if names.issuperset(finding.nodes):
        return finding
    return replace(finding, nodes=[name for name in finding.nodes if name in names])
