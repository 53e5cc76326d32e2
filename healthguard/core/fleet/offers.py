"""What a node's schedulers and labels say about the number of its GPUs."""

from collections.abc import Mapping

from msgspec import Struct

from healthguard.model.scheduling import NodeView, labelled_count, labels_show_mig, labels_show_vms

_INSTANCE_LABELS = (
    "karpenter.k8s.aws/instance-gpu-count",
    "eks.amazonaws.com/instance-gpu-count",
    "karpenter.azure.com/sku-gpu-count",
)
"""These follow from the instance type, so neither a fault nor MIG changes them."""
_DETECTED_LABEL = "nvidia.com/gpu.count"
_TYPE_LABEL = "node.kubernetes.io/instance-type"


class GpuOffer(Struct, frozen=True, kw_only=True, gc=False):
    """A count of 0 means that nothing gives one."""

    scheduler: str = ""
    capacity: int = 0
    allocatable: int = 0
    are_whole: bool = False
    """Whether those two are known to count whole GPUs. Otherwise they may count shares."""
    withheld: int | None = None
    """Capacity less allocatable, as the scheduler counts them. None if it does not tell them apart."""
    label: str = ""
    labelled: int = 0
    is_configured: bool = False
    """Whether a person or the instance type has set the count, so that similar nodes have no say."""
    has_mig: bool = False
    for_vms: bool = False
    """Whether its GPUs are handed to VMs, so that the host lists only some."""
    instance_type: str = ""


def offer_of(views: Mapping[str, NodeView], labels: Mapping[str, str]) -> GpuOffer:
    """Of several schedulers, the one with the most GPUs counts. The others may have been given only a part."""
    scheduler, view = max(views.items(), key=lambda one: (one[1].whole_gpus or 0, one[1].gpus or 0, one[0]))
    has_mig = labels_show_mig(labels) or any(one.gpus_sliced for one in views.values())
    units, capacity = view.gpus or view.whole_gpus or 0, view.whole_gpus or (0 if has_mig else view.gpus or 0)
    names = _INSTANCE_LABELS if has_mig else (*_INSTANCE_LABELS, _DETECTED_LABEL)
    label = next((name for name in names if labelled_count(labels, name)), "")
    return GpuOffer(
        scheduler=scheduler,
        capacity=capacity,
        allocatable=capacity * (units - (view.withheld_gpus or 0)) // units if units else 0,
        are_whole=view.whole_gpus is not None,
        withheld=max((one.withheld_gpus for one in views.values() if one.withheld_gpus is not None), default=None),
        label=label,
        labelled=labelled_count(labels, label),
        is_configured=(view.gpus_configured and view.whole_gpus is not None) or label in _INSTANCE_LABELS,
        has_mig=has_mig,
        for_vms=labels_show_vms(labels),
        instance_type=labels.get(_TYPE_LABEL, ""),
    )
