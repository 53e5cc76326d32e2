from contextlib import closing
from pathlib import Path

import pytest

from healthguard.adapters.sources.machine import open_probe
from healthguard.vendors.amd.probe import AmdProbe
from tests.clusters.processes import wait_for
from tests.standins.amd_smi import FakeAmdSmi
from tests.standins.nvml import FakeNvml


@pytest.fixture
def amd(tmp_path, monkeypatch):
    amd = FakeAmdSmi(tmp_path / "amd")
    monkeypatch.setenv("PATH", amd.env["PATH"])
    return amd


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    return FakeNvml(tmp_path / "nvml", gpus=1).apply(monkeypatch)


@pytest.fixture
def probe(amd, nvml):
    with closing(open_probe()) as probe:
        yield probe


def test_amd_gpus_are_named_once_and_again_when_indices_shift(amd, nvml, probe):
    nvml.unload()
    probe.read(30)
    reading = probe.read(30)
    assert (reading.error, reading.hung, reading.versions) == (None, False, {"driver": "6.10.5"})
    gpu = reading.gpus[1]
    assert (gpu.index, gpu.uuid, gpu.pci, gpu.model) == (1, "amd-1", "0000:c1:00", "MI300X")
    assert (gpu.signals["temperature"], gpu.signals["temperature_limit"]) == (51, 101)
    assert [command for command, _ in amd.runs] == ["metric", "static", "list", "metric"]
    amd.fit([1])
    [gpu] = probe.read(30).gpus
    assert (gpu.index, gpu.uuid, gpu.signals["temperature_limit"]) == (0, "amd-1", 101)


def test_one_makers_failure_does_not_make_its_gpus_go_missing(amd, nvml, probe):
    everyone = [(nvml.uuid(0), 0), ("amd-0", None), ("amd-1", None)]
    assert [(gpu.uuid, gpu.index) for gpu in probe.read(30).gpus] == everyone
    (amd.folder / "metric.json").unlink()
    reading = probe.read(30)
    assert [(gpu.uuid, gpu.index) for gpu in reading.gpus] == everyone
    assert [bool(gpu.signals) for gpu in reading.gpus] == [True, False, False]
    assert "amdgpu not found" in reading.error
    nvml.unload()
    assert probe.read(30).gpus is None


def test_amd_smi_without_amd_gpus_is_no_trouble_on_an_nvidia_machine(amd, probe):
    (amd.folder / "metric.json").unlink()
    reading = probe.read(30)
    assert (len(reading.gpus), reading.error) == (1, None)


def test_output_that_is_not_json_is_trouble(amd):
    (amd.folder / "metric.json").write_text("Segmentation fault")
    reading = AmdProbe(str(amd.program)).read(30)
    assert reading.gpus is None
    assert "no JSON" in reading.error


def test_a_hung_amd_smi_runs_once_and_is_ended_by_close(amd):
    (amd.folder / "hang").touch()
    with closing(AmdProbe(str(amd.program))) as probe:
        assert [probe.read(0.05).hung for _ in range(3)] == [True] * 3
        [(_, pid)] = wait_for(lambda: (amd.folder / "runs").exists() and amd.runs, "amd-smi to start")
        probe.close()
        assert not Path("/proc", pid).exists()
        (amd.folder / "hang").unlink()
        assert probe.read(30).hung is False


def test_a_hung_amd_smi_is_killed_when_patience_ends(amd):
    (amd.folder / "hang").touch()
    reading = AmdProbe(str(amd.program), kill_after=0.2).read(30)
    assert (reading.hung, reading.gpus) == (True, None)
    assert "did not answer" in reading.error
