import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from healthguard.model.errors import InputError
from healthguard.model.events import EventClass
from healthguard.model.findings import Action, Severity
from healthguard.model.report import Event
from healthguard.model.selector import Facts
from healthguard.model.signals import Registry, Scope
from healthguard.policy.advice import advice
from healthguard.policy.compiler import compile_layers, parse_policy
from healthguard.policy.layers import read_layer
from healthguard.policy.rules import EventMatch

BASE = """\
rules:
  - name: hot
    when: temperature > 90
    for: 5m
    severity: ticket
    action: avoid
    match: {model: "*H100*"}
"""


def rule(keys):
    [only] = parse_policy(f"version: 1\nrules:\n- {{name: r, {keys}}}").rules
    return only


def layered(*texts):
    return compile_layers([read_layer(text, f"{n}.yaml") for n, text in enumerate(texts)], Registry())


def errors(*texts):
    return [str(problem) for problem in layered(*texts).errors]


def test_defaults():
    condition, event = rule("when: lost, severity: info"), rule("xid: 79, severity: page")
    assert (condition.scope, condition.for_duration, condition.clear, condition.action) == (
        Scope.GPU,
        0,
        600,
        Action.NONE,
    )
    assert (event.clear, event.when, event.events) == ("repair", None, EventMatch(codes=frozenset({("xid", 79)})))


def test_every_key_reaches_the_rule():
    found = rule(
        "xid: [Fatal, 13, '31', sxid:20034], count: 20, within: 1h, when: ' util  >  0.5', clear: MANUAL, "
        "severity: Page, action: CORDON, match: {nodes: 'g[1-2]'}, exclude: {nodes: g2}, dry_run: true, "
        "summary: s, runbook: b, rationale: w"
    )
    codes = frozenset({("xid", 13), ("xid", 31), ("sxid", 20034)})
    assert found.events == EventMatch(frozenset({EventClass.FATAL}), codes, 20, 3600)
    assert (found.when_text, found.clear, found.dry_run) == ("util > 0.5", "manual", True)
    assert found.severity is Severity.PAGE and found.action is Action.CORDON
    assert [found.covers(Facts(f"g{n}")) for n in (1, 2, 3)] == [True, False, False]
    assert (found.summary, found.runbook, found.rationale) == ("s", "b", "w")


def test_a_clear_of_zero_is_not_the_default():
    assert rule("when: lost, severity: info, clear: 0").clear == 0


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("severity: page", "needs 'xid' or 'when'"),
        ("xid: 79", "needs a 'severity'"),
        ("xid: 79, severty: page", "did you mean 'severity'?"),
        ("wen: lost, severity: page", "did you mean 'when'?"),
        ("xid: 79, severity: pager", "did you mean 'page'?"),
        ("xid: 79, severity: page, action: Drain", "'cordon' to stop new work and let running work finish, or 'evict'"),
        ("xid: 79, severity: page, count: 3", "'count' needs 'within'"),
        ("xid: 79, severity: page, within: 1h", "'within' needs 'count'"),
        ("xid: 79, severity: page, count: 3, within: 60", "has no unit"),
        ("xid: 79, severity: page, count: 3, within: 0s", "longer than 0"),
        ("xid: 79, severity: page, count: 0, within: 1h", "at least 1"),
        ("xid: 79, severity: page, for: 5m", "'for' does not apply"),
        ("xid: 79, severity: page, scope: port", "gpu or node"),
        ("xid: 79, severity: page, clear: 0", "close as it opens"),
        ("xid: 79, severity: page, clear: 10", "has no unit"),
        ("xid: 79, severity: page, clear: repaired", "did you mean 'repair'?"),
        ("xid: [fatl], severity: page", "did you mean 'fatal'?"),
        ("xid: [], severity: page", "list is empty"),
        ("xid: '13, 31', severity: page", "[13, 31]"),
        ("xid: [-1], severity: page", "expected an Xid"),
        ("xid: [sxid: 20034], severity: page", "no space"),
        ("when: lost, severity: page, count: 2", "needs 'xid'"),
        ("when: lost, severity: page, within: 1h", "needs 'xid'"),
        ("when: silent, severity: page, scope: nod", "did you mean 'node'?"),
        ("when: chek.scratch > 1, severity: page, scope: node", "did you mean 'check.scratch'?"),
        ("when: lost, severity: page, match: {}", "selector is empty"),
        ("when: lost, severity: page, match: ", "'match' has no value"),
        ("when: lost, severity: page, match: {modle: x}", "did you mean 'model'?"),
        ("enabled: false", "no earlier rule of this name"),
    ],
)
def test_one_mistake_gives_one_message(keys, words):
    [message] = errors(f"version: 1\nrules:\n- {{name: r, {keys}}}")
    assert message.startswith("0.yaml:3: ")
    assert words in message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("version: 2\nnew_key: 1", "version 2, and this healthguard reads version 1"),
        ("version: true", "'version' must be 1"),
        ("rule: []", "did you mean 'rules'?"),
        ("rules: {name: r}", "must be a list"),
        ("rules: [fatal-xid]", "a rule must be keys and values"),
        ("rules: [{when: lost, severity: page}]", "'name' is missing"),
        ("rules: [{name: Hot GPU, when: lost, severity: page}]", "did you mean 'hot-gpu'?"),
        (f"rules: [{{name: {'a' * 64}, when: lost, severity: page}}]", "up to 63"),
        ("rules: [{name: unreadable-mark, when: lost, severity: page}]", "reserved"),
        (BASE + "  - {name: hot, for: 1m}", "8: duplicate rule name 'hot'; it is also on line 2"),
        ("xid_classes: {fatl: [1]}", "did you mean 'fatal'?"),
        ("xid_classes: {Fatal: [benign]}", "expected an Xid"),
        ("xid_classes: {Fatal: [1], fatal: [2]}", "unknown key 'Fatal'"),
        ("xid_classes:\n  fatal: [109]\n  benign:\n  - 1\n  - 109", "5: Xid 109 is in two classes"),
    ],
)
def test_mistakes_in_the_file(text, words):
    with pytest.raises(InputError) as caught:
        parse_policy(text)
    [problem] = caught.value.problems
    assert words in str(problem)


