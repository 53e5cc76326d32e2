import pytest

from healthguard.model.report import Report
from tests.rules.rig import Rig, gpu, policy


@pytest.fixture
def rig():
    rig = Rig(policy("scope: node, when: silent, clear: 20s"))
    rig.run(600, gpu(), boot_id="a")
    return rig


def test_silence_opens_after_stale_after_and_clears_when_telemetry_returns(rig):
    rig.run(290)
    assert not rig.findings
    rig.run(10)
    assert rig.findings
    rig.run(30, gpu())
    assert not rig.findings


@pytest.mark.parametrize(
    "fields", [{"gpus": [gpu(util=None)]}, {"gpus": []}, {"signals": {"check.scratch": 0, "silent": 0}}]
)
def test_reports_without_a_usable_gpu_value_are_silence(rig, fields):
    for _ in range(31):
        rig.engine.ingest(Report("n1", **fields), rig.now)
        rig.run(10)
    assert rig.findings


def test_our_own_downtime_is_not_silence(rig):
    rig.now += 3600
    rig.engine.staleness.restart(rig.now)
    rig.run(290)
    assert not rig.findings


def test_a_powered_down_node_is_not_silent(rig):
    rig.run(400)
    rig.engine.staleness.stop_expecting(rig.node)
    assert rig.engine.next_deadline() == rig.now + 10
    rig.run(30)
    assert not rig.findings


def test_a_reboot_does_not_bring_silence_forward():
    rig = Rig(policy("scope: node, when: silent"), boot_grace=0)
    rig.run(600, gpu(), boot_id="a")
    rig.send(boot_id="b")
    rig.run(280)
    assert not rig.findings


def test_our_own_downtime_does_not_count_towards_for():
    rig = Rig()
    rig.send(gpu(temperature=99))
    rig.now += 3600
    rig.send(gpu(temperature=99))
    assert not rig.findings
