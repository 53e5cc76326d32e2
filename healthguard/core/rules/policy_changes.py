"""What a change of policy does to the open findings.

A rule or a file that is gone may only be in the middle of an edit or a deployment. So for `POLICY_WAIT` it releases
nothing. A finding whose rule is gone goes to its *heir*, a rule that finds the same fault, if there is one.
"""

import math
from dataclasses import replace

import msgspec
import numpy as np
from msgspec import Struct, field

from healthguard.catalogue import code_of, depends_on_text
from healthguard.core.changes import ChangeSet
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import ActiveFinding, Node, Subject, facts_of
from healthguard.core.rules.findings import FindingSet
from healthguard.core.rules.kept_events import judged_as
from healthguard.core.rules.late_judge import covers
from healthguard.core.rules.logic import judge
from healthguard.core.rules.windows import ValueRange
from healthguard.core.undo import Undoable, UndoDict
from healthguard.model.findings import SYSTEM_RULES, Action, Finding, Severity, Tally
from healthguard.model.records import RecordKind
from healthguard.model.report import Event
from healthguard.model.signals import Scope
from healthguard.model.timing import EPSILON
from healthguard.policy.expressions import Term
from healthguard.policy.rules import POLICY_WAIT, Clear, EventMatch, Policy, Rule

FILES_KEY = "policy files"
UNKNOWN_RULE = "the policy had no such rule when the mark was read"
RETRY_EVERY = 1.0

_Heir = tuple[Rule, Subject]


class PolicyFiles(Struct):
    """The files of the policy that last ran. With them, a restarted controller can tell that one is missing."""

    files: tuple[str, ...] = field(default=(), name="files")


def stand_in(name: str, scope: Scope, severity: Severity, action: Action) -> Rule:
    """A rule for a finding whose real rule is not known. It keeps the node out, and neither evicts nor repairs."""
    return _holding(
        Rule(name=name, scope=scope, severity=severity, action=action, summary=UNKNOWN_RULE, clear="repair")
    )


def stand_in_for(finding: Finding) -> Rule:
    rule = stand_in(finding.rule, finding.scope, finding.severity, finding.action)
    return replace(rule, dry_run=finding.dry_run, runbook=finding.runbook, clear=_lasting(finding) or "manual")


def _holding(rule: Rule) -> Rule:
    action = Action.CORDON if rule.action is Action.EVICT else rule.action
    return replace(rule, action=action, when=None, template=None, repair=(), end_job=None, stands_in=True)


def _lasting(finding: Finding) -> Clear | None:
    """`repair` or `manual`, if the finding was stored with that `clear`. Only its words for people say so."""
    if finding.repaired is not None or "reboot" in finding.clears:
        return "repair"
    return "manual" if "person" in finding.clears else None


