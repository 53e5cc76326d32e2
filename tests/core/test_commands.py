"""Hold, release, silence, maintenance, pause and adopt, on a virtual clock."""

from dataclasses import replace

import pytest

from healthguard.config.policies import load_policy
from healthguard.core import commands
from healthguard.core.options import Mode
from healthguard.model.directive import BY_NODE
from healthguard.model.errors import UserError
from healthguard.model.findings import Action
from healthguard.model.records import RecordKind
from healthguard.model.report import Event, Gpu, Report
from healthguard.model.scheduling import Mark, Owner
from tests.core.cluster import Cluster
from tests.core.operating import operate
from tests.core.world import DAY, FATAL, HOUR, MINUTE, NOTED, WORN, World, names


def directive(world, node):
    return world.directive(node)


def slurm(**terms):
    return World(Cluster("slurm", names(6), drains=True), **terms)


def test_a_hold_says_who_and_why_tells_nobody_and_outlasts_restarts_and_reboots():
    world = World()
    operate(world, "hold", "gpu[1-2]", reason="new cables")
    world.measure(*names(6))
    world.restart()
    world.reboot("gpu1")
    world.wait(HOUR)
    assert world.out == {"gpu1", "gpu2"}
    assert world.cluster["gpu1"].our_reason == "hold: held by ana: new cables"
    assert (world.status()["gpu1"].hold.who, world.sent) == ("ana", [])
    operate(world, "release", "gpu1")
    assert (world.out, world.status()["gpu1"].hold) == ({"gpu2"}, None)


def test_a_hold_past_the_limit_says_so_and_pages_only_once_the_node_is_sick():
    world = World(max_out="1")
    assert "limit" in operate(world, "hold", "gpu[1-2]")["gpu2"]
    world.restart()
    assert (world.out, world.sent) == ({"gpu1"}, [])
    world.xid(WORN, "gpu2")
    assert [message.key for message in world.firing()] == ["default-max-out"]
    operate(world, "release", "gpu1")
    assert world.out == {"gpu2"}


@pytest.mark.parametrize(
    ("verb", "fields", "cause"),
    [
        ("hold", {"nodes": "gpu[5-8]"}, r"no node is called gpu\[7-8\]"),
        ("hold", {"nodes": "gpu[1"}, "not a hostlist"),
        ("hold", {}, "needs 'nodes'"),
        ("pause", {"nodes": "gpu1"}, "takes no 'nodes'"),
        ("silence", {"nodes": "gpu1", "seconds": -1}, "from 0 seconds"),
        ("adopt", {"reason_prefix": " "}, "prefix is empty"),
        ("adopt", {"reason_prefix": "NHC"}, "no Slurm"),
    ],
)
def test_a_bad_request_changes_nothing(verb, fields, cause):
    world = World()
    with pytest.raises(UserError, match=cause):
        operate(world, verb, **fields)
    assert not world.core.step(world.now).changes


def test_release_closes_what_is_over_rests_what_is_true_and_leaves_the_cordons_of_others():
    world = World(max_out="3")
    world.measure("gpu1", "gpu2", temperature=99)
    world.cluster.cordon("gpu3", "theirs")
    world.xid(FATAL, "gpu3")
    world.measure("gpu1")
    said = operate(world, "release", "gpu[1-3]")
    assert said["gpu1"] == "released" and "still true" in said["gpu2"] and "stays (theirs)" in said["gpu3"]
    assert [(one.node, bool(one.rests_until)) for one in world.findings()] == [("gpu2", True)]
    assert (world.out, world.cluster["gpu3"].stopped_by) == (set(), Owner.OTHERS)
    world.wait(HOUR + MINUTE)
    assert world.out == {"gpu2"}


def test_release_accepts_a_baseline_that_only_made_the_node_avoided():
    world = World(policy="version: 1\nrules: [{name: links, when: nvlinks_down > 0, severity: ticket, action: avoid}]")
    for links in (18, 12):
        world.measure("gpu1", nvlinks_up=links)
        world.wait(MINUTE)
    assert world.cluster["gpu1"].action is Action.AVOID
    operate(world, "release", "gpu1")
    world.wait(2 * HOUR, step=MINUTE)
    assert (world.findings(), world.cluster["gpu1"].action) == ([], Action.NONE)


