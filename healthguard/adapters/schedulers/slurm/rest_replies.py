"""Parses slurmrestd's replies into nodes and jobs, for API versions from v0.0.40 on.

A reply counts only when it is whole and reports no error: slurmrestd sends `errors` beside an empty list, and often
with HTTP 200. Trusting that list would make a busy node look empty.
"""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from healthguard.adapters.schedulers.slurm.job_listing import (
    NOT_WAITING,
    OFF_NODES,
    SUSPENDED,
    count_tasks,
    gpu_indexes,
    gpus_wanted,
    hosts,
)
from healthguard.adapters.schedulers.slurm.nodes import GpuJob, SlurmError, SlurmJob, SlurmNode, SlurmReservation
from healthguard.model.hosts import expand

T = TypeVar("T")

OLDEST, NEWEST_TRIED = 40, 45
_NODES_PATH = re.compile(r"/slurm/v0\.0\.(\d{1,4})/nodes/?")
_SHOWN_FIRST = ("COMPLETING", "STAGE_OUT", "CONFIGURING", "RESIZING", "STOPPED", "SIGNALING")


class _Number(Struct, frozen=True):
    set: bool = False
    number: int = 0


class _Error(Struct):
    description: str | None = None
    error: str | None = None


class _Failure(Struct):
    code: int = 0
    message: str = ""


class _Status(Struct):
    error: _Failure


class _Errors(Struct):
    errors: list[_Error] = []
    status: list[_Status] = []
    """A failed signal or cancel is reported here, and not in `errors`."""


class _Spec(Struct):
    paths: dict[str, Any]


class _Node(Struct, gc=False):
    name: str
    state: list[str]
    weight: int
    reason: str
    comment: str
    extra: str
    gres: str = ""
    partitions: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    boot_time: _Number = _Number()
    slurmd_start_time: _Number = _Number()
    instance_id: str = ""
    reservation: str = ""


class _Nodes(Struct):
    nodes: list[_Node]


class _Reservation(Struct):
    name: str = ""
    node_list: str = ""
    flags: list[str] = []
    start_time: _Number = _Number()
    end_time: _Number = _Number()


class _Reservations(Struct):
    reservations: list[_Reservation] = []


class _Allocated(Struct):
    name: str


class _Allocation(Struct):
    allocation: list[_Allocated] = []


class _Resources(Struct):
    nodes: _Allocation | str = ""
    """A hostlist in v0.0.40."""


class _Job(Struct):
    job_id: int
    job_state: list[str]
    nodes: str
    batch_flag: bool
    requeue: bool
    restart_cnt: int
    array_job_id: _Number = _Number()
    array_task_id: _Number = _Number()
    het_job_id: _Number = _Number()
    gres_detail: list[str] = []
    job_resources: _Resources | None = None


class _Jobs(Struct):
    jobs: list[_Job]


class _FullJob(_Job):
    name: str = ""
    user_name: str = ""
    account: str = ""
    partition: str = ""
    qos: str = ""
    wckey: str = ""
    state_reason: str = ""
    array_task_string: str = ""
    start_time: _Number = _Number()
    node_count: _Number = _Number()
    tasks: _Number = _Number()
    tres_per_job: str = ""
    tres_per_node: str = ""
    tres_per_socket: str = ""
    tres_per_task: str = ""


class _FullJobs(Struct):
    jobs: list[_FullJob]


def errors_in(body: bytes) -> str:
    """The errors that a reply reports, in the server's words. Raises SlurmError if it is not slurmrestd's reply."""
    reply = _decode(body, _Errors)
    errors = [
        ": ".join(part for part in (error.description, error.error) if part and part != "No error") or "an error"
        for error in reply.errors
    ]
    errors += [status.error.message or f"error {status.error.code}" for status in reply.status if status.error.code]
    return "; ".join(dict.fromkeys(errors))


def version_in(spec: bytes) -> str:
    """The newest served API version up to NEWEST_TRIED, or else the oldest one above it. Raises SlurmError."""
    served = {int(found[1]) for found in map(_NODES_PATH.fullmatch, _decode(spec, _Spec).paths) if found}
    if not served:
        raise SlurmError("slurmrestd does not serve nodes; start it with its slurmctld plugin")
    if max(served) < OLDEST:
        raise SlurmError(
            f"slurmrestd serves the API up to v0.0.{max(served)}, and draining needs v0.0.{OLDEST} (Slurm 23.11) "
            "or later; use 'via: scontrol'"
        )
    usable = [number for number in served if number >= OLDEST]
    return f"v0.0.{max((number for number in usable if number <= NEWEST_TRIED), default=min(usable))}"


