"""Finds GPUs among the devices that NVIDIA's and AMD's DRA drivers publish and that claims hold. No I/O."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from healthguard.adapters.schedulers.kubernetes.objects import ApiStruct, DraDevice
from healthguard.model.findings import GpuIdentity
from healthguard.model.report import normal_pci
from healthguard.vendors.registry import VENDORS

GPU_DRIVERS = tuple(driver for vendor in VENDORS for driver in vendor.dra_drivers)
_GPU_CLASS = re.compile(r"\b(gpus?|mig)\b")
# The parent comes first: a MIG device or a partition is identified by the GPU that it is a part of.
_UUIDS = ("parentUUID", "uuid")
_ADDRESSES = ("parentPciAddr", "resource.kubernetes.io/pciBusID", "pciBusID", "pcieBusID", "pciAddr")


class _Attribute(ApiStruct, frozen=True):
    string: str | None = None


class _Basic(ApiStruct, frozen=True):
    attributes: dict[str, _Attribute] = {}


class _Published(ApiStruct, frozen=True):
    name: str
    attributes: dict[str, _Attribute] = {}
    basic: _Basic = _Basic()
    """Where v1beta1 keeps the attributes."""


class _Pool(ApiStruct, frozen=True):
    name: str
    generation: int = 0
    resource_slice_count: int = 1


class _SliceSpec(ApiStruct, frozen=True):
    driver: str
    pool: _Pool
    devices: tuple[_Published, ...] = ()


class ResourceSlice(ApiStruct, frozen=True):
    spec: _SliceSpec


class ResourceSliceList(ApiStruct, frozen=True):
    items: list[ResourceSlice] | None = None


class _Result(ApiStruct, frozen=True):
    driver: str
    pool: str
    device: str
    admin_access: bool | None = None


class _Results(ApiStruct, frozen=True):
    results: tuple[_Result, ...] = ()


class _Allocation(ApiStruct, frozen=True):
    devices: _Results = _Results()


class _ClaimStatus(ApiStruct, frozen=True):
    allocation: _Allocation = _Allocation()


class _Request(ApiStruct, frozen=True):
    """v1beta1 has the class and count here; later versions nest them."""

    device_class_name: str = ""
    count: int = 1
    admin_access: bool | None = None
    exactly: "_Request | None" = None
    first_available: "tuple[_Request, ...]" = ()


class _Requests(ApiStruct, frozen=True):
    requests: tuple[_Request, ...] = ()


class _ClaimSpec(ApiStruct, frozen=True):
    devices: _Requests = _Requests()


class ResourceClaim(ApiStruct, frozen=True):
    spec: _ClaimSpec = _ClaimSpec()
    status: _ClaimStatus = _ClaimStatus()

    @property
    def wanted(self) -> int:
        """How many GPUs it asks for. Until it is allocated, only the device class tells which are GPUs."""
        asks = (one.exactly or next(iter(one.first_available), one) for one in self.spec.devices.requests)
        return sum(ask.count for ask in asks if _GPU_CLASS.search(ask.device_class_name) and not ask.admin_access)

    @property
    def gpus(self) -> set[DraDevice]:
        """Its allocated GPUs. Those with admin access are left out, as the pod only monitors them."""
        return {
            DraDevice(result.driver, result.pool, result.device)
            for result in self.status.allocation.devices.results
            if result.driver in GPU_DRIVERS and not result.admin_access
        }


def gpus_by_device(slices: Sequence[ResourceSlice]) -> dict[DraDevice, GpuIdentity]:
    """The physical GPU of each DRA device of a node. It is empty while a driver has published only some slices."""
    specs = [one.spec for one in slices if one.spec.driver in GPU_DRIVERS]
    latest = {(spec.driver, spec.pool.name): spec.pool for spec in sorted(specs, key=lambda spec: spec.pool.generation)}
    specs = [spec for spec in specs if spec.pool.generation == latest[spec.driver, spec.pool.name].generation]
    counts = Counter((spec.driver, spec.pool.name) for spec in specs)
    if any(counts[key] < pool.resource_slice_count for key, pool in latest.items()):
        return {}
    return {
        DraDevice(spec.driver, spec.pool.name, device.name): _identity(spec.driver, device)
        for spec in specs
        for device in spec.devices
    }


def _identity(driver: str, device: _Published) -> GpuIdentity:
    attributes = device.attributes or device.basic.attributes
    texts = {name.removeprefix(f"{driver}/"): value.string for name, value in attributes.items()}
    uuid, address = (next(filter(None, map(texts.get, names)), None) for names in (_UUIDS, _ADDRESSES))
    return GpuIdentity(uuid=uuid, pci=normal_pci(address) if address else None)


def devices_of(gpu: GpuIdentity, gpus: Mapping[DraDevice, GpuIdentity]) -> set[DraDevice]:
    """Every device that is this GPU or a part of it. An index is never used: drivers number GPUs their own way."""
    found = {device for device, identity in gpus.items() if _same(gpu, identity)}
    # A part may give only its parent's PCI address while we know only the UUID. The devices found so far link the two.
    aliases = {gpus[device] for device in found}
    return found | {device for device, identity in gpus.items() if any(_same(alias, identity) for alias in aliases)}


def _same(one: GpuIdentity, other: GpuIdentity) -> bool:
    if one.uuid and other.uuid:
        return one.uuid.lower() == other.uuid.lower()
    return one.pci is not None and one.pci == other.pci
