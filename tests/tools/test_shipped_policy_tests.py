from pathlib import Path

import pytest

from healthguard.config.policies import load_policy
from healthguard.tools.policy_test.output import as_text
from healthguard.tools.policy_test.run import run_tests

POLICIES = Path(__file__).parents[2] / "policies"


@pytest.fixture(scope="module")
def result():
    return run_tests([str(POLICIES)], require_coverage=True)


def test_they_pass(result):
    assert result.ok, "\n".join([*map(str, result.errors), *as_text(result)])


def test_every_rule_has_a_test_that_fires_and_a_near_miss(result):
    builtin = {one.rule for one in result.coverage if one.files == (str(POLICIES / "builtin.yaml"),)}
    assert builtin == {rule.name for rule in load_policy([]).rules}
    assert [one.rule for one in result.coverage if not (one.fires and one.quiet)] == []
