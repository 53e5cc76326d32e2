"""Decides which messages to send, so that what each notifier shows about an incident stays true.

The first message and a change of severity go at once, or when the notifier's hours begin. Other updates are spaced
out. A resolve never waits. A notifier with a narrow route gets its part as if that were the whole incident.
"""

import hashlib
import math
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from healthguard.core.fleet.versions import VersionCounts
from healthguard.core.incidents.correlation import common_causes
from healthguard.core.incidents.findings import IncidentFinding, IncidentFindings, fault_of, highest, member_of, urgency
from healthguard.core.incidents.incident import LIMIT, Incident, LastSent, RouteState
from healthguard.core.incidents.routing import RoutedFindings, Routing
from healthguard.core.incidents.summary import firing_summary, limit_summary, resolved_summary
from healthguard.core.options import CoreOptions
from healthguard.core.planner.outcome import describe
from healthguard.core.planner.planner import Planner
from healthguard.model.findings import Finding, Severity
from healthguard.model.messages import Delivery, Message
from healthguard.model.timing import EPSILON

MAX_UPDATE_GAP = 60.0
MAX_FINDINGS = 50
ROUTE_AGAIN_AFTER = 5.0
"""How often to try a route that needs a node's labels, while the node's scheduler has not been read."""


@dataclass
class IncidentEvaluation:
    """The working values of one evaluation of one incident."""

    incident: Incident
    findings: IncidentFindings
    entries: Callable[[], Collection[IncidentFinding]]
    """Gives its open findings. The limit's incident has none of its own, so it lists them only when they are needed."""
    level: Severity
    """The highest level of its open findings. The incident's severity can stay above this for `resolve_after`."""
    now: float
    deadline: float = math.inf

    def again_at(self, time: float) -> None:
        self.deadline = min(self.deadline, time)


