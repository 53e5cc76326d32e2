"""Takes in all of a report but its events and its boot id: versions, notes, signals, ports and GPUs."""

from collections.abc import Sequence

from healthguard.core.fleet import xid_gauge
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.interning import shared, without
from healthguard.core.fleet.staleness import DRIVER_FAILED
from healthguard.core.fleet.subjects import GpuSubject, Node, PortSubject
from healthguard.core.rules.events import EventJudge
from healthguard.core.rules.findings import FindingSet
from healthguard.core.rules.ingest.attribution import JobAttribution, flags_of
from healthguard.core.rules.ingest.identity import GpuResolver
from healthguard.core.rules.ingest.presence import MAX_SOURCES, PresenceTracker
from healthguard.core.rules.ingest.report_cache import GpuMatch, ReportCache
from healthguard.model.report import Event, Gpu, Port, Report
from healthguard.model.signals import Registry, Scope, is_measured
from healthguard.model.timing import TimingOptions

MAX_PORTS = 256
MAX_VERSIONS = 32
MAX_NOTES = 128

_NewXids = Sequence[tuple[GpuSubject, Event]]
"""Each Xid that is new in an exporter's gauge or counters, with its GPU."""
_NO_XIDS: _NewXids = ()


class ReportIngest:
    """Updates the fleet from a report, and queues the report's signals. Only `RuleEngine` calls it."""

    def __init__(
        self,
        fleet: Fleet,
        findings: FindingSet,
        gpu_resolver: GpuResolver,
        attribution: JobAttribution,
        events: EventJudge,
        registry: Registry,
        timing: TimingOptions,
    ) -> None:
        self._fleet, self._gpu_resolver, self._attribution, self._events = fleet, gpu_resolver, attribution, events
        self._registry, self._timing = registry, timing
        self._computed = {one.name for one in registry.of(Scope.NODE) if not is_measured(one)}
        self._presence = PresenceTracker(fleet, findings, gpu_resolver, timing.interval)
        self._cache = ReportCache(fleet, timing.stale_after)

    def take(self, node: Node, report: Report, now: float) -> None:
        fleet, source = self._fleet, report.source or ""
        fleet.report_times.note(node.row, report.source, now)
        if report.offers is not None and report.offers != node.record.offers:
            fleet.update(node, offers=report.offers)
        self._take_versions(node, report.versions, source, now)
        if report.notes != node.notes:
            self._take_notes(node, report)
        if report.signals:
            signals = {name: value for name, value in report.signals.items() if name not in self._computed}
            fleet.tables[Scope.NODE].queue([node.row], [signals], now, source)
        # An exporter that lists no devices is broken itself. That does not show that the devices are missing.
        if report.ports or (report.ports is not None and not report.omits_free):
            self._take_ports(node, report.ports, source, now)
        # Nor does a driver that has failed show which GPUs are there.
        if report.gpus or (report.gpus is not None and not report.omits_free and not report.signals.get(DRIVER_FAILED)):
            self._take_gpus(node, report, report.gpus, now)

    def _take_notes(self, node: Node, report: Report) -> None:
        """A note stays until its signal is reported again, with another note or without one."""
        for name in node.notes.keys() & report.signals.keys():
            del node.notes[name]
        for name, note in report.notes.items():
            if (name in node.notes or len(node.notes) < MAX_NOTES) and self._registry.find(Scope.NODE, name):
                node.notes[name] = note

    def _take_versions(self, node: Node, versions: dict[str, str], source: str, now: float) -> None:
        known, driver = node.record.versions, versions.get("driver")
        # Sources can spell one version in different ways, so each source is compared with its own last report.
        if driver and driver != node.drivers.get(source):
            before = node.drivers.get(source) if node.drivers else known.get("driver")
            is_news = driver not in node.drivers.values()
            self._fleet.undo.save_attributes(node, "drivers")
            node.drivers = dict(list((node.drivers | {shared(source): shared(driver)}).items())[-MAX_SOURCES:])
            if before and before != driver:
                self._fleet.give_grace(node, now + self._timing.boot_grace)
                if is_news:
                    self._events.driver_changed(node, now)
        if not versions.items() <= known.items():
            merged = {shared(name): shared(one) for name, one in list((known | versions).items())[:MAX_VERSIONS]}
            if merged != known:
                self._fleet.update(node, versions=merged)

    def _take_ports(self, node: Node, ports: list[Port], source: str, now: float) -> None:
        signals = {}
        for port in ports:
            subject = node.ports.get(port.name)
            if subject is None:
                if len(node.ports) >= MAX_PORTS:
                    continue
                subject = self._fleet.port(node, port.name)
            record = subject.record
            if (
                port.model not in (record.model, None)
                or port.link_layer not in (record.link_layer, None)
                or port.firmware not in (record.firmware, None)
            ):
                self._update_port(subject, port)
            signals[subject.row] = port.signals
        rows = list(signals)
        self._presence.see(node, Scope.PORT, source, rows, now)
        self._fleet.tables[Scope.PORT].queue(rows, list(signals.values()), now, source)

    def _update_port(self, subject: PortSubject, port: Port) -> None:
        record = subject.record
        # Another model of adapter has another speed, so the old baseline does not apply to it.
        other_model = record.model and port.model not in (record.model, None)
        self._fleet.update_device(
            subject,
            baselines=without(record.baselines, "slow") if other_model else record.baselines,
            model=record.model if port.model is None else port.model,
            link_layer=record.link_layer if port.link_layer is None else port.link_layer,
            firmware=record.firmware if port.firmware is None else port.firmware,
        )

    def _take_gpus(self, node: Node, report: Report, gpus: list[Gpu], now: float) -> None:
        source, xids = report.source or "", _NO_XIDS
        if not (match := self._cache.get(node, report, gpus, now)):
            revision = self._cache.revision(node)
            match, xids = self._match_gpus(node, report, gpus, now)
            if all(map(self._gpu_resolver.is_settled, match.subjects)):
                self._cache.put(node, report, match, revision, now)
        rows = [subject.row for subject in match.subjects]
        self._presence.see(node, Scope.GPU, source, rows, now)
        if not rows:
            self._fleet.listed_at[Scope.GPU].data[node.row] = now
        self._attribution.match_jobs(node, now)
        flags = [
            flags_of(subject.jobs) if subject.jobs is not None and (names_jobs or subject.known_to_scheduler) else {}
            for subject, names_jobs in zip(match.subjects, match.names_jobs, strict=True)
        ]
        self._fleet.tables[Scope.GPU].queue(rows, [gpu.signals for gpu in match.gpus], now, source, flags)
        for subject, event in xids:
            self._events.judge(node, subject, event, event.count, now)

    def _match_gpus(self, node: Node, report: Report, gpus: list[Gpu], now: float) -> tuple[GpuMatch, _NewXids]:
        fleet, record, source = self._fleet, node.record, report.source or ""
        if report.omits_free and not record.names_jobs and any(gpu.jobs for gpu in gpus):
            fleet.update(node, names_jobs=True)
        if report.token:
            fleet.report_times.by_token.set(node.row, True)
        match, xids = GpuMatch([], [], []), []
        for subject, gpu in self._gpu_resolver.listed(node, report, now):
            jobs = [] if gpu.jobs is None and report.omits_free and record.names_jobs else gpu.jobs
            if jobs is not None or subject.jobs_by_source:
                self._attribution.take_reported(subject, jobs, source, now, report.token)
            if subject.record.arrived is None and subject.record.identity.uuid:
                fleet.update_counts(subject, arrived=now)
            had_xids = report.omits_free and (subject.record.last_xid or subject.record.xid_counts)
            if gpu.last_xid is not None or gpu.xid_counts is not None or had_xids:
                xids += [(subject, event) for event in xid_gauge.new_events(fleet, subject, gpu, source, now)]
            if gpu.signals and not subject.record.measured:
                fleet.mark_measured(subject)
            if gpu.notes or subject.notes:
                # A note stays until its signal is reported again.
                kept = {name: note for name, note in (subject.notes or {}).items() if name not in gpu.signals}
                given = {name: note for name, note in (gpu.notes or {}).items() if self._registry.find(Scope.GPU, name)}
                subject.notes = kept | given or None
            if subject.details_source == source or _has_details(subject, gpu, report):
                self._gpu_resolver.take_details(subject, gpu, source)
            match.gpus.append(gpu)
            match.subjects.append(subject)
            match.names_jobs.append(jobs is not None)
        return match, xids


def _has_details(subject: GpuSubject, gpu: Gpu, report: Report) -> bool:
    if gpu.vbios or gpu.minor is not None or gpu.processes is not None or gpu.nic or gpu.nvlink_peers:
        return True
    if not report.omits_free:
        return gpu.mig is not None
    # An exporter has only the ids of the MIG slices, so it counts only where no other source has given details.
    return subject.details_source is None and (gpu.mig is not None or subject.record.slices is not None)
