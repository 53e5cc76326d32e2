"""What nvidia-smi prints when it cannot use the driver, and the warning that it adds to any output.

The message for one GPU that has no handle is read in smi.py.
"""

import re

from healthguard.model.report import Gpu, Report, normal_pci
from healthguard.model.text import one_line
from healthguard.vendors.base import CAVEAT
from healthguard.vendors.nvidia.smi_layouts import SOME_GPUS

SOURCE = "nvidia-smi errors"

# A user without permission gets other errors, which say nothing about the driver.
_FAILURE = re.compile(
    r"\n[^\w\n]{0,80}+(No devices were found|NVIDIA-SMI has failed because it could\S+ communicate"
    r"|NVIDIA-SMI could\S+ find libnvidia-ml|Failed to initialize NVML: *+(?!Insufficient Perm|GPU access blocked)"
    r"|Unable to determine the (?:number of GPUs|device handle for gpu.{0,30}: *+(?:Not Found|Timeout|Unable to)))"
    r".{0,200}(?:\s*+NVML library version: *+\S{1,30})?",
    re.IGNORECASE,
)
_WORKS = re.compile(
    r"NVIDIA-SMI +\d+\.\d|<product_name>|Product Name +:|\nGPU \d+: .{0,80}\(UUID|\n(?:index|name|uuid|timestamp), "
)
_ONE_GPU = re.compile(rf"(?:{SOME_GPUS.pattern}|device handle for gpu.*(?:Unknown Error|is lost)).*\s*\Z", re.I)
_HIDDEN = re.compile("No devices|NVML: Unknown Error", re.IGNORECASE)
_INFOROM = re.compile(r"WARNING: infoROM is corrupted at gpu ([0-9A-Fa-f:.]{7,16})")


def parse_errors(text: str, node: str, file: str) -> list[Report]:
    report, text = Report(node, source=SOURCE), f"\n{text}"
    failures = []
    for found in _FAILURE.finditer(text):
        # These also follow a wrong `-i`, a container without access, and the message for the last GPU that was lost.
        if not (_HIDDEN.search(found[0]) and _ONE_GPU.search(text[max(0, found.start() - 600) : found.start()])):
            failures.append(found)
        elif "NVML" in found[1].upper() and _WORKS.search(text):
            report.notes[CAVEAT] = "nvidia-smi works on the node, and fails in a container: check the runtime."
    # A paste can go on to show that a reboot has helped.
    if failures and ("handle" in failures[-1][1].lower() or not _WORKS.search(text, failures[-1].end())):
        said = " ".join(text[failures[-1].start(1) : failures[-1].end()].split())
        hint = " (a container or job that is denied the GPUs gets this too)" if _HIDDEN.search(said) else ""
        report.signals["driver_failed"] = 1.0
        report.notes["driver_failed"] = one_line(f"nvidia-smi says: {said}{hint}")
    if addresses := dict.fromkeys(filter(None, map(normal_pci, _INFOROM.findall(text)))):
        report.gpus = [Gpu(pci=pci, signals={"vendor_warning": 1.0}) for pci in addresses]
        report.notes["vendor_warning"] = one_line(
            f"nvidia-smi says: the infoROM is corrupted on {', '.join(addresses)}"
        )
    return [report] if report.signals or report.notes else []
