"""Faults whose end, or whose lasting, the kernel does not log."""

import os
from contextlib import closing

import pytest

from healthguard import catalogue
from healthguard.adapters.sources.failed_probes import FailedProbes
from healthguard.adapters.sources.kernel_log import LogPosition
from healthguard.adapters.sources.machine import open_log
from healthguard.agent.lost_mounts import FILE, LostMounts
from healthguard.model.events import EventClass
from healthguard.model.report import Event, Gpu
from tests.standins.host import H100, FakeHost

PCI = "0000:4c:00"
PROBE, DEAD_DISK = Event("gpu.probe-failed", pci=PCI), Event("host.nvme-dead")
WORKS = Gpu(pci=PCI, signals={"lost": 0})
FSTAB = """\
# /dev/sdq /old ext4 defaults 0 0
UUID=41aa / ext4 defaults 0 1
/dev/md0\t/scratch/\txfs\tnofail
/dev/sdx /never xfs nofail 0 0
/dev/sdy /by-hand xfs ro,noauto 0 0
UUID=77c1 /san xfs _netdev 0 0
files:/home /home nfs defaults 0 0
"""


@pytest.fixture
def host(tmp_path):
    return FakeHost(tmp_path / "host")


@pytest.mark.parametrize(("driver", "is_over"), [("nvidia", True), (None, False), ("nouveau", False)])
def test_a_failed_probe_is_over_if_the_driver_has_that_gpu(host, driver, is_over):
    host.fit(0x4B, H100, "nvidia")
    host.fit(0x4C, H100, driver)
    assert [FailedProbes(host).is_over(event) for event in (PROBE, Event(code=79, pci=PCI))] == [is_over, False]


def test_a_later_start_is_one_repair(host):
    probes = FailedProbes(host)
    probes.is_over(PROBE)
    assert not probes.repairs([Gpu(pci=PCI), Gpu(pci=PCI, signals={"lost": 1}), Gpu(pci="4b:00", signals={"lost": 0})])
    assert [(event.kind, event.pci) for event in probes.repairs([WORKS])] == [("gpu_reset", PCI)]
    assert not probes.repairs([WORKS])


def test_a_start_does_not_repair_a_fault_from_after_the_probe(host):
    probes = FailedProbes(host)
    probes.is_over(PROBE)
    probes.is_over(Event(code=79, pci=PCI))
    assert not probes.repairs([WORKS])


def kinds_in_log(path, host, messages):
    with closing(open_log(path, "1", LogPosition(), host=host)) as log:
        path.write_text("".join(f"3,{number},{number},-;{text}\n" for number, text in enumerate(messages)))
        return sorted(event.kind for event in log.read())


@pytest.mark.parametrize("create", [os.mkfifo, lambda path: path.touch()])
@pytest.mark.parametrize(
    ("transport", "model", "kind"),
    [("pcie", "Amazon Elastic Block Store  ", "volume"), ("tcp", "Linux", "volume"), ("pcie", "KX9", "filesystem")],
)
def test_a_volume_is_known_without_the_start_of_the_log(host, tmp_path, create, transport, model, kind):
    for name, text in {"transport": transport, "model": model, "address": "0000:00:1e.0"}.items():
        host.write(f"sys/class/nvme/nvme2/{name}", text)
    create(tmp_path / "log")
    stopped = "EXT4-fs (nvme2n1): Remounting filesystem read-only"
    assert kinds_in_log(tmp_path / "log", host, [stopped]) == [f"host.{kind}-failed"]


def test_in_a_file_an_old_usb_disconnect_does_not_excuse_the_root_disk(host, tmp_path):
    messages = [
        "usb 1-4: USB disconnect",
        *["cni0: port 3 is up"] * 60,
        "EXT4-fs (sda2): Remounting filesystem read-only",
    ]
    assert kinds_in_log(tmp_path / "log", host, messages) == ["host.filesystem-failed"]


@pytest.fixture
def boot(host, tmp_path):
    def boot(boot_id, *mounted):
        host.write("proc/self/mounts", "\n".join(f"/dev/a {at} xfs rw 0 0" for at in ("/", *mounted)))
        return LostMounts(tmp_path, boot_id, host)

    host.write("etc/fstab", FSTAB)
    return boot


def test_a_mount_that_a_reboot_does_not_bring_back_is_reported_once_in_each_boot(boot):
    before = boot("1", "/scratch", "/old", "/by-hand", "/home", "/san", "/tmp/job7")
    assert boot("1").check() is None
    before.see(DEAD_DISK)
    assert boot("1").check() is None
    event = boot("2").check()
    assert catalogue.classify(event) is EventClass.FATAL
    assert catalogue.describe(event) == "a disk failed before the reboot, and /scratch has not been mounted since"
    assert [boot("2").check(), boot("3").check()] == [None, event]
    assert [boot("4", "/scratch").check(), boot("5").check()] == [None, None]


def test_a_mount_that_is_only_slow_is_not_reported_in_the_next_boot(boot, host):
    boot("1", "/scratch").see(DEAD_DISK)
    slow = boot("2")
    assert (slow.check().kind, slow.check(), slow.is_waiting) == ("host.mount-lost", None, True)
    host.write("proc/self/mounts", "/dev/md0 /scratch xfs rw 0 0")
    assert (slow.check(), slow.is_waiting, boot("3").check()) == (None, False, None)


def test_a_new_fault_is_kept_when_a_slow_mount_comes(boot, host):
    boot("1", "/scratch").see(DEAD_DISK)
    (slow := boot("2")).check()
    host.write("proc/self/mounts", "/dev/md0 /scratch xfs rw 0 0")
    slow.see(DEAD_DISK)
    slow.check()
    assert boot("3").check().kind == "host.mount-lost"


def test_no_mount_is_missed_without_a_fault_or_once_it_is_given_up(boot, host, tmp_path):
    (tmp_path / FILE).write_text("{damaged")
    boot("1", "/scratch").see(Event("host.nvme-reset"))
    assert boot("2").check() is None
    boot("3", "/scratch").see(DEAD_DISK)
    host.write("etc/fstab", FSTAB.replace("/dev/md0", "#"))
    assert boot("4").check() is None
