"""Turns chunks into reports and frames. It carries each node's latest report, Xid gauges and boot between chunks."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
from msgspec.structs import replace

from healthguard.adapters.formats import node_exporter
from healthguard.adapters.formats.exporter_gpus import host_report
from healthguard.adapters.formats.exporter_metrics import MetricTable
from healthguard.adapters.formats.exposition import SampleGroup
from healthguard.adapters.sources.history import hosts
from healthguard.adapters.sources.history.answers import QueryColumns
from healthguard.adapters.sources.history.arrays import Bools, Floats
from healthguard.adapters.sources.history.chunks import Chunk, Grid
from healthguard.adapters.sources.history.gpu_columns import GpuColumns, GpuViewCache, Key, key_of
from healthguard.adapters.sources.history.presence import FrameBuilder, changed_steps
from healthguard.adapters.sources.history.required_metrics import RequiredMetrics
from healthguard.adapters.sources.history.xids import XidChange, XidHistory
from healthguard.adapters.sources.prometheus import PrometheusSettings
from healthguard.model.frames import Moment
from healthguard.model.hosts import normal, short
from healthguard.model.report import Gpu, Report
from healthguard.model.signals import Scope
from healthguard.vendors.metrics import INDEX, XID_EVIDENCE
from healthguard.vendors.nvidia.metrics import XID_COUNTS

SOURCE = "prometheus"


class Timeline:
    def __init__(
        self, settings: PrometheusSettings, required: RequiredMetrics, table: MetricTable, stale_after: float
    ) -> None:
        node_labels, self._node_label = settings.node_labels, settings.node_label
        self._required, self._table, self._node_labels, self._stale_after = required, table, node_labels, stale_after
        self.views = GpuViewCache(node_labels)
        self._boots = hosts.BootTimes()
        self.xids = XidHistory(table, stale_after, partial(self._boots.booted_within, stale_after))
        self._gpus, self._ports = FrameBuilder(Scope.GPU, SOURCE), FrameBuilder(Scope.PORT, node_exporter.SOURCE)
        self._latest: dict[tuple[str, str | None], Report] = {}
        """The latest report by node and source, without its time, boot and Xid gauge."""
        self._made_from: dict[str, object] = {}
        """What each node's latest report of its GPUs was made from. In the next chunk it is usually the same."""
        self._last_seen: dict[tuple[str, Scope], float] = {}
        self._codes: dict[Key, int] = {}
        self._booted: dict[str, float] = {}
        self._by_short: dict[str, set[str]] = defaultdict(set)
        self._step = 0
        self.knows_xids = False

    @property
    def knows_boots(self) -> bool:
        return any(self._boots.host_of(node) for node in self._gpus.listed)

    def of(self, chunk: Chunk) -> Iterator[Moment]:
        grid = chunk.grid
        gpus, ports = self._columns(chunk)
        answers = QueryColumns(self._required.queries, chunk, self._node_label)
        self._gpus.load(answers.of_gpus(gpus.signals(self._required.signals[Scope.GPU]), gpus), gpus.gpus)
        self._ports.load(answers.of_ports(ports.signals(self._required.signals[Scope.PORT]), ports.ports), ports.ports)

        boots, changes = defaultdict(list), defaultdict(list)
        for step, host, time in self._boots.take(ports):
            boots[step].append((host, time))
        for change in self.xids.changes(gpus):
            changes[-((grid.first - change.time) // grid.step)].append(change)
        counters: dict[str, list[int]] = defaultdict(list)
        for at in gpus.series_of(XID_COUNTS):
            counters[gpus.views[gpus.view_of[at]].node].append(at)
        self.knows_xids = self.knows_xids or bool(counters or gpus.samples)
        indexes = {int(gpus.view_of[at]): at for at in gpus.series_of(self._table.names_for({INDEX}, ()))}
        counts = {node: gpus.lines(which) for node, which in counters.items()}
        gpus_due = self._due(Scope.GPU, grid, gpus.nodes, gpus.shown, counts)
        ports_due = self._due(Scope.PORT, grid, ports.nodes, ports.shown, {})

        for step in range(grid.size):
            now, waiting, self._step = grid.seconds(step), [], step
            for change in changes.get(step, ()):
                # The Xid is reported with the jobs of the step before, as a job that it killed is gone by now.
                if change.key in self._gpus.listed.get(change.key[0], ()):
                    yield from self._xid(change, change.time / 1000)
                else:
                    # The GPU's first report must have the code, or the core takes it for one that came later.
                    self._codes.setdefault(change.key, change.code)
                    waiting.append(change)
            for host, time in boots.get(step, ()):
                yield from self._boot(host, time, now)
            for node, again in gpus_due.get(step, ()):
                report = self._gpu_report(gpus, node, step, counters.get(node, []), indexes, chunk.own_pods)
                self._gpus.enter(node, [key_of(node, gpu) for gpu in report.gpus or ()])
                yield from self._if_changed(report, now, again)
            for change in waiting:
                yield from self._xid(change, now)
            for node, again in ports_due.get(step, ()):
                if of_ports := ports.report(node, step):
                    self._ports.enter(node, [(node, port.name) for port in of_ports.ports or ()])
                    yield from self._if_changed(of_ports, now, again)
            yield from self._gpus.frames(step, now)
            yield from self._ports.frames(step, now)
            yield from answers.reports(step, now, self._gpus.listed, self._node_by_job)

    def _columns(self, chunk: Chunk) -> tuple[GpuColumns, hosts.HostColumns]:
        batch, grid = chunk.batch, chunk.grid
        names = [None if name in hosts.METRICS else self._table.wanted(name) for name in batch.names]
        of_hosts = np.array([name in hosts.METRICS for name in batch.names], np.bool_)[batch.name_of]
        return (
            GpuColumns(batch, names, self.views, grid, self._table),
            hosts.HostColumns(list(map(batch.named, np.flatnonzero(of_hosts).tolist())), grid, self._node_labels),
        )

    def _due(
        self, scope: Scope, grid: Grid, nodes: dict[str, list[int]], shown: Bools, counts: dict[str, Floats]
    ) -> dict[int, list[tuple[str, bool]]]:
        """For each step, the nodes whose report may have changed, and whether the last one has gone stale."""
        due = defaultdict(list)
        gap = max(2, int(np.ceil(self._stale_after * 1000 / grid.step)))
        for node, lines in sorted(nodes.items()):
            own = shown[lines]
            for number, (step, stale) in enumerate(changed_steps(own, gap, counts.get(node))):
                if not number:
                    stale = grid.seconds(step - gap) >= self._last_seen.get((node, scope), 0)
                    self._last_seen[node, scope] = grid.seconds(int(np.flatnonzero(own.any(axis=0))[-1]))
                due[step].append((node, stale))
        return due

    def _gpu_report(
        self, gpus: GpuColumns, node: str, step: int, counters: list[int], indexes: dict[int, int], own_pods: set[str]
    ) -> Report:
        """`counters` has the node's series of Xid counts. `indexes` has, by view, the series of a GPU's index."""
        shown = {at: SampleGroup(gpus.views[at].place, 0, {}) for at in gpus.nodes[node] if gpus.shown[at, step]}
        for at in counters + [indexes[view] for view in shown if view in indexes]:
            if not np.isnan(count := gpus.value(at, step)):
                shown[int(gpus.view_of[at])].values[gpus.name(at)] = count
        before = self._latest.get((node, SOURCE))
        # If the Xid counts were there before and are gone now, they have fallen to zero.
        counted = before and not counters and any(gpu.xid_counts is not None for gpu in before.gpus or ())
        declared = (
            XID_COUNTS if counted else [name for name in XID_COUNTS if any(gpus.name(a) == name for a in counters)]
        )
        inputs = list(shown.values()), declared, own_pods
        if before and not declared and inputs == self._made_from.get(node):
            return before
        self._made_from[node] = inputs
        report = host_report(node, inputs[0], self._table, SOURCE, declared, own_pods)
        for gpu in report.gpus or ():
            if gpu.xid_counts is not None:
                time = gpus.grid.first + step * gpus.grid.step
                gpu.xid_counts = self.xids.counts(key_of(node, gpu), gpu.xid_counts, time, before is None)
        return report

    def _node_by_job(self) -> dict[str, str]:
        """For each job, one node on which it has a GPU."""
        reports = self._latest.values()
        return {job.id: one.node for one in reports for gpu in one.gpus or () for job in gpu.jobs or ()}

    def _if_changed(self, report: Report, now: float, even_if_same: bool) -> Iterator[Report]:
        if even_if_same or report != self._latest.get((report.node, report.source)):
            self._latest[report.node, report.source] = report
            self._by_short[short(normal(report.node))].add(report.node)
            yield self._stamped(report, now)

    def _xid(self, change: XidChange, now: float) -> Iterator[Report]:
        self._codes[change.key] = change.code
        if report := self._latest.get((change.key[0], SOURCE)):
            yield self._stamped(report, now)

    def _boot(self, host: str, time: float, now: float) -> Iterator[Report]:
        """Reports a boot. A host without GPUs or ports is not a node, and gets no report."""
        self._booted[host] = time
        for node in sorted(self._by_short.get(short(host), ())):
            if self._boots.host_of(node) == host:
                yield self._stamped(Report(node, source=node_exporter.SOURCE), now)

    def _with_gauge(self, key: Key, gpu: Gpu) -> Gpu:
        """Values come in frames, but the core judges an Xid by those in its own report."""
        code = self._codes.get(key)
        has_xid = code or any((gpu.xid_counts or {}).values())
        return replace(gpu, last_xid=code, signals=self._gpus.values(key, self._step, XID_EVIDENCE) if has_xid else {})

    def _stamped(self, report: Report, now: float) -> Report:
        node = report.node
        gpus = report.gpus and [self._with_gauge(key_of(node, gpu), gpu) for gpu in report.gpus]
        report = replace(report, time=now, gpus=gpus)
        if booted := self._booted.get(self._boots.host_of(node) or ""):
            report.boot_id, report.uptime = f"booted-{booted:.0f}", max(0.0, now - booted)
        return report
