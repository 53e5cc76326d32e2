"""Disk use under churn, with the real store and a virtual clock."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from healthguard.adapters.store.store import Store
from healthguard.controller.pruning import prune
from healthguard.core.core import FORGET_EVERY
from healthguard.core.options import RemediationOptions
from healthguard.core.planner.node_sync import FORGET_UNSCHEDULED_AFTER
from healthguard.model.messages import Delivery
from healthguard.model.records import Changes
from tests.accounting.test_accounting import AccountedWorld
from tests.core.cluster import Cluster
from tests.core.operating import operate
from tests.core.world import DAY, HOUR, MINUTE, RULES, World
from tests.store.samples import message

CHURNING = RULES + "  - {name: warm, when: temperature > 60, for: 9h, severity: ticket}\n"


def rows(folder):
    with closing(sqlite3.connect(folder / "healthguard.db")) as database:
        counts = dict(database.execute("SELECT kind, count(*) FROM records GROUP BY kind"))
        for table in ("findings", "outbox"):
            counts[table] = database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]
    return counts


class Site:
    """Nobody delivers its messages, and its ticket desk has been taken out of the configuration."""

    def __init__(self):
        life = RemediationOptions(remember=2 * DAY)
        self.world = AccountedWorld(Cluster("k8s", ["gpu1"]), policy=CHURNING, life=life)
        self.changes, commit = Changes(), self.world.store.commit
        self.world.store.commit = lambda changes: (self.changes.absorb(changes), commit(changes))

    def flap(self):
        self.world.measure("gpu1", temperature=95)
        self.world.measure("gpu1")
        self.world.wait(10 * MINUTE, 4 * MINUTE)

    def live_a_day(self, name):
        """A node comes, fails and goes; another flaps; a stranger reports once; the controller restarts."""
        world, end = self.world, self.world.now + DAY
        world.cluster.create(name)
        world.measure(name, temperature=70)
        world.report(f"stray-{name}", signals={"temperature": 50})
        world.xid(79, name)
        world.xid(63, name)
        operate(world, "silence", name, seconds=HOUR)
        self.flap()
        del world.signals[name]
        world.cluster.delete(name)
        world.wait(end - world.now, 4 * HOUR)
        world.restart()

    async def keep(self, store, keep_history, **options):
        await store.commit(self.changes)
        self.changes = Changes()
        await prune(store, self.world.now - keep_history, ["pager"], **options)


def test_every_table_and_kind_of_record_levels_off(tmp_path, monkeypatch):
    monkeypatch.setattr("healthguard.core.commands.MAX_ENTRIES", 4)
    monkeypatch.setattr("healthguard.features.usage.buckets.KEEP_HOURS", DAY)
    monkeypatch.setattr("healthguard.features.usage.buckets.KEEP_DAYS", 2 * DAY)

    async def churn():
        site, store, sizes = Site(), await Store.open(tmp_path), []
        for day in range(16):
            site.live_a_day(f"spot{day}")
            await site.keep(store, 3 * DAY)
            sizes.append(rows(tmp_path))
        assert sum(backlog.total for backlog in store.backlogs.values()) == sizes[-1]["outbox"]
        await store.close()
        return sizes

    sizes = asyncio.run(churn())
    assert sizes[7] == sizes[15]
    assert all(sizes[15][what] for what in ("node", "journey", "operation", "usage", "findings", "outbox"))


def test_a_rule_that_flaps_is_bounded_within_keep_history(tmp_path):
    async def flap():
        site, store = Site(), await Store.open(tmp_path)
        for _ in range(12):
            site.flap()
        await site.keep(store, 90 * DAY, most=5)
        await store.close()

    asyncio.run(flap())
    assert rows(tmp_path)["findings"] == 5


@pytest.mark.parametrize(
    ("statuses", "left"), [(["firing"], 1), (["firing", "resolved", "firing"], 1), (["resolved"], 0)]
)
def test_a_page_that_is_still_true_waits_however_old_it_is(tmp_path, statuses, left):
    async def wait():
        store = await Store.open(tmp_path)
        await store.commit(Changes(deliveries=[Delivery("pager", message(status=status)) for status in statuses]))
        await prune(store, 1e12, ["pager"])
        letters = [await store.entry(row) for row, _ in await store.waiting("pager")]
        await store.close()
        return [entry.status for entry in letters]

    assert asyncio.run(wait()) == ["firing"] * left


def test_without_a_scheduler_a_node_is_forgotten_after_a_month_of_silence():
    world = World(listed=False, schedulers={})
    world.measure("gpu1")
    world.xid(79, "gpu2")
    world.wait(FORGET_UNSCHEDULED_AFTER - DAY, 10 * DAY)
    world.restart(listed=False)
    world.wait(FORGET_EVERY, FORGET_EVERY)
    assert "fatal" in world.rules("gpu2")
    world.wait(DAY, DAY)
    assert list(world.store.records["node"]) == ["gpu1"] and not world.store.records["placement"]


def test_a_clock_set_forward_between_runs_closes_no_finding_of_a_silent_node():
    world = World(listed=False, schedulers={})
    world.xid(79, "gpu2")
    world.wait(DAY, DAY / 2)
    world.crash()
    world.now += 2 * FORGET_UNSCHEDULED_AFTER
    world.start(listed=False)
    world.wait(2 * FORGET_EVERY, FORGET_EVERY)
    assert "fatal" in world.rules("gpu2")
