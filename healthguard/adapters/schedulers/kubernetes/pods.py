"""Pods, reduced to what tells whether they are work, whose they are and which GPUs they hold. No I/O."""

from datetime import datetime

from msgspec import field

from healthguard.adapters.schedulers.kubernetes.nodes import count_gpus
from healthguard.adapters.schedulers.kubernetes.objects import ApiStruct, ListMetadata, OwnerReference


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
        """As telemetry spells a job."""
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def part_of_node(self) -> bool:
        """A DaemonSet's pod, or the mirror of a static one: it would come straight back."""
        owners = self.metadata.owner_references
        return self.metadata.annotations.mirror is not None or any(
            owner.controller and owner.kind == "DaemonSet" for owner in owners
        )

    @property
    def plugin_gpus(self) -> int:
        """How many it has from the device plugin. Init containers hand theirs on."""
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
