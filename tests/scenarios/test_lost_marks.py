"""Marks that go without a person's release, and what the notice then says."""

import pytest

from healthguard.core.options import OutsideRelease
from healthguard.model.findings import Action
from healthguard.model.scheduling import Owner
from tests.core.operating import operate
from tests.core.world import FATAL, HOUR, MINUTE, World
from tests.scenarios.test_outside_releases import audit, commands, remove, scheduler, sick

FIRST, SECOND, NEVER = OutsideRelease
pytestmark = pytest.mark.parametrize("setting", [FIRST, SECOND])


def wipe(world):
    for name in world.cluster.nodes:
        world.cluster.edit(name, stopped_by=Owner.NOBODY, taint=Action.NONE, mark=None, damaged=False, our_reason="")


@pytest.mark.parametrize("controller", ["runs", "is down"])
def test_a_scheduler_that_loses_its_state_releases_no_sick_node_and_no_hold(setting, controller):
    world = sick(scheduler("slurm"), setting=setting)
    operate(world, "hold", "gpu2")
    for _ in range(2):
        if controller == "is down":
            world.crash()
        wipe(world)
        if controller == "is down":
            world.start()
        world.wait(MINUTE)
        assert world.out == {"gpu1", "gpu2"} and "loses its state" in world.status()["gpu1"].notice
    assert commands(world) == ["put-back"] * 4
    assert remove(world) == (setting is SECOND), "it was no first removal, and a person can still return the node"


def test_a_person_can_resume_a_node_whose_note_another_tool_had_overwritten(setting):
    world = sick(scheduler("slurm"), setting=setting)
    world.cluster.failing = True
    world.cluster.damage_mark("gpu1")
    world.settle()
    remove(world, damaged=False)
    assert commands(world) == ["release" if setting is FIRST else "put-back"] and "note" not in audit(world)[0][1]


def test_a_person_who_removes_all_our_marks_from_a_kubernetes_node_is_heard(setting):
    world = sick(scheduler("k8s"), setting=setting)
    for _ in range(1 if setting is FIRST else 2):
        assert world.out == {"gpu1"}
        wipe(world)
        world.settle()
    assert not world.out and not world.findings()


@pytest.mark.parametrize("reboots", [False, True])
def test_lifting_a_drain_that_had_replaced_ours_gets_a_notice_and_an_audit_entry(setting, reboots):
    world = sick(scheduler("slurm"), setting=setting)
    world.cluster.cordon("gpu1", "kernel")
    world.settle()
    world.restart()
    if reboots:
        world.reboot("gpu1")
    assert remove(world, their_reason=None) and commands(world) == ["put-back"]
    notice = world.cluster.writes[-1].notice
    assert "had replaced ours" in notice and ("again" if setting is FIRST else "twice more") in notice
    assert remove(world) == (setting is SECOND)


def test_a_drain_that_had_replaced_ours_for_an_earlier_fault_gets_no_notice(setting):
    world = sick(scheduler("slurm"), setting=setting)
    world.cluster.cordon("gpu1", "kernel")
    operate(world, "release", "gpu1")
    world.wait(MINUTE)
    world.xid(FATAL, "gpu1")
    assert remove(world, their_reason=None) and not audit(world)


def test_a_removal_long_after_a_reboot_is_not_said_to_have_gone_with_it(setting):
    world = World(scheduler("slurm"), outside_release=setting)
    operate(world, "hold", "gpu1")
    world.reboot("gpu1")
    world.wait(HOUR, step=HOUR)
    assert remove(world) and "the first removal after a reboot is no release" in world.cluster.writes[-1].notice
    assert "went with" not in audit(world)[0][1]
