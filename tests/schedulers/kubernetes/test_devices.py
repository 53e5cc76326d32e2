"""Device taints, on a real API server."""

import json

import pytest

from healthguard.adapters.schedulers.kubernetes import dra, scheduler
from healthguard.adapters.schedulers.kubernetes.api import decode
from healthguard.adapters.schedulers.kubernetes.slices import ResourceSliceList, devices_of, gpus_by_device
from healthguard.model.findings import Action, GpuIdentity
from tests.clusters.kubelet import NVIDIA, Kubelet
from tests.clusters.kubernetes import DEVICE_RULES, GATE, MERGE, RULES_API
from tests.schedulers.kubernetes.support import KEY, RECORD, intent, until
from tests.schedulers.kubernetes.test_access import account, documented_roles

GPUS = {f"gpu-{index}": {"uuid": f"GPU-{index}"} for index in range(3)}
PCI = "resource.kubernetes.io/pciBusID"


def sick(*indexes):
    return intent("taint", devices=tuple(GpuIdentity(uuid=f"GPU-{index}", index=index) for index in indexes))


@pytest.fixture
def kubelet(kubernetes, monkeypatch):
    monkeypatch.setattr(scheduler, "RULE_SETTLES", 0)
    kubernetes.add_node("gpu1", gpus=None)
    kubelet = Kubelet(kubernetes)
    kubelet.publish(GPUS)
    return kubelet


def marks(kubelet):
    """Whether the node is tainted, and which devices are."""
    return any(taint["key"] == KEY for taint in kubelet.cluster.taints("gpu1")), sorted(kubelet.rules())


def published(driver, devices, generation=1, count=1, nest=lambda attributes: attributes):
    listed = [
        {"name": name, **nest({"attributes": {key: {"string": value} for key, value in attributes.items()}})}
        for name, attributes in devices.items()
    ]
    pool = {"name": "gpu1", "generation": generation, "resourceSliceCount": count}
    return {"spec": {"driver": driver, "pool": pool, "devices": listed}}


@pytest.mark.parametrize(
    ("slices", "expected"),
    [
        ([published(NVIDIA, {"a": {"uuid": "GPU-a"}, "b": {"uuid": "GPU-b"}})], "a"),
        ([published(NVIDIA, {"a": {f"{NVIDIA}/uuid": "GPU-a"}}, nest=lambda inner: {"basic": inner})], "a"),
        ([published(NVIDIA, {name: {"uuid": f"MIG-{name}", "parentUUID": "GPU-a"} for name in "ab"})], "ab"),
        ([published(NVIDIA, {"a": {"uuid": "GPU-new", PCI: "0000:3b:00.0"}})], ""),
        ([published("gpu.amd.com", {"a": {PCI: "0000:3B:00.0"}, "b": {PCI: "0000:3c:00.0"}})], "a"),
        ([published("gpu.amd.com", {"a": {"pciAddr": "0000:3b:00.0"}, "b": {"parentPciAddr": "0000:3b:00.0"}})], "ab"),
        ([published("nic.example.com", {"a": {PCI: "0000:3b:00.0"}})], ""),
        ([published(NVIDIA, {"a": {"uuid": "GPU-a"}}), published(NVIDIA, {"b": {"uuid": "GPU-a"}}, 2)], "b"),
        ([published(NVIDIA, {"a": {"uuid": "GPU-a"}}, count=2)], ""),
    ],
)
def test_a_gpu_is_found_in_the_slices(slices, expected):
    cards = gpus_by_device(decode(json.dumps({"items": slices}).encode(), ResourceSliceList).items)
    found = devices_of(GpuIdentity(uuid="GPU-a", index=0, pci="0000:3b:00"), cards)
    assert "".join(sorted(device.device for device in found)) == expected


@pytest.mark.servers
async def test_the_sick_gpu_is_never_left_without_a_taint(kubernetes, kubelet, start, tmp_path, monkeypatch):
    guard = await start(account(kubernetes, tmp_path, "devices", documented_roles()))
    await until(lambda: guard.seen.views)
    await guard.apply(sick(1))
    assert marks(kubelet) == (False, ["gpu-1"])
    rule, node = kubelet.rules()["gpu-1"], kubernetes.node("gpu1")["metadata"]
    assert rule["metadata"]["ownerReferences"][0]["uid"] == node["uid"]
    assert (rule["spec"]["taint"]["key"], rule["spec"]["taint"]["effect"]) == (KEY, "NoSchedule")
    view = guard.seen.views["gpu1"]
    assert (view.action, view.mark) == (Action.TAINT, sick(1).mark)
    await until(lambda: "GpuDeviceTainted" in [event["reason"] for event in kubernetes.events("gpu1")])
    await until(lambda: kubernetes.condition("gpu1"))
    version = kubernetes.node("gpu1")["metadata"]["resourceVersion"]
    await guard.apply(sick(1))
    assert (kubernetes.node("gpu1")["metadata"]["resourceVersion"], kubelet.rules()) == (version, {"gpu-1": rule})

    call, states = guard.scheduler._api.call, []

    async def noting(*words, **more):
        reply = await call(*words, **more)
        states.append(marks(kubelet))
        return reply

    monkeypatch.setattr(guard.scheduler._api, "call", noting)
    for wanted, expected in [
        (sick(1, 2), (False, ["gpu-1", "gpu-2"])),
        (sick(1), (False, ["gpu-1"])),
        (intent("taint"), (True, [])),
        (sick(1), (False, ["gpu-1"])),
        (intent("cordon"), (True, [])),
        (sick(1), (False, ["gpu-1"])),
    ]:
        await guard.apply(wanted)
        assert marks(kubelet) == expected
    assert states and all(tainted or "gpu-1" in devices for tainted, devices in states)
    await guard.apply(intent("none"))
    assert marks(kubelet) == (False, []) and not guard.seen.views["gpu1"].marked


