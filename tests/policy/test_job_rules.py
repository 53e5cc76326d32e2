"""The built-in rules on jobs: each fault, and the innocent work that looks like it."""

import math
import random
from pathlib import Path

import pytest

from healthguard.config.policies import load_policy
from healthguard.core.core import Core
from healthguard.core.options import CoreOptions
from healthguard.model.findings import Severity
from healthguard.model.report import Event, Gpu, Job, Report
from healthguard.model.routes import Route
from healthguard.model.samples import JobReport
from healthguard.model.selector import Selector
from healthguard.model.timing import TimingOptions

POLICY = load_policy(["builtin", str(Path(__file__).parents[2] / "policies/examples/inference.yaml")])
START, GIB = 1_800_000_000.0, 2**30
JOB = Job("4711", "vision")
FIXED = {"memory_used": 60 * GIB, "memory_total": 80 * GIB, "power_limit": 700, "sm_clock_max": 1980}
BUSY = FIXED | {"util": 0.98, "sm_active": 0.85, "tensor_active": 0.5, "power": 650, "sm_clock": 1950}
SPINNING = BUSY | {"util": 1, "sm_active": 0.02, "tensor_active": 0, "power": 130}
IDLE = SPINNING | {"util": 0, "sm_active": 0, "power": 70, "sm_clock": 345}
SLICES = [Job(f"slice-{number}", "search", instance=number) for number in range(4)]


def without(signals, *names):
    return {name: value for name, value in signals.items() if name not in names}


class Fleet:
    """Nodes of two GPUs, whose ranks count through the fleet. They report once a minute."""

    def __init__(self, nodes=2):
        told = frozenset({Severity.TICKET, Severity.PAGE})
        channels = {"all": told} | {team: Route(told, match=Selector(team=(team,))) for team in ("vision", "speech")}
        self.core = Core(POLICY, CoreOptions(TimingOptions(interval=60), channels=channels), START)
        self.nodes, self.minute = nodes, 0
        self.found, self.sent, self.moves = {}, [], []

    def run(self, minutes, signals=BUSY, jobs=(JOB,), metrics=None, xids=(), model=lambda rank: "H100"):
        """`signals` may be a function of the minute and the rank, and `metrics` is one of the minute."""
        for minute in range(minutes):
            now = START + 60 * self.minute
            for node in range(self.nodes):
                gpus = [
                    Gpu(
                        f"GPU-{rank}",
                        rank % 2,
                        model=model(rank),
                        signals=dict(signals(minute, rank) if callable(signals) else signals),
                        jobs=None if jobs is None else list(jobs),
                    )
                    for rank in (2 * node, 2 * node + 1)
                ]
                events = [Event(code=code, index=0, count=500) for at, code in xids if at == node and not minute]
                self.core._engine.ingest(Report(f"gpu{node}", gpus=gpus, events=events), now)
            if metrics:
                self.core.apply(JobReport(JOB.id, metrics(minute)), now)
            decision = self.core.step(now)
            self.found |= {finding.id: finding for finding in decision.findings}
            self.sent += decision.changes.deliveries
            self.moves += decision.action_changes
            self.minute += 1
        return self

    @property
    def raised(self):
        return [finding for finding in self.found.values() if finding.severity is not Severity.INFO]

    @property
    def rules(self):
        return {finding.rule for finding in self.found.values()}

    def alerts(self, channel="all"):
        messages = [delivery.message for delivery in self.sent if delivery.channel == channel]
        return list({message.key: message.severity for message in messages if message.status == "firing"}.values())


def one(rank, odd, rest=BUSY):
    return lambda _, other: odd if other == rank else rest


def memory(gib):
    return lambda minute, rank: BUSY | ({"memory_used": gib(minute) * GIB} if rank == 0 else {})


@pytest.mark.parametrize("signals", [SPINNING, without(SPINNING, "power_limit"), SPINNING | {"power": 280}])
def test_a_hung_collective_pages_once_and_drains_nothing(signals):
    fleet = Fleet(4).run(10).run(12, signals)
    [finding] = fleet.raised
    assert (finding.rule, finding.subject, len(finding.nodes)) == ("hung-collective", "4711", 4)
    assert fleet.run(45, signals).rules == {"hung-collective"}
    assert (fleet.alerts(), fleet.moves) == (["page"], [])
    assert fleet.run(7).raised[0].cleared


def test_a_job_that_waits_for_an_idle_rank_pages_later():
    fleet = Fleet().run(10).run(29, one(0, IDLE, SPINNING))
    assert not fleet.raised
    assert [finding.rule for finding in fleet.run(3, one(0, IDLE, SPINNING)).raised] == ["hung-rank"]
    assert (fleet.alerts(), fleet.moves) == (["page"], [])


