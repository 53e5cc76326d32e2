"""Keeps each node's events of the present boot, until a repair, a release or a rule's `clear` has dealt with them.

`LateJudge` judges them again, so that no change of policy or labels, and no maintenance, makes a fault go away.
"""

import math
from collections.abc import Callable

from msgspec.structs import replace

from healthguard.catalogue import classify, depends_on_text, is_recovery_code, kind_of, meaning_of
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.records import KeptEvent
from healthguard.core.fleet.subjects import ActiveFinding, Device, GpuSubject, Node, PortSubject, Subject
from healthguard.model.events import EventClass
from healthguard.model.findings import Severity
from healthguard.model.identifiers import same_boot
from healthguard.model.report import Event, normal_pci
from healthguard.model.signals import Scope
from healthguard.model.text import one_line
from healthguard.policy.rules import Policy, Rule

MAX_KEPT = 64
MAX_TIMES = 20
SAME_TIME = 1.0
"""Events that are less than this far apart share one entry of `times`."""
_HARMLESS, _SUSPECT, _ACTED_ON, _FATAL = range(4)


class KeptEvents:
    """Changes `NodeRecord.kept`. `EventJudge` adds events, and `FindingSet` and `FindingClearer` drop them."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self.policy = fleet, Policy(())

    def set_policy(self, policy: Policy) -> None:
        self._fleet.undo.set_attributes(self, {"policy": policy})

    def of(self, node: Node) -> list[KeptEvent]:
        """Those of the node's events whose boot is not over, and whose device has not been replaced."""
        boots = node.record.boots
        # Slurm shows a reboot only by its time, and the node's agent may not have come back to show the new id.
        began = boots.began or -math.inf
        present = (one for one in node.record.kept if not boots.is_over(one.boot_id) and one.last >= began - SAME_TIME)
        return [one for one in present if subject_of(node, one) is not None]

    def has_later(self, subject: Node | Device, numbered: tuple[str, int]) -> bool:
        """Whether a fault of the subject that a rule acts on has a higher number in the same series."""
        for one in self.of(subject.node):
            is_later = one.numbered is not None and one.numbered[0] == numbered[0] and one.numbered[1] > numbered[1]
            if is_later and one.weight >= _ACTED_ON and subject in (subject.node, subject_of(subject.node, one)):
                return True
        return False

    # Adding.

    def draft(self, subject: Node | Device, event: Event, count: int, now: float) -> KeptEvent:
        text = event.text and one_line(event.text)
        if depends_on_text(event.kind, event.code) and meaning_of(replace(event, text=text)) != meaning_of(event):
            text = event.text
        return KeptEvent(
            kind=event.kind,
            code=event.code,
            text=text,
            pci=normal_pci(event.pci) if event.pci else None,
            gpu=subject.record.identity if isinstance(subject, GpuSubject) else None,
            port=subject.name if isinstance(subject, PortSubject) else None,
            boot_id=self._fleet.boot_of(subject.node),
            count=count,
            times=((now, count),),
            last=now,
            in_maintenance=subject.node.in_maintenance,
            weight=self._weight(event),
        )

    def _weight(self, event: Event) -> int:
        classes = {classify(event), self.policy.classify(event)}
        if EventClass.FATAL in classes:
            return _FATAL
        if any(rule.action.out or rule.severity is Severity.PAGE for rule in self.policy.rules_for(event)):
            return _ACTED_ON
        return _HARMLESS if classes <= {EventClass.APPLICATION, EventClass.BENIGN} else _SUSPECT

    def add(self, node: Node, new: KeptEvent) -> None:
        """If there are too many, the oldest of the mildest goes. Of fatal ones the newest goes, as the first counts."""
        kept = list(node.record.kept)
        for place, old in enumerate(kept):
            if _is_alike(old, new):
                kept[place] = _joined(old, new)
                break
        else:
            kept = [*(kept if len(kept) < MAX_KEPT else self.of(node)), new]
            if len(kept) > MAX_KEPT:
                kept.remove(min(kept, key=lambda one: (one.weight, -one.last if one.weight == _FATAL else one.last)))
        self._fleet.update(node, kept=kept)

    def put_back(self, active: ActiveFinding) -> None:
        """The policy no longer wants this finding. Its events stay, in case a later policy does."""
        finding, subject = active.finding, active.subject
        if not isinstance(subject, Node | Device) or finding.repaired is not None or not finding.evidence.events:
            return
        node = subject.node
        if not any(_is_in(one, active) for one in self.of(node)):
            # An earlier release has opened the finding, or its node was away for a time.
            booted = max(node.rebooted or -math.inf, node.record.boots.began or -math.inf)
            for tally in (tally for tally in finding.evidence.events if tally.last >= booted):
                event = Event(tally.kind, code=tally.code, pci=tally.pci, text=tally.text)
                draft = self.draft(subject, event, tally.count, tally.last)
                self.add(node, replace(draft, boot_id=finding.boot_id, in_maintenance=False))
        self.change(node, lambda one: replace(one, withdrawn=True) if _is_in(one, active) else one)

    # Changing and dropping.

    def change(self, node: Node, changed: Callable[[KeptEvent], KeptEvent | None]) -> None:
        """`changed` returns None for an event to drop."""
        kept = [new for old in node.record.kept if (new := changed(old))]
        if kept != list(node.record.kept):
            self._fleet.update(node, kept=kept or ())

    def _drop(self, node: Node, is_handled: Callable[[KeptEvent], bool]) -> None:
        if node.record.kept:
            self.change(node, lambda one: None if is_handled(one) else one)

    def forget(self, subject: Node | GpuSubject) -> None:
        """A person has released the node, or the GPU was reset."""
        self._drop(subject.node, lambda one: subject is subject.node or subject_of(subject.node, one) is subject)

    def rebooted(self, node: Node, started: float) -> None:
        """A scheduler can show a reboot late, when events of the new boot have come already.

        The events of the boot that has just ended stay, but are not judged. That boot may turn out to be going on.
        """
        earlier = node.record.boots.past[:-1]

        def is_gone(one: KeptEvent) -> bool:
            if one.boot_id is None:
                return math.floor(one.last) <= started
            return any(same_boot(one.boot_id, other) for other in earlier)

        self._drop(node, is_gone)

    def driver_reloaded(self, node: Node) -> None:
        """A driver that is being unloaded logs errors, but no fatal one of the host.

        Outside maintenance, a reload repairs nothing.
        """
        self._drop(node, lambda one: one.in_maintenance and not (kind_of(one.kind).of_host and one.weight == _FATAL))

    def recovered(self, gpu: GpuSubject) -> None:
        """The driver has withdrawn its request for a recovery. If it had made one, that counts as a reset."""
        asked = (one for one in self.of(gpu.node) if is_recovery_code(one.kind, one.code))
        if any(subject_of(gpu.node, one) is gpu for one in asked):
            self.forget(gpu)

    def handled(self, active: ActiveFinding) -> None:
        """The finding was repaired or has cleared, so its events never act again.

        Those of a boot that is over stay for `rebooted` to drop, because that boot may turn out to be going on.
        """
        if (active.rule.events or active.finding.evidence.events) and (node := active.subject.node):
            self._drop(node, lambda one: self._belongs(one, active) and not node.record.boots.is_over(one.boot_id))

    def timed_out(self, active: ActiveFinding) -> None:
        """As `handled`, but an event stays for the other rules if any of them has, or may yet have, a finding."""
        if not (node := active.subject.node):
            return
        others = [other for other in node.findings.values() if other is not active]

        def changed(one: KeptEvent) -> KeptEvent | None:
            if not self._belongs(one, active):
                return one
            if one.in_maintenance or one.withdrawn or active.finding.dry_run or any(_is_in(one, o) for o in others):
                return replace(one, timed_out={**one.timed_out, active.rule.name: one.last})
            return None

        self.change(node, changed)

    def _belongs(self, one: KeptEvent, active: ActiveFinding) -> bool:
        """A finding's evidence lacks the events that only counted towards its rule's `count`."""
        node, rule = active.subject.node, active.rule
        assert node
        counted = self.policy.matches(rule, event_of(one)) and judged_as(rule, subject_of(node, one)) is active.subject
        return counted or _is_in(one, active)


