"""Jobs from pods, and ending them. The controllers of Jobs and Deployments are the real ones."""

import asyncio
import json

import pytest
from msgspec.structs import replace
from pydantic import ValidationError

from healthguard.adapters.schedulers.base import JobSource
from healthguard.adapters.schedulers.kubernetes import api, job_watch
from healthguard.adapters.schedulers.kubernetes.pods import JobLabels, Pod, job_of
from healthguard.adapters.schedulers.kubernetes.settings import KubernetesSettings
from healthguard.model.allocations import PendingJob
from healthguard.model.report import Job
from tests.clusters.kubelet import Kubelet
from tests.clusters.kubernetes import MERGE, PODS
from tests.clusters.processes import Process
from tests.schedulers.kubernetes.support import until
from tests.schedulers.kubernetes.test_access import account, documented_roles

JOBSET = {"jobset.sigs.k8s.io/jobset-name": "llm"}
STANDBY = {"healthguard/standby": "true"}


def owned(kind, name):
    return [{"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": name, "controller": True}]


class Heard:
    def __init__(self):
        self.nodes, self.pending, self.failures, self.lists = {}, None, [], 0

    def allocations(self, by_node, complete):
        assert complete or self.lists
        self.lists += complete
        self.nodes = dict(by_node) if complete else self.nodes | by_node

    def pending_jobs(self, pending):
        self.pending = list(pending)

    def jobs_failed(self, cause):
        self.failures.append(cause)

    @property
    def pods(self):
        return {one.job.pod.split("/")[1]: one for held in self.nodes.values() for one in held}


@pytest.fixture
def kubelet(kubernetes):
    kubernetes.add_node("gpu1")
    return Kubelet(kubernetes)


@pytest.fixture
async def follow(kubernetes, start):
    tasks = []

    async def follow(kubeconfig=kubernetes.kubeconfig, **settings):
        guard, heard = await start(kubeconfig, **settings), Heard()
        assert isinstance(guard.scheduler, JobSource)
        tasks.append(task := asyncio.create_task(guard.scheduler.watch_jobs(heard)))
        await until(lambda: heard.lists or heard.failures or task.done())
        return guard, heard

    yield follow
    for task in tasks:
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled(), task.exception()


@pytest.mark.parametrize(
    ("owners", "labels", "name", "workload"),
    [
        ([], {}, "pod", None),
        (owned("Node", "gpu1"), {}, "pod", None),
        ([owned("Job", "other")[0] | {"controller": False}], {}, "pod", None),
        (owned("Job", "llm-workers-0"), JOBSET, "llm", "batch"),
        (owned("StatefulSet", "db"), {}, "db", None),
        (owned("StatefulSet", "vllm-0"), {"leaderworkerset.sigs.k8s.io/name": "vllm"}, "vllm", "server"),
        (owned("Job", "mpi-launcher"), {"training.kubeflow.org/job-name": "mpi"}, "mpi", "batch"),
        (owned("PyTorchJob", "bert"), {}, "bert", "batch"),
        (owned("RayCluster", "ray"), {"ray.io/cluster": "ray"}, "ray", None),
        (owned("ReplicaSet", "serve-5d8f"), {"pod-template-hash": "5d8f"}, "serve", "server"),
        (owned("ReplicaSet", "serve-v2"), {}, "serve-v2", "server"),
        (owned("StatefulSet", "ada"), {"notebook-name": "ada"}, "ada", "batch"),
        ([], {"component": "singleuser-server"}, "pod", "batch"),
        (owned("RayCluster", "ray"), {"ray.io/serve": "true"}, "ray", "server"),
    ],
)
def test_a_pod_belongs_to_its_top_owner(owners, labels, name, workload):
    metadata = {"name": "pod", "namespace": "ml", "uid": "1", "ownerReferences": owners, "labels": labels}
    pod = api.decode(json.dumps({"metadata": metadata}).encode(), Pod)
    expected = Job(f"ml/{name}", team="ml", name=name, pod="ml/pod", workload=workload)
    assert job_of(pod, JobLabels(None, "standby")) == expected


def test_a_label_setting_takes_a_key():
    with pytest.raises(ValidationError, match="not a label's key"):
        KubernetesSettings(type="kubernetes", team_label="team=vision")


