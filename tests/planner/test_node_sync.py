import pytest

from healthguard.model.records import RecordKind
from healthguard.model.selector import Selector
from tests.core.cluster import Cluster
from tests.core.world import DAY, FATAL, HOUR, World, names

TWINS = ["gpu1.a.example", "gpu1.b.example"]


def out_after_xid(reported, listed_as, listed_first):
    world = World(Cluster("k8s", listed_as), listed=listed_first)
    world.xid(FATAL, reported)
    world.list_nodes()
    world.settle()
    world.restart()
    assert len(world.findings()) == 1
    return world.out


@pytest.mark.parametrize("listed_first", [True, False])
@pytest.mark.parametrize(
    ("reported", "listed_as", "out"),
    [
        ("GPU1", ["gpu1"], {"gpu1"}),
        ("gpu1.a.example.", ["Gpu1"], {"Gpu1"}),
        ("gpu1", ["gpu1.a.example"], {"gpu1.a.example"}),
        ("gpu1.b", TWINS, {"gpu1.b.example"}),
        ("gpu1", TWINS, set()),
        ("gpu1.c.example", ["gpu1.a.example"], set()),
    ],
)
def test_names_match_across_case_and_domain_unless_ambiguous(reported, listed_as, out, listed_first):
    assert out_after_xid(reported, listed_as, listed_first) == out


def test_one_machine_in_both_schedulers_takes_one_place_and_one_release():
    slurm = Cluster("slurm", ["gpu1"], drains=True)
    world = World(Cluster("k8s", ["gpu1.example"]), slurm, max_out="1")
    world.xid(FATAL, "GPU1")
    assert world.out == {"gpu1", "gpu1.example"} and len(world.status()) == 1
    slurm.uncordon("gpu1")
    world.settle()
    assert not world.out


def test_an_unmatched_report_is_shown_and_forgotten_after_a_silent_day():
    world = World()
    world.xid(FATAL, "stray")
    shown = world.status()["stray"]
    assert not shown.managed and shown.findings and "no scheduler has" in shown.outcome and not world.writes
    world.wait(DAY + 2 * HOUR, step=HOUR)
    assert "stray" not in world.store.records[RecordKind.NODE] and not world.firing()


def test_only_gpu_nodes_are_managed_and_losing_its_gpus_does_not_end_that():
    world = World(Cluster("k8s", names(1)))
    world.cluster.create("login", gpus=None)
    world.cluster.edit("gpu1", gpus=None)
    world.xid(FATAL, "login", "gpu1")
    assert world.out == {"gpu1"} and world.core._planner.fleet_size == 1


def test_match_chooses_the_nodes_and_a_marked_one_is_seen_back():
    world = World(schedulers={"k8s": Selector(labels={"pool": ("train",)})})
    world.cluster.edit("gpu1", labels={"pool": "train"})
    world.xid(FATAL, "gpu1", "gpu2")
    world.cluster.edit("gpu1", labels={})
    world.lose_database()
    assert world.out == {"gpu1"}
    world.repair("gpu1")
    assert not world.out
