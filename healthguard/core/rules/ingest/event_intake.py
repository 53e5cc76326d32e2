"""Drops the events that were seen before, and tells those of the present boot from those of an earlier one.

An event that only seems to be from an earlier boot is kept. It is judged if its boot turns out to be the present one.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from healthguard.core.fleet.boots import AGENT, HeldEvent
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import Node
from healthguard.model.identifiers import is_blank, same_boot
from healthguard.model.report import Event, Report

_LOST_BOOT = "unknown"
"""The agent gives this id to a spooled event of an earlier boot whose id it has lost."""


def new_events(fleet: Fleet, node: Node, report: Report) -> Iterator[tuple[Event, str | None]]:
    """Each event that is due, with the id of the earlier boot that it is from. That is None for the present boot."""
    boots = node.record.boots
    if due := [held for held in boots.held if boots.is_present(held.boot_id)]:
        fleet.update(node, boots=replace(boots, held=tuple(held for held in boots.held if held not in due)))
        yield from ((held.event(), None) for held in due)
    reporting = None if is_blank(report.boot_id) else report.boot_id
    for event in report.events:
        lost = event.boot_id == _LOST_BOOT and report.source == AGENT
        own = event.boot_id if lost or not is_blank(event.boot_id) else None
        boot_id, boots = own or reporting, node.record.boots
        if event.id is not None and not fleet.see_event(node, event, boot_id or "", reporting or ""):
            continue
        names_other = own is not None and not same_boot(own, reporting)
        # The agent knows its own boots, even if another sender still shows the earlier one.
        is_other = names_other and ((report.source == AGENT and reporting) or not boots.is_present(own))
        if not boot_id or not (boots.is_over(boot_id) or is_other):
            yield event, None
            continue
        # A sender that names one boot for its report and another for the event knows that the event is older.
        if not (names_other and reporting):
            fleet.update(node, boots=boots.with_held(HeldEvent.of(event, boot_id)))
        yield event, boot_id
