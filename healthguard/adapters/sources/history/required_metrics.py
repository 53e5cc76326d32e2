"""Which metrics and queries a policy's signals come from."""

from collections.abc import Mapping, Set
from dataclasses import dataclass

from healthguard.adapters.formats import port_counters
from healthguard.adapters.formats.exporter_metrics import Table
from healthguard.adapters.sources.prometheus import PrometheusSettings
from healthguard.adapters.sources.queries import QuerySettings
from healthguard.model.signals import DERIVED_FROM, Scope
from healthguard.vendors.metrics import LAST_XID
from healthguard.vendors.nvidia.metrics import XID_COUNTS

BOOT_TIME = "node_boot_time_seconds"
ROLL_CALL = "temperature"
"""Every exporter has it for every GPU. It shows who is there, and with which jobs, whatever the policy reads."""


@dataclass(frozen=True)
class Wants:
    signals: Mapping[Scope, Set[str]]
    stepped: list[str]
    """Metrics of which one sample a step will do."""
    sampled: list[str]
    """Metrics of which every sample counts: the next Xid can overwrite the gauge within a step."""
    queries: list[QuerySettings]


def wants_of(settings: PrometheusSettings, wanted: Mapping[Scope, Set[str]], table: Table) -> Wants:
    signals = {
        scope: {behind for name in wanted.get(scope, ()) for behind in DERIVED_FROM.get((scope, name), (name,))}
        for scope in Scope
    }
    queries = [query for query in settings.queries if query.signal in signals[query.bound.scope]]
    signals[Scope.GPU].add(ROLL_CALL)
    prefixes = ("", settings.amd_prefix)
    stepped = [*table.names_for(signals[Scope.GPU], prefixes), *XID_COUNTS, BOOT_TIME, "node_uname_info"]
    if settings.ports and signals[Scope.PORT]:
        terms = [term for name in signals[Scope.PORT] for term in port_counters.SIGNALS.get(name, ())]
        names = ["info", *(term.metric for term in (port_counters.STATE, *terms))]
        stepped += [port_counters.METRIC_PREFIX + name for name in names]
    return Wants(signals, sorted(stepped), table.names_for({LAST_XID}, prefixes), queries)