@pytest.mark.servers
async def test_a_real_job_and_deployment_hold_and_wait(kubernetes, kubelet, follow, tmp_path, request):
    def template(gpus, labels, **spec):
        container = {"name": "work", "image": "work", "resources": {"limits": {"nvidia.com/gpu": gpus}}}
        return {"metadata": {"labels": labels}, "spec": {"containers": [container], **spec}}

    def create(group, name, **spec):
        path = f"/apis/{group.replace('/', '/v1/namespaces/default/')}"
        kubernetes.request("POST", path, {"metadata": {"name": name}, "spec": spec})

    flags = [f"--kubeconfig={kubernetes.kubeconfig}", "--secure-port=0", "--leader-elect=false"]
    controllers = "--controllers=job-controller,deployment-controller,replicaset-controller"
    manager = Process([kubernetes.bin / "kube-controller-manager", *flags, controllers], tmp_path / "manager.log")

    def clean_up():
        manager.kill()
        kubernetes.kubectl("delete", "jobs,deployments,replicasets", "--all", "--wait=false")
        for name in kubernetes.request("GET", PODS)["items"]:
            kubernetes.request("PATCH", f"{PODS}/{name['metadata']['name']}", {"metadata": {"finalizers": None}}, MERGE)

    request.addfinalizer(clean_up)
    app = {"app": "serve"}
    create("apps/deployments", "serve", selector={"matchLabels": app}, template=template(1, app, nodeName="gpu1"))
    _, heard = await follow(account(kubernetes, tmp_path, "jobs", documented_roles()), team_label="team")
    await until(lambda: heard.pods)
    create("batch/jobs", "train", parallelism=4, template=template(3, {"team": "vision"}, restartPolicy="Never"))
    await until(lambda: len(heard.pods) == 3 and heard.pending == [PendingJob("vision", 6, 1)])
    held = sorted((one.job.id, one.job.team, one.node, one.count) for one in heard.pods.values())
    assert held == [("default/serve", "default", "gpu1", 1), *[("default/train", "vision", "gpu1", 3)] * 2]


@pytest.mark.servers
async def test_pods_are_listed_in_pages_and_followed_to_their_end(kubernetes, kubelet, follow, monkeypatch):
    monkeypatch.setattr(api, "PAGE_SIZE", 2)
    for name in ("a", "b"):
        kubelet.run(name, labels=JOBSET, ownerReferences=owned("Job", f"llm-{name}"))
    kubelet.run("cpu", gpus=0)
    kubelet.run("done", phase="Succeeded")
    container = {"name": "work", "image": "work", "resources": {"limits": {"nvidia.com/mig-1g.10gb": "2"}}}
    kubernetes.request("POST", PODS, {"metadata": {"name": "mig"}, "spec": {"containers": [container]}})
    _, heard = await follow()
    assert {name: one.job.id for name, one in heard.pods.items()} == {"a": "default/llm", "b": "default/llm"}
    assert heard.pending == [PendingJob("default", 2, 1)]
    kubernetes.request("PATCH", f"{PODS}/a", {"metadata": {"labels": STANDBY}}, MERGE)
    kubernetes.request("PATCH", f"{PODS}/a/status", {"status": {"startTime": "2001-09-09T01:46:40Z"}}, MERGE)
    await until(lambda: heard.pods["a"].job.standby and heard.pods["a"].job.started == 1e9)
    kubernetes.request("PATCH", f"{PODS}/a/status", {"status": {"phase": "Failed"}}, MERGE)
    for name in ("b", "mig"):
        kubernetes.request("DELETE", f"{PODS}/{name}", {"gracePeriodSeconds": 0})
    await until(lambda: heard.nodes == {"gpu1": []} and heard.pending == [])
    assert (heard.lists, heard.failures) == (1, [])


