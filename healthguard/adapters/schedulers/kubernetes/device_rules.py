"""Keeps a DeviceTaintRule on each sick GPU, and tells the cache which of ours are in force.

Rules are few, so they are polled rather than watched: often while any node has or wants some, and otherwise rarely.
"""

import asyncio
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus

import structlog
from msgspec.structs import asdict, replace

from healthguard.adapters.schedulers.kubernetes.api import ApiError, decode
from healthguard.adapters.schedulers.kubernetes.cache import NodeCache
from healthguard.adapters.schedulers.kubernetes.dra import REDISCOVER_EVERY, Dra, NotServedError
from healthguard.adapters.schedulers.kubernetes.names import MANAGED_BY, MANAGER, taint_value
from healthguard.adapters.schedulers.kubernetes.nodes import NO_SCHEDULE, CachedNode, NodeTaintRules, digest
from healthguard.adapters.schedulers.kubernetes.objects import ApiStruct, DraDevice, OwnerReference
from healthguard.adapters.schedulers.kubernetes.slices import devices_of
from healthguard.model.findings import GpuIdentity

RULES = "devicetaintrules"

log = structlog.get_logger()


class _Metadata(ApiStruct, frozen=True):
    name: str
    owner_references: tuple[OwnerReference, ...] = ()


class _Taint(ApiStruct, frozen=True):
    effect: str = ""


class _Spec(ApiStruct, frozen=True):
    device_selector: dict[str, object] = {}
    taint: _Taint = _Taint()


class _Rule(ApiStruct, frozen=True):
    metadata: _Metadata
    spec: _Spec = _Spec()

    @property
    def device(self) -> DraDevice | None:
        """What it keeps claims off, unless someone has edited it into something else."""
        selector = self.spec.device_selector
        if self.spec.taint.effect != NO_SCHEDULE or selector.keys() != set(DraDevice.__struct_fields__):
            return None
        return DraDevice(**{key: str(value) for key, value in selector.items()})


class _RuleList(ApiStruct, frozen=True):
    items: list[_Rule] | None = None


