import pytest
from hypothesis import given
from hypothesis import strategies as st

from healthguard.model.errors import InputError
from healthguard.model.signals import Registry, Scope
from healthguard.policy.conditions import compile_condition
from healthguard.policy.grammar import ExpressionError
from healthguard.policy.summaries import compile_summary
from tests.rules.rig import policy


@pytest.mark.parametrize(
    ("scope", "text"),
    [
        ("gpu", "avg(sm_clock[5m]) < 0.8 * median(avg(sm_clock[5m]) by job) and rate(job.steps[5m]) > 0"),
        ("gpu", "power / power_limit < median(power / (power_limit - 1) by model)"),
        ("job", "all(util > 0.9 and not (standby or lost)) and sum(util) > 80 and gpus > 1"),
        ("job", "any(power < median(power by node) and job.age > 60)"),
    ],
)
def test_a_tree_prints_as_it_is_read(scope, text):
    tree = compile_condition(text, Scope(scope), Registry())
    assert compile_condition(str(tree), Scope(scope), Registry()) == tree


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("when: 'median(util by job) > 80'", "for 80% write 0.8"),
        ("scope: job, when: 'mean(util) > 80'", "for 80% write 0.8"),
        ("scope: job, when: 'all(util > 80)'", "for 80% write 0.8"),
        ("when: 'median(util by rack) > 0'", "by job, node or model"),
        ("when: 'median(util) by job > 0'", "go inside the parentheses"),
        ("when: 'median(util) > 0'", "or a group"),
        ("when: 'sum(util by job) > 0'", "only median takes 'by'"),
        ("when: 'median(median(util by job) by node) > 0'", "inside another"),
        ("when: 'median(1 by job) > util'", "reads a GPU's signal"),
        ("when: 'all(lost)'", "needs 'scope: job'"),
        ("when: 'job.gpu > 1'", "did you mean 'gpus'"),
        ("when: 'age > 1'", "write job.age"),
        ("when: 'held > 1'", "only for a summary"),
        ("scope: node, when: 'job.age > 1'", "needs 'scope: gpu'"),
        ("scope: job, when: 'median(util by job) > 0'", "write median(VALUE)"),
        ("scope: job, when: 'all(any(lost))'", "cannot be used inside all"),
        ("scope: job, when: 'all(util)'", "not a condition"),
        ("scope: job, when: 'all()'", "needs an argument"),
        ("scope: job, when: 'all(age > 1)'", "write job.age"),
        ("scope: job, when: 'all(lost) > 0'", "cannot be used as a number"),
        ("scope: job, when: 'util > 0.5'", "median around it"),
        ("xid: 13, distinct: nodes, count: 2, within: 1h", "needs the scope job"),
        ("xid: 13, distinct: jobs", "'count' of 2 or more"),
        ("when: lost, distinct: jobs", "needs 'xid'"),
        ("when: lost, summary: '{utl}'", "did you mean 'util'"),
        ("when: lost, summary: '{util | procent}'", "did you mean 'percent'"),
        ("when: lost, summary: 'a { b'", "no partner"),
        ("when: lost, summary: '{}'", "no value"),
        ("scope: node, when: silent, summary: '{throttle_reason}'", "needs the scope gpu"),
    ],
)
def test_a_mistake_is_named(rule, cause):
    with pytest.raises(InputError) as raised:
        policy(rule)
    assert cause in str(raised.value)


def test_a_summary_reads_without_a_subject():
    (rule,) = policy("when: lost, summary: '{{x}} at {util | percent} for {held | duration}'").rules
    assert rule.summary == "{x} at N% for some time"


@given(st.lists(st.sampled_from(["{", "}", "|", "util", "held", "hours", "median(", " by job)", "/", "0", " "])))
def test_any_summary_is_refused_or_can_be_filled(pieces):
    try:
        template = compile_summary("".join(pieces), Scope.GPU, Registry())
    except ExpressionError as error:
        assert error.errors
    else:
        assert "nan" not in template.fill(lambda value: float("nan"))
