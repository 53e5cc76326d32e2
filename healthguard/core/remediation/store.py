"""Every node's journey, and the history that follows GPUs from node to node."""

import hashlib

from healthguard.core.fleet.subjects import ActiveFinding, GpuSlot, Node
from healthguard.core.options import RemediationOptions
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
    def __init__(self, engine: RuleEngine, options: RemediationOptions, cluster: str, now: float) -> None:
        self._engine, self._options, self._cluster = engine, options, cluster
        self._awake = now + engine.timing.stale_after
        self._tickets: dict[str, tuple[str, float]] = {}
        self.remediations: dict[str, Remediation] = {}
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

    def restore(self, key: str, remediation: Remediation) -> None:
        self.remediations[key] = remediation
        if remediation.step not in (None, Step.BACK):
            self.under_way.add(key)
            self._offer_again(key)
        for past_fault in remediation.past_faults:
            self._index(past_fault)

    def _offer_again(self, key: str) -> None:
        """An agent runs an id at most once. A scheduler has no such memory, so it is never told twice."""
        if (attempt := running(self.remediations[key])) and not attempt.scheduler:
            self.unstarted[key] = attempt
            if attempt.purpose is Purpose.CHECK:
                self.withheld.add(key)

    def of(self, node: Node) -> Remediation:
        return self.remediations.setdefault(node.key, Remediation())

    def note(self, node: Node, text: str, now: float) -> None:
        remediation = self.of(node)
        remediation.log = [*remediation.log[1 - MAX_LOG :], LogEntry(now, one_line(text))]
        self.unsaved.add(node.key)
        self.news.append((node.name, remediation.log[-1].text))

    def move(self, node: Node, step: Step, waits_for: str, now: float) -> None:
        remediation, waits_for = self.of(node), one_line(waits_for)
        if step is not remediation.step:
            remediation.step, remediation.since, remediation.timed_from = step, now, now
            self.under_way.add(node.key)
            self.note(node, f"{step}: waits for {waits_for}", now)
        # Not worth a write by itself: it is worked out again after a restart.
        remediation.waits_for = waits_for

    def wait(self, node: Node, step: Step, waits_for: str, timeout: float, now: float) -> None:
        self.move(node, step, waits_for, now)
        remediation = self.of(node)
        if self.overdue(remediation.timed_from, timeout, now):
            text = f"{step} for {format_duration(round(now - remediation.since))}; it waits for {waits_for}"
            self.ticket(node, step, text, now)

    def overdue(self, since: float, timeout: float, now: float) -> bool:
        """A time-out that ran while the controller was down waits until nodes have had the time to report."""
        return now - since >= timeout and (now >= self._awake or since >= self._awake - self._engine.timing.stale_after)

    def suspend(self, node: Node, now: float) -> None:
        """Call at each look while nothing may go on. The step's time-out starts again afterwards."""
        remediation = self.of(node)
        if now // 60 != remediation.timed_from // 60:
            self.unsaved.add(node.key)
        remediation.timed_from = now
        self._offer_again(node.key)

    def begin(self, node: Node, was_out: bool, now: float) -> None:
        """A node that goes out again for the same fault goes on where it was, so no step is repeated."""
        remediation = self.of(node)
        if not any(active.finding.id in remediation.faults for active in faults_of(node)):
            tried = [] if remediation.routine else remediation.attempts
            remediation.earlier, remediation.attempts, remediation.faults = (
                (remediation.earlier + tried)[-MAX_HISTORY:],
                [],
                [],
            )
            remediation.given_up, remediation.forgotten, remediation.routine = False, was_out, True
        remediation.evicted_for, remediation.spared = [], []
        self.move(node, Step.OUT, "its findings to clear", now)

    def check_relapse(self, node: Node, now: float) -> None:
        """Holds a journey's first fault against the node's history."""
        remediation, options = self.of(node), self._options
        if remediation.routine and any(active.rule.name != system_rules.SCHEDULED_CHECK for active in reasons_of(node)):
            remediation.routine, remediation.relapses = False, 0
            self.unsaved.add(node.key)
        if not (
            new := [active.finding.id for active in faults_of(node) if active.finding.id not in remediation.faults]
        ):
            return
        first, remediation.faults = not remediation.faults, (remediation.faults + new)[-MAX_HISTORY * 10 :]
        self.unsaved.add(node.key)
        if first:
            past_faults = self.past_faults(node, now)
            on_probation = bool(past_faults) and now - past_faults[-1].time < options.probation
            remediation.relapses, remediation.skip_through = (
                len(past_faults),
                past_faults[-1].cured_by if on_probation else None,
            )
            if self.is_offender(node, now):
                what = (
                    f"it has failed again after {len(past_faults)} repairs within {format_duration(options.remember)}"
                )
                self._tell(node, system_rules.REPEAT_OFFENDER, system_rules.REPEAT_OFFENDER, what, now)

    def end(self, node: Node, now: float) -> None:
        """Neither a node that is still sick nor one that was only checked begins a probation."""
        remediation, sick = self.of(node), bool(reasons_of(node))
        self.withdraw_ticket(node, now)
        self.under_way.discard(node.key)
        if not sick and not remediation.routine:
            remediation.returned = now
        self.note(node, "in service, though its findings are open" if sick else "back in service", now)
        if sick or remediation.returned is None or now - remediation.returned >= self._options.probation:
            remediation.step, remediation.since, remediation.waits_for = None, now, ""
        else:
            remediation.step, remediation.since, remediation.waits_for = (
                Step.BACK,
                remediation.returned,
                "the end of its probation",
            )

    def past_probation(self, remediation: Remediation, now: float) -> bool:
        return remediation.step is Step.BACK and now - remediation.since >= self._options.probation

    def attempt(
        self, node: Node, purpose: Purpose, name: str, gpus: tuple[str, ...], now: float, scheduler: str | None = None
    ) -> Attempt:
        remediation = self.of(node)
        remediation.ordered += 1
        seed = f"{self._cluster} {node.key} {name} {now!r} {remediation.ordered}"
        attempt = Attempt(
            hashlib.sha256(seed.encode()).hexdigest()[:16],
            purpose,
            name,
            now,
            gpus,
            node.record.boots.current(),
            scheduler,
        )
        remediation.attempts.append(attempt)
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
        if not self._engine.findings.get(system_rules.STALLED, node):
            self._tell(node, system_rules.STALLED, cause, text, now)

    def _tell(self, node: Node, rule: str, cause: str, text: str, now: float) -> None:
        """The incident is not the node's own, whose page would hide a ticket."""
        finding = system_rules.open_system_finding(
            self._engine.findings, rule, node, now, one_line(text), self._cluster
        ).finding
        key, last = self._tickets.get(cause, (None, 0.0))
        if key and now - last < SHARE_TICKET and finding.opened == now:
            finding.incident = key
        if finding.incident:
            self._tickets[cause] = finding.incident, now
        self.note(node, text, now)

    def withdraw_ticket(self, node: Node, now: float) -> None:
        if active := self._engine.findings.get(system_rules.STALLED, node):
            self._engine.findings.close(active, now, "the node moved on")

    def record_fault(self, node: Node, cases: list[ActiveFinding], now: float) -> None:
        """Remembers the faults that a repair has just cured. Those of a GPU that was replaced went with it."""
        remediation = self.of(node)
        kept = [active for active in cases if not _replaced(node, active)]
        if not kept:
            return
        gpus = {active.subject.record.identity.uuid for active in kept if isinstance(active.subject, GpuSlot)}
        cures = [attempt.name for attempt in remediation.attempts if attempt.purpose is Purpose.REPAIR and attempt.ok]
        past_fault = PastFault(
            now, sorted({active.rule.name for active in kept}), sorted(filter(None, gpus)), cures[-1] if cures else None
        )
        remediation.past_faults = [*remediation.past_faults[1 - MAX_HISTORY :], past_fault]
        self._index(past_fault)
        self.unsaved.add(node.key)

    def past_faults(self, node: Node, now: float) -> list[PastFault]:
        """Those of the node itself and of the GPUs now in it, wherever they were; the oldest first."""
        own = [past_fault for past_fault in self.of(node).past_faults if not past_fault.gpus]
        of_gpus = [past_fault for uuid in node.by_uuid for past_fault in self._by_gpu.get(uuid, ())]
        distinct = {id(past_fault): past_fault for past_fault in own + of_gpus}.values()
        return sorted((one for one in distinct if now - one.time < self._options.remember), key=lambda one: one.time)

    def is_offender(self, node: Node, now: float) -> bool:
        return 0 < self._options.hold_after <= len(self.past_faults(node, now))

    def _index(self, past_fault: PastFault) -> None:
        for uuid in past_fault.gpus:
            self._by_gpu[uuid] = [*self._by_gpu.get(uuid, ())[1 - MAX_HISTORY :], past_fault]

    def sweep(self, now: float) -> None:
        """Ends probations, and forgets a node that is gone once its GPUs' history no longer counts."""
        for key, remediation in list(self.remediations.items()):
            if self.past_probation(remediation, now):
                remediation.step, remediation.waits_for = None, ""
                self.unsaved.add(key)
            if key not in self._engine.fleet.nodes and now - remediation.since >= self._options.remember:
                del self.remediations[key]
                self.under_way.discard(key)
                self.unsaved.add(key)
        self._by_gpu = {
            uuid: all_ for uuid, all_ in self._by_gpu.items() if now - all_[-1].time < self._options.remember
        }


def _replaced(node: Node, active: ActiveFinding) -> bool:
    """A finding keeps the identity of the GPU that it was about."""
    if not isinstance(active.subject, GpuSlot):
        return swapped_since(node, active.finding.last_seen)
    at_fault = active.finding.evidence.gpu
    return bool(at_fault and at_fault.uuid and at_fault.uuid != active.subject.record.identity.uuid)
