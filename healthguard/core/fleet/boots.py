"""Which boot a node is in, when several sources tell of it late and out of order.

Boot ids have no order of their own, and clocks on nodes are not trusted. A boot is known to be over only when a source
that showed it moves on to another.
"""

from msgspec import Struct

from healthguard.model.timing import Timestamp

REPORTS = "reports"
"""The source that stands for every report's `boot_id`. The others are schedulers."""

_REMEMBERED = 32


class Boots(Struct, omit_defaults=True):
    shown: dict[str, str] = {}
    """The latest boot that each source showed."""
    past: list[str] = []
    started: float | None = None
    """When the latest boot began, from a scheduler that gives times."""
    began: Timestamp | None = None
    """The same, by the controller's clock."""

    def current(self, stale_schedulers: set[str] | frozenset[str] = frozenset()) -> str | None:
        """The node's own word goes before a scheduler's."""
        for source in sorted(self.shown, key=lambda source: source != REPORTS):
            if source not in stale_schedulers and self.shown[source] not in self.past:
                return self.shown[source]
        return None

    def show(self, source: str, boot_id: str) -> bool:
        """Returns whether this is the first news of a reboot."""
        before = self.shown.get(source)
        if boot_id == before or boot_id in self.past:
            return False
        self.shown[source] = boot_id
        return before is not None and self.end(before)

    def reinstate(self, boot_id: str) -> None:
        """The boot was not over after all: the report that seemed to follow it was a late one from before."""
        self.past.remove(boot_id)
        self.show(REPORTS, boot_id)

    def recall(self, source: str, boot_id: str) -> None:
        """Learns what a source showed at some earlier time, though perhaps later than what another mark recalled."""
        if source not in self.shown or (self.shown[source] in self.past and boot_id not in self.past):
            self.shown[source] = boot_id
        elif self.shown[source] != boot_id:
            self.end(boot_id)

    def end(self, boot_id: str) -> bool:
        if boot_id in self.past:
            return False
        self.past = [*self.past[1 - _REMEMBERED :], boot_id]
        return True
