"""Marks that vanish during a short restart do not show that a fault has ended."""

from healthguard.core.options import OutsideRelease
from healthguard.model.scheduling import Owner
from tests.core.world import HOUR, World
from tests.scenarios.machines import Cloud


def test_a_condition_that_has_been_true_for_long_does_not_end_with_marks_that_a_short_restart_lost():
    world = World(Cloud("slurm"))
    world.measure("gpu1", throttle_power_brake=1)
    world.wait(HOUR)
    (finding,) = world.findings()
    # Another node's finding is stored, and with it the time at which the controller last ran.
    world.measure("gpu2", remap_pending=1)
    world.crash()
    world.cluster.edit("gpu1", stopped_by=Owner.NOBODY, mark=None, our_reason="")
    world.now += 5
    world.start(outside_release=OutsideRelease.SECOND)
    assert [one.id for one in world.findings("gpu1")] == [finding.id] and world.out == {"gpu1"}
