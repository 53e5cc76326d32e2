"""node_exporter's series in a chunk: each node's ports and their signals, and its boots."""

from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

import numpy as np

from healthguard.adapters.formats import node_exporter
from healthguard.adapters.formats.exposition import SampleGroup
from healthguard.adapters.formats.port_counters import (
    ACTIVE,
    INACTIVE,
    METRIC_PREFIX,
    SIGNALS,
    STATE,
    WHILE_DOWN,
    PortCounter,
)
from healthguard.adapters.sources.history.arrays import Floats, first_choice, fold, numbered, plausible
from healthguard.adapters.sources.history.chunks import Grid, GridSeries
from healthguard.adapters.sources.history.gpu_columns import Key
from healthguard.adapters.sources.history.required_metrics import BOOT_TIME
from healthguard.adapters.sources.prometheus_scrapes import node_of
from healthguard.model.hosts import normal, same_host, short
from healthguard.model.report import Report
from healthguard.model.signals import Registry, Scope

METRICS = node_exporter.METRICS | {BOOT_TIME}
_CLOCK_SLIP = 60.0
"""A smaller change is no reboot: the kernel works out its boot time from the clock, which may have been set."""
_BUILTIN = Registry()


class _Line(NamedTuple):
    node: str
    name: str
    place: node_exporter.PortLabels


class HostColumns:
    def __init__(
        self, series: Sequence[tuple[str, GridSeries]], grid: Grid, node_labels: tuple[str, ...] | None
    ) -> None:
        targets: dict[tuple[str, str], list[tuple[str, node_exporter.PortLabels, Floats]]] = {}
        for name, (labels, line) in series:
            place = node_exporter.port_labels(labels, node_labels)
            targets.setdefault((labels.get("job", ""), labels.get("instance", "")), []).append((name, place, line))
        self._lines: list[_Line] = []
        lines, ranks = [], []
        for rank, (_, own) in enumerate(sorted(targets.items())):
            host = node_exporter.host_of(SampleGroup(place, 0, {}) for _, place, _ in own)
            if node := node_of(host, own[0][1].target, node_labels):
                self._lines += [_Line(node, name, place) for name, place, _ in own]
                lines += [line for _, _, line in own]
                ranks += [rank] * len(own)
        values = np.array(lines).reshape(len(lines), grid.width)
        groups, count = numbered((line.node, line.name) for line in self._lines)
        followed = first_choice(values == values, groups, count, np.array(ranks, np.int64), grid.lead)
        self._values = np.where(followed, values, np.nan)[:, grid.own]
        self.shown = followed[:, grid.own]
        self.nodes: dict[str, list[int]] = {}
        """The numbers of the lines that are about each node's adapters."""
        self.ports: dict[Key, int] = {}
        self._by_metric: dict[str, list[tuple[int, int]]] = {}
        for at, (node, name, place) in enumerate(self._lines):
            if place.device:
                self.nodes.setdefault(node, []).append(at)
            if place.device and place.port:
                port = self.ports.setdefault((node, f"{place.device}/{place.port}"), len(self.ports))
                self._by_metric.setdefault(name, []).append((at, port))

    def report(self, node: str, step: int) -> Report | None:
        shown = (self._lines[at].place for at in self.nodes[node] if self.shown[at, step])
        report = node_exporter.ports_report(node, (SampleGroup(place, 0, {}) for place in shown))
        for port in (report and report.ports) or ():
            port.signals = {}
        return report

    def signals(self, wanted: Set[str]) -> dict[str, Floats]:
        """What `port_signals` gives, with a line for each of `ports`."""
        if not self.ports:
            return {}
        state = self._counter(STATE)
        active, inactive = np.isin(state, ACTIVE), np.isin(state, INACTIVE)
        signals = {"up": np.where(active, 1.0, np.where(inactive, 0.0, np.nan))}
        for name in sorted(wanted & SIGNALS.keys()):
            signal = _BUILTIN.find(Scope.PORT, name)
            assert signal
            total = np.sum([self._counter(counter) for counter in SIGNALS[name]], axis=0)
            values = plausible(total, total, *signal.bounds)
            unknown = np.isinf(values) | (inactive & (name not in WHILE_DOWN))
            if name == "speed":
                unknown |= ~active | (values == 0)
            signals[name] = np.where(unknown, np.nan, values)
        return signals

    def _counter(self, counter: PortCounter) -> Floats:
        lines, ports = np.array(self._by_metric.get(METRIC_PREFIX + counter.metric, []), np.int64).reshape(-1, 2).T
        return fold(np.fmax, self._values[lines], ports, len(self.ports), np.nan) / counter.metric_divisor

    def boot_times(self) -> Iterator[tuple[int, str, float]]:
        """Each step at which a node's boot time is first seen or differs, with the node and that time."""
        for line, values in zip(self._lines, self._values, strict=True):
            if line.name == BOOT_TIME:
                steps = np.flatnonzero(values > 0)
                for step in steps[np.diff(values[steps], prepend=0) != 0].tolist():
                    yield step, line.node, float(values[step])


class BootTimes:
    """When each host booted. node_exporter may spell its name otherwise than the GPUs' exporter does."""

    def __init__(self) -> None:
        self._hosts: dict[str, dict[str, list[float]]] = {}
        """By short name, then by name."""

    def take(self, columns: HostColumns) -> list[tuple[int, str, float]]:
        """Records the chunk's boot times, and returns those that are new."""
        new_boots = []
        for step, host, time in sorted(columns.boot_times()):
            known = self._hosts.setdefault(short(normal(host)), {}).setdefault(normal(host), [])
            if not known or time > known[-1] + _CLOCK_SLIP:
                known[:] = [*known[-15:], time]
                new_boots.append((step, normal(host), time))
        return new_boots

    def host_of(self, node: str) -> str | None:
        """node_exporter's name for the node. None if no host matches, or if several do."""
        name = normal(node)
        alike = [host for host in self._hosts.get(short(name), ()) if same_host(host, name)]
        return name if name in alike else alike[0] if len(alike) == 1 else None

    def booted_within(self, seconds: float, node: str, milliseconds: int) -> bool:
        host = self.host_of(node)
        return bool(host and any(0 <= milliseconds / 1000 - at < seconds for at in self._hosts[short(host)][host]))