def nodes_in(body: bytes) -> dict[str, SlurmNode]:
    """Raises SlurmError."""
    return {
        node.name: SlurmNode(
            name=node.name,
            state=frozenset(node.state),
            weight=node.weight,
            gres=node.gres,
            partitions=node.partitions,
            features=node.features,
            boot_time=float(node.boot_time.number) or None,
            reason=node.reason,
            comment=node.comment,
            extra=node.extra,
            slurmd_started=float(node.slurmd_start_time.number) or None,
            instance_id=node.instance_id,
            reservation=node.reservation,
        )
        for node in _decode(body, _Nodes).nodes
        if node.name
    }


def reservations_in(body: bytes) -> list[SlurmReservation]:
    """Raises SlurmError."""
    return [
        SlurmReservation(
            name=one.name,
            start=one.start_time.number,
            end=one.end_time.number or float("inf"),
            nodes=one.node_list,
            maint="MAINT" in one.flags,
        )
        for one in _decode(body, _Reservations).reservations
    ]


def jobs_in(body: bytes, on: Collection[str]) -> list[SlurmJob]:
    """The jobs that hold any of these nodes. A state that is not known counts as holding. Raises SlurmError."""
    jobs = []
    for job in _decode(body, _Jobs).jobs:
        if "COMPLETING" not in job.job_state and not OFF_NODES.isdisjoint(job.job_state):
            continue
        try:
            nodes = frozenset(expand(job.nodes) if job.nodes else ())
            if not nodes.isdisjoint(on):
                jobs.append(_job(job, nodes))
        except ValueError:
            raise SlurmError(f"cannot read the nodes that slurmrestd gives for job {job.job_id}") from None
    return jobs


def gpu_jobs_in(body: bytes) -> list[GpuJob]:
    """Raises SlurmError."""
    return [job for job in map(_gpu_job, _decode(body, _FullJobs).jobs) if job.gres or job.wants]


def _gpu_job(job: _FullJob) -> GpuJob:
    asked = (job.tres_per_job, job.tres_per_node, job.tres_per_socket, job.tres_per_task)
    wants = gpus_wanted(asked, job.node_count.number, job.tasks.number)
    holds = "COMPLETING" in job.job_state or OFF_NODES.isdisjoint(job.job_state)
    held = _job(job, frozenset(hosts(job.nodes) if holds and (wants or job.gres_detail) else ()))
    waits = job.job_state == ["PENDING"] and not job.state_reason.startswith(NOT_WAITING)
    return GpuJob(
        number=held.id,
        id=held.leader or held.name,
        name=job.name,
        user=job.user_name,
        account=job.account,
        partition=job.partition,
        qos=job.qos,
        wckey=job.wckey,
        started=float(job.start_time.number) or None,
        suspended=held.state in SUSPENDED,
        gres={node: held.gpus.get(node) for node in held.nodes if held.gpus.get(node) != frozenset()},
        wants=wants if waits else 0,
        waiting=count_tasks(job.array_task_string) if waits else 0,
    )


def _job(job: _Job, nodes: frozenset[str]) -> SlurmJob:
    states = [*(flag for flag in _SHOWN_FIRST if flag in job.job_state), *job.job_state, "UNKNOWN"]
    return SlurmJob(
        id=str(job.job_id),
        task=f"{job.array_job_id.number}_{job.array_task_id.number}" if job.array_task_id.set else None,
        leader=str(job.het_job_id.number) if job.het_job_id.number else None,
        state=states[0],
        nodes=nodes,
        gpus={name: held for name, held in _gpus(job, nodes) if name in nodes},
        batch=job.batch_flag,
        requeue=job.requeue,
        restarts=job.restart_cnt,
    )


def _gpus(job: _Job, nodes: frozenset[str]) -> Iterable[tuple[str, frozenset[int]]]:
    """The job's GPU indexes on each node. A node is left out if its indexes are not certain."""
    if not job.gres_detail:
        return [(name, frozenset()) for name in nodes] if job.job_state == ["RUNNING"] else []
    # The details follow the order of the allocation, which an expanded hostlist does not keep.
    held = job.job_resources.nodes if job.job_resources else ""
    order = [node.name for node in held.allocation] if isinstance(held, _Allocation) else list(nodes)[:1]
    if len(order) != len(job.gres_detail):
        return []
    indexes = map(gpu_indexes, job.gres_detail)
    return [(name, found) for name, found in zip(order, indexes, strict=True) if found is not None]


def _decode(body: bytes, shape: type[T]) -> T:
    try:
        try:
            return msgspec.json.decode(body, type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError):
            # Slurm passes on whatever bytes a person typed. Any other error is raised again here.
            return msgspec.convert(json.loads(body.decode(errors="surrogateescape")), shape)
    except msgspec.ValidationError as error:
        raise SlurmError(f"slurmrestd's reply is not as expected: {error}") from None
    except (ValueError, RecursionError):
        raise SlurmError("slurmrestd's reply is not whole JSON") from None
