"""Warns of a counter for the GPU's whole life where the rules expect one that starts again when the driver loads."""

import re
from collections.abc import Iterator

from healthguard.adapters.sources.prometheus import PrometheusSettings
from healthguard.config.settings import Config
from healthguard.model.checkup import DoctorProblem, Level
from healthguard.model.signals import Scope
from healthguard.model.text import one_line
from healthguard.policy.expressions import Read, inputs
from healthguard.policy.rules import Policy
from healthguard.tools.doctor.counters import fields_for

_SINCE_LOAD = ("ecc_uncorrectable", "ecc_correctable", "remap_pending", "reset_required", "repair_pending")
"""The signals that a reset or a reboot sets back to zero."""
_LIFETIME = re.compile(
    r"(?:^|[_:])(?:agg|aggregate|lifetime)(?:$|[_:])|correctable_remapped_rows|remapped_rows_(?:un)?correctable"
    r"|row_remap_(?:un)?correctable|retired_(?:pages_)?(?:[sd]be|single|double)",
    re.IGNORECASE,
)
_NO_METRIC = re.compile(r"\{(?![^{}]*__name__)[^{}]*\}|#.*")
_GROWTH = re.compile(r"\b(?:increase|i?rate|i?delta|changes|deriv)\s*\(|\boffset\b|-\s*min_over_time\b")


def _lifetime_metric(query: str) -> str | None:
    """None also for a query that takes the counter's growth."""
    text = _NO_METRIC.sub("", query)
    return None if _GROWTH.search(text) else next(filter(_LIFETIME.search, re.findall(r"[\w:]+", text)), None)


def check_lifetime_counters(config: Config, policy: Policy) -> Iterator[DoctorProblem]:
    """A site's own signal counts too, if a rule takes a node out on its value and waits for a repair to clear it."""
    mapped = list(config.metrics.items())
    for source in PrometheusSettings.among(config.file.sources):
        mapped += [(query.query, query.signal) for query in source.queries]
    for query, signal in mapped:
        if not (metric := _lifetime_metric(query)):
            continue
        rules = [rule for rule in policy.rules if rule.when and any(_reads(one, signal) for one in inputs(rule.when))]
        if signal in _SINCE_LOAD:
            summary = f"{signal} starts again when the driver loads, but comes from the lifetime counter"
            fix = " or ".join([*(f"use {field}," for field in fields_for(signal)[:1]), "give it a signal of its own"])
        elif rules := [rule for rule in rules if rule.action.out and rule.clear == "repair"]:
            summary = f"a rule waits for a repair to lower {signal}, which comes from the lifetime counter"
            fix = f"use the volatile counter, or judge the growth, as in increase({signal}[1h])"
        else:
            continue
        summary += f" {one_line(metric, 100)}: an old error counts as a fault, and no repair clears it"
        yield DoctorProblem(Level.WARNING, "signals.lifetime", summary, fix, rules=tuple(rule.name for rule in rules))


def _reads(term: object, signal: str) -> bool:
    """Whether the term is the signal's present value, and not a window over it."""
    return isinstance(term, Read) and (term.signal.scope, term.signal.name) == (Scope.GPU, signal)