@pytest.mark.servers
@pytest.mark.parametrize("change", ["deleted", "edited", "renamed", "plugin"])
async def test_a_rule_that_no_longer_holds_shows_and_is_mended(kubernetes, kubelet, start, change):
    guard = await start(kubernetes.kubeconfig)
    await guard.apply(sick(1))
    path = f"{DEVICE_RULES}/{kubelet.rules()['gpu-1']['metadata']['name']}"
    expected = (False, ["gpu-1"])
    if change == "deleted":
        kubernetes.request("DELETE", path)
    elif change == "edited":
        kubernetes.request("PATCH", path, {"spec": {"deviceSelector": {"device": "gpu-2"}}}, MERGE)
    elif change == "renamed":
        kubelet.publish({name: {"uuid": name, "parentUUID": "GPU-1"} for name in ("mig-0", "mig-1")})
        expected = (False, ["mig-0", "mig-1"])
    else:
        kubernetes.patch_status("gpu1", {"capacity": {"nvidia.com/gpu": "3"}})
        expected = (True, [])
    await until(lambda: guard.seen.views["gpu1"].action is Action.NONE)
    await guard.apply(sick(1))
    assert (marks(kubelet), guard.seen.views["gpu1"].action) == (expected, Action.TAINT)


@pytest.mark.servers
@pytest.mark.parametrize("record_lost", [False, True])
async def test_rules_are_found_and_removed_after_a_restart(kubernetes, kubelet, start, record_lost):
    first = await start(kubernetes.kubeconfig)
    await first.apply(sick(1))
    await first.stop()
    selector = {"driver": NVIDIA, "pool": "gpu1", "device": "gpu-0"}
    spec = {"deviceSelector": selector, "taint": {"key": KEY, "effect": "NoSchedule"}}
    kubernetes.request("POST", DEVICE_RULES, {"metadata": {"name": "theirs"}, "spec": spec})
    if record_lost:
        kubernetes.patch_node("gpu1", {"metadata": {"annotations": {RECORD: None}}})
    guard = await start(kubernetes.kubeconfig)
    view = guard.seen.views["gpu1"]
    assert view.unreadable if record_lost else view.action is Action.TAINT
    await guard.apply(intent("none"))
    assert marks(kubelet) == (False, ["gpu-0"])


@pytest.mark.servers
@pytest.mark.parametrize("withheld", ["[list, create, delete]", "resourceslices", "[/metrics]"])
async def test_without_permission_the_node_is_tainted(kubernetes, kubelet, start, tmp_path, withheld):
    assert withheld in documented_roles()
    roles = "\n".join(line for line in documented_roles().splitlines() if withheld not in line)
    guard = await start(account(kubernetes, tmp_path, f"without-{len(withheld)}", roles))
    await until(lambda: guard.seen.views)
    await guard.apply(sick(1))
    assert marks(kubelet) == (True, [])
    await guard.apply(intent("none"))
    assert marks(kubelet) == (False, [])


@pytest.mark.servers
async def test_the_node_is_tainted_until_every_sick_gpu_is_published(kubelet, start):
    guard = await start(kubelet.cluster.kubeconfig)
    await guard.apply(sick(1, 3))
    assert marks(kubelet) == (True, [])
    await until(lambda: kubelet.cluster.condition("gpu1"))
    await guard.apply(sick(1, 3))
    drift = guard.seen.views["gpu1"].drift
    kubelet.publish(GPUS | {"gpu-3": {"uuid": "GPU-3"}})
    await until(lambda: guard.seen.views["gpu1"].drift != drift and guard.scheduler._cache.rules)
    await guard.apply(sick(1, 3))
    assert marks(kubelet) == (False, ["gpu-1", "gpu-3"])


@pytest.mark.servers
async def test_the_node_is_tainted_until_the_server_has_both_the_api_and_the_gate(kubelet, start, monkeypatch):
    monkeypatch.setattr(dra, "REDISCOVER_EVERY", 0)
    cluster = kubelet.cluster
    guard = await start(cluster.kubeconfig)
    await guard.stop_watching()
    for flags in [(), (RULES_API,), (GATE, RULES_API)]:
        cluster.stop_api_server()
        cluster.start_api_server(flags)
        await guard.apply(sick(1))
        assert bool(cluster.taints("gpu1")) == (GATE not in flags)
    assert marks(kubelet) == (False, ["gpu-1"])
