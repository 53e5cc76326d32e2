import pytest

from healthguard.model.report import Event, Gpu
from tests.rules.rig import Rig, gpu, pci, policy, xid


@pytest.fixture
def rig():
    """A node with a fatal Xid in boot `a`."""
    rig = Rig()
    rig.send(gpu(0), boot_id="a", events=[xid(79, id=1)])
    rig.now += 10
    return rig


def scheduler_shows(rig, boot_id):
    rig.engine.reboots.see_boot(rig.node, "kubernetes", boot_id, rig.now)


def test_a_reboot_clears_the_finding_after_the_soak(rig):
    rig.run(600, gpu(), boot_id="b")
    assert rig.out
    rig.run(10, gpu(), boot_id="b")
    assert not rig.findings


def test_the_soak_waits_for_the_very_gpu(rig):
    rig.run(900, Gpu("GPU-0"), gpu(1), boot_id="b")
    assert rig.out


def test_the_fault_showing_again_in_the_soak_needs_another_repair(rig):
    rig.run(300, gpu(), boot_id="b")
    rig.log(xid(79, id=1), boot_id="b")
    rig.run(900, gpu(), boot_id="b")
    assert (rig.finding.repaired, rig.finding.boot_id) == (None, "b")


def test_a_condition_that_outlives_the_reboot_is_not_repaired():
    rig = Rig()
    rig.send(gpu(remap_failed=1), boot_id="a")
    rig.run(900, gpu(remap_failed=1), boot_id="b")
    assert (rig.finding.repaired, rig.finding.boot_id) == (None, "b")


def test_a_late_report_from_the_old_boot_changes_nothing(rig):
    rig.run(300, gpu(), boot_id="b")
    rig.send(gpu(lost=1), boot_id="a", events=[xid(79, id=2)])
    rig.run(320, gpu(), boot_id="b")
    assert not rig.findings


def test_a_late_report_from_a_boot_never_seen_neither_repairs_nor_deafens(rig):
    rig.send(gpu(), boot_id="older")
    rig.run(1000, gpu(), boot_id="a")
    assert (rig.finding.repaired, rig.node.record.boots.current()) == (None, "a")
    rig.send(gpu(lost=1), boot_id="a")
    assert "gpu-lost" in rig.rules


@pytest.mark.parametrize("boot_id", ["b", None])
def test_an_earlier_boots_event_is_only_recorded(boot_id):
    rig = Rig()
    rig.log(xid(79, id=1, boot_id="a"), boot_id=boot_id)
    assert not rig.findings
    assert [(tally.code, tally.boot_id) for tally in rig.node.record.recent] == [(79, "a")]


@pytest.mark.parametrize("boot_id", ["b", None])
def test_earlier_boots_do_not_push_out_the_ids_of_this_one(boot_id):
    rig = Rig()
    rig.log(xid(79, id=1), *(xid(13, id=1, boot_id=f"old{n}") for n in range(9)), xid(79, id=1), boot_id=boot_id)
    assert rig.finding.count == 1


def test_a_lagging_scheduler_does_not_repair_a_fault_of_the_new_boot():
    rig = Rig()
    rig.log(xid(79), boot_id="b")
    for boot_id in "ab":
        scheduler_shows(rig, boot_id)
    assert rig.finding.repaired is None


def test_a_fault_that_repeats_while_the_scheduler_is_unreadable_is_not_repaired_by_its_return():
    rig = Rig()
    rig.send(gpu())
    scheduler_shows(rig, "a")
    rig.log(xid(79))
    rig.engine.fleet.set_scheduler_stale("kubernetes", True)
    rig.log(xid(79))
    rig.engine.fleet.set_scheduler_stale("kubernetes", False)
    scheduler_shows(rig, "b")
    assert (rig.finding.repaired, rig.finding.boot_id) == (None, "b")


@pytest.mark.parametrize(("started", "repaired"), [(-998, False), (-100, False), (5, True)])
def test_only_a_boot_time_after_the_fault_repairs_it(rig, started, repaired):
    for offset in (-1000, started):
        rig.engine.reboots.see_boot_time(rig.node, rig.finding.opened + offset, rig.now)
    assert (rig.finding.repaired is not None) is repaired


def test_a_reset_repairs_its_own_gpu_only(rig):
    rig.log(xid(79, 1), Event("gpu_reset", pci=pci(1)), boot_id="a")
    rig.run(620, gpu(0), gpu(1), boot_id="a")
    assert rig.finding.subject == "GPU-0"


def test_a_reset_starts_the_count_afresh():
    rig = Rig()
    rig.log(xid(109), xid(109), Event("gpu_reset", pci=pci(0)), xid(109))
    assert not rig.out


def test_manual_outlives_a_reboot_and_ends_with_a_release():
    rig = Rig(policy("xid: 79, clear: manual"))
    rig.log(xid(79), boot_id="a")
    rig.run(700, gpu(), boot_id="b")
    assert rig.findings
    rig.engine.clearer.release(rig.node, rig.now)
    assert not rig.findings


def test_a_release_rests_a_condition_for_an_hour():
    rig = Rig(interval=60)
    rig.send(gpu(lost=1))
    rig.engine.clearer.release(rig.node, rig.now)
    rig.run(3540, gpu(lost=1))
    assert rig.finding.rests_until
    rig.run(60, gpu(lost=1))
    assert rig.finding.rests_until is None


@pytest.mark.parametrize(
    "change", [{"boot_id": "b"}, {"versions": {"driver": "2"}}, {"events": [Event("driver_reload")]}]
)
def test_grace_delays_conditions_after_a_boot_or_driver_reload(change):
    rig = Rig()
    rig.send(gpu(), boot_id="a", versions={"driver": "1"})
    rig.send(gpu(lost=1), **change)
    rig.run(290, gpu(lost=1))
    assert not rig.findings
    rig.run(10, gpu(lost=1))
    assert rig.out


def test_sources_that_spell_the_driver_differently_give_no_grace():
    rig = Rig()
    for source, driver in [("agent", "6.8.5"), ("exporter", "6.8.5-1")] * 2:
        rig.run(10, gpu(), source=source, versions={"driver": driver})
    rig.send(gpu(lost=1))
    assert rig.out
