"""Installs examples/plugin into a folder of its own, and uses it in the real commands."""

import ast
import json
import os
import subprocess
import sys

import pytest

from tests.end_to_end.running import ROOT, Healthguard, xid

EXAMPLE = ROOT / "examples/plugin"
NODES = {"gpu1": {"gpus": 1}, "gpu2": {"gpus": 1}, "gpu3": {"gpus": 1, "parked_by": "ann"}}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    target = tmp_path_factory.mktemp("site")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    done = subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", target, EXAMPLE], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return target


class Toy:
    """The toy's cluster and logbook, with a controller that is configured for them."""

    def __init__(self, guard):
        self.guard = guard
        self.file, self.logbook = guard.folder / "nodes.json", guard.folder / "pages.jsonl"
        self.file.write_text(json.dumps(NODES))
        guard.config |= {
            "schedulers": [{"type": "toy", "file": "nodes.json"}],
            "notify": [{"type": "logbook", "severity": ["page", "ticket"], "file": "pages.jsonl"}],
        }

    def nodes(self):
        return json.loads(self.file.read_text())

    def messages(self, status):
        lines = self.logbook.read_text().split("\n")[:-1] if self.logbook.exists() else []
        return [message for message in map(json.loads, lines) if message["status"] == status]

    def command(self, *words, code=0):
        argv = [sys.executable, "-m", "healthguard", *map(str, words)]
        env = os.environ | {"HEALTHGUARD_CONTROLLER": self.guard.url}
        done = subprocess.run(argv, cwd=ROOT, env=env, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout


@pytest.fixture
def toy(installed, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed), prepend=os.pathsep)
    with Healthguard(tmp_path) as guard:
        yield Toy(guard)


def test_the_example_imports_only_the_public_module():
    imports = [node for file in EXAMPLE.rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    modules = {node.module for node in imports if isinstance(node, ast.ImportFrom)}
    modules |= {name.name for node in imports if isinstance(node, ast.Import) for name in node.names}
    assert {name for name in modules if name.partition(".")[0] == "healthguard"} == {"healthguard.api"}


def test_run_explain_doctor_and_uninstall(toy):
    toy.guard.write_rules({"name": "evict-at-once", "xid": [94], "severity": "ticket", "action": "evict"})
    guard = toy.guard.start()

    # run: an Xid parks the node, and the notifier gets the page.
    guard.post(xid("gpu1"))
    (page,) = guard.wait(lambda: toy.messages("firing"), "the page")[:1]
    guard.settle()
    assert (page["severity"], page["nodes"], page["findings"][0]["rule"]) == ("page", ["gpu1"], "fatal-xid")
    assert toy.nodes()["gpu1"]["parked_by"] == "healthguard"
    assert toy.nodes()["gpu1"]["mark"]["cluster"] == "train"

    # explain: it uses the toy's words, and those of no other scheduler.
    ours, theirs = (" ".join(toy.command("explain", node).split()) for node in ("gpu1", "gpu3"))
    assert "parked by healthguard" in ours
    assert "parked by someone else" in theirs and "someone else's parking" in theirs
    assert "toyctl unpark gpu3" in theirs
    for word in ("kubectl", "scontrol", "kubernetes", "slurm", "cordoned", "drain"):
        assert word not in (ours + theirs + json.dumps(toy.messages("firing"))).lower()

    # run: a release returns the node, and resolves the page.
    assert guard.request("POST", "/v1/release", {"nodes": "gpu1", "reason": "reseated"})[0] == 200
    guard.wait(lambda: toy.nodes() == NODES, "the node to return")
    assert guard.wait(lambda: toy.messages("resolved"), "the page to be resolved")[0]["key"] == page["key"]

    # run: the toy cannot evict, so a node that should be emptied waits for a person.
    guard.post(xid("gpu2", code=94))
    guard.post(xid("gpu3"))
    waits = "a person to empty and repair it"
    guard.wait(lambda: waits in json.dumps(guard.node("gpu2")), "the node to wait for a person")
    guard.settle()

    # doctor: it reads the nodes, and says what it could not check and what the toy cannot do.
    report = json.loads(toy.command("doctor", "--config", guard.config_file, "--json", code=1))
    assert report["nodes"] >= len(NODES) and "toy" in report["passed"]
    assert any(name.startswith("logbook") for name in report["passed"])
    problems = {one["check"]: one["severity"] for one in report["problems"]}
    assert [check for check, severity in problems.items() if severity == "error"] == ["scheduler.unable"]
    assert problems["scheduler.unchecked"] == "note"
    assert not [check for check in problems if check.startswith(("slurm", "kubernetes"))]

    # uninstall: it lifts our marks from both sick nodes, and leaves the node that a person has parked as it was.
    assert guard.stop() == 0
    assert [name for name, node in toy.nodes().items() if "mark" in node] == ["gpu2", "gpu3"]
    result = json.loads(toy.command("uninstall", "--config", guard.config_file, "--json"))
    assert [(one["scheduler"], one["node"]) for one in result["lifted"]] == [("toy", "gpu2"), ("toy", "gpu3")]
    assert toy.nodes() == NODES
