"""What is known of a node's boots, when several sources report them late, out of order and in their own spellings.

Boot ids have no order of their own, and the nodes' clocks are not trusted. `RebootDetector` decides what they mean.
"""

import math
import re
from collections.abc import Container
from datetime import UTC, datetime

from msgspec import UNSET, Struct, field
from msgspec.structs import replace

from healthguard.model.identifiers import is_blank, same_boot
from healthguard.model.report import MAX_TEXT, Event
from healthguard.model.timing import Timestamp

REPORTS = "reports"
"""The name in `Boots.shown` for the boot id of the leading sender. The other names are schedulers."""
AGENT = "agent"
"""The `source` of the reports that have the boot id from the node's own kernel."""

JITTER = 3.0
"""A boot's time is computed from an uptime, so it moves a little without any reboot."""
MAX_OTHERS = 8
_MAX_PAST = 32
_MAX_HELD = 32
_MISSED_REPORTS = 3
_TIME = re.compile(r"(?P<epoch>[12]\d{9}(?:\.\d+)?)|\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d.*", re.ASCII)


class Heard(Struct, frozen=True, gc=False):
    """When the reports with one boot id came. This is not stored."""

    first: float
    last: float
    count: int = 1
    gap: float = 0.0
    """The usual time between two of them. A burst of reports shortens it only slowly."""
    started: float | None = None
    """When the boot began, by the uptime in the last report."""

    def again(self, now: float, uptime: float | None) -> "Heard":
        started = self.started if uptime is None else now - uptime
        return Heard(self.first, now, self.count + 1, max(now - self.last, 0.9 * self.gap), started)

    def live_until(self, stale_after: float) -> float:
        """After this time, the reports seem to have stopped. One gap does not show how often they come."""
        return self.last + (min(_MISSED_REPORTS * self.gap, stale_after) if self.count > 2 else 0.0)


class OtherBoot(Struct, frozen=True, gc=False):
    """The reports of a boot that is not the leading sender's present one. This is not stored."""

    before: Heard | None = None
    """Those from while it was the present one."""
    since: Heard | None = None
    """Those that have come since then."""
    without_events: int = 0
    """How many of these were not known to be late, and had no events. A resend is mostly of events."""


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


class Repeat(Struct, frozen=True):
    """A fault that names no boot, and was dropped because its id had been seen."""

    event: HeldEvent = field(name="event")
    id: str | int = field(name="id")
    times: tuple[Timestamp, ...] = field(name="times")
    """When the latest ones came. The first time is only there to show how long the next one took."""


class Doubt(Struct, frozen=True):
    """A source of lower rank shows a reboot, and the leading sender has not reported since."""

    since: Timestamp = field(name="since")
    """When the new boot was running, at the latest."""
    due: Timestamp = field(name="due")
    """When the reboot counts, unless the leading sender reports the same boot again."""
    is_dated: bool = field(default=False, name="dated")
    """Whether `since` is the very time at which the new boot began."""


