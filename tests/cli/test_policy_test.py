import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from ruamel.yaml import YAML

from healthguard.tools.policy_test import sections
from healthguard.yamlconf.coercion import fields_of

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "policy-tests.md").read_text()
EXAMPLE = re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1]
POLICY = """\
version: 1
rules:
  - {name: hot, when: temperature > 90, for: 2m, clear: 1m, severity: page, action: cordon}
  - {name: warm, when: "avg(power[10m]) > 500", severity: info}
  - {name: often, xid: [13], count: 3, within: 1h, severity: ticket}
  - {name: fatal, xid: [fatal], severity: page, action: cordon, match: {labels: {pool: train}, partition: big}}
"""
HOT = "nodes: [{gpus: [{signals: {temperature: 95}}]}]"


def suite(*lines, head=""):
    """Without a head, the first of the lines is line 4."""
    return f"version: 1\n{head}tests:\n  - name: one\n" + "".join(f"    {line}\n" for line in lines)


@pytest.fixture
def run(cli, write):
    def run(*lines, options=(), head="", policy=POLICY):
        write("site.yaml", policy)
        write("site.test.yaml", suite(*lines, head=head))
        return cli("policy", "test", ".", *options)

    return run


def test_the_manuals_example_passes_and_fails_as_shown(cli, write):
    assert cli("policy", "test", write("heat.test.yaml", EXAMPLE)).code == 0
    failed = cli("policy", "test", write("heat.test.yaml", EXAMPLE.replace("1x20m", "1x5m")))
    assert (failed.code, "'quiet'" in failed.out) == (1, False)
    assert re.search(r"```text\n(heat.test.yaml.*?)```", MANUAL, re.DOTALL)[1] in failed.out


def test_the_manual_names_every_key():
    models = [one for one in vars(sections).values() if getattr(one, "__module__", "") == sections.__name__]
    keys = {key for model in models if hasattr(model, "model_fields") for key in fields_of(model)}
    assert len(keys) > 50
    assert [key for key in keys if not re.search(f"`{key}[`:]", MANUAL)] == []


def test_the_schema_takes_the_shipped_tests_and_refuses_a_typo(cli):
    validator = jsonschema.Draft202012Validator(cli("policy", "schema", "--tests").json)
    for path in (ROOT / "policies").glob("[kl]*.test.yaml"):
        validator.validate(YAML(typ="safe").load(path))
    assert not validator.is_valid(YAML(typ="safe").load(EXAMPLE.replace("quiet", "quite")))


@pytest.mark.parametrize(
    ("given", "expected", "words"),
    [
        (HOT, "at: 1m, findings: [{rule: hot}]", ["true for 1m of the 2m", "temperature = 95"]),
        (HOT.replace("95", "89"), "at: 3m, findings: [{rule: hot}]", ["temperature > 90 is false: temperature = 89"]),
        (HOT.replace("95", "89"), "at: 3m, actions: {gpu01: cordon}", ["no open finding", "temperature = 89"]),
        (HOT.replace("95", "89"), "at: 3m, notifications: [{severity: page}]", ["<- missing", "temperature = 89"]),
        (HOT, "at: 3m, findings: [{rule: warm}]", ["no fresh power"]),
        (HOT, "at: 3m, findings: []", ["<- not expected", "when: temperature > 90", "then: temperature = 95"]),
        (HOT, "at: 3m, findings: [{rule: hot, opened: 1m}]", ["not as expected", "opened: 2m"]),
        (HOT, "at: 3m, findings: [{rule: hot}, {rule: hot}]", ["<- missing"]),
        (HOT, "at: 3m, findings: [{rule: hot, severity: ticket}]", ["severity: page"]),
        (HOT, "at: 3m, actions: {}", ["gpu01: cordon"]),
        (HOT, "at: 3m, notifications: []", ["severity: page, status: firing", "for hot"]),
        (HOT.replace("95", "95x3m 50"), "at: 9m, findings: [{rule: hot}]", ["it cleared at 4m"]),
        (HOT.replace("95", "95x3m 50"), "at: 9m, quiet: hot", ["hot opened at 2m"]),
        (HOT, "at: 3m, quiet: warm", ["proves nothing", "no fresh power"]),
        (HOT.replace("temperature", "power"), "at: 1m, quiet: warm", ["proves nothing", "too little history"]),
        (HOT.replace("95", "_"), "at: 3m, quiet: hot", ["proves nothing"]),
        (HOT, "at: 3m, quiet: often", ["proves nothing", "no fault event"]),
        ("events: [{at: [0, 1m], gpu: 0, xid: 13}]", "at: 1m, findings: [{rule: often}]", ["2 of the 3 events"]),
        ("events: [{at: 0, gpu: 0, xid: 79}]", "at: 0, findings: [{rule: fatal}]", ["`match` does not fit"]),
        ("events: [{at: 0, gpu: 0, xid: 31}]", "at: 0, findings: [{rule: fatal}]", ["class application"]),
    ],
)
def test_a_failure_says_where_and_why(run, given, expected, words):
    result = run(given, f"expect: [{{{expected}}}]")
    assert result.code == 1
    assert "site.test.yaml:5: one: " in result.out
    assert [word for word in words if word not in result.out] == [], result.out


