"""What only a real process shows."""

import json
import os
import subprocess
import sys

import pytest

from tests.cli.support import COMMAND, xid_line


def run(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    return subprocess.run([*COMMAND, *arguments], **options)


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"numpy", "pydantic", "aiohttp", "rich"}),
        (["check", "-"], {"aiohttp", "asyncio", "sqlalchemy", "kubernetes", "structlog", "rich"}),
    ],
)
def test_a_command_imports_only_what_it_needs(arguments, unwanted):
    result = run(*arguments, input=xid_line(13), env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "typer" in imported
    assert not imported & unwanted


def test_a_reader_that_has_left_does_not_change_the_verdict():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        result = run("check", "-", input=xid_line(79), stdout=pipe)
    assert (result.returncode, result.stderr) == (2, "")


def test_closed_streams():
    result = run("check", "-", preexec_fn=lambda: os.closerange(0, 2))
    assert result.returncode == 3
    assert result.stderr.startswith("standard input: it is empty")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_a_failure():
    with open("/dev/full", "w") as full:
        result = run("--version", stdout=full)
    assert (result.returncode, result.stderr) == (1, "cannot write the output: no space left on device\n")


def test_json_is_utf8_whatever_the_locale():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = run("check", "-", "--json", input='{"node": "g\\u00e9"}', env=environment, encoding="utf-8")
    assert json.loads(result.stdout)["nodes"][0]["node"] == "gé"


def test_the_demo_shows_each_kind_of_rule_a_page_a_ticket_and_a_return():
    result = run("demo", "--json", "--speed", "1e9")
    demo = json.loads(result.stdout)
    story = [(line["kind"], line["node"]) for line in demo["timeline"]]
    rules = {line["text"].partition(":")[0] for line in demo["timeline"] if line["kind"] == "finding"}
    assert (result.returncode, result.stderr, demo["simulated"]) == (0, "", True)
    assert rules >= {"fatal-xid", "correctable-ecc-rate", "sustained-thermal-throttle", "stranded-allocation"}
    kinds = [kind for kind, node in story if node == "gpu07" and kind in ("out", "page", "back", "resolved")]
    assert kinds == ["out", "page", "back", "resolved"]
    assert ("ticket", "gpu21") in story
    assert ("out", "gpu21") not in story
    assert rules >= {"hung-collective", "straggler"}
    assert {("ticket", "gpu45"), ("page", "gpu36,gpu37,gpu38,gpu39"), ("cleared", "job 4709")} <= set(story)
    assert {node for kind, node in story if kind == "out"} == {"gpu07", "gpu30"}


def test_the_demo_says_first_that_it_is_simulated():
    with subprocess.Popen([sys.executable, "-m", "healthguard", "demo"], stdout=subprocess.PIPE, text=True) as demo:
        first = demo.stdout.readline()
        demo.kill()
    assert first.startswith("This fleet is simulated") and "\x1b" not in first
