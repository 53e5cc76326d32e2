"""What docs/policy-reference.md says of conditions, for one GPU and for groups of them, with lists and no buckets.

A value is a range (low, high), or None when unknown. A verdict is True, False or None.
"""

import itertools
import math
import operator
import statistics

from healthguard.model.signals import Unit
from healthguard.policy.expressions import Aggregate, Arithmetic, Comparison, Not, Number, Peers, Quantifier, Read

ANYTHING = (-math.inf, math.inf)
OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


class ReferenceGpu:
    def __init__(self, signals, interval, stale_after):
        self.signals, self.interval, self.stale_after = signals, interval, stale_after
        self.reports = {name: [] for name in signals}
        self.samples = {name: [] for name in signals}
        """For each step at which a value stood: the step's time, and that report's place in `reports`."""

    def report(self, now, values):
        for name, value in values.items():
            if value is not None and self.signals[name].accepts(value):
                self.reports[name].append((now, value))

    def stands(self, name, now):
        return bool(self.reports[name]) and now - self.reports[name][-1][0] < self.stale_after

    def step(self, now):
        for name, samples in self.samples.items():
            if self.stands(name, now):
                samples.append((now, len(self.reports[name]) - 1))

    def window(self, window, now, seconds=None):
        """`seconds` moves the far edge only."""
        name, length = window.signal.name, window.seconds
        if not self.stands(name, now):
            return None
        counter = window.signal.unit is Unit.COUNTER
        edge = now // self.interval * self.interval - (seconds or length) + (0 if counter else self.interval)
        reports = self.reports[name]
        samples = [(time, place) for time, place in self.samples[name] if time >= edge]
        seen = [place for _, place in samples] + [place for place, (time, _) in enumerate(reports) if time >= edge]
        if counter:
            return _growth(window.function, reports[min(seen) :], length, now) if seen else None
        steps, values = round(length / self.interval), [reports[place][1] for _, place in samples]
        full = 2 * len(values) >= steps
        least, most = (0, 1) if window.signal.unit in (Unit.RATIO, Unit.FLAG) else (-math.inf, math.inf)
        if window.function == "avg":
            if full:
                return (round(statistics.fmean(values), 9),) * 2
            return tuple(round((sum(values) + (steps - len(values)) * bound) / steps, 9) for bound in (least, most))
        if window.function == "slope":
            if not full or len(values) < 2:
                return None
            times = [time - now for time, _ in samples]
            return (round(statistics.linear_regression(times, values).slope, 9),) * 2
        if not seen:
            return None
        value = (max if window.function == "max" else min)(reports[place][1] for place in seen)
        return (value, value) if full else (value, most) if window.function == "max" else (least, value)

    def value(self, tree, now):
        if isinstance(tree, Number):
            return tree.value, tree.value
        if isinstance(tree, Read):
            return (self.reports[tree.signal.name][-1][1],) * 2 if self.stands(tree.signal.name, now) else None
        if not isinstance(tree, Arithmetic):
            return self.window(tree, now)
        left, right = self.value(tree.left, now), self.value(tree.right, now)
        if left is None or right is None or (tree.operator == "/" and right[0] <= 0 <= right[1]):
            return None
        results = [OPERATORS[tree.operator](one, other) for one in left for other in right]
        if tree.operator in "*/" and any(map(math.isnan, results)):
            return None
        results = [result for result in results if not math.isnan(result)]
        return min(results), max(results)

    def verdict(self, tree, now):
        if isinstance(tree, Not):
            inner = self.verdict(tree.operand, now)
            return None if inner is None else not inner
        if isinstance(tree, Comparison):
            left, right = self.value(tree.left, now), self.value(tree.right, now)
            if left is None or right is None:
                return None
            shared = [(max(left[0], right[0]),) * 2] if max(left[0], right[0]) <= min(left[1], right[1]) else []
            pairs = [(one, other) for one in left for other in right] + shared
            outcomes = {OPERATORS[tree.operator](*pair) for pair in pairs}
            return outcomes.pop() if len(outcomes) == 1 else None
        sides, deciding = (self.verdict(tree.left, now), self.verdict(tree.right, now)), tree.operator == "or"
        return deciding if deciding in sides else None if None in sides else not deciding


class ReferencePeer(ReferenceGpu):
    """A GPU among others. `fleet` lists them all."""

    def __init__(self, fleet, node, model, *arguments):
        super().__init__(*arguments)
        self.fleet, self.node, self.model, self.jobs = fleet, node, model, []
        fleet.append(self)

    def group(self, by):
        if by == "job":
            return (self.jobs[0], self.model) if len(self.jobs) == 1 else None
        return self.node if by == "node" else self.model

    def value(self, tree, now):
        if not isinstance(tree, Peers):
            return super().value(tree, now)
        group = self.group(tree.by)
        values = [one.value(tree.value, now) for one in self.fleet if group and one.group(tree.by) == group]
        known = [value for value in values if value not in (None, ANYTHING)]
        return tuple(map(statistics.median, zip(*known, strict=True))) if len(known) >= 3 else None


class ReferenceJob(ReferenceGpu):
    def __init__(self, fleet, name):
        self.gpus = [one for one in fleet if name in one.jobs]

    def value(self, tree, now):
        if not isinstance(tree, Aggregate):
            return super().value(tree, now)
        values = [one.value(tree.value, now) for one in self.gpus]
        if any(len(one.jobs) > 1 for one in self.gpus) or (None in values and tree.function != "median"):
            return None
        combine = {"mean": statistics.fmean, "sum": sum, "median": statistics.median}[tree.function]
        ends = tuple(map(combine, zip(*(value or ANYTHING for value in values), strict=True)))
        if tree.function == "median":
            return None if ends == ANYTHING else ends
        return tuple(round(end, 9) for end in ends)

    def verdict(self, tree, now):
        if not isinstance(tree, Quantifier):
            return super().verdict(tree, now)
        sides = [one.verdict(tree.condition, now) if len(one.jobs) == 1 else None for one in self.gpus]
        deciding = tree.function == "any"
        return deciding if deciding in sides else None if None in sides else not deciding


def _growth(function, reports, length, now):
    growth = sum(max(0, after - before) for (_, before), (_, after) in itertools.pairwise(reports))
    watched = min(now - reports[0][0], length)
    span, full = max(reports[-1][0] - reports[0][0], watched), 2 * watched >= length
    if function == "rate":
        value = round(growth / (span if full else length), 9)
    else:
        value = min(growth, math.ceil(growth * length / span)) if span > length else growth
    return value, value if full else math.inf


class ReferenceFinding:
    """`for` and `clear`."""

    def __init__(self, rule):
        self.rule, self.open, self.streak = rule, False, (None, 0.0)

    def judge(self, verdict, now):
        if verdict is not self.streak[0]:
            self.streak = verdict, now
        lasted = now - self.streak[1]
        if verdict is True and lasted >= self.rule.for_duration:
            self.open = True
        elif verdict is False and lasted >= self.rule.clear:
            self.open = False