class NotificationPlanner:
    """It has no state of its own: what was sent is kept in the `Incident`. Only `IncidentManager` calls it."""

    def __init__(
        self,
        planner: Planner,
        routing: Routing,
        options: CoreOptions,
        over_limit: Container[str],
        version_counts: VersionCounts,
    ) -> None:
        self._planner, self._routing, self._options = planner, routing, options.incidents
        self._cluster, self._resolve_after = options.planner.cluster, options.resolve_after
        self._over_limit, self._version_counts = over_limit, version_counts

    def deliveries(self, evaluation: IncidentEvaluation) -> list[Delivery]:
        """The messages to send now. They are noted in the incident as sent."""
        incident, now, parts = evaluation.incident, evaluation.now, self._parts(evaluation)
        deliveries, outdated = [], {}
        for notifier in sorted({*self._routing.routes, *incident.last_sent}):
            route, last = self._routing.routes.get(notifier), incident.last_sent.get(notifier)
            part = parts.get(notifier)
            severity = incident.severity if part is None else self._severity_of_part(evaluation, part, last)
            if last and all(severity.rank < one.rank for one in (route.severities if route else (last.severity,))):
                deliveries.append(Delivery(notifier, self._resolved(evaluation, incident.last_sent.pop(notifier))))
                continue
            if not route or evaluation.level is Severity.INFO or part == []:
                continue
            up_to_date = last and (last.revision, last.severity) == (incident.revision, severity)
            if up_to_date or (not last and severity not in route.severities) or _is_silenced(evaluation, part):
                continue
            if (opens := route.next_open(now)) > now:
                evaluation.again_at(opens)
            else:
                outdated[notifier] = severity
        if outdated and self._may_send(evaluation, outdated):
            deliveries += self._updates(evaluation, outdated, parts)
        return deliveries

    def unrouted(self, evaluation: IncidentEvaluation) -> list[IncidentFinding]:
        """The paging findings that no pager has been sent, because none covers them or is within its hours."""
        incident, routing = evaluation.incident, self._routing
        sent = [incident.last_sent[notifier] for notifier in routing.pagers if notifier in incident.last_sent]
        if not routing.routes or evaluation.level is not Severity.PAGE or any(one.part is None for one in sent):
            return []
        if sent and incident.rule == LIMIT:
            return []
        on_duty = {notifier for notifier, route in routing.pagers.items() if route.is_open(evaluation.now)}
        return [
            entry
            for entry in evaluation.entries()
            if entry.level is Severity.PAGE
            and not entry.active.silenced
            and on_duty.isdisjoint(routing.audience(entry))
            and not any(one.part and fault_of(entry.active.finding) in one.part.faults for one in sent)
        ]

    def _parts(self, evaluation: IncidentEvaluation) -> dict[str, RoutedFindings]:
        """By notifier: its part of the incident. A notifier that gets the whole incident is not listed."""
        incident, routing = evaluation.incident, self._routing
        if not routing.narrow:
            return {}
        entries, sent = evaluation.entries(), incident.last_sent
        parts = {
            name: routing.part(name, entries, sent[name].part if name in sent else None) for name in routing.narrow
        }
        if any(entry.audience is None for entry in entries):
            evaluation.again_at(evaluation.now + ROUTE_AGAIN_AFTER)
        if incident.rule != LIMIT:
            return parts
        # Someone must learn that the limit is reached. If no route covers its page, every pager gets all of it.
        reached = any(
            name in sent or (route.is_open(evaluation.now) and parts.get(name) != [])
            for name, route in routing.pagers.items()
        )
        whole = {name for name, one in sent.items() if one.part is None} | (set() if reached else set(routing.pagers))
        return {name: part for name, part in parts.items() if name not in whole}

    def _severity_of_part(
        self, evaluation: IncidentEvaluation, part: RoutedFindings, last: LastSent | None
    ) -> Severity:
        """Like an incident's severity, it rises at once and falls after `resolve_after`."""
        incident, now = evaluation.incident, evaluation.now
        level = highest(entry.level for entry, _ in part)
        if not last:
            # A node's page inhibits its tickets, also when the two go to different notifiers.
            inhibited = all(evaluation.findings.pages_for(member_of(entry.active)) for entry, _ in part)
            return Severity.INFO if level is Severity.TICKET and inhibited else level
        state = last.part = last.part or RouteState(summary=incident.summary)
        if last.severity is incident.severity is Severity.PAGE:
            # No ticket is opened until all nodes of the page are handed over. Until then, this part stays a page.
            level = highest(entry.active.finding.severity for entry, _ in part)
        if level.rank >= last.severity.rank:
            state.downgrade_since = None
            return level
        state.downgrade_since = now if state.downgrade_since is None else state.downgrade_since
        due = state.downgrade_since + self._resolve_after
        if incident.severity.rank < last.severity.rank or now >= due - EPSILON:
            return level
        evaluation.again_at(due)
        return last.severity

    def _may_send(self, evaluation: IncidentEvaluation, outdated: dict[str, Severity]) -> bool:
        """False while an update that changes no severity has to wait. The wait doubles, up to `MAX_UPDATE_GAP`."""
        incident, sent = evaluation.incident, evaluation.incident.last_sent
        urgent = any(name not in sent or sent[name].severity is not severity for name, severity in outdated.items())
        if incident.sent is None or urgent:
            return True
        due = incident.sent + min(2.0 ** min(incident.updates, 10), MAX_UPDATE_GAP)
        if waits := evaluation.now < due - EPSILON:
            evaluation.again_at(due)
        return not waits

    def _updates(
        self, evaluation: IncidentEvaluation, outdated: dict[str, Severity], parts: dict[str, RoutedFindings]
    ) -> list[Delivery]:
        incident, deliveries = evaluation.incident, []
        everything = [(entry, [node.name for node in entry.active.nodes]) for entry in evaluation.entries()]
        whole = self._firing(evaluation, everything, incident.severity)
        incident.sent, incident.updates, incident.summary = evaluation.now, incident.updates + 1, whole.summary
        if incident.rule == LIMIT:
            incident.members[LIMIT].nodes = whole.nodes
        for notifier, severity in outdated.items():
            before = incident.last_sent.get(notifier)
            last = incident.last_sent[notifier] = LastSent(incident.revision, severity)
            if notifier not in parts:
                deliveries.append(Delivery(notifier, whole))
                continue
            message = self._firing(evaluation, parts[notifier], severity)
            state = last.part = (before and before.part) or RouteState()
            faults = sorted(fault_of(entry.active.finding) for entry, _ in parts[notifier])
            digest = hashlib.sha256(repr((severity.value, faults, message.nodes, message.actions)).encode()).hexdigest()
            if digest != state.digest:
                state.faults.update(faults)
                state.nodes.update(message.nodes)
                state.summary, state.digest = message.summary, digest
                deliveries.append(Delivery(notifier, message))
        return deliveries

    def _firing(self, evaluation: IncidentEvaluation, part: RoutedFindings, severity: Severity) -> Message:
        incident = evaluation.incident
        part = sorted(part, key=lambda pair: (-pair[0].level.rank, urgency(pair[0].active)))
        entries, names = [entry for entry, _ in part], {name for _, covered in part for name in covered}
        shown = [node for entry in entries for node in entry.active.nodes if node.name in names]
        findings = [_with_nodes(entry.active.finding, names) for entry in entries]
        listed = (node for entry in entries[:MAX_FINDINGS] for node in entry.active.nodes)
        actions = {node.name: describe(self._planner, node) for node in listed if node.name in names}
        if incident.rule == LIMIT:
            nodes = sorted({node.name for node in shown if node.key in self._over_limit} or names)
            summary = limit_summary(self._cluster, findings[0], nodes)
        else:
            nodes = sorted(names)
            over_limit = len(nodes) > 1 and incident.over_limit and any(node.key in self._over_limit for node in shown)
            summary = firing_summary(
                self._cluster,
                findings,
                nodes,
                action=next(iter(actions.values()), ""),
                causes=common_causes([one.active for one in entries], self._options.switches, self._version_counts),
                over_limit=over_limit or incident.reports_limit,
                paused=self._planner.paused,
                handed_over=entries[0].level is not findings[0].severity,
            )
        return self._message(evaluation, "firing", severity, summary, nodes, findings, actions)

    def _resolved(self, evaluation: IncidentEvaluation, last: LastSent) -> Message:
        incident, findings = evaluation.incident, list(evaluation.findings.cleared.values())
        summary, names = incident.summary, {node for member in incident.members.values() for node in member.nodes}
        if state := last.part:
            summary, names = state.summary, state.nodes
            findings = [_with_nodes(finding, names) for finding in findings if fault_of(finding) in state.faults]
        summary = resolved_summary(summary)
        return self._message(evaluation, "resolved", last.severity, summary, sorted(names), findings, {})

    def _message(
        self,
        evaluation: IncidentEvaluation,
        status: Literal["firing", "resolved"],
        severity: Severity,
        summary: str,
        nodes: list[str],
        findings: list[Finding],
        actions: dict[str, str],
    ) -> Message:
        return Message(
            key=evaluation.incident.key,
            cluster=self._cluster,
            status=status,
            severity=severity,
            summary=summary,
            nodes=nodes,
            findings=findings[:MAX_FINDINGS],
            actions=actions,
            link=self._options.link([] if evaluation.incident.rule == LIMIT else nodes),
            time=evaluation.now,
        )


def _is_silenced(evaluation: IncidentEvaluation, part: RoutedFindings | None) -> bool:
    if evaluation.incident.rule == LIMIT:
        return False
    entries = evaluation.entries() if part is None else (entry for entry, _ in part)
    return all(entry.active.silenced for entry in entries)


def _with_nodes(finding: Finding, names: set[str]) -> Finding:
    """A job's finding lists the job's nodes. This leaves out those that are not in `names`."""
    if names.issuperset(finding.nodes):
        return finding
    return replace(finding, nodes=[name for name in finding.nodes if name in names])
