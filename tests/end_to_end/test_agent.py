"""The real agent, reporting to the real controller."""

import json
import subprocess
import sys

import pytest

from tests.end_to_end.agent import Agent, xid_text
from tests.end_to_end.running import PATIENCE, ROOT, scraping
from tests.standins.exporter import Exporter
from tests.standins.nvml import FakeNvml
from tests.standins.service import Answer, Service

FATAL = "fatal-xid"


@pytest.fixture
def nvml(tmp_path):
    return FakeNvml(tmp_path / "nvml")


@pytest.fixture
def agent(guard, nvml, tmp_path):
    with Agent(tmp_path / "agent", guard.url, env=nvml.env) as agent:
        yield agent


def node(guard):
    return guard.nodes().get("gpu1", {"findings": [], "gpus": [], "signals": {}})


def findings(guard, rule=FATAL):
    return [finding for finding in node(guard)["findings"] if finding["rule"] == rule]


def counts(guard, rule=FATAL):
    return [finding["count"] for finding in findings(guard, rule)]


def catch_up(agent, guard, nvml):
    """Logs a harmless Xid, and waits until it, and so all before it, has been judged."""
    before = sum(counts(guard, "application-xid"))
    agent.xid(31, pci=nvml.pci(1))
    agent.wait(lambda: sum(counts(guard, "application-xid")) > before, "the log to be read to its end")


def test_a_fault_from_before_the_start_acts_once_whatever_its_time_stamp(guard, agent, nvml):
    """Scenarios 5, 6 and 4."""
    agent.write(xid_text(pci=nvml.pci(0)), prefix="2001-01-01T00:00:00.000000+11:00 gpu1 kernel: ")
    agent.start(interval="1h")
    guard.start()
    agent.wait(lambda: counts(guard) == [1], "the finding")
    guard.post({"node": "gpu1", "boot_id": agent.boot_id, "events": [{"kind": "gpu_reset", "pci": nvml.pci(0)}]})
    agent.restart(interval="250ms")
    agent.wait(lambda: not findings(guard), "the repair to close it")
    for lose_state in (False, True):
        agent.restart(lose_state)
        catch_up(agent, guard, nvml)
        assert not findings(guard)
    agent.write(xid_text(pci=nvml.pci(0)), prefix="[    0.000001] ")
    agent.wait(lambda: counts(guard) == [1], "a new fault with an older time")
    assert node(guard)["versions"].keys() >= {"agent", "kernel", "driver"}
    assert agent.stop() == 0
    assert not nvml.held


def test_a_fault_that_was_unsent_at_a_reboot_takes_nothing_out(guard, agent, nvml):
    agent.start()
    agent.xid(pci=nvml.pci(0))
    agent.wait(agent.unsent, "the event to be on disk")
    agent.reboot()
    guard.start()
    agent.start()
    catch_up(agent, guard, nvml)
    assert not findings(guard)
    agent.wait(lambda: agent.unsent() == [], "the spool to empty")


def test_a_flood_is_one_finding_with_an_exact_count(guard, nvml, tmp_path):
    """A job's teardown logs a flood, with one fatal Xid in it. The controller is away for half of it."""
    with Agent(tmp_path / "agent", guard.url, env=nvml.env, kmsg=True) as agent:
        agent.start()
        flood = [xid_text(code, nvml.pci(0), f"pid={pid}") for pid in range(2500) for code in (45, 119)]
        agent.write(*flood, xid_text(79, nvml.pci(1)), *flood)
        agent.wait(lambda: sum(event["count"] for event in agent.unsent() or ()) == 10_001, "all to be on disk")
        assert (agent.state / "spool.json").stat().st_size < 3000
        guard.start()
        agent.write(xid_text(79, nvml.pci(1)), prefix="12,10002,0,-;")
        agent.write(*flood)
        agent.wait(lambda: sorted(counts(guard)) == [1, 7500], "the counts")


def test_agent_and_exporter_make_one_finding(guard, agent, nvml):
    with Exporter("gpu1") as exporter:
        gpus = exporter["gpu1"].gpus
        del gpus[2:]
        for index, gpu in enumerate(gpus):
            nvml.set(index, uuid=gpu.uuid, bus=gpu.bus)
        guard.start(sources=[scraping(exporter)])
        agent.start()
        agent.wait(lambda: len(exporter["gpu1"].requests) > 2 and node(guard)["gpus"], "the first scrapes")
        agent.xid(pci=gpus[0].pci)
        gpus[0].xid, scrapes = 79, len(exporter["gpu1"].requests)
        catch_up(agent, guard, nvml)
        agent.wait(lambda: len(exporter["gpu1"].requests) > scrapes + 2, "the gauge to be scraped")
        assert [(finding["subject"], finding["count"]) for finding in findings(guard)] == [(gpus[0].uuid, 1)]
        assert len(node(guard)["gpus"]) == 2


