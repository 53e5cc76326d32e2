"""Emptying a node, on a real API server."""

import pytest

from healthguard.model.drains import DrainRequest, DrainStatus, SickGpu
from healthguard.model.findings import GpuIdentity
from tests.clusters.kubelet import Kubelet
from tests.clusters.kubernetes import BUDGETS
from tests.schedulers.kubernetes.support import intent, until
from tests.schedulers.kubernetes.test_access import account, documented_roles

pytestmark = pytest.mark.servers

GPU = GpuIdentity(uuid="GPU-1", index=1)
APP = {"app": "serve"}


@pytest.fixture
def kubelet(kubernetes):
    kubernetes.add_node("gpu1")
    kubernetes.cordon("gpu1")
    return Kubelet(kubernetes)


@pytest.fixture
async def guard(kubelet, start):
    return await start(kubelet.cluster.kubeconfig)


async def empty(guard, evict=True, only=()):
    return (await guard.scheduler.empty([DrainRequest(node="gpu1", evict=evict, only=only)]))["gpu1"]


async def test_work_is_evicted_and_counts_until_it_is_gone(kubernetes, kubelet, guard):
    kubernetes.add_node("gpu2")
    Kubelet(kubernetes, "gpu2").run("elsewhere")
    daemon_set = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "exporter", "uid": "1", "controller": True}
    kubelet.run("exporter", ownerReferences=[daemon_set])
    kubelet.run("static", annotations={"kubernetes.io/config.mirror": "1"})
    kubelet.run("done", phase="Succeeded")
    kubelet.run("crashed", phase="Failed")
    kubelet.run("dns", gpus=0, namespace="kube-system")
    kubelet.run("train")
    kubelet.run("web", gpus=0)
    work = ("default/train", "default/web")
    answers = await guard.scheduler.empty([DrainRequest(node=name) for name in ("gpu1", "gpu2", "gone")])
    assert (answers["gpu1"].work, answers["gpu2"].work) == (work, ("default/elsewhere",))
    assert "not found" in answers["gone"].error
    assert kubelet.terminating() == []

    assert await empty(guard) == await empty(guard) == DrainStatus(work=work, to_end=work)
    assert kubelet.terminating() == ["train", "web"]
    assert "EvictionByEvictionAPI" in [found.get("reason") for found in kubernetes.pod("train")["status"]["conditions"]]
    kubelet.reap()
    assert (await empty(guard)).empty
    assert sorted(kubelet.pods()) == ["crashed", "dns", "done", "exporter", "static"]


async def test_nothing_is_evicted_from_a_node_in_service(kubernetes, kubelet, guard):
    kubelet.run("train")
    await guard.stop_watching()
    kubernetes.uncordon("gpu1")
    assert "in service" in (await empty(guard)).blocked
    await guard.apply(intent("avoid"))
    assert "in service" in (await empty(guard)).blocked
    assert kubelet.terminating() == []
    await guard.apply(intent("evict"))
    assert (await empty(guard)).blocked is None
    assert kubelet.terminating() == ["train"]


async def test_a_protected_pod_blocks_only_if_it_holds_a_gpu(kubelet, start, monkeypatch):
    monkeypatch.setenv("POD_NAMESPACE", "default")
    monkeypatch.setenv("POD_NAME", "healthguard-0")
    kubelet.run("healthguard-0", gpus=0)
    kubelet.run("probe", namespace="kube-system")
    answer = await empty(await start(kubelet.cluster.kubeconfig))
    assert answer.work == answer.to_end == ("kube-system/probe",)
    assert answer.blocked == "kube-system/probe holds a GPU, and is in a protected namespace"
    assert kubelet.terminating() == []
    await empty(await start(kubelet.cluster.kubeconfig, protected_namespaces=[]))
    assert kubelet.terminating() == ["probe"]


