"""What the controller promises, apart from the limit, which is the planner's."""

import pytest
from msgspec.structs import replace

from healthguard.core.options import Mode
from healthguard.model.findings import UNREADABLE_MARK, Action, State
from healthguard.model.hosts import HostSet
from healthguard.model.report import Event, Gpu, Job, Report
from healthguard.model.scheduling import Owner
from healthguard.model.selector import Selector
from tests.core.cluster import Cluster
from tests.core.world import FATAL, HOUR, MINUTE, NOTED, RULES, World, names

SILENCE = RULES + "  - {name: silent, scope: node, when: silent, severity: ticket}\n"


@pytest.fixture(params=["kubernetes", "slurm"])
def world(request):
    return World(Cluster(request.param, names(6), drains=request.param == "slurm"))


class TestActBeforeNewWorkLands:
    def test_an_event_takes_its_node_out_without_a_poll(self, world):
        world.xid(FATAL, "gpu1")
        assert world.out == {"gpu1"} and world.opened() == 1

    def test_an_event_is_judged_for_its_node_alone(self, world):
        world.xid(FATAL, "gpu1")
        world.report("gpu2", [Event(code=FATAL, index=0)])
        assert [order.key for order in world.decide(judge=False).writes] == ["gpu2"]


class TestUndoOnlyOurOwnChanges:
    def test_the_mark_records_rule_subject_boot_and_incident(self, world):
        world.xid(FATAL, "gpu1")
        (marked,) = world.cluster["gpu1"].mark.findings
        assert (marked.rule, marked.subject, marked.boot_id) == ("fatal", "GPU-gpu1", "boot-1")
        assert marked.incident == world.firing()[0].key

    def test_a_lost_database_is_rebuilt_from_the_marks(self, world):
        world.xid(FATAL, "gpu1")
        world.lose_database()
        assert world.rules("gpu1") == {"fatal"} and world.out == {"gpu1"}
        world.repair("gpu1")
        assert not world.out

    def test_an_unreadable_mark_is_a_hold_with_a_ticket_until_a_person_lifts_it(self, world):
        world.xid(FATAL, "gpu1")
        world.crash()
        world.cluster.damage_mark("gpu1")
        writes = len(world.writes)
        world.lose_database()
        world.repair("gpu1")
        assert world.rules("gpu1") == {UNREADABLE_MARK} and len(world.firing("tickets")) == 1
        assert len(world.writes) == writes
        world.cluster.uncordon("gpu1")
        world.settle()
        assert world.out == {"gpu1"}, "the first removal after a reboot is no release"
        world.cluster.uncordon("gpu1")
        world.wait(6 * MINUTE)
        assert not world.cluster["gpu1"].view().marked and not world.firing("tickets")

    def test_a_damaged_mark_that_the_database_explains_is_written_again(self, world):
        world.xid(FATAL, "gpu1")
        world.cluster.damage_mark("gpu1")
        world.settle()
        assert world.cluster["gpu1"].mark and world.rules("gpu1") == {"fatal"}

    def test_a_held_node_goes_back_to_its_hold_after_another_fault(self, world):
        world.cluster.edit("gpu1", taint=Action.AVOID, damaged=True)
        world.xid(FATAL, "gpu1")
        assert world.out == {"gpu1"}
        world.repair("gpu1")
        assert world.cluster["gpu1"].action is Action.AVOID and world.rules("gpu1") == {UNREADABLE_MARK}

    def test_another_controllers_mark_is_never_lifted(self, world):
        world.xid(FATAL, "gpu1")
        theirs = replace(world.cluster["gpu1"].mark, cluster="other")
        world.cluster.edit("gpu2", stopped_by=Owner.US, mark=theirs)
        world.repair("gpu2")
        assert world.cluster["gpu2"].mark == theirs and "gpu2" in world.out


