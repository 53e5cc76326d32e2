"""Nothing runs under someone else's cordon, drain or reservation, and a node that is powered down is woken."""

import pytest

from healthguard.core.decision import DrainQuery, RepairRequest
from healthguard.core.inputs import StartRequest
from healthguard.core.options import Mode
from tests.core.cluster import Cluster
from tests.core.operating import operate
from tests.core.world import DAY, HOUR, MINUTE, names
from tests.remediation.rig import MANUAL, OFF_BUS, PATIENT, RESETTABLE, Site, slurm

MAINT = "the reservation maint1 (MAINT)"
WORDS = {"cordon": "someone else's cordon in k8s", "drain": "drain in slurm (DO NOT REBOOT)", "reservation": MAINT}
each_claim = pytest.mark.parametrize("claim", list(WORDS))


def site_for(claim, **options):
    return Site(Cluster("k8s", names(2)) if claim == "cordon" else slurm(2), **options)


def put(site, claim):
    if claim == "reservation":
        site.cluster.edit("gpu1", reservation=MAINT)
    else:
        site.cluster.cordon("gpu1", "DO NOT REBOOT")


def returns_after_lifting(site, claim):
    if claim == "reservation":
        site.cluster.edit("gpu1", reservation=None)
    else:
        site.cluster.uncordon("gpu1")
    site.settle()
    site.until_back()
    site.wait(6 * MINUTE)
    assert not site.tickets()


@each_claim
def test_eviction_and_repair_wait_and_a_ticket_says_for_whom(claim):
    site = site_for(claim)
    site.cluster.work = {"gpu1": ["17"]}
    put(site, claim)
    site.xid(OFF_BUS, "gpu1")
    site.wait(MINUTE)
    assert WORDS[claim] in site.ticket() and WORDS[claim] in site.progress().waits_for
    site.restart()
    site.wait(2 * DAY, step=4 * HOUR)
    assert (site.cluster.evicted, site.ran()) == ([], [])
    returns_after_lifting(site, claim)
    assert (site.cluster.evicted, site.ran(), site.opened("tickets")) == (["17"], ["reboot"], 1)


@each_claim
@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("code", [RESETTABLE, OFF_BUS])
def test_a_step_that_was_ordered_and_has_not_started_waits_too(claim, code, restart):
    site = site_for(claim)
    site.runner_stopped = True
    site.xid(code, "gpu1")
    site.wait(30)
    (request,) = [one for one in site.requests if isinstance(one, RepairRequest)]
    put(site, claim)
    assert not site.apply(StartRequest(request))
    site.runner_stopped = False
    site.wait(MINUTE)
    if restart:
        site.restart()
    site.wait(HOUR, step=4 * MINUTE)
    assert site.ran() == [] and WORDS[claim] in site.ticket()
    returns_after_lifting(site, claim)
    assert site.ran() == [request.step]


@each_claim
def test_a_directive_names_no_step_from_the_moment_of_the_claim(claim):
    site = site_for(claim)
    site.agents["gpu1"].hanging = {"reset"}
    site.xid(RESETTABLE, "gpu1")
    site.wait(30)
    assert site.directive("gpu1").task
    put(site, claim)
    assert not site.directive("gpu1").task


@each_claim
def test_the_checks_of_a_repaired_node_wait(claim):
    site = site_for(claim, checks=("diag",))
    put(site, claim)
    site.xid(MANUAL, "gpu1")
    site.wait(MINUTE)
    assert not site.tickets()
    site.reboot("gpu1")
    site.wait(10 * MINUTE)
    assert site.ran() == [] and "does not check it" in site.ticket()
    returns_after_lifting(site, claim)
    assert site.ran() == ["diag"]


def test_a_claim_in_the_other_scheduler_counts():
    site = Site(slurm(), outer := Cluster("k8s", names(4)))
    outer.cordon("gpu1")
    site.xid(OFF_BUS, "gpu1")
    site.wait(5 * MINUTE)
    assert site.ran() == [] and WORDS["cordon"] in site.ticket()


@each_claim
@pytest.mark.parametrize("allowed", list(WORDS))
def test_the_setting_allows_only_what_it_names(claim, allowed):
    site = site_for(claim, life={"repair_despite": frozenset({allowed})})
    put(site, claim)
    site.xid(OFF_BUS, "gpu1")
    site.wait(MINUTE)
    assert site.ran() == (["reboot"] if claim == allowed else [])


@pytest.mark.parametrize("allowed", [(), ("reservation",)])
def test_a_scheduled_check_never_drains_a_reserved_node(allowed):
    site = Site(slurm(1), checks=("diag",), life={"check_every": 5 * MINUTE, "repair_despite": frozenset(allowed)})
    put(site, "reservation")
    site.wait(20 * MINUTE)
    assert (site.ran(), site.writes) == ([], [])


@each_claim
def test_a_scheduled_check_gives_way(claim):
    site = site_for(claim, checks=("diag",), life={"check_every": 5 * MINUTE})
    site.agents["gpu1"].hanging = {"diag"}
    site.wait(8 * MINUTE)
    assert site.directive("gpu1").task
    put(site, claim)
    site.wait(MINUTE)
    assert (site.rules("gpu1"), site.directive("gpu1").task, site.tickets()) == (set(), None, [])


