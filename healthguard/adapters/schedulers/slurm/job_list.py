"""Every job that holds GPUs or waits for some, and how `scontrol --details show job` tells of them.

scontrol prints names, comments and paths as they are. An allocation is read only after a sealed time, which no such
text can hold. A job whose number cannot be told from the text around it still holds its GPUs, under a made-up id.
"""

import re
import secrets
from collections.abc import Sequence
from itertools import pairwise

from healthguard.adapters.schedulers.slurm.job_listing import ALLOCATION, gpu_indexes
from healthguard.adapters.schedulers.slurm.nodes import GpuJob, SlurmError
from healthguard.model.hosts import expand

OFF_NODES = frozenset(
    {"PENDING", "COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE"}
    | {"OUT_OF_MEMORY"}
)
SUSPENDED = frozenset({"SUSPENDED", "STOPPED"})
NOT_WAITING = ("JobHeld", "Dependency", "BeginTime")
"""Reasons of pending jobs that free GPUs would not start."""
UNNAMED = "unnamed-"

_HEAD = re.compile(r"^JobId=(\d+) ((?:\w+=\S+ )*?)JobName=(.*)$", re.MULTILINE)
_PAIR = re.compile(r"(?<!\S)(\w+)=(\S*)")
_GPUS = re.compile(r"(?:^|,)(?:gres[:/])?(?:gpu|shard|mps)(?::[^:=,(]*[^\d:=,(][^:=,(]*)?(?:[:=](\d{1,9}))?(?=[,(]|$)")
_PER = re.compile(r"^   TresPer(Job|Node|Socket|Task)=(\S+)$", re.MULTILINE)
_SPAN = re.compile(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?")


def count_gpus_in(tres: str) -> int:
    """From such as `gres:gpu:2`, `gres/gpu:a100=2` or `gpu`."""
    return sum(int(count or 1) for count in _GPUS.findall(tres))


def gpus_wanted(asked: Sequence[str], nodes: int, tasks: int) -> int:
    """From the TRES for the job, each node, each socket (of which a node has at least one) and each task."""
    job, node, socket, task = asked
    per_node = count_gpus_in(node) or count_gpus_in(socket)
    return count_gpus_in(job) or per_node * max(nodes, 1) or count_gpus_in(task) * max(tasks, 1)


def count_tasks(spans: str) -> int:
    """How many of an array's pending tasks, such as `1-9:2,12%4`, could run at once."""
    spans, _, most = spans.partition("%")
    count = sum(len(range(int(a), int(b or a) + 1, int(step or 1))) for a, b, step in _SPAN.findall(spans)) or 1
    return min(count, int(most)) if most.isdecimal() and int(most) else count


def hosts(hostlist: str) -> list[str]:
    try:
        return expand(hostlist) if hostlist else []
    except ValueError as error:
        raise SlurmError(f"a job's nodes cannot be read: {error}") from None


class GpuJobListing:
    """One call of scontrol. It must run with `time_format` as SLURM_TIME_FORMAT."""

    def __init__(self) -> None:
        self._seal = "~" + secrets.token_hex(8)
        self.time_format = self._seal + "%s"

    def parse(self, output: bytes) -> list[GpuJob]:
        """Raises SlurmError."""
        chunks = output.decode(errors="replace").split(f"\n   SubmitTime={self._seal}")
        if len(chunks) == 1 and chunks[0].strip() != "No jobs in the system":
            raise SlurmError(f"scontrol's output is not a list of jobs: {chunks[0][:80]!r}")
        jobs = (self._job(before, after) for before, after in pairwise(chunks))
        return [job for job in jobs if job.gres or job.wants]

    def _job(self, before: str, after: str) -> GpuJob:
        """`before` ends with the job's first lines, and `after` begins with the rest of them."""
        heads = _HEAD.findall(before)
        sealed, _, tail = after.partition("\n   MinCPUsNode=")
        if not heads or not tail:
            raise SlurmError("scontrol's list of jobs is cut short, or of an unknown form")
        owner = dict(_PAIR.findall(before.rpartition("\n   UserId=")[2]))
        facts = dict(_PAIR.findall(sealed)) | dict(_PAIR.findall(before[before.rfind("\n   JobState=") :]))
        number, kin, name = heads[0] if len(heads) == 1 else ("", "", "")
        family, state = dict(_PAIR.findall(kin)), facts.get("JobState", "")
        task = family.get("ArrayTaskId", "")
        per = dict(_PER.findall(tail.partition("\n\n")[0]))
        asked = [per.get(unit, "") for unit in ("Job", "Node", "Socket", "Task")]
        wants = gpus_wanted(asked, _least(facts.get("NumNodes")), _least(facts.get("NumTasks")))
        gres: dict[str, frozenset[int] | None] = {}
        if state not in OFF_NODES:
            lines = ALLOCATION.findall(sealed)
            gres = {node: gpu_indexes(held) for nodes, held in lines for node in hosts(nodes)}
            if wants and not lines:
                gres = dict.fromkeys(hosts(_text(facts.get("NodeList"))))
        start = facts.get("StartTime", "").removeprefix(self._seal)
        job_id = f"{family.get('ArrayJobId')}_{task}" if task.isdecimal() else family.get("HetJobId", number)
        waits = state == "PENDING" and not facts.get("Reason", "").startswith(NOT_WAITING)
        return GpuJob(
            number=number,
            id=job_id or f"{UNNAMED}{start}-{min(gres, default='')}",
            name=name,
            user=before.rpartition("\n   UserId=")[2].partition("(")[0],
            account=_text(owner.get("Account")),
            partition=_text(facts.get("Partition")),
            qos=_text(owner.get("QOS")),
            wckey=_text(owner.get("WCKey")),
            started=float(start) if start.isdecimal() else None,
            suspended=state in SUSPENDED,
            gres={node: held for node, held in gres.items() if held != frozenset()},
            wants=wants if waits else 0,
            waiting=count_tasks(task) if waits else 0,
        )


def _text(value: str | None) -> str:
    return "" if value in (None, "(null)") else value or ""


def _least(span: str | None) -> int:
    found = _SPAN.match(span or "")
    return int(found[1]) if found else 1
