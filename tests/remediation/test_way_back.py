"""Emptying, repair steps and verification."""

import pytest

from healthguard.model.report import Event
from tests.core.cluster import Cluster
from tests.core.world import DAY, HOUR, MINUTE, names
from tests.remediation.rig import BUDGET, CLEARING, MANUAL, NARROW, OFF_BUS, PATIENT, RESETTABLE, SOAK, Site, slurm

ASKS_REBOOT = "GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)"
ASKS_RESET = "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"


@pytest.mark.parametrize(
    ("code", "text", "offers", "step"),
    [
        (RESETTABLE, None, None, "reset"),
        (OFF_BUS, None, None, "reboot"),
        (154, ASKS_RESET, None, "reset"),
        (154, ASKS_REBOOT, None, "reboot"),
        (OFF_BUS, None, ("reset", "power-cycle"), "power-cycle"),
    ],
)
def test_the_whole_way_needs_no_person(code, text, offers, step):
    site = Site(checks=("diag", "nccl"))
    site.agents["gpu1"].repairs = offers or site.agents["gpu1"].repairs
    site.cluster.work = {"gpu1": ["ml/a"], "gpu2": ["ml/b"]}
    site.xid(code, "gpu1", text=text)
    assert site.until_back() >= SOAK
    assert (site.cluster.evicted, site.ran()) == (["ml/a"], [step, "diag", "nccl"])
    log = [entry.text.partition(":")[0] for entry in site.core._remediation.records["gpu1"].log]
    assert [text for text in log if " " not in text] == ["out", "emptying", "repairing", "verifying"]
    assert site.step() == "back"
    assert not site.cluster["gpu1"].view().marked
    assert (site.opened("pager"), site.opened("tickets")) == (1, 0)
    site.wait(DAY, step=HOUR)
    assert site.step() is None


def test_slurm_reboots_its_own_nodes_which_stay_out_until_verified():
    site = Site(slurm())
    site.agents["gpu1"].repairs = ()
    site.xid(OFF_BUS, "gpu1")
    site.wait(MINUTE)
    assert (site.cluster.reboots, site.step(), site.out) == (["gpu1"], "verifying", {"gpu1"})
    site.until_back()
    assert site.ran() == ["reboot"]


def test_the_drivers_call_for_a_reboot_skips_the_reset():
    site = Site()
    site.agents["gpu1"].signals |= {"reset_required": 1, "reboot_required": 1}
    site.wait(MINUTE)
    assert site.ran()[0] == "reboot"


@pytest.mark.parametrize("failing", [{"reset", "reboot", "power-cycle"}, {"diag"}])
def test_failure_leads_to_the_next_step_and_ends_out_with_a_ticket(failing):
    site = Site(checks=("diag",))
    site.agents["gpu1"].failing = failing
    site.xid(RESETTABLE, "gpu1")
    site.wait(30 * MINUTE)
    assert [step for step in site.ran() if step != "diag"] == ["reset", "reboot", "power-cycle"]
    assert (site.out, site.step()) == ({"gpu1"}, "out")
    assert "failed (it broke), and no repair is left" in site.ticket()


def test_a_fault_that_shows_again_in_the_soak_leads_to_the_next_step():
    site = Site()
    site.xid(RESETTABLE, "gpu1")
    site.wait(90)
    assert site.step() == "verifying"
    site.xid(RESETTABLE, "gpu1")
    site.until_back()
    assert site.ran() == ["reset", "reboot"]


def test_a_fault_in_the_report_that_brings_the_outcome_survived_the_repair():
    site = Site()
    site.xid(RESETTABLE, "gpu1")
    while not site.ran():
        site.settle()
    site.xid(RESETTABLE, "gpu1")
    site.until_back()
    assert site.ran() == ["reset", "reboot"]


def test_a_condition_that_outlasts_every_repair_keeps_the_node_out():
    site = Site()
    site.agents["gpu1"].signals["reset_required"] = 1
    site.wait(20 * MINUTE)
    assert (site.ran(), site.out) == (["reset", "reboot"], {"gpu1"})
    assert "did not cure it" in site.ticket()


def reboot(site):
    site.reboot("gpu1")


def swap(site):
    site.agents["gpu1"].uuid += "-new"
    site.reboot("gpu1")


@pytest.mark.parametrize("repair", [reboot, swap])
def test_a_persons_repair_is_verified_also_after_a_failed_check(repair):
    site = Site(checks=("diag",))
    site.agents["gpu1"].failing = {"diag"}
    site.xid(MANUAL, "gpu1")
    site.wait(MINUTE)
    repair(site)
    site.wait(10 * MINUTE)
    assert (site.ran(), site.out) == (["diag"], {"gpu1"})
    assert "the check 'diag' failed" in site.ticket()
    site.agents["gpu1"].failing = set()
    repair(site)
    assert site.until_back() >= SOAK
    assert site.ran() == ["diag", "diag"]
    site.wait(6 * MINUTE)
    assert not site.firing("tickets")


