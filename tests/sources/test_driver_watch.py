"""When a driver has failed, and when Fabric Manager is down. Most cases are healthy machines that look alike."""

import shutil
from contextlib import closing

import pytest
from msgspec.structs import replace

from healthguard.adapters.formats.sections import Saved
from healthguard.adapters.sources.driver_watch import LONGEST_INSTALL, UNSEEN_INSTALL, DriverWatch
from healthguard.adapters.sources.machine import open_probe
from healthguard.agent.snapshot import machine_report
from healthguard.config.policies import load_policy
from healthguard.model.report import Gpu
from healthguard.tools.check import check, exit_code
from healthguard.vendors.amd.driver import DRIVER as AMD
from healthguard.vendors.nvidia.driver import DRIVER as NVIDIA
from healthguard.vendors.nvidia.fabric_watch import SEARCH_GAP, STAYED, FabricManagerWatch
from healthguard.vendors.probes import GpuReading, ToolFailure
from tests.standins.host import AMD_GRAPHICS, BMC, H100, MI210, MI300, RTX, SWITCH, FakeHost
from tests.standins.nvml import Error, FakeNvml

NO_LIBRARY, NO_DRIVER, MISMATCH, BROKEN = (GpuReading(error="it fails", failure=one) for one in ToolFailure)
CRASHED, EMPTY, WORKS = GpuReading(error="it fails"), GpuReading([]), GpuReading([Gpu(pci="0000:01:00")])


class Tool:
    def __init__(self, reading):
        self.reading = reading

    def read(self, timeout):
        return replace(self.reading, signals={}, notes={})


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    return FakeHost(tmp_path / "host")


def watch_of(host, reading, driver=NVIDIA, **more):
    return DriverWatch(reading and Tool(reading), driver, host, clock=host.clock, **more)


def failed(watch):
    return watch.read(1).signals.get("driver_failed")


@pytest.mark.parametrize(
    ("driver", "kind", "bound", "reading", "cause"),
    [
        (NVIDIA, H100, None, NO_DRIVER, "nvidia is not loaded in kernel 6.8.0-51-generic, with 1 GPU on"),
        (NVIDIA, RTX, None, NO_DRIVER, "nvidia is not loaded"),
        (NVIDIA, H100, "nouveau", NO_DRIVER, "nouveau has the 1 GPU on the PCI bus, in place of nvidia"),
        (NVIDIA, H100, "nvidia", MISMATCH, "it fails; the loaded module is nvidia 570.86.15"),
        (NVIDIA, H100, "nvidia", BROKEN, "it fails"),
        (NVIDIA, H100, "nvidia", EMPTY, "NVML lists no GPU"),
        (AMD, MI300, None, CRASHED, "amdgpu is not loaded"),
        (AMD, MI210, None, CRASHED, "amdgpu is not loaded"),
    ],
)
def test_a_failure_has_its_cause_and_ends_when_the_driver_works(host, driver, kind, bound, reading, cause):
    host.fit(1, kind, bound)
    watch = DriverWatch(tool := Tool(reading), driver, host)
    assert failed(watch) == 1
    assert cause in watch.read(1).notes["driver_failed"]
    tool.reading = WORKS
    assert (failed(watch), watch.read(1).notes) == (0, {})


def test_a_loaded_module_that_took_no_gpu(host):
    host.fit(1, MI300)
    host.write("sys/module/amdgpu/refcnt", 0)
    assert "amdgpu is loaded, and has not started" in watch_of(host, CRASHED, AMD).read(1).notes["driver_failed"]


