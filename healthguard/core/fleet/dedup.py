"""The ids of the events that one boot has already sent, in bounded memory.

Ids that end in a number, as the kernel's sequence numbers do, are kept as ranges. Above `MAX_RANGES`, the two closest
ranges are joined, so an old id is remembered however many follow it. Any other id is remembered until `MAX_STEMS`
newer ones have come.
"""

import re
from bisect import bisect_right

from msgspec import Struct, field

MAX_STEMS = 512
MAX_RANGES = 128
_NUMBERED = re.compile(r"(.*?)([1-9]\d{0,17}|0)", re.ASCII | re.DOTALL)


class SeenEventIds(Struct):
    stems: dict[str, list[int]] = field(default_factory=dict, name="stems")
    """By stem, which is an id without its number: the sorted edges of half-open ranges. The latest stem is last."""

    def add(self, event_id: str | int) -> bool:
        """Returns whether the id is new."""
        text = str(event_id)
        found = _NUMBERED.fullmatch(text)
        stem, number = (found[1], int(found[2])) if found else (text, -2)
        # A copy, so that the undo log only has to save `stems`.
        edges = self.stems[stem] = list(self.stems.pop(stem, ()))
        if len(self.stems) > MAX_STEMS:
            del self.stems[next(stem for stem in self.stems if stem)]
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
