"""Finds each node's latest scrape among the samples that a range selector gives.

The samples of one scrape share a timestamp. A series that is missing from its target's latest scrape has ended, as
when a pod finishes, and is left out. When several targets show one GPU, the same target is chosen for as long as it is
being scraped. Otherwise a counter or the Xid gauge would jump between two values.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from healthguard.adapters.formats import node_exporter
from healthguard.adapters.formats.exporter_gpus import Series
from healthguard.adapters.formats.exporter_labels import GpuLabels, gpu_labels
from healthguard.adapters.formats.exporter_metrics import MetricTable
from healthguard.adapters.formats.exposition import SampleGroup
from healthguard.model.report import Report

_SAME_SCRAPE = 0.05
_MISSED = 1.5
"""A target that lies this many of its own steps behind another has missed a scrape."""


@dataclass
class _Target:
    newest: float = -math.inf
    step: float = math.inf
    """Seconds between its scrapes; unknown until there are two."""
    series: list[Series] = field(default_factory=list)

    def saw(self, samples: Sequence[tuple[float, str]]) -> None:
        self.newest = max(self.newest, samples[-1][0])
        if len(samples) > 1:
            self.step = min(self.step, samples[-1][0] - samples[-2][0])

    def keeps_up(self, newest: float) -> bool:
        return newest - self.newest <= (_SAME_SCRAPE if self.step == math.inf else _MISSED * self.step)


def node_of(host: str | None, target: str | None, node_labels: tuple[str, ...] | None) -> str | None:
    """The node's name. If the site has chosen a label, the target's address is not used: it would invent a node."""
    return host or (None if node_labels is not None and len(node_labels) == 1 else target)


def second_names(places: Iterable[tuple[str, GpuLabels]]) -> set[str]:
    """The nodes that only a target's address names, and that show a GPU of a node which a label names.

    nvidia_gpu_exporter has no host name label. Beside dcgm-exporter, it would make a second node of the same GPUs.
    """
    named, unnamed = set[tuple[str, str | None]](), set[tuple[str, str | None]]()
    for node, place in places:
        (named if place.host else unnamed).add((node, place.gpu.uuid))
    nodes, uuids = {node for node, _ in named}, {uuid for _, uuid in named if uuid}
    return {node for node, uuid in unnamed if uuid in uuids and node not in nodes}


class PortScrapes:
    """node_exporter's series in one reply, by target."""

    def __init__(self, node_labels: tuple[str, ...] | None) -> None:
        self._node_labels = node_labels
        self._targets: dict[tuple[str, str], _Target] = {}
        self._series: dict[tuple[str, str], list[node_exporter.PortSeries]] = {}

    def add(self, labels: dict[str, str], samples: Sequence[tuple[float, str]]) -> None:
        if samples:
            key = labels.get("job", ""), labels.get("instance", "")
            self._targets.setdefault(key, _Target()).saw(samples)
            time, value = samples[-1]
            place = node_exporter.port_labels(labels, self._node_labels)
            self._series.setdefault(key, []).append(SampleGroup(place, time, {labels["__name__"]: float(value)}))

    def reports(self) -> Iterator[Report]:
        """For each node that has ports, its latest scrape by one target, with that scrape's time."""
        nodes: dict[str, list[tuple[str, str]]] = {}
        for key, series in sorted(self._series.items()):
            node = node_of(node_exporter.host_of(series), series[0].labels.target, self._node_labels)
            if node and any(one.labels.port for one in series):
                nodes.setdefault(node, []).append(key)
        for node, keys in nodes.items():
            newest = max(self._targets[key].newest for key in keys)
            key = next(key for key in keys if self._targets[key].keeps_up(newest))
            time = self._targets[key].newest
            current = (one for one in self._series[key] if time - one.time <= _SAME_SCRAPE)
            if report := node_exporter.ports_report(node, current):
                report.time = time
                yield report


class Scrapes:
    """The series of one reply, by node and target."""

    def __init__(self, table: MetricTable, node_labels: tuple[str, ...] | None) -> None:
        self._table = table
        self._node_labels = node_labels
        self._nodes: dict[str, dict[tuple[str, str], _Target]] = {}
        self._values: dict[tuple[object, ...], dict[str, float] | None] = {}
        self.unnamed = 0
        """How many label sets name a GPU but no node."""
        self.jobs_with_pods: set[str] = set()
        """The scrape jobs in which a `pod` label may be the exporter's own."""

    def add(self, labels: dict[str, str], samples: Sequence[tuple[float, str]]) -> None:
        """Adds one series, whose samples are in time order. It removes `__name__` from `labels`."""
        name = self._table.wanted(labels.pop("__name__", ""))
        if name is None or not samples:
            return
        time, value = samples[-1]
        key = (time, *labels, *labels.values())
        if key not in self._values:
            self._values[key] = self._open(labels, samples)
        if (values := self._values[key]) is not None:
            values[name] = float(value)

    def _open(self, labels: dict[str, str], samples: Sequence[tuple[float, str]]) -> dict[str, float] | None:
        place = gpu_labels(labels, self._node_labels)
        if place is None:
            return None
        node = node_of(place.host, place.target, self._node_labels)
        if node is None:
            self.unnamed += 1
            return None
        job = labels.get("job", "")
        if place.plain_pod:
            self.jobs_with_pods.add(job)
        target = self._nodes.setdefault(node, {}).setdefault((job, labels.get("instance", "")), _Target())
        series: Series = SampleGroup(place, samples[-1][0], {})
        target.series.append(series)
        target.saw(samples)
        return series.values

    @cached_property
    def nodes(self) -> list[str]:
        """Read it only when all series have been added."""
        targets = ((node, target) for node, targets in self._nodes.items() for target in targets.values())
        return sorted(self._nodes.keys() - second_names((node, one.labels) for node, t in targets for one in t.series))

    def latest(self, node: str) -> list[Series]:
        """What the node shows now. Each metric of each GPU comes from the target that is scraped most often."""
        targets = self._nodes[node]
        newest = max(target.newest for target in targets.values())
        taken: set[tuple[str, str]] = set()
        latest: list[Series] = []
        for key in sorted(targets, key=lambda key: (round(targets[key].step, 0), key)):
            target = targets[key]
            if not target.keeps_up(newest):
                continue
            current = [one for one in target.series if target.newest - one.time <= _SAME_SCRAPE]
            if len(targets) == 1:
                return current
            for one in current:
                gpu = one.labels.gpu.subject
                if values := {name: value for name, value in one.values.items() if (gpu, name) not in taken}:
                    latest.append(one._replace(values=values))
            taken.update((one.labels.gpu.subject, name) for one in current for name in one.values)
        return latest
