"""The verdict of `healthguard check`. The real core judges the given reports once, with no history."""

from collections.abc import Sequence

from msgspec.structs import replace

from healthguard.adapters.formats.kernel_log import SOURCE as KERNEL_LOG
from healthguard.core.core import Core
from healthguard.core.options import CoreOptions
from healthguard.model.errors import UserError
from healthguard.model.findings import State
from healthguard.model.hosts import fold, normal, same_host
from healthguard.model.report import Event, Report
from healthguard.model.status import NodeStatus
from healthguard.model.timing import TimingOptions
from healthguard.policy.rules import Policy

UNNAMED = "unnamed"
EXIT_CODES = {State.UNHEALTHY: 2, State.DEGRADED: 1, State.UNKNOWN: 3, State.HEALTHY: 0}
"""The exit codes of Nagios plugins. With several nodes, the first state in this list that any node has counts."""


def _one_host(names: Sequence[str]) -> bool:
    longest = normal(max(names, key=len, default=""))
    return all(same_host(normal(name), longest) for name in names)


def name_nodes(reports: Sequence[Report], node: str | None) -> list[Report]:
    """Gives all reports about one node the same name. A report without a host name takes that of the others.

    If `node` is given, it replaces the names in the reports. If one kind of input has several hosts, `node` picks one.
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
    core = Core(policy, CoreOptions(TimingOptions(boot_grace=0, offline=True)), now)
    events: dict[str, list[Event]] = {}
    with_log: set[str] = set()
    # Logs go last, so that their events find the GPUs and values that the other files have.
    for report in sorted(reports, key=lambda report: report.source == KERNEL_LOG):
        judged = report
        if report.source == KERNEL_LOG:
            # Two logs' boots cannot be put in order, so each one's last boot counts as the present one.
            judged = replace(report, boot_id=None, events=[event for event in report.events if not event.boot_id])
        core.apply(judged, now)
        key = core.queries.node_key(report.node)
        assert key is not None
        events.setdefault(key, []).extend(report.events)
        if report.source == KERNEL_LOG:
            with_log.add(key)
    core.step(now)
    verdicts = []
    for key, status in zip(events, core.queries.node_status(events, now), strict=True):
        logged = {(event.kind, event.code, event.pci) for event in events[key]}
        from_gauges = [
            Event(tally.kind, code=tally.code, pci=tally.pci, count=tally.count)
            for tally in status.events
            if tally.text is None and (tally.kind, tally.code, tally.pci) not in logged
        ]
        verdict = NodeStatus(**{name: getattr(status, name) for name in NodeStatus.__struct_fields__})
        verdict.events = events[key] + from_gauges
        # `check` tells nobody, so its findings belong to no incident.
        verdict.findings = [replace(finding, incident=None) for finding in status.findings]
        if verdict.state is State.HEALTHY and not (key in with_log or verdict.events or _has_readings(verdict)):
            verdict.state = State.UNKNOWN
        verdicts.append(verdict)
    return verdicts


def exit_code(nodes: Sequence[NodeStatus]) -> int:
    states = {node.state for node in nodes} or {State.UNKNOWN}
    return next(code for state, code in EXIT_CODES.items() if state in states)
