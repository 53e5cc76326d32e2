"""Which of an incident's findings and nodes each channel may hear of."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from healthguard.core.fleet.subjects import ActiveFinding, Node, facts_of
from healthguard.core.incidents.findings import IncidentFinding, fault_of
from healthguard.core.incidents.incident import RouteState
from healthguard.model.findings import Severity
from healthguard.model.routes import Route
from healthguard.model.selector import Facts

View = list[tuple[IncidentFinding, list[str]]]
"""Findings, each with those of its nodes that are covered."""


def _needs_scheduler(route: Route) -> bool:
    return any(selector and selector.needs_scheduler for selector in (route.match, route.exclude))


def _facts(active: ActiveFinding, nodes: list[Node]) -> list[Facts]:
    """The team is the one that was hit, though its job may have died since."""
    now = facts_of(active.subject)
    teams = tuple(job.team for job in active.finding.evidence.jobs if job.team) or now.teams
    return [replace(node.facts or Facts(""), node=node.name, models=now.models, teams=teams) for node in nodes]


class Routing:
    def __init__(self, routes: Mapping[str, Route], started: float) -> None:
        self.routes, self._started = routes, started
        self.narrow = {channel: route for channel, route in routes.items() if route.narrow}
        self.pagers = {channel: route for channel, route in routes.items() if Severity.PAGE in route.severities}

    def audience(self, entry: IncidentFinding) -> dict[str, list[str]]:
        """After a restart, a node's labels are unknown until its scheduler is read.

        Meanwhile a finding from before goes to nobody new by such a route, and a new one is judged without them.
        """
        if entry.audience is not None:
            return entry.audience
        active, audience, sure = entry.active, {}, True
        unread = any(node.record.schedulers and node.facts is None for node in active.nodes)
        facts = _facts(active, active.nodes) if self.narrow else []
        for channel, route in self.narrow.items():
            if unread and _needs_scheduler(route):
                sure = False
                if active.finding.opened < self._started:
                    continue
            if nodes := [one.node for one in facts if route.covers(active.finding.rule, one)]:
                audience[channel] = nodes
        entry.audience = audience if sure else None
        return audience

    def view(self, channel: str, entries: Iterable[IncidentFinding], heard: RouteState | None) -> View:
        """What a channel has heard of stays its own, whatever becomes of labels and jobs."""
        view = []
        for entry in entries:
            nodes = self.audience(entry).get(channel)
            if not nodes and heard and fault_of(entry.active.finding) in heard.faults:
                nodes = [node.name for node in entry.active.nodes if node.name in heard.nodes]
            if nodes:
                view.append((entry, nodes))
        return view

    def takes_ticket(self, active: ActiveFinding) -> bool:
        audience = self.audience(IncidentFinding(active, Severity.TICKET))
        return any(
            Severity.TICKET in route.severities and (not route.narrow or channel in audience)
            for channel, route in self.routes.items()
        )
