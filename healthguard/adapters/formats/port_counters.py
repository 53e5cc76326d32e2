"""Which sysfs file, and which of node_exporter's metrics, gives each signal of an InfiniBand or RoCE port."""

from collections.abc import Callable
from typing import NamedTuple

from healthguard.model.report import Signals
from healthguard.model.signals import Scope
from healthguard.vendors.readings import plausible

METRIC_PREFIX = "node_infiniband_"


class PortCounter(NamedTuple):
    file: str
    """Under the port's folder."""
    metric: str
    """Without METRIC_PREFIX."""
    file_scale: float = 1
    metric_divisor: float = 1


STATE = PortCounter("state", "state_id")

SIGNALS: dict[str, tuple[PortCounter, ...]] = {
    "speed": (PortCounter("rate", "rate_bytes_per_second", metric_divisor=1e9 / 8),),
    "link_downs": (PortCounter("counters/link_downed", "link_downed_total"),),
    "link_recoveries": (PortCounter("counters/link_error_recovery", "link_error_recovery_total"),),
    "errors": (
        PortCounter("counters/symbol_error", "symbol_error_total"),
        PortCounter("counters/port_rcv_errors", "port_errors_received_total"),
    ),
    "discards": (PortCounter("counters/port_xmit_discards", "port_discards_transmitted_total"),),
    "transmit_wait": (PortCounter("counters/port_xmit_wait", "port_transmit_wait_total"),),
    "congestion_notices": (PortCounter("hw_counters/rp_cnp_handled", "rp_cnp_packets_handled_total"),),
    "sent": (PortCounter("counters/port_xmit_data", "port_data_transmitted_bytes_total", file_scale=4),),
    "received": (PortCounter("counters/port_rcv_data", "port_data_received_bytes_total", file_scale=4),),
}
"""A signal is the sum of its counters. It is unknown if one is missing, as a partial sum would look like a reset."""

ACTIVE = (4, 5)
"""ACTIVE and ACTIVE_DEFER."""
INACTIVE = (1, 2, 3)
"""DOWN, INIT and ARMED."""
WHILE_DOWN = ("link_downs", "link_recoveries", "errors")
"""The signals that are read while a port is down. Such a port shows a false rate, and has no traffic."""


def port_signals(read: Callable[[PortCounter], float | None]) -> Signals:
    """`read` returns a counter in its signal's unit. It is called only for those that matter in the port's state."""
    state = read(STATE)
    values: dict[str, float | None] = {"up": 1.0 if state in ACTIVE else 0.0 if state in INACTIVE else None}
    for signal in WHILE_DOWN if state in INACTIVE else SIGNALS:
        terms = [value for term in SIGNALS[signal] if (value := read(term)) is not None]
        values[signal] = sum(terms) if len(terms) == len(SIGNALS[signal]) else None
    if not values["up"] or not values["speed"]:
        values["speed"] = None
    return plausible(Scope.PORT, values)
