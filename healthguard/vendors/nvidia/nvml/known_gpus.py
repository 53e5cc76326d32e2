"""Completes a reading with what earlier readings showed."""

from msgspec.structs import replace

from healthguard.model.report import Event, Gpu
from healthguard.model.signals import Registry, Scope
from healthguard.vendors.probes import without_state

_SIGNALS = {signal.name: signal for signal in Registry().of(Scope.GPU)}


class KnownGpus:
    """Remembers the GPUs and the driver version, to name a GPU that cannot be read and to notice a driver reload."""

    def __init__(self) -> None:
        self._known: list[Gpu] = []
        self._asked_for_reset: set[str | None] = set()
        self._driver: str | None = None
        self._unloaded = False

    def complete(self, count: int, read: dict[int, Gpu]) -> list[Gpu]:
        """Every GPU that the driver counts, whether or not it could be read."""
        gpus = [replace(read[index]) if index in read else Gpu(index=index) for index in range(count)]
        uuids, addresses = {gpu.uuid for gpu in gpus} - {None}, {gpu.pci for gpu in gpus} - {None}
        nameless = [gpu for gpu in gpus if not gpu.uuid and not gpu.pci]
        unclaimed = [old for old in self._known if old.uuid not in uuids and old.pci not in addresses]
        # Indices shift when a GPU is no longer counted, but their order stays. If the numbers differ, the GPUs stay
        # unnamed, which is better than a wrong name.
        if len(nameless) == len(unclaimed):
            for gpu, old in zip(nameless, unclaimed, strict=True):
                gpu.uuid, gpu.pci = old.uuid, old.pci
        for gpu in gpus:
            self._fill(gpu)
        self._known = [without_state(gpu) for gpu in gpus]
        return gpus

    def _fill(self, gpu: Gpu) -> None:
        for old in self._known:
            if old.uuid == gpu.uuid if gpu.uuid else gpu.pci and old.pci == gpu.pci:
                for field in ("uuid", "pci", "model", "serial", "minor", "vbios"):
                    if getattr(gpu, field) is None:
                        setattr(gpu, field, getattr(old, field))
        gpu.signals = {
            name: value for name, value in gpu.signals.items() if value is not None and _SIGNALS[name].accepts(value)
        }
        # An old driver asks for a reset only by failing calls. So calls that work again mean that the reset is done.
        if gpu.signals.get("reset_required"):
            self._asked_for_reset.add(gpu.uuid)
        elif gpu.uuid in self._asked_for_reset and gpu.signals.get("lost") == 0:
            gpu.signals["reset_required"] = 0.0

    def pci_of(self, uuid: str | None) -> str | None:
        return next((gpu.pci for gpu in self._known if uuid and gpu.uuid == uuid), None)

    def driver_unloaded(self) -> None:
        self._unloaded = True

    def driver_seen(self, version: str | None) -> list[Event]:
        """Returns a reload event after a change of version or a time without a driver.

        Nothing weaker counts, because a reload gives the node a grace period.
        """
        before, unloaded = self._driver, self._unloaded
        self._driver, self._unloaded = version or before, False
        if before and version and version != before:
            return [Event("driver_reload", text=f"the driver changed from {before} to {version}")]
        if before and unloaded:
            return [Event("driver_reload", text="the driver was unloaded and is back")]
        return []
