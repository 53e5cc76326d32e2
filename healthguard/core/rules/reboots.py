"""Decides when a node has rebooted, from the boot ids and boot times that its sources show."""

import math

from msgspec.structs import replace

from healthguard.core.fleet.boots import REPORTS
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.interning import without
from healthguard.core.fleet.subjects import Node
from healthguard.core.rules.clearing import FindingClearer
from healthguard.core.rules.findings import FindingSet
from healthguard.model.report import Report
from healthguard.model.timing import TimingOptions

BOOT_TIME_JITTER = 3.0
"""Slurm computes a boot's time from an uptime, so the time moves a little without any reboot."""
REBOOTED = "the node rebooted"


class RebootDetector:
    """Keeps each node's `Boots`, and marks findings as repaired after a reboot. `RuleEngine` and `NodeSync` call it."""

    def __init__(self, fleet: Fleet, findings: FindingSet, clearer: FindingClearer, timing: TimingOptions) -> None:
        self._fleet, self._findings, self._clearer, self._timing = fleet, findings, clearer, timing

    def see_report(self, node: Node, report: Report, now: float) -> bool:
        """Returns whether the report is from the present boot."""
        if report.boot_id:
            self.see_boot(node, REPORTS, report.boot_id, now)
        return not node.record.boots.is_over(report.boot_id)

    def see_boot(self, node: Node, source: str, boot_id: str, now: float) -> None:
        if source == REPORTS:
            self._check_boot_order(node, boot_id, now)
        before = node.record.boots
        if (boots := before.with_shown(source, boot_id)) is not before:
            self._fleet.update(node, boots=boots)
            if boots.past != before.past:
                self._rebooted(node, now, now)
        if node.findings:
            self.match_findings_to_boots(node, now)

    def _check_boot_order(self, node: Node, boot_id: str, now: float) -> None:
        """A late report from an unknown, earlier boot looks like a reboot. The boot that keeps reporting is current."""
        boots, ended = node.record.boots, node.ended_boot_reporting
        if boot_id not in boots.past or boots.shown.get(REPORTS, boot_id) == boot_id:
            node.ended_boot_reporting = None
        elif ended is None or ended[0] != boot_id:
            node.ended_boot_reporting = boot_id, now
        elif now - ended[1] >= self._timing.stale_after:
            self._fleet.update(node, boots=boots.with_reinstated(boot_id))
            for active in node.findings.values():
                if active.finding.boot_id == boot_id:
                    self._findings.update(active, repaired=None)

    def match_findings_to_boots(self, node: Node, now: float) -> None:
        """A finding from a boot that is over is repaired. A finding without a boot gets the first one that is seen."""
        for active in list(node.findings.values()):
            finding = active.finding
            if finding.boot_id in node.record.boots.past:
                self._clearer.repair(active, now, REBOOTED)
            elif finding.boot_id is None and finding.node and (boot_id := self._fleet.boot_of(node)):
                self._findings.update(active, boot_id=boot_id)

    def see_boot_time(self, node: Node, shown: float, now: float) -> None:
        """`shown` is by the machines' clock, which may have been set since the controller started."""
        boots, skew = node.record.boots, self._fleet.skew
        before, started = boots.started, shown - skew
        if before is not None:
            # An earlier time is out of date, unless the known time is in the future. Then the clock was set back.
            set_back = before - skew > now + BOOT_TIME_JITTER
            if abs(shown - before) <= BOOT_TIME_JITTER or (shown < before and not set_back):
                return
            if abs(started - before) <= BOOT_TIME_JITTER:
                # It is the same boot. Slurm has computed its time again, by the new clock.
                self._fleet.update(node, boots=replace(boots, started=shown))
                return
        self._fleet.update(node, boots=replace(boots, started=shown, began=min(started, now)))
        if before is None and started > now + self._timing.stale_after:
            # The scheduler's clock is far ahead of ours, so this boot may be older than the findings.
            return
        if before is None:
            self._fleet.give_grace(node, min(started, now) + self._timing.boot_grace)
        elif node.rebooted is None or node.rebooted < started - BOOT_TIME_JITTER:
            self._rebooted(node, min(started, now), now)
        for active in list(node.findings.values()):
            if started >= math.floor(active.finding.last_seen):
                self._clearer.repair(active, now, REBOOTED)

    def _rebooted(self, node: Node, started: float, now: float) -> None:
        fleet = self._fleet
        fleet.undo.save_attributes(node, "rebooted")
        node.rebooted = now
        fleet.wipe(node)
        fleet.give_grace(node, started + self._timing.boot_grace)
        self._clearer.reset_counts(node)
        self._findings.kept.rebooted(node, started)
        fleet.update(node, seen_events=without(node.record.seen_events, ""))
        for gpu in node.gpus:
            fleet.update_counts(gpu, log_lead={})

    def see_uptime(self, node: Node, uptime: float, now: float) -> None:
        """Gives the grace period of a boot whose start was not seen. An uptime that is stuck does not extend it."""
        if 0 <= uptime < self._timing.boot_grace and (node.uptime is None or uptime < node.uptime):
            self._fleet.undo.save_attributes(node, "uptime")
            self._fleet.give_grace(node, now - uptime + self._timing.boot_grace)
        node.uptime = uptime
