"""Judges the boot ids of a node's leading sender, and the reports of a boot that seems to be over.

A new id is usually a reboot. But it can also be a late report from an earlier boot, or come from a second sender that
has the same `source`. An uptime can tell these apart at once. Without one, the boot that goes on reporting is the
present one.
"""

import re
from typing import NamedTuple

from msgspec.structs import replace

from healthguard.core.fleet.boots import AGENT, JITTER, REPORTS, Heard, OtherBoot
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import Node
from healthguard.core.rules.boot_changes import BootChanges, other_boot
from healthguard.model.identifiers import boot_key, same_boot
from healthguard.model.timing import EPSILON

COPY = "prometheus"
"""The sender of the boot ids that a replay makes from a Prometheus's history."""
LATE = 30.0
"""A report is late if its uptime shows that it was made this long ago."""
_RETURNS = 3
"""How many reports show that a boot goes on."""
_KERNEL_FORM = re.compile(r"[0-9a-f]{32}")


class Sighting(NamedTuple):
    """The boot that one report is from."""

    sender: str
    boot_id: str
    uptime: float | None
    has_events: bool
    time: float

    @property
    def started(self) -> float | None:
        return None if self.uptime is None else self.time - self.uptime

    def after(self, heard: Heard | None) -> Heard:
        return heard.again(self.time, self.uptime) if heard else Heard(self.time, self.time, started=self.started)

    def delay(self, heard: Heard | None) -> float | None:
        """How much longer it was on its way than the last of these reports, if they are from one boot."""
        return None if self.started is None or not heard or heard.started is None else self.started - heard.started


def rank_of(sender: str | None) -> int:
    """The node's own kernel is first, and then come the other senders. Schedulers and copies are last."""
    return 2 if sender == AGENT else 0 if sender == COPY else 1


