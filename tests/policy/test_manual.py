import re
from pathlib import Path

import pytest

from healthguard.config.policies import lint, load_policy
from healthguard.model.findings import Action
from healthguard.model.signals import FAMILIES, Registry, Scope
from healthguard.model.text import format_duration
from healthguard.policy.conditions import FUNCTIONS
from healthguard.policy.sections import RuleSection
from healthguard.yamlconf.coercion import fields_of
from healthguard.yamlconf.selectors import SelectorSection

ROOT = Path(__file__).parents[2]
PAGES = ["policies.md", "policy-reference.md", "signals.md", "builtin-rules.md"]
MANUAL = "\n".join((ROOT / "docs" / page).read_text() for page in PAGES)


def table(first_heading):
    rows = re.search(rf"^\| {first_heading} \|.*\n.*\n((?:\|.*\n)+)", MANUAL, re.MULTILINE)[1]
    return [[cell.strip() for cell in row.replace("`", "").strip("|").split("|")] for row in rows.splitlines()]


def trigger(rule):
    if rule.events is None:
        return rule.when_text + (f" for {format_duration(rule.for_duration)}" if rule.for_duration else "")
    if rule.events.kernel:
        return f"kernel: [{', '.join(rule.events.kernel)}]"
    entries = sorted(rule.events.classes) + [str(code) for _, code in sorted(rule.events.codes)]
    count = f"{rule.events.count} {rule.events.distinct}" if rule.events.distinct else rule.events.count
    repeats = f", {count} in {format_duration(rule.events.within)}" if rule.events.within else ""
    return f"xid: [{', '.join(entries)}]{repeats}"


@pytest.mark.parametrize(
    ("heading", "names"),
    [
        ("Key", fields_of(RuleSection)),
        ("Selector key", fields_of(SelectorSection)),
        ("Function", FUNCTIONS),
        ("Action", Action),
    ],
)
def test_the_tables_name_everything(heading, names):
    assert [row[0] for row in table(heading)] == list(names)


def test_the_signals_table_is_the_registry():
    signals = [signal for scope in Scope for signal in Registry().of(scope)]
    rows = [[signal.name, signal.scope, signal.unit] for signal in signals]
    rows += [[f"{prefix}NAME", scope, unit] for (scope, prefix), (unit, _) in FAMILIES.items()]
    assert sorted(row[:3] for row in table("Signal")) == sorted(rows)


def test_the_rules_table_is_the_builtin_policy():
    rows = []
    for rule in load_policy([]).rules:
        clear = rule.clear if isinstance(rule.clear, str) else format_duration(rule.clear)
        rows.append([rule.name, trigger(rule), rule.severity, rule.action, clear])
    assert table("Rule") == rows


@pytest.mark.parametrize("example", re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL), ids=lambda _: "example")
def test_the_examples_lint(example, tmp_path):
    (tmp_path / "example.yaml").write_text(example)
    assert lint([str(tmp_path / "example.yaml")]).errors == []


def test_the_shipped_examples_lint_with_only_the_warning_that_one_of_them_names():
    result = lint(["builtin", str(ROOT / "policies" / "examples")])
    assert (result.errors, [Path(one.file).name for one in result.warnings]) == ([], ["shared-fabric.yaml"])
    assert result.rules > len(load_policy([]).rules)