class Boots(Struct, omit_defaults=True, frozen=True):
    """The methods return a changed copy, which the caller gives to `Fleet.update`."""

    shown: dict[str, str] = field(default_factory=dict, name="shown")
    """The latest boot that each scheduler and the leading sender showed. Marks have a copy of this."""
    past: list[str] = field(default_factory=list, name="past")
    """The boots that are over."""
    started: float | None = field(default=None, name="started")
    """When the latest boot began, as a scheduler gave it."""
    began: Timestamp | None = field(default=None, name="began")
    """The same time, by the controller's clock."""
    leader: str | None = field(default=None, name="leader")
    """The `source` of the leading sender, which has the highest rank. A mark and an earlier release do not say it."""
    senders: tuple[tuple[str, str], ...] = field(default=(), name="senders")
    """Each other sender, with the latest boot that it showed."""
    changed: tuple[str, ...] = field(default=(), name="changed")
    """The other senders that have changed their id during the present boot."""
    beside: tuple[str, ...] = field(default=(), name="beside")
    """Other ids that came under the leading sender's `source` during the present boot."""
    appeared: tuple[tuple[str, Timestamp], ...] = field(default=(), name="appeared")
    """The latest ids that followed another one, each with the time at which it first came."""
    doubt: Doubt | None = field(default=None, name="doubt")
    held: tuple[HeldEvent, ...] = field(default=(), name="held")
    """The events that were not judged, because their boot seemed to be over."""
    repeats: tuple[Repeat, ...] = field(default=(), name="repeats")
    """The faults without a boot that have come again since the last reboot."""

    def is_over(self, boot_id: str | None) -> bool:
        """Use this, and not `past`, because one boot's id has several spellings."""
        return bool(self.past) and any(same_boot(boot_id, other) for other in self.past)

    def is_present(self, boot_id: str | None) -> bool:
        """Whether a source shows this boot, and it is not over."""
        shown = (*self.shown.values(), *dict(self.senders).values(), *self.beside)
        return any(same_boot(boot_id, other) for other in shown) and not self.is_over(boot_id)

    def is_shown_by_scheduler(self, boot_id: str | None, stale_schedulers: Container[str] = ()) -> bool:
        shown = (one for source, one in self.shown.items() if source != REPORTS and source not in stale_schedulers)
        return any(same_boot(boot_id, other) for other in shown)

    def steadied(self, boot_id: str) -> str:
        """An id that is a boot's time moves a little without any reboot. Returns the known id that it stands for."""
        if boot_id == self.shown.get(REPORTS) or (time := _time_in(boot_id)) is None:
            return boot_id
        known = (*self.shown.values(), *dict(self.senders).values(), *self.beside, *self.past)
        return next((one for one in known if abs((_time_in(one) or math.inf) - time) <= JITTER), boot_id)

    def current(self, stale_schedulers: Container[str] = ()) -> str | None:
        """The boot id in the node's own reports is preferred to a scheduler's. It is spelt as that source spells it."""
        for source in sorted(self.shown, key=lambda source: source != REPORTS):
            if source not in stale_schedulers and self._is_usable(self.shown[source]):
                return self.shown[source]
        return None

    @property
    def reported(self) -> str | None:
        """The leading sender's boot, unless that is over."""
        boot_id = self.shown.get(REPORTS)
        return boot_id if self._is_usable(boot_id) else None

    def _is_usable(self, boot_id: str | None) -> bool:
        return not is_blank(boot_id) and not self.is_over(boot_id)

    def appeared_at(self, boot_id: str | None) -> float | None:
        return next((time for other, time in self.appeared if same_boot(boot_id, other)), None)

    def with_appeared(self, boot_id: str, now: float) -> "Boots":
        if self.appeared_at(boot_id) is not None:
            return self
        appeared = [*self.appeared, (boot_id, now)]
        if len(appeared) > MAX_OTHERS:
            del appeared[same_boot(appeared[0][0], self.shown.get(REPORTS))]
        return replace(self, appeared=tuple(appeared))

    def with_shown(self, source: str, boot_id: str) -> "Boots":
        return replace(self, shown={**self.shown, source: boot_id})

    def with_sender(self, sender: str, boot_id: str) -> "Boots":
        others = [one for one in self.senders if one[0] != sender]
        return replace(self, senders=(*others[1 - MAX_OTHERS :], (sender, boot_id)))

    def with_leader(self, sender: str, boot_id: str) -> "Boots":
        """The sender leads from now on, and shows this boot."""
        boots = self
        if self.leader is not None and self.leader != sender and REPORTS in self.shown:
            boots = self.with_sender(self.leader, self.shown[REPORTS])
        return replace(
            boots.with_shown(REPORTS, boot_id),
            leader=sender,
            senders=tuple(one for one in boots.senders if one[0] != sender),
            beside=tuple(one for one in self.beside if self.leader == sender and not same_boot(one, boot_id)),
            doubt=None,
        )

    def with_beside(self, boot_id: str) -> "Boots":
        others = [one for one in self.beside if not same_boot(one, boot_id)]
        return replace(self, beside=(*others[1 - MAX_OTHERS :], boot_id))

    def with_ended(self, boot_id: str) -> "Boots":
        return self if self.is_over(boot_id) else replace(self, past=[*self.past[1 - _MAX_PAST :], boot_id])

    def without_ended(self, boot_id: str) -> "Boots":
        return replace(self, past=[other for other in self.past if not same_boot(boot_id, other)])

    def with_recalled(self, source: str, boot_id: str) -> "Boots":
        """A mark says that the source once showed this boot. The node's marks can be read in any order."""
        if is_blank(boot_id) or self.is_present(boot_id):
            return self if source in self.shown or is_blank(boot_id) else self.with_shown(source, boot_id)
        if source not in self.shown or (not self._is_usable(self.shown[source]) and not self.is_over(boot_id)):
            return self.with_shown(source, boot_id)
        return self.with_ended(boot_id)

    def with_held(self, event: HeldEvent) -> "Boots":
        """Events of one kind, code and device share an entry."""
        alike = next((one for one in self.held if replace(one, count=event.count, text=event.text) == event), None)
        others = [one for one in self.held if one is not alike]
        event = replace(alike, count=min(alike.count + event.count, 2**40)) if alike else event
        return replace(self, held=(*others[1 - _MAX_HELD :], event))


def _time_in(boot_id: str) -> float | None:
    """For epoch seconds, and for a date and time such as `uptime -s` prints."""
    if not (found := _TIME.fullmatch(boot_id.strip())):
        return None
    try:
        return float(found[0]) if found["epoch"] else datetime.fromisoformat(found[0]).replace(tzinfo=UTC).timestamp()
    except ValueError:
        return None
