"""Proves a node healthy: fresh telemetry from every GPU for the soak, and then its agent's active checks."""

from healthguard.core.fleet.subjects import ActiveFinding, Node
from healthguard.core.planner.planner import Planner
from healthguard.core.remediation.drains import CLOSING, DrainTracker, in_words
from healthguard.core.remediation.options import PAUSE, RemediationOptions
from healthguard.core.remediation.reasons import reasons_of, rebooted_under, running
from healthguard.core.remediation.store import RemediationStore
from healthguard.core.rules import system_rules
from healthguard.core.rules.engine import RuleEngine
from healthguard.model.durations import format_duration
from healthguard.model.findings import Action
from healthguard.model.remediation import Attempt, Remediation, Step
from healthguard.model.repairs import Purpose
from healthguard.model.timing import EPSILON

MAX_DOUBLINGS = 6
TELEMETRY = "fresh, healthy telemetry from every GPU"
REBOOTED = "the node rebooted under it"


class Verification:
    def __init__(
        self,
        engine: RuleEngine,
        planner: Planner,
        records: RemediationStore,
        workloads: DrainTracker,
        terms: RemediationOptions,
    ) -> None:
        self._engine, self._planner, self._records, self._workloads = engine, planner, records, workloads
        self._terms = terms

    def after_repair(self, node: Node, faults: list[ActiveFinding], now: float) -> None:
        journey = self._records.of(node)
        repaired = max(case.finding.repaired or 0 for case in faults)
        if afresh := journey.step is not Step.VERIFYING or repaired > journey.since:
            journey.given_up = False
            self._begin(node, journey, TELEMETRY, now)
        for case in faults if afresh or self._interrupted(node, journey, now) else ():
            if case.healthy_since != now:
                case.healthy_since = None
        relapses = min(journey.relapses, len(self._records.offences(node, now)), MAX_DOUBLINGS)
        soak = (self._engine.timing.soak or 0) * 2**relapses
        healthy = [case.healthy_since for case in faults if case.healthy_since is not None]
        if _checks_of(journey):
            # A check loads the GPUs and can hold up their telemetry, so the soak is not asked for again.
            waits_for = self._run_checks(node, journey, now)
        elif len(healthy) < len(faults):
            waits_for = TELEMETRY
        elif now < max(healthy) + soak - EPSILON:
            waits_for = f"{format_duration(soak)} of healthy telemetry"
        else:
            waits_for = self._run_checks(node, journey, now)
        if _failed(journey):
            for case in faults:
                self._engine.repairs.relapse(case, now)
        elif waits_for or len(healthy) < len(faults):
            self._records.wait(node, Step.VERIFYING, waits_for or TELEMETRY, soak + self._terms.verifying_timeout, now)
        else:
            self._records.convict(node, faults, now)
            for case in faults:
                self._engine.book.close(case, now, "it was repaired, and stayed healthy")

    def on_schedule(self, node: Node, case: ActiveFinding, now: float) -> None:
        journey, book = self._records.of(node), self._engine.book
        if journey.step is not Step.VERIFYING:
            self._begin(node, journey, "its scheduled checks", now)
        self._interrupted(node, journey, now)
        if not running(journey) and not _failed(journey) and self._workloads.ask(node, now).work:
            book.close(case, now, "a job came first")
        elif waits_for := self._run_checks(node, journey, now):
            self._records.wait(node, Step.VERIFYING, waits_for, self._terms.verifying_timeout, now)
        else:
            journey.checked = now
            if failed := _failed(journey):
                what = f"the check '{failed.name}' failed: {failed.note}"
                system_rules.raise_own(book, system_rules.FAILED_CHECK, node, now, what)
                self._records.move(node, Step.OUT, "a person to repair it", now)
            book.close(case, now, "its checks ran")

    def abandon(self, node: Node, now: float) -> None:
        """Something else has come up, so a check that is running no longer counts."""
        attempt = running(self._records.of(node))
        if attempt and attempt.purpose is Purpose.CHECK:
            self._records.finish(node, attempt, False, "it was called off", now)
        if case := self._engine.book.get(system_rules.SCHEDULED_CHECK, node):
            self._engine.book.close(case, now, "it was called off")
            self._records.move(node, Step.OUT, "its findings to clear", now)

    def _begin(self, node: Node, journey: Remediation, waits_for: str, now: float) -> None:
        if attempt := running(journey):
            self._records.finish(node, attempt, False, "it was called off", now)
        self._records.withdraw_ticket(node, now)
        self._workloads.drop(node.key)
        self._records.move(node, Step.VERIFYING, waits_for, now)
        journey.since = journey.timed_from = now
        journey.checks_from = len(journey.attempts)
        self._records.unsaved.add(node.key)

    def _interrupted(self, node: Node, journey: Remediation, now: float) -> bool:
        """The first reboot under a check may be a person's, and starts it all again. A second is the check's doing."""
        attempt = running(journey)
        if not attempt or not rebooted_under(node, attempt):
            if attempt and node.key in self._records.withheld:
                self._records.take_back(node, now)
            return False
        first = all(other.note != REBOOTED for other in journey.attempts)
        self._records.finish(node, attempt, False, REBOOTED, now)
        if first:
            self._begin(node, journey, TELEMETRY, now)
        return first

    def _run_checks(self, node: Node, journey: Remediation, now: float) -> str | None:
        """What the checks wait for, or None once one has failed or all have passed."""
        done = {attempt.name for attempt in _checks_of(journey) if attempt.ok}
        attempt = running(journey)
        name = attempt.name if attempt else next((name for name in _offered(node) if name not in done), None)
        if name is None or _failed(journey):
            journey.checked = now if done else journey.checked
            return None
        if self._planner.paused:
            return PAUSE
        occupancy = self._workloads.ask(node, now)
        if not attempt:
            if not self._workloads.closed(node):
                return CLOSING
            if not occupancy.empty:
                return in_words(occupancy, occupancy.work)
            self._records.attempt(node, Purpose.CHECK, name, (), now)
        return f"the check '{name}'"


def _offered(node: Node) -> tuple[str, ...]:
    """Checks need the whole node to themselves, which neither a tainted device nor a lack of schedulers can give."""
    devices_only = all(case.rule.gpu_only and case.finding.action is Action.TAINT for case in reasons_of(node))
    return () if devices_only or not node.record.schedulers else node.record.offers.checks


def _checks_of(journey: Remediation) -> list[Attempt]:
    """The checks of the present verification."""
    return journey.attempts[journey.checks_from :]


def _failed(journey: Remediation) -> Attempt | None:
    return next((attempt for attempt in _checks_of(journey) if attempt.ok is False), None)
