"""Findings, holds and repair history follow a machine. A machine that only takes over its name starts clean."""

import pytest

from healthguard.model.findings import Action
from healthguard.model.records import RecordKind
from healthguard.model.report import Event, Gpu, Report
from healthguard.model.selector import Selector
from healthguard.policy.compiler import parse_policy
from tests.core.operating import operate
from tests.core.world import DAY, FATAL, HEALTHY, HOUR, MINUTE, RULES, World
from tests.remediation.rig import MANUAL, OFF_BUS, Agent
from tests.scenarios.machines import Cloud, ids_of, site_of

MISSING = RULES + "  - {name: missing, when: missing, severity: page, action: cordon}\n"


def rebooting(**options):
    """gpu1 has a fault, and has begun the reboot for it."""
    site = site_of(**options)
    site.agents["gpu1"].hanging = {"reboot"}
    site.xid(OFF_BUS, "gpu1")
    site.wait(MINUTE)
    assert site.ran() == ["reboot"]
    site.agents["gpu1"].down = True
    return site


def come_back(site, name="gpu1", uuid="GPU-gpu1", **fields):
    """The agent has a new image, and remembers nothing."""
    site.agents[name] = Agent(uuid, boot=2)
    site.cluster.create(name, boot=2, **fields)
    site.settle(judge=False)


@pytest.mark.parametrize("ids", [ids_of("gpu1"), {}], ids=["ids", "no ids"])
@pytest.mark.parametrize(("away", "restarts"), [(30, False), (20 * MINUTE, False), (3 * DAY, True)])
def test_a_node_that_is_deleted_during_its_reboot_is_verified_and_then_gets_the_next_step(away, restarts, ids):
    site = rebooting()
    (before,) = site.findings("gpu1")
    site.cluster.delete("gpu1")
    site.wait(away, step=max(30, away / 12))
    if restarts:
        site.restart()
    record = site.core._remediation.records["gpu1"]
    assert not any("back in service" in line.text for line in record.log) and not site.tickets()
    assert not site.core._remediation.count_steps(site.now)

    come_back(site, **ids)
    (after,) = site.findings("gpu1")
    assert site.out == {"gpu1"} and (after.id, after.incident) == (before.id, before.incident)
    site.wait(MINUTE)
    assert site.step() == "verifying" and site.ran() == ["reboot"]
    site.xid(OFF_BUS, "gpu1")
    site.wait(MINUTE)
    assert site.ran() == ["reboot", "power-cycle"]
    site.until_back()


def test_a_node_that_is_deleted_in_every_repair_becomes_a_repeat_offender():
    site = site_of(life={"hold_after": 2, "probation": 0})
    for _ in range(5):
        site.xid(OFF_BUS, "gpu1")
        site.wait(30)
        site.agents["gpu1"].down, gone = True, site.cluster.delete("gpu1")
        site.wait(2 * DAY, step=6 * HOUR)
        site.agents["gpu1"].down = False
        site.cluster.create("gpu1", boot=gone.boot, **ids_of("gpu1"))
        site.wait(10 * MINUTE)
    assert site.ran() == ["reboot", "reboot"] and site.step() == "held"


def test_a_hold_follows_the_machine_and_the_limit_holds_when_it_is_back():
    site = site_of(max_out="1")
    operate(site, "hold", "gpu1")
    site.agents["gpu1"].down = True
    site.cluster.delete("gpu1")
    site.wait(2 * DAY, step=6 * HOUR)
    site.xid(MANUAL, "gpu2")
    come_back(site, **ids_of("gpu1"))
    assert site.rules("gpu1") == {"hold"} and site.out == {"gpu2"} and site.cluster["gpu1"].action is Action.AVOID
    operate(site, "release", "gpu2")
    assert site.out == {"gpu1"}


def test_a_node_that_is_released_while_it_is_away_comes_back_clean():
    site = site_of()
    site.xid(MANUAL, "gpu1")
    site.cluster.delete("gpu1")
    site.wait(MINUTE)
    operate(site, "release", "gpu1")
    site.cluster.create("gpu1", **ids_of("gpu1"))
    site.wait(MINUTE)
    assert not site.out and not site.findings()


def test_the_history_outlasts_days_outside_match():
    site = site_of(schedulers={"k8s": Selector(labels={"pool": ("train",)})}, life={"probation": 0})
    site.cluster.edit("gpu1", labels={"pool": "train"})
    for relapses in (0, 1):
        site.xid(OFF_BUS, "gpu1")
        assert site.progress().relapses == relapses
        site.until_back()
        site.cluster.edit("gpu1", labels={})
        site.agents["gpu1"].down = True
        site.wait(3 * DAY, step=6 * HOUR)
        site.agents["gpu1"].down = False
        site.cluster.edit("gpu1", labels={"pool": "train"})
        site.wait(MINUTE)


