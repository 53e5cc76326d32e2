"""Says why each rule has no finding on a node. Subjects with the same answer share one entry."""

from healthguard.core.queries import Queries
from healthguard.core.queries.values import SubjectInfo
from healthguard.features.explain.schema import IdleReason, IdleRule
from healthguard.model.signals import Scope
from healthguard.model.text import format_elapsed, one_line
from healthguard.policy.expressions import inputs
from healthguard.policy.rules import Rule


def label(subject: SubjectInfo) -> str:
    if subject.scope is Scope.NODE:
        return "the node"
    return one_line(subject.label if subject.scope is Scope.GPU else f"{subject.scope} {subject.name}")


def idle_rules(queries: Queries, key: str, now: float) -> list[IdleRule]:
    """The rules that are nearest to opening a finding come first."""
    subjects, in_maintenance = queries.subjects(key), queries.node(key, now).in_maintenance
    node, has_gpus = subjects[0], any(one.scope is Scope.GPU for one in subjects)
    found: dict[tuple[str, str], IdleRule] = {}
    for rule in queries.policy.rules:
        # An event that names no GPU is counted for the node, even by a rule about GPUs.
        counted = queries.event_count(rule, node, now)
        judged = [one for one in subjects if one.scope is rule.scope or (one is node and counted)]
        entries = [_idle(queries, rule, one, in_maintenance, now) for one in judged if not queries.is_open(rule, one)]
        if not judged and rule.when and rule.scope is Scope.GPU and not has_gpus:
            entries = [_lacking(rule, node, list(dict.fromkeys(part.signal.name for part in inputs(rule.when))))]
        for entry in filter(None, entries):
            if (first := found.setdefault((rule.name, entry.text), entry)) is not entry:
                first.subjects += entry.subjects
    return sorted(found.values(), key=lambda entry: (list(IdleReason).index(entry.reason), -entry.action.rank))


def _entry(rule: Rule, subject: SubjectInfo, reason: IdleReason, text: str) -> IdleRule:
    return IdleRule(
        rule=rule.name,
        reason=reason,
        subjects=[label(subject)],
        text=text + ("; it is a dry run" if rule.dry_run else ""),
        severity=rule.severity,
        action=rule.action,
        condition=rule.when_text,
    )


def _lacking(rule: Rule, subject: SubjectInfo, signals: list[str]) -> IdleRule:
    text = f"no fresh {', '.join(signals)}" if signals else "its values give no number, as in a division by zero"
    entry = _entry(rule, subject, IdleReason.NO_DATA, text)
    entry.signals = signals
    return entry


def _idle(queries: Queries, rule: Rule, subject: SubjectInfo, in_maintenance: bool, now: float) -> IdleRule | None:
    if (rule.match or rule.exclude) and not rule.covers(facts := queries.facts(subject)):
        unmatched = rule.match and not rule.match.covers(facts)
        text = "its `match` does not fit" if unmatched else "its `exclude` leaves it out"
        return _entry(rule, subject, IdleReason.NOT_COVERED, text)
    if rule.events and (count := queries.event_count(rule, subject, now)):
        within = format_elapsed(rule.events.within or 0)
        text = f"{count} of the {rule.events.count} events that it needs within {within}"
        return _entry(rule, subject, IdleReason.COUNTING, text)
    if not rule.when or subject.scope is not rule.scope:
        return None
    state = queries.condition(rule, subject, now)
    if state.holds is None and (state.lacking or not state.filling):
        return _lacking(rule, subject, state.lacking)
    if state.holds is None:
        entry = _entry(rule, subject, IdleReason.FILLING, f"too little history yet for {', '.join(state.filling)}")
        entry.signals = state.filling
        return entry
    if not state.holds or rule.events:
        return None
    since = now if state.true_since is None else state.true_since
    due: float | None = max(since + rule.for_duration, state.grace, now)
    reason, text = IdleReason.WAITING, f"true for {format_elapsed(now - since)}"
    if not subject.scope.spans_nodes and in_maintenance:
        due, text = None, f"{text}, but nothing opens during maintenance"
    elif state.grace > max(now, since + rule.for_duration):
        reason = IdleReason.GRACE
        text += f", but the grace after a boot, reset or driver reload has {format_elapsed(state.grace - now)} left"
    elif since + rule.for_duration > now:
        left = format_elapsed(since + rule.for_duration - now)
        text += f" of the {format_elapsed(rule.for_duration)} that it needs; {left} left"
    else:
        text += "; it waits for another reading" if state.unconfirmed else "; it opens at the next step"
    entry = _entry(rule, subject, reason, text)
    entry.values, entry.due = state.values, due
    return entry