class BootReports:
    """Only `RebootDetector` calls it."""

    def __init__(self, fleet: Fleet, changes: BootChanges, stale_after: float) -> None:
        self._fleet, self._changes, self._stale_after = fleet, changes, stale_after

    def lead(self, node: Node, seen: Sighting) -> None:
        """The sender takes the lead. It has shown no boot before, so this is no reboot."""
        before = node.record.boots.current()
        self._fleet.update(node, boots=node.record.boots.with_leader(seen.sender, seen.boot_id))
        self._changes.note_heard(node, seen.after(None))
        if seen.started is not None:
            self._changes.move_findings(node, before, seen.boot_id, after=seen.started)

    def confirm(self, node: Node, seen: Sighting) -> None:
        """The leading sender shows the same boot again. That ends any doubt, unless the report is late."""
        boots = node.record.boots
        if (seen.delay(node.boot_heard) or 0) <= LATE or not boots.doubt:
            # An agent runs only the tasks that have its own spelling of the id, and every agent gives its uptime.
            spelling = boots.shown[REPORTS] if seen.uptime is None and boots.leader else seen.boot_id
            confirmed = replace(boots.with_shown(REPORTS, spelling), leader=seen.sender, doubt=None)
            if confirmed != boots:
                self._fleet.update(node, boots=confirmed)
        self._changes.note_heard(node, seen.after(node.boot_heard))

    def change(self, node: Node, seen: Sighting, listening_since: float) -> None:
        """The leading sender shows another boot than before, which is not known to be over."""
        boots, heard, now = node.record.boots, node.boot_heard, seen.time
        is_beside = any(same_boot(seen.boot_id, other) for other in boots.beside)
        delay = seen.delay(heard)
        if boots.reported is None:
            self._fleet.update(
                node, boots=boots.with_leader(seen.sender, seen.boot_id).with_appeared(seen.boot_id, now)
            )
            self._changes.note_heard(node, seen.after(None))
        elif not is_beside and self._is_earlier(seen, heard):
            self._fleet.update(node, boots=boots.with_ended(seen.boot_id))
            self._changes.note_other(node, seen.boot_id, OtherBoot(since=seen.after(None)))
        elif not is_beside and self._is_another_script(node, seen):
            # Without a time at which it appeared, this id never counts as a reboot.
            self._fleet.update(node, boots=boots.with_beside(seen.boot_id))
        elif is_beside or (delay is None and (boots.beside or self._has_live_uptime(heard, now))):
            self._see_beside(node, seen, is_beside)
        else:
            # What the old boot reported itself is from that boot, whatever another source has shown meanwhile.
            last = heard.last if heard else listening_since - EPSILON
            running = boots.appeared_at(seen.boot_id) or now
            # An uptime that reaches back into the old boot is a container's, which has the uptime of its host.
            if seen.started is not None and (not heard or seen.started > last):
                running = min(running, seen.started)
            self._reboot(node, seen, max(running, last))

    def _is_another_script(self, node: Node, seen: Sighting) -> bool:
        """A reboot does not change the form of an id. So if a scheduler shows no reboot, two scripts share a source."""
        boots, heard, old = node.record.boots, node.boot_heard, node.record.boots.shown[REPORTS]
        is_dated_later = seen.started is not None and (not heard or seen.started > heard.last)
        if seen.sender == AGENT or boots.doubt or is_dated_later or _is_kernels(old) == _is_kernels(seen.boot_id):
            return False
        if _is_kernels(old):
            return boots.is_shown_by_scheduler(old) or self._has_same_boot_time(node, heard)
        return boots.is_shown_by_scheduler(seen.boot_id) and boots.appeared_at(seen.boot_id) is None

    def _has_same_boot_time(self, node: Node, heard: Heard | None) -> bool:
        """Whether a scheduler gives a boot time, and it is not later than these reports."""
        started = node.record.boots.started
        if started is None or not node.record.schedulers:
            return False
        return heard is None or started - self._fleet.skew <= heard.last

    @staticmethod
    def _is_earlier(seen: Sighting, heard: Heard | None) -> bool:
        """A later boot cannot have run for longer than the present one."""
        return (seen.delay(heard) or 0) < -LATE

    def _has_live_uptime(self, heard: Heard | None, now: float) -> bool:
        return heard is not None and heard.started is not None and now < heard.live_until(self._stale_after)

    def _reboot(self, node: Node, seen: Sighting, running: float) -> None:
        boots = node.record.boots
        changed = boots.with_leader(seen.sender, seen.boot_id).with_appeared(seen.boot_id, seen.time)
        self._changes.end(node, changed, boots.shown[REPORTS], seen.time, running, seen.time)
        self._changes.note_heard(node, seen.after(other_boot(node, seen.boot_id).since))
        self._changes.note_other(node, seen.boot_id, None)

    def _see_beside(self, node: Node, seen: Sighting, is_known: bool) -> None:
        """Two senders may share the source. So this id is a reboot only if it goes on, and the present one does not."""
        boots, heard, now = node.record.boots, node.boot_heard, seen.time
        appeared = boots.appeared_at(seen.boot_id)
        if not is_known:
            self._fleet.update(node, boots=boots.with_beside(seen.boot_id).with_appeared(seen.boot_id, now))
        elif appeared is not None:
            since = other_boot(node, seen.boot_id).since
            if heard:
                has_stopped = now >= heard.live_until(self._stale_after) and heard.last < appeared + self._stale_after
            else:
                has_stopped = since is not None and now - since.first >= self._stale_after
            if has_stopped:
                self._reboot(node, seen, appeared)
                return
        self._changes.note_other(node, seen.boot_id, OtherBoot(since=seen.after(other_boot(node, seen.boot_id).since)))

    def see_ended(self, node: Node, seen: Sighting) -> None:
        """A report is from a boot that seems to be over. Either it is late, or that boot is the present one."""
        boots, other = node.record.boots, other_boot(node, seen.boot_id)
        delay = seen.delay(other.before)
        is_late = (delay or 0) > LATE
        takes_turns = self._takes_turns(node, seen, other)
        since = seen.after(other.since)
        other = OtherBoot(other.before, since, other.without_events + (not is_late and not seen.has_events))
        self._changes.note_other(node, seen.boot_id, other)
        lasts = since.count >= _RETURNS and seen.time - since.first >= self._stale_after
        heard = node.boot_heard
        is_live = heard is not None and seen.time < heard.live_until(self._stale_after)
        if self._outranks(node, seen):
            goes_on = lasts or not is_late
        elif boots.reported is None:
            goes_on = lasts
        elif boots.leader not in (None, seen.sender) or self._has_live_uptime(heard, seen.time):
            goes_on = False
        else:
            goes_on = (lasts and not (is_late and is_live)) or (not is_late and self._overtakes(node, seen, other))
        if takes_turns:
            self._reinstate(node, seen, since)
            # The other id is another script's. So it is no reboot if this sender is the first to pause.
            appeared = tuple(one for one in node.record.boots.appeared if not same_boot(one[0], boots.reported))
            self._fleet.update(node, boots=replace(node.record.boots, appeared=appeared))
        elif goes_on:
            self._reinstate(node, seen, since)
        elif lasts and not is_late:
            # A sender that keeps an old id, perhaps from a cache, is alive. So it reports from the present boot.
            self._changes.forget_events(node, seen.boot_id)
            boots = boots.without_ended(seen.boot_id)
            shares = boots.leader == seen.sender
            boots = boots.with_beside(seen.boot_id) if shares else boots.with_sender(seen.sender, seen.boot_id)
            appeared = tuple(one for one in boots.appeared if not same_boot(one[0], seen.boot_id))
            self._fleet.update(node, boots=replace(boots, appeared=appeared))

    def _takes_turns(self, node: Node, seen: Sighting, other: OtherBoot) -> bool:
        """Whether a script goes on with the id that another id has ended, while a scheduler shows no reboot.

        A resend is mostly of events, so only other reports count. A boot time is weaker evidence than the id itself.
        """
        boots, heard = node.record.boots, node.boot_heard
        if seen.sender == AGENT or seen.sender != boots.leader or seen.uptime is not None or seen.has_events:
            return False
        if boots.reported is None or not same_boot(seen.boot_id, boots.past[-1]):
            return False
        if boots.is_shown_by_scheduler(seen.boot_id, self._fleet.stale_schedulers):
            return True
        alternates = heard is not None and other.since is not None and heard.last > other.since.first
        return alternates and other.before is not None and self._has_same_boot_time(node, other.before)

    def _outranks(self, node: Node, seen: Sighting) -> bool:
        """Whether only a lower rank has ended the boot, and this sender has shown no other since."""
        boots = node.record.boots
        own = boots.shown.get(REPORTS) if boots.leader == seen.sender else dict(boots.senders).get(seen.sender)
        if own is not None and not same_boot(own, seen.boot_id):
            return False
        if boots.reported is None:
            return rank_of(seen.sender) > 0
        if boots.leader is None and _is_shown_by_scheduler(node):
            return False
        return rank_of(seen.sender) > rank_of(boots.leader)

    def _overtakes(self, node: Node, seen: Sighting, other: OtherBoot) -> bool:
        """Whether the ended boot has better evidence than the one that followed it under the same `source`."""
        boots, heard = node.record.boots, node.boot_heard
        if _is_shown_by_scheduler(node):
            return False
        appeared, delay = boots.appeared_at(boots.reported), seen.delay(other.before)
        if appeared is not None and delay is not None and delay > -JITTER and seen.time - delay > appeared + JITTER:
            # By its uptime, the report was made after the other boot had begun.
            return True
        if heard and heard.count == 1:
            # One report is too little to return a node on. The next report of that boot repairs the findings again.
            self._changes.undo_repairs(node, seen.boot_id)
        return other.without_events >= max(_RETURNS, heard.count if heard else 0)

    def _reinstate(self, node: Node, seen: Sighting, since: Heard) -> None:
        boots, before = node.record.boots, other_boot(node, seen.boot_id).before
        changed, displaced = boots.with_leader(seen.sender, seen.boot_id), boots.reported
        if displaced and boots.leader == seen.sender:
            changed = changed.with_beside(displaced)
        self._changes.reinstate(node, changed, seen.boot_id, seen.time)
        heard = replace(since, count=since.count + before.count, gap=max(since.gap, before.gap)) if before else since
        self._changes.note_heard(node, heard)


def _is_shown_by_scheduler(node: Node) -> bool:
    """Whether a scheduler agrees with the leading sender."""
    return node.record.boots.is_shown_by_scheduler(node.record.boots.reported)


def _is_kernels(boot_id: str) -> bool:
    """Whether the id is a UUID, as the kernel's is."""
    return _KERNEL_FORM.fullmatch(boot_key(boot_id)) is not None
