import os
import tempfile
import time
from pathlib import Path

import pytest

from healthguard.tools.doctor import local
from tests.end_to_end.agent import Agent
from tests.end_to_end.running import Healthguard, scraping
from tests.notifiers.desks import SERVICES
from tests.standins.exporter import Exporter
from tests.standins.nvml import FakeNvml
from tests.standins.pagerduty import PagerDuty
from tests.standins.slack import Slack
from tests.standins.tracker import SECRET, Clock
from tests.standins.webhook import Webhook


@pytest.fixture
def exporter():
    with Exporter("gpu1", "gpu2", "gpu3") as exporter:
        yield exporter


def test_a_stock_exporter_gets_the_fields_to_add(doctor, cli, configure, exporter, tmp_path):
    exporter["gpu1"].set(ECC_SBE_VOL_TOTAL=None, ECC_DBE_VOL_TOTAL=None, CLOCKS_EVENT_REASONS=None)
    result = doctor(sources=[scraping(exporter)])
    assert (result.code, result.json["nodes"], result.json["gpus"]) == (0, 3, 6)
    assert [result.rules["power-brake"][key] for key in ("covered", "total")] == [4, 6]
    assert "DCGM_FI_DEV_CLOCKS_EVENT_REASONS" in result.rules["power-brake"]["fixes"][0]
    assert "THRESHOLD_SRM (only from release 4.8.2)" in result.rules["sram-threshold-exceeded"]["fixes"][0]
    assert result.rules["fatal-xid"]["partly"] == 6
    assert [len(node.requests) for node in exporter.nodes.values()] == [1, 1, 1]
    assert not (tmp_path / "state").exists()
    text = cli("doctor", "--config", configure(sources=[scraping(exporter)])).out
    assert "66%" in text and "gpu[1-3]" in text and "0 errors" in text


def test_one_failure_hides_no_other(doctor, exporter, nobody, tmp_path):
    exporter["gpu1"].hang, exporter["gpu2"].fail = True, 403
    (tmp_path / "state").touch()
    result = doctor(
        "--timeout=2s",
        "--controller=" + nobody,
        sources=[scraping(exporter), {"type": "exporter", "targets": [f"http://{nobody}"]}],
        schedulers=[{"type": "kubernetes", "kubeconfig": "absent"}, {"type": "slurm", "scontrol": "./absent"}],
        notify=[{"type": "slack", "url_file": "absent"}],
        rules=[{"name": "bad", "when": "tempreature > 1", "severity": "page"}],
    )
    assert set(result.errors) == {
        *("state", "policy", "controller.unreachable", "notifier.secret"),
        *("source.timeout", "source.failing", "scheduler.unreachable"),
    }
    assert result.one("source.failing", "403")["details"] == [exporter.url("gpu2")]
    assert result.one("scheduler.unreachable", "kubernetes") and result.one("scheduler.unreachable", "slurm")
    assert result.json["gpus"] == 2


def test_a_bug_in_one_check_is_a_result(doctor, exporter, monkeypatch):
    monkeypatch.delenv("HEALTHGUARD_DEBUG")
    monkeypatch.setattr("healthguard.tools.doctor.run.check_names", lambda snapshot: 1 / 0)
    result = doctor(sources=[scraping(exporter)])
    assert result.errors == ["doctor"] and result.rules["remap-failed"]["share"] == 1


@pytest.mark.parametrize("timeout", ["soon", "0s"])
def test_a_bad_timeout(cli, configure, timeout):
    result = cli("doctor", "--config", configure(), "--timeout", timeout)
    assert result.code == 1 and "--timeout" in result.err


def test_secrets_and_the_state_folder(doctor, monkeypatch, tmp_path):
    with tempfile.NamedTemporaryFile("w", dir="/tmp") as secret:
        os.chmod(secret.name, 0o644)
        result = doctor(secret_file=secret.name)
    assert result.one("secrets", "every user")["details"] == [str(Path(secret.name))]
    assert result.one("secrets", "too short")["severity"] == "error"
    # Root may write anywhere, so the kernel's answer is stood in for.
    monkeypatch.setattr(local.os, "access", lambda path, mode: Path(path) != tmp_path)
    assert "cannot write" in doctor().one("state")["summary"]


def test_the_recording_folder(doctor, tmp_path):
    (tmp_path / "file").touch()
    assert "recording folder" in doctor(record={"folder": "new", "max_size": "1MiB"}).json["passed"]
    assert doctor(record={"folder": "file/new"}).one("record", "is not a folder")
    assert doctor(record={"folder": "new", "max_size": "999999TiB"}).one("record", "can fill its disk")
    assert not (tmp_path / "new").exists()


