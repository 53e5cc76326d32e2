"""Findings and node records each have one writer, and nobody keeps a flag to say that a record must be stored."""

import ast
import re
from pathlib import Path

import pytest

import healthguard
from healthguard.core.fleet.boots import Boots
from healthguard.core.fleet.records import GpuRecord, NodeRecord, PortRecord
from healthguard.model.findings import Evidence, Finding

PACKAGE = Path(healthguard.__file__).parent
CORE = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in (PACKAGE / "core").rglob("*.py")}
MUTATORS = {"append", "extend", "insert", "remove", "pop", "popitem", "clear", "update", "setdefault", "sort"}


def field_of(variable, *types):
    """Matches `variable.field`, and anything inside that field."""
    fields = "|".join(name for one in types for name in one.__struct_fields__)
    return re.compile(rf"\b(?:{variable})\.(?:{fields})\b")


OWNERS = {
    "core/rules/findings.py": field_of("finding|evidence", Finding, Evidence),
    "core/fleet/": field_of("record|boots", NodeRecord, GpuRecord, PortRecord, Boots),
}


def changed_expressions(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            yield ast.unparse(node)
        elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            yield ast.unparse(node.value)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in MUTATORS:
            yield ast.unparse(node.func.value)


def writes(pattern, source):
    # What is inside brackets is only read: `plans[finding.id].action = ...` changes no finding.
    return [one for one in changed_expressions(source) if pattern.search(re.sub(r"\[[^]]*\]|\([^)]*\)", "", one))]


@pytest.mark.parametrize("owner", OWNERS)
def test_only_its_owner_changes_a_record(owner):
    found = {name: writes(OWNERS[owner], source) for name, source in CORE.items() if not name.startswith(owner)}
    assert {name: expressions for name, expressions in found.items() if expressions} == {}


@pytest.mark.parametrize(
    "line",
    [
        "active.finding.incident = key",
        "finding.count += 1",
        "finding.ends_job, other = None, 1",
        "finding.evidence.events.append(tally)",
        "node.record.schedulers[name] = 'n1'",
        "del gpu.record.baselines['slow']",
        "record.boots.past.remove(boot)",
    ],
)
def test_the_check_sees_each_way_to_write(line):
    assert any(writes(pattern, line) for pattern in OWNERS.values())


def test_the_core_has_no_flags_for_what_is_not_stored_yet():
    assert [name for name, source in CORE.items() if "unsaved" in source] == []
