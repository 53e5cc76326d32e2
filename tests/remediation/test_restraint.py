"""Time-outs, limits, modes, pause and crashes: all that holds a step back."""

import pytest

from healthguard.core.inputs import SchedulerFailed
from healthguard.core.options import Mode
from healthguard.model.selector import Selector
from tests.core.world import HOUR, MINUTE, names
from tests.remediation.rig import BUDGET, CLEARING, MANUAL, OFF_BUS, PATIENT, RESETTABLE, TRIAL, Site, slurm

SHORT = dict.fromkeys(
    ("out_timeout", "emptying_timeout", "evict_deadline", "repairing_timeout", "verifying_timeout"), 10 * MINUTE
)


def out(site):
    site.xid(CLEARING, "gpu1")


def emptying(site):
    site.cluster.work = {"gpu1": ["ml/a"]}
    site.agents["gpu1"].signals["reset_required"] = 1


def evicting(site):
    site.cluster.work, site.cluster.protected = {"gpu1": ["ml/a"]}, {"ml/a": BUDGET}
    site.xid(OFF_BUS, "gpu1")


def repairing(site):
    site.agents["gpu1"].hanging = {"reset"}
    site.xid(RESETTABLE, "gpu1")


def checking(site):
    site.agents["gpu1"].checks, site.agents["gpu1"].hanging = ("diag",), {"diag"}
    site.xid(RESETTABLE, "gpu1")


def soaking(site):
    site.xid(CLEARING, "gpu1")
    site.agents["gpu1"].down = True
    site.reboot("gpu1")


STALLS = [
    (out, "waits for a person to repair it"),
    (emptying, "waits for ml/a to end"),
    (evicting, BUDGET),
    (repairing, "'reset' gave no outcome"),
    (checking, "waits for the check 'diag'"),
    (soaking, "waits for fresh, healthy telemetry"),
]


@pytest.mark.parametrize(("stall", "words"), STALLS)
def test_each_time_out_ends_in_a_ticket_beside_the_page(stall, words):
    site = Site(life=SHORT)
    stall(site)
    site.wait(9 * MINUTE)
    assert not site.tickets()
    site.wait(20 * MINUTE)
    assert words in site.ticket()
    assert (site.opened("pager"), site.opened("tickets"), site.out) == (1, 1, {"gpu1"})
    assert "reboot" not in site.ran()


@pytest.mark.parametrize("stall", [stall for stall, _ in STALLS])
def test_no_time_out_runs_in_a_pause(stall):
    site = Site(life=SHORT)
    stall(site)
    site.wait(5 * MINUTE)
    site.pause()
    site.wait(HOUR, step=5 * MINUTE)
    site.pause(False)
    site.wait(5 * MINUTE)
    assert not site.tickets()
    site.wait(10 * MINUTE)
    assert site.tickets()


def test_nodes_that_stall_together_share_a_ticket_and_a_budget_has_its_own():
    site = Site(nodes=101, max_out="100%", life=SHORT)
    site.xid(MANUAL, *names(101)[1:])
    evicting(site)
    site.wait(15 * MINUTE, step=5 * MINUTE)
    tickets = sorted(site.tickets(), key=lambda ticket: len(ticket.nodes))
    assert [len(ticket.nodes) for ticket in tickets] == [1, 100]
    assert BUDGET in tickets[0].summary


def test_max_disrupting_holds_also_across_a_restart():
    site = Site(life={"max_disrupting": 2})
    for agent in site.agents.values():
        agent.hanging = {"reboot"}
    site.xid(OFF_BUS, *names(3))
    site.wait(MINUTE)
    site.restart()
    site.wait(MINUTE)
    assert site.steps == [("gpu1", "reboot"), ("gpu2", "reboot")]
    assert site.progress("gpu3").waits_for == "a place under max_disrupting"
    site.reboot("gpu1")
    site.wait(MINUTE)
    assert site.ran("gpu3") == ["reboot"]


