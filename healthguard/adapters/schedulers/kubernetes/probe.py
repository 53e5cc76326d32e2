"""Asks the API server whether our credentials may do what a configuration needs. An access review stores nothing."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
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


class _ReviewStatus(Struct):
    allowed: bool = False


class _Review(Struct):
    status: _ReviewStatus


async def _permissions(needs: Needs, dra: Dra) -> list[Permission]:
    permissions = [
        Permission("nodes", ("list", "watch"), Level.ERROR, "know the nodes"),
        Permission("pods", ("list", "watch"), Level.ERROR if needs.writes else Level.WARNING, "know what runs on them"),
    ]
    if needs.writes:
        permissions += [
            Permission("nodes", ("get", "patch"), Level.ERROR, "taint and cordon"),
            Permission("nodes/status", ("patch",), Level.WARNING, "set the GpuHealthy condition"),
            Permission("events", ("create",), Level.WARNING, "record what it did", namespace=EVENT_NAMESPACE),
        ]
    if needs.evicts or needs.ends_jobs:
        permissions.append(Permission("pods/eviction", ("create",), Level.ERROR, "evict, as the policy asks"))
    if await dra.serves("resourceclaims"):
        purpose = "tell whose a GPU is, if GPUs are offered through DRA"
        level = Level.WARNING if needs.device_taints else Level.NOTE
        permissions.append(Permission("resourceslices", ("list",), level, purpose, _DRA))
        permissions.append(Permission("resourceclaims", ("get",), level, purpose, _DRA))
    if needs.device_taints and await dra.serves("devicetaintrules"):
        purpose = "take out one GPU rather than its node"
        permissions.append(Permission("devicetaintrules", ("list", "create", "delete"), Level.WARNING, purpose, _DRA))
        permissions.append(Permission("/metrics", ("get",), Level.WARNING, purpose))
    return permissions


async def _allowed(api: KubernetesApi, permission: Permission, verb: str) -> bool:
    resource, _, part = permission.resource.partition("/")
    if resource:
        names = {"group": permission.group, "resource": resource, "subresource": part}
        spec = {"resourceAttributes": {"verb": verb, "namespace": permission.namespace, **names}}
    else:
        spec = {"nonResourceAttributes": {"verb": verb, "path": permission.resource}}
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview", "spec": spec}
    reply = await api.call("create", "selfsubjectaccessreviews", _REVIEWS, {}, ("application/json", review))
    return decode(reply, _Review).status.allowed


def _missing(name: str, permission: Permission, verbs: list[str]) -> DoctorProblem:
    what = f'apiGroups: ["{permission.group}"], resources' if permission.resource[0] != "/" else "nonResourceURLs"
    role = f"a Role in the namespace {permission.namespace}" if permission.namespace else "its ClusterRole"
    return DoctorProblem(
        permission.level,
        "kubernetes.permission",
        f"{name}: may not {', '.join(verbs)} {permission.resource}, which it needs to {permission.purpose}",
        f"add to {role}: {{{what}: [{permission.resource}], verbs: [{', '.join(verbs)}]}}",
    )


async def probe_reviews(settings: KubernetesSettings) -> list[DoctorProblem]:
    """Raises UserError if the server cannot be asked."""
    permission = Permission("tokenreviews", ("create",), Level.ERROR, "let agents in", "authentication.k8s.io")
    async with _connected(settings) as api:
        return await _check(api, "service_accounts", [permission])


async def probe(name: str, settings: KubernetesSettings, needs: Needs) -> list[DoctorProblem]:
    """Raises UserError if the server cannot be asked."""
    async with _connected(settings) as api:
        return await _check(api, name, await _permissions(needs, Dra(api)))


async def _check(api: KubernetesApi, name: str, permissions: list[Permission]) -> list[DoctorProblem]:
    problems = []
    for permission in permissions:
        if lacking := [verb for verb in permission.verbs if not await _allowed(api, permission, verb)]:
            problems.append(_missing(name, permission, lacking))
    return problems


@asynccontextmanager
async def _connected(settings: KubernetesSettings) -> AsyncIterator[KubernetesApi]:
    api = await asyncio.to_thread(settings.api)
    try:
        yield api
    except ApiError as error:
        raise UserError(str(error)) from None
    finally:
        await api.close()
