"""Parses what squeue and `scontrol --details show job` print about jobs.

A user chooses a job's name, comment and paths, and could make them look like other fields. So squeue is asked for none
of them. scontrol always prints them, so an allocation is read only from the lines that follow a sealed time (see
`listing`). If a job's number cannot be told from the text around it, the job gets a made-up id and keeps its GPUs.
"""

import re
from collections.abc import Sequence
from itertools import pairwise

from healthguard.adapters.schedulers.slurm.listing import new_seal
from healthguard.adapters.schedulers.slurm.nodes import GpuJob, SlurmError, SlurmJob
from healthguard.model.hosts import expand

QUEUE_FORMAT = "JobID:|,ArrayJobID:|,ArrayTaskID:|,HetJobID:|,State:|,BatchFlag:|,Requeue:|,RestartCnt:|,NodeList:|"
_ROW = re.compile(r"(\d+)\|(\d+)\|(\d+|N/A)\|(\d+|N/A)\|(\w+)\|(\d+)\|(\d+)\|(\d{1,9})\|([^|]+)\|", re.ASCII)
_ALLOCATION = re.compile(r"^ {5}(?:\S+=\S* )*?Nodes=(\S+) (?:\S+=\S* )*?GRES=(\S*)", re.MULTILINE)
_GRES = re.compile(r"([^,:(]+)[^,(]*(?:\(([^()]*)\))?")
_INDEXES = re.compile(r"IDX:(\d{1,4}(?:-\d{1,4})?(?:,\d{1,4}(?:-\d{1,4})?)*)", re.ASCII)

OFF_NODES = frozenset(
    {"PENDING", "COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE"}
    | {"OUT_OF_MEMORY"}
)
SUSPENDED = frozenset({"SUSPENDED", "STOPPED"})
NOT_WAITING = ("JobHeld", "Dependency", "BeginTime")
"""A job that is pending for one of these reasons would not start even if GPUs were free."""
UNNAMED = "unnamed-"

