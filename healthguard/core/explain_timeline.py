"""A node's past, in order. Like events are one moment. Of its reboots, only the latest has a time of its own."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

from healthguard.catalogue import describe
from healthguard.core.commands import MAX_ENTRIES
from healthguard.core.core import Core
from healthguard.core.explain_rules import span
from healthguard.core.fleet.subjects import Node
from healthguard.model.commands import AuditEntry, Command, Override
from healthguard.model.explanation import Moment
from healthguard.model.findings import HOLD, Finding, GpuIdentity
from healthguard.model.hosts import HostSet
from healthguard.model.report import Event
from healthguard.model.text import one_line

MAX_MOMENTS = 100
_CAUSE_FIRST = ("operator", "reboot", "replaced", "event", "opened", "repaired", "cleared", "step")


def timeline(core: Core, node: Node, cleared: Iterable[Finding]) -> tuple[list[Moment], bool]:
    """The latest moments, and whether there were more."""
    findings = {one.id: one for one in (*(case.finding for case in node.findings.values()), *cleared)}
    remediation = core.remediation.records.remediations.get(node.key)
    moments = [
        *(moment for finding in findings.values() for moment in _of_finding(finding)),
        *_of_machine(node),
        *(Moment(entry.time, "step", entry.text) for entry in (remediation.log if remediation else ())),
        *(_of_operator(entry) for entry in reversed(core.commands.log) if _concerns(entry, node)),
    ]
    moments.sort(key=lambda moment: (moment.time, _CAUSE_FIRST.index(moment.kind)))
    kept = [Moment(moment.time, moment.kind, one_line(moment.text)) for moment in moments[-MAX_MOMENTS:]]
    return kept, len(moments) > MAX_MOMENTS


def _of_finding(finding: Finding) -> Iterator[Moment]:
    if finding.rule != HOLD:
        dry = " (dry run)" if finding.dry_run else ""
        yield Moment(finding.opened, "opened", f"{finding.rule} opened{dry}: {finding.summary}")
    if finding.repaired is not None:
        yield Moment(finding.repaired, "repaired", f"{finding.rule}: a reboot, reset or replacement was noticed")
    if finding.cleared is not None:
        yield Moment(finding.cleared, "cleared", f"{finding.rule} cleared: {finding.cleared_because}")


def _of_machine(node: Node) -> Iterator[Moment]:
    for tally in node.record.recent:
        gpu = next((one.record.identity for one in node.gpus if one.record.identity.pci == tally.pci), None)
        where = f"{gpu.label if gpu else tally.pci}: " if tally.pci else ""
        times = f" ({tally.count} times in {span(tally.last - tally.first)})" if tally.count > 1 else ""
        yield Moment(
            tally.first, "event", where + describe(Event(tally.kind, code=tally.code, text=tally.text)) + times
        )
    if node.rebooted is not None:
        yield Moment(node.rebooted, "reboot", "the node was seen to have rebooted")
    elif node.record.boots.started is not None:
        yield Moment(node.record.boots.started, "reboot", "the node booted")
    for swap in node.record.replacements:
        yield Moment(swap.time, "replaced", f"{swap.old.label} was replaced: {_card(swap.old)} by {_card(swap.new)}")


def _card(gpu: GpuIdentity) -> str:
    return f"serial {gpu.serial}" if gpu.serial else gpu.subject


def _concerns(entry: AuditEntry, node: Node) -> bool:
    return entry.command in (Command.PAUSE, Command.UNPAUSE) or (bool(entry.nodes) and _lists(entry.nodes, node.name))


@lru_cache(MAX_ENTRIES)
def _lists(hostlist: str, name: str) -> bool:
    # The log cuts a very long hostlist short.
    with suppress(ValueError):
        return name in HostSet(hostlist)
    return False


def _of_operator(entry: AuditEntry) -> Moment:
    lasting = ""
    if entry.until is not None:
        lasting = f" for {span(entry.until - entry.time)}" if entry.until > entry.time else " ended"
    return Moment(entry.time, "operator", f"{entry.command}{lasting} {Override(entry.who, entry.why, entry.time).by}")
