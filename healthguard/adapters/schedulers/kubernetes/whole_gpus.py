"""Tells how many whole GPUs a Node has, from the labels that NVIDIA's GPU Feature Discovery sets. No I/O."""

from collections.abc import Iterable, Mapping

from healthguard.model.scheduling import labelled_count, labels_show_mig


def has_mig(resources: Iterable[str], labels: Mapping[str, str]) -> bool:
    return labels_show_mig(labels) or any(name.startswith("nvidia.com/mig-") for name in resources)


def whole_gpus(offered: int | None, resources: Iterable[str], labels: Mapping[str, str]) -> int | None:
    """`offered` is the Node's capacity, which counts each share. None with MIG, and without the labels."""
    if not offered or not (count := labelled_count(labels, "nvidia.com/gpu.count")) or has_mig(resources, labels):
        return None
    is_shared = (
        labels.get("nvidia.com/gpu.replicas", "1") not in ("0", "1")
        or labels.get("nvidia.com/gpu.sharing-strategy", "none") not in ("", "none")
        or offered >= 2 * count
    )
    # The label may already have dropped a lost GPU. The capacity keeps it for longer.
    return min(count, offered) if is_shared else offered
