"""Takes our taints, cordons, annotations, conditions and DeviceTaintRules off a cluster."""

import asyncio
from collections.abc import Sequence
from http import HTTPStatus

from healthguard.adapters.schedulers.base import MarkedNode
from healthguard.adapters.schedulers.kubernetes.api import ApiError, KubernetesApi, decode
from healthguard.adapters.schedulers.kubernetes.device_rules import RULES
from healthguard.adapters.schedulers.kubernetes.dra import Dra, NotServedError
from healthguard.adapters.schedulers.kubernetes.names import CONDITION, MANAGED_BY, MANAGER
from healthguard.adapters.schedulers.kubernetes.nodes import CachedNode, read_node
from healthguard.adapters.schedulers.kubernetes.objects import Annotations, ApiStruct, OwnerReference
from healthguard.adapters.schedulers.kubernetes.patches import marks_patch
from healthguard.adapters.schedulers.kubernetes.scheduler import CONFLICT_ATTEMPTS, WRITES_AT_ONCE
from healthguard.model.errors import UserError
from healthguard.model.findings import Action
from healthguard.model.scheduling import Intent, Owner

CONTROLLER_PODS = "app.kubernetes.io/name=healthguard,app.kubernetes.io/component=controller"
"""As the chart labels them."""


class _Metadata(ApiStruct, frozen=True):
    name: str
    namespace: str = ""
    owner_references: tuple[OwnerReference, ...] = ()


class _Object(ApiStruct, frozen=True):
    metadata: _Metadata


class _List(ApiStruct, frozen=True):
    items: list[_Object] | None = None


class KubernetesMarkCleaner:
    def __init__(self, api: KubernetesApi, taint_key: str) -> None:
        self._api, self._dra, self._taint_key = api, Dra(api), taint_key
        self._rules: dict[str, list[str]] = {}
        """By node, which may be gone."""

    async def controllers(self) -> list[str]:
        query = {"labelSelector": CONTROLLER_PODS, "fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}
        try:
            pods = decode(await self._api.call("list", "pods", "/api/v1/pods", query), _List).items or []
        except ApiError as error:
            if error.code == HTTPStatus.FORBIDDEN:
                return []
            raise UserError(str(error)) from None
        return [f"the pod {pod.metadata.namespace}/{pod.metadata.name} exists" for pod in pods]

    async def find(self) -> list[MarkedNode]:
        try:
            nodes = await self._nodes()
            self._rules = await self._list_rules(needed=any(node.devices for node in nodes.values()))
        except ApiError as error:
            raise UserError(str(error)) from None
        found = []
        for name in sorted(nodes.keys() | self._rules.keys()):
            node = nodes.get(name)
            if marks := (*(_marks(node) if node else ()), *(["device taint"] if name in self._rules else ())):
                found.append(MarkedNode(name, marks, node.record.mark.cluster if node and node.record else None))
        return found

    async def lift(self, nodes: Sequence[str]) -> dict[str, str]:
        failures: dict[str, str] = {}
        slots = asyncio.Semaphore(WRITES_AT_ONCE)

        async def attempt(name: str) -> None:
            async with slots:
                try:
                    # The record goes after the rules, so that nothing of ours is ever left without it.
                    for rule in self._rules.get(name, ()):
                        await self._dra.call("delete", RULES, rule)
                    await self._clean(name)
                except ApiError as error:
                    failures[name] = str(error)

        await asyncio.gather(*map(attempt, nodes))
        return failures

    async def close(self) -> None:
        await self._api.close()

    async def _nodes(self) -> dict[str, CachedNode]:
        nodes: dict[str, CachedNode] = {}
        token = ""
        while True:
            page = await self._api.list_nodes(token)
            nodes |= {item.metadata.name: read_node(item, self._taint_key) for item in page.items or ()}
            if not (token := page.metadata.next_page):
                return nodes

    async def _list_rules(self, needed: bool) -> dict[str, list[str]]:
        """An account that may not list rules has made none, unless a node's record says otherwise."""
        try:
            reply = await self._dra.call("list", RULES, labelSelector=f"{MANAGED_BY}={MANAGER}")
        except ApiError as error:
            if isinstance(error, NotServedError) or (error.code == HTTPStatus.FORBIDDEN and not needed):
                return {}
            raise
        rules: dict[str, list[str]] = {}
        for rule in decode(reply, _List).items or ():
            if owner := next((owner for owner in rule.metadata.owner_references if owner.kind == "Node"), None):
                rules.setdefault(owner.name, []).append(rule.metadata.name)
        return rules

    async def _clean(self, name: str) -> None:
        intent = Intent(node=name, action=Action.NONE)
        for attempts_left in reversed(range(CONFLICT_ATTEMPTS)):
            node = read_node(await self._api.get_node(name), self._taint_key)
            try:
                if patch := marks_patch(node, intent, self._taint_key):
                    await self._api.patch_node(name, patch)
                break
            except ApiError as error:
                if error.code != HTTPStatus.CONFLICT or not attempts_left:
                    raise
        if node.health:
            await self._api.patch_status(name, {"status": {"conditions": [{"type": CONDITION, "$patch": "delete"}]}})


def _marks(node: CachedNode) -> list[str]:
    borne = {
        "taint": node.own_taints,
        "cordon": node.view.stopped_by is Owner.US,
        "annotations": node.annotations != Annotations(),
        "condition": node.health,
    }
    return [mark for mark, there in borne.items() if there]