LOOK_ALIKES = {
    "loading data": (60, IDLE),
    "a checkpoint by all ranks": (25, IDLE),
    "a checkpoint by the first rank": (25, one(0, IDLE, SPINNING)),
    "a short wait at a barrier": (9, SPINNING),
    "waits with work between them": (45, lambda minute, _: SPINNING if minute % 6 else BUSY),
    "one rank that still computes": (45, one(0, BUSY, SPINNING)),
    "no SM activity in the telemetry": (45, without(SPINNING, "sm_active")),
    "little SM activity at full power": (45, SPINNING | {"power": 600}),
    "an idle rank": (45, one(1, IDLE)),
    "a lightly loaded rank": (45, one(1, BUSY | {"util": 0.4, "sm_clock": 1100})),
    "one working rank at its cap": (45, one(1, BUSY | {"sm_clock": 1500}, BUSY | {"util": 0.3})),
    "all ranks at the power cap": (45, BUSY | {"sm_clock": 1400, "throttle_power_cap": 1}),
    "the usual spread of clocks": (45, one(1, BUSY | {"sm_clock": 1750, "throttle_power_cap": 1})),
    "a short dip of one clock": (6, one(1, BUSY | {"sm_clock": 1000})),
    "a server that preallocates": (130, lambda minute, _: (IDLE if minute % 30 else BUSY) | {"memory_used": 79 * GIB}),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_innocent_work_raises_nothing(name):
    assert Fleet().run(10).run(*LOOK_ALIKES[name]).run(15).raised == []


def test_mig_slices_raise_nothing_though_they_have_no_utilisation():
    fleet = Fleet(1).run(130, without(SPINNING, "util"), SLICES)
    assert fleet.run(2, without(SPINNING, "util"), SLICES, xids=[(0, 31)]).raised == []


@pytest.mark.parametrize(
    ("flag", "reason"), [("throttle_power_cap", "power cap"), ("throttle_hardware", "hardware"), ("lost", "")]
)
def test_a_straggler_alone_gets_the_ticket_with_its_reason(flag, reason):
    slow = without(BUSY, "sm_clock_max") | {"sm_clock": 1400, flag: bool(reason)}
    fleet = Fleet().run(10).run(17, one(2, slow))
    [finding] = [found for found in fleet.raised if found.rule != "hardware-slowdown"]
    assert (finding.rule, finding.subject, fleet.alerts()) == ("straggler", "GPU-2", ["ticket"])
    assert bool(fleet.moves) == ("hardware-slowdown" in fleet.rules) == (flag == "throttle_hardware")
    assert all(words in finding.summary for words in ("1400", "1950", reason))


def test_the_older_model_in_a_mixed_job_is_no_straggler():
    older = BUSY | {"sm_clock": 1410, "sm_clock_max": 1410}
    fleet = Fleet(5).run(30, lambda _, rank: older if rank < 4 else BUSY, model=lambda rank: "AH"[rank >= 4] + "100")
    assert fleet.raised == []


@pytest.mark.parametrize(
    ("gib", "minutes"),
    [
        (lambda minute: 20 + minute / 2, 75),
        (lambda minute: 40 + minute / 15 + random.Random(minute).uniform(0, 0.1), 150),
        (lambda minute: 40 + minute // 15, 170),
    ],
    ids=["fast", "noisy", "in lumps"],
)
def test_memory_creep_is_a_ticket_ahead_of_the_crash(gib, minutes):
    [finding] = Fleet(1).run(minutes, memory(gib)).raised
    assert (finding.rule, finding.subject, finding.action) == ("memory-creep", "GPU-0", "none")


def test_memory_creep_tells_the_time_left():
    [finding] = Fleet(1).run(60, memory(lambda minute: 20 + minute / 6)).raised
    assert "10 GiB an hour" in finding.summary and "full in 5h" in finding.summary


@pytest.mark.parametrize(
    "gib",
    [
        lambda minute: 1 if minute < 100 else 74,
        lambda minute: min(70, 5 + 2 * max(0, minute - 30)),
        lambda minute: 75 - 60 * math.exp(-minute / 30),
        lambda minute: 40 + minute % 25,
        lambda minute: 20 + minute / 200,
    ],
    ids=["a step", "a warm-up", "levelling off", "a sawtooth", "days from full"],
)
def test_other_growth_is_no_creep(gib):
    assert Fleet(1).run(220, memory(gib)).raised == []


def test_leftover_memory_steers_work_away_until_it_is_free():
    free = IDLE | {"memory_used": 0}
    fleet = Fleet().run(5).run(12, one(3, IDLE, free), jobs=[])
    [finding] = fleet.raised
    assert (finding.rule, finding.subject, finding.action) == ("leftover-memory", "GPU-3", "avoid")
    assert "60 GiB" in finding.summary
    assert fleet.run(3, free, jobs=[]).raised[0].cleared


@pytest.mark.parametrize(
    ("minutes", "gib", "jobs"), [(30, 1, []), (8, 60, []), (30, 60, None)], ids=["reserved", "teardown", "unknown"]
)
def test_other_memory_is_not_left_over(minutes, gib, jobs):
    fleet = Fleet(1).run(minutes, IDLE | {"memory_used": gib * GIB}, jobs)
    assert fleet.run(15, IDLE | {"memory_used": 0}, []).raised == []


def test_what_the_epilog_also_saw_is_one_ticket():
    fleet = Fleet(1).run(15, IDLE | {"left_behind": 1}, [])
    assert (fleet.rules, fleet.alerts()) == ({"left-behind", "leftover-memory"}, ["ticket"])


def test_a_job_stranded_on_many_gpus_is_one_ticket_for_its_team():
    empty = IDLE | {"memory_used": GIB}
    fleet = Fleet(4).run(5).run(130, lambda minute, rank: empty if minute >= rank else BUSY)
    assert [finding.rule for finding in fleet.raised] == ["stranded-allocation"] * 8
    assert (fleet.alerts(), fleet.alerts("vision"), fleet.alerts("speech")) == (["ticket"], ["ticket"], [])
    assert "GPU-hours" in fleet.raised[0].summary and not fleet.moves


def test_a_standby_that_spins_at_a_barrier_pages_nobody():
    assert Fleet(1).run(35, SPINNING, [Job("4711", standby=True)]).rules == set()


def test_a_standby_is_not_stranded():
    assert Fleet(1).run(130, IDLE | {"memory_used": GIB}, [Job("4711", standby=True)]).rules == set()


@pytest.mark.parametrize(
    ("minutes", "metrics", "rules"),
    [
        (45, lambda minute: {"steps": 30 * min(minute, 10)}, {"stalled-steps"}),
        (60, lambda minute: {"steps": 0}, set()),
        (60, lambda minute: {"steps": 30 * (min(minute, 10) + max(0, minute - 35))}, set()),
        (150, lambda minute: {"step_time": 2 if minute < 120 else 3}, {"slowing-steps"}),
        (150, lambda minute: {"step_time": 300 if 110 < minute < 125 else 2}, set()),
        (100, lambda minute: {"step_time": max(2, 20 - minute)}, set()),
        (250, lambda minute: {"checkpoint_age": 60 * minute}, {"overdue-checkpoint"}),
        (250, lambda minute: {"checkpoint_age": 60 * (minute % 90)}, set()),
        (30, lambda minute: {"checkpoint_age": 86400}, set()),
        (30, lambda minute: {"queue_length": 5 * minute}, {"growing-request-queue"}),
        (45, lambda minute: {"queue_length": 200 * (minute % 15 < 7)}, set()),
        (30, lambda minute: {"request_latency": 8}, {"slow-requests"}),
        (30, lambda minute: {"request_latency": 8 if minute < 12 or minute == 22 else 1}, set()),
    ],
    ids=[
        *("stalled", "compiling", "evaluating", "slowing", "a long checkpoint", "warming up"),
        *("overdue", "saving", "resumed", "a growing queue", "bursts", "slow requests", "cold caches"),
    ],
)
def test_a_jobs_own_metrics(minutes, metrics, rules):
    fleet = Fleet(1).run(minutes, metrics=metrics)
    assert (fleet.rules, fleet.alerts(), fleet.moves) == (rules, ["ticket"] * len(rules), [])


@pytest.mark.parametrize(
    ("rule", "signals"),
    [
        ("starved", {"util": 0.2, "sm_active": 0.1, "tensor_active": 0.04, "power": 150}),
        ("waiting-on-communication", {"sm_active": 0.15, "tensor_active": 0.05, "power": 190}),
        ("inefficient", {"tensor_active": 0.02}),
    ],
)
def test_poor_use_is_shown_and_nobody_is_told(rule, signals):
    fleet = Fleet().run(10).run(20, BUSY | signals).run(10)
    assert fleet.rules == set()
    fleet.run(40, BUSY | signals)
    assert ([finding.rule for finding in fleet.found.values()], fleet.sent) == ([rule], [])


@pytest.mark.parametrize(
    ("xids", "rules"),
    [
        ([(node, 31) for node in range(4)], {"application-xid", "job-application-xid"}),
        ([(0, 31), (1, 31)], {"application-xid"}),
        ([(0, 13), (1, 31), (2, 43)], {"application-xid"}),
        ([(node, 45) for node in range(4)], set()),
    ],
)
def test_the_same_xid_on_many_nodes_blames_the_job_and_drains_nothing(xids, rules):
    fleet = Fleet(4).run(2).run(3, xids=xids)
    assert (fleet.rules, fleet.sent, fleet.moves) == (rules, [], [])


@pytest.mark.parametrize(("ids", "code", "blamed"), [("abcd", 13, True), ("ababab", 13, False), ("abcd", 45, False)])
def test_the_same_xid_from_many_jobs_blames_the_gpu(ids, code, blamed):
    fleet = Fleet(1)
    for name in ids:
        fleet.run(1, jobs=[Job(name)]).run(2, jobs=[Job(name)], xids=[(0, code)])
    assert [(finding.rule, finding.subject) for finding in fleet.raised] == [("gpu-application-xid", "GPU-0")] * blamed
    assert (fleet.alerts(), fleet.moves) == (["ticket"] * blamed, [])
