"""Deleted, copied and replaced Nodes, and a restored backup, with the real controller and the real schedulers."""

# ruff: noqa: F811

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.end_to_end.conftest import guard  # noqa: F401
from tests.end_to_end.running import on_kubernetes, on_slurm, xid

pytestmark = pytest.mark.servers


def healthy(name, boot_id, machine=None):
    gpu = {"uuid": f"GPU-{machine or name}", "index": 0, "pci": "0000:3b:00", "signals": {"temperature": 40}}
    return {"node": name, "boot_id": boot_id, "gpus": [gpu]}


def register(cluster, name, machine, boot_id="boot-1"):
    """As a kubelet does: the ids are there from the start."""
    node = {
        "metadata": {"name": name, "labels": {"nvidia.com/gpu.present": "true"}},
        "spec": {"providerID": f"aws:///zone/i-{machine}"},
        "status": {"nodeInfo": {"bootID": boot_id, "systemUUID": f"uuid-{machine}"}},
    }
    cluster.request("POST", "/api/v1/nodes", node)


def take_out(guard, *nodes):
    for name in nodes:
        guard.post(xid(name, boot_id="boot-1"))
    guard.settle()


def back_up(guard):
    live, backup = sqlite3.connect(guard.state / "healthguard.db"), sqlite3.connect(guard.folder / "backup")
    with closing(live), closing(backup):
        live.backup(backup)


def restore(guard):
    guard.kill()
    shutil.rmtree(guard.state)
    guard.state.mkdir()
    shutil.copy(guard.folder / "backup", guard.state / "healthguard.db")
    guard.start()
    guard.settle()


def test_a_fault_follows_its_machine_through_a_deleted_or_copied_node_and_no_other(guard, kubernetes):
    cluster = kubernetes
    for name in ("gpu1", "gpu2"):
        register(cluster, name, name)
    guard.start(schedulers=[on_kubernetes(cluster)], limits={"max_out": 1})
    take_out(guard, "gpu1")
    saved = cluster.node("gpu1")
    for field in ("uid", "resourceVersion", "managedFields"):
        del saved["metadata"][field]
    (copy := guard.folder / "gpu1.json").write_text(json.dumps(saved))

    for verb in (["create"], ["apply"], ["apply", "--server-side"], ["replace", "--force"]):
        if "replace" not in verb:
            cluster.delete_node("gpu1")
            guard.wait(lambda: "gpu1" not in guard.nodes(), "the node to leave")
        cluster.kubectl(*verb, "--validate=false", "-f", str(copy))
        noted = lambda: "healthguard/cordon-copied-by" in cluster.node("gpu1")["metadata"]["annotations"]  # noqa: E731
        guard.wait(noted, "the copied cordon to be taken over")
        assert guard.rules("gpu1") == ["fatal-xid"] and cluster.is_cordoned("gpu1")

    # The copy is over the limit now.
    cluster.delete_node("gpu1")
    guard.wait(lambda: "gpu1" not in guard.nodes(), "the node to leave")
    take_out(guard, "gpu2")
    cluster.kubectl("create", "--validate=false", "-f", str(copy))
    guard.wait(lambda: not cluster.is_cordoned("gpu1"), "the copied cordon to be lifted")

    # gpu2 is replaced, and gpu1 comes back from a copy again, is repaired and returns.
    cluster.delete_node("gpu2")
    register(cluster, "gpu2", "another", "boot-9")
    guard.wait(lambda: cluster.is_cordoned("gpu1"), "the slot to pass on")
    cluster.kubectl("replace", "--force", "--validate=false", "-f", str(copy))
    guard.wait(noted, "the copied cordon to be taken over")
    cluster.set_boot_id("gpu1", "boot-2")
    guard.wait(lambda: guard.post(healthy("gpu1", "boot-2")) or not cluster.is_cordoned("gpu1"), "its return")
    assert not any(key.startswith("healthguard") for key in cluster.node("gpu1")["metadata"].get("annotations", {}))
    assert guard.rules("gpu2") == [] and "annotations" not in cluster.node("gpu2")["metadata"]


def test_kubernetes_marks_outrank_a_restored_backup(guard, kubernetes):
    cluster, names = kubernetes, ["gpu1", "gpu2", "gpu3", "gpu4"]
    for name in names:
        register(cluster, name, name)
    guard.start(schedulers=[on_kubernetes(cluster)], limits={"max_out": 2})
    take_out(guard, "gpu1", "gpu2")
    back_up(guard)
    cluster.set_boot_id("gpu1", "boot-2")
    assert guard.request("POST", "/v1/release", {"nodes": "gpu2"})[0] == 200
    guard.wait(lambda: guard.post(healthy("gpu1", "boot-2")) or not guard.pager.open_alerts, "their return")
    guard.wait(lambda: all(cluster.condition(name)["status"] == "True" for name in names[:2]), "their conditions")
    take_out(guard, "gpu3", "gpu4")
    alerts, versions = set(guard.pager.open_alerts), [cluster.node(name)["metadata"] for name in names[:2]]

    restore(guard)
    assert [cluster.node(name)["metadata"] for name in names[:2]] == versions
    assert [guard.rules(name) for name in names] == [[], [], ["fatal-xid"], ["fatal-xid"]]
    assert cluster.is_cordoned("gpu3") and cluster.is_cordoned("gpu4") and set(guard.pager.open_alerts) == alerts


def test_slurms_marks_outrank_a_restored_backup(guard, slurm):
    first, second = slurm.names[:2]
    guard.start(schedulers=[on_slurm(slurm)], limits={"max_out": 1})
    take_out(guard, first)
    back_up(guard)
    assert guard.request("POST", "/v1/release", {"nodes": first})[0] == 200
    guard.settle()
    take_out(guard, second)

    restore(guard)
    assert [guard.rules(name) for name in (first, second)] == [[], ["fatal-xid"]]
    assert not slurm.node(first).drained and slurm.node(second).drained