_HEAD = re.compile(r"^JobId=(\d+) ((?:\w+=\S+ )*?)JobName=(.*)$", re.MULTILINE)
_PAIR = re.compile(r"(?<!\S)(\w+)=(\S*)")
_GPUS = re.compile(r"(?:^|,)(?:gres[:/])?(?:gpu|shard|mps)(?::[^:=,(]*[^\d:=,(][^:=,(]*)?(?:[:=](\d{1,9}))?(?=[,(]|$)")
_PER = re.compile(
    r"^   (?!Command=|WorkDir=|\w*Comment=|Std\w+=|Extra=)(?:\S+=\S* )*?TresPer(Job|Node|Socket|Task)=(\S+)", re.M
)
_NEEDED = ("UserId", "JobState", "SubmitTime", "MinCPUsNode")
"""The fields that tell the parts of a job from each other. Each starts a line in the releases that are known."""
_SPAN = re.compile(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?")


def parse_queue(output: bytes) -> list[SlurmJob]:
    """The jobs that hold nodes. Raises SlurmError."""
    jobs = []
    for line in output.decode(errors="replace").splitlines():
        if line.endswith("||"):
            continue
        if not (row := _ROW.fullmatch(line)):
            raise SlurmError(f"squeue's output is not a list of jobs: {line[:80]!r}")
        number, array, task, leader, state, batch, requeue, restarts, nodes = row.groups()
        jobs.append(
            SlurmJob(
                id=number,
                task=None if task == "N/A" else f"{array}_{task}",
                leader=None if leader == "N/A" else leader,
                state=state,
                nodes=frozenset(hosts(nodes)),
                batch=batch != "0",
                requeue=requeue != "0",
                restarts=int(restarts),
            )
        )
    return jobs


def gpu_indexes(gres: str) -> frozenset[int] | None:
    """Parses a job's GRES on one node, such as `gpu:a100:3(IDX:0-1,3)`. None if it has no indexes, as with shards."""
    indexes: set[int] = set()
    for name, detail in _GRES.findall(gres):
        if name not in ("gpu", "mps", "shard"):
            continue
        if name != "gpu" or not (found := _INDEXES.fullmatch(detail)):
            return None
        for span in found[1].split(","):
            first, _, last = span.partition("-")
            indexes.update(range(int(first), int(last or first) + 1))
    return frozenset(indexes)


def count_gpus_in(tres: str) -> int:
    """Counts the GPUs in a TRES such as `gres:gpu:2`, `gres/gpu:a100=2` or `gpu`."""
    return sum(int(count or 1) for count in _GPUS.findall(tres))


def gpus_wanted(asked: Sequence[str], nodes: int, tasks: int) -> int:
    """`asked` holds the TRES per job, per node, per socket and per task. A node is taken to have one socket."""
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


class JobListing:
    """Parses one call of `scontrol show job`. It must run with `time_format` as SLURM_TIME_FORMAT."""

    def __init__(self) -> None:
        self._seal = new_seal()
        self.time_format = self._seal + "%s"

    def parse(self, output: bytes) -> list[GpuJob]:
        """For a call about all jobs: those that have GPUs or wait for some. Raises SlurmError."""
        chunks = _lines(output).split(f"\n   SubmitTime={self._seal}")
        if len(chunks) == 1 and chunks[0].strip() != "No jobs in the system":
            raise SlurmError(f"scontrol's output is not a list of jobs: {chunks[0][:80]!r}")
        jobs = (self._job(before, after) for before, after in pairwise(chunks))
        return [job for job in jobs if job.gres or job.wants]

    def parse_gpu_indexes(self, output: bytes) -> dict[str, frozenset[int]]:
        """For a call about one job: its GPU indexes on each node that shows them, over all of its components."""
        found: dict[str, list[frozenset[int] | None]] = {}
        for record in _lines(output).split(f"\n   SubmitTime={self._seal}")[1:]:
            for nodes, gres in _ALLOCATION.findall(record.partition("\n   MinCPUsNode=")[0]):
                for node in hosts(nodes):
                    found.setdefault(node, []).append(gpu_indexes(gres))
        return {node: frozenset().union(*filter(None, parts)) for node, parts in found.items() if None not in parts}

    def _job(self, before: str, after: str) -> GpuJob:
        """`before` ends with the job's first lines, and `after` begins with the rest of them."""
        heads = _HEAD.findall(before)
        sealed, _, tail = after.partition("\n   MinCPUsNode=")
        if not heads or not tail:
            raise SlurmError("scontrol's list of jobs is cut short, or of an unknown form")
        owner = dict(_PAIR.findall(before.rpartition("\n   UserId=")[2]))
        fields = dict(_PAIR.findall(sealed)) | dict(_PAIR.findall(before[before.rfind("\n   JobState=") :]))
        number, id_text, name = heads[0] if len(heads) == 1 else ("", "", "")
        ids, state = dict(_PAIR.findall(id_text)), fields.get("JobState", "")
        task = ids.get("ArrayTaskId", "")
        per = dict(_PER.findall(tail.partition("\n\n")[0]))
        asked = [per.get(unit, "") for unit in ("Job", "Node", "Socket", "Task")]
        wants = gpus_wanted(asked, _minimum(fields.get("NumNodes")), _minimum(fields.get("NumTasks")))
        gres: dict[str, frozenset[int] | None] = {}
        if state not in OFF_NODES:
            lines = _ALLOCATION.findall(sealed)
            gres = {node: gpu_indexes(gres_text) for nodes, gres_text in lines for node in hosts(nodes)}
            if wants and not lines:
                gres = dict.fromkeys(hosts(_text(fields.get("NodeList"))))
        start = fields.get("StartTime", "").removeprefix(self._seal)
        job_id = f"{ids.get('ArrayJobId')}_{task}" if task.isdecimal() else ids.get("HetJobId", number)
        waits = state == "PENDING" and not fields.get("Reason", "").startswith(NOT_WAITING)
        return GpuJob(
            number=number,
            id=job_id or f"{UNNAMED}{start}-{min(gres, default='')}",
            name=name,
            user=before.rpartition("\n   UserId=")[2].partition("(")[0],
            account=_text(owner.get("Account")),
            partition=_text(fields.get("Partition")),
            qos=_text(owner.get("QOS")),
            wckey=_text(owner.get("WCKey")),
            started=float(start) if start.isdecimal() else None,
            suspended=state in SUSPENDED,
            gres={node: indexes for node, indexes in gres.items() if indexes != frozenset()},
            wants=wants if waits else 0,
            waiting=count_tasks(task) if waits else 0,
        )


def _lines(output: bytes) -> str:
    """scontrol's output, with each field that we split at on a line of its own."""
    text = output.decode(errors="replace")
    for key in _NEEDED:
        if f"\n   {key}=" not in text:
            text = re.sub(rf"(\n   (?:\S+=\S* )+?){key}=", rf"\1\n   {key}=", text)
    return text


def _text(value: str | None) -> str:
    return "" if value in (None, "(null)") else value or ""


def _minimum(span: str | None) -> int:
    found = _SPAN.match(span or "")
    return int(found[1]) if found else 1
