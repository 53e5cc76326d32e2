import os
import subprocess
import sys

import pytest

from healthguard.adapters.sources import sysfs
from healthguard.adapters.sources.sysfs import PortReader
from healthguard.model.report import Port
from tests.clusters.processes import wait_for

FILES = {
    "state": "4: ACTIVE",
    "rate": "400 Gb/sec (4X NDR)",
    "link_layer": "InfiniBand",
    "counters/link_downed": "2",
    "counters/link_error_recovery": "3",
    "counters/symbol_error": "10",
    "counters/port_rcv_errors": "1",
    "counters/port_xmit_discards": "5",
    "counters/port_xmit_wait": "6",
    "counters/port_xmit_data": "100",
    "counters/port_rcv_data": "200",
    "hw_counters/rp_cnp_handled": "7",
}
SIGNALS = {
    "up": 1,
    "speed": 400,
    "link_downs": 2,
    "link_recoveries": 3,
    "errors": 11,
    "discards": 5,
    "transmit_wait": 6,
    "congestion_notices": 7,
    "sent": 400,
    "received": 800,
}


def adapter(root, name="mlx5_0", changed=None):
    device = root / "class/infiniband" / name
    for file, text in (FILES | (changed or {})).items():
        path = device / "ports/1" / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    (device / "board_id").write_text("MT_0000000838\n")
    (device / "device").mkdir()
    return device


def test_an_active_port(tmp_path):
    adapter(tmp_path)
    assert PortReader(tmp_path).read() == [Port("mlx5_0/1", SIGNALS, "MT_0000000838", "infiniband")]


def test_no_class_differs_from_no_ports(tmp_path):
    assert PortReader(tmp_path).read() is None
    (tmp_path / "class/infiniband").mkdir(parents=True)
    assert PortReader(tmp_path).read() == []


def test_a_port_that_is_down_has_no_speed(tmp_path):
    adapter(tmp_path, changed={"state": "1: DOWN", "rate": "10 Gb/sec (4X SDR)", "link_layer": "Ethernet"})
    [port] = PortReader(tmp_path).read()
    assert port.signals == {"up": 0, "link_downs": 2, "link_recoveries": 3, "errors": 11}
    assert port.link_layer == "ethernet"


def test_what_cannot_be_read_is_unknown(tmp_path):
    device = adapter(tmp_path, changed={"counters/symbol_error": "N/A (no PMA)", "counters/port_xmit_wait": "9" * 20})
    (device / "ports/1/state").unlink()
    (device / "ports/1/state").mkdir()
    (device.parent / "mlx5_9").symlink_to("gone")
    [port] = PortReader(tmp_path).read()
    assert set(SIGNALS) - set(port.signals) == {"up", "speed", "errors", "transmit_wait"}


def test_virtual_functions_are_left_out_where_they_show_a_parent(tmp_path):
    adapter(tmp_path, "mlx5_10")
    adapter(tmp_path, "mlx5_2")
    (adapter(tmp_path, "mlx5_3") / "device/physfn").symlink_to("../0000:18:00.0")
    assert [port.name for port in PortReader(tmp_path).read()] == ["mlx5_2/1", "mlx5_10/1"]


def test_what_the_agent_imports_is_light():
    code = "import sys, healthguard.adapters.sources.sysfs, healthguard.vendors.amd.smi; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "pydantic", "aiohttp"} & set(loaded)


@pytest.fixture
def opened(monkeypatch):
    """The path of each file that the reader opens."""
    paths, read = [], sysfs._read
    monkeypatch.setattr(sysfs, "_read", lambda path: paths.append(path) or read(path))
    return paths


@pytest.mark.parametrize("text", [None, "N/A (no PMA)"])
def test_a_file_that_fails_is_read_ever_less_often_until_it_works(tmp_path, opened, text):
    file, now = adapter(tmp_path) / "ports/1/counters/link_downed", 0
    file.unlink()
    file.write_text(text) if text else file.mkdir()
    reader, tried, errors = sysfs.PortReader(tmp_path, clock=lambda: now), [], set()
    for now in range(0, 4 * 3600, 60):
        opened.clear()
        assert reader.read()[0].signals["errors"] == 11
        tried += [now // 60] * opened.count(str(file))
        errors.add(reader.errors()["mlx5_0"])
    assert tried == [0, 1, 3, 7, 15, 31, 63, 123, 183]
    assert ["counters/link_downed" in error for error in errors] == [True]
    file.unlink() if text else file.rmdir()
    file.write_text("2\n")
    now += 3600
    assert (reader.read()[0].signals, reader.errors()) == (SIGNALS, {"mlx5_0": None})


def test_a_file_that_blocks_holds_up_no_other_adapter_and_is_then_left(tmp_path):
    file, now = adapter(tmp_path) / "ports/1/counters/link_downed", 0
    adapter(tmp_path, "mlx5_1")
    file.unlink()
    os.mkfifo(file)
    reader = sysfs.PortReader(tmp_path, clock=lambda: now)
    wait_for(lambda: [port.signals for port in reader.read(0.05)] == [{}, SIGNALS], "the other adapter")
    assert reader.errors()["mlx5_0"] == "does not answer"
    with file.open("w") as pipe:
        now = 60
        pipe.write("2\n")
    others = {name: value for name, value in SIGNALS.items() if name != "link_downs"}
    wait_for(lambda: reader.read()[0].signals == others, "a reading without the file")
    assert "slow to read" in reader.errors()["mlx5_0"]
