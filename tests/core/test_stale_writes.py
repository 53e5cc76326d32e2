"""A write of the former leader's lands after another has taken over."""

import pytest

from healthguard.core.inputs import TookOver
from tests.core.cluster import Cluster
from tests.core.world import FATAL, MINUTE, World, names


@pytest.fixture(params=[False, True], ids=["kubernetes", "slurm"])
def world(request):
    return World(Cluster("k8s", names(6), drains=request.param), max_out="1")


def take_over(world, node):
    """Returns what lands the write that the leader had in flight."""
    _, intent, uid = world.links["k8s"].flying[node]
    world.cluster.slow = False
    world.restart(listed=False)
    world.apply(TookOver())
    world.list_nodes()
    world.settle()

    def land():
        assert world.cluster.apply(intent, uid) is None
        world.settle()

    return land


def test_a_late_cordon_is_lifted_and_brings_back_no_finding(world):
    world.cluster.slow = True
    world.measure("gpu1", temperature=95)
    land = take_over(world, "gpu1")
    world.measure("gpu1")
    world.wait(15 * MINUTE)
    world.xid(FATAL, "gpu2")
    assert world.out == {"gpu2"}
    told = len(world.sent)
    land()
    assert world.out == {"gpu2"} and world.findings("gpu1") == [] and not world.cluster["gpu1"].view().marked
    assert len(world.sent) == told


def test_only_the_first_order_after_a_take_over_fences(world):
    world.cluster.slow = True
    world.measure("gpu1", temperature=95)
    intents, apply = [], world.cluster.apply
    world.cluster.apply = lambda intent, uid: (intents.append(intent), apply(intent, uid))[1]
    take_over(world, "gpu1")
    world.xid(FATAL, "gpu1")
    assert intents[0].fence and not intents[-1].fence


def relapse_during_the_release(world):
    world.measure("gpu1", temperature=95)
    world.cluster.slow = True
    world.measure("gpu1")
    world.wait(15 * MINUTE)
    world.xid(FATAL, "gpu1")
    land = take_over(world, "gpu1")
    assert world.out == {"gpu1"}
    return land


def test_a_late_release_is_undone_and_is_not_a_persons(world):
    relapse_during_the_release(world)()
    assert world.out == {"gpu1"}
    assert "fatal" in world.rules("gpu1")


def test_a_person_can_still_release_such_a_node(world):
    relapse_during_the_release(world)
    world.cluster.uncordon("gpu1")
    world.settle()
    assert world.out == set()
