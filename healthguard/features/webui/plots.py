"""A plot of one quantity of one node, with the thresholds that rules compare it with."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from healthguard.core.queries import Queries
from healthguard.core.queries.values import OpenFinding
from healthguard.features.webui.recent_series import SCOPES, Quantity, RecentValues, quantities
from healthguard.model.findings import weight
from healthguard.model.signals import Scope, Unit
from healthguard.model.text import format_duration
from healthguard.policy.expressions import Comparison, Condition, Logic, Not, Number, Quantifier, Window, inputs

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
_NEGATED = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


class PlotChoice(Struct):
    id: str
    """The name of a GPU's signal or window. Other scopes have a prefix: `node:NAME`, `port:NAME`."""
    unit: Unit
    help: str


class PlotThreshold(Struct, frozen=True):
    rule: str
    operator: str
    value: float


class PlotLine(Struct):
    label: str
    flagged: bool
    """Whether the subject has an open finding."""
    values: list[float]
    """NaN, which is null in JSON, where it was unknown."""


class Plot(Struct):
    time: float
    choices: list[PlotChoice]
    signal: PlotChoice | None = None
    times: list[float] = []
    lines: list[PlotLine] = []
    thresholds: list[PlotThreshold] = []


def choice(quantity: Quantity) -> PlotChoice:
    signal, unit = quantity.signal, quantity.signal.unit
    if isinstance(quantity, Window) and quantity.function in ("rate", "slope"):
        unit = Unit.NUMBER
    elif isinstance(quantity, Window) and quantity.function == "avg" and unit is Unit.FLAG:
        unit = Unit.RATIO
    over = f" ({quantity.function} over {format_duration(quantity.seconds)})" if isinstance(quantity, Window) else ""
    return PlotChoice(
        str(quantity) if signal.scope is Scope.GPU else f"{signal.scope}:{quantity}", unit, signal.help + over
    )


def limits(condition: Condition, quantity: Quantity) -> Iterator[tuple[str, float]]:
    """The condition's comparisons of a quantity with plain numbers. A quantity inside arithmetic gives no line."""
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


def _defaults(findings: list[OpenFinding]) -> Iterator[str]:
    """The quantities to show unless one is asked for: those that the findings read, and then the usual signals."""
    for one in sorted(findings, key=lambda one: weight(one.finding), reverse=True):
        read = list(inputs(one.rule.when)) if one.rule.when else []
        # Flags go last. In `allocated and util < 0.01`, the interesting one is `util`.
        read.sort(key=lambda quantity: choice(quantity).unit is Unit.FLAG)
        yield from (choice(quantity).id for quantity in read)
    yield from ("temperature", "util")


def plot(queries: Queries, key: str, samples: dict[Scope, RecentValues], wanted: str | None, now: float) -> Plot:
    """If the node has no value of the wanted quantity, a default is shown."""
    offered: dict[str, Quantity] = {}
    for scope in (scope for scope in SCOPES if scope in samples):
        recent = samples[scope]
        for name, one in sorted(quantities(queries, scope, everything=True).items()):
            kept = name in recent.values and not np.isnan(recent.values[name]).all()
            if kept or not np.isnan(queries.columns.measure(one, recent.rows, now)).all():
                offered[choice(one).id] = one
    choices, findings = [choice(one) for one in offered.values()], queries.findings(key)
    quantity = next((offered[name] for name in (wanted, *_defaults(findings), *offered) if name in offered), None)
    if quantity is None:
        return Plot(now, choices)
    recent = samples[quantity.signal.scope]
    past = recent.values.get(str(quantity), np.full((len(recent.times), len(recent.rows)), np.nan))
    values = np.vstack([past[: len(recent.times)], queries.columns.measure(quantity, recent.rows, now)]).round(4)
    subjects = [subject for subject in queries.subjects(key) if subject.scope is quantity.signal.scope]
    flagged = {one.subject for one in findings}
    lines = [
        PlotLine(subject.label, subject in flagged, line)
        for subject, line in zip(subjects, values.T.tolist(), strict=True)
        if subject.listed
    ]
    facts = [queries.facts(subject) for subject in subjects]
    thresholds = [
        PlotThreshold(rule.name, operator, value)
        for rule in queries.policy.rules
        for operator, value in (limits(rule.when, quantity) if rule.when else ())
        if any(map(rule.covers, facts))
    ]
    lines.sort(key=lambda line: (len(line.label), line.label))
    return Plot(now, choices, choice(quantity), [*recent.times, now], lines, list(dict.fromkeys(thresholds)))
