"""How long the installed command takes, against `python -c pass`: `python -m benchmarks.commands`.

The wheel is installed into a new environment, which borrows the dependencies by a plain path. The baseline is the
Python of an empty environment, so no `.pth` file slows it.
"""

import argparse
import json
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from benchmarks.exporters import busy_node, scrape
from benchmarks.launching import medians
from benchmarks.table import Row, show
from tests.end_to_end.agent import xid_text
from tests.end_to_end.running import ROOT

HELP_TARGET, CHECK_TARGET = 15, 50
ENVIRONMENT = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"}
_SILENT = {"check": True, "capture_output": True}
GPU = """<gpu id="00000000:{bus:02X}:00.0">
<product_name>NVIDIA H100 80GB HBM3</product_name><serial>165{bus}</serial><uuid>GPU-{bus:032x}</uuid>
<pci><pci_gpu_link_info><link_widths><max_link_width>16x</max_link_width>
<current_link_width>16x</current_link_width></link_widths></pci_gpu_link_info></pci>
<fb_memory_usage><total>81559 MiB</total><used>61000 MiB</used></fb_memory_usage>
<utilization><gpu_util>97 %</gpu_util></utilization><temperature><gpu_temp>61 C</gpu_temp></temperature>
<ecc_errors><volatile><dram_correctable>0</dram_correctable><dram_uncorrectable>0</dram_uncorrectable></volatile>
</ecc_errors>
<supported_clocks><supported_mem_clock>{clocks}</supported_mem_clock></supported_clocks>
</gpu>"""


def smi_xml():
    """Clocks fill it to the 210 kB that 8 H100s print."""
    clocks = "".join(
        f"\n\t\t\t\t<supported_graphics_clock>{n} MHz</supported_graphics_clock>" for n in range(1000, 1390)
    )
    gpus = "\n".join(GPU.format(bus=0x18 + 0x10 * index, clocks=clocks) for index in range(8))
    head = "<driver_version>580.65.06</driver_version><attached_gpus>8</attached_gpus>"
    return f'<?xml version="1.0" ?>\n<nvidia_smi_log>\n{head}\n{gpus}\n</nvidia_smi_log>\n'


def kernel_log():
    lines = [f"pci 0000:{n % 256:02x}:00.0: BAR {n % 6}: assigned [mem 0x{n:08x} 64bit pref]" for n in range(2999)]
    return "".join(f"[{n:5}.000000] {line}\n" for n, line in enumerate([*lines, xid_text(79)]))


def install(folder):
    """Returns the command."""
    venv.create(folder, symlinks=True)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, **_SILENT)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", "--no-index"]
    subprocess.run([*pip, *folder.glob("*.whl")], **_SILENT)
    (next(folder.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin/healthguard"


def run(folder, rounds):
    command = install(folder / "installed")
    venv.create(folder / "empty", symlinks=True)
    cases = [("healthguard --help", HELP_TARGET, [command, "--help"], 0)]
    for name, text, code, gpus in (
        ("an nvidia-smi XML", smi_xml(), 0, 8),
        ("a kernel log", kernel_log(), 2, None),
        ("a scrape", scrape(busy_node(0)), 0, 8),
    ):
        file = folder / name
        file.write_text(text)
        (node,) = json.loads(subprocess.run([command, "check", "--json", file], capture_output=True).stdout)["nodes"]
        assert len(node["gpus"]) == gpus if gpus else node["findings"], node
        cases.append((f"healthguard check, {name}", CHECK_TARGET, [command, "check", file], code))
    commands = [([folder / "empty/bin/python", "-c", "pass"], 0), *(case[2:] for case in cases)]
    baseline, *times = medians(commands, rounds, ENVIRONMENT)
    return [
        Row(name, ours, baseline, f"at most {target}x", ours <= target * baseline, "ms")
        for (name, target, *_), ours in zip(cases, times, strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    with tempfile.TemporaryDirectory() as folder:
        show(run(Path(folder), parser.parse_args().rounds))


if __name__ == "__main__":
    main()