HEALTHY = {
    "no GPU": (lambda host: host.fit(1, BMC, "ast"), NO_DRIVER),
    "only a switch": (lambda host: host.fit(1, SWITCH), NO_DRIVER),
    "a card for the screen": (lambda host: host.fit(1, RTX, boot_vga=1), NO_DRIVER),
    "a spare card and no library": (lambda host: host.fit(1, RTX, "nouveau", boot_vga=0), NO_LIBRARY),
    "graphics in the CPU": (lambda host: host.fit(1, AMD_GRAPHICS), CRASHED),
    "given to a VM": (lambda host: host.fit(1, H100, "vfio-pci"), NO_DRIVER),
    "kept for a VM": (lambda host: host.fit(1, MI300, driver_override="vfio-pci"), CRASHED),
    "between two VMs": (lambda host: (host.fit(1, H100, "nvgrace_gpu_vfio_pci"), host.fit(2, H100)), NO_DRIVER),
    "a virtual function": (lambda host: host.fit(1, MI300, physfn=""), CRASHED),
    "no library": (lambda host: host.fit(1, H100, "nvidia"), NO_LIBRARY),
    "a stub library": (lambda host: host.fit(1, H100, "nvidia"), NO_DRIVER),
    "no permission, or a crash": (lambda host: host.fit(1, H100, "nvidia"), CRASHED),
    "no amd-smi": (lambda host: host.fit(1, MI300, "amdgpu"), None),
    "a broken amd-smi": (lambda host: host.fit(1, MI300, "amdgpu"), CRASHED),
    "an old library in a pod": (lambda host: (host.fit(1, H100, "nvidia"), host.in_pod(host_pid=True)), MISMATCH),
    "a pod that lost its devices": (lambda host: (host.fit(1, H100, "nvidia"), host.in_pod()), BROKEN),
    "no device files": (lambda host: (host.fit(1, H100, "nvidia"), shutil.rmtree(host.root / "dev")), EMPTY),
    "a host library beside a driver container": (
        lambda host: (host.fit(1, H100, "nvidia"), host.write("run/nvidia/driver/usr/bin/nvidia-smi")),
        MISMATCH,
    ),
}


