"""NVLink peers, nearest adapters and their firmware."""

import shutil

from healthguard.adapters.sources.sysfs import PortReader, add_nearest_nics
from healthguard.model.report import Gpu, Report
from tests.sources.test_sysfs import adapter
from tests.vendors.test_nvml import start  # noqa: F401


def test_peers_are_read_again_only_when_the_links_change(start):  # noqa: F811
    nvml, probe = start()
    nvml.set(1, links=[1] * 4, peers=[0x1A, 0x1A, 0x18, 0x18])
    nvml.set(2, links=[], peers=None)
    expected = [["nvswitch"], ["0000:18:00", "0000:1a:00"], None]
    assert [gpu.nvlink_peers for gpu in probe.read(30).gpus] == expected
    nvml.set(1, peers=[0x1A, 0x1A])
    assert [gpu.nvlink_peers for gpu in probe.read(30).gpus] == expected
    nvml.set(1, links=[1, 1, 0, 0])
    assert probe.read(30).gpus[1].nvlink_peers == ["0000:1a:00"]


def test_an_old_driver_tells_of_addresses_alone(start):  # noqa: F811
    nvml, probe = start(gpus=2, old=True)
    nvml.set(0, peers=[0x19])
    assert [gpu.nvlink_peers for gpu in probe.read(30).gpus] == [["0000:19:00"], None]


def machine(root, gpus, nics):
    """Each device is its path below /sys/devices, and its NUMA node."""

    def plug(link, path, numa):
        device = root / "devices" / path
        device.mkdir(parents=True)
        (device / "numa_node").write_text(f"{numa}\n")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(device)

    for path, numa in gpus:
        plug(root / "bus/pci/devices" / path[-12:], path, numa)
    for number, (path, numa) in enumerate(nics):
        device = adapter(root, f"mlx5_{number}")
        (device / "fw_ver").write_text("28.39.1002\n")
        (device / "device").rmdir()
        plug(device / "device", path, numa)
    report = Report("n1", gpus=[Gpu(pci=path[-12:-2]) for path, _ in gpus], ports=PortReader(root).read())
    add_nearest_nics(report, root)
    return report


def test_the_nearest_adapter_shares_a_bridge_or_else_a_numa_node(tmp_path):
    bridge = "pci0000:10/0000:10:01.0"
    gpus = [(f"{bridge}/0000:12:00.0", 0), (f"{bridge}/0000:13:00.0", 0)]
    gpus += [("pci0000:80/0000:81:00.0", 1), ("pci0000:c0/0000:c1:00.0", 2)]
    nics = [("pci0000:10/0000:10:02.0/0000:16:00.0", 0), (f"{bridge}/0000:14:00.0", 0), (f"{bridge}/0000:15:00.0", 0)]
    report = machine(tmp_path, gpus, [*nics, ("pci0000:90/0000:91:00.0", 1)])
    assert report.ports[0].firmware == "28.39.1002"
    expected = ["mlx5_1", "mlx5_2", "mlx5_3", None]
    assert [gpu.nic for gpu in report.gpus] == expected
    shutil.rmtree(tmp_path / "devices")
    add_nearest_nics(report, tmp_path)
    assert [gpu.nic for gpu in report.gpus] == expected, "sysfs was walked again"


def test_a_flat_bus_names_none(tmp_path):
    gpu, *nics = [(f"pci0000:00/0000:00:0{slot}.0", -1) for slot in (4, 5, 6)]
    assert machine(tmp_path, [gpu], nics).gpus[0].nic is None