def test_after_a_release_the_gate_has_no_cause_and_a_drain_on_old_orders_is_undone():
    world = slurm()
    world.xid(FATAL, "gpu1")
    old = world.cluster["gpu1"].mark
    operate(world, "release", "gpu1")
    assert not directive(world, "gpu1").causes
    world.restart()
    world.cluster.edit("gpu1", stopped_by=Owner.US, mark=Mark(1, "default", old.findings, {BY_NODE: "boot-1"}))
    world.settle()
    assert (world.out, world.findings()) == (set(), [])


def test_silence_acts_and_tells_at_its_end_only_what_is_still_open():
    world = World(max_out="1")
    operate(world, "silence", "gpu[1-3]", seconds=HOUR)
    world.xid(FATAL, "gpu1", "gpu2", "gpu3")
    world.restart()
    operate(world, "release", "gpu3")
    world.wait(HOUR - MINUTE)
    assert (world.out, world.sent) == ({"gpu1"}, [])
    world.wait(2 * MINUTE)
    assert [message.nodes for message in world.firing()] == [["gpu1", "gpu2"]]
    assert world.status()["gpu1"].silence is None


def test_an_alert_from_before_a_silence_gets_its_resolve_and_nothing_else():
    world = World()
    world.xid(FATAL, "gpu1")
    operate(world, "silence", "gpu1", seconds=DAY)
    world.xid(NOTED, "gpu1")
    world.restart()
    world.wait(HOUR)
    assert len(world.sent) == 1
    world.repair("gpu1")
    world.wait(10 * MINUTE)
    assert [delivery.message.status for delivery in world.sent] == ["firing", "resolved"]


def test_silence_leaves_other_nodes_alone_and_can_end_early():
    world = World()
    operate(world, "silence", "gpu1", seconds=DAY)
    world.xid(FATAL, "gpu1", "gpu2")
    assert [message.nodes for message in world.firing()] == [["gpu2"]]
    operate(world, "silence", "gpu1", seconds=0)
    world.wait(MINUTE)
    assert [message.nodes for message in world.firing()] == [["gpu1", "gpu2"]]


def test_maintenance_opens_closes_and_changes_nothing_and_then_judges_afresh():
    world = slurm(max_out="4")
    world.xid(FATAL, "gpu1")
    world.measure("gpu2", temperature=99)
    operate(world, "maintenance", "gpu[1-4]", seconds=HOUR)
    before = len(world.writes), len(world.sent) + 1, [one.id for one in world.findings()]
    world.cluster.uncordon("gpu1")
    world.measure("gpu2")
    world.measure("gpu3", temperature=99)
    world.xid(FATAL, "gpu4")
    world.wait(20 * MINUTE)
    world.restart()
    world.wait(39 * MINUTE)
    assert (len(world.writes), len(world.sent), [one.id for one in world.findings()]) == before
    assert "end of maintenance; it should be out and is not" in world.sent[-1].message.actions["gpu1"]
    told = directive(world, "gpu1")
    assert (told.mode, told.causes, told.triggers) == ("notify", (), ())
    world.wait(90)
    assert world.out == {"gpu1", "gpu2", "gpu3", "gpu4"}
    world.wait(2 * MINUTE)
    assert world.out == {"gpu1", "gpu3", "gpu4"}


def test_a_reboot_during_maintenance_is_verified_after_it():
    world = World()
    world.xid(FATAL, "gpu1")
    operate(world, "maintenance", "gpu1", seconds=DAY)
    world.repair("gpu1")
    world.wait(HOUR)
    operate(world, "maintenance", "gpu1", seconds=0)
    world.wait(MINUTE)
    assert world.out == {"gpu1"}
    world.wait(3 * MINUTE)
    assert world.out == set()


@pytest.mark.parametrize("announced", [True, False])
def test_a_driver_upgrade_across_the_fleet_raises_nothing_if_the_scheduler_tells_of_it(announced):
    world = World(policy=load_policy([]))
    world.options = replace(world.options, timing=world.options.timing._replace(boot_grace=5 * MINUTE))
    world.restart()

    def run(minutes, gpus, errors=0, events=(), driver="570"):
        signals = {"temperature": 50, "util": 0.9, "ecc_correctable": errors, "nvlinks_up": 18}
        for _ in range(minutes):
            world.now += MINUTE
            for name in names(6) if gpus else ():
                listed = [Gpu(uuid=f"GPU-{name}-{index}", index=index, signals=signals) for index in range(gpus)]
                world.core.apply(Report(name, gpus=listed, events=list(events), versions={"driver": driver}), world.now)
            world.settle()

    run(10, gpus=4, errors=90_000)
    for name in names(6):
        world.cluster.edit(name, maintenance="a driver upgrade" if announced else None, stopped_by=Owner.OTHERS)
    run(15, gpus=1, events=[Event(code=119, index=0)])
    world.restart()
    run(45, gpus=0)
    for name in names(6):
        world.cluster.edit(name, maintenance=None, stopped_by=Owner.NOBODY)
    run(3, gpus=2, driver="580")
    run(30, gpus=4, driver="580")
    assert bool(world.sent) == bool(world.writes) == bool(world.store.findings) == (not announced)


