from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from pydantic import Field
from ruamel.yaml import YAML

from healthguard.policy.compiler import parse_policy
from healthguard.policy.schema import json_schema
from healthguard.yamlconf.fields import Section

POLICIES = Path(__file__).parents[2] / "policies"
EVERY_FORM = """\
version: 1
xid_classes: {degrading: [109], benign: sxid:22013}
rules:
  - {name: a, xid: fatal, severity: page, action: cordon, clear: manual, runbook: Reboot.}
  - {name: b, xid: [13, sxid:20034], count: 20, within: 1h30m, clear: 1h, severity: ticket, action: null}
  - name: c
    scope: node
    when: check.scratch >= 2
    for: 0
    severity: info
    match: {model: "*H100*", labels: {pool: [a, b], gpu: true, cuda: 12.4}}
    exclude: {nodes: "gpu[001-004]"}
"""


def faults(text):
    return list(Draft202012Validator(json_schema()).iter_errors(YAML(typ="safe", pure=True).load(text)))


def test_the_schema_is_valid():
    Draft202012Validator.check_schema(json_schema())


def test_keys_are_described_by_their_docstrings():
    class Base(Section):
        hold: int = Field(alias="for")
        """How long."""

    class Derived(Base):
        plain: int

    keys = Derived.model_json_schema()["properties"]
    assert keys["for"]["description"] == "How long." and "description" not in keys["plain"]


@pytest.mark.parametrize(
    "path", sorted(set(POLICIES.rglob("*.yaml")) - set(POLICIES.rglob("*.test.yaml"))), ids=lambda path: path.name
)
def test_it_accepts_the_shipped_policies(path):
    assert faults(path.read_text()) == []


def test_it_accepts_what_the_loader_does():
    assert len(parse_policy(EVERY_FORM).rules) == 3
    assert faults(EVERY_FORM) == []


@pytest.mark.parametrize(
    "text",
    [
        "rule: []",
        "version: 2",
        "xid_classes: {fatl: [1]}",
        "rules: [{severity: page}]",
        "rules: [{name: A}]",
        "rules: [{name: a, severty: page}]",
        "rules: [{name: a, hold: 5m}]",
        "rules: [{name: a, for: 5}]",
        "rules: [{name: a, action: drain}]",
        "rules: [{name: a, xid: [fatl]}]",
        "rules: [{name: a, match: {}}]",
        "rules: [{name: a, match: {modle: x}}]",
    ],
)
def test_it_rejects(text):
    assert faults(text)
