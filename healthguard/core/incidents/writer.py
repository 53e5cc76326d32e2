"""Writes an incident's messages: which findings and nodes each lists, and what it says was done about them."""

from collections.abc import Container
from typing import Literal

from msgspec.structs import replace

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.incidents import summary as words
from healthguard.core.incidents.correlation import common_causes
from healthguard.core.incidents.evaluation import IncidentEvaluation
from healthguard.core.incidents.findings import fault_of, needs_person, urgency
from healthguard.core.incidents.incident import LIMIT, LastSent
from healthguard.core.incidents.routing import RoutedFindings
from healthguard.core.options import CoreOptions
from healthguard.core.planner.outcome import describe, describe_at_end, fails_to_be_out, standing_of
from healthguard.core.planner.planner import Planner
from healthguard.model.findings import Finding, Severity
from healthguard.model.messages import MAX_FINDINGS, Message, most_important
from healthguard.model.status import Standing


class MessageWriter:
    """It has no state. Only `NotificationPlanner` calls it."""

    def __init__(self, planner: Planner, fleet: Fleet, options: CoreOptions, over_limit: Container[str]) -> None:
        self._planner, self._fleet, self._over_limit = planner, fleet, over_limit
        self._options, self._cluster = options.incidents, options.planner.cluster

    def firing(self, evaluation: IncidentEvaluation, part: RoutedFindings, severity: Severity) -> tuple[Message, str]:
        """Returns the message and its title. A ticket begins with the finding that needs a person, if it has one."""
        incident, is_ticket = evaluation.incident, severity is Severity.TICKET
        entries = sorted((entry for entry, _ in part), key=lambda entry: (-entry.level.rank, urgency(entry.active)))
        worst, also = entries[0], next((one for one in entries if needs_person(one.active.finding)), None)
        if also and also is not worst:
            entries.remove(also)
            entries.insert(0 if is_ticket else 1, also)
        names = {name for _, covered in part for name in covered}
        shown = {node.name: node for entry in entries for node in entry.active.nodes if node.name in names}
        findings = [_with_nodes(entry.active.finding, names) for entry in entries]
        listed = most_important(findings, MAX_FINDINGS)
        of_listed = (name for finding in listed for name in ([finding.node] if finding.node else finding.nodes))
        actions = {name: describe(self._planner, shown[name]) for name in dict.fromkeys(of_listed) if name in shown}
        kept_in = next((node.key for node in shown.values() if node.key in self._over_limit), None)
        holds = self._planner.holds_in_the_way(kept_in) if kept_in else ""
        holds = holds and f" The cause: {holds}."
        if incident.rule == LIMIT:
            nodes = sorted({name for name, node in shown.items() if node.key in self._over_limit} or names)
            summary = words.limit_summary(self._cluster, findings[0], nodes, holds)
        else:
            nodes = sorted(names)
            members = incident.members.values()
            summary = words.firing_summary(
                self._cluster,
                findings,
                nodes,
                action=next(iter(actions.values()), ""),
                causes=common_causes(
                    [one.active for one in entries], self._options.switches, self._fleet.version_counts
                ),
                holds=holds,
                not_out=[name for name, node in shown.items() if fails_to_be_out(self._planner, node)],
                also=findings[1] if also and also is not worst else None,
                need_person=sorted({one.node for one in findings if one.node and needs_person(one)}),
                relapsed=any(member.relapsed and not names.isdisjoint(member.nodes) for member in members),
                over_limit=(len(nodes) > 1 and bool(kept_in) and incident.over_limit) or incident.reports_limit,
                paused=self._planner.paused,
                handed_over=worst.level is not worst.active.finding.severity,
            )
        message = self._message(evaluation, "firing", severity, summary, nodes, listed, actions)
        if left_out := len(findings) - len(listed):
            message.omitted = f"{left_out} of the {len(findings)} findings"
        faults = [finding for finding in findings if not needs_person(finding)] or findings
        return message, words.title(self._cluster, faults, nodes)

    def ended(
        self,
        evaluation: IncidentEvaluation,
        last: LastSent,
        status: Literal["firing", "resolved"],
        goes_on: bool = False,
    ) -> Message:
        """The resolve. With the status `firing`, it says that the findings have cleared but a node is not back."""
        incident, findings = evaluation.incident, list(evaluation.findings.cleared.values())
        told, names = last.part or incident, {node for member in incident.members.values() for node in member.nodes}
        if state := last.part:
            names = state.nodes
            findings = [_with_nodes(finding, names) for finding in findings if fault_of(finding) in state.faults]
        nodes = [node for name in sorted(names) if (node := self._fleet.find(name))]
        out = (Standing.OUT, Standing.STILL_OUT, Standing.OUT_BY_OTHERS)
        still_out = [node for node in nodes if standing_of(self._planner, node) in out]
        actions = {node.name: describe_at_end(self._planner, node) for node in [*still_out, *nodes][:MAX_FINDINGS]}
        if incident.rule == LIMIT:
            summary = words.limit_ended(self._cluster)
        else:
            members = [member for member in incident.members.values() if not names.isdisjoint(member.nodes)]
            head = told.title or words.title_in(told.summary)
            summary = words.ended_summary(head, members, actions, [node.name for node in still_out], goes_on)
        message = self._message(evaluation, status, last.severity, summary, sorted(names), findings, actions)
        message.goes_on = goes_on
        return message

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


def _with_nodes(finding: Finding, names: set[str]) -> Finding:
    """A job's finding lists the job's nodes. This leaves out those that are not in `names`."""
    if names.issuperset(finding.nodes):
        return finding
    return replace(finding, nodes=[name for name in finding.nodes if name in names])