def test_an_uncordon_that_comes_with_the_end_of_an_upgrade_is_no_release():
    world = World()
    world.xid(FATAL, "gpu1")
    world.cluster.edit("gpu1", maintenance="a driver upgrade")
    world.settle()
    assert world.status()["gpu1"].maintenance.why == "a driver upgrade"
    world.cluster.edit("gpu1", maintenance=None, stopped_by=Owner.NOBODY)
    world.settle()
    assert (world.rules("gpu1"), world.cluster["gpu1"].stopped_by) == ({"fatal"}, Owner.US)


def test_a_pause_takes_nothing_out_displaces_nobody_and_says_so():
    world = slurm()
    world.xid(WORN, "gpu1", "gpu2")
    operate(world, "pause", reason="a bad rule")
    world.restart()
    world.xid(FATAL, "gpu3")
    assert world.out == {"gpu1", "gpu2"}
    (page,) = world.firing()
    assert "paused" in page.summary and "limit" not in page.summary
    told = directive(world, "gpu3")
    assert (told.causes, told.triggers, told.max_out) == ((), (), 0)
    world.repair("gpu1")
    assert world.out == {"gpu2"}
    operate(world, "unpause")
    world.wait(MINUTE)
    assert world.out == {"gpu2", "gpu3"} and "paused" not in world.firing()[0].summary


def test_a_pause_also_stops_a_write_that_keeps_failing():
    world = World()
    world.cluster.failing = True
    world.xid(FATAL, "gpu1")
    operate(world, "pause")
    world.cluster.failing = False
    world.restart()
    assert world.out == set()
    operate(world, "unpause")
    assert world.out == {"gpu1"}


def drained_by_others():
    world = slurm(max_out="1")
    for node, reason in {"gpu1": "NHC: no scratch", "gpu2": "NHC: slow", "gpu3": "ana: NHC test"}.items():
        world.cluster.cordon(node, reason)
    world.settle()
    return world


def test_adopt_holds_matching_drains_past_the_limit_and_asks_until_they_are_ours():
    world = drained_by_others()
    assert operate(world, "adopt", reason_prefix="NHC:").keys() == {"gpu1", "gpu2"}
    assert world.core._planner.out == {"gpu1", "gpu2"} and not world.sent
    assert "NHC: no scratch" in world.findings("gpu1")[0].summary
    world.restart()
    world.cluster.edit("gpu1", stopped_by=Owner.US, their_reason=None)
    world.core._planner.replan("gpu2")
    assert {order.key: order.intent.adopt for order in world.decide().writes} == {"gpu1": None, "gpu2": "NHC:"}
    operate(world, "release", "gpu1")
    assert world.cluster["gpu1"].stopped_by is Owner.NOBODY


def test_a_drain_that_is_lifted_before_it_is_ours_is_not_put_back():
    world = drained_by_others()
    world.cluster.failing = True
    operate(world, "adopt", reason_prefix="NHC: slow")
    world.cluster.uncordon("gpu2")
    world.settle()
    world.cluster.failing = False
    world.settle()
    assert (world.out, world.findings()) == (set(), [])


def test_adopt_is_refused_in_a_mode_that_cannot_write():
    with pytest.raises(UserError, match="in mode notify nothing is written"):
        operate(slurm(mode=Mode.NOTIFY), "adopt", reason_prefix="NHC")


def test_the_audit_log_is_stored_and_bounded(monkeypatch):
    monkeypatch.setattr(commands, "MAX_ENTRIES", 3)
    world = World()
    for number in range(5):
        operate(world, "hold", "gpu1", reason=f"try\n{number}")
        world.restart()
    assert [(entry.who, entry.why) for entry in world.core._commands.log] == [("ana", f"try {n}") for n in (4, 3, 2)]
    assert len(world.store.records[RecordKind.OPERATION]) == 3
