import sys

import pytest

from healthguard.core.options import Quota
from healthguard.model.findings import Action
from healthguard.model.hosts import HostSet
from healthguard.model.scheduling import Owner
from healthguard.model.selector import Selector
from tests.core.cluster import Cluster
from tests.core.world import FATAL, MINUTE, WORN, World, names


@pytest.mark.parametrize(("text", "nodes", "limit"), [("10%", 1, 1), ("10%", 30, 3), ("7%", 100, 7), ("4", 2, 4)])
def test_a_percentage_rounds_up_exactly(text, nodes, limit):
    assert Quota.parse(text).of(nodes) == limit


@pytest.mark.parametrize("text", ["", "-1", "1.5", "101%", "ten"])
def test_a_bad_quota_is_refused(text):
    with pytest.raises(ValueError, match="neither a count"):
        Quota.parse(text)


def test_nodes_over_the_limit_are_avoided_and_get_places_in_turn():
    world = World(max_out="1")
    for node in ("gpu1", "gpu3", "gpu2"):
        world.xid(WORN, node)
        world.wait(1)
    assert world.cluster["gpu2"].action is Action.AVOID and world.core._planner.over_limit == 2 and world.opened() == 1
    world.repair("gpu1")
    assert world.out == {"gpu3"} and world.core._planner.over_limit == 1


@pytest.mark.parametrize("mishap", [World.restart, World.lose_database])
def test_the_limit_holds_across(mishap):
    world = World()
    world.xid(FATAL, "gpu5", "gpu6")
    mishap(world, listed=False)
    world.xid(FATAL, "gpu1")
    world.list_nodes()
    world.settle()
    assert world.out == {"gpu5", "gpu6"}


def test_a_page_takes_a_tickets_place_once_that_node_is_back():
    world, peaks = World(max_out="1"), []
    world.after_write = lambda: peaks.append(len(world.out))
    world.xid(WORN, "gpu1")
    world.xid(FATAL, "gpu2")
    assert world.out == {"gpu2"} and world.cluster["gpu1"].action is Action.AVOID and max(peaks) == 1


@pytest.mark.parametrize("state", ["paging", "held", "in repair", "outside enforce_on"])
def test_a_page_does_not_take_the_place_of_a_node_that_is(state):
    world = World(max_out="1")
    if state == "held":
        world.cluster.edit("gpu1", stopped_by=Owner.US, damaged=True)
    world.xid(FATAL if state == "paging" else WORN, "gpu1")
    if state == "in repair":
        world.reboot("gpu1")
    if state == "outside enforce_on":
        world.restart(enforce_on=Selector(nodes=HostSet("gpu2")))
    world.xid(FATAL, "gpu2")
    assert world.out == {"gpu1"} and world.status()["gpu2"].over_limit


def test_waiting_for_a_node_that_cannot_be_returned_is_being_over_the_limit():
    slurm = Cluster("slurm", ["old"], drains=True)
    world = World(Cluster("k8s", names(1)), slurm, max_out="1")
    world.xid(WORN, "old")
    slurm.failing = True
    world.repair("old")
    world.xid(WORN, "gpu1")
    world.wait(3 * MINUTE)
    assert world.out == {"old"} and world.firing()[0].nodes == ["gpu1"]
    slurm.failing = False
    world.settle()
    assert world.out == {"gpu1"}


def test_a_shrinking_limit_releases_nothing_and_releases_never_wait():
    world = World(max_out="3")
    world.xid(WORN, *names(3))
    world.restart(max_out=Quota.parse("1"))
    world.xid(FATAL, "gpu4")
    assert world.out == set(names(3))
    world.repair("gpu1")
    assert world.out == {"gpu2", "gpu3"}


def test_a_growing_fleet_makes_places():
    world = World(Cluster("k8s", names(2)), max_out="50%")
    world.xid(FATAL, "gpu1", "gpu2")
    world.cluster.create("gpu3")
    world.settle()
    assert world.out == {"gpu1", "gpu2"}


def lines_for_one_event(nodes, faulty):
    """Counts lines of Python, which unlike time is the same on every machine."""
    world, lines = World(Cluster("k8s", names(nodes)), max_out="10%"), 0
    world.xid(FATAL, *names(faulty))

    def count(frame, event, arg):
        nonlocal lines
        lines += 1
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        world.xid(FATAL, f"gpu{nodes}")
    finally:
        sys.settrace(before)
    assert world.cluster[f"gpu{nodes}"].mark
    return lines


def test_one_event_costs_no_pass_over_the_fleet():
    assert lines_for_one_event(2000, 1) < 1.1 * lines_for_one_event(20, 1)


def test_one_event_costs_no_pass_over_the_nodes_beyond_the_limit():
    assert lines_for_one_event(2000, 1900) < 1.1 * lines_for_one_event(20, 10)
