"""Keeps a DeviceTaintRule on each sick GPU, and tells the cache which of our rules exist.

Rules are polled, and do not use a Reflector: they are few, most clusters do not serve them, and each poll must also
look at the ResourceSlices again. Polls are frequent while a node has or needs a rule, and rare otherwise.
"""

import asyncio
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus

import structlog
from msgspec.structs import asdict, replace

from healthguard.adapters.schedulers.kubernetes.api import ApiError, decode, suppress_status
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
        """The device that it taints. None if someone has edited the rule, so that it no longer taints one device."""
        selector = self.spec.device_selector
        if self.spec.taint.effect != NO_SCHEDULE or selector.keys() != set(DraDevice.__struct_fields__):
            return None
        return DraDevice(**{key: str(value) for key, value in selector.items()})


class _RuleList(ApiStruct, frozen=True):
    items: list[_Rule] | None = None


RulesByNode = dict[tuple[str, str], dict[str, DraDevice | None]]
"""By a node's name and UID: the name of each rule, and the device that it taints."""


async def list_rules(dra: Dra) -> RulesByNode:
    """Lists the rules that healthguard has made. Raises ApiError."""
    reply = await dra.call("list", RULES, labelSelector=f"{MANAGED_BY}={MANAGER}")
    found: RulesByNode = {}
    for rule in decode(reply, _RuleList).items or ():
        for owner in rule.metadata.owner_references:
            if owner.kind == "Node":
                found.setdefault((owner.name, owner.uid), {})[rule.metadata.name] = rule.device
    return found


class DeviceRules:
    """Creates, polls and deletes our DeviceTaintRules. KubernetesScheduler calls it."""

    def __init__(self, dra: Dra, cache: NodeCache, taint_key: str) -> None:
        self._dra, self._cache, self._taint_key = dra, cache, taint_key
        self._sick: dict[str, Sequence[GpuIdentity]] = {}
        """By node: the GPUs that its last intent named, as an alternative to tainting the whole node."""
        self._writing: set[str] = set()
        self._written_during_poll: set[str] = set()
        """The running poll may be out of date for these nodes, so its result is ignored for them."""
        self._polling = asyncio.Lock()
        self._polled: float | None = None
        self._fallback_errors: dict[str, str] = {}

    def involves(self, name: str) -> bool:
        node = self._cache.get(name)
        return name in self._sick or bool(node and (self._cache.rules_of(node) != NodeTaintRules() or node.devices))

    @contextmanager
    def writing(self, name: str, sick: Sequence[GpuIdentity]) -> Iterator[None]:
        if sick:
            self._sick[name] = sick
        else:
            self._sick.pop(name, None)
            self._fallback_errors.pop(name, None)
        self._writing.add(name)
        self._written_during_poll.add(name)
        try:
            yield
        finally:
            self._writing.discard(name)

    async def locate(self, node: CachedNode) -> tuple[DraDevice, ...]:
        """Finds the DRA devices of the node's sick GPUs. The result is empty if the whole node must be tainted."""
        try:
            devices = await self._find(node)
        except ApiError as error:
            devices = self._fall_back(node.view.name, str(error))
        self._cache.set_rules(node.view.name, node.uid, replace(self._cache.rules_of(node), located=devices))
        return devices

    async def create(self, node: CachedNode, devices: Collection[DraDevice], rule: str) -> bool:
        """Creates the rules that are missing. Returns whether every device now has its rule."""
        try:
            for device in devices:
                name = _name(node, device)
                if self._cache.rules_of(node).stored.get(name) != device:
                    await self._create(node, name, device, rule)
        except ApiError as error:
            self._fall_back(node.view.name, str(error))
            return False
        self._fallback_errors.pop(node.view.name, None)
        return True

    async def prune(self, node: CachedNode, keep: Collection[DraDevice] = ()) -> None:
        """Deletes the node's other rules. The node's record names them too, in case they cannot be listed now."""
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
        """Lists the rules again. If that fails, the cache keeps the last known rules."""
        async with self._polling:
            self._written_during_poll, self._polled = set(self._writing), None
            try:
                found = await list_rules(self._dra)
            except ApiError as error:
                if not _is_permanent(error):
                    return
                found = {}
            self._polled = time.monotonic()
            for name, uid in found.keys() | self._cache.rules.keys():
                if name not in self._written_during_poll:
                    known = self._cache.rules.get((name, uid), NodeTaintRules())
                    located = known.located if name in self._sick else ()
                    self._cache.set_rules(name, uid, NodeTaintRules(found.get((name, uid), {}), located))
            for name in list(self._sick):
                await self._relocate(name)

    async def _relocate(self, name: str) -> None:
        """A reboot or a new MIG layout can rename a GPU's devices."""
        if (node := self._cache.get(name)) is None:
            self._sick.pop(name, None)
            return
        try:
            devices = await self._find(node)
        except ApiError as error:
            if not _is_permanent(error):
                return
            devices = ()
        if name not in self._written_during_poll:
            self._cache.set_rules(name, node.uid, replace(self._cache.rules_of(node), located=devices))

    async def _find(self, node: CachedNode) -> tuple[DraDevice, ...]:
        name = node.view.name
        if not (sick := self._sick.get(name)):
            return ()
        if node.view.gpus:
            return self._fall_back(name, "it offers GPUs through the device plugin, which knows no device taints")
        await self._dra.call("list", RULES, limit="1")  # Raises if we could not poll the rule later.
        if not await self._dra.honours_taints():
            return self._fall_back(name, "the feature gate DRADeviceTaints is off")
        gpus = await self._dra.gpus(name)
        found = {gpu: devices_of(gpu, gpus) for gpu in sick}
        if missing := [gpu.label for gpu, devices in found.items() if not devices]:
            return self._fall_back(name, f"its ResourceSlices do not show {', '.join(missing)}")
        return tuple(sorted({device for devices in found.values() for device in devices}))

    def _fall_back(self, name: str, error: str) -> tuple[DraDevice, ...]:
        if self._fallback_errors.get(name) != error:
            self._fallback_errors[name] = error
            log.warning("tainting the whole node rather than one GPU", node=name, cause=error)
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
            await self._delete(node, name)  # Someone has edited it. The node is tainted in the meantime.
            reply = await self._dra.call("create", RULES, body=body, fieldManager=MANAGER)
        rules, written = self._cache.rules_of(node), decode(reply, _Rule).device
        self._cache.set_rules(node.view.name, node.uid, replace(rules, stored={**rules.stored, name: written}))
        if written != device:
            raise ApiError("Kubernetes accepted the DeviceTaintRule, but changed it; check admission webhooks")

    async def _delete(self, node: CachedNode, name: str) -> None:
        with suppress(NotServedError), suppress_status(HTTPStatus.NOT_FOUND):
            await self._dra.call("delete", RULES, name)
        rules = self._cache.rules_of(node)
        stored = {other: device for other, device in rules.stored.items() if other != name}
        self._cache.set_rules(node.view.name, node.uid, replace(rules, stored=stored))


def _is_permanent(error: ApiError) -> bool:
    return isinstance(error, NotServedError) or error.code == HTTPStatus.FORBIDDEN


def _name(node: CachedNode, device: DraDevice) -> str:
    return f"{MANAGER}-{node.view.name[:200].rstrip('.-')}-{digest(node.uid, device)}"