@pytest.mark.parametrize("once", [False, True])
@pytest.mark.parametrize(("build", "reading"), HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_machine_is_never_blamed(host, build, reading, once):
    build(host)
    for driver in (NVIDIA, AMD):
        watch = watch_of(host, CRASHED if driver is AMD and reading else reading, driver, once=once)
        assert not failed(watch)
        host.wait(2 * LONGEST_INSTALL)
        assert not failed(watch)
    if reading is EMPTY:
        assert watch_of(host, reading).read(1).gpus is None


@pytest.mark.parametrize(("driver", "kind", "reading"), [(NVIDIA, H100, NO_LIBRARY), (AMD, MI300, None)])
def test_a_pod_waits_for_each_install_and_needs_no_tool_to_see_the_driver_return(host, driver, kind, reading):
    host.in_pod()
    watch = watch_of(host, reading, driver)
    for _ in ("the first install", "an upgrade"):
        host.fit(1, kind)
        assert failed(watch) is None
        host.wait(UNSEEN_INSTALL - 1)
        assert failed(watch) is None
        assert failed(watch_of(host, reading, driver, once=True)) is None
        host.wait(1)
        assert failed(watch) == 1
        host.fit(1, kind, driver.module)
        assert failed(watch) == 0


def test_an_installer_excuses_the_driver_but_not_for_ever(host):
    host.fit(1, H100)
    watch = watch_of(host, NO_DRIVER)
    host.run(70, "nvidia-installer")
    assert failed(watch) is None
    assert "nvidia-installer is running" in watch.read(1).error
    host.wait(LONGEST_INSTALL)
    assert failed(watch_of(host, NO_DRIVER, once=True)) == 1
    host.run(71, "dkms")
    assert failed(watch_of(host, NO_DRIVER, once=True)) is None
    assert failed(watch) == 1


def test_one_look_at_a_host_without_the_library_waits_from_the_boot(host):
    host.fit(1, H100)
    assert failed(watch_of(host, NO_LIBRARY, once=True)) == 1
    host.write("proc/uptime", "600.00 1.00")
    assert failed(watch_of(host, NO_LIBRARY, once=True)) is None


def test_gpus_that_were_read_count_when_they_leave_the_bus(host):
    watch = DriverWatch(tool := Tool(WORKS), NVIDIA, host)
    assert failed(watch) == 0
    tool.reading = NO_DRIVER
    assert failed(watch) == 1


def test_a_gpu_that_is_left_alone_needs_no_driver(host):
    host.fit(1, H100)
    assert failed(watch_of(host, NO_DRIVER, ignored=["0000:01:00"])) == 0


def test_check_calls_a_mismatch_unhealthy_with_the_real_nvml_binding(host, tmp_path, monkeypatch):
    nvml = FakeNvml(tmp_path / "nvml", gpus=1).apply(monkeypatch)
    nvml.system(error=Error.VERSION_MISMATCH)
    host.fit(0x18, H100, "nvidia")
    with closing(open_probe(once=True, host=host)) as probe:
        [verdict] = check(Saved([machine_report("gpu1", None, probe.read(30))]), load_policy([]), 1e9)
        assert exit_code([verdict]) == 2
        assert "version mismatch" in verdict.findings[0].summary
        nvml.recover()
        assert probe.read(30).signals["driver_failed"] == 0


def test_a_library_that_was_updated_on_disk_is_loaded_again(host, tmp_path, monkeypatch):
    nvml = FakeNvml(tmp_path / "nvml", gpus=1).apply(monkeypatch)
    folder = shutil.copytree(nvml.env["LD_LIBRARY_PATH"], tmp_path / "lib")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    with closing(open_probe(host=host)) as probe:
        assert all(probe.read(30).gpus for _ in range(2))
        assert len(set(nvml.inits)) == 1
        shutil.copy(folder / "libnvidia-ml.so.1", folder / "new")
        (folder / "new").replace(folder / "libnvidia-ml.so.1")
        assert all(probe.read(30).gpus for _ in range(3))
        assert len(set(nvml.inits)) == 2


SWITCHES, CONFIG = "proc/driver/nvidia-nvswitch/devices/0000:05:00.0/information", "nvswitch/fabricmanager.cfg"


def annotated(watch, **signals):
    reading = GpuReading([Gpu(index=0, signals={"nvlinks_up": 18} | signals, nvlink_peers=["nvswitch"])])
    watch.annotate(reading)
    return reading


def down(watch):
    return annotated(watch).signals.get("fabric_manager_down")


def test_fabric_manager_dies_and_starts_again(host):
    host.write(SWITCHES)
    watch = FabricManagerWatch(host, host.clock)
    host.run(90, "nv-fabricmanager")
    assert down(watch) == 0
    host.run(90, "nv-fabricmanager", state="Z")
    assert down(watch) == 1
    watch.annotate(without_driver := GpuReading())
    assert not without_driver.signals
    host.run(91, "nv-fabricmanager")
    assert down(watch) == 0


def test_fabric_manager_is_not_missed_where_it_cannot_be_seen_or_has_no_links(host):
    host.write(SWITCHES)
    FabricManagerWatch(host).annotate(without_links := GpuReading([Gpu(index=0)]))
    assert not without_links.signals
    host.in_pod()
    assert down(FabricManagerWatch(host)) is None


@pytest.mark.parametrize(("age", "missed"), [(3, None), (STAYED, 1)])
def test_without_switches_on_the_bus_only_a_fabric_manager_that_stayed_is_missed(host, age, missed):
    watch = FabricManagerWatch(host, host.clock)
    assert down(watch) is None
    host.wait(SEARCH_GAP)
    host.run(90, "nv-fabricmanager", age=age)
    assert down(watch) == 0
    host.end(90)
    assert down(watch) == missed


@pytest.mark.parametrize(
    ("text", "waiting"),
    [
        ("LOG_LEVEL=4\r\nFABRIC_MODE=1\r\n", 0),
        ("\ufeff FABRIC_MODE = 2", 0),
        ("SHARED_FABRIC_MODE=1", 0),
        ("#FABRIC_MODE=1\nFABRIC_MODE=0\nFABRIC_MODE_RESTART=1", 1),
    ],
)
def test_waiting_is_normal_in_the_modes_for_virtual_machines(host, text, waiting):
    def judged():
        return annotated(FabricManagerWatch(host), fabric_waiting=1).gpus[0].signals["fabric_waiting"]

    assert judged() == 1
    host.write(f"usr/share/nvidia/{CONFIG}", text)
    assert judged() == waiting
    host.write(f"usr/share/nvidia/{CONFIG}", f"FABRIC_MODE={waiting}")
    host.run(90, "nv-fabricmanager", "-c", f"/etc/{CONFIG}")
    host.write(f"proc/90/root/etc/{CONFIG}", text)
    assert judged() == waiting
