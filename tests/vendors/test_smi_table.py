import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthguard.model.report import MigSlice, Process
from healthguard.vendors.nvidia.smi_errors import parse_errors
from healthguard.vendors.nvidia.smi_table import parse_table

BORDER = f"+{'-' * 41}+{'-' * 24}+{'-' * 22}+\n"
HEAD = f"""\
Mon Feb  9 11:02:45 2026
+{"-" * 89}+
| NVIDIA-SMI 575.10.02              Driver Version: 575.10.02      CUDA Version: 12.9     |
{BORDER}\
| GPU  Name                 Persistence-M | Bus-Id          Disp.A | Volatile Uncorr. ECC |
| Fan  Temp   Perf          Pwr:Usage/Cap |           Memory-Usage | GPU-Util  Compute M. |
|                                         |                        |               MIG M. |
|{"=" * 41}+{"=" * 24}+{"=" * 22}|
"""
HEALTHY = "N/A   44C    P0            212W /  700W |    1024MiB /  81559MiB |     63%      Default"
DEAD = "ERR!  ERR! ERR!             N/A  /  N/A  |    1024MiB /  81559MiB |     N/A      Default"
SIGNALS = {
    "temperature": 44,
    "power": 212,
    "power_limit": 700,
    "memory_used": 2**30,
    "memory_total": 81559 * 2**20,
    "util": 0.63,
    "ecc_uncorrectable": 0,
}


def row(index, ecc="0", second=HEALTHY, mig="Disabled", name="NVIDIA H100 80GB HBM3"):
    first = f"| {index:3}  {name:30} On  |   00000000:{0x2A + index:02X}:00.0 Off | {ecc:>20} |\n"
    return f"{first}| {second} |\n" + (f"|{'':41}|{'':24}| {mig:>20} |\n" if mig else "") + BORDER


def processes(*rows):
    listed = "".join(f"| {one:87} |\n" for one in rows or [" No running processes found"])
    title = "| Processes: |\n|  GPU   GI   CI   PID   Type   Process name   GPU Memory |\n"
    return f"\n+{'-' * 89}+\n{title}|{'=' * 89}|\n{listed}+{'-' * 89}+\n"


def table(*rows):
    return HEAD + "".join(rows) + processes()


def read(text):
    reports, problems = parse_table(text, "n", "saved")
    return [gpu for report in reports for gpu in report.gpus], [str(problem) for problem in problems]


PASTES = {
    "as printed": lambda text: text,
    "fenced": lambda text: f"root@n1:~# nvidia-smi\n```\n{text}```\n",
    "single spaces": lambda text: re.sub(" +", " ", text),
    "one line": lambda text: " ".join(text.split()),
    "comment": lambda text: text.replace("\n", "\n# "),
    "blank lines": lambda text: text.replace("\n", "\n\n"),
    "tabs for bars": lambda text: re.sub(r" *\| *", "\t", text),
    "lower case": str.lower,
    "upper case": str.upper,
    "two-line rows": lambda text: re.sub(r"\| +\| +\|.*\n", "", text).replace("  |   0000", "| "),
    "driver 610": lambda text: text.replace("Driver V", "KMD V").replace("CUDA V", "CUDA UMD V"),
}


@pytest.mark.parametrize("paste", PASTES.values(), ids=PASTES)
def test_each_kind_of_paste_reads_the_same(paste):
    [report], problems = parse_table(paste(table(row(0), row(1, ecc="17"))), "n", "saved")
    assert [(gpu.index, gpu.pci, gpu.model.lower(), gpu.signals) for gpu in report.gpus] == [
        (0, "0000:2a:00", "nvidia h100 80gb hbm3", SIGNALS),
        (1, "0000:2b:00", "nvidia h100 80gb hbm3", SIGNALS | {"ecc_uncorrectable": 17}),
    ]
    assert (report.versions, report.notes, problems) == ({"driver": "575.10.02"}, {}, [])


@pytest.mark.parametrize("ecc", ["Off", "N/A", "On", "Off*"])
def test_what_a_gpu_does_not_have_is_unknown(ecc):
    second = "N/A   N/A    P8     N/A /  N/A |  Not Supported |     N/A      E. Process"
    [gpu], problems = read(table(row(0, ecc, second, name="NVIDIA GeForce ...")))
    assert (gpu.model, gpu.signals, problems) == (None, {}, [])


@pytest.mark.parametrize(
    ("damaged", "signal"),
    [
        (row(0, "ERR!", DEAD, "ERR!", "ERR!"), "lost"),
        (row(0, "N/A", DEAD, mig=None), "lost"),
        (row(0, second=HEALTHY.replace("1024MiB /  81559MiB", "GPU is lost")), "lost"),
        (row(0, "GPU requires reset"), "reset_required"),
    ],
)
def test_a_gpu_that_does_not_answer(damaged, signal):
    [sick, sound], problems = read(table(damaged, row(1)))
    assert (sick.signals[signal], sound.signals, problems) == (1, SIGNALS, [])


def test_an_error_in_one_cell_blames_no_gpu_and_is_not_silent():
    sensors = row(0, second=HEALTHY.replace("N/A", "ERR!").replace("212W", "ERR!"))
    [report], problems = parse_table(table(sensors), "n", "saved")
    assert ("lost" in report.gpus[0].signals, problems) == (False, [])
    assert "GPU 0 cannot read its fan" in report.notes["caveat"]
    [gpu], [problem] = read(table(row(0, mig="ERR!")))
    assert (gpu.signals, problem.startswith("saved:9: GPU 0 shows an error")) == (SIGNALS, True)


