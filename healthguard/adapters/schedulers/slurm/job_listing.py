"""Reads what squeue and `scontrol --details show job` print about jobs.

squeue is asked for no field that a user can write. scontrol prints names, comments and paths as they are, so only the
lines between a sealed time and the end of the allocation are read: text written earlier cannot hold the seal.
"""

import re
import secrets

from healthguard.adapters.schedulers.slurm.nodes import SlurmError, SlurmJob
from healthguard.model.hosts import expand

QUEUE_FORMAT = "JobID:|,ArrayJobID:|,ArrayTaskID:|,HetJobID:|,State:|,BatchFlag:|,Requeue:|,RestartCnt:|,NodeList:|"
_ROW = re.compile(r"(\d+)\|(\d+)\|(\d+|N/A)\|(\d+|N/A)\|(\w+)\|(\d+)\|(\d+)\|(\d{1,9})\|([^|]+)\|", re.ASCII)
ALLOCATION = re.compile(r"^ {5}Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(.*)$", re.MULTILINE)
_GRES = re.compile(r"([^,:(]+)[^,(]*(?:\(([^()]*)\))?")
_INDEXES = re.compile(r"IDX:(\d{1,4}(?:-\d{1,4})?(?:,\d{1,4}(?:-\d{1,4})?)*)", re.ASCII)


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
                nodes=frozenset(_names(nodes)),
                batch=batch != "0",
                requeue=requeue != "0",
                restarts=int(restarts),
            )
        )
    return jobs


def gpu_indexes(gres: str) -> frozenset[int] | None:
    """From a job's GRES on one node, such as `gpu:a100:3(IDX:0-1,3)`. None when it does not say, as with shards."""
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


class JobDetailsListing:
    """One call of scontrol for one job. It must run with `time_format` as SLURM_TIME_FORMAT."""

    def __init__(self) -> None:
        self._seal = "~" + secrets.token_hex(8)
        self.time_format = self._seal + "%s"

    def parse(self, output: bytes) -> dict[str, frozenset[int]]:
        """The GPUs on each node for which they are told. The components of a heterogeneous job count as one."""
        found: dict[str, list[frozenset[int] | None]] = {}
        for record in output.decode(errors="replace").split(f"\n   SubmitTime={self._seal}")[1:]:
            for nodes, gres in ALLOCATION.findall(record.partition("\n   MinCPUsNode=")[0]):
                for node in _names(nodes):
                    found.setdefault(node, []).append(gpu_indexes(gres))
        return {node: frozenset().union(*filter(None, parts)) for node, parts in found.items() if None not in parts}


def _names(hostlist: str) -> list[str]:
    try:
        return expand(hostlist)
    except ValueError as error:
        raise SlurmError(f"a job's nodes cannot be read: {error}") from None
