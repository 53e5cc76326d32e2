"""People win; robots do not: which removals of our cordon or drain release a node."""

import pytest
from msgspec.structs import replace

from healthguard.core.inputs import NodeChanged
from healthguard.core.options import Mode, OutsideRelease
from healthguard.model.findings import UNREADABLE_MARK, Action
from healthguard.model.report import Gpu, Report
from healthguard.model.scheduling import Owner
from tests.core.cluster import Cluster
from tests.core.operating import operate
from tests.core.test_directives import agent_reports, drains_itself
from tests.core.test_explain import ask
from tests.core.world import FATAL, HOUR, MINUTE, RULES, WORN, World, names

FIRST, SECOND, NEVER = OutsideRelease
MISSING = RULES + "  - {name: gone, when: missing, clear: repair, severity: page, action: cordon}\n"


def scheduler(name):
    return Cluster(name, names(6), drains=name == "slurm")


@pytest.fixture(params=["k8s", "slurm"])
def cluster(request):
    return scheduler(request.param)


def sick(*clusters, setting, **terms):
    world = World(*clusters, outside_release=setting, **terms)
    world.xid(FATAL, "gpu1")
    return world


def remove(world, cluster=None, **changes):
    """Returns whether the node is out again afterwards."""
    cluster = cluster or world.cluster
    cluster.edit("gpu1", stopped_by=Owner.NOBODY, **changes)
    world.settle()
    return cluster["gpu1"].stopped_by is Owner.US


def audit(world):
    return [(entry.command, entry.why) for entry in reversed(world.core.queries.audit_log()) if entry.who != "ana"]


def commands(world):
    return [command for command, _ in audit(world)]


def test_a_release_from_outside_is_audited_and_says_that_the_fault_was_not_repaired(cluster):
    world = sick(cluster, setting=FIRST)
    assert not remove(world) and not world.out
    world.restart()
    (entry,) = world.core.queries.audit_log()
    assert (entry.command, entry.who, entry.nodes) == ("release", f"someone in {cluster.name}", "gpu1")
    assert "the fault was not repaired (fatal)" in entry.why


@pytest.mark.parametrize("fault", ["page", "ticket", "condition", "one of three"])
def test_whoever_was_told_of_the_fault_is_told_of_the_release_before_any_resolve(cluster, fault):
    world = World(cluster, max_out="3")
    if fault == "condition":
        world.measure("gpu1", temperature=99)
    else:
        world.xid(WORN if fault == "ticket" else FATAL, *names(3 if fault == "one of three" else 1))
    world.wait(MINUTE)
    remove(world)
    world.wait(MINUTE)
    told = [one for one in world.messages("tickets" if fault == "ticket" else "pager") if "not repaired" in one.summary]
    assert told and told[0].status == "firing" and "gpu1 was released from outside" in told[0].summary


def test_the_first_removal_is_put_back_with_a_notice_and_a_second_releases(cluster):
    world = sick(cluster, setting=SECOND)
    assert remove(world) and world.rules("gpu1") == {"fatal"}
    notice = cluster.writes[-1].notice
    assert "again within 10 minutes" in notice and "healthguard release gpu1" in notice
    assert world.status()["gpu1"].notice == notice and "within 10 minutes" in world.status()["gpu1"].outcome
    assert notice in repr(ask(world))
    world.wait(9 * MINUTE)
    world.restart()
    assert not remove(world) and not world.findings()
    assert commands(world) == ["put-back", "release"]


def test_removals_that_are_more_than_ten_minutes_apart_release_nothing(cluster):
    world = sick(cluster, setting=SECOND)
    for _ in range(3):
        assert remove(world)
        world.wait(11 * MINUTE)


def test_a_removal_does_not_count_towards_the_next_fault(cluster):
    world = sick(cluster, setting=SECOND)
    remove(world)
    operate(world, "release", "gpu1")
    world.wait(10)
    world.xid(FATAL, "gpu1")
    assert not cluster.writes[-1].notice and remove(world)


def test_with_never_only_the_command_releases_and_a_stubborn_tool_does_not_fill_the_audit_log(cluster):
    world = sick(cluster, setting=NEVER)
    for _ in range(50):
        assert remove(world)
    assert commands(world) == ["put-back"] * 5 and "remove it" not in cluster.writes[-1].notice
    world.wait(HOUR, step=HOUR)
    assert remove(world) and "51 removals" in audit(world)[-1][1]
    operate(world, "release", "gpu1")
    assert not world.out


def test_one_removal_that_is_seen_again_after_a_restart_counts_once(cluster):
    world = sick(cluster, setting=SECOND)
    cluster.failing = True
    remove(world)
    world.restart()
    cluster.failing = False
    world.wait(30)
    assert cluster["gpu1"].stopped_by is Owner.US and commands(world) == ["put-back"]