class TestPeopleWin:
    def test_a_release_closes_event_findings_and_rests_the_others_for_an_hour(self, world):
        world.xid(FATAL, "gpu1")
        world.measure("gpu1", temperature=99)
        world.cluster.uncordon("gpu1")
        world.wait(59 * MINUTE, step=MINUTE)
        assert not world.out and world.rules("gpu1") == {"hot"}
        world.wait(2 * MINUTE)
        assert world.out == {"gpu1"}

    def test_a_new_finding_acts_at_once(self, world):
        world.measure("gpu1", temperature=99)
        world.cluster.uncordon("gpu1")
        world.settle()
        world.xid(FATAL, "gpu1")
        assert world.out == {"gpu1"}

    def test_a_fault_that_the_person_never_saw_is_not_released(self, world):
        world.measure("gpu1", temperature=99)
        world.cluster.slow = True
        world.xid(FATAL, "gpu1")
        world.cluster.uncordon("gpu1")
        world.cluster.slow = False
        world.settle()
        assert world.out == {"gpu1"}

    def test_a_release_while_we_are_down_counts(self, world):
        world.xid(FATAL, "gpu1")
        world.crash()
        world.cluster.uncordon("gpu1")
        world.start()
        assert not world.out and not world.findings()

    def test_a_write_in_flight_does_not_undo_a_release(self, world):
        world.xid(FATAL, "gpu1")
        world.cluster.slow = True
        world.xid(NOTED, "gpu1")
        world.cluster.uncordon("gpu1")
        world.cluster.slow = False
        world.settle()
        assert not any(intent.action.out for intent in world.writes[1:]) and not world.out

    def test_a_cordon_that_was_never_read_back_is_not_released(self, world):
        world.cluster.failing = True
        world.xid(FATAL, "gpu1")
        world.cluster.uncordon("gpu1")
        world.cluster.failing = False
        world.settle()
        assert world.out == {"gpu1"}

    def test_a_removal_after_a_reboot_is_no_release(self, world):
        world.xid(FATAL, "gpu1")
        world.reboot("gpu1")
        world.settle()
        world.cluster.uncordon("gpu1")
        world.settle()
        assert world.cluster["gpu1"].stopped_by is Owner.US

    @pytest.mark.parametrize("watching", [True, False])
    def test_a_recreated_node_is_marked_again(self, world, watching):
        world.xid(FATAL, "gpu1")
        if not watching:
            world.crash()
        world.cluster.recreate("gpu1")
        world.settle() if watching else world.start()
        assert world.out == {"gpu1"} and world.opened() == 1


class TestUnknownIsNeitherHealthyNorBroken:
    @pytest.mark.parametrize("blank", [None, 2.0**32 - 1])
    def test_blank_data_opens_and_clears_nothing(self, world, blank):
        world.measure("gpu1", temperature=99)
        world.measure("gpu1", "gpu2", temperature=blank)
        world.wait(20 * MINUTE, step=MINUTE)
        assert world.out == {"gpu1"}

    def test_silence_clears_nothing_and_tickets_without_draining(self):
        world = World(Cluster("k8s", names(2)), policy=SILENCE)
        world.measure("gpu1", temperature=99)
        world.signals.clear()
        world.wait(20 * MINUTE, step=MINUTE)
        assert world.out == {"gpu1"} and world.rules("gpu2") == {"silent"}
        assert "gpu2" in world.firing("tickets")[0].nodes

    def test_our_own_downtime_is_not_silence(self):
        world = World(Cluster("k8s", names(1)), policy=SILENCE)
        world.measure("gpu1")
        world.now += HOUR
        world.restart()
        assert not world.findings() and world.status()["gpu1"].state is State.UNKNOWN

    def test_a_powered_down_node_is_not_silent(self):
        world = World(Cluster("k8s", names(2)), policy=SILENCE)
        world.links["k8s"].changed(replace(world.cluster["gpu1"].view(), powered_down=True))
        world.wait(10 * MINUTE)
        assert [finding.node for finding in world.findings()] == ["gpu2"]


