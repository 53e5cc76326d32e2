"""Drops the events that were seen before, and tells those of the present boot from those of an earlier one.

An event that only seems to be from an earlier boot is kept. It is judged if its boot turns out to be the present one.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from healthguard.catalogue import is_recovery, kind_of
from healthguard.core.fleet.boots import AGENT, REPORTS, HeldEvent
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import Node
from healthguard.core.rules.repeats import note_repeat
from healthguard.model.identifiers import is_blank, same_boot
from healthguard.model.report import Event, Report

_LOST_BOOT = "unknown"
"""The agent gives this id to a spooled event of an earlier boot whose id it has lost."""
LATEST_RESEND = 120.0
"""A script's new fault that comes this long after a reboot is not from before it, whatever boot its report names."""


def new_events(fleet: Fleet, node: Node, report: Report, now: float) -> Iterator[tuple[Event, str | None]]:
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
            if not boot_id:
                note_repeat(fleet, node, event, now)
            continue
        names_other = own is not None and not same_boot(own, reporting)
        # The agent knows its own boots, even if another sender still shows the earlier one.
        is_other = names_other and ((report.source == AGENT and reporting) or not boots.is_present(own))
        is_earlier = is_other or (boots.is_over(boot_id) and not _is_current(fleet, node, report, event, now))
        if not boot_id or not is_earlier:
            yield event, None
            continue
        # A sender that names one boot for its report and another for the event knows that the event is older.
        if not (names_other and reporting):
            fleet.update(node, boots=boots.with_held(HeldEvent.of(event, boot_id)))
        yield event, boot_id


def _is_current(fleet: Fleet, node: Node, report: Report, event: Event, now: float) -> bool:
    """Whether a fault is from the present boot, though its report names one that seems to be over.

    A script may have cached that id, or the boot may have been ended by another script's own id. The agent's ids are
    right, an uptime tells by itself whether a report is late, and an event that names its boot is meant to be old.
    """
    if report.source == AGENT or report.uptime is not None or not is_blank(event.boot_id):
        return False
    if not kind_of(event.kind).is_fault or is_recovery(event):
        return False
    boots = node.record.boots
    if boots.leader != AGENT and boots.is_shown_by_scheduler(report.boot_id, fleet.stale_schedulers):
        return True
    source = report.source or ""
    latest = boots.shown.get(REPORTS) if boots.leader in (None, source) else dict(boots.senders).get(source)
    if latest is not None and not same_boot(latest, report.boot_id):
        # This sender has shown a later boot itself, so it has not cached its id.
        return False
    rebooted = node.rebooted or boots.appeared_at(boots.current()) or boots.began
    return rebooted is not None and now - rebooted >= LATEST_RESEND
