"""Which boot a node is in, when several sources report it late and out of order.

Boot ids have no order of their own, and the nodes' clocks are not trusted. A boot is known to be over only when a
source that showed it goes on to show another.
"""

from collections.abc import Container

from msgspec import UNSET, Struct, field
from msgspec.structs import replace

from healthguard.model.identifiers import same_boot
from healthguard.model.report import MAX_TEXT, Event
from healthguard.model.timing import Timestamp

REPORTS = "reports"
"""The name of the source for the `boot_id` of every report. The other sources are schedulers."""

AGENT = "agent"
"""The `source` of the reports that have the boot id from the node's own kernel."""

_MAX_PAST = 32
_MAX_HELD = 32


class HeldEvent(Struct, omit_defaults=True, frozen=True):
    boot_id: str = field(name="boot_id")
    kind: str = field(name="kind")
    count: int = field(name="count")
    code: int | None = field(default=None, name="code")
    pci: str | None = field(default=None, name="pci")
    uuid: str | None = field(default=None, name="uuid")
    index: int | None = field(default=None, name="index")
    port: str | None = field(default=None, name="port")
    text: str | None = field(default=None, name="text")

    @classmethod
    def of(cls, event: Event, boot_id: str) -> "HeldEvent":
        device = event.pci, event.uuid, event.index, event.port or None
        return cls(boot_id, event.kind, event.count, event.code, *device, event.text and event.text[:MAX_TEXT])

    def event(self) -> Event:
        device = self.pci, self.uuid, self.index
        return Event(self.kind, None, self.code, *device, self.text, count=self.count, port=self.port or UNSET)


class Boots(Struct, omit_defaults=True, frozen=True):
    """The methods return a changed copy, which the caller gives to `Fleet.update`."""

    shown: dict[str, str] = field(default_factory=dict, name="shown")
    """The latest boot that each source showed."""
    past: list[str] = field(default_factory=list, name="past")
    """The boots that are over."""
    started: float | None = field(default=None, name="started")
    """When the latest boot began, as a scheduler gave it."""
    began: Timestamp | None = field(default=None, name="began")
    """The same time, by the controller's clock."""
    held: tuple[HeldEvent, ...] = field(default=(), name="held")
    """The events that were not judged, because their boot seemed to be over."""

    def is_over(self, boot_id: str | None) -> bool:
        """Use this, and not `past`, because one boot's id has several spellings."""
        return bool(self.past) and any(same_boot(boot_id, other) for other in self.past)

    def is_present(self, boot_id: str | None) -> bool:
        """Whether a source shows this boot, and it is not over."""
        return any(same_boot(boot_id, other) for other in self.shown.values()) and not self.is_over(boot_id)

    def with_held(self, event: HeldEvent) -> "Boots":
        """Events of one kind, code and device share an entry."""
        alike = next((one for one in self.held if replace(one, count=event.count, text=event.text) == event), None)
        others = [one for one in self.held if one is not alike]
        event = replace(alike, count=min(alike.count + event.count, 2**40)) if alike else event
        return replace(self, held=(*others[1 - _MAX_HELD :], event))

    def current(self, stale_schedulers: Container[str] = ()) -> str | None:
        """The boot id in the node's own reports is preferred to a scheduler's."""
        for source in sorted(self.shown, key=lambda source: source != REPORTS):
            if source not in stale_schedulers and self.shown[source] not in self.past:
                return self.shown[source]
        return None

    def with_shown(self, source: str, boot_id: str) -> "Boots":
        """A source shows this boot now, so the boot that it showed before is over."""
        before = self.shown.get(source)
        if boot_id == before or boot_id in self.past:
            return self
        boots = replace(self, shown={**self.shown, source: boot_id})
        return boots if before is None else boots._with_ended(before)

    def with_reinstated(self, boot_id: str) -> "Boots":
        """The boot is not over after all. The report that seemed to follow it was a late one from an earlier boot."""
        return replace(self, past=[other for other in self.past if other != boot_id]).with_shown(REPORTS, boot_id)

    def with_recalled(self, source: str, boot_id: str) -> "Boots":
        """A mark says that the source once showed this boot. The node's marks can be read in any order."""
        if source not in self.shown or (self.shown[source] in self.past and boot_id not in self.past):
            return replace(self, shown={**self.shown, source: boot_id})
        return self if self.shown[source] == boot_id else self._with_ended(boot_id)

    def _with_ended(self, boot_id: str) -> "Boots":
        return self if boot_id in self.past else replace(self, past=[*self.past[1 - _MAX_PAST :], boot_id])
