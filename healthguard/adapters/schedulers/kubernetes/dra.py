"""The calls to the Dynamic Resource Allocation API, in whichever versions the server offers just now."""

import asyncio
import math
import re
import time
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from healthguard.adapters.schedulers.kubernetes.api import ApiError, KubernetesApi, decode
from healthguard.adapters.schedulers.kubernetes.objects import ApiStruct, DraDevice
from healthguard.adapters.schedulers.kubernetes.slices import ResourceClaim, ResourceSliceList, gpus_by_device
from healthguard.model.findings import GpuIdentity

GROUP = "/apis/resource.k8s.io"
REDISCOVER_EVERY = 300.0
_GATE_OFF = re.compile(rb'\nkubernetes_feature_enabled\{name="DRADeviceTaint(s|Rules)"[^}]*\} 0')


class NotServedError(ApiError):
    """The server offers no version of this resource."""


class _Version(ApiStruct, frozen=True):
    version: str


class _Group(ApiStruct, frozen=True):
    versions: tuple[_Version, ...] = ()


class _Resource(ApiStruct, frozen=True):
    name: str


class _Resources(ApiStruct, frozen=True):
    resources: tuple[_Resource, ...] = ()


class Dra:
    """Owns the discovered API versions, and discovers them again every few minutes."""

    def __init__(self, api: KubernetesApi) -> None:
        self._api = api
        self._versions: dict[str, str] = {}
        self._discovered = -math.inf
        self._discovering = asyncio.Lock()
        self._gate_enabled: bool | None = None

    async def call(
        self, verb: str, resource: str, name: str = "", body: Any = None, namespace: str = "", **query: str
    ) -> bytes:
        scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
        path = f"{GROUP}/{await self._version(resource)}{scope}/{resource}/{quote(name, safe='')}".rstrip("/")
        try:
            return await self._api.call(verb, resource, path, query, body and ("application/json", body))
        except ApiError as error:
            if error.code == HTTPStatus.NOT_FOUND and not error.of_object:
                self._discovered = -math.inf  # The server may have been upgraded, so discover its versions again.
                raise ApiError(f"Kubernetes no longer serves this version of {resource}") from None
            raise

    async def serves(self, resource: str) -> bool:
        try:
            return bool(await self._version(resource))
        except NotServedError:
            return False

    async def gpus(self, node: str) -> dict[DraDevice, GpuIdentity]:
        reply = await self.call("list", "resourceslices", fieldSelector=f"spec.nodeName={node}")
        return gpus_by_device(decode(reply, ResourceSliceList).items or ())

    async def claim(self, namespace: str, name: str) -> ResourceClaim:
        return decode(await self.call("get", "resourceclaims", name, namespace=namespace), ResourceClaim)

    async def honours_taints(self) -> bool:
        """With the feature gate off, rules are accepted but do nothing. Only the server's metrics show the gate."""
        async with self._discovering:
            if self._gate_enabled is None:
                self._gate_enabled = not _GATE_OFF.search(await self._api.call("get", "/metrics", "/metrics", {}))
            return self._gate_enabled

    async def _version(self, resource: str) -> str:
        async with self._discovering:
            if time.monotonic() - self._discovered >= REDISCOVER_EVERY:
                self._versions, self._gate_enabled = await self._discover(), None
                self._discovered = time.monotonic()
        if resource not in self._versions:
            raise NotServedError(f"Kubernetes does not serve {resource}")
        return self._versions[resource]

    async def _discover(self) -> dict[str, str]:
        """The server lists its versions in order of preference."""
        try:
            group = decode(await self._api.call("get", "API versions", GROUP, {}), _Group)
        except ApiError as error:
            if error.code != HTTPStatus.NOT_FOUND:
                raise
            return {}
        versions: dict[str, str] = {}
        for version in (quote(one.version, safe="") for one in group.versions):
            reply = await self._api.call("get", "API versions", f"{GROUP}/{version}", {})
            for resource in decode(reply, _Resources).resources:
                versions.setdefault(resource.name, version)
        return versions