@pytest.mark.parametrize(
    ("given", "expected", "cause"),
    [
        (HOT, "findings: [{rule: hoot}]", "5: the policy has no rule 'hoot'; did you mean 'hot'?"),
        (HOT, "quiet: overheating", "5: the policy has no rule 'overheating'; it is a built-in rule"),
        (HOT, "finding: []", "5: unknown key 'finding'; did you mean 'findings'?"),
        (HOT, "", "5: this expects nothing"),
        (HOT, "findings: ", "5: 'findings' has no value"),
        (HOT, "actions: {gpu1: none}", "5: the test has no node 'gpu1'; did you mean 'gpu01'?"),
        (HOT, "findings: [{rule: hot, gpu: 4}]", "5: the test has no GPU '4'"),
        (HOT, "findings: [{rule: hot, job: 4}]", "5: the test has no job '4'"),
        (HOT, "findings: []}, {at: 0, findings: []", "5: this is earlier"),
        (HOT.replace("temperature", "temprature"), "actions: {}", "4: unknown gpu signal 'temprature'; did you mean"),
        (HOT.replace("temperature", "util"), "actions: {}", "4: 'util' is 95 at 0s"),
        (HOT.replace("temperature", "allocated"), "actions: {}", "4: 'allocated' cannot be given"),
        (HOT.replace("95", "1x90s"), "actions: {}", "4: 1m30s is not a whole number of steps"),
        ("nodes: [{signals: {util: 1}}]", "actions: {}", "4: 'util' is a gpu signal, not a node signal"),
        ("events: [{at: 0, gpu: 3, xid: 79}]", "actions: {}", "4: gpu01 has no GPU '3'"),
        ("events: [{at: 1h, xid: 79}]", "actions: {}", "4: the event comes after the last expectation"),
        ("events: [{at: 0, kind: xidd}]", "actions: {}", "4: unknown kind 'xidd'; did you mean 'xid'?"),
        ("step: 1m", "findings: []", "3: the test gives no series, job or event"),
        ("rules: [hoot]", "findings: []", "4: the policy has no rule 'hoot'"),
        ('nodes: [{name: "n[1-2000]"}]', "actions: {}", "3: the test is too large: the limit is 1,024 nodes"),
        ("step: 10ms", "actions: {}}, {at: 1h, actions: {}", "3: the test is too large: the limit is 100,000 steps"),
        ("step: 1d", "actions: {}}, {at: 99d, actions: {}", "3: the test is too long"),
    ],
)
def test_a_mistake_cannot_pass(run, given, expected, cause):
    result = run(given, f"expect: [{{at: 1m, {expected}}}]")
    assert result.code == 1
    assert f"site.test.yaml:{cause}" in result.err


def test_a_run_without_tests_fails(cli, write, run):
    assert "holds no tests" in cli("policy", "test", ".").err
    assert "no such file" in cli("policy", "test", "nowhere").err
    assert "is a policy" in cli("policy", "test", write("site.yaml", POLICY)).err
    assert "'tests' is empty" in cli("policy", "test", write("site.test.yaml", "version: 1\ntests: []")).err
    result = run(HOT, "expect: [{at: 0, quiet: hot}]", options=["--run", "onf"])
    assert (result.code, "did you mean 'one'?" in result.err) == (1, True)
    write("more_test.yaml", suite(HOT, "expect: [{at: 0, quiet: hot}]"))
    assert "end its name in .test.yaml" in cli("policy", "test", ".").err


def test_tests_are_picked_by_name(run):
    lines = HOT, "expect: [{at: 0, quiet: hot}]\n  - {name: two, expect: [{at: 0, quiet: hot}]}"
    assert run(*lines).code == 1
    assert [test["name"] for test in run(*lines, options=["--run", "O*E", "--json"]).json["tests"]] == ["one"]


def test_node_facts_reach_selectors(run):
    nodes = 'nodes: [{name: "n[1-2]", partition: big, labels: {pool: train}}, {name: n2, labels: {pool: test}}]'
    events = 'events: [{at: 15s, node: "n[1-2]", gpu: "3B:00.0", xid: 79}]'
    expect = 'expect: [{at: 15s, findings: [{rule: fatal, node: n1, gpu: "0000:3b:00"}], actions: {n1: cordon}}]'
    assert run(nodes, events, expect).code == 0