# Pauses and restarts.


def test_a_reboot_that_a_pause_held_back_is_ordered_once_after_a_restart():
    site = Site(slurm())
    site.runner_stopped = True
    site.xid(OFF_BUS, "gpu1")
    site.wait(30)
    site.pause()
    site.wait(MINUTE)
    site.runner_stopped = False
    site.restart()
    site.wait(MINUTE)
    assert site.cluster.reboots == []
    site.pause(False)
    site.until_back()
    assert (site.cluster.reboots, site.opened("tickets")) == (["gpu1"], 0)


def test_a_pause_makes_no_new_question_at_each_step():
    site = Site()
    site.agents["gpu1"].hanging = {"reset"}
    site.xid(RESETTABLE, "gpu1")
    site.wait(30)
    site.pause()
    queries = set()
    for _ in range(5):
        site.wait(2)
        queries |= {one for one in site.requests if isinstance(one, DrainQuery)}
    assert len(queries) == 1


def test_nodes_that_stall_before_and_after_a_restart_share_a_ticket():
    site = Site(slurm())
    for node in ("gpu1", "gpu2"):
        site.cluster.edit(node, reservation=MAINT)
        site.xid(OFF_BUS, node)
        site.wait(MINUTE)
        site.restart()
    site.wait(10 * MINUTE)
    assert [message.nodes for message in site.tickets()] == [["gpu1", "gpu2"]]


# Waking.


def power(site, on):
    site.agents["gpu1"].down = not on
    if on:
        site.reboot("gpu1")
    site.cluster.edit("gpu1", powered_down=not on)


def asleep(code=PATIENT, **options):
    site = Site(slurm(2), **options)
    site.cluster.work = {"gpu1": ["17"]}
    site.xid(code, "gpu1")
    site.cluster.work = {}
    power(site, False)
    return site


@pytest.mark.parametrize("code", [PATIENT, MANUAL])
def test_a_powered_down_node_is_woken_and_its_new_boot_is_the_repair(code):
    site = asleep(code, checks=("diag",))
    site.wait(MINUTE)
    assert (site.wakes, site.progress().waits_for, site.out) == (["gpu1"], "slurm to wake it", {"gpu1"})
    power(site, True)
    site.until_back()
    assert (site.wakes, site.ran(), site.tickets()) == (["gpu1"], ["diag"], [])


def test_a_node_that_is_powered_down_in_its_soak_is_woken_but_not_for_ever():
    site = asleep()
    for _ in range(3):
        site.wait(MINUTE)
        power(site, True)
        site.wait(MINUTE)
        power(site, False)
        site.restart()
    site.wait(HOUR, step=5 * MINUTE)
    assert 3 <= len(site.wakes) <= 6 and "keeps powering it down" in site.ticket()
    power(site, True)
    site.until_back()


def test_a_node_that_does_not_wake_gets_a_ticket():
    site = asleep()
    site.wait(40 * MINUTE)
    asked = len(site.wakes)
    site.wait(HOUR, step=5 * MINUTE)
    assert 1 < asked == len(site.wakes) < 8 and "has not woken it within 30m" in site.ticket()


@pytest.mark.parametrize(
    "stop",
    [
        Site.pause,
        lambda site: site.restart(mode=Mode.NOTIFY),
        lambda site: operate(site, "hold", "gpu1"),
        lambda site: operate(site, "maintenance", "gpu1", seconds=DAY),
        lambda site: put(site, "drain"),
        lambda site: put(site, "reservation"),
    ],
)
def test_a_wake_is_held_back_like_a_repair(stop):
    site = asleep()
    site.wait(1)
    stop(site)
    site.wait(10 * MINUTE)
    assert site.wakes == []


def test_a_node_that_only_a_person_can_mend_is_left_asleep():
    site = Site(slurm())
    site.xid(MANUAL, "gpu1")
    site.reboot("gpu1")
    site.wait(MINUTE)
    site.xid(MANUAL, "gpu1")
    power(site, False)
    site.wait(10 * MINUTE)
    assert site.wakes == []
    assert site.findings("gpu1")[-1].summary.endswith("power it up once it is repaired")
    power(site, True)
    site.until_back()


@pytest.mark.parametrize(
    ("tainted", "is_later", "waits"),
    [(1, False, True), (2, False, False), (2, True, True), (3, True, False)],
    ids=["one node", "a pool", "added to two nodes", "added to all nodes"],
)
def test_a_repair_waits_under_a_colleagues_taint_but_not_under_a_pools(tainted, is_later, waits):
    site, taint = Site(Cluster("k8s", names(3))), "ops/do-not-reboot=bo:NoSchedule"
    for node in names(tainted):
        site.cluster.edit(node, taints=(taint,), later_taints=(taint,) * is_later)
    site.xid(OFF_BUS, "gpu1")
    site.wait(MINUTE)
    if waits:
        assert site.ran() == [] and f"someone else's taint {taint}" in site.ticket()
        site.cluster.edit("gpu1", taints=(), later_taints=())
        site.wait(MINUTE)
    assert site.ran() == ["reboot"]
