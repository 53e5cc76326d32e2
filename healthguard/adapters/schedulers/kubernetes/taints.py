"""Picks out the taints with which someone may have closed a node on purpose. No I/O."""

import re

from healthguard.adapters.schedulers.kubernetes.objects import Taint
from healthguard.model.text import one_line

_NOT_A_STOP = re.compile(
    r"(.+\.)?(kubernetes\.io|k8s\.io|karpenter\.sh|cilium\.io|nvidia\.com|amd\.com|gke\.io|cloud\.google\.com"
    r"|amazonaws\.com|aws\.com|azure\.com)/.*|(ToBeDeletedBy|DeletionCandidateOf)ClusterAutoscaler"
    r"|CriticalAddonsOnly|dedicated|sku|gpu"
)
"""Kubernetes, its add-ons and the clouds set these, or they are the usual keys for keeping a pool of nodes apart."""


def others_taints(taints: tuple[Taint, ...], own: tuple[Taint, ...]) -> tuple[str, ...]:
    """Each as kubectl spells it."""
    return tuple(
        one_line(f"{taint['key']}{'=' if taint.get('value') else ''}{taint.get('value', '')}:{taint['effect']}")
        for taint in taints
        if taint.get("effect") in ("NoSchedule", "NoExecute") and taint not in own
        if not _NOT_A_STOP.fullmatch(taint.get("key", "gpu"))
    )