async def test_a_budget_is_honoured_and_named(kubelet, guard):
    kubelet.run("serve-0", labels=APP)
    kubelet.run("serve-1", labels=APP)
    kubelet.budget("keep-one", APP)
    blocked = (await empty(guard)).blocked
    (left,) = kubelet.pods().keys() - set(kubelet.terminating())
    assert f"default/{left}" in blocked and "disruption budget keep-one" in blocked

    kubelet.budget("second", APP, counted=False)
    assert f"default/{left} is under more than one disruption budget" in (await empty(guard)).blocked
    kubelet.cluster.request("DELETE", BUDGETS)
    assert (await empty(guard)).blocked is None
    assert kubelet.terminating() == ["serve-0", "serve-1"]


async def test_retry_after_is_waited_out(kubernetes, kubelet, guard, monkeypatch):
    kubernetes.stop_controller_manager()
    kubelet.run("serve-0", labels=APP)
    kubelet.budget("uncounted", APP, counted=False)
    assert "disruption budget uncounted is still being processed" in (await empty(guard)).blocked
    kubernetes.request("DELETE", BUDGETS)
    assert (await empty(guard)).blocked and kubelet.terminating() == []
    monkeypatch.setattr("healthguard.adapters.schedulers.kubernetes.eviction.monotonic", lambda: float("inf"))
    assert (await empty(guard)).blocked is None and kubelet.terminating() == ["serve-0"]


async def test_a_pod_that_is_replaced_after_the_list_is_spared(kubernetes, kubelet, guard, monkeypatch):
    kubelet.run("train")
    listed = await guard.scheduler._api.list_pods("gpu1")
    kubernetes.request("DELETE", "/api/v1/namespaces/default/pods/train", {"gracePeriodSeconds": 0})
    kubelet.run("train")

    async def stale(_):
        return listed

    monkeypatch.setattr(guard.scheduler._api, "list_pods", stale)
    assert (await empty(guard)).blocked is None
    assert kubelet.terminating() == []


@pytest.mark.parametrize(
    ("pods", "jobs", "ended", "left"),
    [
        ({"a": 1, "b": 1}, ("default/b",), ["b"], []),
        ({"a": 1, "b": 1}, (), [], []),
        ({"a": 4, "b": 4}, None, [], ["a", "b"]),
        ({"a": 7}, None, [], ["a"]),
        ({"a": 7}, ("4711",), [], ["a"]),
        ({"a": 8}, None, ["a"], []),
        ({}, None, [], []),
    ],
)
async def test_only_the_pods_on_the_sick_gpu(kubelet, guard, pods, jobs, ended, left):
    for name, gpus in {**pods, "web": 0}.items():
        kubelet.run(name, gpus)
    answer = await empty(guard, only=(SickGpu(GPU, jobs=jobs),))
    assert kubelet.terminating() == ended
    assert answer.to_end == tuple(f"default/{name}" for name in ended + left)
    assert len(answer.work) == len(pods) + 1
    assert "nothing shows which pod is on GPU 1" in answer.blocked if left else answer.blocked is None


async def test_claims_tell_which_pod_is_on_the_sick_gpu(kubernetes, start, tmp_path):
    """Under the documented roles."""
    kubernetes.add_node("gpu1", gpus=None)
    kubelet = Kubelet(kubernetes)
    kubelet.publish({f"gpu-{index}": {"uuid": f"GPU-{index}"} for index in range(2)})
    for name in ("a", "b"):
        kubelet.claim(name)
    await until(lambda: len(kubelet.pods()) == 2)
    (guilty,) = (name for name in ("a", "b") if kubelet.allocated(name) == "gpu-1")
    guard = await start(account(kubernetes, tmp_path, "evicting", documented_roles()))
    await until(lambda: guard.seen.views)
    await guard.apply(intent("taint", devices=(GPU,)))
    assert "in service" in (await empty(guard)).blocked
    await guard.apply(intent("evict"))
    assert "nothing shows" in (await empty(guard, only=(SickGpu(GpuIdentity(uuid="GPU-9")),))).blocked
    assert kubelet.terminating() == []
    answer = await empty(guard, only=(SickGpu(GPU),))
    assert (answer.to_end, answer.blocked, kubelet.terminating()) == ((f"default/{guilty}",), None, [guilty])