def test_services_that_cannot_be_read_get_no_request(doctor, tmp_path, nobody):
    with PagerDuty() as pager, Slack() as slack, Webhook() as hook:
        (tmp_path / "key").write_text("short")
        (tmp_path / "slack").write_text(slack.url)
        (tmp_path / "gone").write_text(f"http://{nobody}/services/hunter2")
        notify = [
            {"type": "pagerduty", "url": pager.url, "routing_key_file": "key"},
            {"type": "slack", "url_file": "slack"},
            {"type": "slack", "url_file": "gone", "name": "old-chat"},
            {"type": "webhook", "url": hook.url},
        ]
        result = doctor(notify=notify, heartbeat={"url": hook.url})
        assert pager.requests + slack.requests + hook.requests == []
    assert result.errors == ["notifier.unreachable"] and result.one("notifier.unreachable", "old-chat: cannot connect")
    assert result.one("notifier.secret", "32 characters") and "hunter2" not in result.text
    assert {"slack (connection only)", "the heartbeat (connection only)"} <= set(result.json["passed"])


@pytest.mark.parametrize("kind", SERVICES)
def test_a_ticket_systems_credential_is_tried_by_reading(doctor, tmp_path, kind):
    with SERVICES[kind](Clock(time.time())) as service:
        (tmp_path / "secret").write_text(SECRET)
        assert doctor(notify=[service.settings()]).code == 0
        (tmp_path / "secret").write_text("revoked-token")
        result = doctor(notify=[service.settings()])
        assert result.errors == ["notifier.unauthorised"] and "revoked-token" not in result.text
        assert all(one.method == "GET" or "/search" in one.path for one in service.requests)
        assert not service.tickets and not service.violations


def test_agents_are_seen_through_the_controller(doctor, exporter, tmp_path):
    with Healthguard(tmp_path / "guard") as guard:
        guard.start(sources=[scraping(exporter)])
        # With no scheduler, a node keeps the name under which it was first heard.
        guard.wait(lambda: "gpu1" in guard.nodes(), "the first scrape")
        signals = {"lost": 0, "ecc_uncorrectable": 0, "memory_total": 40 * 2**30}
        gpus = [{"uuid": gpu.uuid, "index": gpu.index, "signals": signals} for gpu in exporter["gpu1"].gpus]
        guard.post({"node": "GPU1.lab", "source": "agent", "gpus": gpus})
        result = doctor(file=guard.config_file)
        assert (result.code, result.rules["gpu-lost"]["covered"], result.rules["fatal-xid"]["covered"]) == (0, 2, 2)
        assert result.one("values.disagree", "agent and exporter disagree on memory_total")["nodes"] == ["gpu1"]
        assert result.one("names.spelling")["details"] == ["GPU1.lab is gpu1"]
        assert "'train', not 'default'" in doctor("--controller", guard.url).one("controller.unreachable")["summary"]
        assert guard.pager.requests + guard.desk.requests == []


def test_the_configurations_secret_opens_its_controller(doctor, tmp_path):
    (tmp_path / "secret").write_text("0123456789abcdef")
    (tmp_path / "token").write_text("wrong")
    with Healthguard(tmp_path / "guard") as guard:
        guard.start(secret_file=str(tmp_path / "secret"))
        assert guard.request("GET", "/v1/senders")[0] == 401
        result = doctor(file=guard.config_file)
        assert "controller" in result.json["passed"] and result.errors == ["telemetry"]
        assert doctor("--token-file=token", file=guard.config_file).one("controller.unreachable", "refuses the token")


def test_a_real_agents_signals_count(doctor, tmp_path):
    nvml = FakeNvml(tmp_path / "nvml")
    with Healthguard(tmp_path / "guard") as guard, Agent(tmp_path / "agent", guard.url, env=nvml.env) as agent:
        guard.start()
        agent.start()
        guard.wait(lambda: guard.nodes().get("gpu1", {}).get("gpus"), "the agent's GPUs")
        result = doctor(file=guard.config_file)
    assert result.code == 0 and "run the agent on" not in result.text
    for name in ("fatal-xid", "uncorrectable-ecc", "gpu-lost", "sustained-thermal-throttle", "driver-hung"):
        assert result.rules[name]["share"] == 1
