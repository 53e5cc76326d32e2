"""The real controller and real schedulers: pages, Events and `status` say what the scheduler shows."""

import base64
import json

import pytest

from tests.clusters.kubelet import Kubelet
from tests.end_to_end.conftest import guard
from tests.end_to_end.running import on_kubernetes, on_slurm, xid

__all__ = ["guard"]
pytestmark = pytest.mark.servers

OUT, NOT_OUT = 4, 128


def last_page(guard):
    return guard.pager.events[-1]["payload"]["summary"] if guard.pager.events else ""


def map_flags(guard):
    return {
        flags & (OUT | NOT_OUT) for flags in base64.b64decode(json.loads(guard.request("GET", "/v1/fleet")[1])["nodes"])
    }


def test_an_eviction_is_told_with_the_pods_that_it_ended_and_those_that_it_could_not(guard, kubernetes):
    kubernetes.add_node("gpu1")
    kubelet = Kubelet(kubernetes)
    kubelet.run("train")
    kubelet.run("serve", labels={"app": "serve"})
    kubelet.budget("keep-one", {"app": "serve"})
    guard.write_rules({"name": "fatal-xid", "action": "evict"})
    guard.start(schedulers=[on_kubernetes(kubernetes)])
    guard.post(xid("gpu1"))
    guard.wait(lambda: "is being ended: default/train" in guard.node("gpu1")["outcome"], "the eviction")
    kubelet.reap()
    words = "healthguard ended: default/train; work that was NOT ended: default/serve (default/serve is held by"
    guard.wait(lambda: words in last_page(guard), "the update")
    assert "goes on" not in str(guard.pager.events) and len(guard.pager.pages) == 1
    events = {event["reason"]: event["message"] for event in kubernetes.events("gpu1")}
    assert events["GpuNodeEvicted"] == "healthguard evicted default/train"
    assert "default/serve" in events["GpuNodeEvictionBlocked"]


def test_a_node_is_not_called_out_while_slurmctld_is_down(guard, slurm):
    name = min(slurm.nodes())
    guard.start(schedulers=[on_slurm(slurm)])
    slurm.stop_slurmctld()
    try:
        guard.post(xid(name))
        assert (guard.node(name)["standing"], guard.status()["out"], guard.status()["not_out"]) == ("not_out", 0, 1)
        assert map_flags(guard) == {0, NOT_OUT}
        guard.wait(lambda: "should be out and is not" in last_page(guard), "the page to say so")
    finally:
        slurm.start_slurmctld()
    guard.wait(lambda: "shown so by slurm" in last_page(guard), "the page to be corrected")
    assert slurm.node(name).drained and guard.status()["out"] == 1 and len(guard.pager.pages) == 1
