"""The marks on the nodes outrank a restored backup. The database outranks the marks on a saved copy of a Node."""

import pytest

from healthguard.core.inputs import SchedulerFailed
from healthguard.core.options import OutsideRelease
from healthguard.model.findings import Action, State
from healthguard.model.report import Event, Gpu, Report
from healthguard.model.scheduling import Owner
from tests.core.operating import operate
from tests.core.world import FATAL, HOUR, MINUTE, NOTED, WORN, Store, World, names
from tests.remediation.rig import OFF_BUS, RESETTABLE
from tests.scenarios.machines import Cloud, back_up, ids_of, restore, site_of


@pytest.fixture(params=["k8s", "slurm"])
def world(request):
    world = World(Cloud(request.param))
    world.wait(5 * MINUTE)
    return world


def release(world, *nodes):
    for node in nodes:
        operate(world, "release", node)


@pytest.mark.parametrize("end", [World.repair, release])
def test_a_restored_backup_takes_no_returned_node_out_and_keeps_those_marked_since(world, end):
    world.xid(FATAL, "gpu1", "gpu2")
    world.wait(2 * MINUTE)
    backup = back_up(world)
    end(world, "gpu1", "gpu2")
    world.wait(HOUR, step=5 * MINUTE)
    world.xid(FATAL, "gpu3", "gpu4")
    world.wait(2 * MINUTE)
    (page,), told, written = world.firing(), len(world.sent), len(world.writes)

    most_out = restore(world, backup)
    world.wait(10 * MINUTE)
    assert world.out == {"gpu3", "gpu4"} == {one.node for one in world.findings()} and most_out() == 2
    assert {intent.node for intent in world.writes[written:]} <= {"gpu3", "gpu4"}
    messages = [one.message for one in world.sent[told:] if one.channel == "pager"]
    assert {one.key for one in messages if one.status == "firing"} == {page.key}
    assert [one.nodes for one in messages if one.status == "resolved"] == [["gpu1", "gpu2"]]
    world.repair("gpu3", "gpu4")
    assert not world.out


def test_a_ticket_that_waits_for_a_repair_is_sent_again_if_it_was_resolved_since_the_backup(world):
    world.xid(NOTED, "gpu1")
    world.wait(5 * MINUTE)
    backup = back_up(world)
    release(world, "gpu1")
    world.wait(HOUR, step=5 * MINUTE)
    world.xid(FATAL, "gpu2")
    assert not world.firing("tickets")
    restore(world, backup)
    world.wait(2 * MINUTE)
    assert world.rules("gpu1") == {"noted"}
    assert [one.nodes for one in world.firing("tickets")] == [["gpu1"]]


def test_a_node_that_was_repaired_since_the_backup_stays_in_when_no_other_is_marked(world):
    world.xid(FATAL, "gpu1")
    world.measure("gpu2", throttle_power_brake=1)
    backup = back_up(world)
    world.repair("gpu1", "gpu2")
    written = len(world.writes)
    restore(world, backup)
    assert not world.writes[written:] and not world.findings()


def test_a_node_that_failed_again_since_the_backup_stays_out_for_its_new_fault(world):
    world.xid(FATAL, "gpu1")
    backup = back_up(world)
    world.repair("gpu1")
    world.wait(HOUR, step=5 * MINUTE)
    world.xid(FATAL, "gpu1")
    (second,) = world.findings()
    restore(world, backup)
    world.wait(20 * MINUTE)
    assert [(one.incident, one.repaired) for one in world.findings()] == [(second.incident, None)]
    world.repair("gpu1")
    assert not world.out


