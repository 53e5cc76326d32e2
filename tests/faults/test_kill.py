"""kill -9 in a fault storm. `FAULT_SEED` and `FAULT_ROUNDS` choose the storm and its length."""

import itertools
import os
import random
import signal
import threading

import pytest

SEED = int(os.environ.get("FAULT_SEED", 1))
ROUNDS = int(os.environ.get("FAULT_ROUNDS", 3))

pytestmark = [pytest.mark.servers, pytest.mark.timeout(180 + 60 * ROUNDS)]


def kill_at_traffic(fleet, servers, count):
    """At that many more requests to, or answers from, these servers: just before one is passed on."""
    process, seen, done = fleet.guard.process, itertools.count(1), threading.Event()

    def traffic():
        if next(seen) == count:
            process.signal(signal.SIGKILL)
            done.set()

    for name, proxy in fleet.proxies.items():
        proxy.on_traffic = traffic if name in servers else lambda: None
    return done


def storm(fleet, chance):
    """Faults and reboots, in the midst of which the controller dies."""
    names = chance.sample(fleet.names, chance.randint(2, 7))
    servers = chance.choice([["api-server"], ["slurmctld"], ["pager"], list(fleet.proxies), []])
    killed = kill_at_traffic(fleet, servers, chance.randint(1, 3 if servers == ["pager"] else 14))
    timer = threading.Timer(1.5 if servers else chance.expovariate(1 / 0.04), killed.set)
    killer = threading.Thread(target=lambda: killed.wait() and fleet.guard.process.signal(signal.SIGKILL))
    timer.start()
    killer.start()
    try:
        for name in names:
            (fleet.mend if name in fleet.faults else fleet.strike)(name)
        while not killed.wait(0.1):
            fleet.report()
    finally:
        killed.set()
        timer.cancel()
        killer.join()
    fleet.guard.kill()


def test_nothing_is_lost_or_doubled_wherever_the_controller_dies(fleet):
    guard, chance = fleet.guard, random.Random(SEED)
    guard.start()
    kills = 0
    for number in range(1, ROUNDS + 1):
        storm(fleet, chance)
        kills += 1
        if chance.random() < 0.25:
            guard.launch()
            dying = kill_at_traffic(fleet, list(fleet.proxies), chance.randint(1, 20))
            assert dying.wait(120), "the controller made no requests"
            guard.kill()
            kills += 1
        kill_at_traffic(fleet, [], 0)
        guard.start()
        fleet.check()
        print(f"seed {SEED}, round {number}: {kills} kills, {fleet.steps} faults and reboots, {len(fleet.faults)} sick")
    fleet.mend(*fleet.faults)
    fleet.check()
    assert fleet.incidents and fleet.witness.most_out and fleet.witness.samples
