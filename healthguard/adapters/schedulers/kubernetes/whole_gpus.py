"""Tells how many whole GPUs a Node has, from the labels that NVIDIA's GPU Feature Discovery sets. No I/O."""

import re
from collections.abc import Iterable, Mapping

_COUNT = re.compile(r"[1-9][0-9]{0,3}")


def whole_gpus(offered: int | None, resources: Iterable[str], labels: Mapping[str, str]) -> int | None:
    """`offered` is the Node's capacity, which counts each share. None with MIG, and without the labels."""
    if not offered or not _COUNT.fullmatch(label := labels.get("nvidia.com/gpu.count", "")):
        return None
    if (
        "-MIG-" in labels.get("nvidia.com/gpu.product", "")
        or labels.get("nvidia.com/mig.config", "all-disabled") != "all-disabled"
        or any(name.startswith("nvidia.com/mig-") for name in resources)
    ):
        return None
    count = int(label)
    is_shared = (
        labels.get("nvidia.com/gpu.replicas", "1") not in ("0", "1")
        or labels.get("nvidia.com/gpu.sharing-strategy", "none") not in ("", "none")
        or offered >= 2 * count
    )
    # The label may already have dropped a lost GPU. The capacity keeps it for longer.
    return min(count, offered) if is_shared else offered
