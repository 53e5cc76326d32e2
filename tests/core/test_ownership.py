"""Findings and node records each have one writer, and nobody keeps a flag to say that a record must be stored."""

import ast
import re
from pathlib import Path

import pytest

import healthguard
from healthguard.core.core import Core
from healthguard.core.fleet.boots import Boots
from healthguard.core.fleet.records import GpuRecord, NodeRecord, PortRecord
from healthguard.core.options import CoreOptions
from healthguard.core.write_queue import WriteQueue
from healthguard.model.findings import Evidence, Finding
from healthguard.policy.rules import Policy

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


def test_nothing_outside_reaches_through_the_core():
    """import-linter keeps the core's parts from being imported. This keeps them from being reached as attributes."""
    core = Core(Policy(()), CoreOptions(), 0)
    queries = core.queries
    faces = [core, queries, queries.columns, queries.reports, queries.offline, WriteQueue(core, "slurm")]
    public = {type(value).__module__ for one in faces for name, value in vars(one).items() if name[0] != "_"}
    inside = {name for name in public if name.startswith("healthguard.core") and ".core.queries" not in name}
    assert inside == {"healthguard.core.options"}

    private = {name for one in faces for name in dir(one) if name[0] == "_" and name[1] != "_"}
    reached = [
        f"{path.name}: {ast.unparse(node)}"
        for path in PACKAGE.rglob("*.py")
        if not path.is_relative_to(PACKAGE / "core")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self"
    ]
    assert reached == []