def test_nothing_starts_while_nodes_are_over_the_limit():
    site = Site(max_out="2")
    site.cluster.work = {name: [f"ml/{name}"] for name in names(3)}
    site.xid(OFF_BUS, *names(3))
    site.wait(10 * MINUTE)
    assert (site.steps, site.cluster.evicted) == ([], [])
    site.reboot("gpu3")
    site.wait(15 * MINUTE)
    assert site.steps == [("gpu1", "reboot"), ("gpu2", "reboot")]


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"mode": Mode.OBSERVE}, OFF_BUS),
        ({"mode": Mode.NOTIFY}, OFF_BUS),
        ({"enforce_on": Selector(nodes=frozenset({"gpu2"}))}, OFF_BUS),
        ({}, TRIAL),
    ],
)
def test_nothing_is_evicted_or_repaired_where_writes_are_off(options, code):
    site = Site(checks=("diag",), **options)
    site.cluster.work = {"gpu1": ["ml/a"]}
    site.xid(code, "gpu1")
    site.wait(10 * MINUTE)
    assert site.rules("gpu1")
    assert (site.steps, site.asked, site.step()) == ([], 0, None)


def test_a_change_of_mode_withdraws_a_stored_repair():
    site = Site()
    site.runner_stopped = True
    site.xid(OFF_BUS, "gpu1")
    site.wait(MINUTE)
    site.runner_stopped = False
    site.restart(mode=Mode.NOTIFY)
    site.wait(5 * MINUTE)
    assert site.steps == []


@pytest.mark.parametrize("failure", ["failing", "slow", "mute"])
def test_a_node_that_is_not_shown_closed_and_empty_is_not_repaired(failure):
    site = Site(slurm())
    setattr(site.cluster, failure, True)
    site.xid(OFF_BUS, "gpu1")
    site.wait(10 * MINUTE)
    assert (site.steps, site.step()) == ([], "emptying")
    setattr(site.cluster, failure, False)
    site.wait(MINUTE)
    assert site.ran() == ["reboot"]


@pytest.mark.parametrize("doubt", ["stale", "unread", "work"])
def test_an_earlier_answer_starts_nothing(doubt):
    site = Site()
    site.runner_stopped = True
    site.xid(OFF_BUS, "gpu1")
    site.wait(30)
    assert site.step() == "repairing"
    site.cluster.mute = doubt == "stale"
    site.cluster.work = {"gpu1": ["ml/a"] if doubt == "work" else []}
    if doubt == "unread":
        site.apply(SchedulerFailed("k8s", "no answer"))
    site.runner_stopped = False
    site.wait(5 * MINUTE)
    assert site.steps == []


def test_a_pause_stops_eviction_repair_and_checks_but_not_a_plain_return():
    site = Site()
    site.agents["gpu3"].checks = ("diag",)
    evicting(site)
    site.xid(MANUAL, "gpu2", "gpu3")
    site.wait(MINUTE)
    site.pause()
    site.cluster.protected = {}
    site.reboot("gpu2")
    site.reboot("gpu3")
    site.wait(10 * MINUTE)
    assert (site.out, site.steps, site.cluster.evicted) == ({"gpu1", "gpu3"}, [], [])
    assert {site.progress(name).waits_for for name in site.out} == {"the end of the pause"}
    site.pause(False)
    site.wait(10 * MINUTE)
    assert (site.out, site.ran(), site.ran("gpu3")) == (set(), ["reboot"], ["diag"])


@pytest.mark.parametrize("in_slurm", [False, True])
@pytest.mark.parametrize("point", range(24))
def test_a_crash_after_any_decision_repeats_no_reboot(in_slurm, point):
    site = Site(slurm(), checks=("diag",)) if in_slurm else Site(checks=("diag",))
    site.cluster.work = {"gpu1": ["17"]}
    site.agents["gpu1"].hanging = {"reboot"}
    decide, calls = site.decide, iter(range(10**6))

    def crashing(judge=True):
        decision = decide(judge)
        if next(calls) == point:
            site.restart()
        return decision

    site.decide = crashing
    site.xid(OFF_BUS, "gpu1")
    site.wait(3 * MINUTE)
    # Slurm is never told of a reboot that a dead controller may have ordered.
    assert site.ran() == ["reboot"] or (in_slurm and (site.ran(), site.step()) == ([], "repairing"))
    before = site.ran()
    site.reboot("gpu1")
    site.until_back()
    assert site.ran() == [*before, "diag"]


