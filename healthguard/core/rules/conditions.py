"""The rules of one scope over its table: their windows, and their `for` and `clear` timers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from healthguard.core.fleet.table import Bools, Floats, Indexes, Rows, SignalTable, any_of, count_of, numbers_of
from healthguard.core.rules.logic import Reader, Truth, estimate, judge
from healthguard.core.rules.peers import PeerGroups
from healthguard.core.rules.search import search_for, where
from healthguard.core.rules.windows import ValueRange, WindowHistory, history_for
from healthguard.model.signals import DERIVED, Scope
from healthguard.model.timing import EPSILON, TimingOptions
from healthguard.policy.expressions import (
    Aggregate,
    Condition,
    Held,
    Peers,
    Quantifier,
    Read,
    Term,
    Value,
    Window,
    inputs,
    terms,
)
from healthguard.policy.rules import Rule

Values = dict[str, float | None]
Wary = Callable[[Window], bool]

SEEN_WITHIN = 60.0
"""A rule on a derived signal needs a reading from this close to the end of its `for`, or from later."""


class DueChange(NamedTuple):
    """A rule's finding for one row is due to open, with these values, or (with None) to clear."""

    rule: Rule
    row: int
    values: Values | None
    summary: str | None = None
    """The rule's summary with its placeholders filled, if it has any."""


class ConditionStatus(NamedTuple):
    """Where one rule's condition stands for one row."""

    holds: bool | None
    values: Values
    lacking: list[str]
    """The signals that have no fresh value."""
    filling: list[str]
    """The windows that are still mostly empty."""
    true_since: float | None
    false_since: float | None
    grace: float
    unconfirmed: bool
    """It also waits for a reading from near the end of its `for`."""


class RuleTimers:
    """One `when` rule's columns."""

    def __init__(self, table: SignalTable, rule: Rule) -> None:
        assert rule.when
        self.when, self.search = rule.when, search_for(rule.when)
        self.on_steps = any(isinstance(term, Peers | Aggregate | Quantifier) for term in terms(rule.when))
        """It reads whole groups of GPUs, which is too dear to do for each report."""
        self.own = {part.signal.name for part in inputs(rule.when) if part.signal.scope is table.scope}
        """The signals of the table's scope that the condition reads."""
        self.follow(rule)
        self.true_since = table.column()
        self.false_since = table.column()
        self.covered = table.column(False, np.bool_, lasting=True)
        self.clear_after = table.column(lasting=True)
        """NaN with no open finding; infinite when time alone does not clear it."""
        self.carried = table.column()
        """The `true_since` from before a restart, until the condition is known again."""
        self.carried_until = -np.inf
        self.counts_until = np.inf
        """A carried timer stands still from then on, as its last value would have gone stale."""
        self.vouch: Callable[[int], bool] = lambda row: False
        """Whether a row is still what its carried timer was about."""

    def follow(self, rule: Rule) -> None:
        """Takes a rule with the same condition."""
        self.rule = rule
        self.signals = list(dict.fromkeys((part.signal.scope, part.signal.name) for part in rule.reads))
        self.on_allocation = any(name == "allocated" for _, name in self.signals)

    def restart(self, rows: Rows) -> None:
        self.true_since.reset(rows)
        self.false_since.reset(rows)

    def drop_carried(self) -> None:
        self.carried.reset(slice(None))
        self.carried_until = -np.inf


