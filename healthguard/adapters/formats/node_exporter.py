"""Turns node_exporter's InfiniBand series into a report of ports, with the same names and signals as sysfs gives.

These series name no host. The host comes from a service discovery label, or else from `node_uname_info` of the same
target.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from healthguard.adapters.formats.exporter_labels import NODE_LABELS, first_host, target_of
from healthguard.adapters.formats.exposition import SampleGroup
from healthguard.adapters.formats.port_counters import METRIC_PREFIX, SIGNALS, STATE, PortCounter, port_signals
from healthguard.model.report import Port, Report
from healthguard.vendors.readings import words

SOURCE = "node-exporter"
METRICS = frozenset(
    {"node_uname_info", METRIC_PREFIX + "info", METRIC_PREFIX + STATE.metric}
    | {METRIC_PREFIX + term.metric for terms in SIGNALS.values() for term in terms}
)

_UNAME = "nodename"


class PortLabels(NamedTuple):
    target: str | None
    host: str | None
    """From a label that service discovery or the site put on every series."""
    uname: str | None
    device: str | None
    port: str | None
    model: str | None


PortSeries = SampleGroup[PortLabels]


def wanted(written: str) -> str | None:
    name = written.strip()
    return name if name in METRICS else None


def port_labels(labels: Mapping[str, str], node_labels: tuple[str, ...] | None = None) -> PortLabels:
    """`node_labels` replaces the usual labels that name the node, and the machine's own name."""
    names = NODE_LABELS if node_labels is None else node_labels
    if "sysname" in labels and names != (_UNAME,):
        names = tuple(name for name in names if name != _UNAME)
    return PortLabels(
        target=target_of(labels),
        host=first_host(labels, names),
        uname=first_host(labels, (_UNAME,)) if node_labels is None else None,
        device=words(labels.get("device")),
        port=words(labels.get("port")),
        model=words(labels.get("board_id")) or words(labels.get("hca_type")),
    )


def host_of(series: Iterable[PortSeries]) -> str | None:
    """The node that one target's series name."""
    label_sets = [one.labels for one in series]
    return next(filter(None, [labels.host for labels in label_sets] + [labels.uname for labels in label_sets]), None)


def ports_report(node: str, series: Iterable[PortSeries]) -> Report | None:
    """None if there is no port. Of several samples of one series, the newest is used."""
    models: dict[str | None, str] = {}
    found: dict[tuple[str, str], dict[str, float]] = {}
    for labels, _, values in sorted(series, key=lambda one: one.time):
        if labels.model:
            models[labels.device] = labels.model
        if labels.device and labels.port:
            found.setdefault((labels.device, labels.port), {}).update(values)
    ports = [
        _port(f"{device}/{number}", found[device, number], models.get(device))
        for device, number in sorted(found, key=lambda name: (len(name[0]), name))
    ]
    return Report(node, source=SOURCE, ports=ports) if ports else None


def _port(name: str, values: Mapping[str, float], model: str | None) -> Port:
    def read(term: PortCounter) -> float | None:
        value = values.get(METRIC_PREFIX + term.metric)
        return None if value is None else value / term.metric_divisor

    return Port(name, port_signals(read), model)