def test_a_removal_while_the_controller_is_down_is_a_first_one(cluster):
    world = sick(cluster, setting=SECOND)
    world.crash()
    cluster.uncordon("gpu1")
    world.start()
    assert cluster["gpu1"].stopped_by is Owner.US and not remove(world)


class TestTwoSchedulers:
    @pytest.fixture
    def world(self):
        return sick(scheduler("k8s"), scheduler("slurm"), setting=SECOND)

    def test_the_second_removal_may_be_in_the_other_scheduler(self, world):
        assert remove(world)
        world.wait(MINUTE)
        assert not remove(world, world.clusters[1]) and not world.out

    def test_one_script_that_removes_both_marks_is_one_removal(self, world):
        assert remove(world)
        world.wait(10)
        assert remove(world, world.clusters[1]) and world.rules("gpu1") == {"fatal"}

    def test_also_if_one_scheduler_is_read_much_later(self, world):
        world.crash()
        for cluster in world.clusters:
            cluster.uncordon("gpu1")
        world.start(listed=False)
        for cluster in world.clusters:
            cluster.connect(world.links[cluster.name])
            world.wait(MINUTE)
        assert [cluster["gpu1"].stopped_by for cluster in world.clusters] == [Owner.US] * 2


@pytest.mark.parametrize("setting", [FIRST, SECOND])
class TestRobots:
    @pytest.mark.parametrize("work", [{"automation": "a driver install"}, {"powered_down": True}])
    def test_no_removal_during_a_driver_install_or_a_power_down_counts(self, cluster, setting, work):
        world = sick(cluster, setting=setting)
        for _ in range(3):
            assert remove(world, **work)
        assert "went with a" in cluster.writes[-1].notice and commands(world) == ["put-back"] * 3
        cluster.edit("gpu1", automation=None, powered_down=False)
        assert remove(world) == (setting is SECOND), "a person can still return it afterwards"

    def test_nor_one_that_shows_together_with_the_end_of_that_work(self, cluster, setting):
        world = sick(cluster, setting=setting)
        cluster.edit("gpu1", automation="a reboot")
        world.settle()
        world.crash()
        cluster.edit("gpu1", automation=None, stopped_by=Owner.NOBODY)
        world.start()
        assert cluster["gpu1"].stopped_by is Owner.US and "a reboot" in cluster.writes[-1].notice

    def test_nor_one_by_an_install_that_began_and_ended_unseen(self, cluster, setting):
        world = sick(cluster, setting=setting)
        assert remove(world, last_automation="a driver install at noon")
        assert remove(world) == (setting is SECOND)

    def test_the_removal_after_a_reboot_is_no_release_and_no_first_removal(self, cluster, setting):
        world = sick(cluster, setting=setting)
        world.reboot("gpu1")
        assert remove(world) and "a reboot" in cluster.writes[-1].notice
        assert remove(world) == (setting is SECOND)
        assert not remove(world) and "the repair was not verified" in audit(world)[-1][1]

    def test_a_removal_during_maintenance_is_put_back_at_its_end(self, cluster, setting):
        world = sick(cluster, setting=setting)
        operate(world, "maintenance", "gpu1", seconds=MINUTE)
        assert not remove(world) and not world.status()["gpu1"].notice
        world.wait(MINUTE)
        assert cluster["gpu1"].stopped_by is Owner.US and "maintenance" in cluster.writes[-1].notice


class TestRemovalBeforeTheNewBootShows:
    @staticmethod
    def gpus(world, count, boot="boot-1"):
        gpus = [Gpu(f"GPU-{index}", index, signals={"temperature": 50}) for index in range(count)]
        world.apply(Report("gpu1", boot, source="agent", gpus=gpus))
        world.settle()

    def test_the_release_is_taken_back_and_the_node_returns_after_its_soak(self, cluster):
        world = sick(cluster, setting=FIRST)
        assert not remove(world)
        world.wait(5)
        world.reboot("gpu1")
        world.settle()
        assert world.out == {"gpu1"} and commands(world) == ["release", "put-back"] and world.opened() == 1
        world.measure("gpu1")
        world.wait(9 * MINUTE)
        assert not world.out and not world.firing()

    def test_a_missing_gpu_does_not_become_normal(self, cluster):
        world = World(cluster, policy=MISSING)
        self.gpus(world, 4)
        for _ in range(20):
            world.wait(30)
            self.gpus(world, 3)
        assert world.rules("gpu1") == {"gone"} and not remove(world)
        assert "a missing GPU is no longer expected" in audit(world)[-1][1]
        world.reboot("gpu1")
        for _ in range(30):
            world.wait(30)
            self.gpus(world, 3, "boot-2")
        assert world.out == {"gpu1"} and "gone" in world.rules("gpu1")

    def test_a_later_reboot_takes_nothing_back(self, cluster):
        world = sick(cluster, setting=FIRST)
        remove(world)
        world.wait(2 * MINUTE)
        world.reboot("gpu1")
        world.settle()
        assert not world.out

    def test_nor_does_one_after_the_command(self, cluster):
        world = sick(cluster, setting=FIRST)
        remove(world)
        operate(world, "release", "gpu1")
        world.reboot("gpu1")
        world.settle()
        assert not world.out

    @pytest.mark.parametrize(("booted", "out"), [(-5, True), (5, False)])
    def test_a_boot_time_says_whether_the_reboot_had_begun(self, booted, out):
        world = World(scheduler("slurm"))

        def show(time):
            world.apply(NodeChanged("slurm", replace(world.cluster["gpu1"].view(), booted_at=time)))
            world.settle()

        show(world.now - HOUR)
        world.xid(FATAL, "gpu1")
        world.wait(MINUTE)
        remove(world)
        removed = world.now
        world.wait(20)
        show(removed + booted)
        assert bool(world.out) == out


