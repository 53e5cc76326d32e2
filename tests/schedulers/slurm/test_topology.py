import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthguard.adapters.schedulers.slurm import topology
from healthguard.adapters.schedulers.slurm.nodes import SlurmError
from healthguard.adapters.schedulers.slurm.scontrol import Scontrol
from healthguard.adapters.schedulers.slurm.topology import Topology, parse_topology
from healthguard.model.scheduling import NodeView
from tests.clusters.slurm import Slurm
from tests.schedulers.slurm.support import cordon, settings_for, until, watching

SHOWN = b"""\
SwitchName=s0 Level=0 LinkSpeed=1 Nodes=n[1-2]
SwitchName=s1 Level=0 LinkSpeed=1 Nodes=n2
SwitchName=s2 Level=0 LinkSpeed=1 Nodes=(null)
SwitchName=top Level=1 LinkSpeed=1 Nodes=n[1-2] Switches=s[0-2]
BlockName=b1 BlockIndex=0 Nodes=n[1-4]
"""


def test_only_leaves_count():
    assert parse_topology(SHOWN) == {"n1": ("s0",), "n2": ("s0", "s1")}


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.binary(max_size=20))
def test_a_bad_line_spoils_no_other(junk):
    assert parse_topology(SHOWN + b"SwitchName=x Level=0 Nodes=" + junk)["n1"][0] == "s0"


async def test_the_last_answer_stands_while_slurm_fails(monkeypatch):
    monkeypatch.setattr(topology, "READ_EVERY", 0)
    asked = []

    async def show():
        asked.append(True)
        if len(asked) > 1:
            raise SlurmError("down")
        return SHOWN

    known = Topology(show)
    task = asyncio.create_task(known.follow())
    await until(lambda: len(asked) > 1)
    assert not task.done()
    task.cancel()
    assert known.add_switches(NodeView(name="n1")).switches == ("s0",)


@pytest.mark.servers
async def test_no_topology_is_no_error(slurm):
    assert parse_topology(await Scontrol(slurm.program("scontrol"), slurm.conf, 30).topology()) == {}


@pytest.mark.servers
async def test_views_have_the_leaf_switches_of_a_real_tree(tmp_path):
    tree = "SwitchName=leaf1 Nodes=n1,g1\nSwitchName=leaf2 Nodes=g[2-3]\nSwitchName=spine Switches=leaf[1-2]\n"
    (tmp_path / "topology.conf").write_text(tree)
    with Slurm(tmp_path, nodes=1, ghosts=3, extra_conf="TopologyPlugin=topology/tree") as slurm:
        scheduler = settings_for(slurm, "scontrol").build(0.1)
        async with watching(scheduler) as heard:
            await until(lambda: heard.views and all(view.switches for view in heard.views.values()))
            assert await scheduler.apply([cordon("n1")]) == {}
            found = {name: view.switches for name, view in heard.views.items()}
    assert found == {"n1": ("leaf1",), "g1": ("leaf1",), "g2": ("leaf2",), "g3": ("leaf2",)}
