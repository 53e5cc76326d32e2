import re
from pathlib import Path

import pytest

from healthguard.agent.config import AgentFile, CheckSection, VerifySection, read_config
from healthguard.agent.settings import SiteCheckOptions
from healthguard.agent.startup import resolve_options
from healthguard.model.errors import UserError

MANUAL = (Path(__file__).parents[2] / "docs/agent.md").read_text()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "agent.yaml"


def test_flags_go_before_the_file_and_paths_start_at_it(file, monkeypatch):
    monkeypatch.setenv("NODE_NAME", "gpu7")
    file.write_text(
        "controller: http://a\nstate: kept\ninterval: 1m\n"
        "checks:\n- {name: nhc, command: [bin/nhc, -t, 30], timeout: 45s, exit_codes: {1: 2, timeout: 1}}\n"
    )
    settings = resolve_options(file, {"controller": "http://b", "state": None})
    assert (settings.controller, settings.node, settings.interval) == ("http://b", "gpu7", 60)
    assert settings.folder == file.parent / "kept"
    assert settings.checks == [
        SiteCheckOptions("nhc", [f"{file.parent}/bin/nhc", "-t", "30"], 60, 45, {"1": 2, "timeout": 1})
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("intervall: 5s", "did you mean 'interval'"),
        ("interval: 0s", "more than 0"),
        ("controller: ftp://a", "must be like http://"),
        ("node: a b", "takes a host name"),
        ("ignore_gpus: ['3']", "its index changes"),
        ("ignore_ports: ['mlx5_0, mlx5_1']", "one device in each entry"),
        ("checks: [{name: a, command: ls -l}]", "must be a list"),
        ("checks: [{name: a, command: []}]", "needs a program"),
        ("checks: [{name: a-b, command: [ls]}]", "underscores"),
        ("checks: [{name: a, command: [ls], exit_codes: {1: 4}}]", "at most 3"),
        ("checks: [{name: a, command: [ls], exit_codes: {late: 2}}]", "'timeout' or 'error'"),
        ("checks: [{name: a, command: [ls]}, {name: a, command: [ls]}]", "two checks"),
        ("repairs: [{name: a, command: [ls]}, {name: a, command: [ls]}]", "two repairs"),
        ("repairs: [{name: reset}]", "command"),
        ("repairs: [{name: a b, command: [ls]}]", "dashes"),
        ("repairs: [{name: a, command: [ls, {gpu}]}]", "in quotes"),
        ("repairs: [{name: a, command: ['{gpu}']}]", "not in the program"),
        ("repairs: [{name: a, command: [ls], format: dcgmi}]", "format"),
        ("verify: [{name: a, command: [ls], format: xml}]", "dcgmi"),
    ],
)
def test_a_mistake_has_its_line(file, text, cause):
    file.write_text(f"version: 1\n{text}\n")
    with pytest.raises(UserError, match=f"agent.yaml:2: .*{cause}"):
        resolve_options(file, {})


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({}, "name the controller"),
        ({"controller": "http://a:x"}, "must be like"),
        ({"controller": "http://me:secret@a"}, "must not hold a user"),
        ({"controller": "a", "node": ""}, "host name"),
        ({"controller": "http://a", "ignore_gpus": ["gpu3"]}, "--ignore-gpu .* PCI address or UUID"),
    ],
)
def test_bad_flags(flags, cause):
    with pytest.raises(UserError, match=cause):
        resolve_options(None, flags)


def test_the_manual_has_every_key_and_its_examples_load(file):
    keys = [*AgentFile.model_fields, *CheckSection.model_fields, *VerifySection.model_fields]
    assert [key for key in keys if f"`{key}`" not in MANUAL] == []
    examples = [text for text in re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL) if "command:" in text]
    assert examples
    for example in examples:
        file.write_text(example)
        assert read_config(file)["checks" if "checks:" in example else "repairs"]
