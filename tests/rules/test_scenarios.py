"""Faults of other tools in the field, against the built-in policy."""

import msgspec
import pytest

from healthguard.model.findings import Severity
from healthguard.model.report import Event, Job, Port
from tests.rules.rig import Rig, gpu, pci, policy, xid


def test_a_gauge_stuck_at_79_is_one_event_across_a_restart_and_a_repair():
    rig = Rig()
    rig.run(300, gpu(last_xid=79), boot_id="a")
    rig.restart()
    rig.run(300, gpu(last_xid=79), boot_id="a")
    assert rig.finding.count == 1
    rig.run(700, gpu(last_xid=79), boot_id="b")
    assert not rig.findings


def test_the_log_has_62_while_the_gauge_shows_45():
    rig = Rig()
    rig.log(xid(62, id=1), xid(45, id=2))
    rig.send(gpu(last_xid=45))
    assert (rig.rules, rig.finding.evidence.events[0].code) == (["fatal-xid"], 62)


@pytest.mark.parametrize("order", [1, -1])
def test_one_fault_from_two_sources_is_one_finding(order):
    rig = Rig()
    for step in [lambda: rig.log(xid(79, id=1)), lambda: rig.send(gpu(last_xid=79))][::order]:
        step()
    assert (rig.finding.subject, rig.finding.count) == ("GPU-0", 1)


@pytest.mark.parametrize("blank", [9223372036854775794, 140737488355328, 4294967295, 2147483632])
def test_a_blank_is_unknown_and_no_baseline(blank):
    rig = Rig()
    for value in (blank, 0, blank, 3, blank):
        rig.run(120, gpu(ecc_correctable=value, ecc_uncorrectable=blank, util=blank, temperature=blank, power=90))
    assert not rig.findings


def test_an_old_line_read_again_after_a_repair_does_not_act():
    rig = Rig()
    rig.send(gpu(), boot_id="a", events=[xid(79, id=5), Event("gpu_reset", id=6, pci=pci(0))])
    rig.run(620, gpu(), boot_id="a")
    rig.restart()
    rig.log(xid(79, id=5), boot_id="a")
    assert not rig.findings


def test_an_xid_from_before_the_agent_started_acts_despite_boot_grace():
    rig = Rig()
    rig.send(gpu(), boot_id="a")
    rig.log(xid(79, id=900), boot_id="b")
    assert rig.out and rig.finding.repaired is None


def test_newness_is_boot_and_sequence_number_and_never_time():
    rig = Rig()
    rig.log(xid(79, id=1), boot_id="a", time=rig.now - 11 * 3600)
    rig.log(xid(79, id=1), boot_id="a", time=rig.now + 11 * 3600)
    assert (rig.finding.count, rig.finding.opened) == (1, rig.now)
    rig.log(xid(79, id=1), boot_id="b")
    assert rig.finding.count == 2


@pytest.mark.parametrize("code", [13, 31, 43, 94])
def test_a_lone_application_xid_leaves_the_node_in(code):
    rig = Rig()
    rig.log(xid(code))
    assert rig.finding.severity is Severity.INFO and not rig.out


def test_a_teardown_that_logs_thousands_of_xid_45_on_a_rack_tells_nobody():
    rig = Rig()
    for node in range(4):
        rig.log(*(xid(45, n % 8, id=n) for n in range(1000)), node=f"n{node}")
    assert not rig.findings


def test_the_power_cap_idling_and_large_old_counters_are_healthy():
    rig = Rig()
    busy = gpu(0, jobs=[Job("1")], util=1, throttle_power_cap=1, throttle_thermal=0, ecc_correctable=9_000_000)
    rig.run(1800, busy, gpu(1, jobs=[], util=0, sm_clock=210, throttle_thermal=0))
    assert not rig.findings


def test_a_power_brake_that_stays_on_takes_the_node_out_and_an_empty_node_does_not_clear_it():
    rig = Rig()
    rig.run(900, gpu(throttle_power_brake=1))
    rig.run(1800, gpu(throttle_power_brake=0))
    assert rig.rules == ["power-brake"] and rig.out


def test_fallen_off_the_bus_without_an_xid_is_fatal():
    rig = Rig()
    rig.log(Event("fallen_off_bus", pci=pci(0)), Event("fallen_off_bus"))
    assert rig.rules == ["fatal-xid"]


def test_a_gpu_that_awaits_a_reset_with_all_counters_at_zero_is_fatal():
    rig = Rig()
    rig.send(gpu(reset_required=1, ecc_correctable=0, ecc_uncorrectable=0))
    assert rig.finding.severity is Severity.PAGE and rig.out


def test_a_fatal_xid_does_not_age_out_while_the_reboot_is_put_off():
    rig = Rig(interval=3600, stale_after=7200)
    rig.log(xid(79), boot_id="a")
    rig.run(10 * 86400, gpu(), boot_id="a")
    assert rig.rules == ["fatal-xid"] and rig.finding.repaired is None


def test_a_source_that_times_out_neither_drains_nor_releases():
    rig = Rig()
    rig.send(gpu(remap_pending=1, temperature=99))
    rig.send(gpu(remap_pending=0))
    rig.run(1800)
    assert rig.rules == ["remap-pending", "silent-telemetry"] and not rig.out


def test_links_that_are_still_training_after_a_reboot_open_nothing():
    rig = Rig(policy("scope: port, when: not up, action: cordon"))
    for boot_id, up, seconds in (("a", 1, 20), ("b", 0, 280), ("b", 1, 100)):
        rig.run(seconds, boot_id=boot_id, ports=[Port("link0", {"up": up})])
        assert not rig.findings
    rig.run(10, boot_id="b", ports=[Port("link0", {"up": 0})])
    assert rig.out


@pytest.mark.parametrize("code", range(144, 151))
def test_a_link_error_marked_nonfatal_leaves_the_node_in(code):
    rig = Rig()
    rig.log(xid(code, text=f"NVRM: Xid (PCI:{pci(0)}): {code}, RLW_SRC_TRACK Nonfatal XC0 i0 Link 00"))
    rig.send(gpu(last_xid=code))
    assert not rig.out


def test_xid_154_changing_back_to_none_tells_of_recovery():
    rig, text = Rig(), "GPU recovery action changed from {} to {}"
    rig.log(xid(154, text=text.format("0x0 (None)", "0x1 (GPU Reset Required)")))
    assert rig.out
    rig.log(xid(154, text=text.format("0x1 (GPU Reset Required)", "0x0 (None)")))
    rig.run(620, gpu())
    assert not rig.findings


def test_a_flood_of_xids_is_one_finding_with_a_count_in_flat_space():
    rig, sizes = Rig(), []
    for second in range(10):
        rig.now += 1
        rig.log(*(xid(119, id=3 * (600 * second + n), text=f"pid={n}") for n in range(600)), boot_id="a")
        sizes.append(len(msgspec.json.encode([rig.node.record, rig.finding])))
    assert rig.finding.count == 6000
    assert sizes[-1] < 1.2 * sizes[0]


def test_an_ecc_storm_on_one_gpu_takes_the_node_out_within_minutes():
    rig = Rig()
    for step in range(30):
        rig.run(10, gpu(0, ecc_correctable=177_000 * step), gpu(1, ecc_correctable=4))
    assert {(f.subject, f.severity) for f in rig.findings} == {("GPU-0", Severity.TICKET)} and rig.out
