"""Finds the GPUs whose time is lost to a fault or stranded. It looks only at open findings and nodes that are out."""

from collections import defaultdict
from collections.abc import Iterable

from healthguard.core.accounting.options import NO_TEAM
from healthguard.core.fleet.subjects import ActiveFinding, GpuSlot, Node, gpus_of
from healthguard.model.findings import HOLD, SCHEDULED_CHECK, UNREADABLE_MARK

STRANDED, HUNG = "stranded-", "hung-"
"""How the names of the rules that count begin."""
_NO_FAULT = frozenset({HOLD, SCHEDULED_CHECK, UNREADABLE_MARK})


def idle_since(cases: Iterable[ActiveFinding], prefix: str, sampled: float, last: float) -> dict[int, float]:
    """By GPU row. A finding that is new since `sampled` goes back to when its condition began, another to `last`."""
    since: dict[int, float] = {}
    for active in cases:
        finding = active.finding
        if finding.rule.startswith(prefix) and not finding.dry_run:
            start = finding.opened - active.rule.for_duration if finding.opened > sampled else last
            for gpu in gpus_of(active.subject):
                since[gpu.row] = min(start, since.get(gpu.row, start))
    return since


def out_for_faults(nodes: Iterable[Node]) -> dict[tuple[str, ...], list[int]]:
    """The rows of these nodes' GPUs that a fault keeps out, by the teams whose jobs it hit."""
    rows: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for node in nodes:
        faults = [
            active
            for active in node.findings.values()
            if active.finding.action.out and not active.finding.dry_run and active.finding.rule not in _NO_FAULT
        ]
        if not faults or node.in_maintenance:
            continue
        narrow = all(active.rule.gpu_only and isinstance(active.subject, GpuSlot) for active in faults)
        gpus = {gpu for active in faults for gpu in gpus_of(active.subject)} if narrow else node.gpus
        teams = sorted({job.team or NO_TEAM for active in faults for job in active.finding.evidence.jobs})
        rows[tuple(teams or [NO_TEAM])] += [gpu.row for gpu in gpus]
    return rows
