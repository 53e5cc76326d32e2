"""Which metrics and queries a policy's signals come from."""

from collections.abc import Mapping, Set
from dataclasses import dataclass

from healthguard.adapters.formats import port_counters
from healthguard.adapters.formats.exporter_metrics import MetricTable
from healthguard.adapters.sources.prometheus import PrometheusSettings
from healthguard.adapters.sources.queries import QuerySettings
from healthguard.model.signals import DERIVED_FROM, Scope
from healthguard.vendors.metrics import INDEX, LAST_XID
from healthguard.vendors.nvidia.metrics import GPU_INFO, XID_COUNTS

BOOT_TIME = "node_boot_time_seconds"
PRESENCE_SIGNAL = "temperature"
"""Always fetched. Every exporter has it for every GPU, so it shows which GPUs exist and which jobs they run."""


@dataclass(frozen=True)
class RequiredMetrics:
    signals: Mapping[Scope, Set[str]]
    stepped: list[str]
    """The metrics for which one sample in each step is enough."""
    sampled: list[str]
    """The metrics whose every sample is needed, because the next Xid can overwrite the gauge within a step."""
    queries: list[QuerySettings]


def required_metrics(
    settings: PrometheusSettings, wanted: Mapping[Scope, Set[str]], table: MetricTable
) -> RequiredMetrics:
    signals = {
        scope: {base for name in wanted.get(scope, ()) for base in DERIVED_FROM.get((scope, name), (name,))}
        for scope in Scope
    }
    queries = [query for query in settings.queries if query.signal in signals[query.bound.scope]]
    signals[Scope.GPU].add(PRESENCE_SIGNAL)
    prefixes = ("", settings.amd_prefix)
    stepped = table.names_for({*signals[Scope.GPU], INDEX}, prefixes)
    stepped += [*XID_COUNTS, GPU_INFO, BOOT_TIME, "node_uname_info"]
    if settings.ports and signals[Scope.PORT]:
        counters = [one for name in signals[Scope.PORT] for one in port_counters.SIGNALS.get(name, ())]
        names = ["info", *(one.metric for one in (port_counters.STATE, *counters))]
        stepped += [port_counters.METRIC_PREFIX + name for name in names]
    return RequiredMetrics(signals, sorted(stepped), table.names_for({LAST_XID}, prefixes), queries)