@pytest.mark.parametrize(("in_slurm", "ran"), [(False, ["reboot"]), (True, [])])
def test_a_stored_attempt_that_was_never_started(in_slurm, ran):
    site = Site(slurm(), life=SHORT) if in_slurm else Site(life=SHORT)
    site.runner_stopped = True
    site.xid(OFF_BUS, "gpu1")
    site.wait(MINUTE)
    site.runner_stopped = False
    site.restart()
    site.wait(15 * MINUTE)
    assert (site.ran(), bool(site.tickets()), bool(site.out)) == (ran, in_slurm, in_slurm)


@pytest.mark.parametrize("cause", ["restart", "pause", "mute", "maintenance"])
def test_a_check_that_we_interrupt_is_ordered_again(cause):
    site = Site()
    checking(site)
    site.wait(5 * MINUTE)
    site.agents["gpu1"].hanging = set()
    if cause == "restart":
        site.restart()
    for on in (True, False):
        site.pause(on and cause == "pause")
        site.cluster.mute = on and cause == "mute"
        site.cluster.edit("gpu1", maintenance="an upgrade" if on and cause == "maintenance" else None)
        site.wait(MINUTE)
    site.until_back()
    assert (site.ran(), site.opened("tickets")) == (["reset", "diag", "diag"], 0)


def test_our_own_downtime_is_no_time_out():
    site = Site(life=SHORT)
    repairing(site)
    site.wait(MINUTE)
    site.now += HOUR
    site.restart()
    site.wait(MINUTE)
    assert (site.step(), site.tickets()) == ("repairing", [])


def test_a_lost_database_repeats_no_repair_and_still_verifies():
    site = Site(slurm(), checks=("diag",))
    site.agents["gpu1"].hanging = {"reboot"}
    site.xid(OFF_BUS, "gpu1")
    site.wait(MINUTE)
    site.lose_database()
    site.wait(10 * MINUTE)
    assert site.ran() == ["reboot"]
    assert "what was tried is lost" in site.ticket()
    site.reboot("gpu1")
    site.until_back()
    site.xid(RESETTABLE, "gpu1")
    site.until_back()
    assert site.ran() == ["reboot", "diag", "reset", "diag"]


def test_a_node_that_is_created_again_is_not_rebooted_again():
    site = Site()
    site.agents["gpu1"].hanging = {"reboot"}
    site.xid(OFF_BUS, "gpu1")
    site.wait(MINUTE)
    site.cluster.delete("gpu1")
    site.wait(30)
    site.cluster.create("gpu1")
    site.wait(MINUTE)
    assert site.out == {"gpu1"}
    assert site.ran() == ["reboot"]


def test_a_release_withdraws_a_reboot_that_has_not_begun():
    site = Site()
    site.agents["gpu1"].down = True
    site.xid(OFF_BUS, "gpu1")
    site.wait(MINUTE)
    assert site.step() == "repairing"
    site.cluster.uncordon("gpu1")
    assert site.core._remediation.task_for(site.core._engine.fleet.find("gpu1")) is None
    site.agents["gpu1"].down = False
    site.wait(5 * MINUTE)
    assert (site.steps, site.out) == ([], set())


@pytest.mark.parametrize("minutes", [1, 15])
def test_a_node_with_a_repair_on_its_way_is_not_displaced(minutes):
    site = Site(max_out="1", life=SHORT)
    site.agents["gpu1"].hanging = {"reset"}
    site.xid(PATIENT, "gpu1")
    site.wait(minutes * MINUTE)
    site.xid(OFF_BUS, "gpu2")
    site.wait(MINUTE)
    assert site.out == {"gpu1"}


def test_with_no_scheduler_nothing_is_run_and_a_repair_is_still_noticed():
    site = Site(checks=("diag",), schedulers={}, listed=False)
    site.cluster.observer = None
    site.xid(OFF_BUS, "gpu1")
    site.wait(MINUTE)
    assert "no scheduler can show that it is empty" in site.ticket()
    site.reboot("gpu1")
    site.wait(5 * MINUTE)
    assert (site.steps, site.findings(), site.step()) == ([], [], "back")


def test_a_healthy_fleet_costs_nothing(monkeypatch):
    site = Site(nodes=20, checks=("diag",))
    monkeypatch.setattr(site.core._remediation, "_visit", lambda *_: pytest.fail("a healthy node was looked at"))
    site.wait(10 * MINUTE)
    assert (site.asked, site.core._remediation.records) == (0, {})