@pytest.mark.servers
async def test_a_claim_names_its_gpu_once_it_can_be_read(kubernetes, follow, tmp_path, monkeypatch):
    monkeypatch.setattr(job_watch, "CLAIMS_AGAIN_EVERY", 0.1)
    kubernetes.add_node("gpu1", gpus=None)
    kubelet = Kubelet(kubernetes)
    kubelet.publish({"gpu-0": {}})
    guard, heard = await follow(account(kubernetes, tmp_path, "claims", documented_roles()))
    await until(lambda: heard.lists)
    assert (kubelet.claim("first"), kubelet.claim("second")) == ("gpu-0", None)
    await until(lambda: heard.pods and heard.pending == [PendingJob("default", 1, 1)])
    assert (heard.pods["first"].count, heard.pods["first"].devices) == (1, ())
    kubelet.publish({"gpu-0": {"uuid": "GPU-a"}})
    await until(lambda: heard.pods["first"].devices == ("GPU-a",))

    roles = "\n".join(line for line in documented_roles().splitlines() if "resourceclaims" not in line)
    _, blind = await follow(account(kubernetes, tmp_path, "no-claims", roles))
    assert (blind.pods["first"].count, blind.pods["first"].devices) == (1, ())
    assert await guard.scheduler.end_job(heard.pods["first"].job) is None
    assert kubelet.terminating() == ["first"]


@pytest.mark.servers
async def test_a_forgotten_place_is_no_failure_but_a_lost_server_is(kubelet, follow, monkeypatch):
    async def broken(error):
        kubelet.run(f"missed-{len(errors)}")
        yield api.WatchEvent("ERROR", json.dumps({"code": error, "message": f"error {error}"}).encode())

    errors, watch = [500, 410], api.KubernetesApi.watch_pods
    monkeypatch.setattr(
        api.KubernetesApi, "watch_pods", lambda self, at: broken(errors.pop()) if errors else watch(self, at)
    )
    _, heard = await follow()
    await until(lambda: heard.lists == 3)
    assert sorted(heard.pods) == ["missed-0", "missed-1"]
    assert heard.failures == ["Kubernetes refused to watch pods (500): error 500"]


@pytest.mark.servers
async def test_without_the_right_to_read_pods_only_jobs_fail(kubernetes, kubelet, follow, tmp_path):
    roles = "\n".join(line for line in documented_roles().splitlines() if "[pods]" not in line)
    guard, heard = await follow(account(kubernetes, tmp_path, "no-pods", roles))
    kubernetes.add_node("gpu2")
    await until(lambda: "gpu2" in guard.seen.views)
    assert "the verb 'list' on 'pods'" in await guard.scheduler.end_job(Job("default/train"))
    (cause,) = heard.failures
    assert "the verb 'list' on 'pods'" in cause and not heard.lists


@pytest.mark.servers
async def test_ending_a_job_evicts_its_gpu_pods_and_no_others(kubernetes, kubelet, follow):
    for name, gpus in {"w0": 1, "w1": 1, "launcher": 0}.items():
        kubelet.run(name, gpus, labels=JOBSET)
    kubelet.run("llm")
    kubelet.run("probe", namespace="kube-system")
    kubelet.run("daemon", ownerReferences=owned("DaemonSet", "burn"))
    for name in ("warm", "cold"):
        kubelet.run(name, ownerReferences=owned("StatefulSet", "serve"))
    guard, heard = await follow()
    jobs, end = {name: one.job for name, one in heard.pods.items()}, guard.scheduler.end_job
    kubernetes.request("PATCH", f"{PODS}/warm", {"metadata": {"labels": STANDBY}}, MERGE)
    assert await end(jobs["cold"]) == "default/warm is a standby"
    assert "protected namespace" in await end(jobs["probe"])
    assert "DaemonSet" in await end(jobs["daemon"])
    assert "not a Kubernetes job" in await end(Job("4711"))
    assert await end(replace(jobs["w0"], started=1e9)) is None  # An earlier run.
    assert kubelet.terminating() == []
    kubernetes.stop_controller_manager()  # An earlier test may have started it, and it would count this budget.
    kubelet.budget("all", JOBSET, counted=False)
    assert "disruption budget" in await end(jobs["w0"]) and kubelet.terminating() == []

    kubernetes.kubectl("delete", "pdb", "all")
    guard, _ = await follow()
    assert await guard.scheduler.end_job(jobs["w0"]) is None
    assert kubelet.terminating() == ["w0", "w1"]
    kubelet.reap()
    assert await guard.scheduler.end_job(jobs["w0"]) is None
    assert kubelet.terminating() == []
