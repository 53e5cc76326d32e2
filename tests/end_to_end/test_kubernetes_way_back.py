"""A node's way out and back, with the real controller, agent and control plane. Repairs and checks are stand-ins."""

import pytest

from tests.clusters.kubelet import Kubelet
from tests.end_to_end.agent import Agent
from tests.end_to_end.running import on_kubernetes, xid
from tests.standins.nvml import FakeNvml

pytestmark = pytest.mark.servers

REPAIRED = {"name": "fatal-xid", "action": "evict", "repair": ["reset", "reboot"]}


@pytest.fixture
def kubelet(kubernetes, guard):
    guard.config["schedulers"] = [on_kubernetes(kubernetes)]
    return Kubelet(kubernetes)


@pytest.fixture
def nvml(tmp_path):
    return FakeNvml(tmp_path / "nvml")


@pytest.fixture
def agent(guard, nvml, tmp_path):
    with Agent(tmp_path / "agent", guard.url, env=nvml.env) as agent:
        agent.config |= {"repairs": [agent.step("reset"), agent.step("reboot")], "verify": [agent.step("burn")]}
        yield agent


def life(guard):
    return guard.node("gpu1")["lifecycle"] or {"step": None, "waits_for": ""}


def told(guard, words):
    return any(words.encode() in request.body for request in guard.desk.requests)


def fail_and_empty(guard, kubelet, agent, nvml):
    kubelet.run("train")
    guard.write_rules(REPAIRED)
    guard.start()
    agent.start()
    agent.wait(lambda: guard.node("gpu1")["gpus"], "the agent's first report")
    agent.xid(48, pci=nvml.pci(0))
    guard.wait(lambda: kubelet.terminating() == ["train"], "the eviction")
    guard.wait(lambda: "default/train" in life(guard)["waits_for"], "the wait for the pod")
    assert kubelet.cluster.is_cordoned("gpu1") and agent.runs() == []
    kubelet.reap()


@pytest.mark.parametrize("admins_cordon", [False, True])
def test_a_fault_leads_to_empty_repair_verify_and_back(guard, kubernetes, kubelet, agent, nvml, admins_cordon):
    kubernetes.add_node("gpu1")
    if admins_cordon:
        kubernetes.cordon("gpu1")
        guard.config["repair_despite"] = ["cordon"]
    fail_and_empty(guard, kubelet, agent, nvml)
    guard.wait(lambda: life(guard)["step"] == "back" and not kubernetes.taints("gpu1"), "the node's return")
    assert agent.runs() == ["reset", "burn"]
    assert kubernetes.is_cordoned("gpu1") == admins_cordon
    kubernetes.create_gpu_pod("next")
    assert kubernetes.bound_to("next") == (None if admins_cordon else "gpu1")


def test_a_failed_verification_climbs_the_ladder_and_keeps_the_node_out(guard, kubernetes, kubelet, agent, nvml):
    kubernetes.add_node("gpu1")
    agent.script("burn", code=1, output="GPU 0 miscounts")
    fail_and_empty(guard, kubelet, agent, nvml)
    agent.wait(lambda: "reboot" in agent.runs(), "the reboot")
    agent.reboot()
    kubernetes.set_boot_id("gpu1", agent.boot_id)
    agent.start()
    guard.wait(lambda: told(guard, "GPU 0 miscounts"), "the ticket")
    guard.settle()
    assert agent.runs() == ["reset", "burn", "reboot", "burn"]
    assert kubernetes.is_cordoned("gpu1")
    kubernetes.create_gpu_pod("next")
    assert kubernetes.bound_to("next") is None


def test_a_disruption_budget_blocks_an_eviction_and_the_ticket_says_so(guard, kubernetes, kubelet):
    kubernetes.add_node("gpu1")
    kubelet.run("serve", labels={"app": "serve"})
    kubelet.budget("keep-one", {"app": "serve"})
    guard.write_rules({"name": "fatal-xid", "action": "evict"})
    guard.start(timeouts={"evict": "4s"})
    guard.post(xid("gpu1"))
    guard.wait(lambda: told(guard, "default/serve is held by a disruption budget"), "the ticket")
    assert told(guard, "keep-one")
    assert kubernetes.is_cordoned("gpu1") and kubelet.terminating() == []


def test_claims_get_the_healthy_gpus_of_a_node_with_a_sick_one(guard, kubernetes, kubelet):
    kubernetes.add_node("gpu1", gpus=None, labels={"nvidia.com/gpu.present": "true"})
    kubelet.publish({"gpu-0": {"uuid": "GPU-gpu1"}, "gpu-1": {"uuid": "GPU-b"}, "gpu-2": {"uuid": "GPU-c"}})
    guard.write_rules({"name": "fatal-xid", "action": "taint", "target": "gpu"})
    guard.start()
    guard.post(xid("gpu1"))

    def only_the_gpu_is_out():
        return list(kubelet.rules()) == ["gpu-0"] and not kubernetes.taints("gpu1")

    guard.wait(only_the_gpu_is_out, "the device's taint")
    rule = kubelet.rules()["gpu-0"]["metadata"]["name"]
    kubernetes.kubectl("delete", "devicetaintrule", rule)
    guard.wait(only_the_gpu_is_out, "the rule to be put back")
    for name in "ab":
        kubelet.claim(name)
    guard.wait(lambda: {kubelet.allocated(name) for name in "ab"} == {"gpu-1", "gpu-2"}, "the healthy GPUs")
    assert kubelet.claim("c") is None

    guard.restart(lose_state=True)
    guard.settle()
    assert guard.rules("gpu1") == ["fatal-xid"]
    guard.wait(only_the_gpu_is_out, "the device's taint to stand alone")
    assert kubelet.allocated("c") is None
    kubernetes.set_boot_id("gpu1", "boot-2")
    guard.wait(lambda: guard.post(xid("gpu1", events=[])) or not guard.rules("gpu1"), "the finding to close")
    guard.wait(lambda: kubelet.allocated("c") == "gpu-0", "the mended GPU to be given out")
    assert kubelet.rules() == {}
