"""Why each rule has no finding on a node. Subjects for which the answer is the same share an entry."""

from healthguard.core.fleet.fleet import parts_of
from healthguard.core.fleet.subjects import GpuSlot, JobSlot, Node, Subject, facts_of
from healthguard.core.rules.engine import RuleEngine
from healthguard.model.durations import format_duration
from healthguard.model.explanation import IdleRule, Standing
from healthguard.model.signals import Scope
from healthguard.model.text import one_line
from healthguard.policy.expressions import inputs
from healthguard.policy.rules import Rule


def span(seconds: float) -> str:
    return format_duration(max(0, round(seconds)))


def label(subject: Subject) -> str:
    if isinstance(subject, GpuSlot):
        return one_line(subject.record.identity.label)
    return "the node" if isinstance(subject, Node) else one_line(f"{subject.scope} {subject.name}")


def idle_rules(engine: RuleEngine, node: Node, now: float) -> list[IdleRule]:
    """Those nearest to a finding first."""
    jobs = dict.fromkeys(engine.fleet.jobs.get(job.id) for gpu in node.gpus for job in gpu.jobs or ())
    subjects = [*parts_of(node), *filter(None, jobs)]
    found: dict[tuple[str, str], IdleRule] = {}
    for rule in engine.rules.values():
        # An event without an address is counted against the node.
        judged = [one for one in subjects if one.scope is rule.scope or (one is node and _counted(rule, node, now))]
        entries = [_idle(engine, rule, one, now) for one in judged if not engine.findings.get(rule.name, one)]
        if not judged and rule.when and rule.scope is Scope.GPU and not node.gpus:
            entries = [_lacking(rule, node, list(dict.fromkeys(part.signal.name for part in inputs(rule.when))))]
        for entry in filter(None, entries):
            if (first := found.setdefault((rule.name, entry.text), entry)) is not entry:
                first.subjects += entry.subjects
    return sorted(found.values(), key=lambda entry: (list(Standing).index(entry.standing), -entry.action.rank))


def _entry(rule: Rule, subject: Subject, standing: Standing, text: str) -> IdleRule:
    return IdleRule(
        rule=rule.name,
        standing=standing,
        subjects=[label(subject)],
        text=text + ("; it is a dry run" if rule.dry_run else ""),
        severity=rule.severity,
        action=rule.action,
        condition=rule.when_text,
    )


def _lacking(rule: Rule, subject: Subject, signals: list[str]) -> IdleRule:
    text = f"no fresh {', '.join(signals)}" if signals else "its values give no number, as in a division by zero"
    entry = _entry(rule, subject, Standing.NO_DATA, text)
    entry.signals = signals
    return entry


def _counted(rule: Rule, subject: Subject, now: float) -> int:
    if not rule.events or not rule.events.within or not isinstance(subject, Node | GpuSlot):
        return 0
    return sum(count for time, count in subject.record.counting.get(rule.name, ()) if now - time <= rule.events.within)


def _idle(engine: RuleEngine, rule: Rule, subject: Subject, now: float) -> IdleRule | None:
    if not rule.covers(facts := facts_of(subject)):
        unmatched = rule.match and not rule.match.covers(facts)
        text = "its `match` does not fit" if unmatched else "its `exclude` leaves it out"
        return _entry(rule, subject, Standing.NOT_COVERED, text)
    if rule.events and (count := _counted(rule, subject, now)):
        text = f"{count} of the {rule.events.count} events that it needs within {span(rule.events.within or 0)}"
        return _entry(rule, subject, Standing.COUNTING, text)
    if not rule.when or subject.scope is not rule.scope:
        return None
    probe = engine.fleet.conditions[rule.scope].probe(rule, subject.row, now)
    if probe.holds is None and (probe.lacking or not probe.filling):
        return _lacking(rule, subject, probe.lacking)
    if probe.holds is None:
        entry = _entry(rule, subject, Standing.FILLING, f"too little history yet for {', '.join(probe.filling)}")
        entry.signals = probe.filling
        return entry
    if not probe.holds or rule.events:
        return None
    since = now if probe.true_since is None else probe.true_since
    due: float | None = max(since + rule.for_duration, probe.grace, now)
    standing, text = Standing.WAITING, f"true for {span(now - since)}"
    if not isinstance(subject, JobSlot) and subject.node.in_maintenance:
        due, text = None, f"{text}, but nothing opens during maintenance"
    elif probe.grace > max(now, since + rule.for_duration):
        standing = Standing.GRACE
        text += f", but the grace after a boot, reset or driver reload has {span(probe.grace - now)} left"
    elif since + rule.for_duration > now:
        text += f" of the {span(rule.for_duration)} that it needs; {span(since + rule.for_duration - now)} left"
    else:
        text += "; it waits for another reading" if probe.unconfirmed else "; it opens at the next step"
    entry = _entry(rule, subject, standing, text)
    entry.values, entry.due = probe.values, due
    return entry
