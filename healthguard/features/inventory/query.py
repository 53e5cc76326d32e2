"""Each node's hardware, and whether its schedulers count the same GPUs."""

from healthguard.core.queries import Queries
from healthguard.features.inventory.schema import InventoryNode, SchedulerGpuCount
from healthguard.model.hardware import GpuEntry
from healthguard.model.scheduling import NodeView


def inventory_node(queries: Queries, key: str) -> InventoryNode:
    hardware, counts = queries.hardware(key), {}
    present = [gpu for gpu in hardware.gpus if gpu.missing_since is None]
    for scheduler, view in queries.node_views(key).items():
        expected = _units(present, view) if hardware.gpus and not view.powered_down else None
        differs = expected is not None and expected != (view.gpus or 0)
        counts[scheduler] = SchedulerGpuCount(view.gpus, expected, differs)
    return InventoryNode(
        node=hardware.node,
        gpu_count=len(present) if hardware.gpus else None,
        versions=hardware.versions,
        gpus=hardware.gpus,
        ports=hardware.ports,
        replacements=hardware.replacements,
        schedulers=counts,
    )


def _units(gpus: list[GpuEntry], view: NodeView) -> int | None:
    """How many GPUs a scheduler should offer, or None if that is unknown. NVIDIA's GPU Operator sets these labels."""
    labels, sliced = view.labels, any(gpu.mig_slices is not None for gpu in gpus)
    by_label = labels.get("nvidia.com/mig.config", "all-disabled") != "all-disabled"
    if (by_label or "-MIG-" in labels.get("nvidia.com/gpu.product", "")) and not sliced:
        return None
    replicas = {labels[key] for key in labels if key.endswith(".replicas") and key.startswith("nvidia.com/")}
    replicas -= {"0"}
    factor = replicas.pop() if replicas else "1"
    if replicas or not factor.isdecimal():
        return None
    whole = not sliced or labels.get("nvidia.com/mig.strategy") == "none"
    return int(factor) * sum(1 if whole or gpu.mig_slices is None else gpu.mig_slices for gpu in gpus)
