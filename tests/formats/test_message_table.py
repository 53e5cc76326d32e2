"""The built-in kernel messages, each beside the lines that only look like it."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthguard import catalogue
from healthguard.adapters.formats.kernel_log import log_events, looks_like_kernel_log, may_hold_faults, parse_kernel_log
from healthguard.adapters.formats.kernel_messages import MessageParser, fault_keywords
from healthguard.message_table import builtin_kinds, builtin_meanings
from healthguard.model.patterns import compile_pattern
from healthguard.model.report import Event

ROOT = "pcieport 0000:4b:01.0: AER: "
FATAL = ROOT + "Uncorrected (Fatal) error received: 0000:4c:00.0"
NON_FATAL = ROOT + "Multiple Uncorrectable (Non-Fatal) error message received from 0000:4c:00.0"
CONTAINED = "pcieport 0000:4b:01.0: DPC: containment event, status:0x1f01 source:0x0000"
FAILED, RECOVERED = ROOT + "device recovery failed", ROOT + "device recovery successful"
MLX5_TOLD = "mlx5_core 0000:4c:00.0: mlx5_pci_err_detected Device state = 1 pci_status: 1. Enter, pci channel state = 2"
NVME_DOWN = "nvme nvme3: controller is down; will reset: CSTS=0xffffffff, PCI_STATUS=0x10"
PROBE = "nvidia: probe of 0000:4c:00.0 failed with error -1"
USER_ACCESS = "mce: Uncorrected hardware memory error in user-access at 51c0de400"
PAGE = "Memory failure: 0x51c0de: recovery action for "
EDAC_UE = "EDAC MC3: 1 UE memory read error on CPU_SrcID#1_MC#1_Chan#0_DIMM#0 (channel:0 slot:0)"
NVME_DEAD = "nvme nvme3: Disabling device after reset failure: -19"
NVME_FOUND, NVME_UP = "nvme nvme3: pci function 0000:00:1d.0", "nvme nvme3: 32/0/0 default/read/poll queues"
EBS = "pci 0000:00:1d.0: [1d0f:8061] type 00 class 0x010802"
MIRROR = "md/raid1:md2: Disk failure on nvme3n1p2, disabling device."
LOADED = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  575.57.08"
ONE_FAILED = "NVRM: The NVIDIA probe routine failed for 1 device(s)."
NO_GPU = "NVRM: None of the NVIDIA devices were initialized."
MLX5_STOPPED = MLX5_TOLD.replace("state = 2", "state = 1")
MEMORY_SECTION = "{6}[Hardware Error]:   section_type: memory error"
UNSUPPORTED = "NVRM: installed in this system is not supported by the"
LINK_RESET = ROOT + "Root Port link has been reset (0)"
SATA_FAILED = "ata3.00: failed command: WRITE FPDMA QUEUED"
XFS_ADVICE = "XFS (dm-4): Please unmount the filesystem and rectify the problem(s)"
UNPLUGGED = "usb 2-1: USB disconnect, device number 4"


def bus_error(driver, severity="Uncorrected (Fatal)"):
    return f"{driver} 0000:4c:00.0: PCIe Bus Error: severity={severity}, type=Transaction Layer, (Receiver ID)"


def stuck(driver, address="0000:4c:00.0"):
    return f"{driver} {address}: AER: can't recover (no error_detected callback)"


def read_only(device):
    return f"EXT4-fs ({device}): Remounting filesystem read-only"


def exception(status):
    return f"mce: [Hardware Error]: CPU 17: Machine Check Exception: 5 Bank 9: {status}"


def journal_aborted(device):
    return [
        f"Aborting journal on device {device}-8.",
        f"EXT4-fs error (device {device}): f:8: Detected aborted journal",
    ]


OF_FABRIC_MANAGER = ("fabric-link-failed", "fabric-multicast-failed")
FAULTS = [
    ("gpu-pcie-failed", [FATAL, bus_error("nvidia"), stuck("nvidia"), stuck("snd_hda_intel"), FAILED]),
    ("gpu-pcie-failed", [FATAL, bus_error("pcieport"), stuck("xhci_hcd", "0000:4d:00.0"), stuck("nvidia"), FAILED]),
    ("gpu-pcie-failed", [CONTAINED, stuck("nvidia"), FAILED]),
    ("gpu-pcie-failed", [FATAL, bus_error("amdgpu"), stuck("snd_hda_intel"), FAILED]),
    ("gpu-pcie-failed", [bus_error("nvidia", "Uncorrectable (Fatal)")]),
    ("gpu-pcie-error", [FATAL, bus_error("amdgpu"), RECOVERED]),
    ("gpu-pcie-error", [NON_FATAL, bus_error("nvidia", "Uncorrected (Non-Fatal)"), stuck("nvidia"), FAILED]),
    ("gpu-pcie-error", [FATAL, RECOVERED, stuck("nvidia")]),
    ("adapter-pcie-failed", [FATAL, bus_error("mlx5_core"), MLX5_TOLD, FAILED]),
    ("adapter-pcie-failed", [CONTAINED, MLX5_TOLD, FAILED]),
    ("adapter-pcie-failed", [FATAL, stuck("efa"), FAILED]),
    ("adapter-pcie-error", [FATAL, bus_error("mlx5_core"), MLX5_TOLD, RECOVERED]),
    ("gpu-pcie-failed", ["[drm] PCI error: detected callback, state(2)!!", FAILED]),
    ("adapter-pcie-failed", [FATAL, bus_error("nvidia-nvswitch"), stuck("nvidia-nvswitch"), FAILED]),
    ("adapter-pcie-failed", [NON_FATAL, MLX5_STOPPED, FAILED]),
    ("adapter-pcie-failed", [MLX5_TOLD]),
    ("adapter-pcie-failed", [FATAL, bus_error("efa"), NON_FATAL.replace("4b", "16")]),
    ("adapter-pcie-error", [bus_error("ice"), "ice 0000:4c:00.0: Device recovery from fatal error successful"]),
    ("pcie-failed", [FATAL, FAILED]),
    ("pcie-failed", [FATAL]),
    ("pcie-failed", [CONTAINED, FATAL]),
    ("pcie-failed", [FATAL, bus_error("nvme"), FAILED]),
    ("pcie-failed", [FATAL, bus_error("vfio-pci"), FAILED]),
    ("probe-failed", [PROBE, ONE_FAILED, LOADED]),
    ("probe-failed", [PROBE, ONE_FAILED, NO_GPU, PROBE, ONE_FAILED, LOADED]),
    ("probe-failed", [PROBE, ONE_FAILED, NO_GPU, LOADED, PROBE, ONE_FAILED, NO_GPU]),
    ("probe-failed", [PROBE, ONE_FAILED, NO_GPU, ONE_FAILED.replace("failed", "was not called"), LOADED]),
    ("adapter-probe-failed", ["mlx5_core 0000:4c:00.0: probe with driver mlx5_core failed with error -110"]),
    ("gpu-too-hot", ["amdgpu 0000:4c:00.0: WARN: GPU thermal throttling temperature reached, expect less. HBM."]),
    ("memory-page-lost", ["[Hardware Error]: Uncorrected, software restartable error."]),
    ("memory-page-lost", ["[Hardware Error]: Deferred error, no action required.", EDAC_UE]),
    ("memory-page-lost", ["{6}[Hardware Error]:  Error 0, type: recoverable", MEMORY_SECTION, PAGE + "LRU: Recovered"]),
    ("memory-page-lost", ["{6}[Hardware Error]:  Error 0, type: recoverable", MEMORY_SECTION]),
    ("firmware-fatal-undated", ["[Hardware Error]: System Fatal error."]),
    ("nvme-dead", [NVME_FOUND, NVME_UP, NVME_DEAD]),
    ("nvme-dead", [NVME_DOWN, NVME_DEAD, MIRROR.replace("nvme3", "nvme31")]),
    ("raid-failed", ["md/raid0:md2: Disk failure on nvme3n1 detected, failing array."]),
    ("raid-failed", [MIRROR, "md/raid:md2: Cannot continue operation (2/6 failed)."]),
    ("nvme-dead", [EBS.replace("1d.0", "1e.0"), NVME_FOUND, NVME_UP, NVME_DEAD]),
    ("nvme-reset", ["nvme nvme3: Device not ready; aborting reset, CSTS=0x1"]),
    ("nvme-mirror-dead", [NVME_DOWN, NVME_DEAD, MIRROR]),
    ("nvme-mirror-dead", [NVME_DOWN, MIRROR, NVME_DEAD]),
    ("nvme-mirror-dead", [MIRROR, NVME_DEAD]),
    ("nvme-volume-lost", [EBS, NVME_FOUND, NVME_UP, NVME_DOWN, NVME_DEAD]),
    ("nvme-probe-failed", [NVME_FOUND, "nvme nvme3: Removing after probe failure status: 0"]),
    ("nvme-probe-failed", ["nvme 0000:4c:00.0: probe with driver nvme failed with error -19"]),
    ("mount-lost", ["healthguard: not mounted after the reboot: /scratch"]),
    ("filesystem-failed", [NVME_FOUND, NVME_UP, read_only("nvme3n1")]),
    ("filesystem-failed", [" connection2:0: detected conn error (1020)", read_only("sda1")]),
    ("filesystem-failed", [read_only("sda1"), "EXT4-fs (sda2): mounted filesystem with ordered data mode."]),
    ("filesystem-remounted", [read_only("sda1"), "EXT4-fs (sda1): mounted filesystem with ordered data mode."]),
    *(("volume-failed", [read_only(name)]) for name in ("sdk", "xvdba", "vdb", "nvme0n5", "dm-41", "drbd1002")),
    ("volume-failed", [EBS, NVME_FOUND, NVME_UP, read_only("nvme3n1")]),
    ("volume-failed", [NVME_FOUND, NVME_UP, 'nvme nvme3: new ctrl: NQN "nqn.2020-01.org:a"', read_only("nvme3n1")]),
    ("volume-failed", [NVME_FOUND, NVME_UP, "XFS (nvme3n1): Block device removal (0x20).  Shutting down filesystem."]),
    ("volume-failed", ["device-mapper: multipath: 252:2: Failing path 8:48.", read_only("dm-2")]),
    ("volume-failed", ["EXT4-fs (nvme1n1p1): shut down requested (2)"]),
    ("probe-failed", [PROBE, "NVRM: The NVIDIA probe routine failed for 1 device(s)."]),
    ("probe-failed", ["amdgpu 0000:4c:00.0: probe with driver amdgpu failed with error -62"]),
    ("probe-failed", ["NVRM: ignoring the legacy GPU 0000:02:00.0", PROBE.replace("4c", "02"), PROBE]),
    ("switch-probe-failed", ["nvidia-nvswitch: probe of 0000:85:00.0 failed with error -5"]),
    ("gpu-too-old", ["NVRM: installed in this system is not supported by open", PROBE]),
    (
        "nvlink-training-failed",
        ["NVRM: GPU2 knvlinkUpdatePostRxDetectLinkMask_IMPL: Failed to update Rx Detect Link mask!"],
    ),
    ("ring-reset-failed", ["amdgpu 0000:4c:00.0: amdgpu: Ring comp_1.2.0 reset failed"]),
    ("machine-check", [exception("f200000000100135"), "mce: [Hardware Error]: RIP !INEXACT! 10:<ffffffff8100>"]),
    ("machine-check", ["Kernel panic - not syncing: Fatal local machine check"]),
    ("memory-uncorrected", [USER_ACCESS, EDAC_UE, PAGE + "dirty LRU page: Recovered", exception("bd80000000100134")]),
    ("memory-uncorrected", [USER_ACCESS, PAGE + "reserved kernel page: Failed", "mce: Memory error not recovered"]),
    ("memory-page-lost", [USER_ACCESS, PAGE + "dirty LRU page: Recovered", "mce: Memory error not recovered"]),
    ("memory-uncorrected", [PAGE + "dirty page: Recovered", EDAC_UE]),
    (
        "memory-page-lost",
        [PAGE + "dirty page: Recovered", exception("bc00000000000000"), "mce: Memory error not recovered"],
    ),
    ("memory-page-lost", [exception("bd80000000100134")]),
    ("memory-page-lost", [EDAC_UE.replace("read", "scrubbing")]),
    ("firmware-fatal", ["{4}[Hardware Error]: event severity: fatal", "{4}[Hardware Error]:  Error 0, type: fatal"]),
    ("firmware-fatal-undated", ["[Hardware Error]: event severity: fatal"]),
    ("nvme-dead", [NVME_DOWN, "nvme nvme3: Removing after probe failure status: -19"]),
    ("nvme-dead", [NVME_DOWN, "nvme nvme4: 32/0/0 default/read/poll queues"]),
    ("nvme-reset", [NVME_DOWN, "nvme nvme3: 32/0/0 default/read/poll queues"]),
    ("filesystem-failed", [read_only("md127")]),
    ("filesystem-failed", ["XFS (dm-2): Log I/O Error Detected.  Shutting down filesystem"]),
    ("filesystem-failed", ["BTRFS info (device sdc2: state EA): forced readonly"]),
    ("filesystem-failed", ["BTRFS info (device sdc2 state EA): forced readonly"]),
    ("filesystem-failed", [UNPLUGGED, read_only("nvme0n1p2")]),
    ("filesystem-failed", [UNPLUGGED, *["sd 0:0:0:0: a message"] * 60, read_only("sda2")]),
    ("volume-failed", [UNPLUGGED, read_only("sdf1")]),
    ("volume-failed", ["device-mapper: snapshots: Invalidating snapshot: Unable to allocate.", read_only("dm-9")]),
    # Parts of a fault, as a short paste or `grep NVRM` leaves them.
    ("probe-failed-unnamed", [ONE_FAILED]),
    ("probe-failed-unnamed", [UNSUPPORTED]),
    ("probe-failed-unnamed", [UNSUPPORTED, ONE_FAILED, LOADED]),
    ("probe-failed-unnamed", [ONE_FAILED, NO_GPU, ONE_FAILED, NO_GPU]),
    ("probe-failed", [UNSUPPORTED, PROBE, UNSUPPORTED, ONE_FAILED, NO_GPU]),
    ("gpu-too-old", ["NVRM: The NVIDIA GPU 0000:4c:00.0 (PCI ID: 10de:1db6) is not supported by open", ONE_FAILED]),
    ("gpu-pcie-failed", [bus_error("pcieport"), stuck("nvidia"), FAILED]),
    ("gpu-pcie-failed", ["pcieport 0000:4b:01.0: DPC: ERR_FATAL detected", stuck("nvidia")]),
    ("gpu-pcie-failed", [FATAL.replace("error", "Error message"), stuck("nvidia")]),
    ("gpu-pcie-failed", [FATAL, "nvidia 0000:4c:00.0: device has no AER-aware driver", FAILED]),
    *(("pcie-failed", [bus_error(driver)]) for driver in ("pcieport", "nvme", "vfio-pci", "i40e")),
    ("pcie-failed", [FATAL, stuck("megaraid_sas"), FAILED]),
    ("pcie-failed", [ROOT + "subordinate device reset failed", FAILED]),
    ("nvlink-training-failed", ["NVRM knvlinkDiscoverPostRxDetLinks_GH100: Getting peer1's postRxDetLinkMask failed!"]),
    ("machine-check", [exception("be00000001010090").replace("mce:", "core:")]),
    ("machine-check", [exception("bd80"), "mce: [Hardware Error]: Machine check: Data load in unrecoverable area"]),
    ("machine-check", ["Kernel panic - not syncing: Machine check from unknown source"]),
    ("memory-page-lost", ["MCE: Killing train:77 due to hardware memory corruption fault at 7f0c11000000"]),
    ("firmware-fatal", ["{4}[Hardware Error]:  Error 0, type: fatal", "{4}[Hardware Error]:  Error 1, type: fatal"]),
    (
        "firmware-fatal",
        ["[Hardware Error]: Hardware error from APEI Generic Source: 2", "[Hardware Error]: event severity: fatal"],
    ),
    ("nvme-reset", ["nvme nvme3: I/O tag 9 (1009) QID 0 timeout, disable controller"]),
    *(("filesystem-failed", [read_only(name)]) for name in ("nvme3n1", "vda")),
    ("filesystem-failed", [SATA_FAILED, read_only("sdc")]),
    ("filesystem-failed", [UNPLUGGED, SATA_FAILED, read_only("sda2")]),
    ("filesystem-failed", journal_aborted("dm-8")),
    ("filesystem-failed", [XFS_ADVICE]),
    ("volume-failed", [*journal_aborted("sdk"), read_only("sdk")]),
    ("volume-failed", [UNPLUGGED, *journal_aborted("sdf1"), read_only("sdf1")]),
    ("volume-failed", ["EXT4-fs (nvme1n1): shut down requested (2)", *journal_aborted("nvme1n1")]),
    ("volume-failed", ["nvme nvme3: Failed reconnect attempt 60", read_only("nvme3n1")]),
    ("volume-failed", ["block nvme3n1: no available path - failing I/O", read_only("nvme3n1")]),
    ("volume-failed", [" rport-7:0-3: blocked FC remote port time out: removing target", XFS_ADVICE]),
]
HARMLESS = [
    [UNSUPPORTED, ONE_FAILED, NO_GPU, LOADED],
    ["NVRM: ignoring the legacy GPU 0000:4c:00.0", ONE_FAILED, LOADED],
    [PROBE.replace("-1", "-517"), ONE_FAILED],
    [bus_error("xhci_hcd"), bus_error("pcieport", "Uncorrected (Non-Fatal)"), LINK_RESET],
    ["{2}[Hardware Error]: event severity: corrected", "{2}[Hardware Error]:  Error 0, type: fatal"],
    ["XFS (dm-4): xfs_do_force_shutdown(0x6) called from line 9 of file fs/xfs/xfs_fsops.c.", XFS_ADVICE],
    ["EXT4-fs (md0): shut down requested (1)", *journal_aborted("md0"), *journal_aborted("loop3")],
    [ROOT + "Corrected error received: 0000:4c:00.0", bus_error("nvidia", "Corrected")],
    [NON_FATAL, bus_error("mlx5_core", "Uncorrected (Non-Fatal)"), MLX5_STOPPED, RECOVERED],
    [PROBE, ONE_FAILED, NO_GPU, LOADED],
    [PROBE, PROBE.replace("4c", "4d"), ONE_FAILED, LOADED, LOADED],
    ["NVRM: API mismatch: the client has the version 575.57.08, but the module has the version 570.1", LOADED],
    ["{6}[Hardware Error]:  Error 0, type: corrected", MEMORY_SECTION],
    [MIRROR, "nvme nvme5: Reconnecting in 10 seconds...", "nvme nvme5: Successfully reconnected (1 attempt)"],
    ["XFS (dm-4): User initiated shutdown received. Shutting down filesystem"],
    [FATAL, bus_error("xhci_hcd"), stuck("xhci_hcd"), FAILED],
    [FATAL, RECOVERED, NON_FATAL, FAILED],
    ["NVRM: GPU 0000:4c:00.0 is already bound to vfio-pci.", "NVRM: The NVIDIA probe routine was not called for 1"],
    ["NVRM: ignoring the legacy GPU 0000:4c:00.0", PROBE, "NVRM: The NVIDIA probe routine failed for 1 device(s)."],
    ["NVRM: Ignoring probe for VF 0000:4c:00.4", PROBE],
    [
        "nvidia-gpu: probe of 0000:4c:00.3 failed with error -110",
        "amdgpu: probe of 0000:4c:00.0 failed with error -517",
    ],
    ["amdgpu 0000:4c:00.0: amdgpu: Ring comp_1.2.0 reset succeeded"],
    ["amdgpu: [powerplay] GPU under temperature range detected on PCIe 0:0.0!"],
    ["mce: [Hardware Error]: Machine check events logged", exception("be00").replace(" Exception", "")],
    [EDAC_UE.replace("UE", "CE"), EDAC_UE.replace("1 UE", "0 UE"), "EDAC MC0: Giving out device to module QUEUE"],
    ["{2}[Hardware Error]: event severity: corrected", "{3}[Hardware Error]: event severity: recoverable"],
    ["BERT: Error records from previous boot:", *["[Hardware Error]: event severity: fatal"] * 2],
    ["nvme nvme3: I/O 17 QID 4 timeout, aborting", "nvme nvme3: 32/0/0 default/read/poll queues"],
    [read_only("loop12"), read_only("rbd0"), "XFS (nbd1): Log I/O Error Detected. Shutting down filesystem"],
    ["EXT4-fs (sda2): re-mounted. Opts: errors=remount-ro", "sysrq: Emergency Remount R/O"],
    ["XFS (sdb): Log I/O Error (0x6) detected at xfs_fs_goingdown+0x55/0xb0.  Shutting down filesystem."],
    [f"Out of memory: Killed process 7 ({read_only('sda')})"],
]


def dmesg(lines):
    return "".join(f"[{100 + number:5}.000000] {line}\n" for number, line in enumerate(lines))


@pytest.mark.parametrize(("name", "lines"), FAULTS)
def test_one_fault_is_one_event_that_is_explained(name, lines):
    [event] = log_events(dmesg(lines))
    assert event.kind == builtin_kinds()[name]
    assert not re.search(r"<|\(unknown\)", catalogue.describe(event))
    assert event.pci in ("0000:4c:00", None) if event.kind.startswith("gpu.") else event.pci is None
    assert may_hold_faults(dmesg(lines))


@pytest.mark.parametrize(("name", "lines"), [case for case in FAULTS if len(case[1]) < 10])
def test_the_lines_with_a_keyword_are_enough(name, lines):
    kept = [line for line in lines if any(word in line for word in fault_keywords())]
    assert [event.kind for event in log_events(dmesg(kept))] == [builtin_kinds()[name]]


@pytest.mark.parametrize("lines", HARMLESS)
def test_a_look_alike_is_no_event(lines):
    assert log_events(dmesg(lines)) == []


def test_every_message_is_tried_here_and_is_in_the_manual():
    assert {name for name, _ in FAULTS} | {"library-mismatch", *OF_FABRIC_MANAGER} == set(builtin_kinds())
    manual = (Path(__file__).parents[2] / "docs/kernel-messages.md").read_text()
    rows = re.findall(r"^\| `([\w-]+)` \| (gpu|host) \| (\w+) \|", manual, re.MULTILINE)
    assert {f"{about}.{name}": given for name, about, given in rows} == {
        kind: meaning.event_class for kind, meaning in builtin_meanings().items()
    }


def test_a_reset_of_the_link_shows_that_the_error_was_fatal():
    event = log_events(dmesg([stuck("nvidia"), stuck("snd_hda_intel"), LINK_RESET, FAILED]))[-1]
    assert (event.kind, event.pci) == ("gpu.gpu-pcie-failed", "0000:4c:00")


def test_a_volume_that_was_mounted_again_can_fail_again():
    lines = [read_only("sdk"), "EXT4-fs (sdk): mounted filesystem with ordered data mode.", read_only("sdk")]
    assert [event.kind for event in log_events(dmesg(lines))] == ["host.volume-failed"] * 2


def test_the_end_of_a_mismatch_is_enough():
    [event] = log_events("NVRM: this kernel module has the version 570.133.20.  Please")
    assert event.kind == "host.library-mismatch"


def test_each_gpu_behind_one_port_is_named():
    events = log_events(dmesg([CONTAINED, stuck("nvidia"), stuck("nvidia", "0000:4d:00.0"), FAILED]))
    assert [(event.kind, event.pci) for event in events] == [
        ("gpu.gpu-pcie-failed", "0000:4c:00"),
        ("gpu.gpu-pcie-failed", "0000:4d:00"),
    ]


@pytest.mark.parametrize("joint", ["\n", "\\x0a", "#012"])
@pytest.mark.parametrize(
    "lines",
    [
        ["the client has the version 575.57.08, but", "this kernel module has the version 570.133.20.  Please", "make"],
        [
            "the client 'python3' (pid 77)",
            "has the version 575.57.08, but this kernel module has",
            "the version 570.133.20.  Please make sure that this",
            "have the same version.",
        ],
        ["the client 'a' has the version 575.57.08,", "but this kernel module has the version 570.133.20"],
    ],
)
def test_a_mismatch_gives_both_versions_however_its_lines_are_broken(lines, joint):
    [event] = log_events("NVRM: API mismatch: " + f"{joint}NVRM: ".join(lines))
    assert catalogue.describe(event).endswith("library 575.57.08, and the kernel module is 570.133.20")


@pytest.mark.parametrize(
    ("end", "event_class"), [("No, D-RST: No", "application"), ("No, D-RST: Yes", "fatal"), ("Yes, D-RST: No", "fatal")]
)
def test_an_xid_94_is_fatal_if_it_asks_for_a_reset(end, event_class):
    text = f"NVRM: Xid (PCI:0000:4c:00): 94, pid=7, name=D-RST: Yes, Contained: SM (0x1). RST: {end}"
    assert catalogue.classify(Event(code=94, text=text)) == event_class


def test_a_new_error_does_not_hide_one_whose_outcome_is_missing():
    events = log_events(dmesg([FATAL, bus_error("amdgpu"), FATAL.replace("4b", "16"), RECOVERED]))
    assert [event.kind for event in events] == ["gpu.gpu-pcie-failed"]


def test_a_later_start_of_an_amd_gpu_is_a_repair_of_that_gpu():
    failed = "amdgpu: probe of 0000:4c:00.0 failed with error -22"
    started = "[drm] Initialized amdgpu 3.61.0 for 0000:4c:00.0 on minor 1"
    events = log_events(dmesg([started, failed, failed.replace("4c", "4d"), started, started]))
    assert [(one.kind, one.pci) for one in events] == [("gpu_reset", "0000:4c:00"), ("gpu.probe-failed", "0000:4d:00")]


@pytest.mark.parametrize(("source", "event_class"), [(5, "benign"), (1, "degrading")])
def test_an_amd_reset_that_a_tool_asked_for_is_benign(source, event_class):
    [event] = log_events(f"amdgpu 0000:4c:00.0: GPU reset begin!. Source:  {source}")
    assert catalogue.classify(event) == event_class


def test_in_a_live_log_a_stopped_file_system_counts_at_once_and_a_flood_in_time():
    parser = MessageParser()
    parser.overdue(0)
    parser.feed(read_only("md0"))
    assert [event.kind for event in parser.overdue(1)] == ["host.filesystem-failed"]
    due = []
    for now in range(10, 80, 10):
        parser.feed(PAGE + "dirty page: Recovered")
        due += [now for _ in parser.overdue(now)]
    assert due == [70]


@pytest.mark.parametrize(
    "line",
    [
        "amdgpu: [powerplay] GPU over temperature range detected on PCIe 0:0.0!",
        "amdgpu 0000:4c:00.0: amdgpu: ERROR: System is going to shutdown due to GPU HW CTF!",
    ],
)
def test_a_critical_temperature_is_fatal(line):
    [event] = log_events(line)
    assert (event.kind, catalogue.classify(event)) == ("amd", "fatal")


def test_a_bare_line_is_a_kernel_log():
    assert looks_like_kernel_log("{4}[Hardware Error]: event severity: fatal\n")
    assert looks_like_kernel_log("{4}[Hardware Error]: event severity: corrected\n")


def test_lines_are_joined_in_a_log_with_the_newest_line_first():
    lines = [FATAL, bus_error("amdgpu"), "amdgpu: resuming", RECOVERED]
    text = "".join(f"Mar 03 10:00:0{second} n1 kernel: {line}\n" for second, line in reversed(list(enumerate(lines))))
    [report] = parse_kernel_log(text, "n1", "log")
    assert [event.kind for event in report.events] == ["gpu.gpu-pcie-error"]


def test_a_fault_that_ended_its_boot_is_not_one_of_the_next():
    [report] = parse_kernel_log(dmesg([NVME_DOWN, "Linux version 6.8.0 (a@b)", "PCI: Using ACPI"]), "n1", "log")
    assert [(event.kind, event.boot_id is None) for event in report.events] == [("host.nvme-dead", False)]


def test_in_a_live_log_a_fault_without_an_outcome_counts_after_a_time():
    parser = MessageParser()
    parser.feed(NVME_DOWN, "3")
    assert [event.id for event in parser.overdue(0)] == ["3"]
    assert (parser.feed(NVME_DOWN, "7"), parser.overdue(100), parser.timeout_ms(100)) == (None, [], 90_000)
    assert parser.overdue(189) == []
    assert [(event.kind, event.id) for event in parser.overdue(190)] == [("host.nvme-dead", "7")]
    assert (parser.overdue(1000), parser.timeout_ms(1000)) == ([], None)
    parser.feed(NVME_DOWN)
    parser.feed("Linux version 6.8.0 (a@b)")
    assert parser.waiting() == []


@settings(max_examples=200)
@given(st.lists(st.text("ab", min_size=1, max_size=3), min_size=1, max_size=4), st.text("ab", max_size=16))
def test_a_star_finds_all_that_a_search_with_backtracking_finds(parts, text):
    [pattern] = compile_pattern("*".join(parts))
    assert (pattern.match(text) is not None) == bool(re.match(".*".join(parts), text))