def test_a_hung_driver_is_unknown_and_stops_nothing(guard, agent, nvml):
    guard.write_rules({"name": "driver-hung", "for": "0s"}, {"name": "remap-failed", "for": "0s", "clear": "1s"})
    nvml.set(1, remap_failed=1)
    guard.start()
    agent.start()
    agent.wait(lambda: findings(guard, "remap-failed"), "the finding from NVML")
    nvml.hang(forever=True)
    catch_up(agent, guard, nvml)
    agent.wait(lambda: findings(guard, "driver-hung"), "the hang to be a finding")
    assert sorted(guard.rules("gpu1")) == ["application-xid", "driver-hung", "remap-failed"]
    assert agent.stop() == 0


def test_without_gpus_the_log_and_site_checks_still_count(guard, agent, nvml, tmp_path):
    rule = {"scope": "node", "severity": "ticket", "action": "cordon"}
    guard.write_rules(*({"name": name, "when": f"check.{name} >= 2", **rule} for name in ("nhc", "absent", "stuck")))
    script = 'test ! -e "$0" || { echo "ERROR: fan 3 has stopped"; exit 1; }'
    checks = [
        {"name": "nhc", "command": ["sh", "-c", script, f"{tmp_path}/bad"], "interval": "100ms", "exit_codes": {1: 2}},
        {"name": "absent", "command": ["./absent"]},
        {"name": "stuck", "command": ["sleep", "100"], "timeout": "100s"},
    ]
    nvml.unload()
    guard.start()
    agent.start(checks=checks, interval="1h")
    agent.wait(lambda: node(guard)["signals"].get("check.nhc") == 0, "a good result")
    assert (node(guard)["gpus"], node(guard)["findings"]) == ([], [])
    (tmp_path / "bad").touch()
    agent.xid()
    agent.wait(lambda: sorted(guard.rules("gpu1")) == [FATAL, "nhc"], "both findings")
    assert agent.stop() == 0


def test_xids_come_from_nvml_when_there_is_no_log(guard, agent, nvml):
    agent.kernel_log.unlink()
    guard.start()
    agent.start()
    agent.wait(lambda: nvml.watching, "the agent to listen")
    nvml.xid(0, 79)
    agent.wait(lambda: [finding["subject"] for finding in findings(guard)] == [nvml.uuid(0)], "the finding")


class Sink(Service):
    def accept(self, request):
        return Answer(200, b"{}")


def test_a_reading_is_sent_once_and_a_checks_result_each_time(nvml, tmp_path):
    checks = [{"name": f"c{code}", "command": ["sh", "-c", f"echo said {code}; exit {code}"]} for code in (1, 3)]
    with Sink() as sink, Agent(tmp_path / "agent", sink.url, env=nvml.env) as agent:

        def posted(has):
            return agent.wait(lambda: [*filter(has, (json.loads(one.body) for one in sink.requests))], "a report")

        agent.start(interval="1h", checks=checks)
        posted(lambda report: "gpus" in report)
        posted(lambda report: len(report.get("notes", ())) == 2)
        agent.xid()
        (report,) = posted(lambda report: "events" in report)
        assert "gpus" not in report
        assert (report["source"], report["boot_id"], report["uptime"] > 0) == ("agent", agent.boot_id, True)
        assert (report["signals"], report["notes"]) == ({"check.c1": 1}, {"check.c1": "said 1", "check.c3": "said 3"})


def test_it_loads_nothing_heavy_and_keeps_its_folder_to_itself(nvml, tmp_path):
    with Sink() as sink, Agent(tmp_path / "agent", sink.url, env=nvml.env | {"PYTHONPROFILEIMPORTTIME": "1"}) as agent:
        agent.start().xid()
        agent.wait(lambda: any(b"Xid" in request.body for request in sink.requests), "the event")
        imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in agent.log().splitlines()}
        assert "msgspec" in imported
        assert not imported & {"numpy", "sqlalchemy", "kubernetes", "aiohttp"}
        with open(f"/proc/{agent.process.popen.pid}/maps") as maps:
            assert "pydantic" not in maps.read()
        argv = [sys.executable, "-m", "healthguard", "agent", "--config", agent.folder / "agent.yaml"]
        second = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, cwd=ROOT)
        assert (second.returncode, "another agent" in second.stderr) == (1, True)
