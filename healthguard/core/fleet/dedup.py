"""The ids of the events that one boot has already sent, in bounded memory.

Ids that end in a number, as the kernel's sequence numbers do, are kept as ranges. Above `MAX_RANGES`, the two closest
ranges are joined, so an old id is remembered however many follow it. Any other id is remembered until `MAX_STEMS`
newer ones have come.

Each sender numbers its own events, and senders cannot always be told apart. So an event is a repeat only if its kind,
its code and its device are the same too.
"""

import re
import zlib
from bisect import bisect_right
from collections.abc import Sequence

from msgspec import Struct, field

from healthguard.model.findings import Tally
from healthguard.model.identifiers import uuid_key
from healthguard.model.report import Event, normal_pci

MAX_STEMS = 512
MAX_RANGES = 128
_NUMBERED = re.compile(r"(.*?)([1-9]\d{0,17}|0)", re.ASCII | re.DOTALL)
_AFTER_CONTENT = "\x1f"


class SeenEventIds(Struct):
    stems: dict[str, list[int]] = field(default_factory=dict, name="stems")
    """By stem, which is an id without its number: the sorted edges of half-open ranges. The latest stem is last."""

    def add_event(self, event: Event, recent: Sequence[Tally]) -> bool:
        """Returns whether the event is new. `recent` are the node's latest events."""
        pci = normal_pci(event.pci) if event.pci else None
        stem, number = _split(str(event.id))
        # An earlier release stored only the ids. The latest events show whether such an id was this event's.
        if bisect_right(self.stems.get(stem, ()), number) % 2 and any(
            (tally.kind, tally.code, tally.pci) == (event.kind, event.code, pci) for tally in recent
        ):
            return False
        device = pci or (event.uuid and uuid_key(event.uuid)) or event.port or event.index
        content = zlib.crc32(ascii((event.kind, event.code, device)).encode())
        return self.add(f"{content:08x}{_AFTER_CONTENT}{event.id}")

    def add(self, event_id: str | int) -> bool:
        """Returns whether the id is new."""
        stem, number = _split(str(event_id))
        # A copy, so that the undo log only has to save `stems`.
        edges = self.stems[stem] = list(self.stems.pop(stem, ()))
        if len(self.stems) > MAX_STEMS:
            opaque = (stem for stem in self.stems if stem.rpartition(_AFTER_CONTENT)[2])
            del self.stems[next(opaque, next(iter(self.stems)))]
        place = bisect_right(edges, number)
        if place % 2:
            return False
        edges[place:place] = [number, number + 1]
        for gap in (place + 1, place - 1):
            if 0 < gap < len(edges) - 1 and edges[gap] == edges[gap + 1]:
                del edges[gap : gap + 2]
        if len(edges) > 2 * MAX_RANGES:
            gap = min(range(1, len(edges) - 1, 2), key=lambda gap: edges[gap + 1] - edges[gap])
            del edges[gap : gap + 2]
        return True


def numbered(source: str | None, event: Event) -> tuple[str, int] | None:
    """The series that an event's id is in, and its number there. Only the numbers of one series can be compared."""
    if event.id is None:
        return None
    stem, number = _split(str(event.id))
    return (f"{source or ''}{_AFTER_CONTENT}{stem}", number) if number >= 0 else None


def _split(event_id: str) -> tuple[str, int]:
    found = _NUMBERED.fullmatch(event_id)
    return (found[1], int(found[2])) if found else (event_id, -2)
