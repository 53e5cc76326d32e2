"""Against a real Kubernetes and a real Slurm."""

import asyncio
import fcntl
import json
import shutil
import socket
from dataclasses import replace
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from healthguard.adapters.schedulers.kubernetes import scheduler as kubernetes_scheduler
from healthguard.adapters.schedulers.kubernetes.cleaner import CONTROLLER_PODS
from healthguard.adapters.schedulers.kubernetes.settings import KubernetesSettings
from healthguard.adapters.schedulers.slurm.cleaner import SlurmMarkCleaner
from healthguard.adapters.schedulers.slurm.settings import SlurmSettings
from healthguard.adapters.store.address import Address
from healthguard.adapters.store.lease import Lease
from healthguard.model.findings import GpuIdentity
from healthguard.model.scheduling import MARK_VERSION, Mark
from healthguard.tools.install import uninstall as module
from tests.clusters.kubelet import Kubelet
from tests.clusters.kubernetes import DEVICE_RULES
from tests.clusters.processes import free_port
from tests.end_to_end.running import Healthguard, on_kubernetes, on_slurm, xid
from tests.schedulers.kubernetes.support import RECORD, Recorder, intent, until

pytestmark = pytest.mark.servers


@pytest.fixture
def uninstall(cli, monkeypatch):
    monkeypatch.setattr(module, "SETTLE", 0)
    monkeypatch.setattr(kubernetes_scheduler, "RULE_SETTLES", 0)

    def run(schedulers, *flags, state="state"):
        config = {"cluster": "train", "state": state, "listen": f"127.0.0.1:{free_port()}", "schedulers": schedulers}
        Path("healthguard.yaml").write_text(json.dumps(config))
        return cli("uninstall", "--config", "healthguard.yaml", *flags)

    return run


def mark(entry, *intents):
    """As the controller would."""

    async def apply():
        scheduler = (SlurmSettings if entry["type"] == "slurm" else KubernetesSettings)(**entry).build(1)
        watching = asyncio.create_task(scheduler.watch(seen := Recorder()))
        await until(lambda: seen.calls)
        assert await scheduler.apply(intents) == {}
        watching.cancel()
        await asyncio.wait([watching])
        await scheduler.close()

    with capture_logs():
        asyncio.run(apply())


def marks(result, key="lifted"):
    return {one["node"]: one["marks"] for one in result.json[key]}


def shown(kubernetes):
    nodes = kubernetes.request("GET", "/api/v1/nodes")["items"]
    rules = [rule["metadata"]["name"] for rule in kubernetes.request("GET", DEVICE_RULES)["items"]]
    return rules, [
        (node["spec"], node["status"]["conditions"], *map(node["metadata"].get, ("labels", "annotations")))
        for node in nodes
    ]


def settled(slurm):
    """Slurm doubts a node that has just been undrained, until its next ping."""
    return {name: replace(node, state=node.state - {"NOT_RESPONDING"}) for name, node in slurm.nodes().items()}


def test_kubernetes_is_left_as_it_was_found(uninstall, kubernetes):
    entry = on_kubernetes(kubernetes)
    kubernetes.add_node("gpu1", gpus=None)
    Kubelet(kubernetes).publish({"gpu-0": {"uuid": "GPU-0"}, "gpu-1": {"uuid": "GPU-1"}})
    for number in range(2, 8):
        kubernetes.add_node(f"gpu{number}", labels={"pool": "train"})
    kubernetes.cordon("gpu3")
    kubernetes.add_taint("gpu2", "example.com/theirs")
    kubernetes.patch_node("gpu2", {"metadata": {"annotations": {"example.com/note": "theirs"}}})
    theirs = {"deviceSelector": {"pool": "gpu1", "device": "gpu-1"}, "taint": {"key": "x", "effect": "NoSchedule"}}
    kubernetes.request("POST", DEVICE_RULES, {"metadata": {"name": "theirs"}, "spec": theirs})
    before = shown(kubernetes)

    sick = intent("taint", devices=(GpuIdentity(uuid="GPU-0", index=0),))
    mark(entry, sick, intent("cordon", "gpu2"), intent("cordon", "gpu3"), intent("cordon", "gpu4"))
    mark(entry | {"taint_key": "example.com/earlier"}, intent("avoid", "gpu5"))
    mark(entry, intent("cordon", "gpu6"), intent("none", "gpu4"))
    kubernetes.patch_node("gpu6", {"metadata": {"annotations": {RECORD: "damaged"}}})
    marked = shown(kubernetes)
    expected = {
        "gpu1": ["annotations", "condition", "device taint"],
        "gpu2": ["taint", "cordon", "annotations", "condition"],
        "gpu3": ["taint", "annotations", "condition"],
        "gpu4": ["condition"],
        "gpu5": ["taint", "annotations", "condition"],
        "gpu6": ["taint", "cordon", "annotations", "condition"],
    }
    assert marks(uninstall([entry], "--dry-run", "--json")) == expected and shown(kubernetes) == marked
    result = uninstall([entry | {"match": {"nodes": "gpu7"}}], "--json")
    assert (result.code, marks(result)) == (0, expected)
    assert shown(kubernetes) == before and not Path("state").exists()
    assert uninstall([entry]).out == "No node bears a mark of healthguard's.\n"