def test_mig_slices_and_their_errors():
    slices = "\n| MIG devices: |\n" + "".join(
        f"|  {ids}  |   40MiB /  9984MiB  | 16  {ecc} |  1   0  1  0  1 |\n|   |  0MiB / 16383MiB |   |   |\n"
        for ids, ecc in (("0  9  0  0", 0), ("0  9  1  1", 0), ("1  3  0  0", 2))
    )
    gpus, problems = read(HEAD + row(0, "On", mig="Enabled") + row(1, "On", mig="Enabled") + slices + processes())
    assert gpus[0].mig == [MigSlice(9, memory_used=40 * 2**20, memory_total=9984 * 2**20)]
    assert ([gpu.signals.get("ecc_uncorrectable") for gpu in gpus], problems) == ([None, 2], [])


def test_processes_in_the_old_and_new_layout():
    listed = processes("0   N/A  N/A   4242   C   python train.py   900MiB", "0   77   G   /usr/bin/Xorg   N/A")
    gpus, _ = read(HEAD + row(0) + row(1) + listed)
    assert gpus[0].processes == [Process(4242, "python train.py", 900 * 2**20), Process(77, "/usr/bin/Xorg")]
    assert [gpu.signals.get("processes") for gpu in gpus] == [1, None]


@pytest.mark.parametrize("name", ["|1 a On|0000:2b:00.0 On|9|", "ERR!", "+----------------------+ ERR!"])
def test_the_name_of_a_process_is_no_row(name):
    [gpu], problems = read(HEAD + row(0) + processes(f"0  N/A  N/A  1  C  {name}  1MiB"))
    assert (gpu.signals["ecc_uncorrectable"], problems) == (0, [])


def test_the_last_table_is_judged_and_an_earlier_fault_is_named():
    gpus, problems = read(table(row(0), row(1)) + table(row(0), row(1, "2")))
    assert ([gpu.signals["ecc_uncorrectable"] for gpu in gpus], problems) == ([0, 2], [])
    assert "0000:2b:00 has a fault here" in read(table(row(0), row(1, "2")) + table(row(0), row(1)))[1][0]
    gpus, [problem] = read(table(row(0), row(1, "2")) + HEAD + row(0))
    assert (gpus[1].signals["ecc_uncorrectable"], "last table lacks GPU 0000:2b:00" in problem) == (2, True)


@pytest.mark.parametrize(
    "text",
    [
        "[  4.1] [drm] Initialized nvidia-drm 0.0.0 20160202 for 0000:2a:00.0 on minor 1\n",
        "GPU 00000000:2A:00.0\n    Display Active : Off\n",
    ],
)
def test_other_text_is_not_a_table(text):
    assert read(text) == ([], [])


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(0, len(row(0, "5"))), st.integers(0, 90), st.text("|x\n .", max_size=3))
def test_damage_to_one_row_hides_no_other_and_is_never_silent(start, length, put):
    own = row(0, "5").removesuffix(BORDER)
    gpus, problems = read(table(own[:start] + put + own[start + length :] + "\n" + BORDER, row(1, "3")))
    counts = {gpu.pci: gpu.signals.get("ecc_uncorrectable") for gpu in gpus}
    assert counts.pop("0000:2b:00") == 3
    assert problems or list(counts.values()) == [5]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(len(HEAD), len(HEAD + row(0) + row(1))))
def test_a_table_that_is_cut_short_says_so_and_has_no_wrong_value(end):
    reports, problems = parse_table(table(row(0), row(1))[:end], "n", "saved")
    assert problems or "may leave out GPUs" in reports[0].notes["caveat"]
    assert all(gpu.signals.items() <= SIGNALS.items() for report in reports for gpu in report.gpus)


MISMATCH = "Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 575.57\n"
NO_HANDLE = "Unable to determine the device handle for GPU0: 0000:2A:00.0: "


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MISMATCH, "version mismatch NVML library version: 575.57"),
        (table(row(0)) + MISMATCH, "version mismatch"),
        ("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver. Make sure", "communicate"),
        ("$ nvidia-smi\n```\n  No devices were found\n```", "No devices were found (a container"),
        ("Failed to initialize NVML: Driver Not Loaded", "Not Loaded"),
        (f"{NO_HANDLE}Not Found\n{table(row(1))}", "Not Found"),
    ],
)
def test_a_driver_that_cannot_be_used(text, cause):
    [report] = parse_errors(text, "n", "saved")
    assert (report.signals, cause in report.notes["driver_failed"]) == ({"driver_failed": 1}, True)


@pytest.mark.parametrize(
    "text",
    [
        MISMATCH + table(row(0)),
        "Failed to initialize NVML: Insufficient Permissions",
        "Failed to initialize NVML: GPU access blocked by the operating system",
        "NVIDIA-SMI has failed because you do not have sufficient permissions.",
        "$ nvidia-smi -i 9\nNo devices were found\n",
        f"{NO_HANDLE}Unknown Error\nNo devices were found\n",
        "Feb  9 11:02:45 n1 some-daemon[7]: Failed to initialize NVML: Unknown Error",
    ],
)
def test_what_says_nothing_of_the_driver_now(text):
    assert parse_errors(text, "n", "saved") == []


def test_a_corrupted_inforom_is_a_warning():
    [report] = parse_errors(table(row(0)) + "WARNING: infoROM is corrupted at gpu 0000:2A:00.0\n", "n", "saved")
    assert [(gpu.pci, gpu.signals) for gpu in report.gpus] == [("0000:2a:00", {"vendor_warning": 1})]