def test_as_a_replay_a_reboot_repairs_at_once(cli, write):
    lines = "events: [{at: 0, gpu: 0, xid: 79}, {at: 1m, kind: reboot}]", "expect: [{at: 1m, actions: {}}]"
    assert cli("policy", "test", write("a.test.yaml", suite(*lines))).code == 1
    assert cli("policy", "test", write("a.test.yaml", suite("settings: {as_replay: true}", *lines))).code == 0


def test_an_exporters_gauge_is_an_event(run):
    lines = "nodes: [{gpus: [{last_xid: 0 13 0 13 0 13}]}]"
    assert run(lines, "expect: [{at: 4m, quiet: often}, {at: 5m, findings: [{rule: often}]}]").code == 0


def test_own_signals_come_from_the_file_or_a_configuration(run, write):
    policy = "version: 1\nrules: [{name: fan, when: fan < 100, severity: ticket}]"
    lines = "nodes: [{gpus: [{signals: {fan: 5}}]}]", "expect: [{at: 0, findings: [{rule: fan}]}]"
    write("config.yaml", "policies: site.yaml\nsignals: [{name: fan}]\n")
    assert run(*lines, policy=policy).code == 1
    assert run(*lines, policy=policy, head="signals: [{name: fan}]\n").code == 0
    assert run(*lines, policy=policy, options=["--config", "config.yaml"]).code == 0


def test_uncovered_rules_are_listed_and_can_fail_the_run(run):
    lines = HOT, "expect: [{at: 2m, findings: [{rule: hot}]}]"
    result = run(*lines)
    assert (result.code, "Rules that no test covers: warm, often, fatal" in result.out) == (0, True)
    strict = run(*lines, options=["--require-coverage", "--json", "--junit", "out.xml"])
    assert (strict.code, strict.json["uncovered"]) == (1, ["warm", "often", "fatal"])
    assert ElementTree.parse("out.xml").getroot().get("errors") == "1"


def test_a_test_that_is_left_out_covers_nothing(run):
    lines = HOT, "expect: [{at: 2m, findings: [{rule: hot}]}]\n  - {name: two, expect: [{at: 0, quiet: hot}]}"
    for name, is_uncovered in (("one", False), ("two", True)):
        result = run(*lines, options=["--run", name, "--require-coverage", "--json"])
        assert ("hot" in result.json["uncovered"]) == is_uncovered


def test_junit_counts_failures_and_mistakes_and_keeps_text_as_text(run):
    more = '\n  - {name: "<b>&\\x01\\uffff", expect: [{at: 0, quiet: hot}]}\n  - {name: c, expect: [{at: 0, quiet: x}]}'
    assert run(HOT, "expect: [{at: 0, quiet: hot}]" + more, options=["--junit", "out/junit.xml"]).code == 1
    root = ElementTree.parse("out/junit.xml").getroot()
    assert [root.get(key) for key in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert root.find(".//testcase[failure]").get("name").startswith("<b>&")
    assert "cannot write it" in run(HOT, "expect: [{at: 0, quiet: hot}]", options=["--junit", "out"]).err


@pytest.mark.parametrize("place", ["site.test.yaml", "tests/site.test.yaml"])
def test_overrides_are_tested_on_top_of_the_builtin_policy(cli, write, place):
    Path("tests").mkdir()
    write("site.yaml", "version: 1\nrules: [{name: overheating, for: 1m}]")
    write(place, suite(HOT.replace("95", "96"), "expect: [{at: 1m, findings: [{rule: overheating, action: cordon}]}]"))
    result = cli("policy", "test", ".", "--json")
    assert (result.code, result.json["tests"][0]["policies"]) == (0, ["builtin", "site.yaml"])
    assert result.json["uncovered"] == []
    assert cli("policy", "test", ".", "--policy", "builtin").code == 1


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("temperature >= 90", "temperature >= 91", "temperature >= 91 is false: temperature = 90"),
        ("name: overheating", "name: overheating\n    enabled: false", "no rule 'overheating'"),
        ("summary: too hot", "summary2: too hot", "builtin.yaml:"),
    ],
)
def test_a_copy_of_the_shipped_folder_tests_the_copy(cli, old, new, words):
    Path("copy").mkdir()
    shutil.copy(ROOT / "policies" / "heat.test.yaml", "copy")
    Path("copy/builtin.yaml").write_text((ROOT / "policies" / "builtin.yaml").read_text().replace(old, new))
    result = cli("policy", "test", "copy", "--run", "overheating")
    assert (result.code, words in result.out + result.err) == (1, True)
    Path("copy/builtin.yaml").unlink()
    assert "copy/builtin.yaml: there is no such file" in cli("policy", "test", "copy").err


def test_a_file_as_windows_saves_it(cli, write):
    assert cli("policy", "test", write("A.TEST.YML", EXAMPLE.replace("\n", "\r\n").encode("utf-16"))).code == 0