class PolicyChanges(Undoable):
    """Owns the `PolicyFiles` record, and the findings that wait for their rule. Only `RuleEngine` calls it."""

    def __init__(self, fleet: Fleet, findings: FindingSet, policy: Policy, changes: ChangeSet) -> None:
        super().__init__(changes.undo)
        self._fleet, self._findings, self._changes = fleet, findings, changes
        stored = changes.stored.records.get(RecordKind.TIMER, {}).get(FILES_KEY, b"{}")
        self._files = msgspec.json.decode(stored, type=PolicyFiles).files
        self._policy, self._rules = policy, dict[str, Rule]()
        self._new_names = frozenset[str]()
        self._is_running = False
        self.file_awaited_until: float | None = None
        """While a file is missing: when the policy counts without it."""
        self._waiting = UndoDict[str, float](changes.undo)
        """By id: the findings that their rule no longer applies to, and when they clear unless an heir is found."""
        self._due = math.inf

    def awaits_file(self, policy: Policy, now: float) -> bool:
        """Whether the policy lacks a file of the last one, and has not lacked it for long. Ask before `set_policy`."""
        if policy.lacks(self._files):
            if self.file_awaited_until is None:
                self.file_awaited_until = now + POLICY_WAIT
            if now < self.file_awaited_until - EPSILON:
                return True
        elif self.file_awaited_until is not None:
            self.file_awaited_until = None
        if policy.files != self._files and max(len(policy.files), len(self._files)) > 1:
            self._changes.put(RecordKind.TIMER, FILES_KEY, PolicyFiles(policy.files))
        self._files = policy.files
        return False

    def set_policy(self, policy: Policy, now: float) -> None:
        rules = {rule.name: rule for rule in policy.rules}
        self._new_names = frozenset(rules.keys() - self._rules.keys() if self._rules else ())
        self._policy, self._rules = policy, rules
        for active in self._findings:
            self._follow(active, now)
        if self.file_awaited_until is not None and now >= self.file_awaited_until - EPSILON:
            self.file_awaited_until = None
        self._settle(now)

    def restored(self, active: ActiveFinding, now: float) -> None:
        """The finding was opened again, from the database or a mark. At a restart, heirs are chosen in `resume`."""
        if active.finding.rule in SYSTEM_RULES:
            self._findings.set_rule(active, active.rule)
        self._follow(active, now)
        if self._is_running and active.finding.id in self._waiting:
            self._settle(now)

    def resume(self, now: float) -> None:
        """All stored findings are open again."""
        self._is_running = True
        self._settle(now)

    def next_deadline(self) -> float:
        return min(self._due, math.inf if self.file_awaited_until is None else self.file_awaited_until)

    def advance(self, now: float) -> list[Node]:
        """Returns the nodes whose findings have cleared or gone to an heir."""
        return self._settle(now) if now >= self._due - EPSILON else []

    def _follow(self, active: ActiveFinding, now: float) -> None:
        finding, rule = active.finding, self._rules.get(active.rule.name)
        if finding.rule in SYSTEM_RULES:
            return
        if rule and not self._objection(rule, active):
            if self._is_incomplete(now) and _is_weaker(rule, finding):
                self._findings.set_rule(active, replace(stand_in_for(finding), events=rule.events))
            else:
                self._findings.set_rule(active, rule)
            self._waiting.pop(finding.id, None)
            return
        until = self._waiting[finding.id] = min(self._waits_until(active, now), self._waiting.get(finding.id, math.inf))
        self._due = min(self._due, until, now)

    def _is_incomplete(self, now: float) -> bool:
        return self.file_awaited_until is not None and now < self.file_awaited_until - EPSILON

    def _waits_until(self, active: ActiveFinding, now: float) -> float:
        finding = active.finding
        # Nothing says what a finding from a mark was about, so no heir can be found. It waits for a repair.
        has_evidence = finding.evidence.events or finding.evidence.condition
        is_unexplained = active.rule.summary == UNKNOWN_RULE and finding.action.out and not has_evidence
        if is_unexplained and (UNKNOWN_RULE in finding.summary or finding.rule not in self._policy.disabled):
            return math.inf
        if self.file_awaited_until is not None:
            return self.file_awaited_until
        return now if finding.rule in self._rules or finding.rule in self._policy.disabled else now + POLICY_WAIT

    def _objection(self, rule: Rule, active: ActiveFinding) -> str | None:
        """Why a rule no longer applies to its own finding, if that is so."""
        old, tallies = active.rule, active.finding.evidence.events
        other_type = bool(rule.events) != bool(old.events) and not old.stands_in
        fits_scope = rule.scope is active.subject.scope or (rule.events and isinstance(active.subject, Node))
        if other_type or not fits_scope or (tallies and not rule.events):
            return "its rule was removed"
        if (rule.match, rule.exclude) != (old.match, old.exclude) and _is_left_out(rule, active):
            return "its rule no longer covers it"
        if tallies and not any(self._may_match(rule, tally) for tally in tallies):
            return "its rule no longer matches its events"
        return None

    def _may_match(self, rule: Rule, tally: Tally) -> bool:
        """A tally's text may be cut short, so a class that depends on the text is not known for sure."""
        event = _event(tally)
        unsure = depends_on_text(tally.kind, tally.code) and code_of(event) not in self._policy.moved
        return self._policy.matches(rule, event) or bool(unsure and rule.events and rule.events.classes)

    def _settle(self, now: float) -> list[Node]:
        nodes, due = [], math.inf
        for finding_id, until in list(self._waiting.items()):
            active = self._findings.by_id.get(finding_id)
            if active is None or active.finding.cleared is not None or self._is_taken_over(active):
                del self._waiting[finding_id]
                continue
            heir, is_unsure = self._heir(active, now, is_last_chance=now >= until - EPSILON)
            if heir:
                self._findings.rename(active, *heir)
            elif is_unsure or now < until - EPSILON:
                self._hold(active)
                due = min(due, now + RETRY_EVERY if is_unsure else until)
                continue
            else:
                rule = self._rules.get(active.rule.name)
                self._findings.withdraw(active, now, (rule and self._objection(rule, active)) or "its rule was removed")
            del self._waiting[finding_id]
            nodes += active.nodes
        self._due = due
        return nodes

    def _is_taken_over(self, active: ActiveFinding) -> bool:
        """A new event can give a finding from a mark its real rule."""
        return self._rules.get(active.rule.name) is active.rule

    def _hold(self, active: ActiveFinding) -> None:
        if active.rule.stands_in and active.finding.action is active.rule.action:
            return
        # At a restart, the finding has the terms of the last policy, and its rule those of the present one.
        rule = _holding(active.rule) if self._is_running and self.file_awaited_until is None else None
        self._findings.set_rule(active, rule or stand_in_for(active.finding))

    def _heir(self, active: ActiveFinding, now: float, is_last_chance: bool) -> tuple[_Heir | None, bool]:
        """The strongest rule that finds the same fault, and whether that is unknown until a scheduler has been read."""
        finding, heirs, is_unsure = active.finding, [], False
        teams = tuple(job.team for job in finding.evidence.jobs if job.team)
        for rule in self._policy.rules:
            subject = active.subject if rule.scope is active.subject.scope else None
            subject = subject or (judged_as(rule, active.subject) if rule.events else None)
            if subject is None or self._findings.get(rule.name, subject) or not self._finds(rule, active):
                continue
            # A weaker heir must keep the node out. One that clears by time waits, in case the old rule comes back.
            is_enough = is_last_chance or (isinstance(rule.clear, str) and not self._is_incomplete(now))
            if _is_weaker(rule, finding) and not (is_enough and rule.action.out and not rule.dry_run):
                continue
            covered = covers(self._fleet, rule, subject, teams)
            is_unsure |= covered is None
            if covered:
                heirs.append((rule, subject))
        best = max(heirs, key=lambda one: (not one[0].dry_run, one[0].action.rank, one[0].severity.rank), default=None)
        return best, is_unsure

    def _finds(self, rule: Rule, active: ActiveFinding) -> bool:
        """Whether the rule would have opened this finding too, by the finding's evidence."""
        old, evidence = active.rule, active.finding.evidence
        same_condition = rule.when_text == (evidence.condition or "") or rule.when_text == old.when_text != ""
        if rule.events:
            if rule.when and not same_condition:
                return False
            same_events = rule.events == old.events and not evidence.events
            return same_events or self._reaches_count(rule, rule.events, active)
        if evidence.events or old.events or not rule.when:
            return False
        if rule.for_duration > old.for_duration and old.when_text and rule.name not in self._new_names:
            return False
        return same_condition or bool(judge(rule.when, lambda term: _recorded(active.finding, term)).true[0])

    def _reaches_count(self, rule: Rule, wanted: EventMatch, active: ActiveFinding) -> bool:
        finding, old = active.finding, active.rule.events
        tallies = [tally for tally in finding.evidence.events if self._policy.matches(rule, _event(tally))]
        if not tallies or (old and old.distinct != wanted.distinct):
            return False
        if wanted.count == 1 or wanted == old:
            return True
        # Without the old rule, only the summary tells that the finding was opened by a count such as this one.
        what = {None: "times", "nodes": "nodes", "jobs": "jobs"}[wanted.distinct]
        return old is None and finding.count >= wanted.count and f" {what} within " in finding.summary


def _event(tally: Tally) -> Event:
    return Event(tally.kind, code=tally.code, text=tally.text)


def _recorded(finding: Finding, term: Term) -> ValueRange:
    value = finding.evidence.values.get(str(term))
    return ValueRange.exactly(np.array([math.nan if value is None else value]))


def _is_weaker(rule: Rule, finding: Finding) -> bool:
    """Whether the rule would return the finding's node, or end its message, sooner."""
    if finding.dry_run:
        return False
    acts_less = rule.action.rank < min(finding.action.rank, Action.CORDON.rank)
    clears_sooner = _lasting(finding) is not None and not isinstance(rule.clear, str)
    return rule.dry_run or acts_less or clears_sooner or rule.severity.rank < finding.severity.rank


def _is_left_out(rule: Rule, active: ActiveFinding) -> bool:
    """Whether the rule is known not to cover the finding's subject. After a restart, some facts are not known yet."""
    selectors = [selector for selector in (rule.match, rule.exclude) if selector]
    facts, listed = facts_of(active.subject), all(node.facts for node in active.nodes)
    unknown = any(s.team or (s.model and not facts.models) or (s.needs_scheduler and not listed) for s in selectors)
    return bool(facts.node) and not unknown and not rule.covers(facts)
