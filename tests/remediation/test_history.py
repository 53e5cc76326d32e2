"""Repeat offenders, and checks on a schedule."""

from healthguard.core.options import CoreOptions
from healthguard.model.report import Event, Gpu, Report
from healthguard.policy.compiler import parse_policy
from healthguard.tools.replay import replay
from tests.core.world import DAY, HOUR, MINUTE, names
from tests.remediation.rig import MANUAL, OFF_BUS, RESETTABLE, RULES, SOAK, Site


def fail_and_repair(site, name="gpu1"):
    site.xid(MANUAL, name)
    site.wait(30)
    site.reboot(name)
    return site.until_back(name)


def test_each_relapse_doubles_the_wait_until_the_node_is_held():
    site = Site()
    first, *later = [fail_and_repair(site) for _ in range(3)]
    assert [time - first for time in later] == [SOAK, 3 * SOAK]
    site.restart()
    site.cluster.work = {"gpu1": ["ml/a"]}
    site.xid(OFF_BUS, "gpu1")
    site.wait(MINUTE)
    site.reboot("gpu1")
    site.wait(HOUR, step=2 * MINUTE)
    assert (site.step(), site.out, site.steps, site.cluster.evicted) == ("held", {"gpu1"}, [], [])
    assert "failed again after 3 repairs" in site.ticket("repeat-offender")
    site.agents["gpu1"].uuid = "GPU-new"
    site.reboot("gpu1")
    assert site.until_back() <= first + 30


def test_a_relapse_on_probation_skips_the_step_that_did_not_last():
    site = Site()
    for idle in (0, HOUR, 2 * DAY):
        site.wait(idle, step=HOUR)
        site.xid(RESETTABLE, "gpu1")
        site.until_back()
    assert site.ran() == ["reset", "reboot", "reset"]


def test_history_follows_the_gpu_and_its_successor_starts_clean():
    site = Site()
    first = fail_and_repair(site)
    site.agents["gpu1"].uuid, site.agents["gpu2"].uuid = "GPU-new", "GPU-gpu1"
    site.reboot("gpu1")
    site.reboot("gpu2")
    site.wait(MINUTE)
    site.restart()
    assert (fail_and_repair(site, "gpu1"), fail_and_repair(site, "gpu2")) == (first, first + SOAK)


def test_old_faults_are_forgotten():
    site = Site(life={"remember": HOUR})
    first = fail_and_repair(site)
    site.wait(HOUR, step=2 * MINUTE)
    assert fail_and_repair(site) == first


def test_a_replay_takes_a_new_boot_as_proof_however_often():
    reports = []
    for boot in range(5):
        gpus = [Gpu(uuid="GPU-a", index=0)]
        reports.append(Report("gpu1", f"b{boot}", time=1000.0 * boot + 100, gpus=gpus))
        reports.append(Report("gpu1", f"b{boot}", time=1000.0 * boot + 900, events=[Event(code=OFF_BUS, index=0)]))
    result = replay(enumerate(reports[:-1]), "recording", parse_policy(RULES), CoreOptions())
    assert [(one.rule, one.cleared - one.opened) for one in result.findings] == [("fatal", 200)] * 4


def checked_site(**more):
    return Site(checks=("diag",), life={"check_every": 10 * MINUTE, "verifying_timeout": 5 * MINUTE}, **more)


def test_idle_nodes_are_checked_quietly_and_within_the_limits():
    site = checked_site(nodes=6)
    site.cluster.work = {"gpu1": ["ml/a"]}
    peak = []
    site.after_write = lambda: peak.append(len(site.out))
    site.wait(18 * MINUTE)
    assert sorted(site.steps) == [(name, "diag") for name in names(6)[1:]]
    assert max(peak) == 2
    assert not any(intent.node == "gpu1" for intent in site.writes)
    assert (site.sent, site.out) == ([], set())
    assert {site.step(name) for name in names(6)} == {None}


def test_a_job_that_lands_first_calls_the_check_off():
    site = checked_site(nodes=1)
    site.after_write = lambda: site.cluster.work.update(gpu1=["ml/a"])
    site.wait(15 * MINUTE)
    assert site.writes
    assert (site.steps, site.out, site.cluster.evicted) == ([], set(), [])


def test_a_failed_check_keeps_the_node_out_until_it_is_repaired():
    site = checked_site(nodes=1)
    site.agents["gpu1"].failing = {"diag"}
    site.wait(30 * MINUTE)
    assert (site.ran(), site.out, site.opened("pager")) == (["diag"], {"gpu1"}, 0)
    assert "the check 'diag' failed: it broke" in site.ticket("failed-check")
    site.agents["gpu1"].failing, site.agents["gpu1"].uuid = set(), "GPU-new"
    site.reboot("gpu1")
    site.until_back()
    assert site.ran() == ["diag", "diag"]


def test_a_check_that_hangs_opens_a_ticket_and_yields_to_a_sick_node_without_a_page():
    site = checked_site(max_out="1")
    site.agents["gpu1"].hanging = {"diag"}
    site.wait(18 * MINUTE)
    assert site.out == {"gpu1"}
    assert "waits for the check 'diag'" in site.ticket()
    site.xid(MANUAL, "gpu2")
    site.wait(10 * MINUTE)
    assert (site.out, site.opened("pager"), site.tickets()) == ({"gpu2"}, 0, [])


def test_a_fault_under_a_scheduled_check_is_repaired():
    site = checked_site(nodes=1)
    site.agents["gpu1"].hanging = {"diag"}
    site.wait(13 * MINUTE)
    site.agents["gpu1"].hanging = set()
    site.xid(RESETTABLE, "gpu1")
    site.until_back()
    assert (site.ran(), site.step()) == (["diag", "reset", "diag"], "back")
    since = site.progress().since
    site.wait(15 * MINUTE)
    assert (site.ran().count("diag"), site.progress().since) == (3, since)


def test_no_check_is_scheduled_in_a_pause():
    site = checked_site()
    site.pause()
    site.wait(20 * MINUTE)
    assert (site.steps, site.writes) == ([], [])
