"""Plans a drill: each rule's test message, and the notifiers that the real routes give it.

The core never sees a test's finding, and no real incident has its key. So a drill changes no node and no incident.
"""

import math
from dataclasses import replace

from healthguard.core.core import Core
from healthguard.core.options import Mode
from healthguard.core.queries.values import NodeSnapshot
from healthguard.features.drill.schema import Drill, DrilledRule, DrillOutcome, DrillRequest, DrillTest, RuleVerdict
from healthguard.model.errors import UserError, did_you_mean
from healthguard.model.findings import Evidence, Finding, Severity
from healthguard.model.messages import Message
from healthguard.model.selector import Facts
from healthguard.model.text import one_line
from healthguard.policy.rules import Rule

NO_NODE = "healthguard-drill"
MARK = "TEST (drill)"
MAX_OPEN = 3600.0
MAX_GAP = 60.0


def plan(
    core: Core, request: DrillRequest, node: NodeSnapshot | None, drill_id: str, who: str, now: float
) -> tuple[Drill, dict[str, Message]]:
    """Returns the drill, without results so far, and each test's message by its key. Raises UserError."""
    if core.options.planner.mode is Mode.OBSERVE:
        raise UserError(
            "in mode observe (or with --dry-run) nothing reaches a notifier; a drill needs mode notify or enforce"
        )
    if not 0 <= request.seconds <= MAX_OPEN or not 0 <= request.gap <= MAX_GAP:
        raise UserError("a drill's tests stay open for at most 1h, and its gap is at most 1m")
    cluster, name = core.options.planner.cluster, node.name if node else None
    drill = Drill(id=drill_id, cluster=cluster, who=one_line(who, 64) or "unknown", node=name, started=now, rules=[])
    messages, link = {}, core.options.incidents.link([name] if name else [])
    for rule in [_rule(core, one) for one in dict.fromkeys(request.rules)] or core.queries.policy.rules:
        message = _message(drill, rule, link)
        record = DrilledRule(rule=rule.name, severity=rule.severity, verdict=RuleVerdict.ROUTED, key=message.key)
        facts = node.facts if node else None
        if rule.dry_run or rule.severity is Severity.INFO:
            record.verdict = RuleVerdict.DRY_RUN if rule.dry_run else RuleVerdict.INFO
        elif facts and not rule.covers(facts):
            record.verdict = RuleVerdict.NOT_COVERED
        else:
            record.tests = _tests(core, message.findings[0], facts, now)
            record.verdict = RuleVerdict.ROUTED if record.tests else RuleVerdict.NO_ROUTE
        drill.rules.append(record)
        messages[message.key] = message
    return drill, messages


def conclude(drill: Drill, now: float) -> None:
    for record in drill.rules:
        outcomes = {test.outcome for test in record.tests}
        # A ticket is meant to wait for working hours. A page that waits has reached nobody.
        reached = DrillOutcome.DELIVERED in outcomes or (bool(outcomes) and record.severity is Severity.TICKET)
        no_errors = outcomes <= {DrillOutcome.DELIVERED, DrillOutcome.OUTSIDE_HOURS} and not any(
            t.resolve_error for t in record.tests
        )
        record.ok = (reached and no_errors) or record.verdict not in (RuleVerdict.ROUTED, RuleVerdict.NO_ROUTE)
    drill.finished, drill.ok = now, all(record.ok for record in drill.rules)


def _rule(core: Core, name: str) -> Rule:
    if rule := core.queries.rule(name):
        return rule
    name = one_line(name, 100)
    hint = did_you_mean(name, [rule.name for rule in core.queries.policy.rules])
    raise UserError(f"no rule is called '{name}'{hint}")


def _tests(core: Core, finding: Finding, facts: Facts | None, now: float) -> list[DrillTest]:
    routes = core.options.routes
    if facts:
        channels = core.queries.routes_for(finding, facts)
    else:
        channels = [
            channel
            for channel, route in sorted(routes.items())
            if finding.severity in route.severities
            and replace(route, match=None, exclude=None).covers(finding.rule, Facts(NO_NODE))
        ]
    tests = []
    for channel in channels:
        route = routes[channel]
        test = DrillTest(
            channel=channel, outcome=DrillOutcome.PENDING, some_nodes=not facts and bool(route.match or route.exclude)
        )
        if (opens := route.next_open(now)) > now:
            test.outcome, test.opens = DrillOutcome.OUTSIDE_HOURS, opens if opens < math.inf else None
        tests.append(test)
    return tests


def _message(drill: Drill, rule: Rule, link: str | None) -> Message:
    node = drill.node or NO_NODE
    what = f"{rule.name}{f' on {node}' if drill.node else ''}. Nothing is wrong; {drill.who} is testing this route."
    finding = Finding(
        id=f"drill-{drill.id}-{rule.name}",
        rule=rule.name,
        scope=rule.scope,
        subject=NO_NODE,
        node=node,
        severity=rule.severity,
        action=rule.action,
        opened=drill.started,
        last_seen=drill.started,
        summary=one_line(f"{MARK}: {rule.summary or rule.name}"),
        evidence=Evidence(condition=rule.when_text or None),
        runbook=f"Nothing, as this is a test. For a real one: {rule.runbook}" if rule.runbook else "",
        clears="by itself, when the drill ends",
    )
    # A real incident's key ends in a hexadecimal id, so it cannot be equal to this one.
    finding.incident = f"{drill.cluster}-{finding.id}"
    return Message(
        key=finding.incident,
        cluster=drill.cluster,
        status="firing",
        severity=rule.severity,
        summary=one_line(f"{MARK} [{drill.cluster}] {what}", 600),
        nodes=[node],
        findings=[finding],
        actions={node: "not touched: this is a drill"},
        link=link,
        test=True,
        time=drill.started,
    )
