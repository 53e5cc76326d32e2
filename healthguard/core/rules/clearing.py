"""How findings end other than by their condition: reboots and resets, the soak, quiet spells, and people."""

import math
from collections.abc import Callable, Container

from healthguard.core.fleet.boots import REPORTS
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import (
    ActiveFinding,
    Baseline,
    Device,
    GpuSubject,
    JobSubject,
    Node,
    PortSubject,
    gpus_of,
)
from healthguard.core.rules.findings import FindingSet
from healthguard.model.signals import DERIVED, Scope
from healthguard.model.timing import EPSILON, TimingOptions
from healthguard.policy.expressions import Read, inputs

BOOT_TIME_JITTER = 3.0
"""Slurm works a boot's time out from an uptime, so it moves a little without any reboot."""
RESET_GRACE = 60.0
"""A reset takes a GPU off the bus for a moment, and its neighbours' links to it train again."""


class FindingClearer:
    def __init__(self, fleet: Fleet, book: FindingSet, timing: TimingOptions) -> None:
        self._fleet, self._findings, self._timing = fleet, book, timing
        self.awaits_verdict: Callable[[ActiveFinding], bool] = lambda active: False
        """Whether someone else closes a repaired finding, after more than the soak."""
        self.outages: list[tuple[float, float]] = []
        """From when to when no controller ran."""

    def see_boot(self, node: Node, source: str, boot_id: str, now: float) -> None:
        boots = node.record.boots
        if source == REPORTS:
            self._settle_order(node, boot_id, now)
        if boots.shown.get(source) != boot_id and boot_id not in boots.past:
            self._fleet.unsaved.add(node.key)
            if boots.show(source, boot_id):
                self._rebooted(node, now, now)
        self.date_findings(node, now)

    def _settle_order(self, node: Node, boot_id: str, now: float) -> None:
        """A late report from a boot that was never seen looks like a reboot. The boot that goes on reporting wins."""
        boots = node.record.boots
        if boot_id not in boots.past or boots.shown.get(REPORTS, boot_id) == boot_id:
            node.disputed = None
        elif node.disputed is None or node.disputed[0] != boot_id:
            node.disputed = boot_id, now
        elif now - node.disputed[1] >= self._timing.stale_after:
            boots.reinstate(boot_id)
            self._fleet.unsaved.add(node.key)
            for active in node.findings.values():
                if active.finding.boot_id == boot_id:
                    active.finding.repaired = active.healthy_since = None
                    self._findings.update(active)

    def date_findings(self, node: Node, now: float) -> None:
        """Repairs the findings of boots that are over. One from an unknown boot belongs to the first that is seen."""
        for active in list(node.findings.values()):
            finding = active.finding
            if finding.boot_id in node.record.boots.past:
                self.repair(active, now, "the node rebooted")
            elif finding.boot_id is None and finding.node and (boot_id := self._fleet.boot_of(node)):
                finding.boot_id = boot_id
                self._findings.update(active)

    def see_boot_time(self, node: Node, started: float, now: float) -> None:
        """`started` is by the machines' clock, which may have been set since the controller took its own from it."""
        boots, skew = node.record.boots, self._fleet.skew
        before, told, started = boots.started, started, started - skew
        if before is not None:
            # An earlier time is old news, unless the one that we know has yet to come: then the clock was set back.
            set_back = before - skew > now + BOOT_TIME_JITTER
            if abs(told - before) <= BOOT_TIME_JITTER or (told < before and not set_back):
                return
        boots.started = told
        self._fleet.unsaved.add(node.key)
        if before is not None and abs(started - before) <= BOOT_TIME_JITTER:
            # Slurm has worked the same boot's time out again, by the new clock.
            return
        boots.began = min(started, now)
        if before is None and started > now + self._timing.stale_after:
            # Its clock is far ahead of ours, so this boot may well be older than the findings.
            return
        if before is None:
            self._fleet.give_grace(node, min(started, now) + self._timing.boot_grace)
        elif node.rebooted is None or node.rebooted < started - BOOT_TIME_JITTER:
            self._rebooted(node, min(started, now), now)
        for active in list(node.findings.values()):
            if started >= math.floor(active.finding.last_seen):
                self.repair(active, now, "the node rebooted")

    def _rebooted(self, node: Node, started: float, now: float) -> None:
        node.rebooted = now
        self._fleet.wipe(node)
        self._fleet.give_grace(node, started + self._timing.boot_grace)
        self.count_afresh(node)
        node.record.seen_events.pop("", None)
        for gpu in node.gpus:
            gpu.record.log_lead = {}

    def see_uptime(self, node: Node, uptime: float, now: float) -> None:
        """Gives grace in a boot whose start was not seen. An uptime that is stuck does not prolong it."""
        if 0 <= uptime < self._timing.boot_grace and (node.uptime is None or uptime < node.uptime):
            self._fleet.give_grace(node, now - uptime + self._timing.boot_grace)
        node.uptime = uptime

    def count_afresh(self, subject: Node | GpuSubject) -> None:
        subject.record.counting = {}
        for gpu in gpus_of(subject):
            gpu.record.counting, gpu.record.sightings = {}, {}
        self._fleet.unsaved.add(subject.node.key)

    def reset_gpu(self, gpu: GpuSubject, now: float, because: str) -> None:
        table, rows = self._fleet.tables[Scope.GPU], [other.row for other in gpu.node.gpus]
        until = now + min(RESET_GRACE, self._timing.boot_grace)
        table.grace.data[rows] = table.grace.data[rows].clip(min=until)
        table.wipe([gpu.row])
        self.count_afresh(gpu)
        for active in self._findings.of(gpu):
            self.repair(active, now, because)

    def repair(self, active: ActiveFinding, now: float, because: str) -> None:
        if (
            active.rule.clear != "repair"
            or active.finding.repaired is not None
            or isinstance(active.subject, JobSubject)
        ):
            return
        active.finding.repaired, active.healthy_since = now, None
        if self._timing.offline:
            self._findings.close(active, now, because)
        else:
            self._findings.update(active)

    def relapse(self, active: ActiveFinding, now: float) -> None:
        """The fault showed again, so it needs a repair that comes after now."""
        finding = active.finding
        finding.last_seen = now
        self._findings.unsaved[finding.id] = finding
        boot_id = self._fleet.boot_of(active.nodes[0]) if finding.node else None
        if finding.repaired is not None or boot_id != finding.boot_id:
            finding.repaired, active.healthy_since, finding.boot_id = None, None, boot_id
            self._findings.update(active)

    def release(
        self, node: Node, now: float, unseen: Container[ActiveFinding] = (), because: str = "a person released the node"
    ) -> None:
        """A person put the node back to work. That says nothing of the findings that they cannot have seen."""
        self.count_afresh(node)
        for active in [active for active in node.findings.values() if active not in unseen]:
            active.finding.released = now
            if active.rule.events or not active.rule.when or self._accept(active):
                self._findings.close(active, now, because)
            else:
                active.finding.rests_until = now + self._timing.release_rest
                self._findings.update(active)
        parts: list[Device] = [*node.gpus, *node.ports.values()]
        for part in parts:
            if part.record.missing is not None and not any(active in unseen for active in self._findings.of(part)):
                self._forget(part, now, because)

    def _accept(self, active: ActiveFinding) -> bool:
        """Makes the next readings the baselines behind a finding. Returns whether it rests on nothing else."""
        part = active.subject
        if not isinstance(part, GpuSubject | PortSubject) or not active.rule.when:
            return False
        read = {one.signal.name for one in inputs(active.rule.when)}
        for name in (read & DERIVED[part.scope]) - {"missing"}:
            part.record.baselines = {**part.record.baselines, name: Baseline(accepted=True)}
            self._fleet.tables[part.scope].series[name].stamp.data[part.row] = -math.inf
            self._fleet.changed(part)
        plain = all(isinstance(one, Read) for one in inputs(active.rule.when))
        return plain and read <= DERIVED[part.scope]

    def _forget(self, part: Device, now: float, because: str) -> None:
        for active in self._findings.of(part):
            self._findings.close(active, now, because)
        if isinstance(part, PortSubject):
            self._fleet.leave(part)
            return
        # The slot stays, so that an exporter's old Xid is no news if the GPU comes back.
        record = part.record
        record.sources, record.missing, record.listed, record.measured = [], None, False, False
        self._fleet.tables[Scope.GPU].wipe([part.row])
        self._fleet.changed(part)

    def advance(self, now: float) -> None:
        for active in list(self._findings.timed.values()):
            if any(node.in_maintenance for node in active.nodes):
                continue
            finding, clear = active.finding, active.rule.clear
            if active.rule.events and not isinstance(clear, str) and now >= self._quiet_at(active, clear) - EPSILON:
                self._findings.close(active, now, "no further event came")
            elif finding.repaired is not None and self._soaked(active, now) and not self.awaits_verdict(active):
                self._findings.close(active, now, "it was repaired, and stayed healthy")
            elif finding.rests_until is not None and now >= finding.rests_until - EPSILON:
                finding.rests_until = None
                self._findings.update(active)

    def _quiet_at(self, active: ActiveFinding, clear: float) -> float:
        """Time in which nobody listened is no quiet spell: the agent may still hold the events of it."""
        last = active.finding.last_seen
        return last + clear + sum(end - max(start, last) for start, end in self.outages if end > last)

    def _soaked(self, active: ActiveFinding, now: float) -> bool:
        assert active.finding.repaired is not None
        subject, tables = active.subject, self._fleet.tables
        watched = active.nodes[0].gpus if active.finding.action.out else gpus_of(subject)
        gpus = [gpu.row for gpu in watched if gpu.record.measured]
        heard = tables[Scope.GPU].heard.data[gpus].min(initial=self._fleet.heard.data[active.nodes[0].row])
        healthy = heard >= active.finding.repaired and heard > now - self._timing.stale_after
        healthy &= all(gpu.record.missing is None for gpu in active.nodes[0].gpus)
        conditions = self._fleet.conditions[subject.scope]
        timers = conditions.timers.get(active.rule.name)
        healthy &= not (timers and conditions.in_doubt(timers, subject.row, now))
        if timers and not math.isnan(since := timers.true_since.data[subject.row]):
            healthy = False
            if now >= max(since + active.rule.for_duration, tables[subject.scope].grace.data[subject.row]):
                self.relapse(active, now)
        if not healthy:
            active.healthy_since = None
            return False
        if active.healthy_since is None:
            active.healthy_since = now
        return now >= active.healthy_since + self._timing.soak - EPSILON

    def next_deadline(self) -> float:
        times = [math.inf]
        for active in self._findings.timed.values():
            if active.rule.events and not isinstance(active.rule.clear, str):
                times.append(self._quiet_at(active, active.rule.clear))
            if active.finding.rests_until is not None:
                times.append(active.finding.rests_until)
            if active.healthy_since is not None:
                times.append(active.healthy_since)
        return min(times)
