"""Tells a GPU that has moved from another node from one whose UUID another node only names.

Any node can write any UUID in its report. But a GPU is in one node at a time, so what another node says of it counts
only for the times at which it was not here.
"""

from healthguard.core.fleet.subjects import GpuSubject, Node


def was_here(gpu: GpuSubject, time: float) -> bool:
    """Whether the GPU was in its node at that time."""
    arrived, missing = gpu.record.arrived, gpu.record.missing
    return arrived is not None and arrived < time and (missing is None or time < missing)


def came_from(other: Node | None, gpu: GpuSubject, time: float) -> bool:
    """Whether the GPU can have been in the other node at that time, and has moved here since.

    `other` is None for a node that is forgotten.
    """
    arrived = gpu.record.arrived
    if arrived is not None and arrived < time:
        return False
    twin = other.by_uuid.get(gpu.name) if other else None
    still_listed = twin and twin.record.missing is None and (twin.node.reported or 0) > (arrived or 0)
    return not still_listed


def real_one(one: GpuSubject, other: GpuSubject, fresh_since: float) -> GpuSubject:
    """Of two GPUs with one UUID: the one that its node still lists. If both do, the one that arrived first."""

    def doubt(gpu: GpuSubject) -> tuple[bool, float]:
        listed = gpu.record.missing is None and (gpu.node.reported or 0) > fresh_since
        arrived = gpu.record.arrived
        return not listed or arrived is None, (arrived or 0) * (1 if listed else -1)

    return min(one, other, key=doubt)
