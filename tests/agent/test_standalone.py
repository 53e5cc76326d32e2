"""When the health check of a site without a controller returns a node whose driver had failed."""

import asyncio

import pytest
from msgspec.structs import replace

from healthguard.adapters.formats.sections import Saved
from healthguard.adapters.schedulers.slurm.nodes import SlurmNode
from healthguard.agent.gate import standalone
from healthguard.config.policies import load_policy
from healthguard.model.report import Event, Gpu, Report
from healthguard.tools.check import check

MISMATCH = Event("host.library-mismatch", text="NVRM: API mismatch:")


class OneNode:
    """Keeps the first drain, which is all that these cases need of slurmctld."""

    node = SlurmNode("n1", frozenset({"IDLE"}), gres="gpu:2,shard:16")

    async def read(self, names=None):
        return {"n1": self.node}

    async def write(self, updates):
        if "DRAIN" not in self.node.state:
            changes = {name: getattr(updates["n1"], name) or "" for name in ("reason", "comment", "extra")}
            self.node = replace(self.node, state=self.node.state | {"DRAIN"}, **changes)
        return {}


def working(count, **signals):
    gpus = [Gpu(f"GPU-{n}", n, signals={"lost": 0, **signals}) for n in range(count)]
    return Report("n1", signals={"driver_failed": 0}, gpus=gpus)


@pytest.mark.parametrize(
    ("report", "done"),
    [
        (working(2), "returned to service"),
        (replace(working(2), events=[MISMATCH]), "returned to service"),
        (Report("n1", signals={"driver_hung": 0}), "left as it is: its GPUs cannot be read"),
        (working(1), "left as it is: it has 1 of the 2 GPUs in its Gres"),
        (working(2, fabric_waiting=1), "left as it is: it is not known to be healthy"),
    ],
)
def test_a_node_returns_only_with_all_its_gpus_in_working_order(report, done):
    slurm, policy = OneNode(), load_policy(["builtin"])

    def act(report):
        (verdict,) = check(Saved([report]), policy, 1000)
        return asyncio.run(standalone.act(slurm, verdict, policy, "boot", lambda fleet: 1))

    assert act(Report("n1", signals={"driver_failed": 1})) == "drained"
    assert act(report) == done
