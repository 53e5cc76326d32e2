"""The fleet's own distribution of each value that a rule compares with a threshold.

The values are read from the rules' windows, at least twice an hour, and counted to three digits, so memory does not
grow with the history.
"""

import math
import operator
from collections.abc import Iterator

import numpy as np

from healthguard.core.queries import Queries
from healthguard.core.queries.columns import Floats
from healthguard.core.queries.offline import constant_value
from healthguard.model.signals import Scope, Signal, Unit
from healthguard.policy.expressions import (
    Aggregate,
    Arithmetic,
    Comparison,
    Condition,
    Not,
    OfJob,
    Peers,
    Quantifier,
    Read,
    Value,
    Window,
    inputs,
    terms,
)
from healthguard.policy.rules import Policy, Rule
from healthguard.tools.replay.result import HistogramBin, Threshold

LONGEST_GAP = 29 * 60.0
"""An hour is no multiple of it, so the samples do not always meet the same phase of hourly work."""
DENSE_SAMPLES = 50
"""A short history is sampled at every step; the gap then grows with its length."""
BINS = 60
PERCENTILES = {"p1": 0.01, "p50": 0.5, "p90": 0.9, "p99": 0.99, "p99.9": 0.999}
_LEAST, _MOST, _PER_DECADE = -9, 19, 900
_ZERO = (_MOST - _LEAST + 1) * _PER_DECADE + 1
_HOLDS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}
_HOLDS["!="] = operator.ne
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


class Histogram:
    """Counts values in one cell for each number that has three significant digits."""

    def __init__(self) -> None:
        self._weights = np.zeros(2 * _ZERO + 1)
        self.least, self.most = math.inf, -math.inf

    def add(self, values: Floats, weight: float) -> None:
        self.least, self.most = min(self.least, float(values.min())), max(self.most, float(values.max()))
        size = np.abs(values).clip(10.0**_LEAST, 10.0**_MOST)
        decade = np.floor(np.log10(size))
        cell = (decade - _LEAST) * _PER_DECADE + np.rint(size / 10 ** (decade - 2)) - 99
        np.add.at(self._weights, (_ZERO + np.sign(values) * cell).astype(np.intp), weight)

    def shares(self) -> tuple[Floats, Floats]:
        """The values in order, and the share of each."""
        used = np.flatnonzero(self._weights)
        decade, digits = np.divmod(np.abs(used - _ZERO) - 1, _PER_DECADE)
        rough = np.sign(used - _ZERO) * (digits + 100) * 10.0 ** (decade + _LEAST - 2)
        values = np.array([float(f"{value:.3g}") for value in rough]).clip(self.least, self.most)
        return values, self._weights[used] / self._weights.sum()


def _comparisons(condition: Condition, scope: Scope) -> Iterator[tuple[Comparison, Scope]]:
    if isinstance(condition, Comparison):
        yield condition, scope
    elif isinstance(condition, Quantifier):
        yield from _comparisons(condition.condition, Scope.GPU)
    elif isinstance(condition, Not):
        yield from _comparisons(condition.operand, scope)
    else:
        yield from _comparisons(condition.left, scope)
        yield from _comparisons(condition.right, scope)


def _unit(value: Value) -> Unit:
    if isinstance(value, OfJob | Peers | Aggregate):
        unit = _unit(value.value)
        return Unit.NUMBER if unit is Unit.FLAG and not isinstance(value, OfJob) else unit
    if isinstance(value, Read) or (isinstance(value, Window) and value.function in ("min", "max")):
        return value.signal.unit
    if isinstance(value, Window) and value.function == "avg":
        return Unit.RATIO if value.signal.unit is Unit.FLAG else value.signal.unit
    return Unit.NUMBER