@pytest.mark.parametrize("name", ["k8s", "slurm"])
def test_a_repair_that_failed_since_the_backup_is_neither_trusted_nor_repeated(name):
    site = site_of(Cloud(name))
    site.cluster.work["gpu1"] = ["train/worker"]
    site.cluster.protected["train/worker"] = "a budget"
    site.agents["gpu1"].repairs = ("reboot",)
    site.xid(OFF_BUS, "gpu1")
    backup = back_up(site)
    site.cluster.protected.clear()
    site.wait(90)
    site.xid(OFF_BUS, "gpu1")
    site.wait(MINUTE)
    assert site.ran() == ["reboot"]
    restore(site, backup)
    site.wait(20 * MINUTE)
    assert site.out == {"gpu1"} and site.ran() == ["reboot"]
    site.reboot("gpu1")
    site.until_back()


def test_a_reset_that_was_done_since_the_backup_is_verified_and_not_repeated():
    site = site_of()
    site.pause()
    site.xid(RESETTABLE, "gpu1")
    site.cluster.mute = True
    site.pause(False)
    site.wait(MINUTE)
    backup = back_up(site)
    site.cluster.mute = False
    site.wait(MINUTE)
    assert site.step() == "verifying"
    restore(site, backup)
    site.until_back()
    assert site.ran() == ["reset"]


def test_a_node_that_lost_its_slot_since_the_backup_was_not_released(world):
    world.xid(WORN, "gpu1", "gpu2")
    backup = back_up(world)
    world.wait(2 * MINUTE)
    world.xid(FATAL, "gpu3")
    before = world.out
    most_out = restore(world, backup)
    assert world.out == before and most_out() == 2 and len(world.findings()) == 3


def test_a_fault_that_comes_before_the_marks_are_read_gets_no_slot_that_they_have(world):
    backup = back_up(world)
    world.wait(MINUTE)
    world.xid(FATAL, "gpu1", "gpu2")
    most_out = restore(world, backup, listed=False)
    world.xid(FATAL, "gpu3")
    world.list_nodes()
    world.settle()
    assert world.out == {"gpu1", "gpu2"} and most_out() == 2 and world.cluster["gpu3"].action is Action.AVOID


@pytest.mark.parametrize("restarts", [1, 2])
def test_after_a_restore_no_node_goes_out_until_every_schedulers_marks_are_read(restarts):
    k8s, slurm = Cloud("k8s", names(3)), Cloud("slurm", ["slurm1"])
    world = World(k8s, slurm)
    world.xid(FATAL, "gpu1")
    backup = back_up(world)
    world.repair("gpu1")
    world.xid(FATAL, "gpu2", "slurm1")
    most_out = restore(world, backup, listed=False)
    for number in range(restarts):
        if number:
            world.restart(listed=False)
        k8s.connect(world.links["k8s"])
        world.apply(SchedulerFailed("slurm", "no answer"))
        world.xid(FATAL, "gpu3")
    release(world, "gpu2")
    assert world.out == {"slurm1"} and "until slurm can be read" in world.status()["gpu3"].outcome
    slurm.connect(world.links["slurm"])
    world.settle()
    assert world.out == {"gpu3", "slurm1"} and most_out() == 2
    world.restart(listed=False)
    assert not world.core._planner.unread


def test_a_crash_between_the_store_and_the_write_is_not_taken_for_a_restore(world):
    world.cluster.slow = True
    world.xid(FATAL, "gpu1")
    world.cluster.slow = False
    world.crash()
    world.reboot("gpu1")
    world.now += HOUR
    world.start()
    assert world.out == {"gpu1"}


def test_a_crash_before_a_release_is_written_brings_back_no_finding(world):
    world.xid(FATAL, "gpu1")
    world.cluster.slow = True
    release(world, "gpu1")
    world.cluster.slow = False
    world.crash()
    world.now += HOUR
    world.start()
    assert not world.out and not world.findings() and not world.core._planner.lost_database


@pytest.mark.parametrize("reboots", [True, False])
def test_a_taint_that_was_wiped_while_no_controller_ran_goes_back_on(reboots):
    world = World(Cloud(), policy="rules: [{name: fatal, xid: [79], severity: page, action: taint}]")
    world.xid(FATAL, "gpu1")
    world.crash()
    world.cluster.edit("gpu1", taint=Action.NONE, mark=None, our_reason="", boot=1 + reboots)
    world.now += HOUR
    world.start()
    assert world.out == {"gpu1"}