class TestStateNotEdges:
    def test_the_strongest_open_finding_decides(self):
        world, seen = World(), []
        for signals in ({"temperature": 99, "throttle_power_brake": 1}, {"throttle_power_brake": 1}, {}):
            world.measure("gpu1", remap_pending=1, **signals)
            world.wait(2 * MINUTE)
            seen.append(world.cluster["gpu1"].action)
        assert seen == [Action.CORDON, Action.TAINT, Action.AVOID]

    def test_a_failed_write_is_told_of_and_tried_until_it_works(self, world):
        world.cluster.failing = True
        world.xid(FATAL, "gpu1")
        world.wait(5 * MINUTE)
        assert "NOT yet changed" in world.firing()[0].summary
        world.cluster.failing = False
        world.wait(MINUTE)
        assert world.out == {"gpu1"} and "NOT yet" not in world.firing()[0].summary

    def test_a_removed_taint_is_put_back(self):
        world = World()
        world.measure("gpu1", throttle_power_brake=1)
        world.cluster.edit("gpu1", taint=Action.NONE)
        world.settle()
        assert world.out == {"gpu1"}

    def test_late_news_of_an_earlier_boot_repairs_nothing(self, world):
        world.report("gpu1", [Event(code=FATAL, index=0)], boot_id="boot-2")
        world.measure("gpu1")
        world.restart()
        world.wait(10 * MINUTE)
        assert world.out == {"gpu1"}

    def test_an_earlier_boots_event_takes_nothing_out(self, world):
        world.report("gpu1", [Event(code=FATAL, index=0, boot_id="boot-0")], boot_id="boot-1")
        world.settle()
        assert not world.writes

    def test_a_removed_node_retires_its_findings_and_frees_its_place(self, world):
        world.xid(FATAL, "gpu1", "gpu2", "gpu3")
        world.cluster.delete("gpu1")
        world.settle()
        assert world.out == {"gpu2", "gpu3"} and not world.rules("gpu1") and "gpu1" not in world.status()

    def test_another_gpu_in_the_slot_retires_the_finding(self, world):
        world.xid(FATAL, "gpu1")
        world.reboot("gpu1")
        for _ in range(8):
            gpus = [Gpu(uuid="GPU-new", index=0, signals={"temperature": 40})]
            world.core._engine.ingest(Report("gpu1", gpus=gpus), world.now)
            world.wait(30)
        assert not world.out

    @pytest.mark.parametrize(
        ("terms", "action"),
        [
            ("action: avoid", Action.AVOID),
            ("action: cordon, dry_run: true", Action.NONE),
            ("action: cordon, exclude: {nodes: gpu1}", Action.NONE),
        ],
    )
    def test_open_findings_follow_a_reloaded_rule(self, world, terms, action):
        world.xid(FATAL, "gpu1")
        world.reload(RULES.replace("action: cordon, runbook", f"{terms}, runbook"))
        assert world.cluster["gpu1"].action is action

    @pytest.mark.parametrize("running", [True, False])
    def test_a_removed_rule_returns_its_nodes_and_resolves_its_page(self, world, running):
        world.xid(FATAL, "gpu1")
        other = World(policy=RULES.replace("name: fatal, xid: [79]", "name: other, xid: [48]")).policy
        world.policy = other
        world.core._engine.set_policy(other, world.now) if running else world.restart()
        world.wait(6 * MINUTE)
        assert not world.out and not world.firing()


class TestDecideStoreThenAct:
    def test_nothing_is_done_until_it_is_stored(self, world):
        world.store.down = True
        world.xid(FATAL, "gpu1")
        assert not world.writes and not world.sent
        world.store.down = False
        world.settle()
        assert world.out == {"gpu1"} and world.opened() == 1

    @pytest.mark.parametrize("trouble", ["slow", "loses_replies"])
    def test_a_crash_around_the_write_loses_and_repeats_nothing(self, world, trouble):
        setattr(world.cluster, trouble, True)
        world.xid(FATAL, "gpu1")
        setattr(world.cluster, trouble, False)
        world.restart()
        assert world.out == {"gpu1"} and len(world.writes) == len(world.sent) == 1

    def test_a_crash_before_a_return_is_written_does_not_reopen_the_finding(self, world):
        world.xid(FATAL, "gpu1")
        world.cluster.slow = True
        world.repair("gpu1")
        world.cluster.slow = False
        world.restart()
        assert not world.out and not world.findings()