class _Watch:
    """Samples one comparison, as a value against a constant. If both sides vary, it samples their difference."""

    def __init__(self, rule: Rule, comparison: Comparison, scope: Scope) -> None:
        self.rule, self.scope = rule, scope
        self.signals = {part.signal for part in inputs(comparison)}
        self.value, other, self.operator = comparison.left, comparison.right, str(comparison.operator)
        if not any(terms(self.value)):
            self.value, other, self.operator = other, self.value, _MIRRORED.get(self.operator, self.operator)
        self.threshold = 0.0
        if any(terms(other)):
            self.value = Arithmetic("-", self.value, other)
        else:
            self.threshold = constant_value(other)
        self._histogram = Histogram()
        self._samples, self._weight, self._beyond = 0, 0.0, 0.0

    def add(self, values: Floats, weight: float) -> None:
        values = values[np.isfinite(values)]
        if len(values):
            self._histogram.add(values, weight)
            self._samples += len(values)
            self._weight += weight * len(values)
            self._beyond += weight * int(np.count_nonzero(_HOLDS[self.operator](values, self.threshold)))

    def result(self) -> Threshold | None:
        if not self._samples:
            return None
        histogram = self._histogram
        values, shares = histogram.shares()
        places = np.searchsorted(shares.cumsum(), np.array(list(PERCENTILES.values())) - 1e-12)
        found = dict(zip(PERCENTILES, values[places.clip(max=len(values) - 1)].tolist(), strict=True))
        scale, edges = _edges(values, shares, self.threshold)
        beyond = shares * _HOLDS[self.operator](values, self.threshold)
        totals, held = (np.histogram(values, edges, weights=weights)[0].tolist() for weights in (shares, beyond))
        return Threshold(
            self.rule.name,
            str(self.value),
            self.operator,
            self.threshold,
            _unit(self.value),
            self._samples,
            self._beyond / self._weight,
            {"min": histogram.least, **found, "max": histogram.most},
            scale,
            [HistogramBin(*one) for one in zip(edges[:-1].tolist(), edges[1:].tolist(), totals, held, strict=True)],
        )


def _edges(values: Floats, shares: Floats, threshold: float) -> tuple[float | None, Floats]:
    """The bins' edges, which include the threshold. If most values would share a bin, they are logarithmic."""
    low, high = min(float(values[0]), threshold), max(float(values[-1]), threshold)
    if low == high:
        return None, np.linspace(low - 1, high + 1, BINS + 1)
    sizes, weights = np.abs(values[values != 0]), shares[values != 0]
    order = np.argsort(sizes)
    usual = float(sizes[order][np.searchsorted(weights[order].cumsum(), weights.sum() / 2)]) if len(sizes) else high
    usual = min(usual, abs(threshold) or usual)
    if usual > 0 and max(-low, high) > max(30 * usual, 1):
        scale = 10.0 ** math.floor(math.log10(usual) - 1)
        edges = np.sinh(np.linspace(math.asinh(low / scale), math.asinh(high / scale), BINS + 1)) * scale
        edges[0], edges[-1] = low, high
        return scale, edges
    if high - low <= 2 * BINS and np.array_equal(values, values.round()):
        return None, np.arange(math.floor(low) - 0.5, math.ceil(high) + 1)
    return None, np.linspace(low, high, BINS + 1)


class Distributions:
    """Owns a histogram for each comparison in the policy. `Replay` calls `sample` once `due` has passed."""

    def __init__(self, policy: Policy, interval: float, start: float) -> None:
        self._interval, self._start = interval, start
        self.due = start
        watches = (
            _Watch(rule, comparison, scope)
            for rule in policy.rules
            if rule.when
            for comparison, scope in dict.fromkeys(_comparisons(rule.when, rule.scope))
        )
        self._watches = [watch for watch in watches if watch.signals and math.isfinite(watch.threshold)]

    def sample(self, queries: Queries, unseen: set[Signal], now: float) -> None:
        interval = self._interval
        gap = interval * max(1, min(LONGEST_GAP, (now - self._start) / DENSE_SAMPLES) // interval)
        self.due = now + gap - interval / 2
        watches = [watch for watch in self._watches if unseen.isdisjoint(watch.signals)]
        values = queries.offline.fleet_values(((one.rule.name, one.scope, one.value) for one in watches), now)
        for watch, found in zip(watches, values, strict=True):
            watch.add(found, gap)

    def finish(self) -> list[Threshold]:
        return [found for watch in self._watches if (found := watch.result())]