def test_slurm_is_left_as_it_was_found(uninstall, slurm):
    entry = on_slurm(slurm)
    slurm.scontrol("update", "nodename=n2", "weight=7", "extra=theirs", "comment=rack 4")
    slurm.scontrol("update", "nodename=n3", "state=drain", "reason=new cables")
    before = settled(slurm)
    mark(entry, intent("cordon", "n1"), intent("avoid", "n2"), intent("cordon", "n3"))
    slurm.scontrol("update", "nodename=n4", "state=drain", "reason=healthguard: its note was lost")
    marked = settled(slurm)
    expected = {"n1": ["drain", "note"], "n2": ["weight", "note"], "n3": ["note"], "n4": ["drain"]}
    assert marks(uninstall([entry], "--dry-run", "--json")) == expected and settled(slurm) == marked

    result = uninstall([{"type": "kubernetes", "kubeconfig": "absent"}, entry], "--json")
    assert result.code == 1 and "kubernetes: " in result.err and marks(result) == expected
    assert settled(slurm) == before


def test_another_clusters_marks_stay_unless_asked(uninstall, slurm):
    entry = on_slurm(slurm)
    clusters = {"n1": "other", "n2": "(healthcheck)"}
    mark(entry, *(intent("cordon", node, mark=Mark(MARK_VERSION, name, ())) for node, name in clusters.items()))
    result = uninstall([entry], "--json")
    assert (list(marks(result, "kept")), list(marks(result))) == (["n1"], ["n2"]) and slurm.node("n1").drained
    assert uninstall([entry], "--any-cluster").code == 0 and not slurm.node("n1").drained


def test_a_mark_that_comes_back_is_a_failure(uninstall, slurm, monkeypatch):
    def drain():
        slurm.scontrol("update", "nodename=n1", "state=drain", "reason=healthguard: again")

    async def lift_beside_a_rival(self, nodes, lift=SlurmMarkCleaner.lift):
        failures = await lift(self, nodes)
        drain()
        return failures

    drain()
    monkeypatch.setattr(SlurmMarkCleaner, "lift", lift_beside_a_rival)
    result = uninstall([on_slurm(slurm)])
    assert result.code == 1 and "n1: FAILED drain (it is marked again" in result.out


def test_it_waits_for_the_controller_to_stop_and_needs_no_database(cli, uninstall, kubernetes, slurm, tmp_path):
    kubernetes.add_node("n1")
    before = shown(kubernetes), settled(slurm)
    with Healthguard(tmp_path / "controller") as guard:
        guard.start(schedulers=[on_kubernetes(kubernetes), on_slurm(slurm)])
        guard.post(xid("n1"))
        guard.wait(lambda: slurm.node("n1").drained and kubernetes.condition("n1"), "the marks")
        command = ["uninstall", "--config", str(guard.config_file)]
        result = cli(*command)
        assert result.code == 1 and "is in use" in result.err and f"listens on 127.0.0.1:{guard.port}" in result.err
        assert len(cli(*command, "--dry-run", "--json").json["running"]) == 2
        assert slurm.node("n1").drained and kubernetes.is_cordoned("n1")
        guard.stop()
        shutil.rmtree(guard.state)
        assert cli(*command).code == 0
    assert (shown(kubernetes), settled(slurm)) == before


def test_each_sign_of_a_controller_elsewhere_is_enough(uninstall, kubernetes):
    entry = on_kubernetes(kubernetes)
    kubernetes.add_node("gpu1")
    mark(entry, intent("cordon"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert "listens" in uninstall([entry], "--controller", f"https://127.0.0.1:{server.getsockname()[1]}").err
    Path("state").mkdir()
    with open("state/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "in use" in uninstall([entry]).err
    metadata = {"name": "guard", "labels": dict(pair.split("=") for pair in CONTROLLER_PODS.split(","))}
    pod = {"metadata": metadata, "spec": {"containers": [{"name": "c", "image": "c"}]}}
    kubernetes.request("POST", "/api/v1/namespaces/default/pods", pod)
    assert "the pod default/guard" in uninstall([entry]).err and kubernetes.is_cordoned("gpu1")
    assert uninstall([entry], "--force").code == 0 and not kubernetes.is_cordoned("gpu1")
    assert "no 'schedulers'" in uninstall([]).err


def test_a_leader_on_postgresql_is_a_sign_and_a_database_that_is_gone_is_none(uninstall, kubernetes, postgres):
    entry, url = on_kubernetes(kubernetes), postgres.database()
    assert uninstall([entry], state=url).code == 0
    lease = Lease(Address(url), "train", 600)
    term = lease.take()
    assert "holds the lease" in uninstall([entry], state=url).err
    lease.release(term)
    lease.close()
    for state in (url, f"postgresql://127.0.0.1:{free_port()}/gone"):
        assert uninstall([entry], state=state).code == 0