@pytest.mark.parametrize("ids", [ids_of("gpu1"), {}], ids=["by its ids", "by its GPUs"])
def test_a_machine_that_comes_back_under_another_name_keeps_its_fault_and_its_attempts(ids):
    site = rebooting()
    site.cluster.delete("gpu1")
    site.wait(HOUR, step=10 * MINUTE)
    site.restart()
    come_back(site, "renamed", **ids)
    assert site.out == ({"renamed"} if ids else set())
    site.wait(MINUTE)
    assert site.out == {"renamed"} and site.step("renamed") == "verifying"
    site.xid(OFF_BUS, "renamed")
    site.wait(MINUTE)
    assert site.ran("renamed") == ["power-cycle"]
    site.until_back("renamed")
    site.restart()
    site.wait(10 * MINUTE)
    assert not site.out


def test_a_node_that_claims_a_gpu_takes_nothing_from_the_machine_that_has_it():
    site = rebooting()
    site.cluster.delete("gpu1")
    site.wait(10 * MINUTE)
    come_back(site, "thief")
    site.wait(10 * MINUTE)
    come_back(site, **ids_of("gpu1"))
    assert site.out == {"gpu1"} and site.step() == "verifying"


def test_a_uuid_or_a_hardware_id_that_many_nodes_share_brings_no_fault():
    site = site_of(Cloud(ids=False))
    for name in site.agents:
        site.cluster.edit(name, hardware_id="cloned")
        site.agents[name] = Agent("GPU-cloned", boot=2)
        site.cluster.reboot(name)
    site.wait(MINUTE)
    site.xid(MANUAL, "gpu1")
    site.agents["gpu1"].down = True
    site.cluster.delete("gpu1")
    site.wait(10 * MINUTE)
    come_back(site, "new", "GPU-cloned", hardware_id="cloned")
    site.wait(MINUTE)
    assert not site.findings()


def gpus_of(machine, count):
    return [Gpu(f"GPU-{machine}-{at}", at, f"0000:{at + 1}b:00", signals=HEALTHY) for at in range(count)]


def worn_out(ids=True):
    """gpu1 has four GPUs, a fault and a hold."""
    world = World(Cloud(ids=ids), policy=parse_policy(MISSING))
    world.apply(Report("gpu1", "boot-1", gpus=gpus_of("old", 4), events=[Event(code=FATAL, index=3)]))
    operate(world, "hold", "gpu1")
    world.wait(10 * MINUTE)
    assert world.out == {"gpu1"}
    return world


