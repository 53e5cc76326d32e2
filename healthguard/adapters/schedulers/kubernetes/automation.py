"""Recognises the tools that uncordon a node after their work, whoever had cordoned it. No I/O.

The API server does not say who uncordoned a node: a manager that only removes a field gets no entry in managedFields.
"""

from healthguard.adapters.schedulers.kubernetes.objects import NodeObject

DRIVER_INSTALL = "a driver install"
_PAUSED = "paused-for-driver-upgrade"
"""k8s-driver-manager puts this in the labels of the GPU Operator's parts, and takes it out after its uncordon."""
_DEPLOY_LABELS = "nvidia.com/gpu.deploy."
_DRIVER_MANAGERS = frozenset({"driver-manager", "k8s-driver-manager"})
"""A client that names no field manager gets the name of its program."""


def under_way(node: NodeObject) -> str | None:
    """For `NodeView.automation`."""
    if any(_PAUSED in value and key.startswith(_DEPLOY_LABELS) for key, value in node.metadata.labels.items()):
        return DRIVER_INSTALL
    if node.metadata.annotations.kured_reboot is not None:
        return "a reboot by kured"
    ready = next((condition for condition in node.status.conditions if condition.type == "Ready"), None)
    if ready and (ready.status == "Unknown" or "node is shutting down" in ready.message):
        return "a time in which the node was down"
    return None


def latest(node: NodeObject) -> str | None:
    """For `NodeView.last_automation`. A manager's entry has the time at which it last set a label."""
    times = [entry.time for entry in node.metadata.managed_fields if entry.manager in _DRIVER_MANAGERS and entry.time]
    return f"{DRIVER_INSTALL} at {max(times)[:25]}" if times else None