class DeviceRules:
    def __init__(self, dra: Dra, cache: NodeCache, taint_key: str) -> None:
        self._dra, self._cache, self._taint_key = dra, cache, taint_key
        self._sick: dict[str, Sequence[GpuIdentity]] = {}
        """By node: the GPUs that its last intent would settle for."""
        self._writing: set[str] = set()
        self._overtaken: set[str] = set()
        """The nodes for which the poll under way may be older than a write."""
        self._polling = asyncio.Lock()
        self._polled: float | None = None
        self._causes: dict[str, str] = {}

    def concern(self, name: str) -> bool:
        node = self._cache.get(name)
        return name in self._sick or bool(node and (self._cache.rules_of(node) != NodeTaintRules() or node.devices))

    @contextmanager
    def writing(self, name: str, sick: Sequence[GpuIdentity]) -> Iterator[None]:
        if sick:
            self._sick[name] = sick
        else:
            self._sick.pop(name, None)
            self._causes.pop(name, None)
        self._writing.add(name)
        self._overtaken.add(name)
        try:
            yield
        finally:
            self._writing.discard(name)

    async def locate(self, node: CachedNode) -> tuple[DraDevice, ...]:
        """The devices that take the node's sick GPUs out. None of them if only the whole node will do."""
        try:
            devices = await self._find(node)
        except ApiError as error:
            devices = self._fall_back(node.view.name, str(error))
        self._cache.set_rules(node.view.name, node.uid, replace(self._cache.rules_of(node), sought=devices))
        return devices

    async def create(self, node: CachedNode, devices: Collection[DraDevice], rule: str) -> bool:
        """Returns whether they are all in force."""
        try:
            for device in devices:
                name = _name(node, device)
                if self._cache.rules_of(node).stored.get(name) != device:
                    await self._create(node, name, device, rule)
        except ApiError as error:
            self._fall_back(node.view.name, str(error))
            return False
        self._causes.pop(node.view.name, None)
        return True

    async def prune(self, node: CachedNode, keep: Collection[DraDevice] = ()) -> None:
        """Goes by the node's record too, because the list may be unreadable just now."""
        names = {*self._cache.rules_of(node).stored, *(_name(node, device) for device in node.devices)}
        for name in sorted(names - {_name(node, device) for device in keep}):
            await self._delete(node, name)

    async def follow(self, every: float) -> None:
        while True:
            await asyncio.sleep(every)
            due = self._polled is None or time.monotonic() - self._polled >= REDISCOVER_EVERY
            if self._cache.live and (due or self._sick or self._cache.rules):
                await self.poll()

    async def poll(self) -> None:
        """While the server cannot be asked, what was last known stands."""
        async with self._polling:
            self._overtaken, self._polled = set(self._writing), None
            try:
                found = await self._list()
            except ApiError:
                return
            self._polled = time.monotonic()
            for name, uid in found.keys() | self._cache.rules.keys():
                if name not in self._overtaken:
                    known = self._cache.rules.get((name, uid), NodeTaintRules())
                    sought = known.sought if name in self._sick else ()
                    self._cache.set_rules(name, uid, NodeTaintRules(found.get((name, uid), {}), sought))
            for name in list(self._sick):
                await self._look_again(name)

    async def _look_again(self, name: str) -> None:
        """A reboot or a new MIG layout can rename a GPU's devices."""
        if (node := self._cache.get(name)) is None:
            self._sick.pop(name, None)
            return
        try:
            devices = await self._find(node)
        except ApiError as error:
            if not _lasting(error):
                return
            devices = ()
        if name not in self._overtaken:
            self._cache.set_rules(name, node.uid, replace(self._cache.rules_of(node), sought=devices))

    async def _list(self) -> dict[tuple[str, str], dict[str, DraDevice | None]]:
        try:
            reply = await self._dra.call("list", RULES, labelSelector=f"{MANAGED_BY}={MANAGER}")
        except ApiError as error:
            if _lasting(error):
                return {}
            raise
        found: dict[tuple[str, str], dict[str, DraDevice | None]] = {}
        for rule in decode(reply, _RuleList).items or ():
            for owner in rule.metadata.owner_references:
                if owner.kind == "Node":
                    found.setdefault((owner.name, owner.uid), {})[rule.metadata.name] = rule.device
        return found

    async def _find(self, node: CachedNode) -> tuple[DraDevice, ...]:
        name = node.view.name
        if not (sick := self._sick.get(name)):
            return ()
        if node.view.gpus:
            return self._fall_back(name, "it offers GPUs through the device plugin, which knows no device taints")
        await self._dra.call("list", RULES, limit="1")  # A rule that cannot be seen cannot be kept up.
        if not await self._dra.honours_taints():
            return self._fall_back(name, "the feature gate DRADeviceTaints is off")
        cards = await self._dra.cards(name)
        found = {gpu: devices_of(gpu, cards) for gpu in sick}
        if missing := [gpu.label for gpu, devices in found.items() if not devices]:
            return self._fall_back(name, f"its ResourceSlices do not show {', '.join(missing)}")
        return tuple(sorted({device for devices in found.values() for device in devices}))

    def _fall_back(self, name: str, cause: str) -> tuple[DraDevice, ...]:
        if self._causes.get(name) != cause:
            self._causes[name] = cause
            log.warning("tainting the whole node rather than one GPU", node=name, cause=cause)
        return ()

    async def _create(self, node: CachedNode, name: str, device: DraDevice, rule: str) -> None:
        owner = {"apiVersion": "v1", "kind": "Node", "name": node.view.name, "uid": node.uid}
        taint = {"key": self._taint_key, "value": taint_value(rule), "effect": NO_SCHEDULE}
        body = {
            "metadata": {"name": name, "labels": {MANAGED_BY: MANAGER}, "ownerReferences": [owner]},
            "spec": {"deviceSelector": asdict(device), "taint": taint},
        }
        try:
            reply = await self._dra.call("create", RULES, body=body, fieldManager=MANAGER)
        except ApiError as error:
            if error.code != HTTPStatus.CONFLICT:
                raise
            await self._delete(node, name)  # It has been edited. The node's own taint covers the gap.
            reply = await self._dra.call("create", RULES, body=body, fieldManager=MANAGER)
        rules, written = self._cache.rules_of(node), decode(reply, _Rule).device
        self._cache.set_rules(node.view.name, node.uid, replace(rules, stored={**rules.stored, name: written}))
        if written != device:
            raise ApiError("Kubernetes accepted the DeviceTaintRule, but changed it; check admission webhooks")

    async def _delete(self, node: CachedNode, name: str) -> None:
        try:
            await self._dra.call("delete", RULES, name)
        except ApiError as error:
            if error.code != HTTPStatus.NOT_FOUND and not isinstance(error, NotServedError):
                raise
        rules = self._cache.rules_of(node)
        stored = {other: device for other, device in rules.stored.items() if other != name}
        self._cache.set_rules(node.view.name, node.uid, replace(rules, stored=stored))


def _lasting(error: ApiError) -> bool:
    return isinstance(error, NotServedError) or error.code == HTTPStatus.FORBIDDEN


def _name(node: CachedNode, device: DraDevice) -> str:
    return f"{MANAGER}-{node.view.name[:200].rstrip('.-')}-{digest(node.uid, device)}"