class _Reader:
    """Reads each term once, for some rows of one scope. With `lasting`, as if the standing values lasted.

    A window that a restart emptied is unknown until it is whole again, if `wary` says so of it.
    """

    def __init__(
        self, conditions: "Conditions", rows: Rows, now: float, lasting: bool, wary: Wary | None = None
    ) -> None:
        self._conditions, self._rows, self._now, self._lasting, self._wary = conditions, rows, now, lasting, wary
        self._read: dict[str, ValueRange] = {}
        self.size = count_of(rows)
        self._tables: dict[Scope, _Reader] = {}

    def __call__(self, term: Term) -> ValueRange:
        if (reading := self._read.get(term.key)) is None:
            reading = self._read[term.key] = self._work_out(term)
        return reading

    def among(self, places: Indexes) -> "_Reader":
        return _Reader(self._conditions, numbers_of(self._rows)[places], self._now, self._lasting, self._wary)

    def _work_out(self, term: Term) -> ValueRange:
        assert not isinstance(term, Held)
        conditions, rows, now, lasting = self._conditions, self._rows, self._now, self._lasting
        if not isinstance(term, Read | Window):
            # If the standing values last, they outlast any grace.
            return conditions.groups.read(term, rows, self._elsewhere, np.inf if lasting else now)
        if isinstance(term, Window) and not lasting:
            history = conditions.histories[term]
            reading = history.read(rows, now)
            return reading.only(~history.refilling(rows, now)) if self._wary and self._wary(term) else reading
        values = conditions.table.series[term.signal.name].standing(rows, now)
        if isinstance(term, Window) and term.function in ("increase", "rate", "slope"):
            values = values * 0
        elif lasting and (term.signal.scope, term.signal.name) == (Scope.JOB, "age"):
            # A job whose state lasts grows older than any limit.
            return ValueRange(values + np.inf, values + np.inf, values)
        return ValueRange.exactly(values)

    def _elsewhere(self, scope: Scope, rows: Rows) -> Reader:
        """A slice is a whole table, whose readings are shared."""
        conditions = self._conditions.scopes[scope]
        conditions.table.flush()
        other = _Reader(conditions, rows, self._now, self._lasting, self._wary)
        if not isinstance(rows, slice):
            return other
        shared = conditions is self._conditions and isinstance(self._rows, slice)
        return self if shared else self._tables.setdefault(scope, other)