@pytest.mark.parametrize("repair", [reboot, swap])
def test_a_persons_repair_ends_an_eviction(repair):
    site = Site()
    site.cluster.work, site.cluster.protected = {"gpu1": ["ml/a"]}, {"ml/a": BUDGET}
    site.xid(OFF_BUS, "gpu1")
    site.wait(MINUTE)
    repair(site)
    site.wait(30)
    site.cluster.protected = {}
    site.until_back()
    assert (site.cluster.evicted, site.ran()) == ([], [])


def test_one_reboot_under_a_check_starts_it_again_and_a_second_fails_it():
    site = Site(checks=("diag",))
    site.agents["gpu1"].hanging = {"diag"}
    site.xid(MANUAL, "gpu1")
    for _ in range(3):
        site.wait(5 * MINUTE)
        site.reboot("gpu1")
    site.wait(5 * MINUTE)
    assert (site.ran(), site.out) == (["diag", "diag"], {"gpu1"})
    assert "rebooted under it" in site.ticket()


def test_a_repair_without_evict_waits_for_the_work_to_end():
    site = Site()
    site.cluster.work = {"gpu1": ["ml/a"]}
    site.xid(PATIENT, "gpu1")
    site.wait(10 * MINUTE)
    assert (site.step(), site.progress().waits_for, site.ran()) == ("emptying", "ml/a to end", [])
    site.cluster.work = {}
    site.until_back()
    assert (site.ran(), site.cluster.evicted) == (["reset"], [])


def test_work_that_appears_after_an_eviction_is_evicted_but_not_for_ever():
    site = Site()
    site.xid(CLEARING, "gpu1")
    for number in range(4):
        site.wait(MINUTE)
        site.cluster.work["gpu1"].append(f"ml/{number}")
    site.wait(MINUTE)
    assert site.cluster.evicted == ["ml/0", "ml/1"]
    assert "work keeps landing on it" in site.ticket()


def test_an_eviction_spares_other_gpus_until_a_new_finding_asks_for_more():
    site = Site()
    site.cluster.work, site.agents["gpu1"].jobs = {"gpu1": ["ml/a", "ml/b"]}, ["ml/a"]
    site.xid(NARROW, "gpu1")
    site.wait(5 * MINUTE)
    assert (site.cluster.evicted, site.step()) == (["ml/a"], "out")
    site.xid(CLEARING, "gpu1")
    assert site.cluster.evicted == ["ml/a", "ml/b"]


def test_slurms_jobs_end_before_the_pod_that_carries_them():
    outer, inner = Cluster("k8s", names(4)), slurm()
    site = Site(outer, inner)
    outer.work, inner.work, inner.protected = {"gpu1": ["slurm/slurmd"]}, {"gpu1": ["17"]}, {"17": "its grace time"}
    site.xid(OFF_BUS, "gpu1")
    site.wait(5 * MINUTE)
    assert outer.evicted == []
    inner.protected = {}
    site.until_back()
    assert (inner.evicted, outer.evicted, inner.reboots) == (["17"], ["slurm/slurmd"], ["gpu1"])


def test_an_admins_cordon_outlives_a_repair_that_is_allowed_under_it():
    site = Site(life={"repair_despite": frozenset({"cordon"})})
    site.cluster.cordon("gpu1", "mine")
    site.xid(RESETTABLE, "gpu1")
    site.until_back()
    assert (site.ran(), site.cluster["gpu1"].stopped_by) == (["reset"], "others")


def test_a_reboot_that_was_ordered_is_not_outrun_by_another_repair():
    site = Site()
    site.agents["gpu1"].hanging = {"reboot"}
    site.xid(OFF_BUS, "gpu1")
    site.wait(MINUTE)
    site.tell("gpu1", Event("gpu_reset", index=0))
    site.wait(10 * MINUTE)
    assert (site.step(), site.out) == ("repairing", {"gpu1"})
    site.reboot("gpu1")
    assert site.until_back() >= SOAK


def test_a_call_for_a_reset_that_becomes_one_for_a_reboot_skips_the_reset():
    site = Site()
    site.runner_stopped, site.cluster.mute = True, True
    site.xid(154, "gpu1", text=ASKS_RESET)
    site.xid(154, "gpu1", text=ASKS_REBOOT)
    site.restart()
    site.runner_stopped, site.cluster.mute = False, False
    site.until_back()
    assert site.ran() == ["reboot"]
