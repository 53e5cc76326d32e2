"""Merges repeats of an event into one event with a count, in limited memory.

Events are merged when they have the same boot, device and code, and their texts mean the same. The merged event has the
id, text and position of the *last* repeat. So if the state folder is lost and the log is read again, the controller
already knows that id, unless the fault has happened again since.
"""

from collections.abc import Hashable, Iterable

from msgspec.structs import replace

from healthguard.catalogue import classify, meaning_of
from healthguard.model.events import EventClass
from healthguard.model.report import Event

MAX_EVENTS = 1000
_MAX_COUNT = 2**40
_MILDEST_FIRST = [EventClass.BENIGN, EventClass.APPLICATION, EventClass.UNKNOWN, EventClass.DEGRADING, EventClass.FATAL]


def aggregation_key(event: Event) -> Hashable:
    """Events with the same key are merged."""
    device = event.pci or (event.uuid, event.index)
    return event.boot_id, event.kind, event.code, device, meaning_of(event)


class EventAggregator:
    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.events: dict[Hashable, Event] = {}
        self.dropped = 0
        self._importance: dict[Hashable, tuple[bool, int]] = {}
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        """Past the limit, one event is dropped: one of an earlier boot, or else the mildest and then the oldest."""
        key = aggregation_key(event)
        if before := self.events.pop(key, None):
            event = replace(event, count=min(before.count + event.count, _MAX_COUNT))
        else:
            self._importance[key] = event.boot_id is None, _MILDEST_FIRST.index(classify(event))
        self.events[key] = event
        if len(self.events) > MAX_EVENTS:
            least = min(self._importance, key=self._importance.__getitem__)
            del self._importance[least]
            self.dropped += self.events.pop(least).count

    def merge(self, later: "EventAggregator") -> None:
        self.dropped += later.dropped
        for event in later.events.values():
            self.add(event)
