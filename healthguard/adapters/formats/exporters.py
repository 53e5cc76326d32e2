"""Turns scrapes of the vendors' exporters and of node_exporter into reports, whether live or saved.

The Xid gauge and counts are passed on as they are. The core turns them into events, because that needs their earlier
values. Series from Prometheus's API are already split, and go through `gpu_labels` and `host_report`.
"""

import re
from collections.abc import Mapping

from healthguard.adapters.formats import node_exporter
from healthguard.adapters.formats.exporter_gpus import Series, host_report
from healthguard.adapters.formats.exporter_labels import GpuLabels, gpu_labels
from healthguard.adapters.formats.exporter_metrics import MetricTable
from healthguard.adapters.formats.exposition import ExpositionParser, SampleGroup
from healthguard.adapters.formats.port_counters import METRIC_PREFIX
from healthguard.model.errors import InputError, Problem
from healthguard.model.report import Report
from healthguard.vendors.nvidia.metrics import XID_COUNTS

_SCRAPE_LINE = re.compile(
    r'^[^\S\n]*+(?:[a-zA-Z_:][\w:]*+ ?\{ ?\w+ ?= ?"|# TYPE [\w:]+ (?:gauge|counter|untyped)\b|# HELP DCGM_'
    r"|nvidia_smi_\w+ -?\d)",
    re.MULTILINE,
)
_SMI_FAILED = re.compile(
    r"^(nvidia_smi_(?:command_exit|nvml_return)_code)(?:\{.*\})? +(-?[1-9]\d{0,9})\b", re.MULTILINE
)
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]")
# curl's progress meter ends without a line break, so the first line of output can follow it directly.
_METER = re.compile(r"^[ \d.kMG]++(?:[-\d]{1,2}:[-\d]{2}:[-\d]{2} ++){3}[\d.]++[kMG]?", re.MULTILINE)
_QUOTE_MARKS = re.compile(r"^(?:> ?)+", re.MULTILINE)


class ScrapeReader:
    """Reads one exporter's scrapes, and is quicker from the second on.

    `node` names the node when the scrape does not, or always with `ignore_host_label`.
    """

    def __init__(self, table: MetricTable, node: str, ignore_host_label: bool = False) -> None:
        self._table = table
        self._node = node
        self._ignore_host_label = ignore_host_label
        self._parser: ExpositionParser[GpuLabels | None] = ExpositionParser(table.wanted, gpu_labels)
        self._port_parser = ExpositionParser(node_exporter.wanted, node_exporter.port_labels)

    def read(self, text: str, file: str) -> list[Report]:
        """For each host, a report of GPUs and one of ports. Raises InputError for a malformed line, or no report."""
        series = [SampleGroup(place, time, values) for place, time, values in self._parser.parse(text, file) if place]
        ports = self._ports(text, file) if METRIC_PREFIX in text else []
        if not series and not ports:
            message = (
                "it has no GPU series or ports that healthguard reads; expected dcgm-exporter's, nvidia_gpu_exporter's"
                " or AMD's exporter's metrics, or node_exporter's for InfiniBand"
            )
            if failed := _SMI_FAILED.search(text):
                message = f"the exporter cannot read the GPUs ({failed[1]} is {failed[2]}); run nvidia-smi on the node"
            raise InputError(Problem(file, None, message))
        declared = [name for name in XID_COUNTS if f"# TYPE {name} " in text]
        hosts = self._by_host(series)
        return [host_report(host, hosts[host], self._table, "exporter", declared) for host in sorted(hosts)] + ports

    def _ports(self, text: str, file: str) -> list[Report]:
        targets: dict[str | None, list[node_exporter.PortSeries]] = {}
        for one in self._port_parser.parse(text, file):
            targets.setdefault(one.labels.target or one.labels.host, []).append(one)
        reports = []
        for target, series in targets.items():
            host = node_exporter.host_of(series) or (target if len(targets) > 1 else None)
            node = host if host and not self._ignore_host_label else self._node
            reports.append(node_exporter.ports_report(node, series))
        return [report for report in reports if report]

    def _by_host(self, series: list[Series]) -> dict[str, list[Series]]:
        if self._ignore_host_label:
            return {self._node: series}
        named = {one.labels.host for one in series if one.labels.host}
        federated = len({one.labels.target for one in series}) > 1
        default = min(named) if len(named) == 1 else self._node
        hosts: dict[str, list[Series]] = {}
        for one in series:
            hosts.setdefault(one.labels.host or (federated and one.labels.target) or default, []).append(one)
        return hosts


def parse_scrape(text: str, node: str, file: str, extra: Mapping[str, str] = {}) -> list[Report]:
    """A saved scrape as one report for each host. `extra` maps a metric's name to a configured GPU signal's."""
    return ScrapeReader(MetricTable(extra), node).read(tidy(text), file)


def looks_like_scrape(text: str) -> bool:
    """Whether the text is in Prometheus's format, with or without GPU metrics."""
    return _SCRAPE_LINE.search(tidy(text)) is not None


def tidy(text: str) -> str:
    """Removes what a terminal or a mail reader adds. The line numbers do not change."""
    text = _COLOUR.sub("", text)
    if text.startswith(">") or "\n>" in text:
        text = _QUOTE_MARKS.sub("", text)
    return _METER.sub("", text)