def test_a_fault_that_came_back_since_the_backup_is_repaired_by_a_reboot_just_after_the_restore(world):
    world.reboot("gpu1")
    world.wait(MINUTE)
    world.xid(FATAL, "gpu1")
    backup = back_up(world)
    world.reboot("gpu1")
    world.wait(30)
    world.xid(FATAL, "gpu1")
    restore(world, backup)
    assert [one.repaired for one in world.findings()] == [None]
    world.repair("gpu1")
    assert not world.out


def test_a_node_that_was_returned_stays_in_though_its_rule_has_had_three_names(world):
    rule = "rules: [{{name: {}, xid: [79], severity: page, action: cordon}}]".format
    world.reload(rule("first"))
    world.xid(FATAL, "gpu1")
    world.reload(rule("second"))
    backup = back_up(world)
    world.reload(rule("third"))
    world.repair("gpu1")
    restore(world, backup)
    assert not world.out and not world.findings()


def test_a_node_that_lost_its_slot_in_two_schedulers_does_not_pass_the_limit():
    world = World(Cloud("k8s"), Cloud("slurm"), max_out="1")
    world.xid(WORN, "gpu1")
    backup = back_up(world)
    world.wait(2 * MINUTE)
    world.xid(FATAL, "gpu2")
    most_out = restore(world, backup)
    assert world.out == {"gpu2"} and most_out() == 1


def test_a_hold_that_is_put_back_because_slurm_shows_no_trace_of_its_release_gets_a_ticket():
    world = World(Cloud("slurm"), outside_release=OutsideRelease.NEVER)
    operate(world, "hold", "gpu1")
    backup = back_up(world)
    release(world, "gpu1")
    restore(world, backup)
    (ticket,) = world.firing("tickets")
    assert world.out == {"gpu1"} and "healthguard release gpu1" in ticket.summary
    release(world, "gpu1")
    world.wait(HOUR, step=5 * MINUTE)
    assert not world.out and not world.firing("tickets")


@pytest.mark.parametrize("after_the_fault", [True, False])
def test_a_node_that_was_away_in_the_backup_stays_in_if_it_was_called_healthy_since(cloud, after_the_fault):
    before = cloud.now - MINUTE
    cloud.xid(FATAL, "gpu1")
    cloud.cluster.delete("gpu1")
    cloud.settle()
    backup = back_up(cloud)
    cloud.cluster.create("gpu1", **ids_of("gpu1"))
    cloud.settle()
    cloud.repair("gpu1")
    cloud.cluster["gpu1"].healthy_since = cloud.now if after_the_fault else before
    restore(cloud, backup)
    assert cloud.out == (set() if after_the_fault else {"gpu1"})


def test_after_a_lost_database_a_reboot_tools_uncordon_is_no_release(cloud):
    cloud.xid(FATAL, "gpu1")
    cloud.reboot("gpu1")
    cloud.wait(10)
    restore(cloud, Store())
    cloud.cluster.uncordon("gpu1")
    cloud.settle()
    assert cloud.out == {"gpu1"} and cloud.findings()


def saved_copy_of(world, node):
    world.xid(FATAL, node)
    return world.cluster[node]


@pytest.fixture
def cloud():
    world = World(Cloud())
    world.wait(5 * MINUTE)
    return world


@pytest.mark.parametrize("watching", [True, False])
def test_the_marks_on_a_saved_copy_do_not_pass_the_limit(cloud, watching):
    saved = saved_copy_of(cloud, "gpu1")
    cloud.cluster.delete("gpu1")
    cloud.xid(FATAL, "gpu2", "gpu3")
    if not watching:
        cloud.crash()
    cloud.cluster.create_from(saved)
    cloud.settle() if watching else cloud.start()
    assert cloud.out == {"gpu2", "gpu3"} and cloud.cluster["gpu1"].action is Action.AVOID
    cloud.repair("gpu2")
    assert cloud.out == {"gpu1", "gpu3"}
    cloud.repair("gpu1")
    assert cloud.cluster["gpu1"].stopped_by is Owner.NOBODY


