"""Lint says what a change that narrows a rule and strengthens it really does, and the way that it names works."""

import pytest

from healthguard.config.policies import lint, load_policy
from healthguard.core.inputs import PolicyChanged
from healthguard.model.findings import Action
from healthguard.model.report import Event, Gpu, Job, Report
from tests.remediation.rig import Site

SPARES_SERVING = "{name: fatal-xid, action: evict, exclude: {team: serving}}"


@pytest.fixture
def write(tmp_path):
    def write(*rules):
        """Each rule is in a file of its own."""
        paths = [tmp_path / f"{number}.yaml" for number in range(len(rules))]
        for path, rule in zip(paths, rules, strict=True):
            path.write_text(f"rules: [{rule}]")
        return ["builtin", *map(str, paths)]

    return write


def said(entries):
    result = lint(entries)
    assert not result.errors
    return [warning.cause for warning in result.warnings]


def recommended(entries):
    [advice] = [cause for cause in said(entries) if "add a second rule" in cause]
    return advice.partition("under another name: ")[2]


def fault_on(entries, index):
    """GPU 0 runs a server, and GPU 1 a batch job."""
    site = Site()
    site.apply(PolicyChanged(load_policy(entries)))
    site.agents["gpu1"].down, site.cluster.work["gpu1"] = True, ["server", "train"]
    jobs = [Job("server", team="serving"), Job("train", team="batch")]
    gpus = [Gpu(uuid=f"GPU-{'gpu1' if n == 0 else n}", index=n, jobs=[job]) for n, job in enumerate(jobs)]
    site.wait(20)
    site.apply(Report("gpu1", "boot-1", gpus=gpus, events=[Event(code=79, index=index)]))
    site.wait(20, step=5)
    return site


def test_lint_says_that_an_excluded_fault_opens_nothing_and_a_neighbours_evicts_the_excluded_team(write):
    entries = write(SPARES_SERVING)
    for words in ("{team: serving} opens no finding", "stays in service", "neighbouring GPU also evicts"):
        assert words in " ".join(said(entries))
        assert words in " ".join(said(entries[1:]))
        assert words in " ".join(warning.cause for warning in load_policy(entries).warnings)
    assert not fault_on(entries, 0).findings()
    assert "server" in fault_on(entries, 1).cluster.evicted


@pytest.mark.parametrize(("index", "evicted"), [(0, []), (1, ["train"])])
def test_the_way_that_lint_names_cordons_for_every_fault_and_spares_the_team(write, index, evicted):
    entries = write(recommended(write(SPARES_SERVING)))
    assert said(entries) == []
    site = fault_on(entries, index)
    assert site.cluster["gpu1"].action is Action.CORDON and site.cluster.evicted == evicted and site.opened() == 1


@pytest.mark.parametrize(
    "changes",
    [
        ["{name: fatal-xid, action: evict, match: {labels: {pool: [a, 'b*']}}}"],
        ["{name: fatal-xid, repair: true, exclude: {nodes: 'gpu[1-4]'}}"],
        ["{name: fatal-xid, action: evict, xid: [79, 'sxid:20034']}"],
        ["{name: fatal-xid, action: evict, count: 2, within: 90m}"],
        ["{name: fatal-xid, action: evict, when: not allocated}"],
        ["{name: gpu-lost, action: evict, for: 10m}"],
        ["{name: degrading-xid, severity: page, match: {model: '*H100*'}}"],
        ["{name: fatal-xid, action: evict}", "{name: fatal-xid, match: {partition: batch}}"],
        ["{name: mine, xid: 92, severity: ticket}", "{name: mine, action: cordon, match: {feature: ib}}"],
    ],
)
def test_any_change_that_narrows_and_strengthens_gets_a_second_rule_that_lints_clean(write, changes):
    second = recommended(write(*changes))
    assert said(write(second)) == []


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ("action: evict, match: {team: batch}", "teams other than batch; add 'target: gpu'"),
        ("action: evict, scope: node, match: {team: batch}", "ends all work on the node"),
        ("action: cordon, exclude: {team: serving}", "closes its whole node"),
        ("action: evict, scope: node, exclude: {team: serving}", None),
        ("match: {team: batch}", None),
    ],
)
def test_a_team_selector_with_an_action_on_the_whole_node_is_a_warning(write, terms, words):
    warnings = said(write(f"{{name: mine, xid: 79, severity: page, {terms}}}"))
    assert [words in warning for warning in warnings] == ([True] if words else [])
