"""Faults that other tools have had in the field."""

import pytest

from healthguard.config.policies import load_policy
from healthguard.core.options import Mode
from healthguard.model.findings import Action
from healthguard.model.report import Event
from healthguard.model.scheduling import Owner
from tests.core.cluster import Cluster
from tests.core.world import DAY, FATAL, HOUR, MINUTE, WORN, World, names


def test_a_stuck_xid_gauge_is_one_event_even_across_a_restart():
    world = World(policy=load_policy([]))
    for xid in (0, 79, 79):
        world.report("gpu1", last_xid=xid)
        world.wait(10)
    assert [finding.count for finding in world.findings("gpu1")] == [1]
    world.cluster.uncordon("gpu1")
    world.settle()
    world.restart()
    world.report("gpu1", last_xid=79)
    world.settle()
    assert not world.out and world.opened() == 1


def test_our_taint_comes_and_goes_and_an_admins_cordon_stays():
    world = World()
    world.cluster.cordon("gpu1")
    world.xid(FATAL, "gpu1")
    assert world.cluster["gpu1"].taint.out
    world.repair("gpu1")
    assert (world.cluster["gpu1"].taint, world.cluster["gpu1"].stopped_by) == (Action.NONE, Owner.OTHERS)


@pytest.mark.parametrize("ours_first", [False, True])
def test_an_admins_drain_stays_and_we_drain_when_they_resume(ours_first):
    world = World(Cluster("slurm", names(2), drains=True))
    if ours_first:
        world.xid(FATAL, "gpu1")
    world.cluster.cordon("gpu1", "new fan")
    world.xid(FATAL, "gpu1")
    assert world.status()["gpu1"].schedulers["slurm"].reason == "new fan"
    world.cluster.uncordon("gpu1")
    world.settle()
    assert world.cluster["gpu1"].stopped_by is Owner.US


def test_a_fatal_xid_does_not_age_out_while_the_reboot_is_put_off():
    world = World()
    world.xid(FATAL, "gpu1")
    world.measure("gpu1")
    world.wait(10 * DAY, step=6 * HOUR)
    assert world.out == {"gpu1"} and len(world.firing()) == world.opened() == 1
    first, stalled = world.messages("pager")
    assert stalled.findings[0].id == first.findings[0].id and "waits for a person to repair it" in stalled.summary


@pytest.mark.parametrize("code", [FATAL, WORN])
def test_a_rule_that_matches_most_of_the_fleet_meets_the_limit_and_pages_once(code):
    world = World(Cluster("k8s", names(50)), max_out="10%")
    for node in names(45):
        world.xid(code, node)
        world.wait(5)
    world.wait(2 * MINUTE)
    assert len(world.out) == 5 and world.opened() == 1
    assert "limit" in world.firing()[0].summary


def test_a_node_stays_out_for_its_second_fault_when_the_first_clears():
    world = World()
    world.measure("gpu1", temperature=99)
    world.xid(WORN, "gpu1")
    assert world.cluster["gpu1"].our_reason.startswith("hot")
    world.measure("gpu1")
    world.wait(2 * MINUTE)
    assert all(intent.action.out for intent in world.writes) and world.cluster["gpu1"].our_reason.startswith("worn")


def test_a_dry_run_writes_nothing_even_to_tidy_up():
    world = World(mode=Mode.OBSERVE)
    world.cluster.edit("gpu6", taint=Action.AVOID, damaged=True)
    world.xid(FATAL, *names(4))
    world.repair(*names(4))
    world.lose_database()
    assert not world.writes and not world.sent


def test_an_xid_storm_is_one_finding_and_the_store_stays_flat():
    world, sizes = World(), []
    for second in range(60):
        events = [Event(id=str(second * 600 + n), code=FATAL, index=0) for n in range(600)]
        world.report("gpu1", events, boot_id="boot-1")
        world.wait(1)
        sizes.append(world.store.size)
    assert [finding.count for finding in world.findings()] == [36_000]
    assert sizes[-1] <= sizes[20] + 50 and len(world.writes) == len(world.sent) == 1
