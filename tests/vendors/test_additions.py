"""A new kind of event needs one row, and a new vendor one object."""

import json
import subprocess
import sys

import pytest

from healthguard import catalogue
from healthguard.adapters.sources.kernel_log import LogPosition
from healthguard.adapters.sources.machine import open_log
from healthguard.model.events import DeviceType, EventClass, EventKind, FirstRepair, Meaning, kernel_pattern
from tests.agent.test_gate import rig  # noqa: F401
from tests.cli.conftest import cli  # noqa: F401

DEAD_DISK = "toydisk <PCI>: controller is down"
MESSAGE = "toydisk 0000:c1:00.0: controller is down; will reset"


@pytest.fixture
def add_kind(monkeypatch):
    def add(device):
        meaning = Meaning(EventClass.FATAL, FirstRepair.REBOOT, "a disk has died")
        kind = EventKind(
            name="disk",
            meaning=meaning,
            device=device,
            log_prefixes=("toydisk ",),
            log_pattern=kernel_pattern(DEAD_DISK),
        )
        monkeypatch.setitem(catalogue.KINDS, kind.name, kind)

    return add


@pytest.mark.parametrize(
    ("device", "scope"), [(DeviceType.NONE, "node"), (DeviceType.PORT, "node"), (DeviceType.GPU, "gpu")]
)
def test_check_judges_a_new_kind(cli, tmp_path, add_kind, device, scope):  # noqa: F811
    (tmp_path / "dmesg").write_text(f"[ 12.000000] nvme nvme0: 64/0/0 queues\n[ 99.000000] {MESSAGE}\n")
    assert cli("check", "--json", "dmesg").json["nodes"][0]["findings"] == []
    add_kind(device)
    [node] = cli("check", "--json", "dmesg").json["nodes"]
    [finding] = node["findings"]
    assert (finding["scope"], finding["action"]) == (scope, "cordon")
    assert "a disk has died" in finding["summary"]


def test_the_agent_reads_a_new_kind_and_closes_the_gate(rig, tmp_path, add_kind):  # noqa: F811
    add_kind(DeviceType.NONE)
    (tmp_path / "kern.log").write_text(f"[ 99.000000] {MESSAGE}\n")
    log = open_log(tmp_path / "kern.log", "boot-1", LogPosition())
    [event] = log.read()
    log.close()
    assert (event.kind, event.pci, catalogue.first_repair(event)) == ("disk", "0000:c1:00", "reboot")
    rig.direct()
    rig.gate.see(event)
    assert rig.closed
    assert [cause.finding.subject for cause in rig.ask("verdict").local] == ["n1"]


WITH_A_THIRD_VENDOR = """
import sys
from healthguard.model.events import EventClass, EventKind, FirstRepair, Meaning, kernel_pattern
from healthguard.model.report import Gpu, Report
from healthguard.vendors import registry
from healthguard.vendors.base import SavedFormat, Vendor
from healthguard.vendors.metrics import Exporter, MetricRow
from healthguard.vendors.probes import GpuReading

class ToyProbe:
    def read(self, timeout):
        return GpuReading([Gpu("TOY-1", signals={"temperature": 43})])

    def close(self):
        pass

def parse_toy(text, node, file):
    return [Report(node, gpus=[Gpu(index=0, signals={"temperature": 41})])]

class Toy(Vendor):
    name = "toy"
    saved_formats = (SavedFormat("toy-smi", "TOY-SMI", "__main__:parse_toy"),)
    event_kinds = (
        EventKind(
            name="toy",
            meaning=Meaning(EventClass.FATAL, FirstRepair.RESET, "the toy broke"),
            log_prefixes=("toy ",),
            log_pattern=kernel_pattern("toy <PCI>: broke"),
        ),
    )

    def open_probe(self, on_event):
        return ToyProbe()

    def exporter(self):
        return Exporter((MetricRow("temperature", ("toy_celsius",)),), index_label="toy")

registry.VENDORS += (Toy(),)
from healthguard.cli.main import invoke
sys.exit(invoke(["check", "--json", *sys.argv[1:]]))
"""


@pytest.mark.parametrize(
    ("saved", "temperatures", "faults"),
    [
        ("TOY-SMI 1.0\n", [41], 0),
        ('toy_celsius{toy="0"} 42\ntoy_celsius{toy="1"} 44\n', [42, 44], 0),
        ("toy 0000:18:00.0: broke\n", [], 1),
        (None, [43], 0),
    ],
)
def test_check_reads_a_new_vendor(tmp_path, monkeypatch, saved, temperatures, faults):
    monkeypatch.setenv("HEALTHGUARD_KERNEL_LOG", str(tmp_path / "no-log"))
    (tmp_path / "saved").write_text(saved or "")
    files = [tmp_path / "saved"] if saved else []
    done = subprocess.run([sys.executable, "-c", WITH_A_THIRD_VENDOR, *files], capture_output=True, check=False)
    assert done.stdout, done.stderr
    [node] = json.loads(done.stdout)["nodes"]
    # The machine that runs this test may have real GPUs too.
    toys = [gpu for gpu in node["gpus"] if saved or gpu["uuid"] == "TOY-1"]
    assert [gpu["signals"].get("temperature") for gpu in toys] == temperatures
    assert sum("the toy broke" in finding["summary"] for finding in node["findings"]) == faults