def run(world, machine="new", count=2, boot_id="boot-2", seconds=3 * MINUTE):
    for _ in range(seconds // 30):
        world.now += 30
        world.apply(Report("gpu1", boot_id, gpus=gpus_of(machine, count)))
        world.settle()


def delete_and_create(world, **ids):
    world.cluster.delete("gpu1")
    world.cluster.create("gpu1", boot=2, **ids)


def while_down(world, **ids):
    world.crash()
    delete_and_create(world, **ids)
    world.start()


def in_place(world, **ids):
    world.cluster.edit("gpu1", boot=2, **ids)


def agent_first(world, **ids):
    run(world, seconds=60)
    in_place(world, **ids)


@pytest.mark.parametrize("replace", [in_place, agent_first])
def test_with_other_hardware_behind_the_same_node_the_faults_go_and_the_hold_stays(replace):
    world = worn_out()
    replace(world, hardware_id="another")
    run(world, seconds=10 * MINUTE)
    assert world.rules("gpu1") == {"hold"} and all(intent.action.out for intent in world.writes)


@pytest.mark.parametrize(
    ("replace", "changed"),
    [
        *((replace, "machine_id") for replace in (delete_and_create, while_down, in_place, agent_first)),
        *((replace, "hardware_id") for replace in (delete_and_create, while_down)),
    ],
)
def test_a_replacement_under_the_old_name_starts_clean(replace, changed):
    world = worn_out()
    replace(world, **ids_of("gpu1") | {changed: "another"})
    written = len(world.writes)
    world.settle()
    assert not world.out and not world.findings()
    run(world, seconds=10 * MINUTE)
    assert not any(intent.action.out for intent in world.writes[written:])
    assert not world.findings() and not world.firing() and not world.core.queries.progress("gpu1", world.now)
    assert [gpu.record.identity.uuid for gpu in world.core._engine.fleet.find("gpu1").gpus] == [
        "GPU-new-0",
        "GPU-new-1",
    ]


@pytest.mark.parametrize("machine_id", [None, "gce://project/zone/gpu1"])
def test_a_replacement_without_ids_is_out_only_until_it_lists_its_gpus(machine_id):
    world = worn_out(ids=False)
    world.cluster.edit("gpu1", machine_id=machine_id)
    delete_and_create(world, machine_id=machine_id)
    world.restart()
    assert world.out == {"gpu1"}
    run(world, seconds=30)
    assert not world.out and not world.findings()


def test_a_replacements_own_fault_stays_if_it_is_reported_before_its_ids():
    world = worn_out()
    world.apply(Report("gpu1", "boot-2", gpus=gpus_of("new", 4), events=[Event(code=92, index=0)]))
    in_place(world, **ids_of("new"))
    world.settle()
    assert world.rules("gpu1") == {"worn"} and world.out == {"gpu1"}


def test_an_exporters_last_values_of_the_former_machine_do_not_count_for_the_new_one():
    world = worn_out()
    delete_and_create(world, **ids_of("new"))
    run(world, "old", 4, boot_id=None)
    run(world, boot_id=None, seconds=10 * MINUTE)
    assert not world.store.records[RecordKind.PLACEMENT] and not world.findings()


def test_a_late_event_of_the_former_machine_does_not_take_the_new_one_out():
    world = worn_out()
    run(world, "old", 4, "boot-1")
    delete_and_create(world, **ids_of("new"))
    world.apply(Report("gpu1", "boot-1", gpus=gpus_of("old", 4), events=[Event(code=FATAL, index=0)]))
    world.settle()
    assert not world.out


@pytest.mark.parametrize("reports_first", [True, False])
def test_the_same_gpus_outrank_new_ids(reports_first):
    world = worn_out()
    if reports_first:
        run(world, "old", 4, seconds=30)
    in_place(world, **ids_of("new"))
    world.settle()
    assert bool(world.out) is reports_first
    run(world, "old", 4, seconds=30)
    assert world.rules("gpu1") == {"fatal", "hold"} and world.out == {"gpu1"}


def test_the_same_boot_outranks_new_ids():
    world = worn_out()
    world.cluster.edit("gpu1", **ids_of("new"))
    run(world, "old", 4, "boot-1")
    assert world.rules("gpu1") == {"fatal", "hold"}


def test_new_gpus_in_the_same_machine_leave_its_hold():
    world = worn_out()
    delete_and_create(world, **ids_of("gpu1"))
    run(world, count=4)
    assert "hold" in world.rules("gpu1")


def test_a_replacement_gets_no_attempts_of_the_former_machine():
    site = rebooting()
    site.cluster.delete("gpu1")
    come_back(site, uuid="GPU-new", **ids_of("new"))
    site.wait(MINUTE)
    site.xid(OFF_BUS, "gpu1")
    site.wait(MINUTE)
    assert site.ran() == ["reboot", "reboot"] and site.progress().relapses == 0


def test_all_that_is_kept_of_machines_that_left_is_forgotten_in_the_end():
    world = worn_out()
    delete_and_create(world, **ids_of("new"))
    world.xid(FATAL, "gpu1")
    world.cluster.delete("gpu1")
    world.wait(32 * DAY, step=DAY)
    assert "gpu1" not in world.store.records[RecordKind.NODE] and not world.store.records[RecordKind.JOURNEY]


TWINS = ["gpu17.dc1", "gpu17.dc2"]


@pytest.mark.parametrize("listed_first", [True, False])
def test_on_call_is_told_which_nodes_a_short_name_fits(listed_first):
    world = World(Cloud(nodes=TWINS), listed=listed_first)
    world.xid(FATAL, "gpu17")
    world.list_nodes()
    world.wait(2 * MINUTE)
    (page,) = world.firing()
    assert "its name fits several nodes (gpu17.dc1, gpu17.dc2)" in page.summary and not world.writes


def test_a_short_name_that_fits_two_nodes_does_not_go_to_a_third_or_to_the_one_that_is_left():
    world = World(Cloud(nodes=TWINS))
    world.xid(FATAL, "gpu17")
    world.cluster.create("gpu17.dc3")
    for name in ("gpu17.dc3", "gpu17.dc2"):
        world.cluster.delete(name)
        world.xid(FATAL, "gpu17")
    assert not world.writes and [finding.node for finding in world.findings()] == ["gpu17"]


@pytest.mark.parametrize("uuid", ["GPU-gpu1", "GPU-new"], ids=["same GPUs", "new GPUs"])
def test_a_hold_outlasts_a_new_motherboard(uuid):
    site = site_of()
    site.wait(MINUTE)
    operate(site, "hold", "gpu1")
    site.agents["gpu1"].down = True
    site.wait(HOUR, step=10 * MINUTE)
    site.cluster.edit("gpu1", boot=2, hardware_id="uuid-of-the-new-board")
    site.settle()
    site.agents["gpu1"] = Agent(uuid, boot=2)
    site.wait(HOUR, step=2 * MINUTE)
    assert site.rules("gpu1") == {"hold"} and all(intent.action.out for intent in site.writes)
