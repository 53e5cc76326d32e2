"""Finds the processes and memory that an ended job has left on the GPUs.

A process belongs to the job if its cgroup or environment says so, on whichever GPU it runs. Weaker evidence counts only
on the job's own GPUs. It never counts under MIG, where Slurm's numbers are those of slices and not of GPUs.
"""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from healthguard.agent.gate.wire import Leftover
from healthguard.model.findings import GpuIdentity
from healthguard.model.report import Gpu, Process
from healthguard.vendors.ignored import IGNORED

SLACK = 2**30
SLACK_SHARE = 0.02
"""The driver holds some memory on an idle GPU. So only more than both of these counts as a leak."""

_IN_CGROUP = re.compile(rb"/job_(\d+)(?:/|$)", re.MULTILINE)
_IN_ENVIRONMENT = re.compile(rb"(?:\A|\0)SLURM_JOB_ID=(\d+)\0")
_DAEMONS = ("nvidia-", "nv-", "dcgm", "Xorg")


class ProcessOwner(NamedTuple):
    uid: int
    job: str | None


def process_owner(pid: int) -> ProcessOwner | None:
    """None when there is no such process."""
    folder = Path(f"/proc/{pid}")
    try:
        uid = folder.stat().st_uid
    except OSError:
        return None
    for name, pattern in (("cgroup", _IN_CGROUP), ("environ", _IN_ENVIRONMENT)):
        try:
            if found := pattern.search((folder / name).read_bytes()):
                return ProcessOwner(uid, found[1].decode())
        except OSError:
            continue
    return ProcessOwner(uid, None)


def name_of(gpu: Gpu) -> str:
    return GpuIdentity(gpu.uuid, gpu.index, gpu.pci).subject


def leaks_memory(gpu: Gpu) -> bool | None:
    """Whether the GPU has memory in use that none of its processes accounts for. None when that is unknown."""
    if gpu.signals.get("memory_is_numa"):
        # The operating system keeps gigabytes of its own pages there, as on a GH200 or GB200.
        return False
    used = gpu.signals.get("memory_used")
    if used is None or gpu.processes is None or any(process.memory_used is None for process in gpu.processes):
        return None
    slack = max(SLACK, SLACK_SHARE * (gpu.signals.get("memory_total") or 0))
    return used - sum(process.memory_used or 0 for process in gpu.processes) > slack


def is_gone(left: Leftover, gpu: Gpu) -> bool:
    if gpu.signals.get(IGNORED):
        return True
    if gpu.processes is None or any(process.pid in left.pids for process in gpu.processes):
        return False
    return not left.memory or leaks_memory(gpu) is False


def find(
    gpus: Sequence[Gpu],
    job: str,
    uid: int | None,
    indexes: Collection[int],
    owner: Callable[[int], ProcessOwner | None] = process_owner,
) -> list[Leftover]:
    """`indexes` are Slurm's numbers for the job's GPUs.

    Slurm numbers GPUs by device file or by PCI address, depending on its setup. A GPU that matches either way is taken
    to be the job's.
    """
    minors = sorted(gpu.minor for gpu in gpus if gpu.minor is not None)
    own_minors = {minor for place, minor in enumerate(minors) if place in indexes}
    sliced = any(gpu.mig is not None for gpu in gpus)
    found = []
    for gpu in gpus:
        owners = {process: owner(process.pid) for process in gpu.processes or ()}
        shared = any(one and one.job not in (None, job) for one in owners.values())
        own = (gpu.index in indexes or gpu.minor in own_minors) and not sliced and not shared
        pids = tuple(
            process.pid
            for process, one in owners.items()
            if (one and one.job == job) or (own and _is_stray(process, one, uid))
        )
        memory = own and bool(leaks_memory(gpu))
        if pids or memory:
            found.append(Leftover(name_of(gpu), job, pids, memory))
    return found


def _is_stray(process: Process, owner: ProcessOwner | None, uid: int | None) -> bool:
    """Whether this is the GPU context of a dead process, or a process of the job's user that is in no job."""
    if (process.name or "").rpartition("/")[2].startswith(_DAEMONS):
        return False
    return owner is None or (bool(uid) and owner.uid == uid)
