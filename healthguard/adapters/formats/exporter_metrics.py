"""Indexes the metric rows of all vendors, and turns a GPU's raw samples into its signals."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from healthguard.model.signals import BLANKS, Registry, Scope, Signal, Unit
from healthguard.vendors.metrics import UNKNOWN, MetricRow
from healthguard.vendors.nvidia.metrics import FABRIC_INPUTS, GPU_INFO, MADE_FROM, XID_COUNTS, from_fabric_inputs
from healthguard.vendors.nvidia.models import is_superchip
from healthguard.vendors.registry import VENDORS

EXPORTERS = {vendor.name: exporter for vendor in VENDORS if (exporter := vendor.exporter())}
"""By the vendor's name."""

_PLAIN_NAMES = frozenset(
    name for one in EXPORTERS.values() if not one.prefixed for row in one.rows for name in row.names
)
_PREFIXED_NAMES = frozenset(
    name for one in EXPORTERS.values() if one.prefixed for row in one.rows for name in row.names
)
_WITH_PREFIX = re.compile(rf"(?:[a-zA-Z]\w*?)??({'|'.join(sorted(_PREFIXED_NAMES))})")
_BUILTIN = Registry()
_is_superchip = lru_cache(maxsize=256)(is_superchip)


def with_inputs(signals: Iterable[str]) -> set[str]:
    """These signals, and what the ones that have no row are made from."""
    return {name for signal in signals for name in (signal, *MADE_FROM.get(signal, ()))}


class MetricTable:
    """All rows, indexed by vendor and metric name. A site's own rows come first. A row's position identifies it."""

    def __init__(self, extra: Mapping[str, str]) -> None:
        own = tuple(MetricRow(signal, (name,)) for name, signal in extra.items())
        self._exact = _PLAIN_NAMES.union(extra, XID_COUNTS, [GPU_INFO])
        self._by_name: dict[str, dict[str, list[tuple[int, MetricRow, float, float]]]] = {
            name: {} for name in EXPORTERS
        }
        # A site's own rows apply to the series of every vendor.
        rows = [(row, tuple(EXPORTERS)) for row in own]
        rows += [(row, (vendor,)) for vendor, exporter in EXPORTERS.items() for row in exporter.rows]
        self.rows = tuple(row for row, _ in rows)
        for position, (row, vendors) in enumerate(rows):
            signal = _BUILTIN.find(Scope.GPU, row.signal) or Signal(row.signal, Scope.GPU, Unit.NUMBER)
            for vendor in vendors:
                for name in row.names:
                    self._by_name[vendor].setdefault(name, []).append((position, row, *signal.bounds))
        self._needed = Counter(row.term_of for row in self.rows if row.needed)
        self.wanted = lru_cache(maxsize=4096)(self._wanted)

    def names(self, prefixes: tuple[str, ...]) -> list[str]:
        """Every metric name that gives a signal. `prefixes` are tried on the names of exporters that take one."""
        return sorted(self._exact | {prefix + name for prefix in prefixes for name in _PREFIXED_NAMES})

    def names_for(self, signals: Iterable[str], prefixes: tuple[str, ...]) -> list[str]:
        """The metric names that these signals come from."""
        read = with_inputs(signals)
        names = {name for row in self.rows if row.signal in read for name in row.names}
        return sorted(names & self._exact | {prefix + name for prefix in prefixes for name in names & _PREFIXED_NAMES})

    def readers(self, name: str, vendor: str) -> Sequence[tuple[int, MetricRow, float, float]]:
        """The rows that read a metric, each with its position and the bounds of its signal."""
        return self._by_name[vendor].get(name, ())

    def _wanted(self, written: str) -> str | None:
        """The table's name for a metric: without a site's prefix, and without the `_total` that OpenMetrics adds."""
        name = written.strip()
        for candidate in (name, name.removesuffix("_total")):
            if candidate in self._exact:
                return candidate
        found = _WITH_PREFIX.fullmatch(name)
        return found[1] if found else None

    def read(self, values: Mapping[str, float], vendor: str, variant: str | None, into: dict[int, float]) -> None:
        """Puts one label set's readings into `into`, by row, where they are higher than what it holds."""
        by_name = self._by_name[vendor]
        for name, raw in values.items():
            for position, row, low, high in by_name.get(name, ()):
                convert = row.convert_for(variant) if row.variants else row.convert
                if convert is None:
                    continue
                value = convert(raw)
                # This is Signal.accepts, inlined for speed. A blank is tested before scaling, which would hide it.
                if raw in BLANKS or not low <= value <= high:
                    value = UNKNOWN
                if position not in into or value > into[position]:
                    into[position] = value

    def signals(self, readings: Mapping[int, float], model: str | None) -> dict[str, float]:
        """One GPU's signals, from its readings by row."""
        signals: dict[str, float] = {}
        sums: dict[str, tuple[str, float, int]] = {}
        for position in sorted(readings):
            row, value = self.rows[position], readings[position]
            if row.term_of:
                _, total, needed = sums.get(row.term_of, ("", 0.0, 0))
                sums[row.term_of] = row.signal, total + value, needed + row.needed
            elif value != UNKNOWN and row.signal not in signals:
                signals[row.signal] = value
        for name, (signal, total, needed) in sums.items():
            if total != UNKNOWN and needed == self._needed[name]:
                signals.setdefault(signal, total)
        if not signals.keys().isdisjoint(FABRIC_INPUTS):
            signals = from_fabric_inputs(model, *[signals.pop(name, None) for name in FABRIC_INPUTS]) | signals
        if "memory_used" in signals and _is_superchip(model):
            signals.setdefault("memory_is_numa", 1.0)
        return signals
