"""Which job a pod belongs to, as far as the pod itself tells. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from healthguard.adapters.schedulers.kubernetes.pods import Pod
from healthguard.model.report import Job

OWNER_LABELS = (
    "jobset.sigs.k8s.io/jobset-name",
    "leaderworkerset.sigs.k8s.io/name",
    "training.kubeflow.org/job-name",
    "ray.io/cluster",
)
"""Operators put these on pods whose direct owner may be only a part of the job. The outermost comes first."""


class TopOwner(NamedTuple):
    kind: str
    """A kind of object, or the label that named it."""
    name: str


class JobLabels(NamedTuple):
    team: str | None
    standby: str

    def is_standby(self, pod: Pod) -> bool:
        return pod.metadata.labels.get(self.standby, "").lower() == "true"


def owner_of(pod: Pod) -> TopOwner:
    labels = pod.metadata.labels
    for label in OWNER_LABELS:
        if name := labels.get(label):
            return TopOwner(label, name)
    # A static pod is owned by its Node.
    owner = next((one for one in pod.metadata.owner_references if one.controller and one.kind != "Node"), None)
    if owner is None:
        return TopOwner("Pod", pod.metadata.name)
    revision = labels.get("pod-template-hash")
    if owner.kind == "ReplicaSet" and revision and owner.name.endswith(f"-{revision}"):
        return TopOwner("Deployment", owner.name.removesuffix(f"-{revision}"))
    return TopOwner(owner.kind, owner.name[:253])


def job_of(pod: Pod, labels: JobLabels) -> Job:
    namespace, name = pod.metadata.namespace, owner_of(pod).name
    return Job(
        f"{namespace}/{name}",
        team=pod.metadata.labels.get(labels.team or "") or namespace,
        name=name,
        pod=pod.name,
        standby=labels.is_standby(pod),
        started=_started(pod),
    )


def pods_of(job: Job, pods: Sequence[Pod]) -> list[Pod]:
    """An id can be shared by owners of two kinds, and by a later run. The pod that `job` names tells which is meant."""
    named = [pod for pod in pods if f"{pod.metadata.namespace}/{owner_of(pod).name}" == job.id]
    for witness in named:
        if witness.name == job.pod and job.started in (None, _started(witness)):
            return [pod for pod in named if owner_of(pod) == owner_of(witness)]
    if job.started is not None:
        named = [pod for pod in named if (made := pod.metadata.creation_timestamp) and made.timestamp() <= job.started]
    # A bare pod that has gone leaves nothing behind, whoever else bears its name.
    return named if job.pod != job.id and len({owner_of(pod) for pod in named}) == 1 else []


def _started(pod: Pod) -> float | None:
    return pod.status.start_time.timestamp() if pod.status.start_time else None
