"""`limits.count_holds`: whether holds and adopted drains need and use slots."""

import pytest

from healthguard.model.findings import UNREADABLE_MARK, Action
from tests.core.cluster import Cluster
from tests.core.operating import operate, per_rack, racked
from tests.core.world import FATAL, HOUR, MINUTE, WORN, World, names


def on_slurm(count_holds=False, **terms):
    return World(Cluster("slurm", names(6), drains=True), count_holds=count_holds, **terms)


def adopt(world, *nodes):
    for node in nodes:
        world.cluster.cordon(node, "NHC: bad disk")
    operate(world, "adopt", reason_prefix="NHC:")


def test_holds_leave_every_slot_to_sick_nodes():
    world = on_slurm()
    operate(world, "hold", "gpu[1-3]")
    world.xid(FATAL, "gpu4", "gpu5", "gpu6")
    for _ in range(2):
        assert len(world.out) == 5 and {"gpu1", "gpu2", "gpu3"} < world.out
        budget = world.core.queries.budget()
        assert (budget.out, budget.uncounted, budget.over_limit) == (5, 3, 1)
        world.restart()


def test_so_do_adopted_drains_even_on_sick_nodes():
    world = on_slurm()
    adopt(world, "gpu1", "gpu2")
    world.xid(FATAL, "gpu1", "gpu2", "gpu3", "gpu4")
    assert {"gpu3", "gpu4"} <= world.out and not world.core.queries.budget().over_limit


@pytest.mark.parametrize("sick", [["gpu3"], ["gpu3", "gpu4", "gpu5"]])
def test_where_holds_count_the_page_names_them_and_the_way_out(sick):
    world = on_slurm(count_holds=True)
    operate(world, "hold", "gpu1")
    adopt(world, "gpu2")
    world.xid(FATAL, *sick)
    world.wait(MINUTE)
    assert world.out.isdisjoint(sick)
    assert any("gpu[1-2]" in page.summary and "limits.count_holds" in page.summary for page in world.firing())


def test_a_hold_needs_no_slot_and_gives_up_the_one_that_its_node_had():
    world = on_slurm()
    world.xid(FATAL, "gpu1", "gpu2")
    world.xid(FATAL, "gpu3")
    operate(world, "hold", "gpu6")
    assert world.out == {"gpu1", "gpu2", "gpu6"}
    operate(world, "hold", "gpu1")
    assert world.out == {"gpu1", "gpu2", "gpu3", "gpu6"}


def test_the_same_goes_for_the_limit_of_a_group():
    world = World(racked(), max_out="6", per_group=per_rack("1"), count_holds=False)
    operate(world, "hold", "a1")
    world.xid(FATAL, "a2")
    world.xid(FATAL, "a3")
    assert world.out == {"a1", "a2"}


@pytest.mark.parametrize("full", [True, False])
def test_a_sick_node_whose_hold_ends_needs_a_slot(full):
    world = on_slurm()
    operate(world, "hold", "gpu1")
    world.xid(FATAL, *["gpu2", "gpu3"][: 1 + full])
    world.cluster.slow = True
    world.xid(FATAL, "gpu1")
    world.cluster.uncordon("gpu1")
    world.cluster.slow = False
    world.settle()
    assert world.rules("gpu1") == {"fatal"}
    assert world.out == ({"gpu2", "gpu3"} if full else {"gpu1", "gpu2"})


def test_a_released_node_that_is_still_drained_gets_no_slot_by_that():
    world = on_slurm()
    operate(world, "hold", "gpu1")
    world.xid(FATAL, "gpu2", "gpu3")
    world.cluster.failing = True
    operate(world, "release", "gpu1")
    world.restart()
    world.xid(FATAL, "gpu1")
    world.cluster.failing = False
    world.wait(MINUTE)
    assert world.out == {"gpu2", "gpu3"} and world.cluster["gpu1"].action is Action.AVOID


def test_a_condition_that_outlasts_a_hold_waits_for_a_slot():
    world = on_slurm()
    operate(world, "hold", "gpu1")
    world.measure("gpu1", temperature=99)
    world.xid(FATAL, "gpu2", "gpu3")
    operate(world, "release", "gpu1")
    world.wait(HOUR + MINUTE, step=MINUTE)
    assert world.out == {"gpu2", "gpu3"} and world.status()["gpu1"].over_limit


def test_holds_are_known_again_after_a_lost_database_and_an_unreadable_mark_counts():
    world = on_slurm()
    operate(world, "hold", "gpu[1-2]")
    world.xid(WORN, "gpu3")
    world.crash()
    world.cluster.damage_mark("gpu3")
    world.lose_database()
    assert world.rules("gpu3") == {UNREADABLE_MARK}
    world.xid(FATAL, "gpu4")
    world.xid(FATAL, "gpu5")
    assert world.out == {"gpu1", "gpu2", "gpu3", "gpu4"}


def test_a_change_of_the_setting_returns_no_node():
    world = on_slurm(count_holds=True)
    operate(world, "hold", "gpu[1-2]")
    world.xid(FATAL, "gpu3")
    assert world.out == {"gpu1", "gpu2"}
    world.restart(count_holds=False)
    assert world.out == {"gpu1", "gpu2", "gpu3"}
    world.restart(count_holds=True)
    world.xid(FATAL, "gpu4")
    assert world.out == {"gpu1", "gpu2", "gpu3"}


@pytest.mark.parametrize(("count_holds", "allowed"), [(True, 2), (False, 4)])
def test_a_hook_counts_all_our_drains_so_its_limit_includes_the_holds(count_holds, allowed):
    world = on_slurm(count_holds)
    operate(world, "hold", "gpu[1-2]")
    assert world.directive("gpu3").max_out == allowed


def test_a_pause_stops_holds_too():
    world = on_slurm()
    operate(world, "pause")
    operate(world, "hold", "gpu1")
    assert not world.out
    operate(world, "unpause")
    assert world.out == {"gpu1"}