def test_mistakes_of_every_stage_come_in_one_run():
    text = BASE.replace("> 90", "> powr").replace("5m", "5") + "    for: 1m\n  - {name: b, xid: 1}\nextra: 1\n"
    assert [problem.line for problem in layered(text).errors] == [3, 4, 8, 9, 10]


def test_a_later_rule_changes_only_its_keys_and_null_unsets():
    [merged] = layered(BASE, "rules: [{name: hot, severity: page, match: null, for: ~}]").policy.rules
    assert (merged.when_text, merged.action, merged.severity) == ("temperature > 90", Action.AVOID, Severity.PAGE)
    assert (merged.match, merged.for_duration) == (None, 0)


def test_removing_restoring_and_redefining():
    off = "rules: [{name: hot, enabled: false}]"
    assert (layered(BASE, off, off).policy.rules, errors(BASE, off, off)) == ((), [])
    assert layered(BASE, off, "rules: [{name: hot, enabled: true}]").policy == layered(BASE).policy
    [fresh] = layered(BASE, off, "rules: [{name: hot, xid: 79, severity: page}]").policy.rules
    assert (fresh.when, fresh.match) == (None, None)
    assert "1.yaml:1 removed it" in errors(BASE, off, "rules: [{name: hot, for: 1m}]")[0]


def test_a_whole_rule_may_be_switched_off_where_it_stands():
    compiled = layered(BASE + "    enabled: false")
    assert (compiled.policy.rules, compiled.errors) == ((), [])


@pytest.mark.parametrize("keys", ["enabled: false", "for: 1m", "when: lost"])
def test_a_misspelt_override_offers_the_nearest_rule(keys):
    [message] = errors(BASE, f"rules: [{{name: hott, {keys}}}]")
    assert "did you mean 'hot'?" in message


@pytest.mark.parametrize("keys", ["xid: 79", "scope: node", "severity: null", "when: null", "when: utl > 1"])
def test_an_error_in_a_merged_rule_is_on_the_line_that_caused_it(keys):
    [message] = errors(BASE, f"rules:\n- name: hot\n  runbook: x\n  {keys}", "rules: [{name: hot, summary: y}]")
    assert message.startswith("1.yaml:4: ")


def test_an_unreadable_file_does_not_condemn_its_overrides():
    [message] = errors("rules: [", "rules: [{name: hot, for: 1m}]")
    assert message.startswith("0.yaml:1: ")


def test_later_classes_win():
    policy = layered("xid_classes: {fatal: [13, 109]}", "xid_classes: {Benign: [109, sxid:20034]}").policy
    assert policy.classify(Event(code=13)) is EventClass.FATAL
    assert policy.classify(Event(code=109)) is EventClass.BENIGN
    assert policy.classify(Event(kind="sxid", code=20034)) is EventClass.BENIGN


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("when: throttle_thermal, action: cordon", "may flap"),
        ("when: throttle_power_cap, action: cordon, clear: repair", "healthy GPU"),
        ("when: silent, scope: node, action: taint", "monitoring outage"),
        ("when: util >= 0", "true of every reading"),
        ("when: 900 < temperature", "true of no reading"),
        ("xid: [13], action: cordon", "healthy GPUs log Xid 13"),
        ("xid: [application], action: evict", "the class application"),
        ("xid: [20034]", "write sxid:20034"),
        ("xid: [999]", "not in the catalogue"),
        ("when: lost, match: {team: a}, exclude: {team: a}", "never fires"),
    ],
)
def test_advice(keys, words):
    [warning] = advice(layered(f"rules: [{{name: r, severity: ticket, {keys}}}]"))
    assert words in warning.cause


def test_advice_on_a_node_that_goes_out_unannounced():
    [warning] = advice(layered("rules: [{name: r, when: lost, severity: info, action: cordon}]"))
    assert "nobody is told" in warning.cause


WORDS = ["r", "lost", "page", "cordon", "fatal", "5m", "node", "repair", "", "sxid:1", "nodes", "labels", "model"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 80) | st.floats() | st.sampled_from(WORDS) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2),
    max_leaves=4,
)
KEYS = [
    "name",
    "xid",
    "count",
    "within",
    "scope",
    "when",
    "for",
    "clear",
    "severity",
    "action",
    "match",
    "enabled",
    "x",
]


@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3), st.just({}) | VALUES)
def test_any_change_gives_a_sound_rule_or_an_error(change, classes):
    compiled = layered(BASE, json.dumps({"rules": [{"name": "hot", **change}], "xid_classes": classes}))
    assert compiled.errors or compiled.policy.rules or compiled.drafts["hot"].removed
    for found in compiled.policy.rules:
        assert found.events or found.when
        assert not found.events or (found.for_duration == 0 and (found.events.count == 1 or found.events.within))