class TestOneDoorForWrites:
    @pytest.mark.parametrize(("mode", "pages"), [(Mode.OBSERVE, 0), (Mode.NOTIFY, 1)])
    def test_opening_the_door_acts_on_open_findings_within_the_limit(self, mode, pages):
        world = World(mode=mode)
        world.xid(FATAL, *names(3))
        assert not world.writes and world.opened() == pages and not world.store.outbox
        assert "would get cordon" in world.status()["gpu1"].outcome
        world.restart(mode=Mode.ENFORCE)
        assert len(world.out) == 2 and world.opened() == 1

    def test_a_closed_door_keeps_our_marks_and_says_so(self, world):
        world.xid(FATAL, "gpu1")
        world.restart(mode=Mode.OBSERVE)
        world.repair("gpu1")
        world.wait(6 * MINUTE)
        assert len(world.writes) == len(world.sent) == 1 and "still bears" in world.status()["gpu1"].outcome
        world.restart(mode=Mode.ENFORCE)
        assert not world.out and not world.firing()

    def test_nodes_outside_enforce_on_are_told_of_and_take_no_place(self):
        world = World(max_out="1", enforce_on=Selector(nodes=HostSet("gpu2")))
        world.xid(FATAL, "gpu1", "gpu2")
        assert [intent.node for intent in world.writes] == ["gpu2"] and world.out == {"gpu2"}
        assert world.firing()[0].nodes == ["gpu1", "gpu2"]

    def test_a_failing_write_is_given_up_when_its_node_leaves_enforce_on(self):
        world = World(enforce_on=Selector(labels={"pool": ("a",)}))
        world.cluster.edit("gpu1", labels={"pool": "a"})
        world.cluster.failing = True
        world.xid(FATAL, "gpu1")
        world.cluster.edit("gpu1", labels={})
        world.wait(30)
        world.cluster.failing = False
        world.settle()
        assert not world.writes

    def test_a_dry_run_rule_is_shown_and_causes_nothing(self):
        world = World(policy=RULES.replace("runbook", "dry_run: true, runbook"))
        world.xid(FATAL, *names(6))
        assert len(world.status()["gpu1"].findings) == 1 and not world.writes and not world.sent


def test_every_action_explains_itself(world):
    world.report("gpu1", signals={"temperature": 97}, jobs=[Job("4711", "vision")])
    world.settle()
    assert all(part in world.cluster["gpu1"].our_reason for part in ("hot", "GPU 0", "> 90", "97"))
    (page,) = world.firing()
    (finding,) = page.findings
    assert (finding.evidence.values, finding.evidence.jobs) == ({"temperature": 97}, [Job("4711", "vision")])
    assert "false for 1m" in finding.clears and "out of service" in page.actions["gpu1"]


def test_an_old_order_is_not_carried_out_on_a_recreated_node_before_that_is_stored(world):
    world.cluster.slow = True
    world.xid(FATAL, "gpu1")
    world.cluster.delete("gpu1")
    world.settle()
    world.store.down, world.cluster.slow = True, False
    world.cluster.create("gpu1")
    world.wait(2, step=1)
    assert not world.writes
    world.store.down = False
    world.settle()
    assert world.out == {"gpu1"}


def test_a_page_from_before_the_first_list_is_corrected_once_its_node_is_out():
    world = World(listed=False)
    world.xid(FATAL, "gpu1")
    assert "not touched" in world.firing()[0].summary
    world.list_nodes()
    world.wait(MINUTE)
    assert world.opened() == 1 and "out of service" in world.firing()[0].summary
