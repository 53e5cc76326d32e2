"""What healthguard needs to know about a GPU vendor."""

from healthguard.model.events import EventKind


class Vendor:
    event_kinds: tuple[EventKind, ...] = ()
