"""One quantity of one node over time, with the thresholds that rules hold it against."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from healthguard.core.fleet.subjects import GpuSlot, Node, Subject, facts_of
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.traces import SCOPES, Quantity, RecentValues, measure, quantities
from healthguard.model.durations import format_duration
from healthguard.model.findings import weight
from healthguard.model.signals import Scope, Unit
from healthguard.policy.expressions import Comparison, Condition, Logic, Not, Number, Quantifier, Window, inputs

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
_NEGATED = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


class Choice(Struct):
    id: str
    """A GPU's signal or window by its name; the others as `node:NAME` and `port:NAME`."""
    unit: Unit
    help: str


class Threshold(Struct, frozen=True):
    rule: str
    operator: str
    value: float


class Line(Struct):
    label: str
    flagged: bool
    """It has an open finding."""
    values: list[float]
    """NaN, which is null in JSON, where it was unknown."""


class Plot(Struct):
    time: float
    choices: list[Choice]
    signal: Choice | None = None
    times: list[float] = []
    lines: list[Line] = []
    thresholds: list[Threshold] = []


def choice(quantity: Quantity) -> Choice:
    signal, unit = quantity.signal, quantity.signal.unit
    if isinstance(quantity, Window) and quantity.function in ("rate", "slope"):
        unit = Unit.NUMBER
    elif isinstance(quantity, Window) and quantity.function == "avg" and unit is Unit.FLAG:
        unit = Unit.RATIO
    over = f" ({quantity.function} over {format_duration(quantity.seconds)})" if isinstance(quantity, Window) else ""
    return Choice(
        str(quantity) if signal.scope is Scope.GPU else f"{signal.scope}:{quantity}", unit, signal.help + over
    )


def limits(condition: Condition, quantity: Quantity) -> Iterator[tuple[str, float]]:
    """Its comparisons with plain numbers. One inside arithmetic has no line to draw."""
    if isinstance(condition, Logic):
        yield from limits(condition.left, quantity)
        yield from limits(condition.right, quantity)
    elif isinstance(condition, Not):
        yield from ((_NEGATED[operator], value) for operator, value in limits(condition.operand, quantity))
    elif isinstance(condition, Quantifier):
        yield from limits(condition.condition, quantity)
    elif isinstance(condition, Comparison):
        if condition.left == quantity and isinstance(condition.right, Number):
            yield condition.operator, condition.right.value
        elif condition.right == quantity and isinstance(condition.left, Number):
            yield _MIRRORED[condition.operator], condition.left.value


def _telling(node: Node) -> Iterator[str]:
    """What the node's findings read, the lead finding first; then the usual readings."""
    for case in sorted(node.findings.values(), key=lambda case: weight(case.finding), reverse=True):
        read = list(inputs(case.rule.when)) if case.rule.when else []
        # In `allocated and util < 0.01`, the flag is only the guard.
        read.sort(key=lambda one: choice(one).unit is Unit.FLAG)
        yield from (choice(one).id for one in read)
    yield from ("temperature", "util")


def _label(subject: Subject) -> str:
    return subject.record.identity.label if isinstance(subject, GpuSlot) else subject.name


def plot(engine: RuleEngine, node: Node, trails: dict[Scope, RecentValues], wanted: str | None, now: float) -> Plot:
    """A quantity of which this node has no value gives way to the default."""
    offered: dict[str, Quantity] = {}
    for scope in (scope for scope in SCOPES if scope in trails):
        trail = trails[scope]
        for name, one in sorted(quantities(engine, scope, everything=True).items()):
            kept = name in trail.values and not np.isnan(trail.values[name]).all()
            if kept or not np.isnan(measure(engine, one, trail.rows, now)).all():
                offered[choice(one).id] = one
    choices = [choice(one) for one in offered.values()]
    quantity = next((offered[name] for name in (wanted, *_telling(node), *offered) if name in offered), None)
    if quantity is None:
        return Plot(now, choices)
    trail = trails[quantity.signal.scope]
    past = trail.values.get(str(quantity), np.full((len(trail.times), len(trail.rows)), np.nan))[: len(trail.times)]
    values = np.vstack([past, measure(engine, quantity, trail.rows, now)]).round(4)
    flagged = {case.subject for case in node.findings.values()}
    lines = [
        Line(_label(subject), subject in flagged, line)
        for subject, line in zip(trail.subjects, values.T.tolist(), strict=True)
        if not isinstance(subject, GpuSlot) or subject.record.listed
    ]
    facts = [facts_of(subject) for subject in trail.subjects]
    thresholds = [
        Threshold(rule.name, operator, value)
        for rule in engine.rules.values()
        for operator, value in (limits(rule.when, quantity) if rule.when else ())
        if any(map(rule.covers, facts))
    ]
    lines.sort(key=lambda line: (len(line.label), line.label))
    return Plot(now, choices, choice(quantity), [*trail.times, now], lines, list(dict.fromkeys(thresholds)))