class Conditions:
    def __init__(
        self, table: SignalTable, timing: TimingOptions, groups: PeerGroups, scopes: Mapping[Scope, "Conditions"]
    ) -> None:
        self.table = table
        self.groups, self.scopes = groups, scopes
        self._timing = timing
        self.histories: dict[Window, WindowHistory] = {}
        self.timers: dict[str, RuleTimers] = {}
        self.rules: list[Rule] = []
        self._resumed = False

    def set_rules(self, rules: Iterable[Rule]) -> None:
        """Takes the rules of every scope. Windows and timers that they still need keep what they hold."""
        rules, scope = list(rules), self.table.scope
        self.rules = [rule for rule in rules if rule.scope is scope]
        needed = {part for rule in rules for part in rule.reads if part.signal.scope is scope}
        for window in self.histories.keys() - needed:
            self.histories.pop(window).close()
        for part in needed:
            self.table.track(part.signal)
            if isinstance(part, Window) and part not in self.histories:
                self.histories[part] = history_for(self.table, part, self._timing)
        old, self.timers = self.timers, {}
        for rule in self.rules:
            if not rule.events:
                kept = rule.name in old and old[rule.name].rule.when == rule.when
                self.timers[rule.name] = old.pop(rule.name) if kept else RuleTimers(self.table, rule)
                self.timers[rule.name].follow(rule)
        for timers in old.values():
            self.table.drop(timers.true_since, timers.false_since, timers.covered, timers.clear_after, timers.carried)

    @property
    def windows(self) -> Iterable[Window]:
        return self.histories.keys()

    def turn(self, step: int) -> None:
        for history in self.histories.values():
            history.turn(step)

    def resume(self) -> None:
        """The rows were known to the last controller, whose windows may have held a fault that is not over."""
        self._resumed = True
        for history in self.histories.values():
            history.mark_lost()

    def in_doubt(self, timers: RuleTimers, row: int, now: float) -> bool:
        """Whether the condition might be true, but for the windows that a restart emptied."""
        rows = np.array([row])
        own = (part for part in inputs(timers.when) if isinstance(part, Window) and part in self.histories)
        if not self._resumed or not any(self.histories[part].refilling(rows, now)[0] for part in own):
            return False
        return not judge(timers.when, _Reader(self, rows, now, False, _any_window)).false[0]

    def interrupt(self) -> None:
        """Restarts every timer, as an unknown verdict would."""
        for timers in self.timers.values():
            timers.restart(self.table.everything)

    def change_hands(self, row: int) -> None:
        """Restarts the wait of the rules on an allocation, so that no job inherits the idle time of the one before."""
        for timers in self.timers.values():
            if timers.on_allocation:
                timers.true_since.reset(row)
                timers.carried.reset(row)

    def sample(self, step: int, now: float) -> None:
        for history in self.histories.values():
            history.sample(step, now)

    def reader(self, rows: Rows, now: float, lasting: bool = False) -> "_Reader":
        return _Reader(self, rows, now, lasting)

    def run(self, rows: Rows, now: float) -> Iterator[DueChange]:
        """Moves the timers of these rows on. A slice is a step's whole table."""
        read = self.reader(rows, now)
        for timers in self.timers.values():
            if timers.on_steps and not isinstance(rows, slice):
                continue
            if self._has_data(timers, rows, now):
                yield from self._run(timers, read, rows, now)
            else:
                # Unknown for every row, so a rule whose signals nobody sends costs next to nothing.
                timers.restart(rows)

    def _has_data(self, timers: RuleTimers, rows: Rows, now: float) -> bool:
        for scope, name in timers.signals:
            table = self.scopes[scope].table
            if table.series[name].any_fresh(rows if table is self.table else table.everything, now):
                return True
        return False

    def _run(self, timers: RuleTimers, read: "_Reader", rows: Rows, now: float) -> Iterator[DueChange]:
        rule, when, true = timers.rule, timers.when, timers.search(read)
        if now <= timers.carried_until:
            self._take_up(timers, true, rows, now)
        if any_of(true):
            true = true & timers.covered.data[rows]
            timers.true_since.data[rows] = np.where(true, np.fmin(timers.true_since.data[rows], now), np.nan)
            due = np.isnan(timers.clear_after.data[rows]) & (now >= self._opens(timers, rows) - EPSILON)
            if any_of(due):
                summary, numbers = _summaries(rule, read, now - timers.true_since.data[rows]), numbers_of(rows)
                for place in np.flatnonzero(due):
                    yield DueChange(rule, int(numbers[place]), _values(when, read, place), summary(place))
        else:
            timers.true_since.reset(rows)
        if not timers.clear_after.used or not any_of(found := ~np.isnan(timers.clear_after.data[rows])):
            return
        false = found & ~true
        false = where(false, lambda some: judge(when, some).false, read) if any_of(false) else false
        if self._resumed and any_of(false) and any(isinstance(part, Window) for part in inputs(when)):
            false = where(false, lambda some: judge(when, some).false, _Reader(self, rows, now, False, _any_window))
        calm = np.where(false, np.fmin(timers.false_since.data[rows], now), np.nan)
        timers.false_since.data[rows] = calm
        for row in numbers_of(rows)[now - calm >= timers.clear_after.data[rows] - EPSILON].tolist():
            yield DueChange(rule, row, None)

    def _take_up(self, timers: RuleTimers, true: Bools, rows: Rows, now: float) -> None:
        """A carried timer runs on where the condition is true, and is dropped where it is false."""
        if not any_of(carried := ~np.isnan(timers.carried.data[rows])):
            return
        numbers, true = numbers_of(rows), carried & true & timers.covered.data[rows]
        same = [row for row in numbers[true].tolist() if timers.vouch(row)]
        timers.true_since.data[same] = timers.carried.data[same] + max(now - timers.counts_until, 0.0)
        false = where(carried, lambda some: judge(timers.when, some).false, _Reader(self, rows, now, False, _reads_low))
        timers.carried.data[numbers[true | false]] = np.nan

    def _opens(self, timers: RuleTimers, rows: Rows) -> Floats:
        """When each row's finding is due. NaN where no timer runs, or where it waits for another reading.

        A driver that is being unloaded shows too few GPUs or links, and then nothing. Such a last reading stands for
        longer than a `for`, and must not take out every node that is upgraded.
        """
        opens: Floats = np.maximum(timers.true_since.data[rows] + timers.rule.for_duration, self.table.grace.data[rows])
        if timers.own.isdisjoint(DERIVED[self.table.scope]):
            return opens
        seen = np.maximum.reduce([self.table.series[name].stamp.data[rows] for name in timers.own])
        return np.where(seen >= opens - SEEN_WITHIN, opens, np.nan)

    def look(self, condition: Condition, row: int, now: float) -> tuple[Truth, Values]:
        """One row's verdict now, with no effect on the timers."""
        self.table.flush()
        read = self.reader(np.array([row]), now)
        return judge(condition, read), _values(condition, read, 0)

    def summary(self, rule: Rule, row: int, now: float) -> str | None:
        """An event rule's summary for one row, if it has placeholders."""
        self.table.flush()
        return _summaries(rule, self.reader(np.array([row]), now), np.zeros(1))(0)

    def probe(self, rule: Rule, row: int, now: float) -> ConditionStatus:
        """For showing. It moves no timer."""
        assert rule.when
        verdict, values = self.look(rule.when, row, now)
        rows, parts = np.array([row]), list(dict.fromkeys(_shown(rule.when)))
        read, timers = self.reader(rows, now), self.timers.get(rule.name)
        stale = [part for part in parts if self._lacks(part, read, rows, now)]
        since = (timers.true_since.at(row), timers.false_since.at(row)) if timers else (np.nan, np.nan)
        true_since, false_since = (None if np.isnan(time) else float(time) for time in since)
        lacking = [part.signal.name if isinstance(part, Read | Window) else str(part) for part in stale]
        filling = [str(part) for part in parts if part not in stale and read(part).low[0] != read(part).high[0]]
        over_gpus = any(isinstance(term, Aggregate | Quantifier) for term in terms(rule.when))
        if over_gpus and not (verdict.true[0] or verdict.false[0] or lacking):
            lacking = ["verdict on one of its GPUs (no data, too little history, shared, in grace or in maintenance)"]
        return ConditionStatus(
            holds=True if verdict.true[0] else False if verdict.false[0] else None,
            values=values,
            lacking=list(dict.fromkeys(lacking)),
            filling=filling,
            true_since=true_since,
            false_since=false_since,
            grace=float(self.table.grace.data[row]),
            unconfirmed=bool(timers and true_since is not None and np.isnan(self._opens(timers, rows)[0])),
        )

    def _lacks(self, part: Term, read: Reader, rows: Indexes, now: float) -> bool:
        if isinstance(part, Read | Window):
            return not self.table.series[part.signal.name].fresh(rows, now)[0]
        return bool(np.isnan(read(part).seen[0]))

    def pending(self, rows: Indexes, now: float) -> Iterator[DueChange]:
        """The findings that would open if the standing values lasted."""
        read = self.reader(rows, now, lasting=True)
        for timers in self.timers.values():
            assert timers.rule.when
            if not (true := timers.search(read)).any():
                continue
            free = timers.covered.data[rows] & np.isnan(timers.clear_after.data[rows])
            held = np.fmax(now - timers.true_since.data[rows], timers.rule.for_duration)
            summary = _summaries(timers.rule, read, held)
            for place in np.flatnonzero(true & free):
                yield DueChange(timers.rule, int(rows[place]), _values(timers.rule.when, read, place), summary(place))

    def next_deadline(self) -> float:
        """When a running timer ends, if no verdict changes."""
        rows, earliest = self.table.everything, np.inf
        for timers in self.timers.values():
            if not timers.true_since.used and not timers.false_since.used:
                continue
            clear_after = timers.clear_after.data[rows]
            opens = self._opens(timers, rows)
            ends = np.where(np.isnan(clear_after), opens, timers.false_since.data[rows] + clear_after)
            earliest = np.fmin.reduce(ends, initial=earliest)
        return float(earliest)


