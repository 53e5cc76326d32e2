"""The verdict on a snapshot: the real engine, run for one moment."""

from collections.abc import Sequence

from msgspec.structs import replace

from healthguard.adapters.formats.kernel_log import SOURCE as KERNEL_LOG
from healthguard.core.fleet.subjects import Node
from healthguard.core.queries.status import node_fields
from healthguard.core.rules.engine import RuleEngine
from healthguard.model.errors import UserError
from healthguard.model.findings import State
from healthguard.model.hosts import fold, normal, same_host
from healthguard.model.report import Event, Report
from healthguard.model.status import NodeStatus
from healthguard.model.timing import TimingOptions
from healthguard.policy.rules import Policy

UNNAMED = "unnamed"
EXIT_CODES = {State.UNHEALTHY: 2, State.DEGRADED: 1, State.UNKNOWN: 3, State.HEALTHY: 0}
"""As Nagios plugins exit. With several nodes, the first of these that any has."""


def _one_host(names: Sequence[str]) -> bool:
    longest = normal(max(names, key=len, default=""))
    return all(same_host(normal(name), longest) for name in names)


def name_nodes(reports: Sequence[Report], node: str | None) -> list[Report]:
    """Reports that name no host are about the one node that the others name.

    `node` names the node, whatever a scrape and a log each call it. Where one kind of input has several hosts, it
    picks one of them.
    """
    named = [report for report in reports if report.node != UNNAMED]
    names = [report.node for report in named]
    if node is None:
        return [replace(report, node=names[0]) for report in reports] if names and _one_host(names) else list(reports)
    sources = {report.source for report in named}
    if not all(_one_host([one.node for one in named if one.source == source]) for source in sources):
        if not any(_one_host([name, node]) for name in names):
            raise UserError(f"the input is about several hosts ({fold(names)}), and '{node}' is none of them")
        reports = [one for one in reports if one.node == UNNAMED or _one_host([one.node, node])]
    return [replace(report, node=node) for report in reports]


def _has_readings(node: NodeStatus) -> bool:
    return bool(node.signals or any(gpu.signals for gpu in node.gpus) or any(port.signals for port in node.ports))


def check(reports: Sequence[Report], policy: Policy, now: float) -> list[NodeStatus]:
    engine = RuleEngine(policy, TimingOptions(boot_grace=0, offline=True))
    events: dict[Node, list[Event]] = {}
    with_log: set[Node] = set()
    # Logs go last, so that their events find the GPUs and values that the other files tell of.
    for report in sorted(reports, key=lambda report: report.source == KERNEL_LOG):
        judged = report
        if report.source == KERNEL_LOG:
            # Two logs' boots cannot be put in order, so each one's last boot counts as the present one.
            judged = replace(report, boot_id=None, events=[event for event in report.events if not event.boot_id])
        node = engine.ingest(judged, now)
        events.setdefault(node, []).extend(report.events)
        if report.source == KERNEL_LOG:
            with_log.add(node)
    engine.advance(now)
    verdicts = []
    for node, fields in zip(events, node_fields(engine, list(events), now, detail=True), strict=True):
        logged = {(event.kind, event.code, event.pci) for event in events[node]}
        from_gauges = [
            Event(tally.kind, code=tally.code, pci=tally.pci, count=tally.count)
            for tally in node.record.recent
            if tally.text is None and (tally.kind, tally.code, tally.pci) not in logged
        ]
        fields["events"] = events[node] + from_gauges
        verdict = NodeStatus(**fields)
        if verdict.state is State.HEALTHY and not (node in with_log or verdict.events or _has_readings(verdict)):
            verdict.state = State.UNKNOWN
        verdicts.append(verdict)
    return verdicts


def exit_code(nodes: Sequence[NodeStatus]) -> int:
    states = {node.state for node in nodes} or {State.UNKNOWN}
    return next(code for state, code in EXIT_CODES.items() if state in states)
