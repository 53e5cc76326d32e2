"""What a restart keeps, and that it releases nothing early, whatever the clock says afterwards."""

import random
from dataclasses import replace

import numpy as np
import pytest

from healthguard.core.rules import for_state
from healthguard.model.records import RecordKind
from healthguard.model.report import Event, Gpu, Job, Report
from tests.core.cluster import Cluster
from tests.core.operating import operate
from tests.core.world import DAY, HOUR, MINUTE, World, names

YEAR = 365 * DAY
WARM = "when: 'avg(temperature[10m]) > 80', for: 2h"
IDLE = "when: allocated and util < 0.01, for: 30m"


def rules(*bodies):
    lines = (f"  - {{name: r{number}, severity: ticket, {body}}}" for number, body in enumerate(bodies))
    return "\n".join(["rules:", *lines])


def in_steps_of(world, interval):
    world.options = replace(world.options, timing=world.options.timing._replace(interval=interval))
    world.restart()


def timers(world):
    return [key for key in world.store.records.get(RecordKind.TIMER, {}) if key.startswith(for_state.PREFIX)]


def outage(world, seconds):
    world.crash()
    world.now += seconds
    world.start()


def minutes_until(world, check, step=None, most=300):
    for minute in range(most):
        if check():
            return minute
        step() if step else world.wait(MINUTE, MINUTE)
    return None


def test_a_timer_outlasts_restarts_and_the_refilling_of_its_window():
    world = World(policy=rules(WARM))
    in_steps_of(world, MINUTE)
    world.measure("gpu1", temperature=85)
    world.wait(30 * MINUTE, MINUTE)
    for _ in range(3):
        outage(world, MINUTE)
        world.wait(2 * MINUTE, MINUTE)
    world.wait(85 * MINUTE, MINUTE)
    assert not world.findings()
    world.wait(2 * MINUTE, MINUTE)
    assert world.rules("gpu1") == {"r0"} and not timers(world)


