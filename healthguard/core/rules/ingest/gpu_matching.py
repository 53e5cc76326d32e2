"""Which of a node's GPUs a scheduler's holding means. It never guesses among GPUs that it cannot tell apart."""

from collections.abc import Sequence
from typing import NamedTuple

from healthguard.core.fleet.subjects import GpuSubject, Node
from healthguard.model.allocations import Allocation
from healthguard.model.report import normal_pci


class GpuRef(NamedTuple):
    gpu: GpuSubject
    instance: int | None = None


def gpus_of_allocation(
    node: Node, holding: Allocation, of_node: Sequence[Allocation], named: list[GpuRef]
) -> tuple[list[GpuRef], bool]:
    """The GPUs that are found, and whether that is all of them. `named` is where telemetry shows the job."""
    found = [seat for device in holding.devices if (seat := _device(node, device))]
    if found and len(found) >= max(len(holding.devices), holding.count):
        return found, True
    if named and len(named) >= holding.count:
        return named, True
    gpus = [gpu for gpu in node.gpus if gpu.record.listed]
    # With MIG, Slurm's indexes and Kubernetes' counts are of slices.
    if not any(gpu.record.slices is not None for gpu in gpus):
        if holding.indexes and (indexed := _indexed(gpus or node.gpus, holding, of_node)):
            return indexed, len(indexed) == len(holding.indexes)
        counted = not holding.indexes and not holding.devices
        if counted and not named and len(of_node) == 1 and holding.count == len(gpus) > 0:
            return [GpuRef(gpu) for gpu in gpus], True
    # Shares of a GPU are counted like GPUs, so telemetry may rightly show fewer.
    return found + named, bool(named) and not holding.indexes


def _device(node: Node, name: str) -> GpuRef | None:
    bare, pci = name.lower().removeprefix("gpu-"), normal_pci(name)
    for gpu in node.gpus:
        identity = gpu.record.identity
        if (identity.uuid and identity.uuid.lower().removeprefix("gpu-") == bare) or (pci and pci == identity.pci):
            return GpuRef(gpu)
        for part in gpu.mig or ():
            if part.uuid and part.uuid.lower() == bare:
                return GpuRef(gpu, part.instance)
    return None


def _indexed(gpus: list[GpuSubject], holding: Allocation, of_node: Sequence[Allocation]) -> list[GpuRef]:
    if gpus and all(gpu.record.minor is not None for gpu in gpus):
        order: dict[int | None, GpuSubject] = dict(enumerate(sorted(gpus, key=lambda gpu: gpu.record.minor or 0)))
        # Slurm has a GPU that no report has listed, so every place after it would be off by one.
        sound = all(index in order for one in of_node for index in one.indexes)
        sound &= len({gpu.record.minor for gpu in gpus}) == len(gpus)
    else:
        # The driver renumbers the GPUs when one is lost, and Slurm does not.
        order = {gpu.record.identity.index: gpu for gpu in gpus}
        sound = len(order) == len(gpus)
    return [GpuRef(order[index]) for index in holding.indexes if index in order] if sound else []
