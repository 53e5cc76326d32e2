import re
from pathlib import Path

import pytest

from healthguard import __version__

MANUAL = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
COMMANDS = [
    "demo",
    "check",
    "usage",
    "init",
    "install-node",
    "uninstall",
    "run",
    "agent",
    "token",
    "revoke",
    "audit",
    "status",
    "inventory",
    "explain",
    "evidence",
    "hold",
    "release",
    "silence",
    "maintenance",
    "pause",
    "unpause",
    "adopt",
    "drill",
    "doctor",
    "counters",
    "policy lint",
    "policy replay",
    "policy schema",
]


def test_version_and_help(cli):
    assert cli("--version") == (0, f"healthguard {__version__}\n", "")
    assert cli() == cli("-h") == cli("--help")


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_has_every_option(cli, command):
    options = set(re.findall(r"^  (--[a-z-]+)", cli(*command.split(), "--help").out, re.MULTILINE))
    (row,) = [line for line in MANUAL.splitlines() if line.startswith(f"| `{command}")]
    assert set(re.findall(r"--[a-z-]+", row)) == options - {"--json"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["chekc"], "Did you mean 'check'"),
        (["policy"], "Missing command"),
        (["policy", "lint"], "Missing argument"),
        (["run"], "--config"),
        (["demo", "--speed", "0"], "--speed"),
    ],
)
def test_a_usage_error_exits_1(cli, arguments, cause):
    result = cli(*arguments)
    assert result.code == 1
    assert cause in result.err


def test_a_bug_shows_no_traceback(cli, monkeypatch):
    monkeypatch.delenv("HEALTHGUARD_DEBUG")
    monkeypatch.setattr("healthguard.cli.inputs.read_saved", lambda name: 1 / 0)
    result = cli("check", "-")
    assert (result.code, result.err.count("\n")) == (3, 1)
    assert "ZeroDivisionError" in result.err
