"""Tells a resend from a fault of the new boot, for the events that name no boot.

An id is unique only within a boot, and a scheduler shows a reboot late. So the times of each repeated fault are kept
until the reboot is known. A repeat that turns out to be from the new boot is judged then.
"""

from itertools import pairwise

from msgspec.structs import replace

from healthguard.catalogue import is_recovery, kind_of
from healthguard.core.fleet.boots import HeldEvent, Repeat
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import Node
from healthguard.model.report import Event, normal_pci

MAX_REPEATS = 32
MAX_TIMES = 5
SHOWN_WITHIN = 120.0
"""A reboot that has no time is taken to show this long after the node's senders are back, at the latest."""
SHORTEST_SILENCE = 5.0
"""No node reboots faster. A repeat that follows sooner is a retry."""
_SAME_PACE = 1.5


def note_repeat(fleet: Fleet, node: Node, event: Event, now: float) -> None:
    """Events of one kind, code and device share an entry."""
    if event.id is None or not kind_of(event.kind).is_fault or is_recovery(event):
        return
    boots, held = node.record.boots, HeldEvent.of(event, "")
    known = next((one for one in boots.repeats if replace(one.event, count=held.count, text=held.text) == held), None)
    times = known.times if known else ()
    if now in times or (not known and len(boots.repeats) >= MAX_REPEATS):
        return
    content = event.kind, event.code, normal_pci(event.pci) if event.pci else None
    judged = max((one.last for one in node.record.recent if (one.kind, one.code, one.pci) == content), default=0.0)
    if not times or judged > times[-1]:
        times = (judged,)
    repeat = Repeat(held, event.id, (*times[1 - MAX_TIMES :], now))
    fleet.update(node, boots=replace(boots, repeats=(*(one for one in boots.repeats if one is not known), repeat)))


def of_new_boot(node: Node, not_before: float, running: float) -> list[Event]:
    """The repeated events to judge, if the new boot began between these two times."""
    due = (one for one in node.record.boots.repeats if _is_new(one.times, not_before, running))
    return [replace(one.event.event(), id=one.id) for one in due]


def _is_new(times: tuple[float, ...], not_before: float, running: float) -> bool:
    """A reboot makes a sender silent. Was that before one of these repeats, or after the last one?"""
    if times[-1] > running:
        return True
    gaps = [later - earlier for earlier, later in pairwise(times)]
    for place, (time, gap) in enumerate(zip(times[1:], gaps, strict=True)):
        neighbours = [*gaps[max(place - 1, 0) : place], *gaps[place + 1 : place + 2]]
        is_usual = any(other / _SAME_PACE <= gap <= other * _SAME_PACE for other in neighbours)
        is_silence = gap >= max(SHORTEST_SILENCE, running - times[-1]) and not is_usual
        if is_silence and time > max(not_before, running - SHOWN_WITHIN):
            return True
    return False
