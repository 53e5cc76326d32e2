"""Each node's hardware, and whether its schedulers count the same GPUs."""

from healthguard.core.core import Core
from healthguard.core.fleet.subjects import GpuRecord, Node, PortRecord
from healthguard.core.queries.status import listed_gpus
from healthguard.model.hardware import GpuEntry, PortEntry
from healthguard.model.inventory import NodeEntry, Offer
from healthguard.model.scheduling import NodeView


def entry(core: Core, node: Node) -> NodeEntry:
    gpus = [gpu.record for gpu in listed_gpus(node)]
    present = [gpu for gpu in gpus if gpu.missing is None]
    offers = {}
    for scheduler, view in core.planner.views.get(node.key, {}).items():
        expected = _units(present, view) if gpus and not view.powered_down else None
        offers[scheduler] = Offer(view.gpus, expected, expected is not None and expected != (view.gpus or 0))
    return NodeEntry(
        node=node.name,
        gpu_count=len(present) if gpus else None,
        versions=node.record.versions,
        gpus=[_gpu(gpu) for gpu in gpus],
        ports=[_port(port.record) for _, port in sorted(node.ports.items())],
        replacements=node.record.replacements,
        schedulers=offers,
    )


def _units(gpus: list[GpuRecord], view: NodeView) -> int | None:
    """How many units a scheduler should offer. The labels are those of NVIDIA's GPU Operator."""
    labels, sliced = view.labels, any(gpu.slices is not None for gpu in gpus)
    by_label = labels.get("nvidia.com/mig.config", "all-disabled") != "all-disabled"
    if (by_label or "-MIG-" in labels.get("nvidia.com/gpu.product", "")) and not sliced:
        return None
    replicas = {value for key, value in labels.items() if key.startswith("nvidia.com/") and key.endswith(".replicas")}
    replicas -= {"0"}
    factor = replicas.pop() if replicas else "1"
    if replicas or not factor.isdecimal():
        return None
    whole = not sliced or labels.get("nvidia.com/mig.strategy") == "none"
    return int(factor) * sum(1 if whole or gpu.slices is None else gpu.slices for gpu in gpus)


def _gpu(record: GpuRecord) -> GpuEntry:
    known = record.identity
    return GpuEntry(
        index=known.index,
        uuid=known.uuid,
        pci=known.pci,
        model=known.model,
        serial=known.serial,
        minor=record.minor,
        vbios=record.vbios,
        mig_slices=record.slices,
        missing_since=record.missing,
    )


def _port(record: PortRecord) -> PortEntry:
    speed = record.baselines.get("slow")
    return PortEntry(
        name=record.name,
        model=record.model,
        link_layer=record.link_layer,
        best_speed=speed.best if speed else None,
        missing_since=record.missing,
    )