class TestOtherMarks:
    def test_a_hold_needs_two_removals_too(self, cluster):
        world = World(cluster, outside_release=SECOND)
        operate(world, "hold", "gpu1")
        assert remove(world) and not remove(world)
        assert "no fault was known" in audit(world)[-1][1]

    def test_so_does_an_unreadable_mark(self):
        world = sick(scheduler("k8s"), setting=SECOND)
        world.crash()
        world.cluster.damage_mark("gpu1")
        world.lose_database()
        assert remove(world) and world.rules("gpu1") == {UNREADABLE_MARK}
        assert not remove(world) and not world.findings()

    def test_another_controller_may_return_the_node_that_it_had_marked(self, cluster):
        world = sick(cluster, setting=SECOND)
        world.crash()
        cluster.damage_mark("gpu1")
        world.lose_database()
        assert not remove(world, taint=Action.NONE, damaged=False) and not world.findings()

    def test_removing_a_taint_is_never_a_release_and_the_notice_says_so(self):
        world = World()
        world.measure("gpu1", throttle_power_brake=1)
        for _ in range(2):
            world.cluster.edit("gpu1", taint=Action.NONE)
            world.settle()
            assert world.out == {"gpu1"} and "taint" in world.cluster.writes[-1].notice

    def test_lifting_someone_elses_cordon_is_no_removal(self, cluster):
        world = World(cluster, outside_release=SECOND)
        cluster.cordon("gpu1")
        world.xid(FATAL, "gpu1")
        assert remove(world) and not audit(world) and remove(world)

    def test_a_fault_that_the_person_has_not_seen_keeps_the_node_out(self, cluster):
        world = sick(cluster, setting=SECOND)
        remove(world)
        cluster.slow = True
        world.xid(WORN, "gpu1")
        remove(world)
        cluster.slow = False
        world.settle()
        assert world.rules("gpu1") == {"worn"} and world.out == {"gpu1"}
        assert "a newer fault" in cluster.writes[-1].notice

    def test_nothing_is_said_to_be_put_back_while_nothing_may_be_written(self, cluster):
        world = sick(cluster, setting=SECOND)
        world.restart(mode=Mode.NOTIFY)
        assert not remove(world) and world.rules("gpu1") == {"fatal"}
        assert not audit(world) and not world.status()["gpu1"].notice


class TestDrainsOfHooks:
    @pytest.mark.parametrize(("setting", "work"), [(SECOND, {}), (FIRST, {"powered_down": True})])
    def test_a_hooks_drain_that_was_removed_while_the_controller_was_down_is_put_back(self, setting, work):
        world = World(scheduler("slurm"), outside_release=setting)
        world.crash()
        drains_itself(world, "gpu1")
        world.cluster.edit("gpu1", stopped_by=Owner.NOBODY, **work)
        world.start()
        agent_reports(world, "gpu1", FATAL)
        assert world.out == {"gpu1"} and world.cluster.writes[-1].notice

    def test_a_release_of_a_hooks_drain_is_audited_once_across_a_restart(self):
        world = World(scheduler("slurm"))
        world.crash()
        drains_itself(world, "gpu1")
        world.cluster.uncordon("gpu1")
        world.start()
        world.restart()
        agent_reports(world, "gpu1", FATAL)
        assert not world.out and commands(world) == ["release"]

    @pytest.mark.parametrize("setting", OutsideRelease)
    def test_the_hook_is_told_to_drain_again_unless_a_first_removal_releases(self, setting):
        world = sick(scheduler("slurm"), setting=setting)
        assert [cause.shown for cause in world.directive("gpu1").causes] == [setting is FIRST]

    def test_a_removal_that_the_hook_has_put_back_counts_as_the_first(self):
        world = sick(scheduler("slurm"), setting=SECOND)
        world.wait(MINUTE)
        drains_itself(world, "gpu1")
        world.settle()
        assert commands(world) == ["put-back"] and not remove(world)