def event_of(one: KeptEvent) -> Event:
    return Event(one.kind, code=one.code, pci=one.pci, text=one.text, count=max(1, one.count))


def subject_of(node: Node, one: KeptEvent) -> Node | Device | None:
    """The device that the event named, or else the node. None if that device is gone."""
    if one.gpu is None:
        return node.ports.get(one.port) if one.port else node
    if one.gpu.uuid:
        return node.by_uuid.get(one.gpu.uuid)
    if one.gpu.pci:
        return next((gpu for gpu in node.gpus if gpu.record.identity.pci == one.gpu.pci), None)
    return next((gpu for gpu in node.gpus if gpu.record.identity.index == one.gpu.index), None)


def judged_as(rule: Rule, subject: Subject | None) -> Node | Device | None:
    """The subject on which a rule judges an event. `gpu` is the default scope, so such a rule can judge a node too."""
    if not isinstance(subject, Node | Device):
        return None
    if subject.scope is rule.scope:
        return subject
    return subject.node if rule.scope in (Scope.GPU, Scope.NODE) else None


def _is_in(one: KeptEvent, active: ActiveFinding) -> bool:
    """Whether the finding's evidence has this event."""
    node = active.subject.node
    if node is None or not (active.subject is node or subject_of(node, one) in (active.subject, node)):
        return False
    tallies = active.finding.evidence.events
    return any((tally.kind, tally.code, tally.pci) == (one.kind, one.code, one.pci) for tally in tallies)


def _is_alike(old: KeptEvent, new: KeptEvent) -> bool:
    """Whether every rule judges the two alike."""
    if (old.code, old.pci, old.kind, old.gpu, old.port) != (new.code, new.pci, new.kind, new.gpu, new.port):
        return False
    if (old.boot_id, old.in_maintenance, old.teams) != (new.boot_id, new.in_maintenance, new.teams):
        return False
    same_meaning = not depends_on_text(old.kind, old.code) or meaning_of(event_of(old)) == meaning_of(event_of(new))
    return same_meaning and old.guards == new.guards


def _joined(old: KeptEvent, new: KeptEvent) -> KeptEvent:
    time, count = old.times[-1]
    times = (*old.times[:-1], (time, count + new.count)) if new.last - time < SAME_TIME else old.times + new.times
    numbered = new.numbered or old.numbered
    if numbered and old.numbered and numbered[0] == old.numbered[0]:
        numbered = max(numbered, old.numbered)
    count = old.count + new.count
    return replace(old, count=count, times=times[-MAX_TIMES:], last=new.last, weight=new.weight, numbered=numbered)
