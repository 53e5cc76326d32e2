"""Finds the GPUs that a scheduler's allocation means. It never guesses among GPUs that it cannot tell apart."""

from collections.abc import Sequence
from typing import NamedTuple

from healthguard.core.fleet.subjects import GpuSubject, Node
from healthguard.model.allocations import Allocation
from healthguard.model.report import normal_pci


class GpuRef(NamedTuple):
    gpu: GpuSubject
    instance: int | None = None
    """The MIG slice, if it is not the whole GPU."""


def gpus_of_allocation(
    node: Node, allocation: Allocation, of_node: Sequence[Allocation], named: list[GpuRef]
) -> tuple[list[GpuRef], bool]:
    """Returns the GPUs that were found, and whether those are all of them.

    `named` are the GPUs on which telemetry shows the job. `of_node` are all allocations on the node.
    """
    found = [ref for device in allocation.devices if (ref := _device(node, device))]
    if found and len(found) >= max(len(allocation.devices), allocation.count):
        return found, True
    if named and len(named) >= allocation.count:
        return named, True
    gpus = [gpu for gpu in node.gpus if gpu.record.listed]
    # With MIG, Slurm's indexes and Kubernetes' counts are of slices.
    if not any(gpu.record.slices is not None for gpu in gpus):
        if allocation.indexes and (indexed := _indexed(gpus or node.gpus, allocation, of_node)):
            return indexed, len(indexed) == len(allocation.indexes)
        counted = not allocation.indexes and not allocation.devices
        if counted and not named and len(of_node) == 1 and allocation.count == len(gpus) > 0:
            return [GpuRef(gpu) for gpu in gpus], True
    # Schedulers count shares of a GPU like whole GPUs, so telemetry can be right when it shows fewer.
    return found + named, bool(named) and not allocation.indexes


def _device(node: Node, name: str) -> GpuRef | None:
    bare, pci = name.lower().removeprefix("gpu-"), normal_pci(name)
    for gpu in node.gpus:
        identity = gpu.record.identity
        if (identity.uuid and identity.uuid.lower().removeprefix("gpu-") == bare) or (pci and pci == identity.pci):
            return GpuRef(gpu)
        for mig in gpu.mig or ():
            if mig.uuid and mig.uuid.lower() == bare:
                return GpuRef(gpu, mig.instance)
    return None


def _indexed(gpus: list[GpuSubject], allocation: Allocation, of_node: Sequence[Allocation]) -> list[GpuRef]:
    if gpus and all(gpu.record.minor is not None for gpu in gpus):
        order: dict[int | None, GpuSubject] = dict(enumerate(sorted(gpus, key=lambda gpu: gpu.record.minor or 0)))
        # If Slurm has a GPU that no report has listed, every index after it would be off by one.
        reliable = all(index in order for one in of_node for index in one.indexes)
        reliable &= len({gpu.record.minor for gpu in gpus}) == len(gpus)
    else:
        # The driver renumbers the GPUs when one is lost, and Slurm does not.
        order = {gpu.record.identity.index: gpu for gpu in gpus}
        reliable = len(order) == len(gpus)
    return [GpuRef(order[index]) for index in allocation.indexes if index in order] if reliable else []
