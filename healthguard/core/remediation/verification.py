"""Proves a node healthy: fresh telemetry from every GPU for the soak, and then its agent's active checks."""

from healthguard.core.fleet.subjects import ActiveFinding, Node
from healthguard.core.options import RemediationOptions
from healthguard.core.planner.planner import Planner
from healthguard.core.remediation.drains import CLOSING, DrainTracker, in_words
from healthguard.core.remediation.reasons import PAUSE, reasons_of, rebooted_under, running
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
        drains: DrainTracker,
        options: RemediationOptions,
    ) -> None:
        self._engine, self._planner, self._records, self._drains = engine, planner, records, drains
        self._options = options

    def after_repair(self, node: Node, faults: list[ActiveFinding], now: float) -> None:
        remediation = self._records.of(node)
        repaired = max(active.finding.repaired or 0 for active in faults)
        if afresh := remediation.step is not Step.VERIFYING or repaired > remediation.since:
            remediation.given_up = False
            self._begin(node, remediation, TELEMETRY, now)
        for active in faults if afresh or self._interrupted(node, remediation, now) else ():
            if active.healthy_since != now:
                active.healthy_since = None
        relapses = min(remediation.relapses, len(self._records.past_faults(node, now)), MAX_DOUBLINGS)
        soak = (self._engine.timing.soak or 0) * 2**relapses
        healthy = [active.healthy_since for active in faults if active.healthy_since is not None]
        if _checks_of(remediation):
            # A check loads the GPUs and can hold up their telemetry, so the soak is not asked for again.
            waits_for = self._run_checks(node, remediation, now)
        elif len(healthy) < len(faults):
            waits_for = TELEMETRY
        elif now < max(healthy) + soak - EPSILON:
            waits_for = f"{format_duration(soak)} of healthy telemetry"
        else:
            waits_for = self._run_checks(node, remediation, now)
        if _failed(remediation):
            for active in faults:
                self._engine.clearer.relapse(active, now)
        elif waits_for or len(healthy) < len(faults):
            self._records.wait(
                node, Step.VERIFYING, waits_for or TELEMETRY, soak + self._options.verifying_timeout, now
            )
        else:
            self._records.record_fault(node, faults, now)
            for active in faults:
                self._engine.findings.close(active, now, "it was repaired, and stayed healthy")

    def on_schedule(self, node: Node, active: ActiveFinding, now: float) -> None:
        remediation, book = self._records.of(node), self._engine.findings
        if remediation.step is not Step.VERIFYING:
            self._begin(node, remediation, "its scheduled checks", now)
        self._interrupted(node, remediation, now)
        if not running(remediation) and not _failed(remediation) and self._drains.ask(node, now).work:
            book.close(active, now, "a job came first")
        elif waits_for := self._run_checks(node, remediation, now):
            self._records.wait(node, Step.VERIFYING, waits_for, self._options.verifying_timeout, now)
        else:
            remediation.checked = now
            if failed := _failed(remediation):
                what = f"the check '{failed.name}' failed: {failed.note}"
                system_rules.open_system_finding(book, system_rules.FAILED_CHECK, node, now, what)
                self._records.move(node, Step.OUT, "a person to repair it", now)
            book.close(active, now, "its checks ran")

    def abandon(self, node: Node, now: float) -> None:
        """Something else has come up, so a check that is running no longer counts."""
        attempt = running(self._records.of(node))
        if attempt and attempt.purpose is Purpose.CHECK:
            self._records.finish(node, attempt, False, "it was called off", now)
        if active := self._engine.findings.get(system_rules.SCHEDULED_CHECK, node):
            self._engine.findings.close(active, now, "it was called off")
            self._records.move(node, Step.OUT, "its findings to clear", now)

    def _begin(self, node: Node, remediation: Remediation, waits_for: str, now: float) -> None:
        if attempt := running(remediation):
            self._records.finish(node, attempt, False, "it was called off", now)
        self._records.withdraw_ticket(node, now)
        self._drains.drop(node.key)
        self._records.move(node, Step.VERIFYING, waits_for, now)
        remediation.since = remediation.timed_from = now
        remediation.checks_from = len(remediation.attempts)
        self._records.unsaved.add(node.key)

    def _interrupted(self, node: Node, remediation: Remediation, now: float) -> bool:
        """The first reboot under a check may be a person's, and starts it all again. A second is the check's doing."""
        attempt = running(remediation)
        if not attempt or not rebooted_under(node, attempt):
            if attempt and node.key in self._records.withheld:
                self._records.take_back(node, now)
            return False
        first = all(other.note != REBOOTED for other in remediation.attempts)
        self._records.finish(node, attempt, False, REBOOTED, now)
        if first:
            self._begin(node, remediation, TELEMETRY, now)
        return first

    def _run_checks(self, node: Node, remediation: Remediation, now: float) -> str | None:
        """What the checks wait for, or None once one has failed or all have passed."""
        done = {attempt.name for attempt in _checks_of(remediation) if attempt.ok}
        attempt = running(remediation)
        name = attempt.name if attempt else next((name for name in _offered(node) if name not in done), None)
        if name is None or _failed(remediation):
            remediation.checked = now if done else remediation.checked
            return None
        if self._planner.paused:
            return PAUSE
        occupancy = self._drains.ask(node, now)
        if not attempt:
            if not self._drains.closed(node):
                return CLOSING
            if not occupancy.empty:
                return in_words(occupancy, occupancy.work)
            self._records.attempt(node, Purpose.CHECK, name, (), now)
        return f"the check '{name}'"


def _offered(node: Node) -> tuple[str, ...]:
    """Checks need the whole node to themselves, which neither a tainted device nor a lack of schedulers can give."""
    devices_only = all(active.rule.gpu_only and active.finding.action is Action.TAINT for active in reasons_of(node))
    return () if devices_only or not node.record.schedulers else node.record.offers.checks


def _checks_of(remediation: Remediation) -> list[Attempt]:
    """The checks of the present verification."""
    return remediation.attempts[remediation.checks_from :]


def _failed(remediation: Remediation) -> Attempt | None:
    return next((attempt for attempt in _checks_of(remediation) if attempt.ok is False), None)
