"""Takes the GPUs and ports that a report lists: who they are, who holds them, and their readings."""

from collections.abc import Sequence

from healthguard.core.fleet import xid_gauge
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.interning import without
from healthguard.core.fleet.subjects import GpuSubject, Node
from healthguard.core.rules.events import EventJudge
from healthguard.core.rules.ingest.attribution import JobAttribution, flags_of
from healthguard.core.rules.ingest.identity import GpuResolver
from healthguard.core.rules.ingest.presence import PresenceTracker
from healthguard.core.rules.ingest.report_cache import GpuMatch, ReportCache
from healthguard.model.report import Event, Gpu, Port, Report
from healthguard.model.signals import Scope

MAX_PORTS = 256

_Xids = Sequence[tuple[GpuSubject, int, int]]
"""The code and count of each that an exporter shows anew."""
_NO_XIDS: _Xids = ()


class DeviceIngest:
    def __init__(
        self,
        fleet: Fleet,
        identities: GpuResolver,
        attribution: JobAttribution,
        presence: PresenceTracker,
        events: EventJudge,
    ) -> None:
        self._fleet, self._identities, self._attribution = fleet, identities, attribution
        self._presence, self._events = presence, events
        self._stale_after = fleet.tables[Scope.GPU].stale_after
        self._routines = ReportCache(fleet, self._stale_after)

    def take_ports(self, node: Node, ports: list[Port], source: str, now: float) -> None:
        signals = {}
        for port in ports:
            slot = node.ports.get(port.name)
            if slot is None:
                if len(node.ports) >= MAX_PORTS:
                    continue
                slot = self._fleet.port(node, port.name)
            record = slot.record
            if port.model not in (record.model, None) or port.link_layer not in (record.link_layer, None):
                if record.model and port.model not in (record.model, None):
                    # Another kind of adapter has another rate.
                    record.baselines = without(record.baselines, "slow")
                record.model = record.model if port.model is None else port.model
                record.link_layer = record.link_layer if port.link_layer is None else port.link_layer
                self._fleet.changed(slot)
            if port.firmware not in (record.firmware, None):
                record.firmware = port.firmware
                self._fleet.changed(slot)
            signals[slot.row] = port.signals
        rows = list(signals)
        self._presence.see(node, Scope.PORT, source, rows, now)
        self._fleet.tables[Scope.PORT].queue(rows, list(signals.values()), now, source)

    def take_gpus(self, node: Node, report: Report, gpus: list[Gpu], now: float) -> None:
        source, xids = report.source or "", _NO_XIDS
        if not (seating := self._routines.repeat(node, report, gpus, now)):
            revision = self._routines.revision(node)
            seating, xids = self._seat(node, report, gpus, now)
            self._routines.keep(node, report, seating, revision, now)
        rows = [slot.row for slot in seating.slots]
        self._presence.see(node, Scope.GPU, source, rows, now)
        self._attribution.settle(node, now)
        flags = [
            flags_of(slot.jobs) if slot.jobs is not None and (named or slot.vouched) else {}
            for slot, named in zip(seating.slots, seating.named, strict=True)
        ]
        self._fleet.tables[Scope.GPU].queue(rows, [gpu.signals for gpu in seating.gpus], now, source, flags)
        for slot, code, count in xids:
            event = Event("xid", code=code, pci=slot.record.identity.pci, count=count)
            self._events.judge(node, slot, event, count, now)

    def _seat(self, node: Node, report: Report, gpus: list[Gpu], now: float) -> tuple[GpuMatch, _Xids]:
        record, source = node.record, report.source or ""
        if report.omits_free and not record.names_jobs and any(gpu.jobs for gpu in gpus):
            record.names_jobs = True
            self._fleet.unsaved.add(node.key)
        seating, xids = GpuMatch([], [], []), []
        for slot, gpu in self._identities.listed(node, gpus, now):
            jobs = [] if gpu.jobs is None and report.omits_free and record.names_jobs else gpu.jobs
            if jobs is not None or slot.words:
                self._attribution.hear(slot, jobs, source, now)
            if gpu.signals and not slot.record.measured:
                slot.record.measured = True
                self._fleet.touch(node)
                self._fleet.unsaved.add(node.key)
            detailed = gpu.vbios or gpu.minor is not None or gpu.mig is not None or gpu.processes is not None
            if detailed or gpu.nic or gpu.nvlink_peers or slot.detailed_by == source:
                self._identities.detail(slot, gpu, source)
            seating.gpus.append(gpu)
            seating.slots.append(slot)
            seating.named.append(jobs is not None)
            owed = report.omits_free and (slot.record.last_xid or slot.record.xid_counts)
            if gpu.last_xid is not None or gpu.xid_counts is not None or owed:
                new = xid_gauge.new_xids(slot, gpu, source, now, self._stale_after)
                if new is not None:
                    self._fleet.unsaved.add(node.key)
                    xids += [(slot, code, count) for code, count in new.items()]
        return seating, xids
