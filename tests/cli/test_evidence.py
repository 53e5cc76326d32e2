import json
import sys

import msgspec
import pytest

from healthguard.controller.http.access.tokens import Role
from healthguard.features.evidence.query import gather_evidence
from healthguard.features.status.text import print_status
from healthguard.model.findings import Finding
from healthguard.model.remediation import Progress, Step
from healthguard.model.repairs import Purpose
from healthguard.model.report import Event
from healthguard.model.status import FleetStatus
from tests.cli.test_status import controller, token  # noqa: F401
from tests.rules.test_ecc_history import Bench

LINE = "NVRM: Xid (PCI:0000:3b:00): 79, \x1b[2J GPU has fallen off the bus."


@pytest.fixture
def moved(monkeypatch):
    """GPU-a fails in n1, is replaced there, and turns up in n2. n3 has a fault of its own."""
    bench = Bench()
    bench.send(ecc_uncorrectable=2, events=[Event(code=79, pci="0000:3b:00", text=LINE, count=3)])
    store, first = bench.core._remediation._store, bench.core._engine.fleet.find("n1")
    store.add_attempt(first, Purpose.REPAIR, "reset", bench.now, ("GPU-a",))
    store.finish_attempt(first, False, "exit code 255", bench.now)
    for _ in range(80):
        bench.send(uuid="GPU-b", boot_id="b2", ecc_uncorrectable=0)
    bench.send("n2", ecc_uncorrectable=5)
    bench.send("n3", "GPU-c", events=[Event(code=79, pci="0000:3b:00")])
    bench.restart()
    stored = [msgspec.json.decode(one, type=Finding) for one in bench.store.findings.values()]

    def ask(controller, token_file, path, posted, ca_file):  # noqa: F811
        key = bench.core.queries.node_key(path.split("/")[3])
        return msgspec.json.encode(gather_evidence(bench.core, key, [one for one in stored if one.cleared], bench.now))

    monkeypatch.setattr("healthguard.terminal.client.ask", ask)


def test_a_replaced_gpu_keeps_its_evidence(cli, moved):
    found = cli("evidence", "n1", "--json").json
    assert [(gpu["uuid"], gpu["state"], gpu["serial"], gpu["vbios"]) for gpu in found["gpus"]] == [
        ("GPU-b", "present", "S-GPU-b", "V-GPU-b"),
        ("GPU-a", "replaced", "S-GPU-a", "V-GPU-a"),
    ]
    assert found["gpus"][0]["memory_history"] == []
    assert [(event["code"], event["count"], event["uuid"]) for event in found["events"]] == [(79, 3, "GPU-a")]
    out = cli("evidence", "n1").out
    for words in ("driver 580", "3 times", "GPU has fallen off", "by GPU-b (serial S-GPU-b)", "failed: exit code 255"):
        assert words in out
    assert "\x1b" not in out


def test_it_follows_the_gpu_to_another_node(cli, moved):
    found = cli("evidence", "n2", "--json").json
    (gpu,) = found["gpus"]
    history = [(point["node"], point["values"]["ecc_uncorrectable"]) for point in gpu["memory_history"]]
    assert (gpu["other_nodes"], history) == (["n1"], [("n1", 2), ("n2", 5)])
    assert [(one["node"], one["rule"], bool(one["cleared"])) for one in found["findings"]] == [("n1", "fatal", True)]
    assert [one["name"] for one in found["attempts"]] == ["reset"]
    assert "fatal in n1" in cli("evidence", "n2").out


def test_from_a_real_controller(cli, write, controller, tmp_path):  # noqa: F811
    asking = ["--controller", controller, "--token-file", write("t", token(Role.VIEWER))]
    assert cli("evidence", "GPU2", *asking, "--json", "--output", "out.json") == (0, "", "")
    assert [one["rule"] for one in json.loads((tmp_path / "out.json").read_text())["findings"]] == ["fatal-xid"]
    assert "Still open" in cli("evidence", "gpu2", *asking).out
    for arguments, cause in [
        (["a/b?", *asking], "no node is called 'a/b?'"),
        (["gpu2", *asking, "--output", "absent/x"], "cannot write absent/x"),
        (["gpu2", *asking[:3], write("n", token(Role.NODE))], "answered 403"),
    ]:
        result = cli("evidence", *arguments)
        assert (result.code, cause in result.err) == (1, True)


@pytest.mark.parametrize("width", [80, 120])
def test_status_shows_each_step(cli, write, controller, capsys, monkeypatch, width):  # noqa: F811
    out = cli("status", "--controller", controller, "--token-file", write("t", token(Role.VIEWER)), "--json").out
    status = msgspec.json.decode(out, type=FleetStatus)
    now = status.controller.time
    status.nodes[0].lifecycle = Progress(Step.BACK, now - 7325, "the end of its probation", 0)
    status.nodes[1].lifecycle = Progress(Step.EMPTYING, now - 60, "pod train/worker " * 9, 2)
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_status(status, False)
    out = capsys.readouterr().out
    words = " ".join(out.split())
    assert "gpu2 emptying 1m ago pod train/worker" in words
    assert "[2 relapses] gpu1 back 2h2m ago the end of its probation" in words
    assert max(map(len, out.splitlines())) <= width
