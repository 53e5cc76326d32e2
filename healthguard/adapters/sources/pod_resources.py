"""Finds which pod holds each GPU, through the kubelet's pod-resources API (v1).

A GPU is reported as free only when that is certain, because memory in use on a free GPU counts as a fault. For a DRA
device the kubelet has only the name that its driver gave it. The controller resolves those from the ResourceSlices.
"""

import os
import re
import time
from collections.abc import Sequence

from msgspec import Struct

from healthguard.model.report import Gpu, Job, normal_pci
from healthguard.model.text import one_line
from healthguard.vendors.registry import VENDORS

_SERVICE = "/v1.PodResourcesLister"
# Field numbers, by message, from k8s.io/kubelet/pkg/apis/podresources/v1/api.proto.
_LIST_PODS = _ALLOCATABLE_DEVICES = 1
_POD_NAME, _POD_NAMESPACE, _POD_CONTAINERS = 1, 2, 3
_CONTAINER_DEVICES, _CONTAINER_CLAIMS = 2, 5
_DEVICES_RESOURCE, _DEVICES_IDS = 1, 2
_CLAIM_RESOURCES, _RESOURCE_DRIVER = 4, 2

_GPU_RESOURCE = re.compile("|".join(vendor.pod_gpu_resources for vendor in VENDORS))
_BY_MINOR = re.compile(r"nvidia([0-9]{1,5})(?:/gi([0-9]{1,5}))?(?:/vgpu[0-9]+)?")
_OLD_MIG = re.compile(r"mig-(gpu-[^/]+)/([0-9]{1,5})/[0-9]+")


class PodDevice(Struct, frozen=True):
    namespace: str
    pod: str
    resource: str
    device: str


class PodAllocations(Struct, frozen=True):
    held: list[PodDevice]
    offered: list[str] | None = None
    """The devices that plugins offer, held or not. None if the kubelet does not say."""
    claims: bool = False
    """Some pod may hold a GPU through DRA."""


def read(path: str, timeout: float) -> tuple[PodAllocations | None, str | None]:
    """Returns the allocations or an error. Both are None if the socket does not exist."""
    if not os.path.exists(path):
        return None, None
    from healthguard.adapters.sources.pod_resources_grpc import CallError, UnimplementedError, call

    deadline = time.monotonic() + timeout
    try:
        listed = call(path, f"{_SERVICE}/List", deadline)
        try:
            allocatable = call(path, f"{_SERVICE}/GetAllocatableResources", deadline)
        except UnimplementedError:
            allocatable = None
        return decode(listed, allocatable), None
    except CallError as error:
        return None, one_line(f"{path}: {error}")


def decode(listed: bytes, allocatable: bytes | None) -> PodAllocations:
    """Raises CallError."""
    from healthguard.adapters.sources.pod_resources_grpc import fields

    held, claims = [], False
    for pod in map(fields, fields(listed)[_LIST_PODS]):
        namespace, name = _text(pod[_POD_NAMESPACE]), _text(pod[_POD_NAME])
        for container in map(fields, pod[_POD_CONTAINERS]):
            for devices in map(fields, container[_CONTAINER_DEVICES]):
                resource = _text(devices[_DEVICES_RESOURCE])
                held += [PodDevice(namespace, name, resource, _text([one])) for one in devices[_DEVICES_IDS]]
            for claim in map(fields, container[_CONTAINER_CLAIMS]):
                # Older kubelets do not name the driver.
                drivers = [_text(one[_RESOURCE_DRIVER]) for one in map(fields, claim[_CLAIM_RESOURCES])]
                claims |= any(not driver or "gpu" in driver for driver in drivers)
    if allocatable is None:
        return PodAllocations(held, None, claims)
    offers = map(fields, fields(allocatable)[_ALLOCATABLE_DEVICES])
    return PodAllocations(held, [_text([one]) for devices in offers for one in devices[_DEVICES_IDS]], claims)


def _text(values: list[bytes]) -> str:
    return values[-1].decode(errors="replace")[:253] if values else ""


def attribute(gpus: Sequence[Gpu], allocations: PodAllocations | None) -> None:
    """Sets each GPU's `jobs`."""
    for gpu in gpus:
        gpu.jobs = None
    if allocations is None:
        return
    certain = not allocations.claims
    for held in allocations.held:
        if found := _find_gpu(held.device, gpus):
            gpu, instance = found
            job = Job(f"{held.namespace}/{held.pod}", team=held.namespace, instance=instance)
            if job not in (jobs := gpu.jobs or []):
                gpu.jobs = [*jobs, job]
        elif _GPU_RESOURCE.fullmatch(held.resource):
            certain = False
    if certain:
        offered = allocations.offered
        for gpu in gpus if offered is None else [found[0] for one in offered if (found := _find_gpu(one, gpus))]:
            gpu.jobs = gpu.jobs or []


def _find_gpu(device: str, gpus: Sequence[Gpu]) -> tuple[Gpu, int | None] | None:
    """The GPU, and the MIG slice if it is one. A shared device's id ends in `::` and the number of the replica."""
    name = device.partition("::")[0].lower()
    by_minor, old_mig, pci = _BY_MINOR.fullmatch(name), _OLD_MIG.fullmatch(name), normal_pci(name)
    for gpu in gpus:
        uuid = gpu.uuid and gpu.uuid.lower()
        if name == uuid or (pci and pci == normal_pci(gpu.pci or "")):
            return gpu, None
        if by_minor and int(by_minor[1]) == gpu.minor:
            return gpu, int(by_minor[2]) if by_minor[2] else None
        if old_mig and old_mig[1] == uuid:
            return gpu, int(old_mig[2])
        for part in gpu.mig or ():
            if part.uuid and part.uuid.lower() == name:
                return gpu, part.instance
    return None
