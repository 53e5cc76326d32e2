"""A replay's books: what each rule cost. They are touched only when a finding or a node's place changes."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from healthguard.core.core import Core
from healthguard.core.decision import Decision, Escalation
from healthguard.core.fleet.subjects import Node
from healthguard.core.incidents.findings import fault_of
from healthguard.core.incidents.incident import LIMIT
from healthguard.core.planner.node_plan import acting_findings
from healthguard.model.findings import Action, Finding, Severity
from healthguard.model.routes import Hours
from healthguard.tools.replay.result import Level, Limit, RuleScore, Spell, Totals

FLAP_WITHIN = 3600.0
MAX_LISTED = 50_000
MAX_LEVELS = 4000


def gpu_count(node: Node) -> int:
    """A node that listed no GPUs counts those that its events name."""
    return sum(gpu.record.listed for gpu in node.gpus) or len(node.gpus)


class Scores:
    def __init__(self, core: Core, night: Hours, start: float) -> None:
        self._core, self._night = core, night
        self.rules = {
            rule.name: RuleScore(rule.name, rule.severity, rule.action, rule.dry_run)
            for rule in core.engine.policy.rules
        }
        self._of_limit = RuleScore(LIMIT, Severity.PAGE, Action.NONE)
        self.findings: dict[str, Finding] = {}
        self.spells: list[Spell] = []
        self.omitted: Counter[str] = Counter()
        self.out: dict[Node, Spell] = {}
        self._open: set[str] = set()
        self._cleared: dict[str, float] = {}
        """By fault, the oldest first, for as long as opening again would be a flap."""
        self._kept_in: set[Node] = set()
        self._wanted_by: dict[Node, set[str]] = {}
        """The rules behind each node that is out or kept in."""
        self._wanting: Counter[str] = Counter()
        self._held: dict[Node, tuple[float, set[str]]] = {}
        """Since when each node has been out for just these rules."""
        self._seconds: defaultdict[str | None, defaultdict[Node, float]] = defaultdict(lambda: defaultdict(float))
        """Out, by rule; under None, for any."""
        self._refused: defaultdict[str | None, set[Node]] = defaultdict(set)
        self._level = Level(start, 0, 0, core.planner.limit)
        self._levels = [self._level]
        self._counted, self._over_limit, self._peak = start, 0.0, 0
        self._escalations: Counter[Severity] = Counter()

    def _count_escalation(self, escalation: Escalation, now: float) -> None:
        self._escalations[escalation.severity] += 1
        score = self.rules.get(escalation.rule, self._of_limit)
        if escalation.severity is Severity.PAGE:
            score.pages += 1
            score.night_pages += self._night.next_open(now) <= now
        else:
            score.tickets += 1

    def take(self, decision: Decision, now: float) -> None:
        for escalation in decision.escalations:
            self._count_escalation(escalation, now)
        limit = self._core.planner.limit
        if not decision.findings and not decision.action_changes and limit == self._level.limit:
            return
        self._count_time(now)
        fleet = self._core.engine.fleet
        changed: dict[Node | None, None] = {}
        for finding in decision.findings:
            self._note(finding)
            if finding.action.out:
                changed |= dict.fromkeys(map(fleet.find, [finding.node] if finding.node else finding.nodes))
        for move in decision.action_changes:
            node = fleet.nodes.get(move.key) or next((one for one in self._wanted_by if one.key == move.key), None)
            if node:
                changed[node] = None
                self._move(node, move.action.out, move.over_limit, now)
        for one in filter(None, changed):
            self._attribute(one, now)
        self._peak = max(self._peak, len(self.out))
        self._mark(Level(now, len(self.out), len(self._kept_in), limit))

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

    def _move(self, node: Node, out: bool, over_limit: bool, now: float) -> None:
        (self._kept_in.add if over_limit else self._kept_in.discard)(node)
        if out and node not in self.out:
            self.out[node] = Spell(node.name, now)
            if len(self.spells) < MAX_LISTED:
                self.spells.append(self.out[node])
            else:
                self.omitted["out"] += 1
        elif not out and node in self.out:
            self.out.pop(node).to = now

    def _attribute(self, node: Node, now: float) -> None:
        self._settle(node, now)
        self._wanting.subtract(self._wanted_by.pop(node, ()))
        if node not in self.out and node not in self._kept_in:
            return
        rules = self._wanted_by[node] = {finding.rule for finding in acting_findings(node) if finding.action.out}
        self._wanting.update(rules)
        if node in self.out:
            self._held[node] = now, rules
        else:
            for rule in (None, *rules):
                self._refused[rule].add(node)

    def _settle(self, node: Node, now: float) -> None:
        if node in self._held:
            since, rules = self._held.pop(node)
            for rule in (None, *rules):
                self._seconds[rule][node] += now - since

    def _count_time(self, now: float) -> None:
        hours, self._counted, level = (now - self._counted) / 3600, now, self._level
        if level.kept_in or level.out >= max(1, level.limit):
            self._of_limit.hours_at_limit += hours
            self._over_limit += hours * bool(level.kept_in)
            for rule in (+self._wanting).keys() & self.rules.keys():
                self.rules[rule].hours_at_limit += hours

    def _mark(self, level: Level) -> None:
        before, self._level = self._level, level
        if (before.out, before.kept_in, before.limit) == (level.out, level.kept_in, level.limit):
            return
        if self._levels[-1].time == level.time:
            self._levels.pop()
        self._levels.append(level)
        if len(self._levels) > MAX_LEVELS:
            self._levels = [*_thinned(self._levels[:-1]), level]

    def finish(self, now: float) -> tuple[Totals, Limit]:
        self._count_time(now)
        for node in list(self._held):
            self._attribute(node, now)
        for name, score in self.rules.items():
            score.nodes_out, score.gpu_hours_out = len(self._seconds[name]), self._gpu_hours(name)
            score.nodes_kept_in, score.hours_at_limit = len(self._refused[name]), round(score.hours_at_limit, 6)
        raised, own = self._escalations, self._of_limit
        hours = round(own.hours_at_limit, 6), round(self._over_limit, 6)
        return (
            Totals(raised[Severity.PAGE], raised[Severity.TICKET], self._gpu_hours(None), self._peak),
            Limit(self._level.limit, *hours, len(self._refused[None]), own.pages, own.night_pages, self._levels),
        )

    def _gpu_hours(self, rule: str | None) -> float:
        return round(sum(seconds * gpu_count(node) for node, seconds in self._seconds[rule].items()) / 3600, 6)


def _thinned(levels: list[Level]) -> Iterable[Level]:
    """The first of each short stretch of time, its peak and its last, so that no spike is lost."""
    start, width = levels[0].time, (levels[-1].time - levels[0].time) / (MAX_LEVELS // 6)
    stretches: defaultdict[int, list[Level]] = defaultdict(list)
    for level in levels:
        stretches[int((level.time - start) / width)].append(level)
    for stretch in stretches.values():
        peak = max(stretch, key=lambda level: level.out + level.kept_in)
        yield from {level.time: level for level in (stretch[0], peak, stretch[-1])}.values()