def test_half_a_window_of_growth_does_not_stop_a_restored_timer():
    world = World(policy=rules("when: 'increase(ecc_correctable[20m]) > 15', for: 1h"))

    def count():
        world.now += MINUTE
        world.measure("gpu1", ecc_correctable=world.now // MINUTE % 100_000)

    minutes_until(world, lambda: False, count, 50)
    world.restart()
    assert minutes_until(world, world.findings, count) in range(26, 30)


HOT = "when: temperature > 80, for: 1h"


def hot_for_50_minutes():
    world = World(policy=rules(HOT))
    world.measure("gpu1", temperature=85)
    world.wait(50 * MINUTE, MINUTE)
    assert len(timers(world)) == 1
    return world


def test_a_restored_timer_that_is_due_waits_for_its_condition():
    world = hot_for_50_minutes()
    world.wait(9 * MINUTE)
    world.signals.clear()
    world.restart()
    world.wait(4 * MINUTE)
    assert not world.findings()
    world.measure("gpu1", temperature=85)
    assert world.findings()


def cooled(world):
    world.restart()
    world.measure("gpu1")


def rebooted(world):
    world.crash()
    world.reboot("gpu1")
    world.start()


def other_rule(world):
    world.policy = World(policy=rules(HOT.replace("80", "81"))).policy
    world.restart()


def unheard(world):
    world.signals.clear()
    world.restart()
    world.wait(6 * MINUTE)


@pytest.mark.parametrize("upset", [cooled, rebooted, other_rule, unheard, lambda world: outage(world, 16 * MINUTE)])
def test_a_timer_starts_over_when_it_cannot_be_called_unbroken(upset):
    world = hot_for_50_minutes()
    upset(world)
    world.measure("gpu1", temperature=85)
    assert minutes_until(world, world.findings) == 60
    world.wait(10)
    assert not timers(world)


@pytest.mark.parametrize(("seconds", "left"), [(0, 10), (4 * MINUTE, 6), (14 * MINUTE, 5), (-YEAR, 10)])
def test_no_more_of_an_outage_counts_than_a_value_stands(seconds, left):
    world = hot_for_50_minutes()
    outage(world, seconds)
    assert minutes_until(world, world.findings) == left


@pytest.mark.parametrize("restarts", [1, 2])
def test_the_wait_for_a_first_value_counts_no_more_than_the_outage(restarts):
    world = hot_for_50_minutes()
    world.signals.clear()
    for _ in range(restarts):
        outage(world, 5 * MINUTE / restarts)
        world.wait(5 * MINUTE / restarts)
    world.measure("gpu1", temperature=85)
    assert minutes_until(world, world.findings) == 4


def holding(world, job, uuid="GPU-a", node="gpu1", events=()):
    gpu = Gpu(uuid, 0, signals={"util": 0}, jobs=[job])
    world.now += MINUTE
    world.core.apply(Report(node, gpus=[gpu], events=list(events)), world.now)
    world.settle()


@pytest.mark.parametrize("rule", [IDLE, "scope: job, when: all(util < 0.01), for: 30m"])
@pytest.mark.parametrize(
    ("job", "left"), [(Job("7", started=5.0), 11), (Job("8", started=5.0), 31), (Job("7", started=9.0), 31)]
)
def test_a_timer_belongs_to_one_run_of_a_job(rule, job, left):
    world = World(policy=rules(rule))
    minutes_until(world, world.findings, lambda: holding(world, Job("7", started=5.0)), 20)
    world.restart()
    assert minutes_until(world, world.findings, lambda: holding(world, job)) == left


def test_a_new_gpu_inherits_no_timer():
    world = World(policy=rules(IDLE))
    minutes_until(world, world.findings, lambda: holding(world, Job("7")), 20)
    world.crash()
    world.reboot("gpu1")
    world.start()
    assert minutes_until(world, world.findings, lambda: holding(world, Job("7"), "GPU-b")) == 31


@pytest.mark.parametrize(
    ("rule", "second"),
    [
        ("xid: [13], count: 2, within: 10m", "gpu1"),
        ("scope: job, xid: [13], count: 2, within: 10m, distinct: nodes", "gpu2"),
    ],
)
def test_counted_events_survive(rule, second):
    world = World(policy=rules(rule))
    holding(world, Job("7"), "GPU-gpu1", "gpu1", [Event(code=13, index=0)])
    world.restart()
    assert not world.findings()
    holding(world, Job("7"), f"GPU-{second}", second, [Event(code=13, index=0)])
    assert len(world.findings()) == 1
    world.wait(2 * HOUR, 10 * MINUTE)
    assert list(world.store.records[RecordKind.TIMER]) == ["pulse"]


def timer_writes(world):
    batches, commit = [], world.store.commit
    world.store.commit = lambda changes: (
        batches.append([key for kind, key in changes.records if kind is RecordKind.TIMER and key != "pulse"]),
        commit(changes),
    )
    return batches


def test_health_and_flapping_write_no_timer_and_a_fleet_of_timers_goes_in_batches():
    world = World(policy=rules(HOT, "xid: [79]"))
    batches = timer_writes(world)

    def run(seconds, temperature, step=10):
        for _ in range(seconds // step):
            world.now += step
            for node in names(3):
                gpus = [Gpu(f"GPU-{node}-{at}", at, signals={"temperature": temperature}) for at in range(250)]
                world.core.apply(Report(node, gpus=gpus), world.now)
            world.decide()

    for temperature in (50, 85, 50, 85, 50):
        run(30, temperature)
    assert not any(batches)
    run(70, 85)
    world.xid(79, "gpu4")
    assert [len(batch) for batch in batches if batch] == [for_state.MAX_WRITES]
    run(2, 85, step=1)
    assert len(timers(world)) == 750

    # It dies when only some of the timers that have stopped are deleted.
    run(8, 50, step=8)
    assert len(timers(world)) == 250
    world.restart()
    run(10, 85)
    assert np.nanmin(world.core._engine.conditions["gpu"].timers["r0"].true_since.data) == world.now


RELEASING = rules(
    "when: temperature > 90, clear: 3m, action: cordon",
    "when: 'increase(ecc_correctable[10m]) > 50', clear: 1m, action: cordon",
    "when: 'max(power[8m]) > 600', clear: 1m, action: cordon",
    "when: 'avg(memory_temperature[10m]) > 90', for: 1m, clear: repair, action: cordon",
    "xid: [92], clear: 10m, action: cordon",
    "xid: [79], action: cordon",
)


def releases(seed, restarts):
    """The step at which each finding, node and ticket was released. Each node falls ill before the first restart."""
    story, luck = random.Random(seed), random.Random(seed)
    world, ended = World(Cluster("k8s", names(7)), policy=RELEASING, max_out="100%"), {}
    in_steps_of(world, 30)
    well = [story.randrange(20, 50) for _ in range(7)]
    again = well[4] + story.randrange(2, 15)
    errors, down = 0, 0
    stops = {luck.randrange(18, 90): luck.choice([0, 1, 3, 12]) for _ in range(luck.randint(1, 3))} if restarts else {}
    for step in range(200):
        world.now += 30
        errors += 100 * (step < well[1])
        if step in stops and not down:
            world.crash()
            down, jump = stops[step] + 1, luck.choice([0, 0, -YEAR, -10 * MINUTE, 2 * HOUR, YEAR])
        for node in ("gpu4", "gpu6"):
            if step == well[int(node[3]) - 1]:
                world.reboot(node)
        if down and (down := down - 1):
            continue
        if world.cluster.observer is None:
            world.now += jump
            world.start()
        # An agent keeps its events until they are taken, and the controller knows those that it has had.
        told = [Event(id=at, code=92, index=0) for at in (0, well[4], again) if at <= step]
        world.report("gpu1", signals={"temperature": 95 if step < well[0] else 50})
        world.report("gpu2", signals={"ecc_correctable": errors})
        world.report("gpu3", signals={"power": 700 if step < well[2] else 100})
        world.report("gpu4", signals={"memory_temperature": 95 if step < well[3] else 50})
        world.report("gpu5", told)
        world.report("gpu6", [Event(id=1, code=79, index=0)] if step == 0 else [], signals={"temperature": 50})
        if step in (0, 150):
            operate(world, "release" if step else "hold", "gpu7")
        world.settle()
        standing = (
            {(one.node, one.rule) for one in world.findings()}
            | world.out
            | ({"ticket"} if world.firing("tickets") else set())
        )
        ended |= dict.fromkeys(standing, step)
    return ended


@pytest.mark.parametrize("seed", range(6))
def test_a_restart_releases_nothing_early_and_leaves_nothing_stuck(seed):
    plain, restarted = releases(seed, False), releases(seed, True)
    assert len(plain) >= 15
    for what, step in plain.items():
        assert step <= restarted[what] < 199, what


def test_a_soak_waits_for_the_window_that_a_restart_emptied():
    world = World(policy=rules("when: 'avg(temperature[20m]) > 90', for: 10m, clear: repair, action: cordon"))
    world.measure("gpu1", temperature=95)
    world.wait(25 * MINUTE, 10)
    first = world.findings()[0].id
    world.reboot("gpu1")
    world.wait(MINUTE, 10)
    world.restart()
    world.wait(25 * MINUTE, 10)
    assert world.out == {"gpu1"} and first in [finding.id for finding in world.findings()]


@pytest.mark.parametrize("jump", [-YEAR, YEAR])
def test_a_rest_keeps_its_length(jump):
    world = World()
    world.measure("gpu1", temperature=95)
    operate(world, "release", "gpu1")
    world.wait(20 * MINUTE)
    outage(world, jump)
    assert minutes_until(world, lambda: world.out) in (40, 41)


def test_a_clock_that_is_set_back_moves_stored_times_once():
    world = World()
    world.wait(MINUTE)
    operate(world, "maintenance", "gpu1", seconds=HOUR)
    outage(world, -YEAR)
    world.restart()
    assert minutes_until(world, lambda: not world.core._engine.fleet.find("gpu1").in_maintenance) in (59, 60, 61)


@pytest.mark.parametrize("jump", [-YEAR, YEAR])
def test_a_jump_between_runs_is_no_silence(jump):
    world = World(policy=rules("scope: node, when: silent"))
    world.measure(*names(6))
    world.wait(10 * MINUTE)
    outage(world, jump)
    world.wait(10 * MINUTE)
    assert not world.store.findings


@pytest.mark.parametrize("skew", [-DAY, DAY])
def test_slurms_boot_times_follow_the_machines_clock(skew):
    world = World()
    engine, booted = world.core._engine, world.now - HOUR
    node = engine.fleet.find("gpu1")
    engine.reboots.see_boot_time(node, booted, world.now)
    world.xid(79, "gpu1")
    engine.fleet.set_skew(skew)
    for told in (booted, booted + skew):
        engine.reboots.see_boot_time(node, told, world.now)
        assert world.findings()[0].repaired is None
    world.now += MINUTE
    engine.reboots.see_boot_time(node, world.now + skew - 10, world.now)
    assert world.findings()[0].repaired
