"""A node whose scheduler offers a GPU that it has never had, with the whole core around it."""

from healthguard.model.report import Gpu, Report
from tests.core.cluster import Cluster
from tests.core.operating import operate
from tests.core.world import MINUTE, World, names
from tests.rules.rig import builtin


def run(world, minutes, short=3):
    for _ in range(0, minutes, 2):
        for name in world.cluster.nodes:
            count = short if name == "gpu1" else 4
            world.apply(Report(name, gpus=[Gpu(f"GPU-{name}-{n}", n, signals={"util": 1}) for n in range(count)]))
        world.settle()
        world.now += 2 * MINUTE


def short_node():
    cluster = Cluster("k8s", names(4))
    for node in cluster.nodes.values():
        node.gpus = node.whole_gpus = 4
    world = World(cluster, policy=builtin())
    run(world, 14)
    assert (world.out, world.opened("tickets")) == ({"gpu1"}, 1)
    return world


def test_it_stays_out_over_a_lost_database_and_a_reboot_until_the_gpu_is_there():
    world = short_node()
    for event in (world.restart, world.lose_database, lambda: world.reboot("gpu1")):
        event()
        run(world, 14)
        assert (world.out, world.rules("gpu1")) == ({"gpu1"}, {"absent-gpu-offered"})
    run(world, 14, short=4)
    assert (world.out, world.findings()) == (set(), [])


def test_it_returns_with_its_ticket_open_when_the_scheduler_offers_only_what_is_there():
    world = short_node()
    world.cluster.edit("gpu1", gpus=3, whole_gpus=3)
    run(world, 14)
    assert (world.out, world.rules("gpu1")) == (set(), {"gpu-count-low"})
    assert (world.opened("tickets"), len(world.firing("tickets"))) == (1, 1)


def test_a_release_lasts_over_a_restart_and_a_reboot():
    world = short_node()
    operate(world, "release", "gpu1")
    world.restart()
    world.reboot("gpu1")
    run(world, 14)
    assert (world.out, world.findings()) == (set(), [])