def _any_window(window: Window) -> bool:
    return True


def _reads_low(window: Window) -> bool:
    """Half a window has about the mean of a whole one, but half of its growth."""
    return window.function == "increase"


def _shown(condition: Condition) -> Iterator[Term]:
    """The terms that tell why a condition holds. Over a job's GPUs, that is the median of each."""
    for term in terms(condition):
        if not isinstance(term, Quantifier) or term.function == "any":
            yield term
        if isinstance(term, Quantifier):
            yield from (Aggregate("median", one) for one in terms(term.condition) if not isinstance(one, Quantifier))


def _summaries(rule: Rule, read: Reader, held: Floats) -> Callable[[int | np.intp], str | None]:
    """Gives the summary for a place among the reader's rows. Each placeholder is worked out once for all of them."""

    def column(value: Value) -> Floats:
        if value not in columns:
            values = estimate(
                value, lambda term: ValueRange(held, held, held) if isinstance(term, Held) else read(term)
            )
            columns[value] = np.broadcast_to(values, held.shape)
        return columns[value]

    columns: dict[Value, Floats] = {}
    return lambda place: rule.template.fill(lambda value: float(column(value)[place])) if rule.template else None


def _values(condition: Condition, read: Reader, place: int | np.intp) -> Values:
    seen = {
        f"GPUs with {part.condition}" if isinstance(part, Quantifier) else str(part): float(read(part).seen[place])
        for part in _shown(condition)
    }
    return {name: value if np.isfinite(value) else None for name, value in seen.items()}
