import pytest

from healthguard.catalogue import code_of
from healthguard.config.policies import lint, load_policy
from healthguard.model.findings import Action
from healthguard.model.report import Event
from healthguard.policy.expressions import inputs

POLICY = load_policy(["builtin"])


def test_it_lints_without_a_warning():
    result = lint(["builtin"])
    assert (result.errors, result.warnings, result.rules) == ([], [], len(POLICY.rules))


@pytest.mark.parametrize("rule", POLICY.rules, ids=lambda rule: rule.name)
def test_each_rule_explains_itself_and_spares_running_work(rule):
    assert rule.summary and rule.runbook and rule.rationale
    assert rule.action is not Action.EVICT
    assert not rule.when or "throttle_power_cap" not in {read.signal.name for read in inputs(rule.when)}


@pytest.mark.parametrize(
    ("codes", "outcome"),
    [
        ((48, 62, 79, 95, 119), {("page", "cordon")}),
        ((63, 92), {("ticket", "none")}),
        ((999,), {("ticket", "none")}),
        ((13, 31, 43, 94), {("info", "none")}),
        ((45,), set()),
    ],
)
def test_all_that_any_number_of_an_xid_from_one_job_can_cause(codes, outcome):
    for event in (Event(code=code) for code in codes):
        matching = [
            rule
            for rule in POLICY.rules
            if rule.events and (POLICY.classify(event) in rule.events.classes or code_of(event) in rule.events.codes)
        ]
        assert {(one.severity, one.action) for one in matching if one.events.distinct != "jobs"} == outcome, event.code


def test_a_burst_leaves_the_storm_window_before_the_wait_ends():
    [storm] = [rule for rule in POLICY.rules if rule.name == "correctable-ecc-storm"]
    [window] = inputs(storm.when)
    assert window.seconds + 90 <= storm.for_duration < 300
