"""All that is specific to NVIDIA, behind one object."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from healthguard.model.errors import Problem
from healthguard.model.report import Event
from healthguard.vendors.base import KernelParser, SavedFormat, Vendor
from healthguard.vendors.nvidia.faults import EVENT_KINDS

if TYPE_CHECKING:
    from healthguard.vendors.metrics import Exporter
    from healthguard.vendors.probes import GpuProbe, KernelDriver

_HERE = "healthguard.vendors.nvidia"


class Nvidia(Vendor):
    name = "nvidia"
    event_kinds = EVENT_KINDS
    log_prefixes = ("NVRM:", "nvidia-nvswitch", "SXid")
    log_keywords = ("NVRM", "SXid", "PCI ID:", "installed in this", "fallen off")
    saved_formats = (
        SavedFormat("`nvidia-smi -q [-x]` or `--query-gpu` (with its header)", "", f"{_HERE}.smi:parse_nvidia_smi"),
        SavedFormat("nvidia-smi's table", "", f"{_HERE}.smi_table:parse_table"),
        SavedFormat("`nvidia-smi -L`", r"\(UUID: ", f"{_HERE}.smi_list:parse_list"),
        SavedFormat("nvidia-smi's errors", "", f"{_HERE}.smi_errors:parse_errors"),
        SavedFormat("`nvidia-smi nvlink -s` or `-e`", "", f"{_HERE}.smi_nvlink:parse_nvlink"),
        SavedFormat("`dcgmi diag`", r"DCGM|Diagnostic|\| (?:Pass|Fail) - ", f"{_HERE}.dcgmi:parse_diagnostic"),
        SavedFormat("`dcgmi health -c`", "Overall Health", f"{_HERE}.dcgmi_health:parse_health"),
        SavedFormat(
            "Fabric Manager's log",
            r"(?i)\[tid |fabric ?manager|nvswitch",
            f"{_HERE}.fabric_manager:parse_fabric_manager_log",
        ),
    )
    gpu_resources = r"nvidia\.com/(gpu|gpu[.-].+|mig-.+)"
    pod_gpu_resources = r"nvidia\.com/(.*gpu|mig-).*"
    dra_drivers = ("gpu.nvidia.com",)
    node_labels = (
        "nvidia.com/gpu.present",
        "feature.node.kubernetes.io/pci-10de.present",
        "feature.node.kubernetes.io/pci-0302_10de.present",
    )

    def kernel_parser(self, uuids: dict[str, str]) -> KernelParser:
        from healthguard.vendors.nvidia.kernel import NvidiaKernelParser

        return NvidiaKernelParser(uuids)

    def open_probe(self, on_event: Callable[[Event], None] | None) -> "GpuProbe":
        """There is always a probe, because the driver may be installed after the agent has started."""
        from healthguard.vendors.nvidia.nvml.probe import NvmlProbe

        return NvmlProbe(on_event)

    def kernel_driver(self) -> "KernelDriver":
        from healthguard.vendors.nvidia.driver import DRIVER

        return DRIVER

    def why_unreadable(self, text: str, file: str) -> Problem | None:
        from healthguard.vendors.nvidia.smi import why_unreadable

        return why_unreadable(text, file)

    def exporter(self) -> "Exporter":
        from healthguard.vendors.nvidia.metrics import DCGM_EXPORTER

        return DCGM_EXPORTER
