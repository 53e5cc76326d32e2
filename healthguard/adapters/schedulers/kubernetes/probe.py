"""Asks the API server whether our credentials may do what a configuration needs. An access review stores nothing."""

import asyncio
from typing import NamedTuple

from msgspec import Struct

from healthguard.adapters.schedulers.kubernetes.api import ApiError, KubernetesApi, decode
from healthguard.adapters.schedulers.kubernetes.dra import Dra
from healthguard.adapters.schedulers.kubernetes.patches import EVENT_NAMESPACE
from healthguard.adapters.schedulers.kubernetes.settings import KubernetesSettings
from healthguard.model.checkup import DoctorProblem, Level, Needs
from healthguard.model.errors import UserError

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_DRA = "resource.k8s.io"


class Permission(NamedTuple):
    resource: str
    verbs: tuple[str, ...]
    level: Level
    purpose: str
    group: str = ""
    namespace: str = ""


class _Verdict(Struct):
    allowed: bool = False


class _Review(Struct):
    status: _Verdict


async def _rights(needs: Needs, dra: Dra) -> list[Permission]:
    rights = [
        Permission("nodes", ("list", "watch"), Level.ERROR, "know the nodes"),
        Permission("pods", ("list", "watch"), Level.ERROR if needs.writes else Level.WARNING, "know what runs on them"),
    ]
    if needs.writes:
        rights += [
            Permission("nodes", ("get", "patch"), Level.ERROR, "taint and cordon"),
            Permission("nodes/status", ("patch",), Level.WARNING, "set the GpuHealthy condition"),
            Permission("events", ("create",), Level.WARNING, "record what it did", namespace=EVENT_NAMESPACE),
        ]
    if needs.evicts or needs.ends_jobs:
        rights.append(Permission("pods/eviction", ("create",), Level.ERROR, "evict, as the policy asks"))
    if await dra.serves("resourceclaims"):
        purpose = "tell whose a GPU is, if GPUs are offered through DRA"
        level = Level.WARNING if needs.device_taints else Level.NOTE
        rights.append(Permission("resourceslices", ("list",), level, purpose, _DRA))
        rights.append(Permission("resourceclaims", ("get",), level, purpose, _DRA))
    if needs.device_taints and await dra.serves("devicetaintrules"):
        purpose = "take out one GPU rather than its node"
        rights.append(Permission("devicetaintrules", ("list", "create", "delete"), Level.WARNING, purpose, _DRA))
        rights.append(Permission("/metrics", ("get",), Level.WARNING, purpose))
    return rights


async def _allowed(api: KubernetesApi, right: Permission, verb: str) -> bool:
    resource, _, part = right.resource.partition("/")
    if resource:
        names = {"group": right.group, "resource": resource, "subresource": part, "namespace": right.namespace}
        spec = {"resourceAttributes": {"verb": verb, **names}}
    else:
        spec = {"nonResourceAttributes": {"verb": verb, "path": right.resource}}
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview", "spec": spec}
    reply = await api.call("create", "selfsubjectaccessreviews", _REVIEWS, {}, ("application/json", review))
    return decode(reply, _Review).status.allowed


def _lack(name: str, right: Permission, verbs: list[str]) -> DoctorProblem:
    what = f'apiGroups: ["{right.group}"], resources' if right.resource[0] != "/" else "nonResourceURLs"
    role = f"a Role in the namespace {right.namespace}" if right.namespace else "its ClusterRole"
    return DoctorProblem(
        right.level,
        "kubernetes.permission",
        f"{name}: may not {', '.join(verbs)} {right.resource}, which it needs to {right.purpose}",
        f"add to {role}: {{{what}: [{right.resource}], verbs: [{', '.join(verbs)}]}}",
    )


async def probe_reviews(settings: KubernetesSettings) -> list[DoctorProblem]:
    """Raises UserError if the server cannot be asked."""
    right = Permission("tokenreviews", ("create",), Level.ERROR, "let agents in", "authentication.k8s.io")
    api = await asyncio.to_thread(settings.api)
    try:
        return [] if await _allowed(api, right, "create") else [_lack("service_accounts", right, ["create"])]
    except ApiError as error:
        raise UserError(str(error)) from None
    finally:
        await api.close()


async def probe(name: str, settings: KubernetesSettings, needs: Needs) -> list[DoctorProblem]:
    """Raises UserError if the server cannot be asked."""
    api = await asyncio.to_thread(settings.api)
    try:
        troubles = []
        for right in await _rights(needs, Dra(api)):
            if lacking := [verb for verb in right.verbs if not await _allowed(api, right, verb)]:
                troubles.append(_lack(name, right, lacking))
        return troubles
    except ApiError as error:
        raise UserError(str(error)) from None
    finally:
        await api.close()
