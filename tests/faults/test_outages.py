"""Each server that the controller needs goes down or slows down, and comes back."""

import sqlite3
from contextlib import closing

import pytest

from tests.faults.fleet import Fleet
from tests.faults.story import EVERYTHING, begin, churn, end

pytestmark = pytest.mark.servers

TRIES = 6 if EVERYTHING else 2
"""How many requests an outage lasts for."""


def outage(fleet, server, trouble):
    begin(fleet)
    proxy = fleet.proxies[server]
    if trouble == "slow":
        proxy.slow(0.3)
        churn(fleet)
        fleet.requests(server, TRIES if server != "pager" else 1)
    else:
        proxy.down()
        churn(fleet)
        if server == "pager":
            fleet.mend("n1", "gpu3")
            fleet.guard.wait(lambda: fleet.report() and not fleet.guard.rules("gpu3"), "the page to be over")
        fleet.requests(server, TRIES)
    if trouble == "down over a restart":
        fleet.guard.restart(synced=False)
        fleet.report()
        fleet.requests(server, 2)
    proxy.back()
    end(fleet)


CASES = [
    (server, trouble)
    for server in ("api-server", "slurmctld", "pager")
    for trouble in ("down", "slow", "down over a restart")
]
QUICK = [("api-server", "down"), ("slurmctld", "down")]


@pytest.mark.parametrize(("server", "trouble"), CASES if EVERYTHING else QUICK)
def test_a_server_is(fleet, server, trouble):
    outage(fleet, server, trouble)


@pytest.mark.parametrize("trouble", ["down", "slow", "frozen", "crashed"] if EVERYTHING else ["down"])
def test_postgresql_is(guard, kubernetes, slurm, postgres, trouble):
    with Fleet(guard, kubernetes, slurm, postgres.database()) as fleet:
        proxy = fleet.proxies["database"]
        fail, recover = {
            "down": (proxy.down, proxy.back),
            "slow": (lambda: proxy.slow(0.02), proxy.back),
            "frozen": (postgres.freeze, postgres.thaw),
            "crashed": (lambda: postgres.stop(crash=True), postgres.start),
        }[trouble]
        begin(fleet)
        fail()
        churn(fleet)
        if trouble != "slow":
            assert not fleet.report()
            guard.wait(lambda: "train-store" in guard.pager.open_alerts, "the page")
        recover()
        end(fleet)


def test_a_watch_that_has_expired_misses_nothing(fleet):
    begin(fleet)
    proxy = fleet.proxies["api-server"]
    proxy.stale_watches = 2
    proxy.cut()
    churn(fleet)
    fleet.guard.wait(lambda: "too old resource version" in fleet.guard.log(), "the server's 410")
    fleet.guard.wait(lambda: not proxy.stale_watches, "the next watch")
    end(fleet)


if EVERYTHING:

    def test_sqlite_is_locked(fleet):
        guard = fleet.guard
        begin(fleet)
        with closing(sqlite3.connect(guard.state / "healthguard.db", timeout=60, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            marks = fleet.witness.marks()
            churn(fleet)
            guard.wait(lambda: "train-store" in guard.pager.open_alerts, "the page")
            assert not fleet.report() and fleet.witness.marks() == marks
        end(fleet)
