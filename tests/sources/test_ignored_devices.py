import os
from contextlib import closing

import pytest

from healthguard.adapters.sources.ignored_devices import IgnoredDevices
from healthguard.adapters.sources.machine import open_probe
from healthguard.adapters.sources.sysfs import PortReader
from healthguard.model.report import Event, Gpu, Port
from tests.sources.test_sysfs import adapter, opened  # noqa: F401
from tests.standins.nvml import FakeNvml

ALONE = {"ignored": 1}
GPUS = [Gpu(f"GPU-a{n}", n, f"0000:{n + 0x3A:02x}:00", signals={"lost": 0}) for n in range(2)]


@pytest.mark.parametrize(
    "entry", ["GPU-A1", "GPU-?1", "3b:00", "00000000:3B:00.0", "*:3b:*", "GPU-a1@gpu07", "0000:3b:00@GPU0*"]
)
def test_a_gpu_stays_listed_without_readings_also_when_it_is_gone(entry):
    ignored = IgnoredDevices([entry], node="gpu07.example.org")
    assert ignored.gpus(GPUS) == [GPUS[0], Gpu("GPU-a1", 1, "0000:3b:00", signals=ALONE)]
    assert ignored.gpus(GPUS[:1]) == [GPUS[0], Gpu("GPU-a1", None, "0000:3b:00", signals=ALONE)]
    assert [ignored.has_event(Event(code=79, pci=gpu.pci)) for gpu in GPUS] == [False, True]


@pytest.mark.parametrize(
    ("entry", "count"), [("0000:3b:00", 2), ("GPU-a1@gpu07", 2), ("GPU-a1", 1), ("0000:3b:00@gpu08", 1), ("*:3b:*", 1)]
)
def test_a_gpu_that_was_never_seen_is_listed_only_if_the_entry_is_surely_about_this_node(entry, count):
    assert len(IgnoredDevices([entry], node="gpu07").gpus(GPUS[:1])) == count


def test_a_lost_gpu_without_a_name_is_the_one_that_is_left_alone():
    lost = Gpu(index=1, signals={"lost": 1})
    assert IgnoredDevices(["3b:00"]).gpus([GPUS[0], lost]) == [GPUS[0], Gpu(None, 1, "0000:3b:00", signals=ALONE)]
    assert lost in IgnoredDevices(["3a:00"]).gpus([GPUS[0], lost])


def test_nvml_asks_it_only_who_it_is(tmp_path, monkeypatch):
    nvml = FakeNvml(tmp_path / "nvml", gpus=2).apply(monkeypatch)
    with closing(open_probe(ignored=IgnoredDevices([nvml.pci(0)]))) as probe:
        read, alone = probe.read(30).gpus
    assert (alone, read.signals["lost"]) == (Gpu(nvml.uuid(0), 0, nvml.pci(0), signals=ALONE), 0)


@pytest.mark.parametrize("entry", ["mlx5_12", "mlx5_12/1", "MLX5_1[2-5]", "a8:00", "0000:a8:00.1"])
def test_no_file_of_an_adapter_is_opened(tmp_path, opened, entry):  # noqa: F811
    adapter(tmp_path, "mlx5_1")
    device, on_bus = adapter(tmp_path, "mlx5_12"), tmp_path / "bus/pci/devices/0000:a8:00.1"
    (on_bus / "infiniband/mlx5_12/ports/1").mkdir(parents=True)
    (device / "device").rmdir()
    (device / "device").symlink_to(on_bus)
    reader = PortReader(tmp_path, ignored := IgnoredDevices(ports=[entry], sys=tmp_path))
    assert [ignored.has_event(Event("pcie", pci=pci)) for pci in ("0000:a8:00", "0000:a9:00")] == [True, False]
    read, alone = reader.read()
    assert (read.signals["up"], alone) == (1, Port("mlx5_12/1", ALONE))
    assert opened and not [path for path in opened if "mlx5_12" in path]
    os.rename(device, tmp_path / "gone")
    assert reader.read() == [read, alone]
