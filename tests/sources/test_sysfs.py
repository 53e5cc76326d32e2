import subprocess
import sys

from healthguard.adapters.sources.sysfs import read_ports
from healthguard.model.report import Port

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
    assert read_ports(tmp_path) == [Port("mlx5_0/1", SIGNALS, "MT_0000000838", "infiniband")]


def test_no_class_differs_from_no_ports(tmp_path):
    assert read_ports(tmp_path) is None
    (tmp_path / "class/infiniband").mkdir(parents=True)
    assert read_ports(tmp_path) == []


def test_a_port_that_is_down_has_no_speed(tmp_path):
    adapter(tmp_path, changed={"state": "1: DOWN", "rate": "10 Gb/sec (4X SDR)", "link_layer": "Ethernet"})
    [port] = read_ports(tmp_path)
    assert port.signals == {"up": 0, "link_downs": 2, "link_recoveries": 3, "errors": 11}
    assert port.link_layer == "ethernet"


def test_what_cannot_be_read_is_unknown(tmp_path):
    device = adapter(tmp_path, changed={"counters/symbol_error": "N/A (no PMA)", "counters/port_xmit_wait": "9" * 20})
    (device / "ports/1/state").unlink()
    (device / "ports/1/state").mkdir()
    (device.parent / "mlx5_9").symlink_to("gone")
    [port] = read_ports(tmp_path)
    assert set(SIGNALS) - set(port.signals) == {"up", "speed", "errors", "transmit_wait"}


def test_virtual_functions_are_left_out_where_they_show_a_parent(tmp_path):
    adapter(tmp_path, "mlx5_10")
    adapter(tmp_path, "mlx5_2")
    (adapter(tmp_path, "mlx5_3") / "device/physfn").symlink_to("../0000:18:00.0")
    assert [port.name for port in read_ports(tmp_path)] == ["mlx5_2/1", "mlx5_10/1"]


def test_what_the_agent_imports_is_light():
    code = "import sys, healthguard.adapters.sources.sysfs, healthguard.vendors.amd.smi; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "pydantic", "aiohttp"} & set(loaded)
