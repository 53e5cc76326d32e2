"""Counts what each rule cost in a replay. It does work only when a finding or a node's action changes."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from healthguard.core.decision import ActionChange, Decision, Escalation
from healthguard.core.queries import Queries
from healthguard.core.queries.offline import LIMIT, fault_of
from healthguard.model.findings import Action, Finding, Severity
from healthguard.model.routes import Hours
from healthguard.tools.replay.result import LimitSample, LimitScore, OutPeriod, ReplayTotals, RuleScore

FLAP_WITHIN = 3600.0
MAX_LISTED = 50_000
MAX_LEVELS = 4000


class Scores:
    """Owns a replay's findings, times out and counts. `Replay` gives it each decision. Nodes go by their keys."""

    def __init__(self, queries: Queries, night: Hours, start: float, set_apart: set[str]) -> None:
        self._night = night
        self.rules = {
            rule.name: RuleScore(rule.name, rule.severity, rule.action, rule.dry_run, set_apart=rule.name in set_apart)
            for rule in queries.policy.rules
        }
        self._of_limit = RuleScore(LIMIT, Severity.PAGE, Action.NONE)
        self.findings: dict[str, Finding] = {}
        self.out_periods: list[OutPeriod] = []
        self.omitted: Counter[str] = Counter()
        self.out: dict[str, OutPeriod] = {}
        self._open: set[str] = set()
        self._cleared: dict[str, float] = {}
        """When each fault last cleared, the oldest first. It is kept while a new finding would count as a flap."""
        self._kept_in: set[str] = set()
        self._wanted_by: dict[str, set[str]] = {}
        """For each node that is out, or that the limit keeps in service, the rules that want it out."""
        self._wanting: Counter[str] = Counter()
        self._out_since: dict[str, tuple[float, set[str]]] = {}
        """Since when each node has been out for just these rules."""
        self._seconds: defaultdict[str | None, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        """How long each node was out, by rule. The key None has the time for all rules together."""
        self._kept_in_by: defaultdict[str | None, set[str]] = defaultdict(set)
        self._level = LimitSample(start, 0, 0, queries.offline.max_out)
        self._levels = [self._level]
        self._counted, self._over_limit, self._peak = start, 0.0, 0
        self._escalations: Counter[Severity] = Counter()

    def _count_escalation(self, escalation: Escalation, now: float) -> None:
        score = self.rules.get(escalation.rule, self._of_limit)
        self._escalations[escalation.severity] += not score.set_apart
        if escalation.severity is Severity.PAGE:
            score.pages += 1
            score.night_pages += self._night.next_open(now) <= now
        else:
            score.tickets += 1

    def take(self, queries: Queries, decision: Decision, now: float) -> None:
        for escalation in decision.escalations:
            self._count_escalation(escalation, now)
        limit = queries.offline.max_out
        if not decision.findings and not decision.action_changes and limit == self._level.limit:
            return
        self._count_time(now)
        changed: dict[str | None, None] = {}
        for finding in decision.findings:
            self._note(finding)
            if finding.action.out:
                changed |= dict.fromkeys(map(queries.node_key, [finding.node] if finding.node else finding.nodes))
        for change in decision.action_changes:
            changed[change.key] = None
            self._change_action(change, now)
        for one in filter(None, changed):
            self._attribute_to_rules(queries, one, now)
        self._peak = max(self._peak, len(self.out))
        self._add_level(LimitSample(now, len(self.out), len(self._kept_in), limit))

    def _note(self, finding: Finding) -> None:
        fault = fault_of(finding)
        if finding.id not in self._open:
            self._open.add(finding.id)
            if score := self.rules.get(finding.rule):
                score.findings += 1
                score.flaps += fault in self._cleared and finding.opened - self._cleared[fault] <= FLAP_WITHIN
            if len(self.findings) < MAX_LISTED:
                self.findings[finding.id] = finding
            else:
                self.omitted["findings"] += 1
        elif finding.id in self.findings:
            self.findings[finding.id] = finding
        if finding.cleared is not None:
            self._open.discard(finding.id)
            self._cleared.pop(fault, None)
            self._cleared[fault] = finding.cleared
            while self._cleared[oldest := next(iter(self._cleared))] < finding.cleared - FLAP_WITHIN:
                del self._cleared[oldest]

    def _change_action(self, change: ActionChange, now: float) -> None:
        node, out = change.key, change.action.out
        (self._kept_in.add if change.over_limit else self._kept_in.discard)(node)
        if out and node not in self.out:
            self.out[node] = OutPeriod(change.node, now)
            if len(self.out_periods) < MAX_LISTED:
                self.out_periods.append(self.out[node])
            else:
                self.omitted["out"] += 1
        elif not out and node in self.out:
            self.out.pop(node).to = now

    def _attribute_to_rules(self, queries: Queries, node: str, now: float) -> None:
        self._count_time_out(node, now)
        self._wanting.subtract(self._wanted_by.pop(node, ()))
        if node not in self.out and node not in self._kept_in:
            return
        rules = self._wanted_by[node] = queries.offline.rules_wanting_out(node)
        self._wanting.update(rules)
        if node in self.out:
            self._out_since[node] = now, rules
        else:
            for rule in (None, *rules):
                self._kept_in_by[rule].add(node)

    def _count_time_out(self, node: str, now: float) -> None:
        if node in self._out_since:
            since, rules = self._out_since.pop(node)
            for rule in (None, *rules):
                self._seconds[rule][node] += now - since

    def _count_time(self, now: float) -> None:
        hours, self._counted, level = (now - self._counted) / 3600, now, self._level
        if level.kept_in or level.out >= max(1, level.limit):
            self._of_limit.hours_at_limit += hours
            self._over_limit += hours * bool(level.kept_in)
            for rule in (+self._wanting).keys() & self.rules.keys():
                self.rules[rule].hours_at_limit += hours

    def _add_level(self, level: LimitSample) -> None:
        before, self._level = self._level, level
        if (before.out, before.kept_in, before.limit) == (level.out, level.kept_in, level.limit):
            return
        if self._levels[-1].time == level.time:
            self._levels.pop()
        self._levels.append(level)
        if len(self._levels) > MAX_LEVELS:
            self._levels = [*_thinned(self._levels[:-1]), level]

    def finish(self, queries: Queries, now: float) -> tuple[ReplayTotals, LimitScore]:
        self._count_time(now)
        for node in list(self._out_since):
            self._attribute_to_rules(queries, node, now)
        for name, score in self.rules.items():
            score.nodes_out, score.gpu_hours_out = len(self._seconds[name]), self._gpu_hours(queries, name)
            score.nodes_kept_in, score.hours_at_limit = len(self._kept_in_by[name]), round(score.hours_at_limit, 6)
        raised, own = self._escalations, self._of_limit
        hours = round(own.hours_at_limit, 6), round(self._over_limit, 6)
        return (
            ReplayTotals(raised[Severity.PAGE], raised[Severity.TICKET], self._gpu_hours(queries, None), self._peak),
            LimitScore(
                self._level.limit, *hours, len(self._kept_in_by[None]), own.pages, own.night_pages, self._levels
            ),
        )

    def _gpu_hours(self, queries: Queries, rule: str | None) -> float:
        gpu_seconds = (seconds * queries.offline.gpu_count(node) for node, seconds in self._seconds[rule].items())
        return round(sum(gpu_seconds) / 3600, 6)


def _thinned(levels: list[LimitSample]) -> Iterable[LimitSample]:
    """Keeps the first, the highest and the last level of each short period, so that no spike is lost."""
    start, width = levels[0].time, (levels[-1].time - levels[0].time) / (MAX_LEVELS // 6)
    periods: defaultdict[int, list[LimitSample]] = defaultdict(list)
    for level in levels:
        periods[int((level.time - start) / width)].append(level)
    for period in periods.values():
        peak = max(period, key=lambda level: level.out + level.kept_in)
        yield from {level.time: level for level in (period[0], peak, period[-1])}.values()
