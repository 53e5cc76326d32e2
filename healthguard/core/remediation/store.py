"""Every node's journey, and the history that follows GPUs from node to node."""

import hashlib

from healthguard.core.fleet.subjects import ActiveFinding, GpuSlot, Node
from healthguard.core.remediation.options import RemediationOptions
from healthguard.core.remediation.reasons import faults_of, reasons_of, running, swapped_since
from healthguard.core.rules import system_rules
from healthguard.core.rules.engine import RuleEngine
from healthguard.model.durations import format_duration
from healthguard.model.remediation import Attempt, LogEntry, PastFault, Remediation, Step
from healthguard.model.repairs import Purpose
from healthguard.model.text import one_line

MAX_LOG = 100
MAX_HISTORY = 50
SHARE_TICKET = 3600.0
"""Nodes that stall for the same cause, each within this of the last, share a ticket."""


class RemediationStore:
    def __init__(self, engine: RuleEngine, terms: RemediationOptions, cluster: str, now: float) -> None:
        self._engine, self._terms, self._cluster = engine, terms, cluster
        self._awake = now + engine.timing.stale_after
        self._tickets: dict[str, tuple[str, float]] = {}
        self.journeys: dict[str, Remediation] = {}
        self.unsaved: set[str] = set()
        self.under_way: set[str] = set()
        """The nodes that have gone out and are not back."""
        self.unstarted: dict[str, Attempt] = {}
        """By node key: attempts that may start once they are stored."""
        self.withheld: set[str] = set()
        """Nodes whose check a directive has ceased to name. The agent stops such a check, and gives no outcome."""
        self.news: list[tuple[str, str]] = []
        """Node names and what was added to their logs, for the caller to take."""
        self._by_gpu: dict[str, list[PastFault]] = {}

    def restore(self, key: str, journey: Remediation) -> None:
        self.journeys[key] = journey
        if journey.step not in (None, Step.BACK):
            self.under_way.add(key)
            self._offer_again(key)
        for offence in journey.offences:
            self._index(offence)

    def _offer_again(self, key: str) -> None:
        """An agent runs an id at most once. A scheduler has no such memory, so it is never told twice."""
        if (attempt := running(self.journeys[key])) and not attempt.scheduler:
            self.unstarted[key] = attempt
            if attempt.purpose is Purpose.CHECK:
                self.withheld.add(key)

    def of(self, node: Node) -> Remediation:
        return self.journeys.setdefault(node.key, Remediation())

    def note(self, node: Node, text: str, now: float) -> None:
        journey = self.of(node)
        journey.log = [*journey.log[1 - MAX_LOG :], LogEntry(now, one_line(text))]
        self.unsaved.add(node.key)
        self.news.append((node.name, journey.log[-1].text))

    def move(self, node: Node, step: Step, waits_for: str, now: float) -> None:
        journey, waits_for = self.of(node), one_line(waits_for)
        if step is not journey.step:
            journey.step, journey.since, journey.timed_from = step, now, now
            self.under_way.add(node.key)
            self.note(node, f"{step}: waits for {waits_for}", now)
        # Not worth a write by itself: it is worked out again after a restart.
        journey.waits_for = waits_for

    def wait(self, node: Node, step: Step, waits_for: str, timeout: float, now: float) -> None:
        self.move(node, step, waits_for, now)
        journey = self.of(node)
        if self.overdue(journey.timed_from, timeout, now):
            text = f"{step} for {format_duration(round(now - journey.since))}; it waits for {waits_for}"
            self.ticket(node, step, text, now)

    def overdue(self, since: float, timeout: float, now: float) -> bool:
        """A time-out that ran while the controller was down waits until nodes have had the time to report."""
        return now - since >= timeout and (now >= self._awake or since >= self._awake - self._engine.timing.stale_after)

    def suspend(self, node: Node, now: float) -> None:
        """Call at each look while nothing may go on. The step's time-out starts again afterwards."""
        journey = self.of(node)
        if now // 60 != journey.timed_from // 60:
            self.unsaved.add(node.key)
        journey.timed_from = now
        self._offer_again(node.key)

    def begin(self, node: Node, was_out: bool, now: float) -> None:
        """A node that goes out again for the same fault goes on where it was, so no step is repeated."""
        journey = self.of(node)
        if not any(case.finding.id in journey.faults for case in faults_of(node)):
            tried = [] if journey.routine else journey.attempts
            journey.earlier, journey.attempts, journey.faults = (journey.earlier + tried)[-MAX_HISTORY:], [], []
            journey.given_up, journey.forgotten, journey.routine = False, was_out, True
        journey.evicted_for, journey.spared = [], []
        self.move(node, Step.OUT, "its findings to clear", now)

    def reckon(self, node: Node, now: float) -> None:
        """Holds a journey's first fault against the node's history."""
        journey, terms = self.of(node), self._terms
        if journey.routine and any(case.rule.name != system_rules.SCHEDULED_CHECK for case in reasons_of(node)):
            journey.routine, journey.relapses = False, 0
            self.unsaved.add(node.key)
        if not (new := [case.finding.id for case in faults_of(node) if case.finding.id not in journey.faults]):
            return
        first, journey.faults = not journey.faults, (journey.faults + new)[-MAX_HISTORY * 10 :]
        self.unsaved.add(node.key)
        if first:
            offences = self.offences(node, now)
            on_probation = bool(offences) and now - offences[-1].time < terms.probation
            journey.relapses, journey.skip_through = len(offences), offences[-1].cured_by if on_probation else None
            if self.is_offender(node, now):
                what = f"it has failed again after {len(offences)} repairs within {format_duration(terms.remember)}"
                self._tell(node, system_rules.REPEAT_OFFENDER, system_rules.REPEAT_OFFENDER, what, now)

    def end(self, node: Node, now: float) -> None:
        """Neither a node that is still sick nor one that was only checked begins a probation."""
        journey, sick = self.of(node), bool(reasons_of(node))
        self.withdraw_ticket(node, now)
        self.under_way.discard(node.key)
        if not sick and not journey.routine:
            journey.returned = now
        self.note(node, "in service, though its findings are open" if sick else "back in service", now)
        if sick or journey.returned is None or now - journey.returned >= self._terms.probation:
            journey.step, journey.since, journey.waits_for = None, now, ""
        else:
            journey.step, journey.since, journey.waits_for = Step.BACK, journey.returned, "the end of its probation"

    def past_probation(self, journey: Remediation, now: float) -> bool:
        return journey.step is Step.BACK and now - journey.since >= self._terms.probation

    def attempt(
        self, node: Node, purpose: Purpose, name: str, gpus: tuple[str, ...], now: float, scheduler: str | None = None
    ) -> Attempt:
        journey = self.of(node)
        journey.ordered += 1
        seed = f"{self._cluster} {node.key} {name} {now!r} {journey.ordered}"
        attempt = Attempt(
            hashlib.sha256(seed.encode()).hexdigest()[:16],
            purpose,
            name,
            now,
            gpus,
            node.record.boots.current(),
            scheduler,
        )
        journey.attempts.append(attempt)
        self.unstarted[node.key] = attempt
        self.note(node, f"{purpose} '{name}' ordered", now)
        return attempt

    def finish(self, node: Node, attempt: Attempt, ok: bool, note: str, now: float) -> None:
        attempt.ok, attempt.note = ok, one_line(note)
        self.unstarted.pop(node.key, None)
        self.withheld.discard(node.key)
        outcome = ("passed" if attempt.purpose is Purpose.CHECK else "done") if ok else "failed"
        self.note(node, f"{attempt.purpose} '{attempt.name}' {outcome}{': ' if note else ''}{note}", now)

    def take_back(self, node: Node, now: float) -> None:
        """Forgets a check that was stopped, so that it is ordered again under a new id."""
        self.unstarted.pop(node.key, None)
        self.withheld.discard(node.key)
        self.note(node, f"check '{self.of(node).attempts.pop().name}' was interrupted", now)

    def ticket(self, node: Node, cause: str, text: str, now: float) -> None:
        """Tells people that the node is stuck, unless they have been told."""
        if not self._engine.book.get(system_rules.STALLED, node):
            self._tell(node, system_rules.STALLED, cause, text, now)

    def _tell(self, node: Node, rule: str, cause: str, text: str, now: float) -> None:
        """The incident is not the node's own, whose page would hide a ticket."""
        finding = system_rules.raise_own(self._engine.book, rule, node, now, one_line(text), self._cluster).finding
        key, last = self._tickets.get(cause, (None, 0.0))
        if key and now - last < SHARE_TICKET and finding.opened == now:
            finding.incident = key
        if finding.incident:
            self._tickets[cause] = finding.incident, now
        self.note(node, text, now)

    def withdraw_ticket(self, node: Node, now: float) -> None:
        if case := self._engine.book.get(system_rules.STALLED, node):
            self._engine.book.close(case, now, "the node moved on")

    def convict(self, node: Node, cases: list[ActiveFinding], now: float) -> None:
        """Remembers the faults that a repair has just cured. Those of a GPU that was replaced went with it."""
        journey = self.of(node)
        kept = [case for case in cases if not _replaced(node, case)]
        if not kept:
            return
        gpus = {case.subject.record.identity.uuid for case in kept if isinstance(case.subject, GpuSlot)}
        cures = [attempt.name for attempt in journey.attempts if attempt.purpose is Purpose.REPAIR and attempt.ok]
        offence = PastFault(
            now, sorted({case.rule.name for case in kept}), sorted(filter(None, gpus)), cures[-1] if cures else None
        )
        journey.offences = [*journey.offences[1 - MAX_HISTORY :], offence]
        self._index(offence)
        self.unsaved.add(node.key)

    def offences(self, node: Node, now: float) -> list[PastFault]:
        """Those of the node itself and of the GPUs now in it, wherever they were; the oldest first."""
        own = [offence for offence in self.of(node).offences if not offence.gpus]
        of_gpus = [offence for uuid in node.by_uuid for offence in self._by_gpu.get(uuid, ())]
        distinct = {id(offence): offence for offence in own + of_gpus}.values()
        return sorted((one for one in distinct if now - one.time < self._terms.remember), key=lambda one: one.time)

    def is_offender(self, node: Node, now: float) -> bool:
        return 0 < self._terms.hold_after <= len(self.offences(node, now))

    def _index(self, offence: PastFault) -> None:
        for uuid in offence.gpus:
            self._by_gpu[uuid] = [*self._by_gpu.get(uuid, ())[1 - MAX_HISTORY :], offence]

    def sweep(self, now: float) -> None:
        """Ends probations, and forgets a node that is gone once its GPUs' history no longer counts."""
        for key, journey in list(self.journeys.items()):
            if self.past_probation(journey, now):
                journey.step, journey.waits_for = None, ""
                self.unsaved.add(key)
            if key not in self._engine.fleet.nodes and now - journey.since >= self._terms.remember:
                del self.journeys[key]
                self.under_way.discard(key)
                self.unsaved.add(key)
        self._by_gpu = {uuid: all_ for uuid, all_ in self._by_gpu.items() if now - all_[-1].time < self._terms.remember}


def _replaced(node: Node, case: ActiveFinding) -> bool:
    """A finding keeps the identity of the GPU that it was about."""
    if not isinstance(case.subject, GpuSlot):
        return swapped_since(node, case.finding.last_seen)
    at_fault = case.finding.evidence.gpu
    return bool(at_fault and at_fault.uuid and at_fault.uuid != case.subject.record.identity.uuid)
