"""The `for` and `clear` timers of one `when` rule, for all rows of its table."""

from collections.abc import Callable, Iterator

import numpy as np

from healthguard.core.fleet.table import Rows, SignalTable
from healthguard.core.rules.search import search_for
from healthguard.policy.expressions import (
    Aggregate,
    Condition,
    Default,
    Peers,
    Quantifier,
    Read,
    Value,
    Window,
    inputs,
    terms,
)
from healthguard.policy.rules import Rule


class RuleTimers:
    """The columns of one `when` rule: for each row, since when the condition has been true, or false."""

    def __init__(self, table: SignalTable, rule: Rule) -> None:
        assert rule.when
        self.when, self.search = rule.when, search_for(rule.when)
        self.reads_groups = any(isinstance(term, Peers | Aggregate | Quantifier) for term in terms(rule.when))
        """Whether it reads whole groups of GPUs. That is too slow for each report, so it runs once an interval."""
        reads = list(inputs(rule.when, optional=True))
        self.windows = [part for part in reads if isinstance(part, Window)]
        self.own = {part.signal.name for part in reads if part.signal.scope is table.scope}
        """The signals of the table's scope that the condition reads."""
        self.direct = {term.signal.name for term in _direct(rule.when)}
        """Those that it reads without a window."""
        self.set_rule(rule)
        self.true_since = table.column()
        self.false_since = table.column()
        self.covered = table.column(False, np.bool_, keep_on_wipe=True)
        """Whether the rule's `match` and `exclude` select the row."""
        self.clear_after = table.column(keep_on_wipe=True)
        """`FindingSet` sets this. It is NaN without an open finding, and infinite if time alone does not clear it."""
        self.carried = table.column()
        """The `true_since` from before a restart. It is kept here until the condition is known again."""
        self.carried_until = -np.inf
        self.counts_until = np.inf
        """After this time a carried timer stops counting, because its last value would have gone stale."""
        self.is_same_subject: Callable[[int], bool] = lambda row: False
        """Whether a row is still in the boot, and has the job, that its carried timer was for."""

    def set_rule(self, rule: Rule) -> None:
        """Takes a new version of the rule, which has the same condition."""
        self.rule = rule
        self.signals = list(dict.fromkeys((part.signal.scope, part.signal.name) for part in rule.reads))
        self.on_allocation = any(name == "allocated" for _, name in self.signals)

    def restart(self, rows: Rows) -> None:
        self.true_since.reset(rows)
        self.false_since.reset(rows)

    def drop_carried(self) -> None:
        self.carried.reset(slice(None))
        self.carried_until = -np.inf


def _direct(tree: Condition | Value) -> Iterator[Read]:
    for term in terms(tree):
        if isinstance(term, Default):
            yield from (*_direct(term.value), *_direct(term.fallback))
        elif isinstance(term, Read):
            yield term
