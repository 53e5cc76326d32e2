"""The API's JSON, reduced to the fields that are read. The decoder skips the rest, such as a node's image list."""

from typing import Any

from msgspec import Raw, Struct, field

from healthguard.adapters.schedulers.kubernetes.names import REASON_ANNOTATION, RECORD_ANNOTATION

Taint = dict[str, Any]
"""Kept whole, because the list is written back with other people's taints in it."""


class Lean(Struct, rename="camel", frozen=True, gc=False):
    pass


class Device(Struct, frozen=True, order=True, gc=False):
    """How Dynamic Resource Allocation names a device."""

    driver: str = ""
    pool: str = ""
    device: str = ""


class OwnerReference(Lean, frozen=True):
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class Annotations(Lean, frozen=True):
    record: str | None = field(default=None, name=RECORD_ANNOTATION)
    reason: str | None = field(default=None, name=REASON_ANNOTATION)


class _SpecFields(Lean, frozen=True):
    unschedulable: dict[str, Any] | None = field(default=None, name="f:unschedulable")


class _Fields(Lean, frozen=True):
    spec: _SpecFields = field(default=_SpecFields(), name="f:spec")


class ManagedFields(Lean, frozen=True):
    manager: str = ""
    fields_v1: _Fields = _Fields()


class Metadata(Lean, frozen=True):
    resource_version: int
    name: str
    uid: str
    labels: dict[str, str] = {}
    annotations: Annotations = Annotations()
    deletion_timestamp: str | None = None
    managed_fields: tuple[ManagedFields, ...] = ()


class Spec(Lean, frozen=True):
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False


class Condition(Lean, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


class NodeInfo(Lean, frozen=True):
    boot_id: str = field(default="", name="bootID")


class NodeStatus(Lean, frozen=True):
    capacity: dict[str, str] = {}
    conditions: tuple[Condition, ...] = ()
    node_info: NodeInfo = NodeInfo()


class NodeObject(Lean, frozen=True):
    metadata: Metadata
    spec: Spec = Spec()
    status: NodeStatus = NodeStatus()


class ListMetadata(Lean, frozen=True):
    resource_version: int
    next_page: str = field(default="", name="continue")


class NodeList(Lean, frozen=True):
    metadata: ListMetadata
    items: list[NodeObject] | None = None


class Bookmark(Lean, frozen=True):
    metadata: ListMetadata


class WatchEvent(Lean, frozen=True):
    type: str
    object: Raw


class Cause(Lean, frozen=True):
    reason: str = ""
    message: str = ""


class Details(Lean, frozen=True):
    name: str = ""
    causes: tuple[Cause, ...] = ()


class Status(Lean, frozen=True):
    """A refusal."""

    code: int
    reason: str = ""
    message: str = ""
    details: Details = Details()