@pytest.mark.parametrize("watching", [True, False])
@pytest.mark.parametrize("name", ["gpu1", "other"])
def test_a_saved_copy_from_before_a_repair_is_cleaned_and_pages_nobody(cloud, watching, name):
    saved = saved_copy_of(cloud, "gpu1")
    cloud.repair("gpu1")
    cloud.wait(HOUR, step=5 * MINUTE)
    told = len(cloud.sent)
    if not watching:
        cloud.crash()
    cloud.cluster.delete("gpu1")
    cloud.cluster.create_from(saved, name=name)
    cloud.settle() if watching else cloud.start()
    assert not cloud.cluster[name].view().marked and cloud.cluster[name].state is State.HEALTHY
    assert len(cloud.sent) == told and not cloud.findings()


def test_a_saved_copy_that_another_machine_takes_over_is_cleaned(cloud):
    saved = saved_copy_of(cloud, "gpu1")
    cloud.cluster.delete("gpu1")
    cloud.cluster.create_from(saved)
    cloud.settle()
    assert cloud.out == {"gpu1"}
    cloud.cluster.edit("gpu1", boot=2, hardware_id=ids_of("new")["hardware_id"])
    cloud.apply(Report("gpu1", "boot-2", gpus=[Gpu(uuid="GPU-new", index=0)]))
    cloud.settle()
    assert not cloud.cluster["gpu1"].view().marked and not cloud.findings()


@pytest.mark.parametrize("has_backup", [True, False])
def test_a_reboot_counts_though_slurm_first_shows_the_boot_time_of_the_marks_boot(has_backup):
    def boot(number):
        world.now += MINUTE
        world.cluster.edit("gpu1", booted_at=world.now)
        world.report("gpu1", boot_id=f"boot-{number}")
        world.wait(30)

    def xid(code, number):
        world.report("gpu1", [Event(code=code, index=0)], f"boot-{number}")
        world.wait(30)

    world = World(Cloud("slurm", times=True))
    boot(1)
    boot(2)
    xid(FATAL, 2)
    backup = back_up(world) if has_backup else Store()
    boot(3)
    xid(FATAL if has_backup else WORN, 3)
    restore(world, backup)
    boot(4)
    world.measure("gpu1")
    world.wait(10 * MINUTE)
    assert not world.out


def test_a_node_that_was_in_maintenance_in_the_backup_and_was_returned_since_stays_in(world):
    world.xid(FATAL, "gpu1")
    operate(world, "maintenance", "gpu1", seconds=MINUTE)
    backup = back_up(world)
    world.wait(2 * MINUTE)
    world.repair("gpu1")
    restore(world, backup)
    assert not world.out and not world.findings()


def test_after_a_lost_database_a_node_that_shows_its_former_boot_keeps_its_repair(cloud):
    cloud.xid(FATAL, "gpu1")
    cloud.reboot("gpu1")
    cloud.wait(10)
    restore(cloud, Store())
    for boot in (1, 2):
        cloud.cluster.edit("gpu1", boot=boot)
        cloud.report("gpu1", boot_id="boot-2")
        cloud.wait(10)
    cloud.measure("gpu1")
    cloud.wait(10 * MINUTE)
    assert not cloud.out


def test_a_new_database_takes_no_gpu_of_a_running_machine_for_one_that_has_moved():
    world = World(Cloud())
    world.report("gpu1", [Event(code=FATAL, index=0)], "boot-1")
    world.settle()
    world.cluster.delete("gpu1")
    world.wait(10)
    world.apply(Report("gpu2", "another", gpus=[Gpu(uuid="GPU-gpu1", index=0)], uptime=HOUR))
    world.settle()
    assert not world.out and not world.findings()
