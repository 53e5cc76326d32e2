"""The real agent and controller, beside a scheduler whose copy of the boot is wrong."""

import time

import pytest

from tests.end_to_end.agent import Agent
from tests.end_to_end.conftest import guard
from tests.end_to_end.running import on_kubernetes, on_slurm

__all__ = ["guard"]
pytestmark = pytest.mark.servers

HEALTHY = [{"pci": "0000:3b:00", "signals": {"temperature": 50}}]


def measure(guard, node, seconds=0.0, **more):
    """Healthy telemetry from a second sender, which is all that the soak lacks."""
    end = time.monotonic() + seconds
    while True:
        guard.post({"node": node, "source": "script", "gpus": HEALTHY, **more})
        time.sleep(0.1)
        if time.monotonic() >= end:
            return


def is_unrepaired(guard, node):
    return [finding["repaired"] for finding in guard.node(node)["findings"]] == [None]


def test_a_nodes_boot_id_that_goes_back_and_forth_neither_returns_it_nor_silences_its_agent(
    guard, kubernetes, tmp_path
):
    kubernetes.add_node("gpu1")
    guard.start(schedulers=[on_kubernetes(kubernetes)])
    with Agent(tmp_path / "agent", guard.url) as agent:
        kubernetes.set_boot_id("gpu1", agent.boot_id)
        agent.start().xid(48)
        guard.wait(lambda: kubernetes.is_cordoned("gpu1"), "the cordon")
        measure(guard, "gpu1", 0.6, boot_id=agent.boot_id.replace("-", "").upper())
        for boot_id in ("boot-0", agent.boot_id):
            kubernetes.set_boot_id("gpu1", boot_id)
            measure(guard, "gpu1", 1)
        guard.restart()
        agent.xid(79)
        guard.wait(lambda: guard.node("gpu1")["findings"][0]["count"] == 2, "the second Xid")
        assert kubernetes.is_cordoned("gpu1") and is_unrepaired(guard, "gpu1")

        agent.reboot()
        agent.start()
        guard.wait(lambda: measure(guard, "gpu1") or not kubernetes.is_cordoned("gpu1"), "the node's return")


def test_a_boot_time_that_moves_does_not_return_a_node_whose_agent_shows_the_same_boot(guard, slurm, tmp_path):
    guard.start(schedulers=[on_slurm(slurm)])
    with Agent(tmp_path / "agent", guard.url, node="n1") as agent:
        agent.start().xid(79)
        guard.wait(lambda: slurm.node("n1").drained, "the drain")
        measure(guard, "n1", 1)
        slurm.reboot("n1")
        measure(guard, "n1", 2)
        assert slurm.node("n1").drained and is_unrepaired(guard, "n1")

        agent.reboot()
        agent.start()
        guard.wait(lambda: measure(guard, "n1") or not slurm.node("n1").drained, "the node's return")
