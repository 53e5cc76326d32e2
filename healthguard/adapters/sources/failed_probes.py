"""Notices that a driver has started a GPU after its probe failed. The kernel logs only the failure."""

from collections.abc import Iterable

from healthguard.model.report import Event, Gpu, normal_pci
from healthguard.vendors.host import Host
from healthguard.vendors.registry import VENDORS

PROBE_FAILED = "gpu.probe-failed"


class FailedProbes:
    """The reader of the log and the reader of the GPUs call it from their threads."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._failed: dict[str, bool] = {}
        """The GPUs whose latest fault is a failed probe, by PCI address."""

    def is_over(self, event: Event) -> bool:
        """Whether this is a failed probe of a GPU that its driver has by now. Call it for each event of the log."""
        pci = normal_pci(event.pci or "")
        if not pci or event.boot_id:
            return False
        self._failed.pop(pci, None)
        if event.kind != PROBE_FAILED:
            return False
        if self._has_driver(pci):
            return True
        self._failed[pci] = True
        return False

    def repairs(self, gpus: Iterable[Gpu]) -> list[Event]:
        """An event for each of those GPUs that can be read again. A start by the driver resets a GPU."""
        read = (normal_pci(gpu.pci or "") for gpu in gpus if gpu.signals and not gpu.signals.get("lost"))
        text = "the driver has started the GPU after its probe failed"
        return [Event("gpu_reset", pci=pci, text=text) for pci in read if pci and self._failed.pop(pci, False)]

    def _has_driver(self, pci: str) -> bool:
        return any(
            device.address[:-2] == pci and device.is_bound and device.driver == driver.module
            for vendor in VENDORS
            if (driver := vendor.kernel_driver())
            for device in self._host.pci_devices(driver.pci_vendor)
        )
