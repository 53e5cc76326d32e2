"""The fields of a pod that healthguard reads, and which job the pod belongs to. No I/O."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from msgspec import field

from healthguard.adapters.schedulers.kubernetes.nodes import count_gpus
from healthguard.adapters.schedulers.kubernetes.objects import ApiStruct, ListMetadata, OwnerReference
from healthguard.model.report import Job, Workload


class _Annotations(ApiStruct, frozen=True):
    mirror: str | None = field(default=None, name="kubernetes.io/config.mirror")


class _Metadata(ApiStruct, frozen=True):
    name: str
    namespace: str
    uid: str
    resource_version: int = 0
    creation_timestamp: datetime | None = None
    labels: dict[str, str] = {}
    annotations: _Annotations = _Annotations()
    owner_references: tuple[OwnerReference, ...] = ()
    deletion_timestamp: str | None = None


class _Resources(ApiStruct, frozen=True):
    limits: dict[str, str] = {}


class _Container(ApiStruct, frozen=True):
    resources: _Resources = _Resources()


class _ClaimName(ApiStruct, frozen=True):
    resource_claim_name: str | None = None


class _Spec(ApiStruct, frozen=True):
    node_name: str = ""
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()
    resource_claims: tuple[_ClaimName, ...] = ()


class _Status(ApiStruct, frozen=True):
    start_time: datetime | None = None
    resource_claim_statuses: tuple[_ClaimName, ...] = ()
    extended_resource_claim_status: _ClaimName = _ClaimName()


class Pod(ApiStruct, frozen=True):
    metadata: _Metadata
    spec: _Spec = _Spec()
    status: _Status = _Status()

    @property
    def name(self) -> str:
        """`namespace/pod`, which is also how telemetry names a pod."""
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def part_of_node(self) -> bool:
        """Whether it is a DaemonSet's pod or a static pod. Such a pod is started again as soon as it is evicted."""
        owners = self.metadata.owner_references
        return self.metadata.annotations.mirror is not None or any(
            owner.controller and owner.kind == "DaemonSet" for owner in owners
        )

    @property
    def plugin_gpus(self) -> int:
        """How many GPUs it has from the device plugin. The GPUs of init containers are reused, and so do not add up."""
        counts = [count_gpus(container.resources.limits) or 0 for container in self.spec.init_containers]
        return max([sum(count_gpus(container.resources.limits) or 0 for container in self.spec.containers), *counts])

    @property
    def claims(self) -> list[str]:
        status = self.status
        named = (*self.spec.resource_claims, *status.resource_claim_statuses, status.extended_resource_claim_status)
        return sorted({claim.resource_claim_name for claim in named if claim.resource_claim_name})


class PodList(ApiStruct, frozen=True):
    metadata: ListMetadata = ListMetadata(0)
    items: list[Pod] | None = None


OWNER_LABELS = (
    "jobset.sigs.k8s.io/jobset-name",
    "leaderworkerset.sigs.k8s.io/name",
    "training.kubeflow.org/job-name",
    "ray.io/cluster",
)
"""Labels that name the whole job, where a pod's direct owner is only a part of it. The outermost job comes first."""
_BATCH_OWNERS = {"jobset.sigs.k8s.io/jobset-name", "training.kubeflow.org/job-name", "Workflow", "TaskRun", "Notebook"}
"""So is every kind whose name ends in Job."""
_SERVER_OWNERS = {"leaderworkerset.sigs.k8s.io/name", "Deployment", "ReplicaSet", "DaemonSet", "Rollout"}
_SERVER_LABELS = {"serving.kserve.io/inferenceservice", "serving.knative.dev/service", "ray.io/serve"}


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
    namespace, (kind, name) = pod.metadata.namespace, owner_of(pod)
    return Job(
        f"{namespace}/{name}",
        team=pod.metadata.labels.get(labels.team or "") or namespace,
        name=name,
        pod=pod.name,
        standby=labels.is_standby(pod),
        started=_started(pod),
        workload=_workload(kind, pod.metadata.labels),
    )


def _workload(owner: str, labels: dict[str, str]) -> Workload | None:
    """A StatefulSet, a Ray cluster and a pod without an owner can be either."""
    # The labels of Kubeflow's and JupyterHub's notebooks.
    is_notebook = "notebook-name" in labels or labels.get("component") == "singleuser-server"
    if is_notebook or owner.endswith("Job") or owner in _BATCH_OWNERS:
        return "batch"
    return "server" if owner in _SERVER_OWNERS or not _SERVER_LABELS.isdisjoint(labels) else None


def pods_of(job: Job, pods: Sequence[Pod]) -> list[Pod]:
    """The pods of this very run of a job.

    Owners of two kinds can have the same name, and so can a later run. The pod in `job.pod` tells which is meant.
    """
    named = [pod for pod in pods if f"{pod.metadata.namespace}/{owner_of(pod).name}" == job.id]
    for sample in named:
        if sample.name == job.pod and job.started in (None, _started(sample)):
            return [pod for pod in named if owner_of(pod) == owner_of(sample)]
    if job.started is not None:
        named = [
            pod for pod in named if (created := pod.metadata.creation_timestamp) and created.timestamp() <= job.started
        ]
    # If the job was a pod without an owner, it has ended. Other pods with the same job id are not its pods.
    return named if job.pod != job.id and len({owner_of(pod) for pod in named}) == 1 else []


def _started(pod: Pod) -> float | None:
    return pod.status.start_time.timestamp() if pod.status.start_time else None
