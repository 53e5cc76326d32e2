"""A drill's results as text."""

from collections.abc import Iterator

from healthguard.features.drill.schema import Drill, DrillTest
from healthguard.model.text import plural, utc
from healthguard.terminal.printing import wrap

_UNSENT = {
    "no_route": "NO ROUTE: nobody is told",
    "info": "info: nobody is told",
    "dry_run": "dry run: nobody is told",
    "not_covered": "the rule does not cover this node",
}


def lines(record: Drill) -> Iterator[str]:
    on = f", as {record.node}" if record.node else ""
    yield wrap(f"Drill {record.id} of {record.cluster} by {record.who}{on}, {utc(record.started)} UTC", "", 0)
    yield ""
    width = min(32, max((len(rule.rule) for rule in record.rules), default=0))
    for rule in record.rules:
        lead = f"{'ok' if rule.ok else 'FAIL':<4}  {rule.rule:<{width}}  {rule.severity:<6}  "
        for text in [_test(test) for test in rule.tests] or [_UNSENT[rule.verdict]]:
            yield wrap(text, lead)
            lead = " " * len(lead)
    yield ""
    if any(test.some_nodes for rule in record.rules for test in rule.tests):
        yield "* Only for some nodes or teams. --node shows what one node's faults reach."
    failed = sum(not rule.ok for rule in record.rules)
    reached = sum(any(test.outcome == "delivered" for test in rule.tests) for rule in record.rules)
    counts = f"{reached} of {plural(len(record.rules), 'rule')} reached someone"
    yield f"FAILED for {plural(failed, 'rule')}; {counts}." if failed else f"Passed: {counts}."


def _test(test: DrillTest) -> str:
    if test.outcome == "outside_hours":
        text = "outside its hours" + (f", until {utc(test.opens)[:-3]} UTC" if test.opens else "")
    elif test.outcome == "delivered":
        text = "delivered" + (f", NOT RESOLVED: {test.resolve_error}" if test.resolve_error else "")
    else:
        text = f"{test.outcome.upper()}: {test.error}"
    return f"{test.channel}{'*' if test.some_nodes else ''}: {text}"
