"""All that is specific to AMD, behind one object."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from healthguard.model.report import Event
from healthguard.vendors.amd.faults import EVENT_KINDS, AmdKernelParser
from healthguard.vendors.base import KernelParser, SavedFormat, Vendor

if TYPE_CHECKING:
    from healthguard.vendors.metrics import Exporter
    from healthguard.vendors.probes import GpuProbe, KernelDriver


class Amd(Vendor):
    name = "amd"
    event_kinds = EVENT_KINDS
    log_prefixes = ("amdgpu", "[drm")
    log_keywords = ("amdgpu",)
    saved_formats = (
        SavedFormat("`amd-smi metric --json`", r'"gpu"\s*+:', "healthguard.vendors.amd.smi:parse_saved"),
        SavedFormat(
            "`rocm-smi`", r'"card\d+"\s*+:|PwrCap|GPU\[\d+\]\s*+: ', "healthguard.vendors.amd.rocm_smi:parse_rocm_smi"
        ),
    )
    gpu_resources = r"amd\.com/gpu"
    pod_gpu_resources = r"amd\.com/(gpu|[a-z]px_nps).*"
    dra_drivers = ("gpu.amd.com",)
    node_labels = ("feature.node.kubernetes.io/amd-gpu",)

    def kernel_parser(self, uuids: dict[str, str]) -> KernelParser:
        return AmdKernelParser(uuids)

    def open_probe(self, on_event: Callable[[Event], None] | None) -> "GpuProbe | None":
        import shutil

        if not (program := shutil.which("amd-smi")):
            return None
        from healthguard.vendors.amd.probe import AmdProbe

        return AmdProbe(program)

    def kernel_driver(self) -> "KernelDriver":
        from healthguard.vendors.amd.driver import DRIVER

        return DRIVER

    def exporter(self) -> "Exporter":
        from healthguard.vendors.amd.metrics import AMD_EXPORTER

        return AMD_EXPORTER
